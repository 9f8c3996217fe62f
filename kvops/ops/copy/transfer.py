"""`Transfer`: a planned strided copy from one or more sources into parts of one destination.

copy, copy2d, slice_set, concat and repeat_kv each build a `Transfer` from layouts, cache it, and call it with
tensors. To *stage* a source is to copy it to scratch first, because it overlaps the destination.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from kvops import kernels
from kvops.devices import Hardware, backend, hardware
from kvops.formats.layout import Axis, Layout, Signature, merge_axes, signature
from kvops.ops.copy import reference, tiling
from kvops.ops.copy.pairs import plan_pairs
from kvops.ops.overlap import may_overlap, overlap_distances

MAX_JOBS = 8  # sources in one launch; each adds its own code to the kernel
MAX_REPEATS = 128  # stores of one loaded tile; a longer broadcast is spread over programs instead
SHARED_ROW_BYTES = 2048  # up to this row size, one program writes all the sources' pieces of a row
# A smaller copy is launch-bound, so `fold_columns` is not worth compiling another kernel.
FOLD_BYTES = 1 << 20

# Plans are cached on their arguments' signatures, so a call of a known shape only launches.
cached_plan = functools.lru_cache(maxsize=1024, typed=True)

CopyLaunch = Callable[[int, tuple[int, ...]], None]  # takes the destination's and the sources' addresses


class Part(NamedTuple):
    """Two layouts of one shape: a piece of the destination, and the source that fills it."""

    dst: Layout
    src: Layout


class Transfer:
    """The launches that copy each part's source into its piece of the destination, as `memmove` would.

    Call it with the destination tensor and one source tensor for each part.
    """

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        extent = _bounding_layout([dst for dst, _ in parts])
        self._overlap_distances = [overlap_distances(extent, src) for _, src in parts]
        self._launches = None if backend(parts[0].dst.device) == "torch" else _plan_launches(parts)

    def __call__(self, dst: torch.Tensor, *sources: torch.Tensor) -> None:
        start = dst.data_ptr()
        addresses = tuple([source.data_ptr() for source in sources])
        for address, may_overlap_at in zip(addresses, self._overlap_distances):  # noqa: B905 (strict costs 0.2 us)
            if address - start in may_overlap_at and self._overlaps(start, addresses):
                return self._copy_through_scratch(dst, sources)
        if self._launches is None:
            for part, source in zip(self._parts, sources, strict=True):
                if part.dst.numel:
                    reference.copy(part.dst.view(dst), part.src.view(source))
        else:
            for launch in self._launches:
                launch(start, addresses)

    def _overlaps(self, start: int, addresses: Sequence[int]) -> bool:
        """Whether any source shares a byte with any piece of the destination, at these addresses."""
        return any(
            may_overlap(target, src, address - start)
            for (_, src), address, may_overlap_at in zip(
                self._parts, addresses, self._overlap_distances, strict=True
            )
            if address - start in may_overlap_at
            for target, _ in self._parts
            if address - start in overlap_distances(target, src)
        )

    def _copy_through_scratch(self, dst: torch.Tensor, sources: Sequence[torch.Tensor]) -> None:
        """The slow path for overlapping tensors: copies all sources to new memory before writing `dst`."""
        copies = [staged(part.src.view(source)) for part, source in zip(self._parts, sources, strict=True)]
        for part, source in zip(self._parts, copies, strict=True):
            copy_into(part.dst.view(dst), source)


def copy_into(dst: torch.Tensor, src: torch.Tensor) -> None:
    """Copies `src` into `dst`, of the same shape, with no argument checks. For kvops' own use."""
    _plan_whole(signature(dst), signature(src))(dst, src)


def staged(x: torch.Tensor) -> torch.Tensor:
    """A copy of `x` in new memory. A broadcast axis keeps stride 0, so its repeats take no memory."""
    shape = [min(n, 1) if s == 0 else n for n, s in zip(x.shape, x.stride(), strict=True)]
    compact = x.as_strided(shape, x.stride())
    result = Layout.dense(compact.shape, x.dtype, x.device).empty()
    copy_into(result, compact)
    return result.expand(x.shape)


