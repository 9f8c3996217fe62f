"""The kernel behind `kvops.sum`: a deterministic sum over any axes of a strided tensor.

`kvops.ops.sum.sum_plan` reduces the input to three axes, which a tile has too:

- *kept*: the axes that remain in the output, flattened;
- *runs*: the summed axes, flattened. A run is the strip of columns at one index of this axis;
- *columns*: the input's fastest axis, which is either kept or summed, and is in neither of the above.

Summed runs are *ragged* if they start at unaligned addresses. The aligned middle of each is then read with
vector loads, and its two ends in a separate loop.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvops.formats.layout import Axis
from kvops.kernels.elements import convert, multiple, pointer
from kvops.kernels.interpreter import inline, int64, loop
from kvops.kernels.launch import chain
from kvops.kernels.tiles import unravel


class Walk(NamedTuple):
    """A launch's run-time sizes and strides. Each axis has the input's stride, then the output's."""

    kept_axes: tuple[Axis, ...]
    run_axes: tuple[Axis, ...]
    col_axis: Axis
    kept: int  # the product of the sizes in `kept_axes`
    runs: int  # the product of the sizes in `run_axes`
    cols: int  # if ragged, the most columns that an aligned middle can have
    run_span: int  # runs that one program sums
    run_parts: int  # programs along the runs
    col_span: int  # columns that one program takes
    col_parts: int  # programs along the columns
    split_stride: int  # elements between the partial sums of programs that share an output
    lead: int  # a ragged input's address is rounded down to a vector; this many elements precede the input
    end: int  # elements from the rounded address to the end of the input


@dataclass(frozen=True)
class Tile:
    """The constexpr config. A program loads [kept, runs, cols] elements at a time."""

    kept: int
    runs: int
    cols: int
    keep_cols: bool  # whether the columns are an output axis, rather than summed
    unit_stride: bool  # whether the input's columns are contiguous
    ragged: bool  # whether runs start unaligned, so that their ends are read separately
    grain: int  # elements in one vector load
    out_grain: int  # elements in one vector store; above 1 only if the output's columns are contiguous
    index_64_bits: bool  # whether a kept or run index needs 64 bits
    input: Any  # this and the next two are Triton dtypes
    accumulator: Any
    output: Any


@inline
def run_starts(kept, first_run, run_stop, walk, TILE: tl.constexpr):
    """The element offset of each run in a tile, and which runs exist: [kept, runs, 1] each."""
    GRAIN: tl.constexpr = 1 if TILE.ragged else TILE.grain
    run = first_run + tl.arange(0, TILE.runs)
    start = unravel(kept, walk.kept_axes, 0, TILE.index_64_bits, GRAIN)[:, None]
    start += unravel(run, walk.run_axes, 0, TILE.index_64_bits, GRAIN)[None, :]
    return start[:, :, None], ((kept < walk.kept)[:, None] & (run < run_stop)[None, :])[:, :, None]


@inline
def aligned_middle(start, walk, TILE: tl.constexpr):
    """For ragged runs that begin at `start`, the offset and length of the part made of whole vectors."""
    middle = multiple(start + walk.lead + TILE.grain - 1, TILE.grain)
    return middle, multiple(start + walk.lead + walk.col_axis.size - middle, TILE.grain)


@inline
def load_tile(x, kept, first_run, run_stop, first_col, walk, TILE: tl.constexpr):
    """Loads [kept, runs, cols] input elements, 0 out of bounds. Of ragged runs, only the middles."""
    start, live = run_starts(kept, first_run, run_stop, walk, TILE)
    if TILE.ragged:
        start, length = aligned_middle(start, walk, TILE)
    else:
        length = multiple(walk.col_axis.size, TILE.grain)
    col = (multiple(first_col, TILE.cols) + tl.arange(0, TILE.cols))[None, None, :]
    col_offset = col if TILE.unit_stride else col * walk.col_axis.strides[0]
    return tl.load(x + start + col_offset, live & (col < length), other=0)


@inline
def load_vector(x, first, live, walk, TILE: tl.constexpr):
    """Loads one aligned vector at each offset `first` [kept, runs, 1], in the accumulator's dtype.

    The input's last vector may be partial, so it is loaded under a mask: nothing past the end is read.
    """
    element = tl.arange(0, TILE.grain)[None, None, :]
    aligned_end = multiple(int64(walk.end), TILE.grain)
    last = tl.load(x + aligned_end + element, aligned_end + element < walk.end, other=0)
    return convert(
        tl.load(x + first + element, live & (first < aligned_end), last), TILE.input, TILE.accumulator
    )


