"""The memory layout of a dense `KVCache`, which its storage on the host and its kernels both follow.

Keys and values are each `[capacity, batch, heads, head_dim]`, so growing only extends the end. Position `p`
is in slot `p % capacity`; only a sliding window ever wraps, and is then called a ring.

Kernels find the arrays and the lengths through the descriptor, one int64 tensor on the device. A CUDA graph
captures only the descriptor's address, so the graph stays valid when the arrays move.
"""

from typing import NamedTuple

import torch

from kvops.formats.codec import SCALE_RUN, Codecs
from kvops.formats.layout import Layout, round_up

# The descriptor's fields. The first five are addresses. An append that did not fit sets DROPPED.
# LENGTHS starts an array with each row's length.
# MASK is the address of an optional dense bool [batch, MASK_WIDTH]: False for positions that no query sees.
KEYS, VALUES, KEY_SCALES, VALUE_SCALES, CENTERS, CAPACITY, MASK, MASK_WIDTH, DROPPED, LENGTHS = range(10)

# Each of a codec's arrays is [capacity / run, batch, heads, width]. So the scales are
# [capacity / SCALE_RUN, batch, heads, SCALE_RUN], and a tile of keys reads one run of them.

ROLLBACK = 64  # tokens that a window can always be truncated by
RING_GRANULE = 128  # the longest tile of keys, so that none wraps in its middle
MAX_LENGTH = 2**30  # positions are 32 bits in the kernels


class Format(NamedTuple):
    """The shapes and dtypes of one dense cache. Launch plans are cached on it, so it has no length."""

    batch: int
    codecs: Codecs
    device: torch.device
    window: int | None

    @property
    def quantized(self) -> bool:
        return self.codecs[0].quantized

    @property
    def token_bytes(self) -> int:
        """Bytes that one position of all rows takes in the largest array, the keys or the values."""
        return self.batch * max(codec.data.nbytes(1) for codec in self.codecs)

    def strides(self, side: int) -> tuple[int, int, int, int]:
        """The strides of the keys (side 0) or the values (1), seen as [batch, heads, tokens, head_dim]."""
        heads, width, *_ = self.codecs[side].data
        return heads * width, width, self.batch * heads * width, 1

    def layout(self, side: int) -> Layout:
        """The keys (side 0) or the values (1) at the greatest length, so that a plan serves every length."""
        codec = self.codecs[side]
        shape = self.batch, codec.heads, MAX_LENGTH, codec.dim
        return Layout(shape, self.strides(side), codec.data.dtype, self.device)


def ring_slots(window: int | None, tokens: int = 1) -> int:
    """The full size of a sliding window's ring: from this capacity on, an append of `tokens` wraps around.

    Below this capacity the cache grows instead. Without a window, the cache always grows.
    """
    if window is None:
        return MAX_LENGTH
    # A ring moves in whole runs of scales, and overwrites a run's center with its first token.
    # Either may lose up to SCALE_RUN - 1 tokens early.
    slots = window + max(ROLLBACK, tokens) + SCALE_RUN - 1
    return min(round_up(slots, RING_GRANULE), MAX_LENGTH)
