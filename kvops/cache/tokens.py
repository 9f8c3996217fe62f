"""Appending tokens to a dense cache's storage and reading them back, by a kernel or in plain torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from kvops import kernels
from kvops.cache.storage import Storage
from kvops.devices import backend, hardware, refuse_capture
from kvops.formats.codec import Encoded
from kvops.formats.descriptor import LENGTHS, Format, ring_slots
from kvops.formats.layout import Layout, Signature, cdiv
from kvops.ops import codec_reference
from kvops.ops.codec import check_appended, choose_codecs, kernel_codec, vectors_per_tile
from kvops.ops.copy.concat import concat
from kvops.ops.copy.transfer import cached_plan, copy_into

MAX_TILES_IN_ONE_LAUNCH = 4  # a longer append of several tokens takes a program a tile, then `advance`


class Append(NamedTuple):
    """The plan of an append. `launch` is None on the torch back end, and for 0 tokens."""

    tokens: int
    launch: Callable[[int, int, int], None] | None  # takes the descriptor's address, k's and v's


@cached_plan
def format_of(
    k_signature: Signature, v_signature: Signature, dtype: torch.dtype | None, window: int | None
) -> Format:
    """The format of a cache whose first append has these signatures."""
    k, v = Layout(*k_signature), Layout(*v_signature)
    codecs = choose_codecs(k, v, dtype)
    return Format(k.shape[0], codecs, k.device, window)


@cached_plan
def plan_append(format: Format, k_signature: Signature, v_signature: Signature) -> Append:
    """Check an append of tensors with these signatures against the format, and plan its launches."""
    k, v = Layout(*k_signature), Layout(*v_signature)
    check_appended(k, v, format.codecs, format.batch, format.device)
    tokens = k.shape[2]
    if backend(format.device) == "torch" or not tokens:
        return Append(tokens, None)

    gpu = hardware(format.device)
    count = tokens * max(codec.heads for codec in format.codecs)
    vectors = vectors_per_tile(format.codecs, count, gpu)
    tiles = cdiv(count, vectors)
    row_programs = 1 if tokens == 1 or tiles <= MAX_TILES_IN_ONE_LAUNCH else tiles
    lengths = {"tokens": tokens, "ring_slots": ring_slots(format.window, tokens)}
    write = kernels.launch.Launch(
        kernels.copy.append.append,
        format.device,
        format.batch * row_programs,
        k_strides=k.strides,
        v_strides=v.strides,
        batch=format.batch,
        row_programs=row_programs,
        tiles=tiles // row_programs,
        K=kernel_codec(k, format.codecs[0]),
        V=kernel_codec(v, format.codecs[1]),
        VECTORS=vectors,
        RING=format.window is not None,
        NATIVE_FP8=gpu.native_fp8,
        CHAINED=gpu.chains_launches,
        **lengths,
    )
    advance = kernels.launch.Launch(
        kernels.copy.append.advance, format.device, format.batch, num_warps=1, **lengths
    )
    if row_programs == 1:
        if tokens > 1:
            advance.precompile()
        return Append(tokens, write)

    def write_then_advance(descriptor: int, k: int, v: int) -> None:
        write(descriptor, k, v)
        advance(descriptor)

    return Append(tokens, write_then_advance)


def append_with_torch(storage: Storage, position: int, k: torch.Tensor, v: torch.Tensor) -> None:
    """The torch back end's append of `k` and `v`, [batch, heads, tokens, head_dim], at `position`."""
    refuse_capture(storage.format.device, "KVCache")
    encoded = [encode(storage, side, position, x) for side, x in enumerate((k, v))]
    for side, each in enumerate(encoded):
        write_stored(storage, side, position, each)
    storage.descriptor[LENGTHS:] += k.shape[2]


def encode(storage: Storage, side: int, position: int, x: torch.Tensor) -> Encoded:
    """Encode keys (side 0) or values (1), [batch, heads, tokens, head_dim], for writing at `position`."""
    codec = storage.format.codecs[side]
    open_center = storage.centers(position, position) if codec.centers else None
    return codec_reference.encode(codec, x, position, open_center)


def write_stored(storage: Storage, side: int, position: int, encoded: Encoded) -> None:
    """Write encoded keys (side 0) or values (1) from `position` on. The length does not change."""
    slices = storage.slices(side, position, position + encoded.data.shape[2])
    for view, piece in zip(slices, encoded.data.split([view.shape[2] for view in slices], 2), strict=True):
        copy_into(view, piece)
    if encoded.scales is not None:
        storage.set_scales(side, position, encoded.scales)
    if encoded.centers is not None:
        storage.set_centers(position, encoded.centers)


def read_stored(storage: Storage, side: int, start: int, stop: int) -> Encoded:
    """A copy of positions `start` to `stop` of the keys (0) or the values (1), still encoded."""
    codec = storage.format.codecs[side]
    return Encoded(
        concat(storage.slices(side, start, stop), 2),
        storage.scales(side, start, stop).contiguous() if codec.scales else None,
        storage.centers(start, stop).contiguous() if codec.centers else None,
    )


def read(storage: Storage, side: int, start: int, stop: int) -> torch.Tensor:
    """The positions `start <= p < stop` of the keys (side 0) or the values (1), dequantized if need be.

    The result is [batch, heads, tokens, head_dim]. It is a view, unless the cache is quantized or a ring
    wraps.
    """
    format = storage.format
    if not format.quantized:
        slices = storage.slices(side, start, stop)
        return slices[0] if len(slices) == 1 else concat(slices, 2)
    if backend(format.device) == "torch" or start == stop:
        return codec_reference.from_rounded(
            dequantize_with_torch(storage, side, start, stop), format.codecs[side].read_dtype
        )
    result, launch = _plan_dequantize(format, side, stop - start)
    out = result.empty()
    launch(storage.address, out.data_ptr(), start)
    return out


def dequantize_with_torch(storage: Storage, side: int, start: int, stop: int) -> torch.Tensor:
    """`read` for a quantized cache in plain torch, but with the result left in fp32."""
    return codec_reference.decode(read_stored(storage, side, start, stop), start)


@cached_plan
def _plan_dequantize(format: Format, side: int, tokens: int) -> tuple[Layout, kernels.launch.Launch]:
    """The result's layout and the launch with which `read` dequantizes `tokens` keys or values."""
    gpu, codec = hardware(format.device), format.codecs[side]
    result = Layout.dense((format.batch, codec.heads, tokens, codec.dim), codec.read_dtype, format.device)
    vectors = vectors_per_tile([codec], tokens * codec.heads, gpu)
    row_programs = cdiv(tokens * codec.heads, vectors)
    return result, kernels.launch.Launch(
        kernels.copy.append.dequantize,
        format.device,
        format.batch * row_programs,
        strides=result.strides,
        batch=format.batch,
        tokens=tokens,
        row_programs=row_programs,
        SIDE=side,
        CODEC=kernel_codec(result, codec),
        VECTORS=vectors,
        NATIVE_FP8=gpu.native_fp8,
        enable_fp_fusion=False,  # every back end reads the same bits
    )
