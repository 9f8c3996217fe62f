"""Attention over pages: the kernels that work through a schedule, and the merge of their results.

`schedule.py` explains narrow and wide spans. A program needs several dependent loads to find its work.
`attend_wide` and `merge_spans` make those loads EARLY: while the previous kernel is still running, and so
past L1. `attend_narrow` looks up many spans, and gains more from L1.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvops.kernels.attention import softmax
from kvops.kernels.attention.key_ranges import causal_range, count_tiles, rows_of, split_range
from kvops.kernels.attention.results import partial_at, store_partials, store_results
from kvops.kernels.attention.schedule import (
    MERGE_END,
    NARROW_END,
    PARTIALS,
    SPAN,
    SPLITS,
    WIDE_END,
    column,
    find,
    is_whole,
    read,
    read_header,
    read_span,
)
from kvops.kernels.attention.softmax import NO_SCORE, decayed, load_queries, online_softmax
from kvops.kernels.centers import center_keys
from kvops.kernels.codec import Stored
from kvops.kernels.elements import pointer
from kvops.kernels.interpreter import condition, inline, int64, loop
from kvops.kernels.launch import chain, let_next_launch, see_earlier_writes, wait_for_previous
from kvops.kernels.nibbles import FourBits, Rounded
from kvops.kernels.pages import ORDER, Scale, load_scale, rounded_head, section, step_of
from kvops.kernels.slots import centers, data, scales
from kvops.kernels.vectors import Operand, offset


@dataclass(frozen=True)
class Pages(Operand):
    """The keys or the values of a pool of pages.

    Their strides rarely change, and as constants they save a tenth of the loop's instructions.
    """

    page_stride: int
    slot_stride: int
    rounded: FourBits | None
    scale_type: Any  # of a caller's tensor of scales for fp8 pages, or None


@dataclass(frozen=True)
class Config(softmax.Config):
    """The constexprs of paged attention, on top of the online softmax's."""

    page_size: int
    aligned: bool  # whether a tile of keys is a few whole pages, or lies within one
    cached: bool  # whether `k` is a layer's descriptor, which also leads to the values and the page table
    table_type: Any
    entry_stride: int  # between the entries of one row of the page table
    fan: int  # entries that `schedule.find` compares at once


class Problem(NamedTuple):
    """The run-time sizes and strides of a call. A change in them compiles nothing."""

    tokens: int
    pages: int
    scale: float
    softcap: float
    q_strides: tuple[int, ...]  # as [1, heads, tokens, head_dim]
    k_strides: tuple[int, ...]  # as [pages, heads, page_size, head_dim]
    v_strides: tuple[int, ...]
    table_stride: int
    sinks_stride: int
    k_scale: Scale
    v_scale: Scale


class Addresses(NamedTuple):
    """The kernels' argument `at`: the addresses of one call's tensors, as integers."""

    schedule: Any
    stride: Any  # of the schedule's columns
    partials: Any
    parent_schedule: Any  # of the own spans' ancestors: `schedule`, or in a 4-bit layer its rounded pages'
    parent_partials: Any
    out: Any
    lse: Any
    q: Any
    k: Any
    v: Any
    table: Any
    sinks: Any
    k_scale: Any
    v_scale: Any


class Scheduled(NamedTuple):
    """A span, with what the schedule says of its partial results."""

    span: Any
    splits: Any
    first_partial: Any


class Head(NamedTuple):
    """One KV head of one span: the `source` of the online softmax."""

    k: Stored | Rounded  # pointers to this head in page 0
    v: Stored | Rounded
    table: Any  # points to the page table's entry for key 0
    last_page: Any


@inline
def head_of(at, span, kv_head, p, C: tl.constexpr):
    """The `Head` of one span and KV head: from a cache's descriptor, or the caller's pages and table."""
    K: tl.constexpr = C.k
    V: tl.constexpr = C.v
    if C.cached:
        keys, values = data(at.k, 0, K.dtype), data(at.k, 1, V.dtype)
        key_scales, value_scales = scales(at.k, 0), scales(at.k, 1)
        table = step_of(at.k) + span.table
    else:
        keys, values = pointer(at.k, K.dtype, K.grain), pointer(at.v, V.dtype, V.grain)
        key_scales, value_scales = keys, values  # never used
        table = pointer(at.table, C.table_type) + int64(span.table) * p.table_stride
    if C.four_bits:
        ROUNDED_K: tl.constexpr = K.rounded
        ROUNDED_V: tl.constexpr = V.rounded
        k, v = rounded_head(at.k, 0, kv_head, 0, ROUNDED_K), rounded_head(at.k, 0, kv_head, 1, ROUNDED_V)
    else:
        key_centers = centers(at.k) + kv_head * K.dim if C.eight_bits else keys
        k = Stored(keys + offset(kv_head, p.k_strides[1], K), key_scales + kv_head * C.page_size, key_centers)
        v = Stored(values + offset(kv_head, p.v_strides[1], V), value_scales + kv_head * C.page_size, values)
    return Head(k, v, table, tl.cast(p.pages - 1, tl.uint32))


