"""Merging finished results of attention over disjoint keys, by their log-sum-exps."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from kvops.kernels.elements import convert, load_float, pointer
from kvops.kernels.interpreter import int64
from kvops.kernels.launch import chain
from kvops.kernels.tiles import Access, unravel


@dataclass(frozen=True)
class Config:
    dtype: Any  # of the result
    parts: tuple[Access, ...]
    dim: int
    rows: int  # a tile is [rows, columns]
    columns: int
    wide: bool  # whether a row's index needs 64 bits


@triton.jit
def merge_results(out, lse, outs, lses, axes, dim_strides, count, C: tl.constexpr, CHAINED: tl.constexpr):
    """A program merges one tile of the `count` vectors. `out` and `lse` are dense.

    `axes` lead to a vector. They have the strides of each of `outs`, and then of each of `lses`.
    """
    COLUMN_TILES: tl.constexpr = (C.dim + C.columns - 1) // C.columns
    row = int64(tl.program_id(0) // COLUMN_TILES) * C.rows + tl.arange(0, C.rows)[:, None]
    column = tl.program_id(0) % COLUMN_TILES * C.columns + tl.arange(0, C.columns)[None, :]
    chain(CHAINED)

    scores, peak = (), tl.full([C.rows, 1], float("-inf"), tl.float32)
    for i in tl.static_range(len(outs)):
        at = pointer(lses[i], tl.float32) + unravel(row, axes, len(outs) + i, C.wide)
        scores += (tl.load(at, row < count, other=float("-inf")),)
        peak = tl.maximum(peak, scores[i])
    peak = tl.where(peak == float("-inf"), 0.0, peak)
    total, weight = tl.full([C.rows, C.columns], 0, tl.float32), tl.full([C.rows, 1], 0, tl.float32)
    for i in tl.static_range(len(outs)):
        at = pointer(outs[i], C.parts[i].dtype, C.parts[i].grain)
        at += unravel(row, axes, i, C.wide, C.parts[i].grain)
        at += column if C.parts[i].unit_axis == 0 else int64(column) * dim_strides[i]
        share = tl.exp(scores[i] - peak)
        total += share * load_float(at, (scores[i] != float("-inf")) & (column < C.dim))
        weight += share

    merged = convert(total * tl.where(weight == 0, 1.0, 1 / weight), tl.float32, C.dtype)
    target = pointer(out, C.dtype, 128 // C.dtype.primitive_bitwidth) + row * C.dim + column
    tl.store(target, merged, (row < count) & (column < C.dim))
    tl.store(
        pointer(lse, tl.float32) + row + 0 * column, peak + tl.log(weight), (row < count) & (column == 0)
    )
