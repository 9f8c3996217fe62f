"""Checking appended tensors against a cache's codecs, and describing a codec to a kernel.

The dense and the paged cache share these. `kvops/formats/codec.py` has the codecs themselves.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kvops import kernels
from kvops.devices import Hardware
from kvops.formats.codec import INT4, MAX_DIM, NIBBLES, QUANTIZED, Codec, Codecs, codecs_for
from kvops.formats.layout import Layout, power_of_two
from kvops.formats.pages import PAGE_SIZE
from kvops.ops import checks
from kvops.ops.attention.attention import DTYPES, MAX_HEAD_DIM
from kvops.ops.copy.tiling import WORDS

StoredType = torch.dtype | str | None  # a public argument that says how to store keys and values
STORED_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in (*checks.FLOATS, *QUANTIZED)}
TILE = 2048  # elements of the keys, and as many of the values


def stored_dtype(dtype: Any, name: str = "dtype") -> torch.dtype | None:
    """The argument `name` as a format that has a codec, or None. It is a torch dtype, or its name."""
    if isinstance(dtype, str):
        dtype = STORED_DTYPES.get(dtype.removeprefix("torch."), dtype)
    if dtype is not None:
        checks.check_dtype(name, dtype, STORED_DTYPES.values())
    return dtype


def dense_dtype(dtype: Any, name: str = "dtype") -> torch.dtype | None:
    """`stored_dtype` for a cache without pages."""
    if (stored := stored_dtype(dtype, name)) == INT4:
        raise ValueError(
            f"{name} is int4, which only pages hold: use int8 or float8_e4m3fn here, "
            "or int4 in a PagedCache, kvops.hf.generate or generate_batch"
        )
    return stored


def check_attention_reads(codecs: Codecs) -> None:
    """Raise if the cache stores a dtype that attention cannot read, which is fp64."""
    for codec in codecs:
        checks.check_dtype("the cache", codec.stored, (*DTYPES, *QUANTIZED))


def choose_codecs(k: Layout, v: Layout, dtype: torch.dtype | None) -> Codecs:
    """The keys' and the values' codecs, for a cache of that `dtype` whose first append is `k`, `v`."""
    _check_storable("k", k)
    _check_storable("v", v)
    for name, x in (("k", k), ("v", v)) if dtype == INT4 else ():
        checks.check_dtype(f"{name}, to be stored in 4 bits,", x.dtype, DTYPES)
        if x.shape[3] > MAX_HEAD_DIM:
            raise ValueError(f"{name} has head_dim {x.shape[3]}: 4 bits hold 1 to {MAX_HEAD_DIM}")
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


def four_bits(codec: Codec) -> kernels.nibbles.FourBits:
    """The constexpr that describes a `FourBitCodec` to a kernel."""
    dtype, pairs = kernels.elements.TYPES[codec.read_dtype], codec.dim if codec.by_channel else PAGE_SIZE
    tile_dim, words = max(power_of_two(codec.dim), NIBBLES), codec.data.width
    return kernels.nibbles.FourBits(codec.heads, codec.dim, tile_dim, words, dtype, codec.by_channel, pairs)


def four_bit_options(codecs: Codecs) -> dict[str, Any]:
    """A launch's options, for a kernel that holds one head of a page to round it or to widen it."""
    k, v = map(four_bits, codecs)
    return {"K": k, "V": v, "num_warps": 4 if max(k.tile_dim, v.tile_dim) <= 128 else 8}


def vectors_per_tile(codecs: Sequence[Codec], count: int, gpu: Hardware) -> int:
    """How many key or value vectors a program handles at once, of `count` in all."""
    return gpu.clip(max(gpu.tile(TILE) // power_of_two(max(codec.dim for codec in codecs)), 1), count)
