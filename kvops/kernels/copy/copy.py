"""The strided copy behind copy, copy2d, slice_set, concat and repeat_kv."""

from typing import NamedTuple

import triton
import triton.language as tl

from kvops.kernels.elements import convert, multiple
from kvops.kernels.interpreter import inline, loop
from kvops.kernels.launch import chain
from kvops.kernels.tiles import Walk, locate, pointers


class Job(NamedTuple):
    """One source's part in a launch."""

    walk: Walk
    first_program: int
    programs: int
    dst_offset: int  # bytes
    src_offset: int
    repeats: int  # how often each tile is stored,
    repeat_stride: int  # and how many elements apart


@inline
def copy_tile(dst, src, program, job, TILES: tl.constexpr, JOB: tl.constexpr, NATIVE_FP8: tl.constexpr):
    TILE: tl.constexpr = TILES[JOB]
    DST: tl.constexpr = TILE.tensors[0]
    SRC: tl.constexpr = TILE.tensors[1]
    row, col, mask = locate(program, job.walk, TILE)
    x = tl.load(pointers(src + job.src_offset, row, col, job.walk, TILE, 1), mask)
    x = convert(x, SRC.dtype, DST.dtype, NATIVE_FP8)
    target = pointers(dst + job.dst_offset, row, col, job.walk, TILE, 0)
    tl.store(target, x, mask)
    for repeat in loop(1, job.repeats):
        tl.store(target + repeat.to(tl.int64) * multiple(job.repeat_stride, DST.grain), x, mask)


@triton.jit
def strided_copy(dst, sources, jobs, TILES: tl.constexpr, NATIVE_FP8: tl.constexpr, CHAINED: tl.constexpr):
    """A program copies one tile for each job whose range of programs it is in.

    Where the source is fastest along the rows, Triton transposes the tile in shared memory.
    """
    chain(CHAINED)
    for i in tl.static_range(len(jobs)):
        program = tl.program_id(0) - jobs[i].first_program
        if (program >= 0) & (program < jobs[i].programs):
            copy_tile(dst, sources[i], program, jobs[i], TILES, i, NATIVE_FP8)
