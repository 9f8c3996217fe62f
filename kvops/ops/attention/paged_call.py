"""A checked call of attention over pages, and the arguments that all its kernels take."""

from __future__ import annotations

from typing import NamedTuple

import torch

from kvops import kernels
from kvops.devices import Hardware
from kvops.formats.codec import Codecs
from kvops.formats.layout import Layout
from kvops.formats.pages import NO_WINDOW
from kvops.ops.attention.attention_config import softmax_fields
from kvops.ops.attention.attention_tiles import MIN_DOT, Operands, Shape
from kvops.ops.codec import four_bits
from kvops.ops.pages.scales import PageScale, scale_argument, scale_type

FAN = 128  # running totals that a program searches at a time


class Table(NamedTuple):
    """The arguments of `paged_attention` that describe the caller's pages."""

    page_table: Layout
    seq_lens: Layout
    cu_seqlens_q: Layout | None
    window: int | None
    causal: bool
    returns_lse: bool
    scales: tuple[PageScale, PageScale]  # of fp8 keys and values


class Call(NamedTuple):
    """Everything about a checked call but its addresses."""

    q: Layout  # as [1, heads, tokens, head_dim]
    k: Layout  # as [pages, heads, page_size, head_dim]
    v: Layout
    codecs: Codecs  # how k and v are stored
    sinks: Layout | None
    scale: float | None
    softcap: float | None
    sequences: int  # this and `long_keys` only choose tiles and grids; results do not depend on them
    long_keys: bool
    table: Table | None = None  # None for a cache, whose descriptor is then passed for k

    @property
    def operands(self) -> Operands:
        return Operands(self.q, self.k, self.v, self.codecs)

    @property
    def scales(self) -> tuple[PageScale, PageScale]:
        return self.table.scales if self.table else (None, None)

    @property
    def tokens(self) -> int:
        return self.q.shape[2]

    @property
    def kv_heads(self) -> int:
        return self.k.shape[1]

    @property
    def group(self) -> int:
        return self.q.shape[1] // self.k.shape[1]

    @property
    def mean_pairs(self) -> int:
        """(query, head) pairs of a sequence, for one KV head."""
        return self.tokens * self.group // max(self.sequences, 1)


class Bounds(NamedTuple):
    """Upper bounds on a call's spans. The host needs only these, to size scratch and to skip launches."""

    spans: int
    queries: int  # in one span
    linked: int  # queries, summed over the spans that have a parent or are one


class Reading(NamedTuple):
    """What one call reads from one pool of pages: bounds on its spans, and addresses."""

    bounds: Bounds
    k: int
    v: int
    page_table: int
    seq_lens: int
    cu_seqlens_q: int
    k_scale: int = 0
    v_scale: int = 0

    @classmethod
    def of_cache(cls, bounds: Bounds, descriptor: int) -> Reading:
        """A cache's kernels find everything through the layer's descriptor."""
        return cls(bounds, descriptor, 0, 0, descriptor, 0)


def at_most(size: int, gpu: Hardware) -> int:
    """`size`, or less where tests force small tiles. Unlike `gpu.tile`, the interpreter never enlarges it."""
    return min(gpu.tile(size), size)


def addresses_of(
    x: Reading, out: int, lse: int, q: int, sinks: int
) -> kernels.attention.paged_attention.Addresses:
    """The kernels' addresses, with 0 for those of scratch."""
    tensors = out, lse, q, x.k, x.v, x.page_table, sinks, x.k_scale, x.v_scale
    return kernels.attention.paged_attention.Addresses(0, 0, 0, 0, 0, *tensors)


def rows_of(call: Call) -> tuple[kernels.attention.schedule.Rows, kernels.attention.schedule.RowTypes]:
    """How kernels read the caller's `seq_lens` and `cu_seqlens_q`. A cache has no such rows."""
    schedule, types = kernels.attention.schedule, kernels.elements.TYPES
    if (table := call.table) is None:
        return schedule.Rows(0, 0, 0, 0, 0, 0, 0), schedule.RowTypes(None, None)
    lens, firsts = table.seq_lens, table.cu_seqlens_q
    rows = schedule.Rows(
        count=lens.shape[0],
        tokens=call.tokens,
        longest=table.page_table.shape[1] * call.k.shape[2] if call.k.shape[0] else 0,
        window=min(table.window or NO_WINDOW, NO_WINDOW),
        causal=int(table.causal),
        lens_stride=lens.strides[0],
        cu_seqlens_stride=firsts.strides[0] if firsts else 0,
    )
    return rows, schedule.RowTypes(types[lens.dtype], types[firsts.dtype] if firsts else None)


def problem_of(call: Call) -> kernels.attention.paged_attention.Problem:
    """The run-time sizes and strides that the attention and merge kernels take."""
    k_scale, v_scale = map(scale_argument, call.scales)
    return kernels.attention.paged_attention.Problem(
        tokens=call.tokens,
        pages=call.k.shape[0],
        scale=call.q.shape[3] ** -0.5 if call.scale is None else call.scale,
        softcap=call.softcap or 0.0,
        q_strides=call.q.strides,
        k_strides=call.k.strides,
        v_strides=call.v.strides,
        table_stride=call.table.page_table.strides[0] if call.table else 0,
        sinks_stride=call.sinks.strides[0] if call.sinks else 0,
        k_scale=k_scale,
        v_scale=v_scale,
    )


def config_of(
    call: Call, shape: Shape, gpu: Hardware, *, wide: bool = False
) -> kernels.attention.paged_attention.Config:
    """The constexprs of the attention and merge kernels, for tiles of `shape`."""
    fields = softmax_fields(call.operands, call.sinks, call.softcap, shape, gpu)
    for name, x, codec, scale in zip("kv", (call.k, call.v), call.codecs, call.scales, strict=True):
        rounded = four_bits(codec) if call.operands.four_bits else None
        fields[name] = kernels.attention.paged_attention.Pages(
            **vars(fields[name]),
            page_stride=x.strides[0],
            slot_stride=x.strides[2],
            rounded=rounded,
            scale_type=scale_type(scale),
        )
    return kernels.attention.paged_attention.Config(
        **fields,
        prefill=wide,
        reciprocal=call.q.dtype != torch.float32,  # its extra rounding is lost in 16 bits
        returns_lse=call.table is not None and call.table.returns_lse,
        masked=False,
        page_size=(page_size := call.k.shape[2]),
        aligned=page_size % shape.keys == 0 or (shape.keys % page_size == 0 and page_size >= MIN_DOT),
        cached=call.table is None,
        table_type=kernels.elements.TYPES[call.table.page_table.dtype] if call.table else None,
        entry_stride=call.table.page_table.strides[1] if call.table else 1,
        fan=at_most(FAN, gpu),
    )
