"""Building a step's attention metadata on the host: positions, slot mapping, spans and page table.

It is built once for all the layers of a table. `kvops/formats/pages.py` has its layout.
"""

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
from kvops.ops.attention.paged_plan import LONG_KEYS, Bounds
from kvops.paged.segments import Segment
from kvops.paged.sharing import MAX_DEPTH, Array, Tree, find_shared
from kvops.paged.table import NO_STEP, PageTable, Row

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


def worst_case_bounds(tokens: int) -> Bounds:
    """Bounds that hold for every step of `tokens` tokens, so that a captured graph can serve them all.

    A query is in at most its own span, one for the start of its window, and MAX_DEPTH shared ones.
    """
    return Bounds(spans=3 * tokens + 1, queries=tokens, linked=(MAX_DEPTH + 2) * tokens)


def describe_step(
    table: PageTable, rows: Sequence[Row], counts: list[int], tokens: int, same_pages: bool
) -> Metadata:
    """The step's metadata, reusing the last step's where possible.

    If the same rows decode one more token and none took a page (`same_pages`), the last metadata is advanced
    by a token. Otherwise `build_metadata` starts from nothing.
    """
    decodes = table.window is None and sum(counts) == len(rows)
    last_rows, last = table.last_decode
    if decodes and same_pages and rows == last_rows and tokens == last.tokens:
        metadata = _advanced_one_token(last, len(rows))
    else:
        metadata = build_metadata(table, rows, np.array(counts, np.int64), tokens)
    table.last_decode = (rows, metadata) if decodes else NO_STEP
    return metadata


def _advanced_one_token(before: Metadata, rows: int) -> Metadata:
    """A copy of a decode step's metadata, with each of its `rows` sequences one position and one slot on."""
    after = before._replace(data=before.data.copy())
    after.positions[:rows] += 1
    after.slots[:rows] += 1
    # The rows' own spans come last, but for the padding's.
    end = len(after.data) - after.entries - SPAN_FIELDS * (after.tokens > rows)
    own = after.data[end - SPAN_FIELDS * rows : end].reshape(rows, SPAN_FIELDS)
    own[:, _MOVING] += 1
    return after