@inline
def sum_ends(x, kept, first_run, run_stop, walk, TILE: tl.constexpr):
    """The sum, [kept, 1], of the elements before and after the aligned middles of ragged runs."""
    total = tl.full([TILE.kept, TILE.runs, 1], 0, TILE.accumulator)
    element = tl.arange(0, TILE.grain)[None, None, :]
    for run in loop(first_run, run_stop, TILE.runs):
        start, live = run_starts(kept, run, run_stop, walk, TILE)
        middle, length = aligned_middle(start, walk, TILE)
        before = tl.where(live, middle - start - walk.lead, 0).to(tl.int32)
        after = tl.where(live, walk.col_axis.size - length - before, 0).to(tl.int32)
        head = load_vector(x, middle - TILE.grain, before > 0, walk, TILE)
        tail = load_vector(x, middle + length, after > 0, walk, TILE)
        ends = tl.where(element >= TILE.grain - before, head, 0) + tl.where(element < after, tail, 0)
        total += tl.sum(ends, 2, keep_dims=True)
    return tl.sum(total, 1)


@inline
def accumulate(x, kept, run_part, col_part, walk, TILE: tl.constexpr):
    """Sums this program's runs and columns: to [kept, cols] if columns are kept, else to [kept, 1]."""
    first_run, first_col = int64(run_part) * walk.run_span, int64(col_part) * walk.col_span
    run_stop = tl.minimum(first_run + walk.run_span, int64(walk.runs))
    col_stop = tl.minimum(first_col + walk.col_span, int64(walk.cols))
    steps = tl.cdiv(run_stop - first_run, TILE.runs) * tl.cdiv(col_stop - first_col, TILE.cols)

    # Software pipelining: each tile is added one iteration after its load is issued. Otherwise ptxas saves
    # registers by waiting for one load before it issues the next, and too few bytes are in flight.
    total = tl.full([TILE.kept, TILE.runs, TILE.cols], 0, TILE.accumulator)
    run, col = first_run, first_col
    tile = load_tile(x, kept, run, run_stop, col, walk, TILE)
    for _ in loop(1, steps):
        if TILE.keep_cols:
            run += TILE.runs
        else:
            wraps = col + TILE.cols >= col_stop
            run, col = tl.where(wraps, run + TILE.runs, run), tl.where(wraps, first_col, col + TILE.cols)
        next_tile = load_tile(x, kept, run, run_stop, col, walk, TILE)
        total += convert(tile, TILE.input, TILE.accumulator)
        tile = next_tile
    result = tl.sum(total + convert(tile, TILE.input, TILE.accumulator), 1)

    if not TILE.keep_cols:
        result = tl.sum(result, 1, keep_dims=True)
    if TILE.ragged:
        result += sum_ends(x, kept, first_run, tl.where(col_part == 0, run_stop, first_run), walk, TILE)
    return result


@triton.jit
def strided_sum(out, x, beta_bits, walk, TILE: tl.constexpr, ADD: tl.constexpr, CHAINED: tl.constexpr):
    """`out = sum(x)`, or with ADD `out = sum(x) + beta * out`. The order of additions is fixed.

    A program sums a span of runs and columns for one tile of outputs. Where several programs share an output,
    each writes its own partial sum, and a second launch adds those up. `beta_bits` is an fp64's bits for a
    float output, and an int64 otherwise.
    """
    col_part = tl.program_id(0) % walk.col_parts
    run_part = tl.program_id(0) // walk.col_parts % walk.run_parts
    kept = int64(tl.program_id(0) // walk.col_parts // walk.run_parts) * TILE.kept + tl.arange(0, TILE.kept)
    chain(CHAINED)
    result = accumulate(pointer(x, TILE.input, TILE.grain), kept, run_part, col_part, walk, TILE)

    target = pointer(out, TILE.output, TILE.out_grain)
    target += unravel(kept, walk.kept_axes, 1, TILE.index_64_bits, TILE.out_grain)[:, None]
    mask = (kept < walk.kept)[:, None]
    if TILE.keep_cols:
        col = (int64(col_part) * TILE.cols + tl.arange(0, TILE.cols))[None, :]
        target += int64(run_part) * multiple(walk.split_stride, TILE.out_grain)
        target += col if TILE.out_grain > 1 else col * walk.col_axis.strides[1]
        mask &= col < multiple(walk.col_axis.size, TILE.out_grain)
    else:
        target += int64(run_part * walk.col_parts + col_part) * walk.split_stride

    FLOATS: tl.constexpr = TILE.output.is_floating()
    FINAL: tl.constexpr = (
        (tl.float64 if FLOATS else tl.int64) if TILE.accumulator.is_int() else TILE.accumulator
    )
    result = result.to(FINAL)
    if ADD:
        beta = int64(beta_bits).to(tl.float64, bitcast=True) if FLOATS else int64(beta_bits)
        result += beta.to(FINAL) * convert(tl.load(target, mask), TILE.output, FINAL)
    tl.store(target, convert(result, FINAL, TILE.output), mask)
