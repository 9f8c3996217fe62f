"""Planning attention over pages, as up to four launches for a pool.

`plan` writes a schedule on the device. `attend_wide` takes the spans with many queries, such as prompts and
shared prefixes, and `attend_narrow` the spans with few, as in decoding. `merge_spans` combines their partial
results. A span is a range of queries with a range of keys: see `kvops/formats/pages.py`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from kvops import kernels
from kvops.devices import Hardware, hardware
from kvops.formats.descriptor import MAX_LENGTH
from kvops.formats.layout import VECTOR_BYTES, Layout, cdiv, power_of_two, round_up
from kvops.ops.attention.attention_tiles import MIN_DOT, Shape, choose_shape, is_decoding
from kvops.ops.attention.paged_call import (
    Bounds,
    Call,
    Reading,
    addresses_of,
    at_most,
    config_of,
    problem_of,
    rows_of,
)

NARROW_ROWS, WIDE_ROWS, PREFILL_ROWS = 8, 64, 128
# Tiles of PREFILL_ROWS pay once the mean sequence has this many (query, head) pairs and keys.
PREFILL_PAIRS, LONG_KEYS = 256, 2048
BUSY_WARPS = 7  # warps of `attend_narrow` on each processor that it takes to keep memory busy
# `kernels.attention.schedule.Config` says what these are.
SPAN_COST, LEAST_STRETCH, EVENNESS = 1, 2, 1.1
LEAST_PIECE, WAVE_PIECE, MOST_WAVES = 4, 32, 4
FEW_SPANS, MANY_SPANS = 128, 512  # the two sizes of `kernels.attention.schedule.Config.block`
MERGE_PER_PROCESSOR = 16  # programs of one warp
MERGE_HEADS, MERGE_PARTIALS = 4, 16  # a program's heads when queries are many, and what it loads at once
MERGE_FLOATS = 4096  # the most floats of partial results that a warp holds in registers


class PoolLaunches:
    """The launches that attend over one pool of pages, and the scratch that they need."""

    def __init__(self, call: Call, gpu: Hardware) -> None:
        group, attention = call.group, kernels.attention.paged_attention
        tall = (call.long_keys or call.v.shape[3] > 128) and call.mean_pairs >= PREFILL_PAIRS
        narrow = _narrow_shape(call, gpu)
        for_prompts = _suits_prompts_kernel(call, gpu)
        if for_prompts:
            wide = Shape(PREFILL_ROWS, 128 if call.k.shape[3] <= 128 else 64, 4, 1, per_processor=1)
        else:
            wide = choose_shape(call.operands, PREFILL_ROWS if tall else WIDE_ROWS, gpu)
        narrow_workers, wide_workers = (_workers(call, shape.per_processor, gpu) for shape in (narrow, wide))
        # A prefill gets a program for each piece, and the GPU balances them. A decode step gets one wave
        # of wide programs, which may find nothing to do.
        wide_pieces = cdiv(call.tokens * group, wide.rows) + call.sequences * (call.mean_pairs > narrow.rows)

        self.plan = _plan_schedule(call, narrow, wide, gpu)
        self.narrow = _plan_attend(attention.attend_narrow, call, narrow, narrow_workers, gpu)
        if for_prompts:
            self.wide = _plan_prompts(call, wide, gpu)
        else:
            self.wide = _plan_attend(attention.attend_wide, call, wide, max(wide_workers, wide_pieces), gpu)
        self.narrow_queries, self.narrow_workers = narrow.rows // group, narrow_workers
        # What cutting can add to the partial results: two at the end of a stretch, and one for each piece.
        self._cut_partials = 2 * narrow_workers * self.narrow_queries
        self._cut_partials += (MOST_WAVES * wide_workers + 1) * cdiv(wide.rows, group)
        self._partial_floats = call.q.shape[1] * (self.narrow.bound["C"].result.tile_dim + 4)
        self._device = call.q.device

    def empty_schedule(self, stride: int) -> torch.Tensor:
        size = kernels.attention.schedule.COLUMNS * stride
        return Layout((size,), (1,), torch.int32, self._device).empty()

    def empty_partials(self, bounds: Bounds) -> torch.Tensor:
        floats = (bounds.linked + self._cut_partials) * self._partial_floats
        return Layout((floats,), (1,), torch.float32, self._device).empty()


Schedules = dict[PoolLaunches, torch.Tensor]
Queued = tuple[Any, ...]  # a launch, and its leading arguments


class PagedLaunch:
    """The bound launches of one checked call. Calling it allocates scratch and the result, and runs them.

    It has a `Call` for each pool: the layer's pages, and in 4 bits then its rounded ones.
    """

    def __init__(self, calls: Sequence[Call]) -> None:
        call = calls[0]
        gpu, heads, group = hardware(call.q.device), call.q.shape[1], call.group
        if call.tokens * group > MAX_LENGTH:  # the schedule counts in 32 bits
            raise ValueError(f"q has {call.tokens * group} vectors a KV head: expected at most {MAX_LENGTH}")
        self._pools = [PoolLaunches(each, gpu) for each in calls]
        self._merge = _plan_merge(call, self._pools[-1].narrow_workers, gpu)
        self._result = Layout.dense(
            (call.tokens, heads, call.operands.result_dim), call.q.dtype, call.q.device
        )

    def __call__(
        self,
        readings: Sequence[Reading],
        q: int,
        sinks: int,
        schedules: Schedules | None = None,
        *,
        out: torch.Tensor | None = None,
        lse: int = 0,
    ) -> torch.Tensor:
        """Run attention, with a `Reading` for each pool. Returns [tokens, heads, v_head_dim].

        Calls with the same spans and bounds, on one stream, may share a dict of `schedules`. Only the first
        of them then launches `plan`. An `out` must be contiguous, and aligned to 16 bytes.
        """
        schedules, out = {} if schedules is None else schedules, self._result.empty() if out is None else out
        stride = round_up(max(reading.bounds.spans for reading in readings) + 1, 32)
        pools = list(zip(self._pools, readings, strict=True))
        new = {pool: pool.empty_schedule(stride) for pool in self._pools if pool not in schedules}
        scratch = [((schedules | new)[pool], pool.empty_partials(x.bounds)) for pool, x in pools]
        parent_schedule, parent_partials = scratch[-1]

        plans, wide, narrow, addresses = list[Queued](), list[Queued](), list[Queued](), []
        for (pool, x), (schedule, partials) in zip(pools, scratch, strict=True):
            at = addresses_of(x, out.data_ptr(), lse, q, sinks)._replace(
                schedule=schedule.data_ptr(),
                stride=stride,
                partials=partials.data_ptr(),
                parent_schedule=parent_schedule.data_ptr(),
                parent_partials=parent_partials.data_ptr(),
            )
            addresses.append(at)
            if pool in new:
                plans.append((pool.plan, at.schedule, stride, x.seq_lens, x.cu_seqlens_q))
            if x.bounds.queries > pool.narrow_queries:
                wide.insert(0, (pool.wide, at))
            if pool.narrow_queries:
                narrow.append((pool.narrow, at))
        # Each kernel takes a flag: `after_plan`, or for a narrow one `is_beside`.
        calls = [(*call, int(i == 0 and bool(plans))) for i, call in enumerate(wide)]
        calls += [(*call, int(i > 0)) for i, call in enumerate(narrow, len(wide))]
        calls.append((self._merge, addresses[0], int(not calls and bool(plans))))
        kernels.launch.in_order(plans + calls)
        schedules |= new
        return out


def _workers(call: Call, per_processor: float, gpu: Hardware) -> int:
    """How many programs run at once for each KV head, if a multiprocessor holds `per_processor`."""
    return max(int(gpu.processors * per_processor) // call.kv_heads, 1)


def _narrow_shape(call: Call, gpu: Hardware) -> Shape:
    """The tile shape of `attend_narrow`.

    It is dense decoding's, but with more programs on a multiprocessor, to hide the latency of starting spans.
    """
    pairs = max(call.group, NARROW_ROWS)
    shape, loaded = choose_shape(call.operands, pairs, gpu), call.k.shape[3] + call.v.shape[3]
    if call.operands.four_bits or not is_decoding(call.operands, pairs, gpu):
        return shape
    if call.codecs[0].bits == 8:
        return shape._replace(stages=2, per_processor=4) if 128 < loaded <= 256 else shape
    if 128 < loaded < 256:
        return Shape(shape.rows, max(at_most(32, gpu), MIN_DOT), warps=2, stages=3, per_processor=4)
    keys = max(at_most(min(shape.keys, 64), gpu), MIN_DOT)
    stages, per_processor = (2, 3) if loaded > 128 else (3, 4)
    return Shape(shape.rows, keys, 4, stages, per_processor)


def _plan_schedule(call: Call, narrow: Shape, wide: Shape, gpu: Hardware) -> kernels.launch.Launch:
    """The launch of `plan`, which cuts the spans into work for the `narrow` and the `wide` tiles."""
    rows, row_types = rows_of(call)
    block = at_most(FEW_SPANS if call.sequences < FEW_SPANS * 3 // 4 else MANY_SPANS, gpu)
    problem = kernels.attention.schedule.Problem(
        tokens=call.tokens,
        narrow_workers=_workers(call, narrow.per_processor, gpu),
        busy_workers=_workers(call, BUSY_WARPS / narrow.warps, gpu),
        wide_workers=_workers(call, wide.per_processor, gpu),
        rows=rows,
    )
    config = kernels.attention.schedule.Config(
        group=call.group,
        narrow_rows=narrow.rows,
        narrow_keys=narrow.keys,
        wide_rows=wide.rows,
        wide_keys=wide.keys,
        span_cost=SPAN_COST,
        least_stretch=at_most(LEAST_STRETCH, gpu),
        evenness=EVENNESS,
        least_piece=at_most(LEAST_PIECE, gpu),
        wave_piece=WAVE_PIECE,
        most_waves=MOST_WAVES,
        block=block,
        cached=call.table is None,
        row_types=row_types,
    )
    return kernels.launch.Launch(
        kernels.attention.schedule.plan,
        call.q.device,
        1,
        p=problem,
        C=config,
        CHAINED=gpu.chains_launches,
        num_warps=4 if block <= FEW_SPANS else 8,
        num_stages=1,
    )


def _plan_attend(
    kernel: object, call: Call, shape: Shape, workers: int, gpu: Hardware
) -> kernels.launch.Launch:
    """The launch of `kernel`, `attend_narrow` or `attend_wide`, with `workers` programs for each KV head."""
    return kernels.launch.Launch(
        kernel,
        call.q.device,
        workers * call.kv_heads,
        p=problem_of(call),
        C=config_of(call, shape, gpu, wide=kernel is kernels.attention.paged_attention.attend_wide),
        CHAINED=gpu.chains_launches,
        num_warps=shape.warps,
        num_stages=shape.stages,
    )


def _suits_prompts_kernel(call: Call, gpu: Hardware) -> bool:
    """Whether the wide spans are prompts, of a kind that `attend_prompts` takes."""
    q, k, v, codecs = call.operands
    # A cache knows whether it has a prompt. A caller's rows may each have just a few drafts.
    has_prompts = call.sequences < call.tokens and (call.table is None or call.mean_pairs > WIDE_ROWS // 2)
    return (
        has_prompts
        and gpu.capability == 90
        and kernels.launch.GLUON_IS_KNOWN
        and q.dtype.itemsize == 2
        and all(codec.is_stored_as(q.dtype) for codec in codecs)
        and q.shape[3] == k.shape[3] == v.shape[3] in (64, 128, 256)
        and all(x.vector_grain * x.dtype.itemsize == VECTOR_BYTES for x in (q, k, v))
        and call.softcap is None
        and (call.scale is None or 0 < call.scale <= 2)  # it finds the top product, and then scales that
    )


def _plan_prompts(call: Call, shape: Shape, gpu: Hardware) -> kernels.launch.Launch:
    """The launch of `attend_prompts`: a program of four warp groups on each processor."""
    from kvops.kernels.attention.prompts import attend_prompts  # here, since other GPUs need no Gluon

    return kernels.launch.Launch(
        attend_prompts,
        call.q.device,
        gpu.processors,
        p=problem_of(call),
        C=config_of(call, shape, gpu),
        CHAINED=gpu.chains_launches,
        num_warps=shape.warps,
        maxnreg=128,  # a quarter of a processor's registers for each group, until they trade them
    )


def _plan_merge(call: Call, narrow_workers: int, gpu: Hardware) -> kernels.launch.Launch:
    """The launch of `merge_spans`, which combines each query's partial results.

    A merge is bound by latency, so in a decode step each (query, head) gets a program of its own. Where a few
    sequences have all the workers, each has many splits, and more warps load them.
    """
    all_heads, programs = call.q.shape[1], gpu.processors * MERGE_PER_PROCESSOR
    heads = 1 if call.tokens * all_heads <= programs else min(gpu.tile(MERGE_HEADS), power_of_two(all_heads))
    head_tiles, config = cdiv(all_heads, heads), config_of(call, _narrow_shape(call, gpu), gpu)
    whole = dataclasses.replace(config.result, parts=(config.result.tile_dim,))
    warps, partials = 1, min(MERGE_PARTIALS, MERGE_FLOATS // config.result.tile_dim)
    if heads == 1 and call.sequences * partials < narrow_workers:
        warps, partials = 4, 4 * min(2 * MERGE_PARTIALS, MERGE_FLOATS // config.result.tile_dim)
    return kernels.launch.Launch(
        kernels.attention.paged_attention.merge_spans,
        call.q.device,
        min(call.tokens, max(programs // head_tiles, 1)) * head_tiles,
        p=problem_of(call),
        C=dataclasses.replace(config, result=whole),
        CHAINED=gpu.chains_launches,
        HEADS=heads,
        AT_ONCE=max(at_most(partials, gpu) // heads, 1),
        num_warps=warps,
        num_stages=1,
    )
