"""The planner for attention over pages: the launches that make a schedule and work through it."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from kvops import kernels
from kvops.devices import Hardware, hardware
from kvops.layout import Layout, cdiv, power_of_two, round_up
from kvops.ops.attention_tiles import MIN_DOT, Shape, choose_shape, softmax_fields
from kvops.pages import NO_WINDOW

NARROW_PER_PROCESSOR = 4  # programs
SPAN_COST = 2  # these four are in tiles of keys; `kernels.schedule.Config` says what they are
LEAST_STRETCH = 4
LEAST_PIECE = 4
WAVE_PIECE = 16
MOST_WAVES = 4
WIDE_ROWS, PREFILL_ROWS = 64, 128
PREFILL_PAIRS = 256  # (query, head) pairs from which a sequence fills the taller tiles
PLAN_BLOCK = 256
FAN = 512
MERGE_HEADS, MERGE_SPLITS, MERGE_PER_PROCESSOR = 4, 8, 5


class Table(NamedTuple):
    """What describes someone else's pages."""

    page_table: Layout
    seq_lens: Layout
    cu_seqlens_q: Layout | None
    window: int | None


class Call(NamedTuple):
    """Everything about a checked call but its addresses."""

    q: Layout  # as [1, heads, tokens, head_dim]
    k: Layout  # as [pages, heads, page_size, head_dim]
    v: Layout
    sinks: Layout | None
    scale: float | None
    softcap: float | None
    mean_queries: int  # of a sequence; it only chooses a tile
    table: Table | None = None  # None for a cache, whose descriptor is then passed for k


class Bounds(NamedTuple):
    """The most that the spans may hold, which is all that the host needs to know of them."""

    spans: int
    queries: int  # in one span
    chained: int  # queries, summed over the spans that have a parent or are one


def _config(call: Call, shape: Shape, gpu: Hardware, prefill: bool) -> kernels.paged_attention.Config:
    fields = softmax_fields(call.q, call.k, call.v, call.sinks, call.softcap, shape, gpu)
    for name, pages in (("k", call.k), ("v", call.v)):
        fields[name] = kernels.paged_attention.Pages(
            **vars(fields[name]), page_stride=pages.strides[0], slot_stride=pages.strides[2]
        )
    return kernels.paged_attention.Config(
        **fields,
        prefill=prefill,
        page_size=call.k.shape[2],
        cached=call.table is None,
        table_type=kernels.elements.TYPES[call.table.page_table.dtype] if call.table else None,
        entry_stride=call.table.page_table.strides[1] if call.table else 1,
        fan=min(gpu.tile(FAN), FAN),
    )


