"""How a cache stores a key or value vector: as a float type, or in 8 bits with an fp32 scale.

Some models' keys have a few huge channels that change little from token to token, and would take all of 8
bits' precision. So each run of 32 positions has a center: its first key, in bf16. A key that is nearer to the
center than to 0 is stored as `key - center`, and marked by a negative scale. Any other key is stored as it
is, so a first key that is padding, huge or NaN harms no other.
"""

from typing import NamedTuple

import torch

from kvops.formats.layout import cdiv

FP8 = torch.float8_e4m3fn
LARGEST = {FP8: 448.0, torch.int8: 127.0}  # of each 8-bit type
MIN_SCALE = 2.0**-64  # keeps attention's weights, which carry 1 / scale, within fp32
CENTER_RUN, CENTER_DTYPE = 32, torch.bfloat16
FP16_MAX = 65504.0
FP16_OVERSHOOT = FP16_MAX * 9 / 8  # how far rounding to 8 bits can carry an fp16 number
# Once this many (query, head) pairs read each 8-bit key, it pays to dequantize (widen) a copy first.
WIDEN_PAIRS = 192
MAX_DIM = 8192  # an append holds a whole vector in one tile


class Codec(NamedTuple):
    """How one layer's keys, or its values, are stored."""

    heads: int
    dim: int
    stored: torch.dtype
    shown: torch.dtype  # the type that reading returns
    centered: bool

    @property
    def quantized(self) -> bool:
        return self.stored in LARGEST


def runs_of(start: int, stop: int) -> range:
    """The runs that positions `start <= p < stop` lie in. If `start == stop`, the run under way, if any."""
    return range(start // CENTER_RUN, cdiv(stop, CENTER_RUN))
