"""`kvops.copy_pages`, and the unchecked form by which a `PagedCache` moves its own pages."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from kvops import kernels
from kvops.devices import backend, hardware
from kvops.formats.layout import VECTOR_BYTES, Layout, Signature, merge_axes, signature
from kvops.ops import checks
from kvops.ops.attention.attention import INDICES
from kvops.ops.checks import Shaped
from kvops.ops.copy import tiling
from kvops.ops.copy.transfer import MAX_JOBS, cached_plan
from kvops.ops.library import check_in_place, check_inputs, define, direct
from kvops.ops.overlap import check_no_self_overlap, may_overlap
from kvops.ops.pages import reference
from kvops.torch_internals import bump_versions
from kvops.upload import upload

MAX_LAYERS = 192  # in one launch: their addresses are its arguments, which may take 4 KiB
# A tile's size, as a multiple of a plain copy's: a program first waits for its page numbers.
TILE_FACTOR = 4
HOST_PROGRAMS = 32  # enough to fill the link to the host, and few enough to leave the GPU to other streams
MAX_PROGRAMS = 2**20

Pages = torch.Tensor | Sequence[torch.Tensor]
Numbers = torch.Tensor | Sequence[int]


def copy_pages(dst: Pages, src: Pages, dst_pages: Numbers, src_pages: Numbers) -> None:
    """`dst[dst_pages] = src[src_pages]`, bit for bit, for all layers in one launch.

    Either side may be pinned host memory. The copy is queued on the current stream, so wait for that before
    you read or free such memory.

        >>> layers = [torch.randn(4, 16, 2, 64) for _ in range(3)]
        >>> kvops.copy_pages(layers, layers, [2, 3], [0, 0])
        >>> torch.equal(layers[1][3], layers[1][0])
        True

    Args:
        dst: `[pages, ...]` with any strides, or a list with such a tensor for each layer.
        src: the same, and in each layer of the type of `dst` and of its shape past the first axis.
        dst_pages, src_pages: `[count]` page numbers. A list is checked: none may be out of range, written
            twice, or both read and written. So is a tensor on the host, for a copy on a GPU. A tensor on the
            copy's own device is not waited for, and numbers out of range are skipped.
    """
    dsts, srcs = _as_layers("dst", dst), _as_layers("src", src)
    if len(dsts) != len(srcs):
        raise ValueError(f"dst has {len(dsts)} layers and src has {len(srcs)}: expected as many")
    numbers = [_as_numbers("dst_pages", dst_pages), _as_numbers("src_pages", src_pages)]
    if len(dst_pages) != len(src_pages):
        raise ValueError(
            f"dst_pages has {len(dst_pages)} numbers and src_pages {len(src_pages)}: expected as many"
        )
    if not dsts:
        return
    from_host = [not isinstance(x, torch.Tensor) for x in (dst_pages, src_pages)]
    if direct(*dsts, *srcs, *numbers):
        move_pages(dsts, srcs, *_checked_numbers(dsts, srcs, numbers, from_host))
        return bump_versions(dsts)
    named = {f"{name}[{i}]": x for name, side in (("dst", dsts), ("src", srcs)) for i, x in enumerate(side)}
    check_in_place("copy_pages", **named)
    _check_layers(dsts, srcs)
    reference.copy_pages(dsts, srcs, *_numbers_operator(dsts, srcs, numbers, from_host))


def move_pages(
    dsts: Sequence[torch.Tensor], srcs: Sequence[torch.Tensor], targets: torch.Tensor, sources: torch.Tensor
) -> None:
    """`copy_pages` with no checks, and with the numbers on the device that runs the copy."""
    if backend(targets.device) == "torch":
        return reference.copy_pages(dsts, srcs, targets, sources)
    layers = tuple(map(signature, dsts)), tuple(map(signature, srcs))
    numbers = kernels.copy.copy.Numbers(
        targets.data_ptr(), sources.data_ptr(), targets.stride(0), sources.stride(0)
    )
    for kinds, launch in _plan(layers, targets.device, (targets.dtype, sources.dtype), len(targets)):
        addresses = (
            tuple([tuple([side[i].data_ptr() for i in kind]) for kind in kinds]) for side in (dsts, srcs)
        )
        launch(*addresses, numbers)


def _as_layers(name: str, pages: Any) -> list[torch.Tensor]:
    layers = list(pages) if isinstance(pages, list | tuple) else [pages]
    for x in layers:
        checks.check_tensor(name, x)
    return layers


def _as_numbers(name: str, numbers: Any) -> torch.Tensor:
    """Page numbers as a 1-D integer tensor, which for a list is on the host."""
    if isinstance(numbers, list | tuple | range | np.ndarray):
        listed = [x if type(x) is int else checks.integer(f"a number of {name}", x) for x in numbers]
        numbers = torch.tensor(
            [max(min(x, 2**62), -(2**62)) for x in listed], dtype=torch.int64, device="cpu"
        )
    check_inputs(**{name: numbers})
    checks.check_dtype(name, numbers.dtype, INDICES)
    checks.check_axes(name, numbers, ("count",))
    return numbers


def _check_layers(dsts: Sequence[Shaped], srcs: Sequence[Shaped]) -> torch.device:
    """Raise unless each layer's two sides match. Returns the device that runs the copy."""
    device = next((x.device for x in (*dsts, *srcs) if x.device.type != "cpu"), dsts[0].device)
    for i, (dst, src) in enumerate(zip(dsts, srcs, strict=True)):
        checks.check_dtype(f"dst[{i}]", dst.dtype, checks.COPYABLE)
        checks.check_dtype(f"src[{i}]", src.dtype, [dst.dtype])
        if not dst.shape:
            raise ValueError(f"dst[{i}] has no axes: expected [pages, ...]")
        checks.check_same_except(f"src[{i}]", src, dst.shape, 0)
        for name, x in (("dst", dst), ("src", src)):
            if x.device.type != "cpu":
                checks.check_device(f"{name}[{i}]", x, device)
    return device


