"""Cutting attention over pages into equal pieces of work, on the device, so that nothing waits for lengths.

A span whose rows fit one small tile is narrow, and bound by memory. The narrow spans' key tiles are laid
end to end, and each worker takes an equal stretch, wherever that cuts them (stream-K). The other spans are
wide: a piece is one tile of rows against the span's keys, or against one split of them if they are many.

The schedule is int32 [COLUMNS, stride]. Column 0 is the Header, and the others have an entry for each span.
Pieces are not listed: a program finds its span by searching a column of running totals.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvops.formats import pages
from kvops.formats.pages import Span
from kvops.kernels.attention.key_ranges import count_tiles
from kvops.kernels.elements import pointer
from kvops.kernels.interpreter import inline, int64, loop
from kvops.kernels.launch import let_next_launch, wait_for_previous
from kvops.kernels.pages import SPAN_COUNT, SPANS, TOKENS, section, step_of

SPAN_FIELDS = tl.constexpr(pages.SPAN_FIELDS)

HEADER = tl.constexpr(0)
SPAN = tl.constexpr(1)  # the first of the Span's fields
SPLITS = tl.constexpr(1 + pages.SPAN_FIELDS)  # how many splits the span's keys are cut into
PARTIALS = tl.constexpr(2 + pages.SPAN_FIELDS)  # where its partial results, [splits, queries], start
NARROW_END = tl.constexpr(3 + pages.SPAN_FIELDS)  # running total of narrow cost, in key tiles
WIDE_END = tl.constexpr(4 + pages.SPAN_FIELDS)  # running total of wide pieces
MERGE_END = tl.constexpr(5 + pages.SPAN_FIELDS)  # running total of queries that need merging
COLUMNS = 6 + pages.SPAN_FIELDS


class Header(NamedTuple):
    """The totals at the start of a schedule."""

    spans: Any  # -1 if the cache is not in a step of these tokens
    stretch: Any  # the cost that a narrow worker takes
    narrow_cost: Any
    wide_pieces: Any
    merged_queries: Any
    taken: Any  # 0 between launches. `attend_prompts` counts in it, and expects it last


HEADER_FIELDS = tl.constexpr(len(Header._fields))


class Rows(NamedTuple):
    """The rows of a call of `kvops.paged_attention`."""

    count: int
    tokens: int
    longest: int  # the keys that a row of the page table can hold
    window: int
    causal: int
    lens_stride: int
    cu_seqlens_stride: int


@dataclass(frozen=True)
class RowTypes:
    """The types of `seq_lens` and `cu_seqlens_q`, or None for one that is absent."""

    lens: Any
    cu_seqlens: Any


@dataclass(frozen=True)
class Config:
    """The constexprs of `plan`: the attention kernels' tile sizes, and how finely to cut the work."""

    group: int
    narrow_rows: int  # the tiles of `attend_narrow` and of `attend_wide`
    narrow_keys: int
    wide_rows: int
    wide_keys: int
    span_cost: int  # what it takes a worker to start on a span, in key tiles
    least_stretch: int
    evenness: float  # narrow spans count as equal if the largest costs at most this many times the mean
    least_piece: int  # the fewest key tiles in a split of a wide span
    wave_piece: int  # another wave is added only if each piece still gets this many key tiles
    most_waves: int
    block: int  # spans that `plan` handles at a time
    cached: bool  # whether spans come from a cache's step, rather than from `seq_lens` and `cu_seqlens_q`
    row_types: RowTypes


class Problem(NamedTuple):
    tokens: int
    narrow_workers: int  # these three are for each KV head
    busy_workers: int  # how many narrow workers it takes to keep memory busy
    wide_workers: int
    rows: Rows  # unused for a cache


@inline
def column(schedule, stride, COLUMN: tl.constexpr):
    """A pointer to one column of the schedule."""
    return pointer(schedule, tl.int32) + COLUMN * int64(stride)


@inline
def read(at, live, EARLY: tl.constexpr):
    """Loads from the schedule, with 0 where not `live`.

    An EARLY read precedes the wait for the previous kernel. L1 may be stale then, so the read goes to L2.
    """
    return tl.load(at, live, other=0, cache_modifier=".cg" if EARLY else "")


@inline
def read_header(schedule, EARLY: tl.constexpr):
    fields = ()
    for i in tl.static_range(HEADER_FIELDS):
        fields += (read(pointer(schedule, tl.int32) + i, True, EARLY),)
    return Header(*fields)  # type: ignore[call-arg]


@inline
def read_span(at, stride, live, EARLY: tl.constexpr):
    """Loads the `Span` at `at`, whose fields lie `stride` apart. A span that is not `live` has no queries."""
    fields = ()
    for i in tl.static_range(SPAN_FIELDS):
        fields += (read(at + i * stride, live, EARLY),)
    return Span(*fields)  # type: ignore[call-arg]


@inline
def find(ends, count, value, FAN: tl.constexpr, EARLY: tl.constexpr):
    """The index of the first of `count` running totals that exceeds `value`: a FAN-ary search."""
    low, size = tl.full([], 0, tl.int32), count
    while size > 1:
        size = tl.cdiv(size, FAN)
        probe = low + (tl.arange(0, FAN) + 1) * size - 1
        passed = (probe < count) & (read(ends + probe, probe < count, EARLY) <= value)
        low += tl.sum(passed.to(tl.int32), 0) * size
    return tl.minimum(low, count - 1)


@inline
def is_whole(span, splits):
    """Whether one piece covers all the keys of the span's queries, so that they need no merge."""
    return (span.own != 0) & (span.parent < 0) & (splits == 1)


