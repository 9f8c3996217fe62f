"""Choosing the tile and the grid for the copy and interleave kernels.

A copy is described by merged axes (`formats.layout.merge_axes`), each with a stride for every tensor, the
destination's first. A tile's columns run along the destination's fastest axis, and its rows over all other
axes. A grain is the number of elements in one aligned vector load.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from kvops import kernels
from kvops.devices import Hardware
from kvops.formats.layout import VECTOR_BYTES, Axis, Layout, cdiv, grain, merge_axes, power_of_two

THREADS = 128  # in one program
TILE_BYTES = 4096  # read plus written by one program: with less, an H100 cannot start programs fast enough
TRANSPOSE_BYTES = 16384  # the same, for a copy that transposes
MIN_FILL = 7 / 8  # rows that fill less than this share of their tiles are cut up by `fold_columns`
MAX_TILE = 4096  # elements in a tile whose loads are not vectorized, since each load takes a register
# The dtype that moves raw bits, by its size in bytes.
WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Tiling(NamedTuple):
    """How a kernel covers one copy: run-time sizes and strides, the constexpr tile, and the grid's size."""

    walk: kernels.tiles.Walk
    tile: kernels.tiles.Tile
    programs: int


def as_words(dst: Layout, src: Layout) -> tuple[Layout, Layout]:
    """Reinterprets a copy between equal dtypes as one of raw integers, up to 8 bytes wide.

    The integers are the widest that both layouts' alignment and strides allow.
    """
    width = dst.dtype.itemsize
    in_bytes = [(*(stride * width for stride in layout.strides), 1) for layout in (dst, src)]
    axes = merge_axes((*dst.shape, width), *in_bytes)
    contiguous_bytes = axes.pop(0).size if axes and axes[0].strides == (1, 1) else 1
    word = math.gcd(
        8, contiguous_bytes, dst.alignment, src.alignment, *(s for axis in axes for s in axis.strides)
    )
    shape = (contiguous_bytes // word, *(axis.size for axis in axes))
    dst_strides, src_strides = ((1, *(axis.strides[i] // word for axis in axes)) for i in (0, 1))
    dst = dst._replace(shape=shape, strides=dst_strides, dtype=WORDS[word])
    src = src._replace(shape=shape, strides=src_strides, dtype=WORDS[word])
    return dst, src


def _transposed_axis(axes: Sequence[Axis]) -> int:
    """The index of the axis along which the first source is fastest.

    `axes[0]` is the destination's fastest axis, so the result is 0 unless the copy is a transpose.
    """
    moving = [i for i, axis in enumerate(axes) if axis.strides[1]]
    return min(moving, key=lambda i: axes[i].strides[1]) if 0 in moving else 0


def fold_columns(axes: list[Axis], tiled: Tiling) -> list[Axis]:
    """Axes that waste less of each tile, for rows whose width is far from a power of two.

    A tile is a power of two wide, so rows of 96 fill only three quarters of it, and a program that moves
    fewer bytes takes as long to start. Such rows are cut into rows of one vector each. In any other case
    `axes` is returned unchanged.
    """
    cols, vector = tiled.walk.col_axis, tiled.tile.col_grain
    filled = cols.size >= MIN_FILL * tiled.walk.col_tiles * tiled.tile.cols
    if filled or tiled.walk.rows == 1 or _transposed_axis(axes):
        return axes
    vectors = Axis(cols.size // vector, tuple(stride * vector for stride in cols.strides))
    return [Axis(vector, cols.strides), vectors, *axes[1:]]


def _access(
    layout: Layout, index: int, axes: Sequence[Axis], repeat_stride: int, max_grain: int
) -> kernels.tiles.Access:
    """How the kernel may load or store tensor number `index`: its stride-1 tile axis, and its vector width.

    The width is at most `max_grain` elements, and divides the address, the other strides and `repeat_stride`.
    """
    element = kernels.elements.TYPES[layout.dtype]
    for unit, axis in enumerate(axes[:2]):
        if axis.strides[index] == 1:
            others = (other.strides[index] for i, other in enumerate(axes) if i != unit)
            return kernels.tiles.Access(
                element,
                unit,
                grain(layout.dtype, layout.alignment, max_grain, axis.size, repeat_stride, *others),
            )
    return kernels.tiles.Access(element, -1, 1)


def tile_axes(
    axes: list[Axis],
    layouts: Sequence[Layout],
    gpu: Hardware,
    *,
    repeat_stride: int = 0,
    tile_rows: int | None = None,
) -> Tiling:
    """Chooses the tile and the grid for a copy over the merged `axes`.

    `layouts` has the destination and then the sources. Columns follow the destination's fastest axis; in a
    transpose, rows start with the source's fastest axis. `repeat_stride` is the distance between a
    broadcast's repeated stores, and `tile_rows` overrides the tile's height.
    """
    transposed_axis = _transposed_axis(axes)
    if transposed_axis:
        axes = [axes[0], axes[transposed_axis], *axes[1:transposed_axis], *axes[transposed_axis + 1 :]]
    axes = axes or [Axis(1, (1,) * len(layouts))]
    if len(axes) == 1:
        axes = [*axes, Axis(1, (0,) * len(layouts))]
    rows, cols = math.prod(axis.size for axis in axes[1:]), axes[0].size

    # The same vector length for all tensors keeps each thread on the same elements from load to store.
    widest = max(layout.dtype.itemsize for layout in layouts)
    max_grain = VECTOR_BYTES if transposed_axis else VECTOR_BYTES // widest
    tensors = tuple(_access(x, i, axes, 0 if i else repeat_stride, max_grain) for i, x in enumerate(layouts))
    col_grain, row_grain = (max((t.grain for t in tensors if t.unit_axis == i), default=1) for i in (0, 1))

    tile_bytes = TRANSPOSE_BYTES if transposed_axis else TILE_BYTES
    elements = power_of_two(tile_bytes // sum(x.dtype.itemsize for x in layouts))
    elements = gpu.tile(min(elements, MAX_TILE * min(tensor.grain for tensor in tensors)))
    if transposed_axis:
        edge = min(power_of_two(axes[1].size), power_of_two(math.isqrt(elements)))
        tile_cols = min(power_of_two(cols), elements // edge)
    else:
        # A flat copy has the same tile at every length, so a growing tensor triggers no recompile.
        tile_cols = elements if rows == 1 else min(power_of_two(cols), elements)
    tile_rows, tile_cols = gpu.clip(tile_rows or elements // tile_cols, rows), gpu.clip(tile_cols, cols)

    walk = kernels.tiles.Walk(axes[0], tuple(axes[1:]), rows, cdiv(cols, tile_cols))
    tile = kernels.tiles.Tile(tile_rows, tile_cols, row_grain, col_grain, rows >= 2**31, tensors)
    return Tiling(walk, tile, cdiv(rows, tile_rows) * walk.col_tiles)
