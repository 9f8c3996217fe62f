"""The strided copy kernel behind copy, copy2d, slice_set, concat and repeat_kv, and its form for pages.

`kvops.ops.copy.transfer` and `kvops.ops.pages.copy_pages` plan their launches.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvops.kernels.elements import convert, multiple, pointer
from kvops.kernels.interpreter import inline, int64, loop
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


class Layers(NamedTuple):
    """Layers whose pages are laid out alike. Each tuple is for the destination and the source."""

    job: Job  # the copy of one page. Its `first_program` counts among the tiles of one move
    page_bytes: tuple[int, int]  # from one page to the next
    pages: tuple[int, int]


class Numbers(NamedTuple):
    """The pages to copy: the addresses of the two arrays of numbers, and their strides."""

    dst: Any
    src: Any
    dst_stride: Any
    src_stride: Any


@inline
def select(addresses, index):
    """`addresses[index]`, at run time. Unlike a table, arguments need no memory to outlive a graph."""
    address = int64(addresses[0])
    for i in tl.static_range(1, len(addresses)):
        address = tl.where(index == i, int64(addresses[i]), address)
    return address


@triton.jit
def copy_pages(
    dsts,
    srcs,
    numbers,
    count,
    kinds,
    tiles,
    TILES: tl.constexpr,
    NUMBERS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Copies `count` pages in each layer, bit for bit, and skips those out of range.

    `dsts[i]` and `srcs[i]` are the addresses of the layers of `kinds[i]`. A page of all the layers is `tiles`
    tiles, and a program takes one at a time. NUMBERS are the types of the two arrays of `numbers`.
    """
    chain(CHAINED)
    for task in loop(int64(tl.program_id(0)), int64(count) * tiles, tl.num_programs(0)):
        move, tile = task // tiles, (task % tiles).to(tl.int32)
        to = int64(tl.load(pointer(numbers.dst, NUMBERS[0]) + move * numbers.dst_stride))
        page = int64(tl.load(pointer(numbers.src, NUMBERS[1]) + move * numbers.src_stride))
        for i in tl.static_range(len(kinds)):
            job, page_bytes, pages = kinds[i]
            own = tile - job.first_program
            exists = (to >= 0) & (to < pages[0]) & (page >= 0) & (page < pages[1])
            if exists & (own >= 0) & (own < job.programs * len(dsts[i])):
                dst = select(dsts[i], own // job.programs) + to * page_bytes[0]
                src = select(srcs[i], own // job.programs) + page * page_bytes[1]
                copy_tile(dst, src, own % job.programs, job, TILES, i, False)