class _Checked(NamedTuple):
    device: torch.device
    in_place: bool  # whether some layer is both read and written


@functools.lru_cache(maxsize=64)
def _check_memory(
    dsts: tuple[tuple[Signature, int], ...], srcs: tuple[tuple[Signature, int], ...]
) -> _Checked:
    """Check the layers, as (signature, address). Two that share memory must be the very same pages."""
    sides = [[(Layout(*each), address) for each, address in side] for side in (dsts, srcs)]
    device = _check_layers(*([x for x, _ in side] for side in sides))
    pairs = list(zip(*sides, strict=True))
    for (i, (dst, src)), (j, other) in itertools.product(enumerate(pairs), repeat=2):
        if i == j:
            check_no_self_overlap(f"dst[{i}]", dst[0])
        for name, (layout, address) in zip(("dst", "src"), other, strict=True):
            distance = address - dst[1]
            near = layout.device == dst[0].device and -layout.span < distance < dst[0].span
            is_same = other == (dst, src) and (layout, address) == dst
            if near and not is_same and may_overlap(dst[0], layout, distance):
                raise ValueError(
                    f"dst[{i}] overlaps {name}[{j}]: expected separate pages, or one tensor for both"
                )
    return _Checked(device, any(dst == src for dst, src in pairs))


def _checked_numbers(
    dsts: list[torch.Tensor], srcs: list[torch.Tensor], numbers: list[torch.Tensor], from_host: list[bool]
) -> list[torch.Tensor]:
    """Check the layers, and the numbers that the host knows. Returns the numbers, on the copy's device."""
    device, in_place = _check_memory(
        *(tuple([(signature(x), x.data_ptr()) for x in side]) for side in (dsts, srcs))
    )
    for name, side in (("dst", dsts), ("src", srcs)) if device.type == "cuda" else ():
        if any(x.is_cpu and x.numel() and not x.is_pinned() for x in side):
            raise ValueError(f"{name} is host memory that the GPU cannot reach: make it with pin_memory=True")
    known = [
        x.numpy() if x.is_cpu and (listed or x.device != device) else None
        for x, listed in zip(numbers, from_host, strict=True)
    ]
    for name, side, x, values in zip(("dst_pages", "src_pages"), (dsts, srcs), numbers, known, strict=True):
        if values is None:
            checks.check_device(name, x, device)
        elif len(outside := values[(values < 0) | (values >= (pages := min(map(len, side))))]):
            raise IndexError(f"{name} has the page {outside[0]}: expected 0 to {pages - 1}")
    targets, sources = known
    if targets is not None and len(written := set(targets.tolist())) < len(targets):
        raise ValueError("dst_pages has a page twice: expected each to be written once")
    if (
        in_place
        and targets is not None
        and sources is not None
        and (both := written.intersection(sources.tolist()))
    ):
        raise ValueError(f"page {min(both)} is both read and written: expected it in only one of the lists")
    if (
        device.type == "cuda"
        and torch.cuda.is_current_stream_capturing()
        and any(x is not None for x in known)
    ):
        raise RuntimeError("a CUDA graph cannot hold page numbers from the host: pass tensors on the GPU")
    return [x if values is None else upload(values, device) for x, values in zip(numbers, known, strict=True)]


