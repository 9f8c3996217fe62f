"""Addressing query, key and value vectors in tiles, whatever their format. Attention and appends share it.

A tile is a power of two wide, so attention holds a vector as a tuple of one or two parts: 96 as 64 and 32.
Where a stored word holds several elements, a part may be cut into that many planes: of four, plane `i` has
the channels `i`, `i + 4`, `i + 8` and so on.
"""

from dataclasses import dataclass
from typing import Any

import triton.language as tl

from kvops.kernels.elements import multiple, pointer
from kvops.kernels.interpreter import inline, int64


@dataclass(frozen=True)
class Operand:
    """What the compiler may assume about the queries, the keys or the values."""

    dtype: Any
    dim: int
    tile_dim: int  # `dim` rounded up to a power of two, at least 16
    parts: tuple[int, ...]  # the width of each part
    unit: bool  # whether head_dim has stride 1
    grain: int  # elements in the widest aligned load


@inline
def offset(index, stride, X: tl.constexpr):
    """`index * stride` in 64 bits, written so that the compiler knows the result is aligned to X's grain."""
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
def split_planes(x):
    """Cuts `x` [n, width] into four planes, [n, width / 4]."""
    even, odd = tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 4, 2, 2]))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@inline
def join_planes(planes, PLANES: tl.constexpr):
    """Joins each PLANES consecutive tiles of the tuple `planes` into one. Returns a tuple."""
    parts = ()
    for i in tl.static_range(0, len(planes), PLANES):
        if PLANES == 4:
            even, odd = tl.interleave(planes[i], planes[i + 2]), tl.interleave(planes[i + 1], planes[i + 3])
            parts += (tl.interleave(even, odd),)
        elif PLANES == 2:
            parts += (tl.interleave(planes[i], planes[i + 1]),)
        else:
            parts += (planes[i],)
    return parts


@inline
def vector_pointers(address, strides, row, vector, tokens, CODEC: tl.constexpr):
    """Pointers [vectors, tile_dim] into one batch `row` of a [batch, heads, tokens, head_dim] tensor.

    `vector` [vectors] is `token * heads + head`. Also returns the mask [vectors] of the vectors that exist.
    """
    dim = tl.arange(0, CODEC.tile_dim)
    start = pointer(address, CODEC.outside, CODEC.grain) + int64(row) * multiple(strides[0], CODEC.grain)
    offset = vector % CODEC.heads * multiple(strides[1], CODEC.grain)
    offset += vector // CODEC.heads * multiple(strides[2], CODEC.grain)
    element = dim if CODEC.unit else int64(dim) * strides[3]
    return start + offset[:, None] + element[None, :], vector // CODEC.heads < tokens


@inline
def element_mask(live, CODEC: tl.constexpr):
    """Widens a mask [vectors] to [vectors, tile_dim], leaving out the padding past head_dim."""
    return live[:, None] & (tl.arange(0, CODEC.tile_dim) < CODEC.dim)[None, :]
