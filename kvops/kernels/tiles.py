"""Walking strided tensors in tiles: columns along their first axis, rows over all the others."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

from kvops.formats.layout import Axis
from kvops.kernels.elements import multiple, pointer
from kvops.kernels.interpreter import inline, int64


@dataclass(frozen=True)
class Access:
    """What the compiler may assume about one tensor."""

    dtype: Any
    unit_axis: int  # the axis whose stride is 1, or -1
    grain: int  # elements in one load; divides the address and every other stride


@dataclass(frozen=True)
class Tile:
    """The constexprs of an elementwise kernel's tile, [rows, cols], and of each tensor that it accesses."""

    rows: int
    cols: int
    row_grain: int  # divides the size of axis 1
    col_grain: int  # divides the size of axis 0
    wide: bool  # whether a row's index needs 64 bits
    tensors: tuple[Access, ...]


class Walk(NamedTuple):
    """The sizes and strides that go with a Tile; a change in them compiles nothing."""

    col_axis: Axis
    row_axes: tuple[Axis, ...]
    rows: int
    col_tiles: int


@inline
def unravel(index, axes, TENSOR: tl.constexpr, WIDE: tl.constexpr, GRAIN: tl.constexpr = 1):
    """One tensor's offsets at a flat index over `axes`, whose strides are multiples of GRAIN."""
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.uint32  # 64-bit division is several times slower
    index = index.to(INDEX)
    offset = 0
    for i in tl.static_range(len(axes) - 1):
        size = axes[i].size.to(INDEX)
        offset += int64(index % size) * multiple(axes[i].strides[TENSOR], GRAIN)
        index = index // size
    return offset + int64(index) * multiple(axes[len(axes) - 1].strides[TENSOR], GRAIN)


@inline
def locate(program, walk, TILE: tl.constexpr):
    """The rows and columns of a program's tile, and which of its elements exist."""
    row = int64(program // walk.col_tiles) * TILE.rows + tl.arange(0, TILE.rows)
    col = int64(program % walk.col_tiles) * TILE.cols + tl.arange(0, TILE.cols)
    in_rows = row < multiple(walk.rows, TILE.row_grain)
    in_cols = col < multiple(walk.col_axis.size, TILE.col_grain)
    return row, col, in_rows[:, None] & in_cols[None, :]


@inline
def row_pointers(address, row, walk, TILE: tl.constexpr, TENSOR: tl.constexpr):
    """Pointers [rows] to the first element of each `row` in the tensor numbered TENSOR."""
    ACCESS: tl.constexpr = TILE.tensors[TENSOR]
    start = pointer(address, ACCESS.dtype, ACCESS.grain)
    if ACCESS.unit_axis != 1:
        return start + unravel(row, walk.row_axes, TENSOR, TILE.wide, ACCESS.grain)
    elif len(walk.row_axes) == 1:
        return start + row
    else:
        # Spelled out, so that the compiler sees neighbouring rows as neighbours in memory.
        INDEX: tl.constexpr = tl.int64 if TILE.wide else tl.uint32
        size = multiple(walk.row_axes[0].size.to(INDEX), ACCESS.grain)
        outer = unravel(row.to(INDEX) // size, walk.row_axes[1:], TENSOR, TILE.wide, ACCESS.grain)
        return start + (outer + int64(row.to(INDEX) % size))


@inline
def pointers(address, row, col, walk, TILE: tl.constexpr, TENSOR: tl.constexpr):
    """Pointers [rows, cols] to a tile of the tensor numbered TENSOR, whose first element is at `address`."""
    ACCESS: tl.constexpr = TILE.tensors[TENSOR]
    if ACCESS.unit_axis != 0:
        col = col * multiple(walk.col_axis.strides[TENSOR], ACCESS.grain)
    return row_pointers(address, row, walk, TILE, TENSOR)[:, None] + col[None, :]
