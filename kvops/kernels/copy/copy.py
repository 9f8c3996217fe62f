"""The strided copy kernel behind copy, copy2d, slice_set, concat and repeat_kv.

`kvops.ops.copy.transfer` plans its launches.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kvops.kernels.elements import convert, multiple
from kvops.kernels.interpreter import inline, loop
from kvops.kernels.launch import chain
from kvops.kernels.tiles import Walk, locate, pointers


class Job(NamedTuple):
    """The copy of one source tensor. A launch has several jobs, such as one for each input of a concat."""

    walk: Walk  # the sizes, and the strides of the destination and the source
    first_program: int  # the job runs on `programs` program ids from this one on
    programs: int
    dst_offset: int  # bytes
    src_offset: int
    repeats: int  # how often each tile is stored: above 1 for a broadcast, as in repeat_kv
    repeat_stride: int  # elements between those stores


@inline
def copy_tile(dst, src, program, job, TILES: tl.constexpr, JOB: tl.constexpr, NATIVE_FP8: tl.constexpr):
    """Loads tile number `program` of a job's source, converts it, and stores it `job.repeats` times."""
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
    """Copies each of `sources` into its part of `dst`, with any strides and a dtype conversion.

    A program copies one tile for each job whose range of program ids includes it. Where a source is
    contiguous along the tile's rows rather than its columns, Triton transposes the tile in shared memory.
    """
    chain(CHAINED)
    for i in tl.static_range(len(jobs)):
        program = tl.program_id(0) - jobs[i].first_program
        if (program >= 0) & (program < jobs[i].programs):
            copy_tile(dst, sources[i], program, jobs[i], TILES, i, NATIVE_FP8)
