"""The planner for attention: tiles that fit in shared memory, and splits that fill the GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from kvops import kernels
from kvops.codec import FP8
from kvops.descriptor import RING_GRANULE, SCALE_RUN
from kvops.devices import Hardware, hardware
from kvops.layout import Layout, cdiv, power_of_two

MAX_SPLITS = 128
MERGE_TILE = 512  # partial results for one warp
MIN_DOT = 16  # a matrix instruction's rows, and its depth


class Call(NamedTuple):
    """Everything about a checked call but its addresses."""

    q: Layout
    k: Layout
    v: Layout
    seq_lens: Layout | None
    seq_starts: Layout | None
    sinks: Layout | None
    window: int | None
    scale: float | None
    softcap: float | None
    cached: bool = False  # whether k and v describe a cache, whose descriptor is then passed for k


class Shape(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    per_processor: int  # programs


# Takes the addresses of the result, q, k, v, seq_lens, seq_starts and sinks.
AttentionLaunch = Callable[[int, int, int, int, int, int, int], None]


def _tile_dim(x: Layout) -> int:
    return max(power_of_two(x.shape[3]), MIN_DOT)


def _operand(x: Layout) -> kernels.attention.Operand:
    element = kernels.elements.TYPES[x.dtype]
    return kernels.attention.Operand(element, x.shape[3], _tile_dim(x), x.strides[3] == 1, x.vector_grain)


def _dot_type(call: Call) -> torch.dtype:
    if call.k.dtype == FP8:
        return torch.float32 if call.q.dtype == torch.float32 else torch.float16
    return call.q.dtype if call.q.dtype == call.k.dtype == call.v.dtype else torch.float32


def _shape(call: Call, pairs: int, gpu: Hardware) -> Shape:
    k_dim, v_dim, width = _tile_dim(call.k), _tile_dim(call.v), _dot_type(call).itemsize
    quantized = call.k.dtype == FP8
    # The accumulator bounds the rows. Without matrix units, fp32 unrolls every product.
    tallest = 128 if gpu.capability == 90 and v_dim == 128 else 64  # halves a prefill's reads of L2
    most_rows = MIN_DOT if width == 4 else min(tallest, 16384 // max(k_dim, v_dim))
    if quantized:  # 64 rows take sm_90's wgmma, where Triton 3.6 gets paired values of head_dim 64 wrong
        most_rows = min(most_rows, 32)
    rows = max(min(power_of_two(pairs), gpu.tile(most_rows), 256), MIN_DOT)
    keys, warps, per_processor = 32 if width == 4 else 64, 8 if rows * v_dim >= 16384 else 4, 2
    if rows == 128:  # its registers leave no room for a second program
        per_processor = 1
    elif width == 2 and rows * v_dim <= 2048:  # decoding
        least_rows = 8 if pairs <= 8 else rows
        if quantized:
            rows, warps = least_rows, 2
        elif call.k.shape[0] * call.k.shape[1] * 8 <= gpu.processors:  # few heads: fewer splits to merge
            rows, per_processor = 4 if pairs <= 4 else least_rows, 1
        else:  # narrow programs keep the most reads in flight
            keys, warps = 32, 2
    keys = max(min(gpu.tile(keys), SCALE_RUN if quantized else RING_GRANULE), MIN_DOT)
    stages = 3
    # Half of shared memory leaves room for a second program; more is taken only by the widest heads.
    while (stages * keys * (k_dim + v_dim) + rows * k_dim) * width > gpu.shared_bytes * 0.6:
        if keys > 32 or (keys > MIN_DOT and stages < 3):
            keys //= 2
        elif stages > 1:
            stages -= 1
        else:
            break
    return Shape(rows, keys, warps, stages, per_processor)


def plan_attention(call: Call) -> AttentionLaunch:
    gpu = hardware(call.q.device)
    batch, q_heads, queries, dim = call.q.shape
    _, kv_heads, keys, v_dim = call.v.shape
    group, window = q_heads // kv_heads, min(call.window or keys, keys) or 1
    shape = _shape(call, queries * group, gpu)
    query_tiles = cdiv(queries * group, shape.rows)
    tiles = batch * kv_heads * query_tiles
    most_splits = max(min(gpu.processors * shape.per_processor // tiles, MAX_SPLITS), 1)
    splits = min(most_splits, cdiv(window, shape.keys))

    types = kernels.elements.TYPES
    vectors = (call.seq_lens, call.seq_starts, call.sinks)
    lens_stride, starts_stride, sinks_stride = (x.strides[0] if x else 0 for x in vectors)
    problem = kernels.attention.Problem(
        batch=batch,
        queries=queries,
        query_tiles=query_tiles,
        keys=keys,
        window=window,
        splits=splits,
        scale=dim**-0.5 if call.scale is None else call.scale,
        softcap=call.softcap or 0.0,
        q_strides=call.q.strides,
        k_strides=call.k.strides,
        v_strides=call.v.strides,
        lens_stride=lens_stride,
        starts_stride=starts_stride,
        sinks_stride=sinks_stride,
    )
    lens_type, starts_type, sinks_type = (types[x.dtype] if x else None for x in vectors)
    config = kernels.attention.Config(
        q=_operand(call.q),
        k=_operand(call.k),
        v=_operand(call.v),
        kv_heads=kv_heads,
        group=group,
        rows=shape.rows,
        keys=shape.keys,
        dot_type=types[_dot_type(call)],
        cached=call.cached,
        ring=call.cached and call.window is not None,
        paired=call.v.dtype == FP8 and v_dim % 2 == 0 and v_dim > MIN_DOT,
        capped=call.softcap is not None,
        split=splits > 1,
        prefill=query_tiles > 1,
        lens_type=lens_type,
        starts_type=starts_type,
        sinks_type=sinks_type,
        native_fp8=gpu.native_fp8,
    )
    shared = {"p": problem, "C": config, "CHAINED": gpu.chains_launches}
    device = call.q.device
    attend = kernels.launch.Launch(
        kernels.attention.attend,
        device,
        tiles * splits,
        num_warps=shape.warps,
        num_stages=shape.stages,
        **shared,
    )
    if splits == 1:
        return attend

    results, dims = (
        batch * q_heads * queries,
        min(config.v.tile_dim, gpu.tile(max(MERGE_TILE // power_of_two(most_splits), 16))),
    )
    scratch = Layout.dense((results, splits, config.v.tile_dim + 4), torch.float32, device)
    merge = kernels.launch.Launch(
        kernels.attention.merge,
        device,
        results * cdiv(v_dim, dims),
        # One size for a range of splits, so that a growing tensor compiles nothing.
        SPLITS=power_of_two(most_splits),
        DIMS=dims,
        num_warps=1,
        **shared,
    )

    def run(out: int, q: int, k: int, v: int, seq_lens: int, seq_starts: int, sinks: int) -> None:
        partials = scratch.empty()
        attend(partials.data_ptr(), q, k, v, seq_lens, seq_starts, sinks)
        merge(out, partials.data_ptr(), sinks)

    return run
