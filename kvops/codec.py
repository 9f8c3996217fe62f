"""How a cache stores a key or value vector: as a float type, or in 8 bits with an fp32 scale.

Some models' keys have a few huge channels that change little from token to token, and would take all of 8
bits' precision. So each run of positions has a center: its first key, in bf16. A key that is nearer to that
than to 0 is stored less the center, and marked by a negative scale. Any other key is stored as it is, so a
first key that is padding, huge or NaN harms none.
"""

from typing import NamedTuple

import torch

from kvops.layout import cdiv

FP8 = torch.float8_e4m3fn
LARGEST = {FP8: 448.0, torch.int8: 127.0}  # of each 8-bit type
MIN_SCALE = 2.0**-64  # keeps attention's weights, which carry 1 / scale, within fp32
CENTER_RUN, CENTER_DTYPE = 32, torch.bfloat16
FP16_MAX = 65504.0
FP16_OVERSHOOT = FP16_MAX * 9 / 8  # how far rounding to 8 bits can carry an fp16 number
WIDEN_PAIRS = 192  # (query, head) pairs that read a key, from which it pays to widen it once for them all
MAX_DIM = 8192  # an append holds a whole vector in one tile


class Codec(NamedTuple):
    """For one layer's keys, or its values."""

    heads: int
    dim: int
    stored: torch.dtype
    shown: torch.dtype  # what reading gives
    centered: bool

    @property
    def quantized(self) -> bool:
        return self.stored in LARGEST


def runs_of(start: int, stop: int) -> range:
    """Those that positions `start` to `stop` reach into. With no positions, one that has begun already."""
    return range(start // CENTER_RUN, cdiv(stop, CENTER_RUN))
