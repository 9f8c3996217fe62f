"""Cutting attention over pages into equal pieces of work, on the device, so that nothing waits for lengths.

A span whose rows fit one small tile is narrow, and bound by memory. The narrow spans' key tiles are laid
end to end, and each worker takes an equal stretch, wherever that cuts them (stream-K). The others are
wide: a piece is one tile of rows, and of a long span only a part of the keys.

The schedule is int32 [COLUMNS, stride]: a header, then for each span its fields and what is below.
Running totals stand in for lists of pieces: a program finds its span by searching one.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvops import pages
from kvops.kernels.elements import pointer
from kvops.kernels.interpreter import inline, int64, loop
from kvops.kernels.launch import let_next_launch, wait_for_previous
from kvops.kernels.pages import SPAN_COUNT, SPANS, TOKENS, section, step_of
from kvops.kernels.softmax import count_tiles
from kvops.pages import Span

SPAN_FIELDS = tl.constexpr(pages.SPAN_FIELDS)

HEADER = tl.constexpr(0)
SPAN = tl.constexpr(1)
SPLITS = tl.constexpr(1 + pages.SPAN_FIELDS)  # partial results for each of its queries
PARTIALS = tl.constexpr(2 + pages.SPAN_FIELDS)  # where those start, as [split, query]
NARROW_END = tl.constexpr(3 + pages.SPAN_FIELDS)  # running totals: of narrow cost, in key tiles;
WIDE_END = tl.constexpr(4 + pages.SPAN_FIELDS)  # of wide pieces;
MERGE_END = tl.constexpr(5 + pages.SPAN_FIELDS)  # and of queries whose result needs merging
COLUMNS = 6 + pages.SPAN_FIELDS


class Header(NamedTuple):
    spans: Any  # -1 if the cache is not in a step of these tokens
    stretch: Any  # the cost that a narrow worker takes
    narrow_cost: Any
    wide_pieces: Any
    merged_queries: Any


HEADER_FIELDS = tl.constexpr(len(Header._fields))


@dataclass(frozen=True)
class Config:
    group: int
    narrow_rows: int
    narrow_keys: int
    wide_rows: int
    wide_keys: int
    span_cost: int  # what it takes a worker to start on a span, in key tiles
    least_stretch: int
    evenness: float  # the dearest span over the mean, up to which spans count as of one size
    least_piece: int  # key tiles in a wide piece that is part of a span
    wave_piece: int  # and in one that is worth a wave of its own
    most_waves: int
    block: int  # spans at a time
    cached: bool  # whether spans come from a cache's step, or from these two:
    lens_type: Any
    cu_seqlens_type: Any


class Problem(NamedTuple):
    tokens: int
    narrow_workers: int  # these three are for each KV head
    busy_workers: int  # as many narrow ones as keep memory busy
    wide_workers: int
    rows: int  # the rest is for someone else's pages
    longest: int
    window: int
    lens_stride: int
    cu_seqlens_stride: int


@inline
def column(schedule, stride, COLUMN: tl.constexpr):
    return pointer(schedule, tl.int32) + COLUMN * int64(stride)


@inline
def read_header(schedule):
    at = pointer(schedule, tl.int32)
    return Header(tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4))


@inline
def read_span(at, stride, live):
    """The span whose fields lie `step` apart. One that is not live has no queries."""
    fields = ()
    for i in tl.static_range(SPAN_FIELDS):
        fields += (tl.load(at + i * stride, live, other=0),)
    return Span(*fields)


@inline
def find(ends, count, value, FAN: tl.constexpr):
    """The first of `count` running totals that exceeds `value`. Each round trip tries FAN of them."""
    low, size = tl.full([], 0, tl.int32), count
    while size > 1:
        size = tl.cdiv(size, FAN)
        probe = low + (tl.arange(0, FAN) + 1) * size - 1
        passed = (probe < count) & (tl.load(ends + probe, probe < count) <= value)
        low += tl.sum(passed.to(tl.int32), 0) * size
    return tl.minimum(low, count - 1)


@inline
def is_whole(span, splits):
    """Whether one piece sees all that the span's queries do, and so writes their results itself."""
    return (span.own != 0) & (span.parent < 0) & (splits == 1)


@inline
def first_query(cu_seqlens_q, row, p, C: tl.constexpr):
    inside = (row >= 0) & (row <= p.rows)
    if C.cu_seqlens_type is not None:
        at = pointer(cu_seqlens_q, C.cu_seqlens_type) + int64(row) * p.cu_seqlens_stride
        given = int64(tl.load(at, inside, other=0))
    else:
        given = int64(row)
    return tl.where(row > p.rows, p.tokens, tl.minimum(tl.maximum(given, 0), p.tokens)).to(tl.int32)


@inline
def span_of_row(row, seq_lens, cu_seqlens_q, p, C: tl.constexpr):
    """Rows -1 and `p.rows` have no keys, and take the queries that no row owns."""
    first = first_query(cu_seqlens_q, row, p, C)
    queries = tl.maximum(first_query(cu_seqlens_q, row + 1, p, C) - first, 0)
    at = pointer(seq_lens, C.lens_type) + int64(row) * p.lens_stride
    length = int64(tl.load(at, (row >= 0) & (row < p.rows), other=0))
    length = tl.minimum(tl.maximum(length, 0), p.longest).to(tl.int32)
    start = tl.maximum(tl.maximum(length - queries, -1) - p.window + 1, 0)
    one = tl.full(row.shape, 1, tl.int32)
    return Span(first, queries, row, start, length, length - queries, one * p.window, -one, one)


