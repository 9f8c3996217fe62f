"""How kernels store and load a tile of keys or values in each format.

`kvops/formats/codec.py` describes the formats. The callers find a tile's addresses, in a dense cache or in
pages, and the functions here do the rest:

Appends call `load_or_make_centers` and `store_encoded`, and dequantized copies call `load_dequantized`.
These take a `Codec`.

Attention multiplies quantized tiles as they are, and applies scales and centers to the much smaller products.
Its functions, from `load_operands` on, take the softmax's config `C` and an `Operand` `X`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl

from kvops.formats import codec
from kvops.kernels.centers import add_weighted_centers, center_scores, query_terms, seen_centers
from kvops.kernels.elements import (
    convert,
    from_fp8,
    from_fp8_pairs,
    from_int8,
    from_int8_pairs,
    from_rounded,
    multiple,
    to_fp8,
    to_int8,
)
from kvops.kernels.interpreter import inline, int64
from kvops.kernels.nibbles import load_planes, load_rounded
from kvops.kernels.vectors import dims_of, element_mask, load_vectors

FP8_MAX, INT8_MAX = (tl.constexpr(codec.LARGEST[dtype]) for dtype in (codec.FP8, torch.int8))
MIN_SCALE = tl.constexpr(codec.MIN_SCALE)


@dataclass(frozen=True)
class Codec:
    """The constexprs for moving keys or values between a cache and a tensor outside it, either way."""

    heads: int
    dim: int
    tile_dim: int  # `dim` rounded up to a power of two
    outside: Any  # the element type of the tensor that is appended, or read into
    stored: Any
    quantized: bool
    centered: bool
    unit: bool  # whether head_dim has stride 1 outside
    grain: int  # elements in the widest aligned load outside


@inline
def quantize(x, TYPE: tl.constexpr, NATIVE_FP8: tl.constexpr):
    """Quantizes fp32 `x` [vectors, tile_dim] to the 8-bit TYPE. Returns the bytes, and scales [vectors].

    A vector's scale maps its largest finite element to the type's largest.
    """
    LIMIT: tl.constexpr = FP8_MAX if TYPE.is_fp8() else INT8_MAX
    magnitude = tl.abs(x)
    largest = tl.max(tl.where(magnitude < float("inf"), magnitude, 0.0), 1)
    scale = tl.maximum(largest * (1 / LIMIT), MIN_SCALE)
    scaled = x * tl.div_rn(tl.full(scale.shape, 1, tl.float32), scale)[:, None]
    if TYPE.is_fp8():
        return to_fp8(scaled, TYPE, NATIVE_FP8), scale
    else:  # int8 has no NaN, so the scale carries it
        return to_int8(scaled), tl.where(tl.max((x != x).to(tl.int32), 1) != 0, float("nan"), scale)


@inline
def load_or_make_centers(source, strides, into_run, fresh, live, held, CODEC: tl.constexpr):
    """Returns each appended key's center, [vectors, tile_dim], and stores the centers of new runs.

    `source` points to the appended keys, and `held` [vectors] to their runs' centers in the cache. A run is
    `fresh` if it starts in this append. Another program may not have stored a fresh run's center yet, so that
    center is made from the run's first key, which is `into_run` tokens before `source`.
    """
    first = source - (int64(into_run) * multiple(strides[2], CODEC.grain))[:, None]
    key = convert(tl.load(first, element_mask(live & fresh, CODEC), other=0.0), CODEC.outside, tl.float32)
    new = convert(convert(key, tl.float32, tl.bfloat16), tl.bfloat16, tl.float32)
    new = tl.where(tl.abs(new) < float("inf"), new, 0.0)
    held = held[:, None] + tl.arange(0, CODEC.tile_dim)[None, :]
    old = convert(tl.load(held, element_mask(live & ~fresh, CODEC), other=0.0), tl.bfloat16, tl.float32)
    tl.store(held, convert(new, tl.float32, tl.bfloat16), element_mask(live & (into_run == 0), CODEC))
    return tl.where(fresh[:, None], new, old)


@inline
def store_encoded(
    x, center, live, target, target_scales, place, CODEC: tl.constexpr, NATIVE_FP8: tl.constexpr
):
    """Converts or quantizes `x` [vectors, tile_dim], and stores the `live` vectors and their scales.

    `place` has the elements' offsets from `target`, then the scales' offsets from `target_scales`. `center`
    is from `load_or_make_centers`, or None for a codec without centers.
    """
    if CODEC.quantized:
        x = convert(x, CODEC.outside, tl.float32)
        if CODEC.centered:
            rest = x - center
            nearer = tl.sum(rest * rest, 1) < tl.sum(x * x, 1)
            x = tl.where(nearer[:, None], rest, x)
        x, scale = quantize(x, CODEC.stored, NATIVE_FP8)
        tl.store(target_scales + place[1], tl.where(nearer, -scale, scale) if CODEC.centered else scale, live)
    else:
        x = convert(x, CODEC.outside, CODEC.stored)
    tl.store(target + place[0], x, element_mask(live, CODEC))


@inline
def load_dequantized(vectors, scales, centers, live, CODEC: tl.constexpr, NATIVE_FP8: tl.constexpr):
    """Loads a quantized tile, and returns it in the dtype of the tensor outside the cache.

    `vectors` [vectors, tile_dim], `scales` [vectors] and `centers` [vectors] are pointers.
    """
    x = convert(tl.load(vectors, element_mask(live, CODEC)), CODEC.stored, tl.float32, NATIVE_FP8)
    scale = tl.load(scales, live)[:, None]
    x *= scale
    if CODEC.centered:
        center = tl.load(centers[:, None] + tl.arange(0, CODEC.tile_dim)[None, :], element_mask(live, CODEC))
        # A centered key has a negative scale, so `x` is minus its difference from the center.
        x = tl.where(scale < 0, convert(center, tl.bfloat16, tl.float32) - x, x)
    return from_rounded(x, CODEC.outside)


class Stored(NamedTuple):
    """Pointers to keys or to values. `scales` and `centers` are placeholders where the format has none."""

    vectors: Any
    scales: Any
    centers: Any


class Scaling(NamedTuple):
    """What `dequantize_scores` loaded for a tile, and the product with the values needs again."""

    value_scale: Any  # [1, keys]
    centers: Any  # [CENTER_ROWS, width] for each part
    key_scale: Any  # [keys]; negative for a centered key


@inline
def load_operands(stored, live, strides, X: tl.constexpr, C: tl.constexpr):
    """Loads a tile of `stored` keys or values as a product's operand: [keys, width] for each part or plane.

    The elements are converted to `C.dot_type`. 8 bits' scales and centers are not applied.
    """
    operands = ()
    if C.four_bits:
        F: tl.constexpr = X.rounded
        for i in tl.static_range(len(X.parts)):
            if C.planes == 4:
                operands += load_planes(stored, C.keys, i * X.parts[0], X.parts[i], F)
            else:
                tile = load_rounded(stored, C.keys, i * X.parts[0], X.parts[i], F)
                operands += (convert(tile, F.dtype, C.dot_type),)
    else:
        parts = load_vectors(stored.vectors, live, strides, X)
        for i in tl.static_range(len(parts)):
            if X.dtype.is_fp8():
                operands += (from_fp8(parts[i], X.dtype, C.native_fp8).to(C.dot_type),)
            elif C.eight_bits:
                operands += (from_int8(parts[i], C.ptx).to(C.dot_type),)
            else:
                operands += (convert(parts[i], X.dtype, C.dot_type),)
    return operands


@inline
def load_pairs(stored, live, X: tl.constexpr, C: tl.constexpr):
    """`load_operands` for 8-bit values, as two tiles [keys, width / 2] a part: even and odd elements.

    A GPU transposes 16-bit words on their way out of shared memory; bytes it would fetch one by one.
    """
    ALIGNMENT: tl.constexpr = X.grain
    words, operands = tl.multiple_of(stored.vectors.to(tl.pointer_type(tl.uint16)), ALIGNMENT), ()
    for i in tl.static_range(len(X.parts)):
        pair = dims_of(X, i, 2)
        x = tl.load(words[:, None] + pair[None, :], live[:, None] & (pair < X.dim // 2)[None, :], other=0)
        if X.dtype.is_fp8():
            even, odd = from_fp8_pairs(x, C.native_fp8)
        else:
            even, odd = from_int8_pairs(x, C.ptx)
        operands += (even.to(C.dot_type), odd.to(C.dot_type))
    return operands


@inline
def value_scales(scales, live, C: tl.constexpr):
    """The values' scales, [keys].

    A key that is not live has weight 0, but its scale may be unwritten memory, and 0 * NaN is NaN. So those
    scales are made finite. In fp8 a clamp of the bits does that. In int8 a live scale may be NaN and must
    stay so.
    """
    scale = tl.abs(tl.load(scales)) if C.latent else tl.load(scales)
    if C.v.dtype.is_fp8():
        return tl.minimum(scale.to(tl.uint32, bitcast=True), 0x7F000000).to(tl.float32, bitcast=True)
    else:
        return tl.where(live, scale, 1.0)


@inline
def prepare_center_queries(q, C: tl.constexpr):
    """The queries in the form that `dequantize_scores` multiplies by centers. Done once, before the loop."""
    return query_terms(q, C.q.dtype) if C.eight_bits else q


@inline
def dequantize_scores(score, center_queries, k, v, first_key, key_range, live, strides, C: tl.constexpr):
    """Turns `q @ k.T` over quantized keys, [rows, keys], into the product with the real keys.

    `k` and `v` are the tile's `Stored` pointers. Returns the product, and the tile's `Scaling`.
    """
    K: tl.constexpr = C.k
    key_scale = tl.load(k.scales)  # [keys]; if one is unwritten, the softmax masks its score
    score *= tl.abs(key_scale)[None, :]
    value_scale = value_scales(k.scales if C.latent else v.scales, live, C)[None, :]
    centers = load_vectors(k.centers, seen_centers(first_key, key_range, C.keys), strides, K)
    score += center_scores(center_queries, centers, key_scale < 0)
    return score, Scaling(value_scale, centers, key_scale)


@inline
def dequantize_rest_scores(score, v):
    """`dequantize_scores` for the end of a latent key, which is stored as `v` and so has no center."""
    return score * tl.load(v.scales)[None, :]


@inline
def add_value_offsets(totals, weights, scaling, C: tl.constexpr):
    """Adds to `totals` the share of `weights @ values` that the scaled tile of quantized values lacks.

    That is the centers' share, if the values are centered: in latent attention, where they are the keys.
    """
    if C.latent:
        totals = add_weighted_centers(totals, weights, scaling.centers, scaling.key_scale < 0)
    return totals


@inline
def load_values(v, keys, live, strides, C: tl.constexpr):
    """The right operand of `weights @ values`, as a tuple of tiles. Latent attention reuses `keys`."""
    V: tl.constexpr = C.v
    if C.latent:
        return keys
    elif C.planes == 2:
        return load_pairs(v, live, V, C)
    else:
        return load_operands(v, live, strides, V, C)
