"""How a cache lies in memory: what its storage and its kernels agree on.

Keys and values are each `[capacity, batch, heads, head_dim]`, so growing only extends the end.
Position `p` is in slot `p % capacity`; only a window ever wraps. Kernels find all of it through
the descriptor, one int64 tensor on the device, so a captured step outlives any move.
"""

from typing import NamedTuple

import torch

from kvops.formats.codec import Codec
from kvops.formats.layout import round_up

# The descriptor's fields. The first five are addresses. An append that did not fit sets DROPPED.
# LENGTHS starts an array with each row's length.
# MASK is the address of an optional dense bool [batch, MASK_WIDTH]: False for positions that no query sees.
KEYS, VALUES, KEY_SCALES, VALUE_SCALES, CENTERS, CAPACITY, MASK, MASK_WIDTH, DROPPED, LENGTHS = range(10)

SCALE_RUN = 64  # scales are fp32 [capacity / run, batch, heads, run]: a tile of keys reads one run
# The keys' centers are [capacity / CENTER_RUN, batch, heads, head_dim].

ROLLBACK = 64  # tokens that a window can always be truncated by
RING_GRANULE = 128  # the longest tile of keys, so that none wraps in its middle
MAX_LENGTH = 2**30  # positions are 32 bits in the kernels


class Format(NamedTuple):
    batch: int
    codecs: tuple[Codec, Codec]  # the keys' and the values'
    device: torch.device
    window: int | None

    @property
    def quantized(self) -> bool:
        return self.codecs[0].quantized

    def strides(self, codec: Codec) -> tuple[int, int, int, int]:
        """Of the keys or the values, seen as [batch, heads, tokens, head_dim]."""
        return codec.heads * codec.dim, codec.dim, self.batch * codec.heads * codec.dim, 1


def ring_slots(window: int | None, tokens: int = 1) -> int:
    """The capacity from which a window's append of `tokens` wraps around rather than grows."""
    if window is None:
        return MAX_LENGTH
    # A ring moves in whole runs of scales, and overwrites a run's center with its first token.
    # Either may lose up to SCALE_RUN - 1 tokens early.
    slots = window + max(ROLLBACK, tokens) + SCALE_RUN - 1
    return min(round_up(slots, RING_GRANULE), MAX_LENGTH)
