"""Building a step's attention metadata on the host: positions, slot mapping, spans and page table.

It is built once for all the layers of a table. `kvops/formats/pages.py` has its layout.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from kvops.formats.descriptor import MAX_LENGTH
from kvops.formats.pages import (
    HEADER_FIELDS,
    NO_WINDOW,
    PAGE_SIZE,
    POSITIONS,
    SLOTS,
    SPAN_FIELDS,
    SPANS,
    Span,
)
from kvops.ops.attention.paged_call import Bounds
from kvops.ops.attention.paged_plan import LONG_KEYS
from kvops.paged.segments import Segment
from kvops.paged.sharing import MAX_DEPTH, Array, Tree, find_shared
from kvops.paged.table import NO_STEP, Demand, PageTable, Row

MAX_SHARING_QUERIES = 16  # a sequence with more queries fills tiles by itself, and shares no spans
_MOVING = slice(Span._fields.index("stop"), Span._fields.index("position") + 1)


class Metadata(NamedTuple):
    """A step's metadata for one page table: `data` is uploaded, and the other fields choose launches."""

    data: Array  # int32
    tokens: int
    bounds: Bounds
    # A token of padding counts as a sequence, and so does each token of a step with only short runs. So the
    # plan of a step that decodes or checks drafts depends on its size alone, and one graph serves both.
    sequences: int
    entries: int  # the size of the page table, which is the last section of `data`
    long_keys: bool
    readers: float  # the mean number of queries that read an entry of the page table

    @property
    def positions(self) -> Array:
        return self.data[HEADER_FIELDS + POSITIONS * self.tokens :][: self.tokens]

    @property
    def slots(self) -> Array:
        """A view of each token's slot, `page * PAGE_SIZE + offset`, or -1 for padding."""
        return self.data[HEADER_FIELDS + SLOTS * self.tokens :][: self.tokens]


class Ranking(NamedTuple):
    """What a 4-bit cache's rounded pages decide for its exact ones."""

    ranked: Array  # the rows, in the order of their queries
    parents: Array  # for each row, its span of rounded pages, or -1


def worst_case_bounds(tokens: int) -> Bounds:
    """Bounds that hold for every step of `tokens` tokens, so that a captured graph can serve them all.

    A query is in at most its own span, one for the start of its window, and MAX_DEPTH shared ones.
    """
    return Bounds(spans=3 * tokens + 1, queries=tokens, linked=(MAX_DEPTH + 2) * tokens)


def describe_step(
    table: PageTable, rows: Sequence[Row], counts: list[int], tokens: int, demand: Demand
) -> Metadata:
    """The step's metadata: the last step's, advanced by a token, or else built from nothing."""
    if follows_last_decode(table, rows, counts, tokens, demand):
        metadata = advanced_one_token(table.last_decode[1], len(rows))
    else:
        metadata = build_metadata(table, rows, np.array(counts, np.int64), tokens)
    note_step(table, rows, counts, metadata)
    return metadata


def follows_last_decode(
    table: PageTable, rows: Sequence[Row], counts: list[int], tokens: int, demand: Demand
) -> bool:
    """Whether the rows of the table's last step decode one more token, and none of them takes a page."""
    last_rows, last = table.last_decode
    return not demand.pages and rows == last_rows and sum(counts) == len(rows) and tokens == last.tokens


def note_step(table: PageTable, rows: Sequence[Row], counts: list[int], metadata: Metadata) -> None:
    """Keep a decode step's metadata for the next step, unless a window moves its spans' starts."""
    table.last_decode = (rows, metadata) if table.window is None and sum(counts) == len(rows) else NO_STEP