@inline
def sized_spans(index, count, source, cu_seqlens_q, p, C: tl.constexpr):
    """Those spans; the key tiles of the narrow ones and of the wide ones; and their tiles of wide rows."""
    if C.cached:
        at = section(step_of(source), SPANS, p.tokens) + int64(index) * SPAN_FIELDS
        span = read_span(at, 1, index < count)
    else:
        span = span_of_row(index - 1, source, cu_seqlens_q, p, C)
    pairs = span.queries * C.group
    is_narrow = (pairs > 0) & (pairs <= C.narrow_rows)
    narrow = tl.where(is_narrow, count_tiles(span.start, span.stop, C.narrow_keys), 0)
    wide = tl.where(pairs > C.narrow_rows, count_tiles(span.start, span.stop, C.wide_keys), 0)
    return span, narrow, wide, tl.cdiv(pairs, C.wide_rows)


@inline
def running_total(x, before):
    return before + tl.cumsum(x, 0), before + tl.sum(x, 0)


@inline
def choose_sizes(count, source, cu_seqlens_q, p, C: tl.constexpr):
    """A narrow worker's stretch, the least cost of a narrow span, and the key tiles of a wide piece."""
    zero = tl.full([], 0, tl.int32)
    narrow_spans, narrow_cost, max_cost = zero, zero, zero
    wide_cost = tl.full([], 0, tl.float32)  # a long prefill's would overflow an integer
    for first in loop(0, count, C.block):
        index = first + tl.arange(0, C.block)
        _, narrow, wide, row_tiles = sized_spans(index, count, source, cu_seqlens_q, p, C)
        narrow_spans += tl.sum((narrow > 0).to(tl.int32), 0)
        narrow_cost += tl.sum(narrow, 0)
        max_cost = tl.maximum(max_cost, tl.max(narrow, 0) + C.span_cost)
        wide_cost += tl.sum(wide.to(tl.float32) * row_tiles, 0)
    narrow_cost += narrow_spans * C.span_cost

    # Spans of about one size go to the workers whole, if that keeps enough of them busy: nothing is merged.
    each = tl.maximum(tl.cdiv(narrow_spans, p.narrow_workers), 1)
    even = max_cost.to(tl.float32) * narrow_spans <= narrow_cost * C.evenness
    whole = even & (narrow_spans >= each * p.busy_workers)
    stretch = tl.where(
        whole, each * max_cost, tl.maximum(tl.cdiv(narrow_cost, p.narrow_workers), C.least_stretch)
    )

    # More waves of smaller pieces even out better. Whole waves leave no processor idle in the last.
    waves = tl.minimum(tl.maximum(tl.floor(wide_cost / (p.wide_workers * C.wave_piece)), 1), C.most_waves)
    piece = tl.minimum(tl.maximum(tl.ceil(wide_cost / (p.wide_workers * waves)), C.least_piece), 2**30)
    return stretch, tl.where(whole, max_cost, 0), piece.to(tl.int32)


@triton.jit
def plan(schedule, stride, source, cu_seqlens_q, p, C: tl.constexpr, CHAINED: tl.constexpr):
    """The one program writes the schedule. `source` is a layer's descriptor, or `seq_lens`."""
    let_next_launch(CHAINED)
    # No kernel writes a cache's step, so most of its planning overlaps the launch ahead.
    wait_for_previous(CHAINED and not C.cached)
    if C.cached:  # a user's graph may be replayed in any step, or in none
        step = step_of(source)
        count = tl.where(tl.load(step + TOKENS) == p.tokens, tl.load(step + SPAN_COUNT), -1)
    else:
        count = p.rows + 2
    stretch, least_cost, piece = choose_sizes(count, source, cu_seqlens_q, p, C)

    zero = tl.full([], 0, tl.int32)
    cost, pieces, partials, merged = zero, zero, zero, zero
    for first in loop(0, count, C.block):
        index = first + tl.arange(0, C.block)
        span, narrow, wide, row_tiles = sized_spans(index, count, source, cu_seqlens_q, p, C)
        costs = tl.where(narrow > 0, tl.maximum(narrow + C.span_cost, least_cost), 0)
        narrow_end, cost = running_total(costs, cost)
        stretches = (narrow_end - 1) // stretch - (narrow_end - narrow) // stretch + 1
        wide_splits = tl.where(wide > 0, tl.maximum(wide // piece, 1), 0)
        splits = tl.where(narrow > 0, stretches, wide_splits)
        wide_end, pieces = running_total(wide_splits * row_tiles, pieces)
        unfinished = tl.where(is_whole(span, splits), 0, span.queries)
        partials_end, partials = running_total(unfinished * splits, partials)
        merge_end, merged = running_total(unfinished * span.own, merged)

        entries = span + (splits, partials_end - unfinished * splits, narrow_end, wide_end, merge_end)
        wait_for_previous(CHAINED)
        for i in tl.static_range(len(entries)):
            tl.store(column(schedule, stride, SPAN + i) + index, entries[i], index < count)

    header = Header(count, stretch, cost, pieces, merged)
    wait_for_previous(CHAINED)
    for i in tl.static_range(HEADER_FIELDS):
        tl.store(column(schedule, stride, HEADER) + i, header[i])
