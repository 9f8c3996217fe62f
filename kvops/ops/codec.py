"""Checking appended tensors against a cache's codecs, and describing a codec to a kernel.

The dense and the paged cache share these. `kvops/formats/codec.py` has the codecs themselves.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kvops import kernels
from kvops.devices import Hardware
from kvops.formats.codec import MAX_DIM, QUANTIZED, Codec, Codecs, codecs_for
from kvops.formats.layout import Layout, power_of_two
from kvops.ops import checks
from kvops.ops.attention.attention import DTYPES
from kvops.ops.copy.tiling import WORDS

TILE = 2048  # elements of the keys, and as many of the values


def check_stored_dtype(dtype: Any) -> None:
    """Raise unless `dtype`, a cache's argument, is None or names a format that has a codec."""
    if dtype is not None:
        checks.check_dtype("dtype", dtype, (*checks.FLOATS, *QUANTIZED))


def check_attention_reads(codecs: Codecs) -> None:
    """Raise if the cache stores a dtype that attention cannot read, which is fp64."""
    for codec in codecs:
        checks.check_dtype("the cache", codec.stored, (*DTYPES, *QUANTIZED))


def choose_codecs(k: Layout, v: Layout, dtype: torch.dtype | None) -> Codecs:
    """The keys' and the values' codecs, for a cache of that `dtype` whose first append is `k`, `v`."""
    _check_storable("k", k)
    _check_storable("v", v)
    return codecs_for(k, v, dtype)


def _check_storable(name: str, x: Layout) -> None:
    """Raise unless `x` is a float [batch, heads, tokens, head_dim] that a cache can take its shape from."""
    checks.check_four_axes(name, x)
    checks.check_dtype(name, x.dtype, checks.FLOATS)
    batch, heads, _, dim = x.shape
    if not (batch and heads and 0 < dim <= MAX_DIM):
        raise ValueError(
            f"{name} has shape {list(x.shape)}: expected at least one row and one head, "
            f"and a head_dim of 1 to {MAX_DIM}"
        )


def check_appended(k: Layout, v: Layout, codecs: Sequence[Codec], batch: int, device: torch.device) -> None:
    """Raise unless `k` and `v`, [batch, heads, tokens, head_dim], match the cache's shape and device."""
    for name, x, codec in zip("kv", (k, v), codecs, strict=True):
        checks.check_four_axes(name, x)
        checks.check_dtype(name, x.dtype, checks.FLOATS)
        checks.check_device(name, x, device)
        checks.check_shape(name, x, (batch, codec.heads, k.shape[2], codec.dim))


def kernel_codec(x: Layout, codec: Codec) -> kernels.codec.Codec:
    """The constexpr that tells a kernel how to move vectors between the cache and the tensor `x`.

    `x` is [batch, heads, tokens, head_dim]: the tensor that is appended, or that is read into. If no
    conversion is needed, the elements are copied as integer words.
    """
    outside, stored = (
        (WORDS[x.dtype.itemsize],) * 2 if codec.is_stored_as(x.dtype) else (x.dtype, codec.stored)
    )
    types = kernels.elements.TYPES
    return kernels.codec.Codec(
        codec.heads,
        codec.dim,
        power_of_two(codec.dim),
        types[outside],
        types[stored],
        codec.quantized,
        codec.centered,
        x.strides[3] == 1,
        x.vector_grain,
    )


def vectors_per_tile(codecs: Sequence[Codec], count: int, gpu: Hardware) -> int:
    """How many key or value vectors a program handles at once, of `count` in all."""
    return gpu.clip(max(gpu.tile(TILE) // power_of_two(max(codec.dim for codec in codecs)), 1), count)
