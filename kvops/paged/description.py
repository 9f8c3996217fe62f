"""Describing a step to the device, once for all the layers of a table. `kvops/pages.py` has the format."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kvops.ops.paged_plan import LONG_KEYS, Bounds
from kvops.paged.sharing import MAX_DEPTH, Shared, find_shared
from kvops.paged.table import PageTable, Row
from kvops.pages import HEADER_FIELDS, NO_WINDOW, PAGE_SIZE, POSITIONS, SLOTS, SPAN_FIELDS, SPANS, Span

MAX_SHARING_QUERIES = 16  # a sequence with more fills tiles by itself

Array = np.ndarray[Any, Any]


class Description(NamedTuple):
    data: Array  # int32
    tokens: int
    bounds: Bounds
    sequences: (
        int  # each token of padding counts as one, so that a decode step's plan depends on its size alone
    )
    long_keys: bool

    @property
    def positions(self) -> Array:
        return self.data[HEADER_FIELDS + POSITIONS * self.tokens :][: self.tokens]

    @property
    def slots(self) -> Array:
        return self.data[HEADER_FIELDS + SLOTS * self.tokens :][: self.tokens]


def any_bounds(tokens: int) -> Bounds:
    """Of every step of so many tokens. A query has its own span, a window's start, and shared ones."""
    return Bounds(spans=3 * tokens + 1, queries=tokens, chained=(MAX_DEPTH + 2) * tokens)


def describe(table: PageTable, rows: Sequence[Row], counts: Array, tokens: int) -> Description:
    """The rows have pages for `counts` more tokens, at least one each. The rest of `tokens` is padding."""
    window, real = min(table.window or NO_WINDOW, NO_WINDOW), int(counts.sum())
    lengths = np.array([row.length for row in rows], np.int64)
    starts, stops = np.maximum(lengths - window + 1, 0), lengths + counts  # of the keys that a row reads

    skipped = starts // PAGE_SIZE
    listed = [row.pages[first:] for row, first in zip(rows, skipped.tolist(), strict=True)]
    pages = np.frombuffer(b"".join(listed), np.int32)
    entry_0 = _starts((stops - 1) // PAGE_SIZE + 1 - skipped) - skipped  # where a row's page 0 would be

    ranked, shared = _rank(table, rows, counts, stops, window)
    first_token, first_query = _starts(counts), np.empty_like(counts)
    first_query[ranked] = _starts(counts[ranked])
    own = Span(first_query, counts, entry_0, starts, stops, lengths, window, -1, 1)
    spans = _spans(_table_of(own, len(rows))[ranked], shared)
    if tokens > real:
        spans = np.concatenate([spans, [Span(real, tokens - real, 0, 0, 0, 0, window, -1, 1)]])
    columns = Span(*spans.T)
    columns.table[:] += HEADER_FIELDS + SPANS * tokens + spans.size

    token = np.arange(real)
    positions, slots, order = np.zeros(tokens, np.int64), np.full(tokens, -1), np.arange(tokens)
    position = positions[:real] = token + np.repeat(lengths - first_token, counts)
    slots[:real] = (
        pages[np.repeat(entry_0, counts) + position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
    )
    order[token + np.repeat(first_query - first_token, counts)] = token

    parts: list[Any] = [(tokens, len(spans)), positions, slots, order, spans.ravel(), pages]
    chained = columns.queries[(columns.parent >= 0) | (columns.own == 0)].sum()
    most = columns.queries[columns.stop > columns.start].max(initial=0)
    bounds, long_keys = (
        Bounds(len(spans), int(most), int(chained)),
        len(pages) * PAGE_SIZE >= LONG_KEYS * len(rows),
    )
    return Description(
        np.concatenate(parts, dtype=np.int32), tokens, bounds, len(rows) + tokens - real, long_keys
    )


def _starts(sizes: Array) -> Array:
    return sizes.cumsum() - sizes


def _table_of(span: Span, count: int) -> Array:
    """[count, SPAN_FIELDS], from fields that are arrays or numbers."""
    spans = np.empty((SPAN_FIELDS, count), np.int64)
    for column, field in zip(spans, span, strict=True):
        column[:] = field
    return spans.T


def _rank(
    table: PageTable, rows: Sequence[Row], counts: Array, stops: Array, window: int
) -> tuple[Array, list[Shared]]:
    """The rows' order, and what the first ones share. The others come longest first, to start first."""
    oldest, holders = np.maximum(stops - window, 0).tolist(), table.holders
    few = np.flatnonzero(counts <= MAX_SHARING_QUERIES).tolist()
    sharers = [i for i in few if holders[rows[i].pages[oldest[i] // PAGE_SIZE]] > 1]
    order, shared = find_shared([rows[i] for i in sharers], [oldest[i] for i in sharers])
    rank = len(rows) + stops.max(initial=0) - stops
    rank[np.array(sharers, np.int64)[order]] = np.arange(len(order))
    return rank.argsort(), shared


def _spans(own_spans: Array, shared: Sequence[Shared]) -> Array:
    """All the spans, from one for each ranked row that has all of its keys."""
    if not shared:
        return own_spans
    before = own_spans.copy()
    own, early = Span(*own_spans.T), Span(*before.T)
    early.stop[:] = early.own[:] = 0
    for index, (first, last, start, stop, parent) in enumerate(shared):  # parents come first
        own.start[first:last], own.parent[first:last] = stop, index
        if parent < 0:
            early.stop[first:last] = start

    first, last, start, stop, parent = np.array(shared).T
    queries = own.first[last - 1] + own.queries[last - 1] - own.first[first]
    common = Span(own.first[first], queries, own.table[first], start, stop, stop, NO_WINDOW, parent, 0)

    # With a window, a row may see keys before those that all of its group see.
    lagging = np.flatnonzero(early.start < early.stop)
    early.parent[:] = own.parent
    own.parent[lagging] = len(shared) + np.arange(len(lagging))
    return np.concatenate([_table_of(common, len(shared)), before[lagging], own_spans])