def advanced_one_token(before: Metadata, rows: int) -> Metadata:
    """A copy of a decode step's metadata, with each of its `rows` sequences one position and one slot on."""
    after = before._replace(data=before.data.copy())
    after.positions[:rows] += 1
    after.slots[:rows] += 1
    # The rows' own spans come last, but for the padding's.
    end = len(after.data) - after.entries - SPAN_FIELDS * (after.tokens > rows)
    own = after.data[end - SPAN_FIELDS * rows : end].reshape(rows, SPAN_FIELDS)
    own[:, _MOVING] += 1
    return after


def build_metadata(
    table: PageTable, rows: Sequence[Row], counts: Array, tokens: int, ranking: Ranking | None = None
) -> Metadata:
    """Describes a step in which row `i` adds `counts[i] >= 1` tokens, and padding fills up to `tokens`.

    The rows must already have their pages for the new tokens. With a `ranking` they share no spans here.
    """
    window, real = min(table.window or NO_WINDOW, NO_WINDOW), int(counts.sum())
    true_lengths = lengths = np.array([row.length for row in rows], np.int64)
    if (longest := (lengths + counts).max(initial=0)) > MAX_LENGTH:
        raise ValueError(f"the step would make a sequence {longest} tokens long: the limit is {MAX_LENGTH}")
    are_segments = bool(rows) and isinstance(rows[0], Segment)
    if are_segments or ranking:  # spans count only the pages that are listed
        lengths = lengths - np.array([row.left_out for row in rows], np.int64)
    starts, stops = np.maximum(lengths - window + 1, 0), lengths + counts  # of the keys that a row reads

    oldest = np.maximum(stops - window, 0)  # the first key that all of a row's queries see
    ahead: Any = 0  # how far a row's first query sees past itself
    if are_segments:
        floors, in_block = np.array([(x.floor, x.is_block) for x in cast(list[Segment], rows)]).T
        starts = np.maximum(starts, floors)
        oldest = np.maximum(oldest, floors)
        ahead = in_block * (counts - 1)

    skipped = starts // PAGE_SIZE
    listed = whole = [row.pages for row in rows]
    if table.window is not None:
        listed = [each[first:] for each, first in zip(whole, skipped.tolist(), strict=True)]
    pages = np.frombuffer(b"".join(listed), np.int32)
    entries = (stops - 1) // PAGE_SIZE + 1 - skipped
    entry_0 = starts_of(entries) - skipped  # the index in `pages` that each row's page 0 would have

    parents: Any = -1
    if ranking is None:
        is_shared = np.frombuffer(table.refcounts, np.int32)[pages[entry_0 + oldest // PAGE_SIZE]] > 1
        ranked, tree = rank(table, rows, whole, is_shared, counts, lengths, oldest)
    else:
        (ranked, parents), tree = ranking, None
    first_query = np.empty_like(counts)
    first_query[ranked] = starts_of(counts[ranked])
    windows = np.minimum(window + ahead, NO_WINDOW)
    own = Span(first_query, counts, entry_0, starts, stops, lengths + ahead, windows, parents, 1)
    spans = cut_at_prefixes(table_of(own, len(rows))[ranked], tree)
    if tokens > real:
        spans = np.concatenate([spans, [Span(real, tokens - real, 0, 0, 0, 0, window, -1, 1)]])

    token, first_token = np.arange(real), starts_of(counts)
    positions, slots = np.zeros(tokens, np.int64), np.full(tokens, -1)
    positions[:real] = token + np.repeat(true_lengths - first_token, counts)
    key = token + np.repeat(lengths - first_token, counts)
    slots[:real] = pages[np.repeat(entry_0, counts) + key // PAGE_SIZE] * PAGE_SIZE + key % PAGE_SIZE
    return assemble(positions, slots, first_query, spans, pages, counts, entries)


def rank(
    table: PageTable,
    rows: Sequence[Row],
    pages: Sequence[array[int]],
    is_shared: Array,
    counts: Array,
    lengths: Array,
    oldest: Array,
) -> tuple[Array, Tree | None]:
    """The order of the rows' queries, and the tree of the keys that they share. The arrays are all [rows].

    A row may share keys if its oldest page `is_shared`. Such rows come first, in the tree's order. The others
    follow from longest to shortest, so that the longest start first.
    """
    sharers = (is_shared & (counts <= MAX_SHARING_QUERIES)).nonzero()[0]
    places, tree = len(rows) + MAX_LENGTH - lengths - counts, None
    if len(sharers) > 1:
        sharing = [rows[i] for i in sharers.tolist()]
        if table.window is not None or table.last_sharing is None or table.last_sharing[0] != sharing:
            tables = [pages[i].tobytes() for i in sharers.tolist()]
            table.last_sharing = sharing, *find_shared(tables, lengths[sharers], oldest[sharers])
        _, order, tree = table.last_sharing
        places[sharers[order]] = np.arange(len(order))
    return places.argsort(), tree


def assemble(
    positions: Array,
    slots: Array,
    first_query: Array,
    spans: Array,
    pages: Array,
    counts: Array,
    entries: Array,
) -> Metadata:
    """Lays out a step's sections. `first_query`, `counts` and `entries` (its pages) are by row."""
    tokens, real, columns = len(positions), int(counts.sum()), Span(*spans.T)
    columns.table[:] += HEADER_FIELDS + SPANS * tokens + spans.size
    token, order = np.arange(real), np.arange(tokens)
    order[token + np.repeat(first_query - starts_of(counts), counts)] = token

    parts: list[Any] = [(tokens, len(spans)), positions, slots, order, spans.ravel(), pages]
    queries = columns.queries * (columns.stop > columns.start)
    linked = queries[(columns.parent >= 0) | (columns.own == 0)].sum()
    return Metadata(
        data=np.concatenate(parts, dtype=np.int32),
        tokens=tokens,
        bounds=Bounds(len(spans), int(queries.max(initial=0)), int(linked)),
        sequences=tokens if counts.max(initial=0) <= MAX_SHARING_QUERIES else len(counts) + tokens - real,
        entries=len(pages),
        long_keys=len(pages) * PAGE_SIZE >= LONG_KEYS * len(counts),
        readers=int(counts @ entries) / max(len(pages), 1),
    )


def starts_of(sizes: Array) -> Array:
    """The exclusive prefix sum of `sizes`."""
    return sizes.cumsum() - sizes


def table_of(span: Span, count: int) -> Array:
    """`count` spans as an array [count, SPAN_FIELDS]. A field of `span` is an array [count] or a number."""
    spans = np.empty((SPAN_FIELDS, count), np.int64)
    for column, field in zip(spans, span, strict=True):
        column[:] = field
    return spans.T


def cut_at_prefixes(spans: Array, tree: Tree | None) -> Array:
    """Moves shared keys out of the rows' own spans, and into spans of their own.

    `spans` has one for each row, with all its keys, in the tree's order. The result has the shared spans
    first.
    """
    if tree is None or not len(tree.first):
        return spans
    own = Span(*spans[: len(tree.deepest)].T)
    first, last = own.first[tree.first], (own.first + own.queries)[tree.last - 1]
    shared = Span(
        first=first,
        queries=last - first,
        table=own.table[tree.first],
        start=tree.start,
        stop=tree.stop,
        position=tree.stop,
        window=NO_WINDOW,
        parent=tree.parent,
        own=0,
    )

    # With a window, a row may see keys before those that all of its group see.
    lagging = (own.start < tree.shared_from).nonzero()[0]
    before_shared = own._replace(stop=tree.shared_from, parent=tree.deepest, own=0)
    early = table_of(before_shared, len(tree.deepest))[lagging]

    own.start[:] = np.where(tree.deepest < 0, own.start, tree.stop[tree.deepest])
    own.parent[:] = tree.deepest
    own.parent[lagging] = len(first) + np.arange(len(lagging))
    return np.concatenate([table_of(shared, len(first)), early, spans])
