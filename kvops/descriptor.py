"""How a cache lies in memory: what its storage and its kernels agree on.

Keys and values are each `[capacity, batch, heads, head_dim]`, so growing only extends the end.
Position `p` is in slot `p % capacity`; only a window ever wraps. Kernels find all of it through
the descriptor, one int64 tensor on the device, so a captured step outlives any move.
"""

from typing import NamedTuple

import torch

from kvops.layout import round_up

# The descriptor's fields. DROPPED is set by an append that did not fit; a length per row ends it.
KEYS, VALUES, KEY_SCALES, VALUE_SCALES, CAPACITY, DROPPED, LENGTHS = range(7)

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
MIN_SCALE = 2.0**-64  # keeps attention's weights, which carry 1 / scale, within fp32
SCALE_RUN = 64  # scales are fp32 [capacity / run, batch, heads, run]: a tile of keys reads one run

ROLLBACK = 64  # tokens that a window can always be truncated by
RING_GRANULE = 128  # the longest tile of keys, so that none wraps in its middle
MAX_LENGTH = 2**30  # positions are 32 bits in the kernels
MAX_HEAD_DIM = 8192  # an append holds a whole vector in one tile


class Side(NamedTuple):
    """The keys' or the values' part of a Format."""

    heads: int
    dim: int
    stored: torch.dtype
    shown: torch.dtype  # what reading gives


class Format(NamedTuple):
    batch: int
    sides: tuple[Side, Side]
    device: torch.device
    window: int | None

    @property
    def quantized(self) -> bool:
        return self.sides[0].stored == FP8

    def strides(self, side: Side) -> tuple[int, int, int, int]:
        """Of a side seen as [batch, heads, tokens, head_dim]."""
        return side.heads * side.dim, side.dim, self.batch * side.heads * side.dim, 1


def ring_slots(window: int | None, tokens: int = 1) -> int:
    """The capacity at which an append of `tokens` may overwrite the oldest ones."""
    if window is None:
        return MAX_LENGTH
    # A ring moves in whole runs of scales, which may drop one run less a token.
    slots = window + max(ROLLBACK, tokens) + SCALE_RUN - 1
    return min(round_up(slots, RING_GRANULE), MAX_LENGTH)