@inline
def first_query(cu_seqlens_q, row, rows, TYPES: tl.constexpr):
    """`cu_seqlens_q[row]`, clamped to the tokens that exist. Without it, each row has one query."""
    inside = (row >= 0) & (row <= rows.count)
    if TYPES.cu_seqlens is not None:
        at = pointer(cu_seqlens_q, TYPES.cu_seqlens) + int64(row) * rows.cu_seqlens_stride
        given = int64(tl.load(at, inside, other=0))
    else:
        given = int64(row)
    return tl.where(row > rows.count, rows.tokens, tl.minimum(tl.maximum(given, 0), rows.tokens)).to(tl.int32)


@inline
def span_of_row(row, seq_lens, cu_seqlens_q, rows, TYPES: tl.constexpr):
    """The spans of `paged_attention`'s rows.

    Two extra rows, -1 and `rows.count`, have no keys. They take the queries before the first row and after
    the last, so that those results are written too, as 0.
    """
    first = first_query(cu_seqlens_q, row, rows, TYPES)
    queries = tl.maximum(first_query(cu_seqlens_q, row + 1, rows, TYPES) - first, 0)
    at = pointer(seq_lens, TYPES.lens) + int64(row) * rows.lens_stride
    length = int64(tl.load(at, (row >= 0) & (row < rows.count), other=0))
    length = tl.minimum(tl.maximum(length, 0), rows.longest).to(tl.int32)
    start = tl.maximum(tl.maximum(length - queries, -1) - rows.window + 1, 0)
    one = tl.full(row.shape, 1, tl.int32)
    return Span(
        first, queries, row, start, length, length - queries * rows.causal, one * rows.window, -one, one
    )


@inline
def sized_spans(index, count, source, cu_seqlens_q, p, C: tl.constexpr):
    """The spans at `index` [block], and three counts for each, all [block].

    The counts are its key tiles if it is narrow (else 0), its key tiles if it is wide (else 0), and the tiles
    of rows that `attend_wide` would need for it.
    """
    if C.cached:
        at = section(step_of(source), SPANS, p.tokens) + int64(index) * SPAN_FIELDS
        span = read_span(at, 1, index < count, EARLY=False)
    else:
        TYPES: tl.constexpr = C.row_types
        span = span_of_row(index - 1, source, cu_seqlens_q, p.rows, TYPES)
    pairs = span.queries * C.group
    is_narrow = (pairs > 0) & (pairs <= C.narrow_rows)
    narrow = tl.where(is_narrow, count_tiles(span.start, span.stop, C.narrow_keys), 0)
    wide = tl.where(pairs > C.narrow_rows, count_tiles(span.start, span.stop, C.wide_keys), 0)
    return span, narrow, wide, tl.cdiv(pairs, C.wide_rows)


@inline
def running_total(x, before):
    """The inclusive running totals of `x` [block] from `before` on, and the last of them."""
    return before + tl.cumsum(x, 0), before + tl.sum(x, 0)


@inline
def choose_sizes(count, source, cu_seqlens_q, p, C: tl.constexpr):
    """A first pass over the spans, which chooses how large a share of the work each program gets.

    Returns three counts of key tiles: a narrow worker's stretch, the least cost to count for a narrow span,
    and the size of a wide piece.
    """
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

    # Spans of about one size are not cut, if enough workers stay busy, which saves merging their splits.
    # Each then counts as the largest, so that a stretch ends where a span does.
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
    """Writes the schedule, in a single program. `source` is a layer's descriptor, or `seq_lens`.

    For each span it records how many splits its keys get, where its partial results go, and the running
    totals by which the attention and merge kernels find their work.
    """
    let_next_launch(CHAINED)
    # No kernel writes a step's metadata, so for a cache only the stores wait for the previous kernel.
    wait_for_previous(CHAINED and not C.cached)
    if C.cached:  # a user's graph may be replayed in any step, or in none
        step = step_of(source)
        count = tl.where(tl.load(step + TOKENS) == p.tokens, tl.load(step + SPAN_COUNT), -1)
    else:
        count = p.rows.count + 2
    stretch, least_cost, piece = choose_sizes(count, source, cu_seqlens_q, p, C)

    zero = tl.full([], 0, tl.int32)
    cost, pieces, partials, merged = zero, zero, zero, zero
    for first in loop(0, count, C.block):
        index = first + tl.arange(0, C.block)
        span, narrow, wide, row_tiles = sized_spans(index, count, source, cu_seqlens_q, p, C)
        costs = tl.where(narrow > 0, tl.maximum(narrow + C.span_cost, least_cost), 0)
        narrow_end, cost = running_total(costs, cost)
        # How many workers' stretches the span's key tiles fall in.
        stretches = (narrow_end - 1) // stretch - (narrow_end - narrow) // stretch + 1
        wide_splits = tl.where(wide > 0, tl.maximum(wide // piece, 1), 0)
        splits = tl.where(narrow > 0, stretches, wide_splits)
        wide_end, pieces = running_total(wide_splits * row_tiles, pieces)
        unfinished = tl.where(is_whole(span, splits), 0, span.queries)  # queries with partial results
        partials_end, partials = running_total(unfinished * splits, partials)
        merge_end, merged = running_total(unfinished * span.own, merged)

        entries = span + (splits, partials_end - unfinished * splits, narrow_end, wide_end, merge_end)
        wait_for_previous(CHAINED)
        for i in tl.static_range(len(entries)):
            tl.store(column(schedule, stride, SPAN + i) + index, entries[i], index < count)

    header = Header(count, stretch, cost, pieces, merged, zero)
    wait_for_previous(CHAINED)
    for i in tl.static_range(HEADER_FIELDS):
        tl.store(column(schedule, stride, HEADER) + i, header[i])
