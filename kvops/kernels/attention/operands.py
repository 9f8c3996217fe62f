"""Loading attention's queries, keys and values as tiles. `C` is a `softmax.Config`.

A tile is a power of two wide, so vectors are held as a tuple of one or two parts: 96 as 64 and 32.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

from kvops.kernels.elements import convert, from_fp8, from_fp8_pairs, from_int8, from_int8_pairs, multiple
from kvops.kernels.interpreter import inline, int64


@dataclass(frozen=True)
class Operand:
    """What the compiler may assume about the queries, the keys or the values."""

    dtype: Any
    dim: int
    tile_dim: int  # `dim` rounded up to a power of two, at least 16
    parts: tuple[int, ...]  # the width of each part
    unit: bool  # whether head_dim has stride 1
    grain: int


class Stored(NamedTuple):
    """Pointers to keys or to values. Only 8-bit ones have scales, and only such keys have centers."""

    vectors: Any
    scales: Any
    centers: Any


@inline
def offset(index, stride, X: tl.constexpr):
    return int64(index) * multiple(stride, X.grain)


@inline
def dims_of(X: tl.constexpr, PART: tl.constexpr, AT_ONCE: tl.constexpr = 1):
    """The indices along head_dim of one part, [width]. They count words of AT_ONCE elements."""
    WIDTH: tl.constexpr = X.parts[PART] // AT_ONCE
    return PART * X.parts[0] // AT_ONCE + tl.arange(0, WIDTH)


@inline
def load_vectors(starts, live, strides, X: tl.constexpr):
    """A tile [n, width] for each part of the vectors at `starts` [n]. Those not `live` read as 0."""
    parts = ()
    for i in tl.static_range(len(X.parts)):
        dim = dims_of(X, i)
        element = dim if X.unit else int64(dim) * strides[3]
        pointers = starts[:, None] + element[None, :]
        parts += (tl.load(pointers, live[:, None] & (dim < X.dim)[None, :], other=0.0),)
    return parts


@inline
def load_queries(starts, live, strides, C: tl.constexpr):
    """The queries for `k`, and those for `v`. Only latent attention uses the second."""
    Q: tl.constexpr = C.q
    REST: tl.constexpr = C.q_rest
    q = load_vectors(starts, live, strides, Q)
    if C.latent:
        return q, load_vectors(starts + Q.dim, live, strides, REST)
    else:
        return q, q


@inline
def load_operands(starts, live, strides, X: tl.constexpr, C: tl.constexpr):
    """Keys or values in the type of a product: [keys, width] for each part. Scales are not applied."""
    parts, operands = load_vectors(starts, live, strides, X), ()
    for i in tl.static_range(len(parts)):
        if X.dtype.is_fp8():
            operands += (from_fp8(parts[i], X.dtype, C.native_fp8).to(C.dot_type),)
        elif C.quantized:
            operands += (from_int8(parts[i], C.ptx).to(C.dot_type),)
        else:
            operands += (convert(parts[i], X.dtype, C.dot_type),)
    return operands


@inline
def load_pairs(starts, live, X: tl.constexpr, C: tl.constexpr):
    """`load_operands` for 8-bit values, as two tiles [keys, width / 2] a part: even and odd elements.

    A GPU transposes 16-bit words on their way out of shared memory; bytes it would fetch one by one.
    """
    ALIGNMENT: tl.constexpr = X.grain
    words, operands = tl.multiple_of(starts.to(tl.pointer_type(tl.uint16)), ALIGNMENT), ()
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
