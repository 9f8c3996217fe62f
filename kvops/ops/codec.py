"""Choosing a codec for appended tensors, and applying it: what both caches' appends share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kvops import kernels
from kvops.devices import Hardware
from kvops.formats.codec import LARGEST, MAX_DIM, Codec
from kvops.formats.layout import Layout, power_of_two
from kvops.ops import checks, codec_reference
from kvops.ops.copy.tiling import WORDS

TILE = 2048  # elements of the keys, and as many of the values


def check_stored_dtype(dtype: Any) -> None:
    if dtype is not None:
        checks.check_dtype("dtype", dtype, (*checks.FLOATS, *LARGEST))


def choose_codecs(k: Layout, v: Layout, dtype: torch.dtype | None) -> tuple[Codec, Codec]:
    """The keys' and the values' codecs, for a cache of that `dtype` whose first append is `k`, `v`."""
    return _choose("k", k, dtype, centered=dtype in LARGEST), _choose("v", v, dtype, centered=False)


def _choose(name: str, x: Layout, dtype: torch.dtype | None, *, centered: bool) -> Codec:
    checks.check_four_axes(name, x)
    checks.check_dtype(name, x.dtype, checks.FLOATS)
    batch, heads, _, dim = x.shape
    if not (batch and heads and 0 < dim <= MAX_DIM):
        raise ValueError(
            f"{name} has shape {list(x.shape)}: expected at least one row and one head, "
            f"and a head_dim of 1 to {MAX_DIM}"
        )
    stored = dtype or x.dtype
    return Codec(heads, dim, stored, x.dtype if stored in LARGEST else stored, centered)


def check_appended(k: Layout, v: Layout, codecs: Sequence[Codec], batch: int, device: torch.device) -> None:
    for name, x, codec in zip("kv", (k, v), codecs, strict=True):
        checks.check_four_axes(name, x)
        checks.check_dtype(name, x.dtype, checks.FLOATS)
        checks.check_device(name, x, device)
        checks.check_shape(name, x, (batch, codec.heads, k.shape[2], codec.dim))


def kernel_codec(x: Layout, codec: Codec) -> kernels.codec.Codec:
    """The codec as a kernel takes it, with `x` as the tensor outside the cache."""
    outside, stored = (WORDS[x.dtype.itemsize],) * 2 if x.dtype == codec.stored else (x.dtype, codec.stored)
    types = kernels.elements.TYPES
    return kernels.codec.Codec(
        codec.heads,
        codec.dim,
        power_of_two(codec.dim),
        types[outside],
        types[stored],
        codec.centered,
        x.strides[3] == 1,
        x.vector_grain,
    )


def vectors_per_tile(codecs: Sequence[Codec], count: int, gpu: Hardware) -> int:
    return gpu.clip(max(gpu.tile(TILE) // power_of_two(max(codec.dim for codec in codecs)), 1), count)


def encode_with_torch(
    x: torch.Tensor, codec: Codec, centers: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The data to copy into the cache, and its scales if it has any. `centers` has one for each vector."""
    return codec_reference.quantize(x, codec.stored, centers) if codec.quantized else (x, None)
