"""Planning dense attention: the tile shape, and a split of the keys (split-K) that fills the GPU."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from kvops import kernels
from kvops.devices import Hardware, hardware
from kvops.formats.codec import Codecs
from kvops.formats.descriptor import MAX_LENGTH
from kvops.formats.layout import Layout, cdiv, power_of_two
from kvops.formats.pages import NO_WINDOW
from kvops.ops.attention.attention_config import softmax_fields
from kvops.ops.attention.attention_tiles import Operands, Shape, choose_shape, is_decoding

MAX_SPLITS = 128
LEAST_FILL, FULL = 0.72, 0.85  # fractions of a wave, the programs that the GPU runs at once
MERGE_TILE = 512  # partial results for one warp
FEW_QUERIES = 16  # More make a prefill, whose kernels are the same for every length.
PREFILL_SPLITS, PREFILL_DIMS = 32, 64  # the tile of a prefill's merge


class Call(NamedTuple):
    """Everything about a checked call but its addresses."""

    q: Layout
    k: Layout
    v: Layout
    codecs: Codecs  # how k and v are stored
    seq_lens: Layout | None
    seq_starts: Layout | None
    sinks: Layout | None
    window: int | None
    scale: float | None
    softcap: float | None
    causal: bool = True
    returns_lse: bool = False
    cached: bool = False  # whether k and v describe a cache, whose descriptor is then passed for k
    masked: bool = False  # whether that descriptor leads to a mask

    @property
    def operands(self) -> Operands:
        return Operands(self.q, self.k, self.v, self.codecs)


# Takes the addresses of the result, its log-sum-exp, q, k, v, seq_lens, seq_starts and sinks.
AttentionLaunch = Callable[[int, int, int, int, int, int, int, int], None]


def count_splits(operands: Operands, queries: int, tiles: int, shape: Shape, gpu: Hardware) -> int:
    """How many programs should share the keys of each of `tiles` query tiles, so as to fill the GPU."""
    wave = gpu.processors * shape.per_processor
    if operands.eight_bits and queries <= FEW_QUERIES:
        # Dequantizing makes the kernel compute-bound too, so a partly empty wave takes as long as a full one.
        for size in (wave, 2 * wave, 4 * wave, 8 * wave):
            if size // tiles * tiles >= max(LEAST_FILL * size, FULL * wave):
                splits = size // tiles  # one past a power of two would double the merge's tile
                return splits - (splits > 16 and power_of_two(splits - 1) == splits - 1)
    elif is_decoding(operands, shape.rows, gpu):
        # Memory is the bound, and LEAST_FILL of a wave is enough to keep it busy.
        return max(wave // tiles, math.ceil(LEAST_FILL * wave / tiles))
    return max(wave // tiles, 1)


def plan_attention(call: Call) -> AttentionLaunch:
    """Bind the launches of a checked call: `attend`, and if the keys are split, a `merge` of the splits."""
    gpu = hardware(call.q.device)
    batch, q_heads, queries, dim = call.q.shape
    _, kv_heads, keys, _ = call.v.shape
    group, window = q_heads // kv_heads, min(call.window or keys, keys) or 1
    prefill = queries > FEW_QUERIES
    # On a GPU a prefill takes the tallest tile at any length, so that it compiles once.
    # The interpreter compiles nothing, and would pay for the unused rows.
    pairs = MAX_LENGTH if prefill and gpu.tile_scale == 1 else queries * group
    shape = choose_shape(call.operands, pairs, gpu, heads=batch * kv_heads)
    query_tiles = cdiv(queries * group, shape.rows)
    tiles = batch * kv_heads * query_tiles
    most_splits = min(count_splits(call.operands, queries, tiles, shape, gpu), MAX_SPLITS)
    splits = min(most_splits, cdiv(window, shape.keys), PREFILL_SPLITS if prefill else MAX_SPLITS)

    types = kernels.elements.TYPES
    vectors = (call.seq_lens, call.seq_starts, call.sinks)
    lens_stride, starts_stride, sinks_stride = (x.strides[0] if x else 0 for x in vectors)
    problem = kernels.attention.attention.Problem(
        batch=batch,
        queries=queries,
        query_tiles=query_tiles,
        keys=keys,
        window=window if call.causal else NO_WINDOW,
        behind=queries * call.causal,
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
    config = kernels.attention.attention.Config(
        **softmax_fields(call.operands, call.sinks, call.softcap, shape, gpu),
        prefill=prefill or query_tiles > 1,
        reciprocal=False,
        returns_lse=call.returns_lse,
        masked=call.masked,
        cached=call.cached,
        ring=call.cached and call.window is not None,
        split=splits > 1,
        lens_type=types[call.seq_lens.dtype] if call.seq_lens else None,
        starts_type=types[call.seq_starts.dtype] if call.seq_starts else None,
    )
    device, shared = call.q.device, {"p": problem, "CHAINED": gpu.chains_launches}

    def attend_with(config: kernels.attention.attention.Config) -> kernels.launch.Launch:
        options = {"num_warps": shape.warps, "num_stages": shape.stages}
        return kernels.launch.Launch(
            kernels.attention.attention.attend, device, tiles * splits, C=config, **options, **shared
        )

    attend = attend_with(config)
    if splits == 1 and not prefill:
        return attend

    results, split = batch * q_heads * queries, dataclasses.replace(config, split=True)
    merging = kernels.attention.attention.Merging(splits, queries, sinks_stride)
    merge = plan_merge(split, merging, results, None if prefill else most_splits, device)
    if prefill:  # other lengths may or may not be split, so compile for both now
        attend_with(dataclasses.replace(config, split=splits == 1)).precompile()
        merge.precompile()
    if splits == 1:
        return attend
    scratch = partials_layout(config, results, splits, device)

    def run(out: int, lse: int, q: int, k: int, v: int, seq_lens: int, seq_starts: int, sinks: int) -> None:
        partials = scratch.empty()
        attend(partials.data_ptr(), 0, q, k, v, seq_lens, seq_starts, sinks)
        merge(out, lse, partials.data_ptr(), sinks)

    return run


def partials_layout(
    config: kernels.attention.softmax.Config, results: int, splits: int, device: torch.device
) -> Layout:
    return Layout.dense((results * splits, config.result.tile_dim + 4), torch.float32, device)


def plan_merge(
    config: kernels.attention.softmax.Config,
    merging: kernels.attention.attention.Merging,
    results: int,
    most_splits: int | None,
    device: torch.device,
    *,
    apart: int = 1,
) -> kernels.launch.Launch:
    """The launch of `merge`, for so many `results`. A prefill has no `most_splits`.

    One tile serves a range of splits, so that a growing tensor compiles nothing.
    """
    gpu = hardware(device)
    splits = PREFILL_SPLITS if most_splits is None else power_of_two(most_splits)
    dims = PREFILL_DIMS if most_splits is None else max(MERGE_TILE // splits, 16)
    dims = min(config.result.tile_dim, gpu.tile(dims))
    return kernels.launch.Launch(
        kernels.attention.attention.merge,
        device,
        results * cdiv(config.result.dim, dims),
        p=merging,
        C=config,
        CHAINED=gpu.chains_launches,
        SPLITS=splits,
        DIMS=dims,
        APART=apart,
        num_warps=1,
    )
