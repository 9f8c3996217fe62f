"""The planner for attention over a rectangle: splits that fill the GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from kvops import kernels
from kvops.devices import hardware
from kvops.layout import Layout, cdiv, power_of_two
from kvops.ops.attention_tiles import choose_shape, softmax_fields

MAX_SPLITS = 128
MERGE_TILE = 512  # partial results for one warp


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


# Takes the addresses of the result, q, k, v, seq_lens, seq_starts and sinks.
AttentionLaunch = Callable[[int, int, int, int, int, int, int], None]


def plan_attention(call: Call) -> AttentionLaunch:
    gpu = hardware(call.q.device)
    batch, q_heads, queries, dim = call.q.shape
    _, kv_heads, keys, v_dim = call.v.shape
    group, window = q_heads // kv_heads, min(call.window or keys, keys) or 1
    few_heads = batch * kv_heads * 8 <= gpu.processors
    shape = choose_shape(call.q, call.k, call.v, queries * group, gpu, few_heads=few_heads)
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
    config = kernels.attention.Config(
        **softmax_fields(call.q, call.k, call.v, call.sinks, call.softcap, shape, gpu),
        prefill=query_tiles > 1,
        reciprocal=False,
        cached=call.cached,
        ring=call.cached and call.window is not None,
        split=splits > 1,
        lens_type=types[call.seq_lens.dtype] if call.seq_lens else None,
        starts_type=types[call.seq_starts.dtype] if call.seq_starts else None,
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
