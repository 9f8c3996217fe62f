"""One open step in the page tables: its pages are reserved, and then committed or given back."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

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
        self.segments: dict[int, tuple[Sequence[Row], list[int]]] = {}  # by table: `segments_of` its rows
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
        self._reserve(demands)
        for t, pool in enumerate(pools):
            if budget.host.is_copying:
                originals = [page for page, _ in self._moves[t]]
                budget.host.wait_for(t, [originals, *(row.pages[row.first :] for row in self.rows[t])])
            if not isinstance(pool.table, SlotTable):
                pool.copy_pages(self._moves[t])
            self._describe(t, demands[t])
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
        self._restore_rows()
        if self.overwritten:
            moved = dict(self.copied[-1])
            for count, *rows in zip(self.counts, *self.rows, strict=True):
                for row in rows if count > MAX_RUN and rows[-1] not in moved else ():
                    row.first, row.length, row.left_out, row.pages[:] = 0, 0, 0, row.pages[:0]

    def _restore_rows(self) -> None:
        for row, first, length in self._before:
            row.first, row.length = first, length
        for row in chain.from_iterable(self.rows):
            del row.pages[row.entries :]
        for row, page in chain.from_iterable(self.copied):
            row.pages[-1] = page

    def _reserve(self, demands: Sequence[Demand]) -> None:
        self.copied = [[(row, row.pages[-1]) for row in demand.copying] for demand in demands]
        self._moves = [table.reserve(demand) for table, demand in zip(self._tables, demands, strict=True)]

    def _describe(self, t: int, demand: Demand) -> None:
        """Add table `t`'s metadata."""
        table, rows = self._tables[t], self.rows[t]
        if isinstance(table, SlotTable):
            table.settle(rows, moving := dict(self.copied[t]))
            self.metadata.append(describe_pieces(rows, self.counts, self.tokens, moving))
        else:
            self.segments[t] = segments_of(table, rows, self.counts, self._mask)
            self.metadata.append(describe_step(table, *self.segments[t], self.tokens, demand))

    def _demands(self) -> list[Demand]:
        return [table.demand(rows, self.counts) for table, rows in zip(self._tables, self.rows, strict=True)]
