"""Tokens into and out of a storage, on whichever back end its device has."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from kvops import kernels, reference
from kvops.cache.storage import Storage
from kvops.descriptor import FP8, LENGTHS, MAX_HEAD_DIM, Format, Side, ring_slots
from kvops.devices import backend, hardware
from kvops.layout import Layout, Signature, cdiv, power_of_two
from kvops.ops import checks
from kvops.ops.concat import concat
from kvops.ops.tiling import WORDS
from kvops.ops.transfer import cached_plan, copy_into

TILE = 2048  # elements of the keys, and as many of the values
MAX_TILES_IN_ONE_LAUNCH = 4  # for more than one token; beyond it, a row's programs run side by side


class Append(NamedTuple):
    tokens: int
    launch: Callable[[int, int, int], None] | None  # takes the descriptor's address, k's and v's


@cached_plan
def format_of(
    k_signature: Signature, v_signature: Signature, dtype: torch.dtype | None, window: int | None
) -> Format:
    """The format that a first append of these sets."""
    k, v = Layout(*k_signature), Layout(*v_signature)
    sides = []
    for name, x in (("k", k), ("v", v)):
        checks.check_four_axes(name, x)
        checks.check_dtype(name, x.dtype, checks.FLOATS)
        batch, heads, _, dim = x.shape
        if not (batch and heads and 0 < dim <= MAX_HEAD_DIM):
            raise ValueError(
                f"{name} has shape {list(x.shape)}: expected at least one row and one head, "
                f"and a head_dim of 1 to {MAX_HEAD_DIM}"
            )
        stored = dtype or x.dtype
        sides.append(Side(heads, dim, stored, x.dtype if stored == FP8 else stored))
    return Format(k.shape[0], (sides[0], sides[1]), k.device, window)


@cached_plan
def plan_append(format: Format, k_signature: Signature, v_signature: Signature) -> Append:
    k, v = Layout(*k_signature), Layout(*v_signature)
    for name, x, side in zip("kv", (k, v), format.sides, strict=True):
        checks.check_four_axes(name, x)
        checks.check_dtype(name, x.dtype, checks.FLOATS)
        checks.check_device(name, x, format.device)
        checks.check_shape(name, x, (format.batch, side.heads, k.shape[2], side.dim))
    tokens = k.shape[2]
    if backend(format.device) == "torch" or not tokens:
        return Append(tokens, None)

    gpu = hardware(format.device)
    sides = [_kernel_side(x, side) for x, side in zip((k, v), format.sides, strict=True)]
    count = tokens * max(side.heads for side in sides)
    vectors = gpu.clip(max(gpu.tile(TILE) // max(side.tile_dim for side in sides), 1), count)
    tiles = cdiv(count, vectors)
    parts = 1 if tokens == 1 or tiles <= MAX_TILES_IN_ONE_LAUNCH else tiles
    lengths = {"tokens": tokens, "ring_slots": ring_slots(format.window, tokens)}
    write = kernels.launch.Launch(
        kernels.append.append,
        format.device,
        format.batch * parts,
        k_strides=k.strides,
        v_strides=v.strides,
        batch=format.batch,
        parts=parts,
        tiles=tiles // parts,
        K=sides[0],
        V=sides[1],
        VECTORS=vectors,
        RING=format.window is not None,
        NATIVE_FP8=gpu.native_fp8,
        CHAINED=gpu.chains_launches,
        **lengths,
    )
    if parts == 1:
        return Append(tokens, write)
    advance = kernels.launch.Launch(
        kernels.append.advance, format.device, format.batch, num_warps=1, **lengths
    )

    def write_then_advance(descriptor: int, k: int, v: int) -> None:
        write(descriptor, k, v)
        advance(descriptor)

    return Append(tokens, write_then_advance)


def _kernel_side(x: Layout, side: Side) -> kernels.append.Side:
    outside, stored = (WORDS[x.dtype.itemsize],) * 2 if x.dtype == side.stored else (x.dtype, side.stored)
    types = kernels.elements.TYPES
    return kernels.append.Side(
        side.heads,
        side.dim,
        power_of_two(side.dim),
        types[outside],
        types[stored],
        x.strides[3] == 1,
        x.vector_grain,
    )


def append_with_torch(storage: Storage, position: int, k: torch.Tensor, v: torch.Tensor) -> None:
    stored = [reference.quantize(x) if storage.format.quantized else (x, None) for x in (k, v)]
    for side, (x, scales) in enumerate(stored):
        write_stored(storage, side, position, x, scales)
    storage.descriptor[LENGTHS:] += k.shape[2]


def write_stored(
    storage: Storage, side: int, position: int, x: torch.Tensor, scales: torch.Tensor | None
) -> None:
    """Write keys (0) or values (1) that are quantized already, or need not be."""
    spans = storage.spans(side, position, position + x.shape[2])
    for span, piece in zip(spans, x.split([span.shape[2] for span in spans], 2), strict=True):
        copy_into(span, piece)
    if scales is not None:
        storage.set_scales(side, position, scales)


def read(storage: Storage, side: int, start: int, stop: int) -> torch.Tensor:
    """Positions `start` to `stop` of the keys (0) or the values (1): a view, where one will do."""
    format = storage.format
    if not format.quantized:
        spans = storage.spans(side, start, stop)
        return spans[0] if len(spans) == 1 else concat(spans, 2)
    if backend(format.device) == "torch" or start == stop:
        return dequantize_with_torch(storage, side, start, stop).to(format.sides[side].shown)
    result, launch = _plan_dequantize(format, side, stop - start)
    out = result.empty()
    launch(storage.address, out.data_ptr(), start)
    return out


def dequantize_with_torch(storage: Storage, side: int, start: int, stop: int) -> torch.Tensor:
    return concat(storage.spans(side, start, stop), 2).float() * storage.scales(side, start, stop)[..., None]


@cached_plan
def _plan_dequantize(format: Format, index: int, tokens: int) -> tuple[Layout, kernels.launch.Launch]:
    gpu, side = hardware(format.device), format.sides[index]
    result = Layout.dense((format.batch, side.heads, tokens, side.dim), side.shown, format.device)
    vectors = gpu.clip(max(gpu.tile(TILE) // power_of_two(side.dim), 1), tokens * side.heads)
    parts = cdiv(tokens * side.heads, vectors)
    return result, kernels.launch.Launch(
        kernels.append.dequantize,
        format.device,
        format.batch * parts,
        strides=result.strides,
        batch=format.batch,
        tokens=tokens,
        parts=parts,
        INDEX=index,
        SIDE=_kernel_side(result, side),
        VECTORS=vectors,
        NATIVE_FP8=gpu.native_fp8,
    )
