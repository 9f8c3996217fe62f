"""One open step in the page tables: its pages are reserved, and then committed or given back."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kvops.paged.budget import Budget
from kvops.paged.description import Description, describe
from kvops.paged.pool import Pool
from kvops.paged.table import Demand, Moves, PageTable, Row


class Step:
    """`rows[t][i]` is sequence `i`'s row in table `t`. It adds `counts[i]` tokens, at least one."""

    def __init__(
        self, tables: Sequence[PageTable], rows: Sequence[Sequence[Row]], counts: list[int], tokens: int
    ) -> None:
        self.rows, self.counts, self.tokens = rows, counts, tokens
        self.descriptions: list[Description] = []
        self.appended: set[int] = set()  # layers
        self._tables = tables
        self._reserved: list[tuple[Demand, Moves]] = []

    def begin(self, pools: Sequence[Pool], budget: Budget) -> None:
        """If this raises, `undo` still has to be called."""
        demands = self._demands()
        if any(demand.pages > table.free for demand, table in zip(demands, self._tables, strict=True)):
            budget.make_room(demands, len(self.counts))
            demands = self._demands()
        counts = np.array(self.counts, np.int64)
        for pool, rows, demand in zip(pools, self.rows, demands, strict=True):
            moves = pool.table.reserve(demand)
            self._reserved.append((demand, moves))
            pool.copy_pages(moves)
            self.descriptions.append(describe(pool.table, rows, counts, self.tokens))
        self.upload(pools)

    def upload(self, pools: Sequence[Pool]) -> None:
        for pool, description in zip(pools, self.descriptions, strict=True):
            pool.upload_step(description.data)

    def commit(self) -> None:
        for table, rows, (_, moves) in zip(self._tables, self.rows, self._reserved, strict=True):
            table.commit(rows, self.counts, moves)

    def undo(self) -> None:
        for table, (demand, moves) in zip(self._tables, self._reserved, strict=False):
            table.undo(demand, moves)

    def _demands(self) -> list[Demand]:
        return [table.demand(rows, self.counts) for table, rows in zip(self._tables, self.rows, strict=True)]
