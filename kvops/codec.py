"""How a cache stores a key or value vector: as a float type, or in 8 bits with an fp32 scale."""

from typing import NamedTuple

import torch

FP8 = torch.float8_e4m3fn
LARGEST = {FP8: 448.0, torch.int8: 127.0}  # of each 8-bit type
MIN_SCALE = 2.0**-64  # keeps attention's weights, which carry 1 / scale, within fp32
MAX_DIM = 8192  # an append holds a whole vector in one tile


class Codec(NamedTuple):
    """For one layer's keys, or its values."""

    heads: int
    dim: int
    stored: torch.dtype
    shown: torch.dtype  # what reading gives

    @property
    def quantized(self) -> bool:
        return self.stored in LARGEST