class PagedLaunch:
    def __init__(self, call: Call) -> None:
        q, k, v = call.q, call.k, call.v
        gpu, device, types = hardware(q.device), q.device, kernels.elements.TYPES
        (_, heads, tokens, dim), kv_heads, table = q.shape, k.shape[1], call.table
        group = heads // kv_heads
        self._device, self._group = device, group
        self.result = Layout.dense((tokens, heads, v.shape[3]), q.dtype, device)

        # 8-bit keys take fewer rows, to leave registers for widening them.
        narrow = choose_shape(q, k, v, max(group, MIN_DOT // (2 if k.dtype.itemsize == 1 else 1)), gpu)
        wide = choose_shape(
            q, k, v, PREFILL_ROWS if call.mean_queries * group >= PREFILL_PAIRS else WIDE_ROWS, gpu
        )
        narrow_workers = max(gpu.processors * NARROW_PER_PROCESSOR // kv_heads, 1)
        wide_workers = max(gpu.processors * wide.per_processor // kv_heads, 1)
        self._narrow_rows = narrow.rows
        # Each cut between stretches or pieces adds at most two partial results for a tile's queries.
        self._cut_partials = 2 * narrow_workers * (narrow.rows // group)
        self._cut_partials += MOST_WAVES * wide_workers * cdiv(wide.rows, group)

        launch = functools.partial(kernels.launch.Launch, CHAINED=gpu.chains_launches)
        cu_seqlens_q = table.cu_seqlens_q if table else None
        self._plan = launch(
            kernels.schedule.plan,
            device,
            1,
            p=kernels.schedule.Problem(
                tokens=tokens,
                narrow_workers=narrow_workers,
                wide_workers=wide_workers,
                rows=table.seq_lens.shape[0] if table else 0,
                longest=table.page_table.shape[1] * k.shape[2] if table and k.shape[0] else 0,
                window=min(table.window or NO_WINDOW, NO_WINDOW) if table else 0,
                lens_stride=table.seq_lens.strides[0] if table else 0,
                cu_seqlens_stride=cu_seqlens_q.strides[0] if cu_seqlens_q else 0,
            ),
            C=kernels.schedule.Config(
                group=group,
                narrow_rows=narrow.rows,
                narrow_keys=narrow.keys,
                wide_rows=wide.rows,
                wide_keys=wide.keys,
                span_cost=SPAN_COST,
                least_stretch=gpu.tile(LEAST_STRETCH) if gpu.tile_scale < 1 else LEAST_STRETCH,
                least_piece=gpu.tile(LEAST_PIECE) if gpu.tile_scale < 1 else LEAST_PIECE,
                wave_piece=WAVE_PIECE,
                most_waves=MOST_WAVES,
                block=min(gpu.tile(PLAN_BLOCK), PLAN_BLOCK),
                cached=table is None,
                lens_type=types[table.seq_lens.dtype] if table else None,
                cu_seqlens_type=types[cu_seqlens_q.dtype] if cu_seqlens_q else None,
            ),
            num_warps=8,
            num_stages=1,
        )

        problem = kernels.paged_attention.Problem(
            tokens=tokens,
            pages=k.shape[0],
            scale=dim**-0.5 if call.scale is None else call.scale,
            softcap=call.softcap or 0.0,
            q_strides=q.strides,
            k_strides=k.strides,
            v_strides=v.strides,
            table_stride=table.page_table.strides[0] if table else 0,
            sinks_stride=call.sinks.strides[0] if call.sinks else 0,
        )
        narrow_config, wide_config = _config(call, narrow, gpu, False), _config(call, wide, gpu, True)
        self._narrow = launch(
            kernels.paged_attention.attend_narrow,
            device,
            narrow_workers * kv_heads,
            p=problem,
            C=narrow_config,
            num_warps=narrow.warps,
            num_stages=narrow.stages,
        )
        # A prefill has a program for each piece, and the GPU balances them. Decoding pays for one empty wave.
        self._wide = launch(
            kernels.paged_attention.attend_wide,
            device,
            max(wide_workers, 2 * cdiv(tokens * group, wide.rows)) * kv_heads,
            p=problem,
            C=wide_config,
            num_warps=wide.warps,
            num_stages=wide.stages,
        )
        merged_heads = min(gpu.tile(MERGE_HEADS), power_of_two(heads))
        parts = cdiv(heads, merged_heads)
        self._merge = launch(
            kernels.paged_attention.merge_spans,
            device,
            min(tokens, cdiv(gpu.processors * MERGE_PER_PROCESSOR, parts)) * parts,
            p=problem,
            C=narrow_config,
            HEADS=merged_heads,
            AT_ONCE=min(gpu.tile(MERGE_SPLITS), MERGE_SPLITS),
            num_warps=min(merged_heads, 4),
            num_stages=1,
        )
        self._partial_floats = heads * (narrow_config.v.tile_dim + 4)

    def __call__(
        self,
        bounds: Bounds,
        q: int,
        k: int,
        v: int,
        sinks: int,
        page_table: int = 0,
        seq_lens: int = 0,
        cu_seqlens_q: int = 0,
    ) -> torch.Tensor:
        """The result, [tokens, heads, v_head_dim]. For a cache, `k` and `seq_lens` are its descriptor."""
        stride = round_up(bounds.spans + 1, 16)
        schedule = Layout((kernels.schedule.COLUMNS * stride,), (1,), torch.int64, self._device).empty()
        floats = (bounds.chained + self._cut_partials) * self._partial_floats
        partials, out = Layout((floats,), (1,), torch.float32, self._device).empty(), self.result.empty()
        at = kernels.paged_attention.Addresses(
            schedule.data_ptr(), stride, partials.data_ptr(), out.data_ptr(), q, k, v, page_table, sinks
        )
        self._plan(at.schedule, stride, seq_lens, cu_seqlens_q)
        if bounds.queries * self._group > self._narrow_rows:
            self._wide(at)
        if self._group <= self._narrow_rows:
            self._narrow(at)
        self._merge(at)
        return out
