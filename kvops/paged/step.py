"""One open step in the page tables: its pages are reserved, and then committed or given back."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

from kvops.formats.layout import cdiv
from kvops.formats.pages import PAGE_SIZE
from kvops.formats.recurrent import MAX_RUN
from kvops.paged.budget import Budget
from kvops.paged.metadata import describe_step
from kvops.paged.pool import Pool
from kvops.paged.segments import Mask, segments_of
from kvops.paged.slots import SlotTable, describe_pieces
from kvops.paged.table import Demand, Moves, PageTable, Row


class Step:
    """One step's changes to the page tables.

    `rows[t][i]` is sequence `i`'s row in table `t`. The sequence adds `counts[i]` tokens, at least one.
    `tokens` is their sum with any padding.
    """

    def __init__(
        self,
        tables: Sequence[PageTable],
        rows: Sequence[Sequence[Row]],
        counts: list[int],
        tokens: int,
        mask: Mask,
    ) -> None:
        self.rows, self.counts, self.tokens = rows, counts, tokens
        self.metadata: list[Any] = []  # by table: its `Metadata`, or for slots their `Pieces`
        self.segments: list[tuple[Sequence[Row], list[int]]] = []  # by table: `segments_of` its rows
        self.appended: set[int] = set()  # the layers that have had their append
        self.overwritten: set[int] = set()  # recurrent layers whose launch on prompts may have run
        self._tables, self._mask = tables, mask
        self._moves: list[Moves] = []
        # For `undo`: the last pages that rows had before they took copies, by table; and where rows stood.
        self.copied: list[list[tuple[Row, int]]] = [[] for _ in tables]
        self._before: list[tuple[Row, int, int]] = []

    def begin(self, pools: Sequence[Pool], budget: Budget) -> None:
        """Reserve pages, copy the shared pages that will be written, and upload the step's metadata.

        If this raises, the caller must still call `undo`.
        """
        demands = self._demands()
        if budget.make_room(demands, len(self.counts)):
            demands = self._demands()
        self.copied = [[(row, row.pages[-1]) for row in demand.copying] for demand in demands]
        for pool, rows, demand, copied in zip(pools, self.rows, demands, self.copied, strict=True):
            self._moves.append(moves := pool.table.reserve(demand))
            if isinstance(pool.table, SlotTable):
                pool.table.settle(rows, moving := dict(copied))
                self.metadata.append(describe_pieces(rows, self.counts, self.tokens, moving))
            else:
                pool.copy_pages(moves)
                self.segments.append(segments := segments_of(pool.table, rows, self.counts, self._mask))
                self.metadata.append(describe_step(pool.table, *segments, self.tokens, not demand.pages))
        self.upload(pools)

    def upload(self, pools: Sequence[Pool]) -> None:
        for pool, metadata in zip(pools, self.metadata, strict=True):
            pool.upload_step(metadata.data)

    def commit(self) -> None:
        """Advance the rows' lengths. Release the originals of copied pages, and pages behind a window."""
        self._before = [(row, row.first, row.length) for rows in self.rows for row in rows]
        for table, rows, moves in zip(self._tables, self.rows, self._moves, strict=True):
            table.commit(rows, self.counts, moves)

    def undo(self) -> None:
        """Restore the rows, from any point up to the end of `commit`.

        The caller must then rebuild the refcounts. A recurrent state that a prompt has overwritten cannot be
        restored, so its sequence is left empty.
        """
        for row, first, length in self._before:
            row.first, row.length = first, length
        for row in chain.from_iterable(self.rows):
            del row.pages[cdiv(row.length, PAGE_SIZE) :]
        for row, page in chain.from_iterable(self.copied):
            row.pages[-1] = page
        if self.overwritten:
            moved = dict(self.copied[-1])
            for count, *rows in zip(self.counts, *self.rows, strict=True):
                for row in rows if count > MAX_RUN and rows[-1] not in moved else ():
                    row.first, row.length, row.pages[:] = 0, 0, row.pages[:0]

    def _demands(self) -> list[Demand]:
        return [table.demand(rows, self.counts) for table, rows in zip(self._tables, self.rows, strict=True)]