def stage_if_overlapping(dst: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """`x`, or a copy of `x` if it may share memory with `dst`, so that writing `dst` cannot change it."""
    return staged(x) if overlaps(dst, x) else x


def overlaps(dst: torch.Tensor, x: torch.Tensor) -> bool:
    """Whether two tensors may share a byte."""
    target, source, may_overlap_at = _plan_overlap_check(signature(dst), signature(x))
    distance = x.data_ptr() - dst.data_ptr()
    return distance in may_overlap_at and may_overlap(target, source, distance)


@cached_plan
def _plan_overlap_check(dst: Signature, src: Signature) -> tuple[Layout, Layout, range]:
    """Both layouts, and the distances between the tensors' addresses at which they could overlap."""
    target, source = Layout(*dst), Layout(*src)
    return target, source, overlap_distances(target, source)


@cached_plan
def _plan_whole(dst: Signature, src: Signature) -> Transfer:
    """The `Transfer` of one whole tensor into another of the same shape."""
    return Transfer([Part(Layout(*dst), Layout(*src))])


def _bounding_layout(pieces: Sequence[Layout]) -> Layout:
    """A flat byte layout from the start of the first piece to the end of the last."""
    start = min(piece.offset for piece in pieces)
    stop = max(piece.offset + piece.span for piece in pieces)
    return Layout((stop - start,), (1,), torch.uint8, pieces[0].device, offset=start)


class _Job(NamedTuple):
    """The copy of one source, reduced to merged axes but not yet tiled."""

    source_index: int
    part: Part
    axes: list[Axis]
    repeat: Axis  # a broadcast axis, left out of `axes`: each tile is stored once for each of its indices

    def tiled(self, gpu: Hardware, tile_rows: int | None = None) -> tiling.Tiling:
        """The job's tile and grid. `tile_rows` overrides the tile's height."""
        return tiling.tile_axes(
            self.axes, self.part, gpu, repeat_stride=self.repeat.strides[0], tile_rows=tile_rows
        )

    def folded(self, gpu: Hardware) -> tiling.Tiling:
        """As `tiled`, after cutting up rows that would leave their tiles partly empty."""
        return self._replace(axes=tiling.fold_columns(self.axes, self.tiled(gpu))).tiled(gpu)

    def for_kernel(self, tiled: tiling.Tiling, first: int) -> "kernels.copy.copy.Job":
        """The kernel's run-time argument for this job, whose program ids start at `first`."""
        (dst, src), (repeats, strides) = self.part, self.repeat
        return kernels.copy.copy.Job(
            tiled.walk, first, tiled.programs, dst.offset, src.offset, repeats, strides[0]
        )


def _plan_job(source_index: int, dst: Layout, src: Layout) -> _Job:
    """Reduces one source's copy to the fewest axes, on raw words if no dtype is converted."""
    if dst.dtype == src.dtype:
        dst, src = tiling.as_words(dst, src)
    elif src.dtype.is_complex:
        dst, src = dst.as_real(), src.as_real()
    axes = merge_axes(dst.shape, dst.strides, src.strides)
    # A broadcast axis becomes repeated stores of a tile that is read once.
    broadcast = [axis for axis in axes[1:] if axis.strides[1] == 0 and axis.size <= MAX_REPEATS]
    repeat = broadcast[0] if broadcast else Axis(1, (0, 0))
    return _Job(source_index, Part(dst, src), [axis for axis in axes if axis is not repeat], repeat)


def _plan_launches(parts: Sequence[Part]) -> list[CopyLaunch]:
    """The kernel launches that copy all non-empty parts, with up to MAX_JOBS parts in each."""
    gpu = hardware(parts[0].dst.device)
    launches: list[CopyLaunch] = []
    jobs = []
    for source_index, (dst, src) in enumerate(parts):
        if dst.numel and dst.dtype.is_complex and not src.dtype.is_complex:
            launches.append(_plan_real_to_complex(source_index, dst, src))
        elif dst.numel:
            job = _plan_job(source_index, dst, src)
            jobs.append((job, job.tiled(gpu)))
    # Jobs with equal tiles share launches, so that many inputs of varied sizes compile few kernels.
    jobs.sort(key=lambda pair: repr((len(pair[0].axes), pair[1].tile)) if len(jobs) > MAX_JOBS else "")
    launches += [_plan_launch(jobs[i : i + MAX_JOBS], len(parts), gpu) for i in range(0, len(jobs), MAX_JOBS)]
    return launches


def _plan_real_to_complex(source_index: int, dst: Layout, src: Layout) -> CopyLaunch:
    """The launch that copies a real source into a complex destination, with imaginary parts of 0."""
    launch = plan_pairs(dst.as_real(), [src], src.dtype)
    return lambda start, addresses: launch(start + dst.offset, addresses[source_index] + src.offset, 0)


def _plan_launch(group: Sequence[tuple[_Job, tiling.Tiling]], num_sources: int, gpu: Hardware) -> CopyLaunch:
    """One launch of the copy kernel for a group of jobs.

    The result takes the addresses of all `num_sources` sources, and passes on those that the group reads.
    """
    jobs, tilings = [job for job, _ in group], [tiled for _, tiled in group]
    rows = tilings[0].walk.rows
    row_bytes = sum(tiled.walk.col_axis.size * job.part.dst.dtype.itemsize for job, tiled in group)
    if len(jobs) > 1 and row_bytes <= SHARED_ROW_BYTES and all(t.walk.rows == rows > 1 for t in tilings):
        # The parts are short pieces of the same rows. One program writes those rows whole.
        tile_rows = min(tiled.tile.rows for tiled in tilings)
        tilings = [job.tiled(gpu, tile_rows) for job in jobs]
        first_programs = [0] * len(jobs)
    else:
        tilings = [job.folded(gpu) if job.part.dst.nbytes >= gpu.tile(FOLD_BYTES) else t for job, t in group]
        first_programs = list(itertools.accumulate((tiled.programs for tiled in tilings[:-1]), initial=0))

    launch = kernels.launch.Launch(
        kernels.copy.copy.strided_copy,
        jobs[0].part.dst.device,
        max(first + tiled.programs for first, tiled in zip(first_programs, tilings, strict=True)),
        jobs=tuple(
            job.for_kernel(t, first) for job, t, first in zip(jobs, tilings, first_programs, strict=True)
        ),
        TILES=tuple(tiled.tile for tiled in tilings),
        NATIVE_FP8=gpu.native_fp8,
        CHAINED=gpu.chains_launches,
        num_warps=tiling.THREADS // gpu.warp_size,
    )
    source_indices = [job.source_index for job in jobs]
    if source_indices == list(range(num_sources)):
        return launch
    return lambda start, addresses: launch(start, tuple([addresses[i] for i in source_indices]))
