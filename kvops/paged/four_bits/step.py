"""One open step of a 4-bit cache."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvops.formats.pages import PAGE_SIZE
from kvops.interrupts import complete
from kvops.paged.budget import Budget
from kvops.paged.four_bits.metadata import build_rounded
from kvops.paged.four_bits.rounding import widen_into
from kvops.paged.four_bits.tables import EXACT, ROUNDED, ends_in_a_rounded_page, leaving
from kvops.paged.metadata import advanced_one_token, build_metadata, follows_last_decode, note_step, starts_of
from kvops.paged.pool import Pool
from kvops.paged.segments import Recent, segments_of
from kvops.paged.step import Step
from kvops.paged.table import NO_STEP, Demand, Moves, Row


class RoundingStep(Step):
    """A `Step` that also moves pages between the exact and the rounded pool."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.rounding: Moves = []  # (exact, rounded) pages
        self._saved: list[tuple[Row, array[int], int]] = []  # for `undo`: rows, their pages and `left_out`

    def begin(self, pools: Sequence[Pool], budget: Budget) -> None:
        pairs = zip(self.rows[EXACT], self.rows[ROUNDED], strict=True)
        if cut_short := [pair for pair in pairs if ends_in_a_rounded_page(pair[EXACT])]:
            self._widen_last_pages(cut_short, pools, budget)
        super().begin(pools, budget)

    def pages_read(self) -> tuple[Sequence[Row], list[array[int]]]:
        """For each of the exact table's segments: a row of the rounded table, and the pages to attend to."""
        exact, rows = self.rows[EXACT], self.rows[ROUNDED]
        read = [row.pages[: x.left_out // PAGE_SIZE] for x, row in zip(exact, rows, strict=True)]
        if isinstance(self._mask, Recent):  # the exact pages are the first, and the very latest
            for pages, x, latest in zip(read, exact, self._mask.pages, strict=True):
                del pages[: max(len(pages) + len(x.pages) - 1 - latest, 0)]
            return [Row(pages, 0, 0) for pages in read], read
        if len(sizes := self.segments[EXACT][1]) == len(rows):
            return rows, read
        owners = np.cumsum(self.counts).searchsorted(starts_of(np.array(sizes)), "right")
        return [rows[i] for i in owners], [read[i] for i in owners]

    def _restore_rows(self) -> None:
        for row, pages, left_out in self._saved:
            row.pages, row.left_out = pages, left_out
        super()._restore_rows()

    def _reserve(self, demands: Sequence[Demand]) -> None:
        growing = {row for row, _ in demands[ROUNDED].growing}
        pairs = [pair for pair in zip(*self.rows[: ROUNDED + 1], strict=True) if pair[ROUNDED] in growing]
        self._saved = [(row, row.pages[:], row.left_out) for pair in pairs for row in pair]
        super()._reserve(demands)
        for exact, rounded in pairs:
            self.rounding += zip(leaving(exact), rounded.pages[exact.left_out // PAGE_SIZE :], strict=True)

    def _describe(self, t: int, demand: Demand) -> None:
        """The two tables are described together, since their spans are linked."""
        if t > ROUNDED:
            super()._describe(t, demand)
        elif t == EXACT:
            exact, rounded = self._tables[: ROUNDED + 1]
            rows, counts = self.segments[t] = segments_of(exact, self.rows[t], self.counts, self._mask)
            if all(follows_last_decode(x, rows, counts, self.tokens, demand) for x in (exact, rounded)):
                own, earlier = advanced_one_token(exact.last_decode[1], len(rows)), rounded.last_decode[1]
            else:
                sizes = np.array(counts, np.int64)
                earlier, ranking = build_rounded(
                    rounded, *self.pages_read(), sizes, self.tokens, self.rounding
                )
                own = build_metadata(exact, rows, sizes, self.tokens, ranking)
            for table, metadata in ((exact, own), (rounded, earlier)):
                note_step(table, rows, counts, metadata)
                if self.rounding:  # the next step reads other pages
                    table.last_decode = NO_STEP
            self.metadata += own, earlier

    def _widen_last_pages(self, pairs: list[tuple[Row, Row]], pools: Sequence[Pool], budget: Budget) -> None:
        """Move the last page of these (exact, rounded) rows back to the exact pool, to be written.

        That changes nothing that the sequences hold, so `undo` leaves it.
        """
        exact, rounded = self._tables[: ROUNDED + 1]
        budget.find_pages([len(pairs) * (table is exact) for table in self._tables])
        budget.host.wait_for_all()
        moves = [(row.pages[-1], exact.allocate()) for _, row in pairs]
        widen_into(pools[EXACT], pools[ROUNDED], moves)
        kept = [len(row.pages) - 1 for _, row in pairs]

        def relink() -> None:
            for (exact_row, rounded_row), (_, page), count in zip(pairs, moves, kept, strict=True):
                exact_row.pages[1:], exact_row.left_out = array("i", [page]), count * PAGE_SIZE
                del rounded_row.pages[count:]
            exact.forget_last_step()
            rounded.forget_last_step()

        complete(relink)
        rounded.release([page for page, _ in moves])
