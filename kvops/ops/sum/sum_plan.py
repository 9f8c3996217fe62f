"""The planner for sums: a tile that reads coalesced, and a grid that fills the GPU.

kvops/kernels/sum/sum.py says what kept axes, runs and columns are. A step here is one tile that a program
loads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from kvops import kernels
from kvops.devices import Hardware, hardware
from kvops.formats.layout import VECTOR_BYTES, Axis, Layout, cdiv, grain, merge_axes, power_of_two

WARPS = 4
TILE = 4096  # elements of one or two bytes; half as many if wider, or summed along odd rows
PROGRAMS_PER_PROCESSOR = 4
MIN_STEPS_SAVED = 3  # a second launch takes about as long as this many dependent loads
MAX_SCRATCH = 0.015  # the most bytes of partial sums, as a fraction of the input's
MIN_RAGGED_RUN = 8
MIN_RAGGED_HALVES = 64  # a shorter run that is aligned to half a vector is better read in halves
MAX_SHORT_RUN = 7
ROW_STEPS = 2
SECTOR_BYTES = 32  # the least that a tile reads in one piece
LINE_BYTES = 256  # the least, where memory bandwidth is the bound
SMALL_BYTES = 4 << 20  # an input up to this is bound by latency, not by how its reads fall

_SIZE_ONE_AXIS = Axis(1, (0, 0))

# Takes the addresses of the output and the input, and beta's bits.
SumLaunch = Callable[[int, int, int], None]


def plan_sum(out: Layout, x: Layout, dims: Sequence[int], accumulator: torch.dtype, add: bool) -> SumLaunch:
    """`out` has the axes of `x` that are not in `dims`."""
    others = [dim for dim in range(len(x.shape)) if dim not in dims]
    kept = merge_axes(out.shape, [x.strides[dim] for dim in others], out.strides)
    summed = merge_axes([x.shape[dim] for dim in dims], [x.strides[dim] for dim in dims], [0] * len(dims))
    first = _SumPass(x, kept, summed, accumulator, may_split=True)
    if first.splits == 1:
        return first.launch(out, kept, add)

    # Partial sums lie densely, in the input's order.
    strides = [math.prod(axis.size for axis in kept[:i]) for i in range(len(kept))]
    scratch = Layout.dense((first.splits, out.numel), accumulator, x.device)
    scratch_axes = [Axis(a.size, (a.strides[0], s)) for a, s in zip(kept, strides, strict=True)]
    sum_to_partials = first.launch(scratch, scratch_axes, False)
    kept = merge_axes([axis.size for axis in kept], strides, [axis.strides[1] for axis in kept])
    second = _SumPass(scratch, kept, [Axis(first.splits, (out.numel, 0))], accumulator, may_split=False)
    sum_partials = second.launch(out, kept, add)

    def run(out_address: int, x_address: int, beta: int) -> None:
        partials = scratch.empty()
        sum_to_partials(partials.data_ptr(), x_address, 0)
        sum_partials(out_address, partials.data_ptr(), beta)

    return run


def _numel(axes: Sequence[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def _keeps_columns(kept: Sequence[Axis], summed: Sequence[Axis]) -> bool:
    """Whether threads go along a kept axis."""
    if not (kept and summed):
        return bool(kept)
    (kept_size, (kept_stride, _)), (summed_size, (summed_stride, _)) = kept[0], summed[0]
    if 0 in (kept_stride, summed_stride):
        return kept_stride != 0
    # A few odd neighbours are better summed by one thread than shuffled between several.
    short = summed_size <= MAX_SHORT_RUN and summed_size & (summed_size - 1) and kept_size >= 32
    return kept_stride < summed_stride or bool(short)


class _SumPass:
    """One launch's tile and grid, before it is known where its results go."""

    def __init__(
        self,
        x: Layout,
        kept: Sequence[Axis],
        summed: Sequence[Axis],
        accumulator: torch.dtype,
        may_split: bool,
    ) -> None:
        self.x, self.accumulator, self.empty = x, accumulator, _numel(summed) == 0
        summed = [] if self.empty else summed
        self.keep_cols = _keeps_columns(kept, summed)
        self.col_axis, *others = (kept if self.keep_cols else summed) or [_SIZE_ONE_AXIS]
        self.run_axes: Sequence[Axis] = summed if self.keep_cols else others
        kept = others if self.keep_cols else kept
        self.kept, self.runs, cols = _numel(kept), _numel(self.run_axes), self.col_axis.size

        self.unit_stride = self.col_axis.strides[0] == 1
        strides = (axis.strides[0] for axis in (*kept, *self.run_axes))
        self.grain = grain(x.dtype, x.alignment, cols, *strides) if self.unit_stride else 1
        vector = VECTOR_BYTES // x.dtype.itemsize
        shortest = max(MIN_RAGGED_HALVES if 2 * self.grain == vector else MIN_RAGGED_RUN, vector)
        self.ragged = self.unit_stride and not self.keep_cols and self.grain < vector and cols >= shortest
        if self.ragged:
            self.grain, cols = vector, cols // vector * vector
        self.cols = cols

        gpu = hardware(x.device)
        self.tile_kept, self.tile_runs, self.tile_cols = self._tile(gpu)
        run_tiles, col_tiles = cdiv(self.runs, self.tile_runs), cdiv(cols, self.tile_cols)
        self.kept_tiles = cdiv(self.kept, self.tile_kept)
        tiles = self.kept_tiles * (col_tiles if self.keep_cols else 1)
        steps = run_tiles * (1 if self.keep_cols else col_tiles)

        max_splits_for_scratch = int(MAX_SCRATCH * _numel(summed) * x.dtype.itemsize / accumulator.itemsize)
        splits = max(min(gpu.processors * PROGRAMS_PER_PROCESSOR // tiles, steps, max_splits_for_scratch), 1)
        if not may_split or steps - cdiv(steps, splits) < MIN_STEPS_SAVED:
            splits = 1
        self.run_span = cdiv(run_tiles, splits) * self.tile_runs
        self.run_parts = cdiv(self.runs, self.run_span)
        self.col_span = (1 if self.keep_cols else cdiv(col_tiles, splits // self.run_parts)) * self.tile_cols
        self.col_parts = cdiv(cols, self.col_span)
        self.splits = self.run_parts * (1 if self.keep_cols else self.col_parts)

    def _tile(self, gpu: Hardware) -> tuple[int, int, int]:
        cols, width = power_of_two(self.cols), self.x.dtype.itemsize
        odd_rows = not self.keep_cols and (self.grain == 1 or (self.ragged and self.runs > 1))
        elements = gpu.tile(TILE // (2 if width >= 4 or odd_rows else 1))
        target_programs = gpu.processors * PROGRAMS_PER_PROCESSOR
        if self.keep_cols:
            # Outputs come first while there are enough of them: their sums never cross threads.
            outputs_per_program = self.kept * self.cols // target_programs
            min_read_bytes = SECTOR_BYTES if self.x.numel * width <= SMALL_BYTES else LINE_BYTES
            narrowest = min(min_read_bytes // width, cols)
            outputs = min(max(power_of_two(outputs_per_program + 1) // 2, narrowest), elements)
            runs = min(power_of_two(self.runs), elements // outputs)
            cols = min(cols, elements // runs)
        else:
            if self.kept * cols >= target_programs * elements * ROW_STEPS:
                # With rows to spare, fewer threads take several steps along each, and shuffle less.
                steps = ROW_STEPS * (4 if self.grain == 1 else 2 if self.ragged else 1)
                cols = max(cols // steps, min(cols, max(SECTOR_BYTES // width, 4 * self.grain)))
            if self.ragged:  # every warp along a row works out its ends, so rows are narrow where they can be
                rows = max(power_of_two(self.kept // target_programs + 1) // 2, 1)
                cols = min(cols, max(elements // rows, gpu.warp_size * self.grain))
            cols = min(cols, max(elements, self.grain))
            runs = min(power_of_two(self.runs), max(elements // cols, 1))
        return min(power_of_two(self.kept), max(elements // (runs * cols), 1)), runs, cols

    def _program_accumulator(self) -> torch.dtype:
        """Narrow integers are bound by arithmetic, so a share is summed in 32 bits if it fits."""
        terms = self.run_span * (1 if self.keep_cols else self.col_span + 2 * self.grain)
        fits = self.accumulator == torch.int64 and terms << 8 * self.x.dtype.itemsize <= 2**31
        return torch.int32 if fits else self.accumulator

    def launch(self, out: Layout, kept: Sequence[Axis], add: bool) -> SumLaunch:
        col_axis, kept = (kept[0], kept[1:]) if self.keep_cols else (self.col_axis, kept)
        out_grain = 1
        if self.keep_cols and col_axis.strides[1] == 1:
            out_grain = grain(out.dtype, out.alignment, col_axis.size, *(axis.strides[1] for axis in kept))
        misalignment = self.x.misalignment if self.ragged else 0
        walk = kernels.sum.sum.Walk(
            kept_axes=tuple(kept) or (_SIZE_ONE_AXIS,),
            run_axes=tuple(self.run_axes) or (_SIZE_ONE_AXIS,),
            col_axis=col_axis,
            kept=self.kept,
            runs=0 if self.empty else self.runs,
            cols=self.cols,
            run_span=self.run_span,
            run_parts=self.run_parts,
            col_span=self.col_span,
            col_parts=self.col_parts,
            split_stride=out.strides[0] if self.splits > 1 else 0,
            lead=misalignment // self.x.dtype.itemsize,
            end=(misalignment + self.x.span) // self.x.dtype.itemsize,
        )
        types = kernels.elements.TYPES
        tile = kernels.sum.sum.Tile(
            kept=self.tile_kept,
            runs=self.tile_runs,
            cols=self.tile_cols,
            keep_cols=self.keep_cols,
            unit_stride=self.unit_stride,
            ragged=self.ragged,
            grain=self.grain,
            out_grain=out_grain,
            index_64_bits=max(self.kept, self.runs) >= 2**31,
            input=types[self.x.dtype],
            accumulator=types[self._program_accumulator()],
            output=types[out.dtype],
        )
        programs = self.kept_tiles * self.run_parts * self.col_parts
        launch = kernels.launch.Launch(
            kernels.sum.sum.strided_sum,
            out.device,
            programs,
            walk=walk,
            TILE=tile,
            ADD=add,
            CHAINED=hardware(out.device).chains_launches,
            num_warps=WARPS,
        )
        return (lambda out, x, beta: launch(out, x - misalignment, beta)) if misalignment else launch
