"""A step's metadata for a 4-bit cache's rounded pages. `kvops/paged/metadata.py` builds the exact pages'."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

import numpy as np

from kvops.formats.pages import NO_WINDOW, PAGE_SIZE, Span
from kvops.paged.metadata import Metadata, Ranking, assemble, cut_at_prefixes, rank, starts_of, table_of
from kvops.paged.sharing import Array
from kvops.paged.table import Moves, PageTable, Row


def build_rounded(
    table: PageTable, rows: Sequence[Row], read: list[array[int]], counts: Array, tokens: int, moves: Moves
) -> tuple[Metadata, Ranking]:
    """Describes a step in which the `counts[i]` queries of row `i` attend to the rounded pages `read[i]`.

    `moves` are the (exact, rounded) pages that the step rounds. Also returns what the exact pages' spans need
    to join these: the order of the rows, and each row's parent.
    """
    entries = np.array(list(map(len, read)), np.int64)
    pages, entry_0, stops = np.frombuffer(b"".join(read), np.int32), starts_of(entries), entries * PAGE_SIZE
    is_shared = entries > 0
    is_shared[is_shared] = np.frombuffer(table.refcounts, np.int32)[pages[entry_0[is_shared]]] > 1
    ranked, tree = rank(table, rows, read, is_shared, counts, stops, 0 * stops)

    first_query = np.empty_like(counts)
    first_query[ranked] = starts_of(counts[ranked])
    spans = table_of(Span(first_query, counts, entry_0, 0, stops, stops, NO_WINDOW, -1, 0), len(rows))[ranked]
    spans = cut_at_prefixes(spans, tree)
    index = np.arange(len(spans) - len(rows), len(spans))
    last = Span(*spans[index].T)
    parents = np.empty_like(counts)
    parents[ranked] = np.where(last.start < last.stop, index, last.parent)  # a merge skips an empty span

    sources, targets = np.zeros(tokens, np.int64), np.full(tokens, -1)
    sources[: len(moves)], targets[: len(moves)] = np.array(moves, np.int64).reshape(-1, 2).T
    metadata = assemble(sources, targets, first_query, spans, pages, counts, entries)
    return metadata, Ranking(ranked, parents)
