"""The strided sum.

A tile has three axes, in memory order: kept axes flattened, summed axes flattened (runs), and
the input's fastest axis (columns), which is kept or summed.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvops.kernels.elements import convert, multiple, pointer
from kvops.kernels.interpreter import inline, int64, loop
from kvops.kernels.tiles import unravel


class Walk(NamedTuple):
    """Axes carry the input's stride, then the output's."""

    kept_axes: tuple[Any, ...]
    run_axes: tuple[Any, ...]
    col_axis: Any
    kept: int
    runs: int
    run_span: int  # runs of one program
    run_parts: int
    col_span: int
    col_parts: int
    split_stride: int  # between the outputs of programs that share a sum
    lead: int  # elements from the aligned address that a ragged input is given as, to its first


@dataclass(frozen=True)
class Tile:
    kept: int
    runs: int
    cols: int
    keep_cols: bool
    unit: bool  # whether the input's columns are neighbours
    ragged: bool  # whether runs start anywhere, so that their unaligned ends are read apart
    grain: int
    out_grain: int  # above 1, the output's columns are neighbours too
    wide: bool
    input: Any
    accumulator: Any
    output: Any


@inline
def load(x, offset, mask, TILE: tl.constexpr):
    return convert(tl.load(x + offset, mask, other=0), TILE.input, TILE.accumulator)


@inline
def accumulate(x, kept, run_part, col_part, walk, TILE: tl.constexpr):
    """A program's share of the input, summed to [kept, cols], or to [kept, 1]."""
    STRIDE_GRAIN: tl.constexpr = 1 if TILE.ragged else TILE.grain
    kept_start = unravel(kept, walk.kept_axes, 0, TILE.wide, STRIDE_GRAIN)
    first_run, first_col = (
        int64(run_part) * walk.run_span,
        multiple(int64(col_part) * walk.col_span, TILE.cols),
    )
    run_stop = tl.minimum(first_run + walk.run_span, int64(walk.runs))
    col_stop = tl.minimum(first_col + walk.col_span, int64(walk.col_axis.size))

    total = tl.full([TILE.kept, TILE.runs, TILE.cols], 0, TILE.accumulator)
    if TILE.ragged:
        ends = tl.full([TILE.kept, TILE.runs, 2 * TILE.grain], 0, TILE.accumulator)
    for run_tile in loop(first_run, run_stop, TILE.runs):
        run = run_tile + tl.arange(0, TILE.runs)
        start = (kept_start[:, None] + unravel(run, walk.run_axes, 0, TILE.wide, STRIDE_GRAIN)[None, :])[
            :, :, None
        ]
        live = ((kept < walk.kept)[:, None] & (run < run_stop)[None, :])[:, :, None]
        length = multiple(int64(walk.col_axis.size), TILE.grain)
        if TILE.ragged:
            head = start + walk.lead
            tail = head + walk.col_axis.size
            start = multiple(head + TILE.grain - 1, TILE.grain)
            length = multiple(tail - start, TILE.grain)
            lane = tl.arange(0, 2 * TILE.grain)[None, None, :] - TILE.grain
            end = tl.where(lane < 0, start, start + length) + lane
            ends += load(x, end, live & (end >= head) & (end < tail) & (col_part == 0), TILE)
        for col_tile in loop(first_col, col_stop, TILE.cols):
            col = (multiple(col_tile, TILE.cols) + tl.arange(0, TILE.cols))[None, None, :]
            step = col if TILE.unit else col * walk.col_axis.strides[0]
            total += load(x, start + step, live & (col < length), TILE)

    result = tl.sum(total, 1)
    if not TILE.keep_cols:
        result = tl.sum(result, 1, keep_dims=True)
    if TILE.ragged:
        result += tl.sum(tl.sum(ends, 1), 1, keep_dims=True)
    return result


@triton.jit
def strided_sum(out, x, beta_bits, walk, TILE: tl.constexpr, ADD: tl.constexpr):
    """A program sums a span of runs and columns for one tile of outputs, always in the same order.

    Where programs share a sum, each writes its own partial result for a second launch to add up.
    """
    col_part = tl.program_id(0) % walk.col_parts
    run_part = tl.program_id(0) // walk.col_parts % walk.run_parts
    kept = int64(tl.program_id(0) // walk.col_parts // walk.run_parts) * TILE.kept + tl.arange(0, TILE.kept)
    result = accumulate(pointer(x, TILE.input, TILE.grain), kept, run_part, col_part, walk, TILE)

    target = pointer(out, TILE.output, TILE.out_grain)
    target += unravel(kept, walk.kept_axes, 1, TILE.wide, TILE.out_grain)[:, None]
    mask = (kept < walk.kept)[:, None]
    if TILE.keep_cols:
        col = (int64(col_part) * TILE.cols + tl.arange(0, TILE.cols))[None, :]
        target += int64(run_part) * multiple(walk.split_stride, TILE.out_grain)
        target += col if TILE.out_grain > 1 else col * walk.col_axis.strides[1]
        mask &= col < multiple(walk.col_axis.size, TILE.out_grain)
    else:
        target += int64(run_part * walk.col_parts + col_part) * walk.split_stride

    FLOATS: tl.constexpr = TILE.output.is_floating()
    FINAL: tl.constexpr = tl.float64 if FLOATS and TILE.accumulator == tl.int64 else TILE.accumulator
    result = result.to(FINAL)
    if ADD:
        beta = int64(beta_bits).to(tl.float64, bitcast=True) if FLOATS else int64(beta_bits)
        result += beta.to(FINAL) * convert(tl.load(target, mask), TILE.output, FINAL)
    tl.store(target, convert(result, FINAL, TILE.output), mask)