@inline
def look_up(head, first_key, key_range, C: tl.constexpr):
    """The online softmax's LOOK_UP for pages: the page numbers of a tile of keys, as a tuple of scalars.

    A page that no row sees is not looked up, and reads as 0. If pages are not `aligned`, the tuple has one
    tile instead, with each key's page.
    """
    first_key = first_key if C.aligned else first_key + tl.arange(0, C.keys)
    low, first = key_range.low // C.page_size, first_key // C.page_size
    seen = tl.maximum(tl.cdiv(key_range.high, C.page_size) - low, 0).to(tl.uint32)
    entries, found = head.table + int64(first) * C.entry_stride, ()
    for i in tl.static_range(max(C.keys // C.page_size, 1) if C.aligned else 1):
        live = (first - low + i).to(tl.uint32) < seen
        found += (tl.load(entries + i * C.entry_stride, live, other=0).to(tl.uint32),)
    return found


@inline
def slots_of(
    first,
    head,
    first_key,
    found,
    PAGE_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    GRAIN: tl.constexpr,
    C: tl.constexpr,
):
    """Pointers [keys] to the tile's slots, in the pages `found`. `first` points into page 0.

    A user's page table is not checked on the host, so a number out of range is taken as the last page.
    """
    key = tl.arange(0, C.keys)
    if not C.aligned:
        key += first_key
    elif C.keys < C.page_size:
        first += int64(first_key % C.page_size // C.keys) * (C.keys * SLOT_STRIDE)
    start = tl.full([C.keys], 0, tl.int64)
    for i in tl.static_range(len(found)):
        page = found[i] if C.cached else tl.minimum(found[i], head.last_page)
        start = tl.where(key >= i * C.page_size, int64(page) * PAGE_STRIDE, start)
    # Triton 3.8 forgets alignment in a `where`.
    return first + int64(key % C.page_size) * SLOT_STRIDE + tl.multiple_of(start, GRAIN)


@inline
def locate(head, stored, first_key, found, strides, X: tl.constexpr, C: tl.constexpr):
    """The online softmax's LOCATE for pages, given the page numbers `found`.

    Returns pointers to the tile's vectors [keys], their scales [keys] and its centers [CENTER_ROWS].
    """
    runs = stored.centers
    if C.eight_bits:  # each page has one center. The stride of 8-bit pages is also their size in bytes.
        page = tl.where(center_keys(C.keys) == 0, found[0], found[len(found) - 1])
        runs += int64(page) * (X.page_stride // 2)  # in bf16 elements
    return Stored(
        slots_of(stored.vectors, head, first_key, found, X.page_stride, X.slot_stride, X.grain, C),
        slots_of(stored.scales, head, first_key, found, X.page_stride // 4, 1, 4, C),  # in fp32 elements
        runs,
    )


@inline
def locate_rounded(head, stored, first_key, found, strides, X: tl.constexpr, C: tl.constexpr):
    """`locate` for 4-bit pages, whose tiles are at most a page."""
    page, token = int64(found[0]), first_key % C.page_size // C.keys * C.keys
    words = stored.words + page * X.page_stride + token * X.slot_stride
    scales = stored.scales + page * (X.page_stride * 16 // X.rounded.dtype.primitive_bitwidth)
    return Rounded(words, scales if X.rounded.by_channel else scales + 2 * token)


@inline
def token_of(at, rank, live, p, C: tl.constexpr):
    """The token in `q` of the `rank`th query. A cache's spans count queries in the step's ORDER."""
    if C.cached:
        return tl.load(section(step_of(at.k), ORDER, p.tokens) + rank, live, other=0)
    else:
        return rank


@inline
def scheduled(schedule, stride, index, EARLY: tl.constexpr):
    """Reads span number `index` from a schedule, with its number of splits and its first partial result."""
    span = read_span(column(schedule, stride, SPAN) + index, int64(stride), index >= 0, EARLY)
    splits = read(column(schedule, stride, SPLITS) + index, index >= 0, EARLY)
    return Scheduled(span, splits, read(column(schedule, stride, PARTIALS) + index, index >= 0, EARLY))


@inline
def early_header(at, after_plan, CHAINED: tl.constexpr):
    """Reads the schedule's header, first waiting for `plan` if that is the previous kernel (`after_plan`).

    A later kernel need not wait: it starts only once the kernel right after `plan` has waited.
    """
    if after_plan != 0:
        chain(CHAINED)
    return read_header(at.schedule, EARLY=True)


@inline
def attend_piece(at, work, row_tile, kv_head, split, tiles, p, C: tl.constexpr, CHAINED: tl.constexpr):
    """Runs the online softmax for one tile of a span's rows, over one split of the span's keys.

    It stores the final result if that is all the queries' keys, and otherwise a partial result. `tiles` is
    the split's range of key tiles; if it is None, the splits take equal shares. If CHAINED, it waits for the
    previous kernel, as late as it can.
    """
    Q: tl.constexpr = C.q
    K: tl.constexpr = C.k
    V: tl.constexpr = C.v
    span, splits, first_partial = work
    query, head, live = rows_of(row_tile, kv_head, span.queries, C)  # [rows]
    token = token_of(at, span.first + query, live, p, C)
    q = pointer(at.q, Q.dtype, Q.grain) + offset(head, p.q_strides[1], Q) + offset(token, p.q_strides[2], Q)
    source = head_of(at, span, kv_head, p, C)
    chain(CHAINED)
    q = load_queries(q, live, p.q_strides, C)

    key_range = causal_range(row_tile, query, span.position, span.window, span.start, span.stop, C)
    key_tiles = split_range(key_range, split, splits, C) if tiles is None else tiles
    LOCATE: tl.constexpr = locate_rounded if C.four_bits else locate
    scale = p.scale * load_scale(at.k_scale, p.k_scale, kv_head, K.scale_type)
    totals, weight, peak = online_softmax(q, scale, key_range, key_tiles, source, look_up, LOCATE, p, C)
    if not C.cached and V.dtype.is_fp8():
        v_scale = load_scale(at.v_scale, p.v_scale, kv_head, V.scale_type)
        totals = decayed(totals, tl.full([C.rows], 1, tl.float32) * v_scale)
    state = totals, weight, peak

    HEADS: tl.constexpr = C.kv_heads * C.group
    if is_whole(span, splits):
        store_results(at.out, at.lse, int64(token) * HEADS + head, state, at.sinks, head, live, p, C)
    else:
        partial = int64(first_partial + split * span.queries + query)  # [splits, queries, heads]
        store_partials(at.partials, partial * HEADS + head, state, live, C)


@triton.jit
def attend_narrow(at, is_beside, p, C: tl.constexpr, CHAINED: tl.constexpr):
    """Attention for spans with few queries, as in decoding.

    A program takes one KV head and an equal stretch of all these spans' key tiles, laid end to end. If
    the previous kernel is attention too, this one `is_beside` it: that one has waited for their inputs.
    """
    kv_head, worker = tl.program_id(0) % C.kv_heads, tl.program_id(0) // C.kv_heads
    if is_beside == 0:
        wait_for_previous(CHAINED)
    else:
        see_earlier_writes(CHAINED)
    let_next_launch(CHAINED)
    header, ends = read_header(at.schedule, EARLY=False), column(at.schedule, at.stride, NARROW_END)
    cursor = worker * header.stretch
    limit = tl.minimum(cursor + header.stretch, header.narrow_cost)
    # Hoisted out of this loop, addresses would hold the registers that the softmax's loop needs.
    while condition(cursor < limit, disable_licm=True):
        index = find(ends, header.spans, cursor, C.fan, EARLY=False)
        work, span_end = scheduled(at.schedule, at.stride, index, EARLY=False), tl.load(ends + index)
        # A span's cost is its overhead, then one for each key tile from `origin` on.
        # A stretch that ends within the overhead leaves the whole span to the next worker.
        origin = span_end - count_tiles(work.span.start, work.span.stop, C.keys)
        if origin < limit:
            shift = work.span.start // C.keys - origin  # turns a place in the running cost into a key tile
            tiles = tl.maximum(cursor, origin) + shift, tl.minimum(limit, span_end) + shift
            attend_piece(at, work, 0, kv_head, worker - origin // header.stretch, tiles, p, C, CHAINED=False)
        cursor = span_end
    # The next kernel waits only for this one. One program is enough to hold it, and the others make room.
    if tl.program_id(0) == tl.num_programs(0) - 1:
        wait_for_previous(CHAINED)


@triton.jit
def attend_wide(at, after_plan, p, C: tl.constexpr, CHAINED: tl.constexpr):
    """Attention for spans with many queries, such as prompts and shared prefixes.

    A program takes one KV head and one piece: a tile of rows against a split of the keys. It takes further
    pieces if they outnumber the grid.
    """
    kv_head, workers = tl.program_id(0) % C.kv_heads, tl.num_programs(0) // C.kv_heads
    header, ends = early_header(at, after_plan, CHAINED), column(at.schedule, at.stride, WIDE_END)
    piece = tl.program_id(0) // C.kv_heads
    while condition(piece < header.wide_pieces, disable_licm=True):
        index = find(ends, header.spans, piece, C.fan, EARLY=True)
        work = scheduled(at.schedule, at.stride, index, EARLY=True)
        # Counted from the end, so that the last queries, which see the most, start first.
        # Pieces with the same keys run together, and find them in L2.
        from_end = read(ends + index, True, EARLY=True) - 1 - piece
        row_tiles = tl.cdiv(work.span.queries * C.group, C.rows)
        row_tile, split = from_end % row_tiles, from_end // row_tiles
        attend_piece(at, work, row_tile, kv_head, split, None, p, C, CHAINED)
        piece += workers
    chain(CHAINED)  # even with no work, since the next kernel waits only for this one


@inline
def fold(state, partial, live, C: tl.constexpr):
    """Adds the partial results at `partial` [splits, heads] to one query's state.

    The state is total [heads, tile_dim], weight [heads] and peak [heads].
    """
    total, weight, peak = state
    dim = tl.arange(0, C.result.tile_dim)[None, None, :]
    totals = tl.load(partial[:, :, None] + dim, live[:, :, None] & (dim < C.result.dim), other=0.0)
    peaks = tl.load(partial + C.result.tile_dim, live, other=NO_SCORE)
    weights = tl.load(partial + C.result.tile_dim + 1, live, other=0.0)
    new_peak = tl.maximum(peak, tl.max(peaks, 0))
    decay, decays = tl.exp2(peak - new_peak), tl.exp2(peaks - new_peak[None, :])
    total = total * decay[:, None] + tl.sum(totals * decays[:, :, None], 0)
    return total, weight * decay + tl.sum(weights * decays, 0), new_peak


@inline
def merge_query(
    at, spans, job, head, state, p, C: tl.constexpr, CHAINED: tl.constexpr, AT_ONCE: tl.constexpr
):
    """Merges the `job`th query that needs it, and returns its token in `q` and its state.

    It folds in the splits of the query's own span, then those of each ancestor, AT_ONCE splits at a time.
    """
    total, weight, peak = state
    ends, live = column(at.schedule, at.stride, MERGE_END), head < C.kv_heads * C.group
    index = find(ends, spans, job, C.fan, EARLY=True)
    work = scheduled(at.schedule, at.stride, index, EARLY=True)
    rank = work.span.first + work.span.queries - (read(ends + index, True, EARLY=True) - job)
    token = token_of(at, rank, rank >= 0, p, C)
    partials = int64(at.partials)
    while index >= 0:
        span, splits, first_partial = work
        work = scheduled(at.parent_schedule, at.stride, span.parent, EARLY=True)  # a level ahead of its use
        wait_for_previous(CHAINED)
        for first in loop(0, splits, AT_ONCE):
            split = (first + tl.arange(0, AT_ONCE))[:, None]
            partial = int64(first_partial + split * span.queries + rank - span.first)
            partial = partial_at(partials, partial * (C.kv_heads * C.group) + head[None, :], C)
            total, weight, peak = fold((total, weight, peak), partial, (split < splits) & live[None, :], C)
        index, partials = span.parent, int64(at.parent_partials)
    return int64(token), ((total,), weight, peak)


@triton.jit
def merge_spans(
    at, after_plan, p, C: tl.constexpr, CHAINED: tl.constexpr, HEADS: tl.constexpr, AT_ONCE: tl.constexpr
):
    """A program finishes HEADS heads of a query, from the splits of its span and of that span's ancestors.

    A query that sees no key has no split, and gets its 0 here.
    """
    ALL_HEADS: tl.constexpr = C.kv_heads * C.group
    HEAD_TILES: tl.constexpr = (ALL_HEADS + HEADS - 1) // HEADS
    head = tl.program_id(0) % HEAD_TILES * HEADS + tl.arange(0, HEADS)
    first_job, workers = tl.program_id(0) // HEAD_TILES, tl.num_programs(0) // HEAD_TILES
    live = head < ALL_HEADS
    total, weight = tl.full([HEADS, C.result.tile_dim], 0, tl.float32), tl.full([HEADS], 0, tl.float32)
    peak = tl.full([HEADS], NO_SCORE, tl.float32)
    header = early_header(at, after_plan, CHAINED)
    let_next_launch(CHAINED)  # the attention kernels have waited for all that came before them
    for job in loop(first_job, header.merged_queries, workers):
        token, state = merge_query(at, header.spans, job, head, (total, weight, peak), p, C, CHAINED, AT_ONCE)
        store_results(at.out, at.lse, token * ALL_HEADS + head, state, at.sinks, head, live, p, C)
    wait_for_previous(CHAINED)
    if C.cached and header.spans < 0:  # a graph was replayed outside a step of its size: give NaN
        unknown = (total + float("nan"),), weight, peak
        for place in loop(first_job, p.tokens, workers):
            store_results(
                at.out, at.lse, int64(place) * ALL_HEADS + head, unknown, at.sinks, head, live, p, C
            )