def build_metadata(table: PageTable, rows: Sequence[Row], counts: Array, tokens: int) -> Metadata:
    """Describes a step in which row `i` adds `counts[i] >= 1` tokens, and padding fills up to `tokens`.

    The rows must already have their pages for the new tokens.
    """
    window, real = min(table.window or NO_WINDOW, NO_WINDOW), int(counts.sum())
    lengths = np.array([row.length for row in rows], np.int64)
    starts, stops = np.maximum(lengths - window + 1, 0), lengths + counts  # of the keys that a row reads

    oldest = np.maximum(stops - window, 0)  # the first key that all of a row's queries see
    ahead: Any = 0  # how far a row's first query sees past itself
    left_out: Any = 0  # the tokens in pages that a segment does not list
    if rows and isinstance(rows[0], Segment):
        segments = cast(list[Segment], rows)
        floors, in_block, left_out = np.array([(x.floor, x.is_block, x.left_out) for x in segments]).T
        starts = np.maximum(starts, floors)
        oldest = np.maximum(oldest, floors)
        ahead = in_block * (counts - 1)

    if stops.max(initial=0) > MAX_LENGTH:
        raise ValueError(
            f"the step would make a sequence {stops.max()} tokens long: the limit is {MAX_LENGTH}"
        )

    skipped = starts // PAGE_SIZE
    if table.window is None:
        listed = [row.pages for row in rows]
    else:
        listed = [row.pages[first:] for row, first in zip(rows, skipped.tolist(), strict=True)]
    pages = np.frombuffer(b"".join(listed), np.int32)
    entries = (stops - 1) // PAGE_SIZE + 1 - skipped
    entry_0 = _starts(entries) - skipped  # the index in `pages` that each row's page 0 would have

    # Rows that may share keys come first, in the tree's order. The others follow from longest to shortest,
    # so that the longest start first.
    refcounts = np.frombuffer(table.refcounts, np.int32)[pages[entry_0 + oldest // PAGE_SIZE]]
    sharers = ((refcounts > 1) & (counts <= MAX_SHARING_QUERIES)).nonzero()[0]
    rank, tree = len(rows) + MAX_LENGTH - stops, None
    if len(sharers) > 1:
        sharing = [rows[i] for i in sharers.tolist()]
        if table.window is not None or table.last_sharing is None or table.last_sharing[0] != sharing:
            tables = [row.pages.tobytes() for row in sharing]
            table.last_sharing = sharing, *find_shared(tables, lengths[sharers], oldest[sharers])
        _, order, tree = table.last_sharing
        rank[sharers[order]] = np.arange(len(order))
    ranked = rank.argsort()

    first_token, first_query = _starts(counts), np.empty_like(counts)
    first_query[ranked] = _starts(counts[ranked])
    own = Span(
        first_query,
        counts,
        entry_0,
        starts,
        stops,
        lengths + ahead,
        np.minimum(window + ahead, NO_WINDOW),
        -1,
        1,
    )
    spans = _table_of(own, len(rows))[ranked]
    if tree is not None and len(tree.first):
        spans = _cut_at_prefixes(spans, tree)
    if tokens > real:
        spans = np.concatenate([spans, [Span(real, tokens - real, 0, 0, 0, 0, window, -1, 1)]])
    columns = Span(*spans.T)
    columns.table[:] += HEADER_FIELDS + SPANS * tokens + spans.size

    token = np.arange(real)
    positions, slots, order = np.zeros(tokens, np.int64), np.full(tokens, -1), np.arange(tokens)
    position = token + np.repeat(lengths - first_token, counts)
    positions[:real] = token + np.repeat(lengths + left_out - first_token, counts)
    page = pages[np.repeat(entry_0, counts) + position // PAGE_SIZE]
    slots[:real] = page * PAGE_SIZE + position % PAGE_SIZE
    order[token + np.repeat(first_query - first_token, counts)] = token

    parts: list[Any] = [(tokens, len(spans)), positions, slots, order, spans.ravel(), pages]
    linked = columns.queries[(columns.parent >= 0) | (columns.own == 0)].sum()
    most = columns.queries[columns.stop > columns.start].max(initial=0)
    return Metadata(
        data=np.concatenate(parts, dtype=np.int32),
        tokens=tokens,
        bounds=Bounds(len(spans), int(most), int(linked)),
        sequences=tokens if counts.max(initial=0) <= MAX_SHARING_QUERIES else len(rows) + tokens - real,
        entries=len(pages),
        long_keys=len(pages) * PAGE_SIZE >= LONG_KEYS * len(rows),
        readers=int(counts @ entries) / max(len(pages), 1),
    )


def _starts(sizes: Array) -> Array:
    """The exclusive prefix sum of `sizes`."""
    return sizes.cumsum() - sizes


def _table_of(span: Span, count: int) -> Array:
    """`count` spans as an array [count, SPAN_FIELDS]. A field of `span` is an array [count] or a number."""
    spans = np.empty((SPAN_FIELDS, count), np.int64)
    for column, field in zip(spans, span, strict=True):
        column[:] = field
    return spans.T


def _cut_at_prefixes(spans: Array, tree: Tree) -> Array:
    """Moves shared keys out of the rows' own spans, and into spans of their own.

    `spans` has one for each row, with all its keys, in the tree's order. The result has the shared spans
    first.
    """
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
    early = _table_of(before_shared, len(tree.deepest))[lagging]

    own.start[:] = np.where(tree.deepest < 0, own.start, tree.stop[tree.deepest])
    own.parent[:] = tree.deepest
    own.parent[lagging] = len(first) + np.arange(len(lagging))
    return np.concatenate([_table_of(shared, len(first)), early, spans])