@cached_plan
def _plan(
    layers: tuple[tuple[Signature, ...], ...],
    device: torch.device,
    types: tuple[torch.dtype, ...],
    count: int,
) -> list[tuple[list[list[int]], kernels.launch.Launch]]:
    """Each launch that copies `count` pages, with its layers' indices, by kind."""
    gpu, launches = hardware(device), []
    through_host = any(each[3] != device for side in layers for each in side)
    for group in _kinds(layers, device) if count else ():
        sizes = [len(kind.indices) * kind.tiled.programs for kind in group]
        firsts = itertools.accumulate(sizes, initial=0)
        launch = kernels.launch.Launch(
            kernels.copy.copy.copy_pages,
            device,
            min(count * sum(sizes), HOST_PROGRAMS if through_host else MAX_PROGRAMS),
            count=count,
            kinds=tuple(kind.for_kernel(first) for kind, first in zip(group, firsts, strict=False)),
            tiles=sum(sizes),
            TILES=tuple(kind.tiled.tile for kind in group),
            NUMBERS=tuple(kernels.elements.TYPES[x] for x in types),
            CHAINED=gpu.chains_launches,
        )
        launches.append(([kind.indices for kind in group], launch))
    return launches


class _Kind(NamedTuple):
    """Layers whose pages are laid out alike, and the tiles of one such page."""

    indices: list[int]
    dst: Layout
    src: Layout
    tiled: tiling.Tiling

    def for_kernel(self, first: int) -> kernels.copy.copy.Layers:
        job = kernels.copy.copy.Job(self.tiled.walk, first, self.tiled.programs, 0, 0, 1, 0)
        page_bytes = (
            self.dst.strides[0] * self.dst.dtype.itemsize,
            self.src.strides[0] * self.src.dtype.itemsize,
        )
        return kernels.copy.copy.Layers(job, page_bytes, (self.dst.shape[0], self.src.shape[0]))


@cached_plan
def _kinds(layers: tuple[tuple[Signature, ...], ...], device: torch.device) -> list[list[_Kind]]:
    """The layers by kind, in groups that one launch can take."""
    gpu, by_layouts, groups = hardware(device), defaultdict(list), [list[_Kind]()]
    gpu = gpu._replace(tile_scale=gpu.tile_scale * TILE_FACTOR)
    for i, pair in enumerate(zip(*layers, strict=True)):
        by_layouts[tuple(Layout(*each) for each in pair)].append(i)
    for (dst, src), indices in by_layouts.items():
        for first in range(0, len(indices), MAX_LAYERS) if dst.numel and src.numel else ():
            words = tiling.as_words(_one_page(dst), _one_page(src))
            tiled = tiling.tile_axes(
                merge_axes(words[0].shape, words[0].strides, words[1].strides), words, gpu
            )
            kind = _Kind(indices[first : first + MAX_LAYERS], dst, src, tiled)
            if len(groups[-1]) == MAX_JOBS or sum(len(x.indices) for x in (*groups[-1], kind)) > MAX_LAYERS:
                groups.append([])
            groups[-1].append(kind)
    return [group for group in groups if group]


def _one_page(pages: Layout) -> Layout:
    """The layout of a page, with an alignment that every page has."""
    alignment = math.gcd(pages.alignment, pages.strides[0] * pages.dtype.itemsize)
    return pages._replace(
        shape=pages.shape[1:], strides=pages.strides[1:], misalignment=alignment % VECTOR_BYTES
    )


_numbers_operator = define(
    "page_numbers(Tensor[] dst, Tensor[] src, Tensor[] numbers, bool[] from_host) -> Tensor[]",
    lambda *arguments: [x.to(torch.int64, copy=True) for x in _checked_numbers(*arguments)],
    lambda dst, src, numbers, from_host: [
        torch.empty(x.shape, dtype=torch.int64, device=_check_layers(dst, src)) for x in numbers
    ],
)
