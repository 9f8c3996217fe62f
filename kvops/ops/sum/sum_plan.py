"""Planning the sum kernel: a tile whose reads are coalesced, and a grid that fills the GPU.

The input is reduced to three axes: *kept* (the output's axes, flattened), *runs* (the summed axes, flattened)
and *columns* (the fastest axis, kept or summed). Summed runs are *ragged* if they start at unaligned
addresses. A *step* is one tile that a program loads. With too few outputs to fill the GPU, each sum is
*split* among programs, and a second launch adds their partial sums.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from kvops import kernels
from kvops.devices import Hardware, hardware
from kvops.formats.layout import VECTOR_BYTES, Axis, Layout, cdiv, grain, merge_axes, power_of_two

WARPS = 4
TILE = 4096  # elements of one or two bytes; half as many for wider elements, or for unaligned summed rows
PROGRAMS_PER_PROCESSOR = 4
MIN_STEPS_SAVED = 3  # a second launch takes about as long as this many dependent loads
MAX_SCRATCH = 0.015  # the most bytes of partial sums, as a fraction of the input's
MIN_RAGGED_RUN = 8  # elements; a shorter unaligned run is read without vector loads
MIN_RAGGED_HALVES = 64  # a shorter run that is aligned to half a vector is better read in halves
MAX_SHORT_RUN = 7  # up to this length, one thread sums a run whose length is not a power of two
ROW_STEPS = 2  # steps that a program takes along each summed row, where rows are plentiful
SECTOR_BYTES = 32  # the smallest contiguous piece that a tile reads
LINE_BYTES = 256  # the same for a large input, which is bound by memory bandwidth
SMALL_BYTES = 4 << 20  # an input up to this size is bound by latency, not by its access pattern

_SIZE_ONE_AXIS = Axis(1, (0, 0))

# Takes the addresses of the output and the input, and beta's bits.
SumLaunch = Callable[[int, int, int], None]


def plan_sum(out: Layout, x: Layout, dims: Sequence[int], accumulator: torch.dtype, add: bool) -> SumLaunch:
    """Plans `out = x.sum(dims)`, plus `beta * out` if `add`, as one launch, or as two if the sums are split.

    `out` has the axes of `x` that are not in `dims`.
    """
    others = [dim for dim in range(len(x.shape)) if dim not in dims]
    kept = merge_axes(out.shape, [x.strides[dim] for dim in others], out.strides)
    summed = merge_axes([x.shape[dim] for dim in dims], [x.strides[dim] for dim in dims], [0] * len(dims))
    first = _SumPass(x, kept, summed, accumulator, may_split=True)
    if first.splits == 1:
        return first.launch(out, kept, add)

    # The partial sums are a contiguous [splits, outputs], with the outputs in the input's memory order.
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
    """Whether the tile's columns, along which neighbouring threads read, are a kept axis or a summed one.

    The axis with the smaller stride in the input wins, so that reads are coalesced.
    """
    if not (kept and summed):
        return bool(kept)
    (kept_size, (kept_stride, _)), (summed_size, (summed_stride, _)) = kept[0], summed[0]
    if 0 in (kept_stride, summed_stride):
        return kept_stride != 0
    # A short run whose length is not a power of two is quicker in one thread than by warp shuffles.
    short = summed_size <= MAX_SHORT_RUN and summed_size & (summed_size - 1) and kept_size >= 32
    return kept_stride < summed_stride or bool(short)


class _SumPass:
    """The tile and the grid of one launch of the sum kernel, chosen from the input alone.

    `splits` is how many programs share each sum. The caller reads it to decide whether the launch writes to
    the output or to scratch, and then calls `launch`.
    """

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
        """The tile's size along (kept, runs, columns), each a power of two."""
        cols, width = power_of_two(self.cols), self.x.dtype.itemsize
        odd_rows = not self.keep_cols and (self.grain == 1 or (self.ragged and self.runs > 1))
        elements = gpu.tile(TILE // (2 if width >= 4 or odd_rows else 1))
        target_programs = gpu.processors * PROGRAMS_PER_PROCESSOR
        if self.keep_cols:
            # Give the tile to outputs while there are enough: their sums need no reduction across threads.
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
            if self.ragged:  # every warp along a row computes the row's ends, so prefer narrow tiles
                rows = max(power_of_two(self.kept // target_programs + 1) // 2, 1)
                cols = min(cols, max(elements // rows, gpu.warp_size * self.grain))
            cols = min(cols, max(elements, self.grain))
            runs = min(power_of_two(self.runs), max(elements // cols, 1))
        return min(power_of_two(self.kept), max(elements // (runs * cols), 1)), runs, cols

    def _program_accumulator(self) -> torch.dtype:
        """The dtype that one program sums in: int32 in place of int64 where that cannot overflow.

        A sum of narrow integers is bound by arithmetic, and 32-bit additions are quicker.
        """
        terms = self.run_span * (1 if self.keep_cols else self.col_span + 2 * self.grain)
        fits = self.accumulator == torch.int64 and terms << 8 * self.x.dtype.itemsize <= 2**31
        return torch.int32 if fits else self.accumulator

    def launch(self, out: Layout, kept: Sequence[Axis], add: bool) -> SumLaunch:
        """Builds the launch that writes this pass's sums to `out`, whose strides are the second in `kept`."""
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
