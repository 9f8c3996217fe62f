"""The two page tables of a 4-bit cache. A sequence has a row in each, and each of its pages is in one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from kvops.formats.layout import cdiv
from kvops.formats.pages import PAGE_SIZE
from kvops.paged.table import Demand, Moves, PageTable, Row

EXACT, ROUNDED = 0, 1  # the two tables come first among a cache's
EXACT_PAGES = 3  # the first page, and the last two


class ExactTable(PageTable):
    """A row lists a sequence's first page, and then those after its rounded pages, which are `left_out`."""

    def __init__(self) -> None:
        super().__init__(None)

    def pages_for(self, length: int) -> int:
        return min(cdiv(length, PAGE_SIZE), EXACT_PAGES + 1)

    def pages_to_grow(self, row: Row, tokens: int) -> int:
        """A page that the row alone holds is freed once it is rounded, and so makes room for another."""
        own = sum(not self.is_shared(page) for page in row.pages)
        return min(cdiv(tokens, PAGE_SIZE), EXACT_PAGES + 1 - own)

    def positions(self, row: Row) -> Sequence[int]:
        pages = range(cdiv(row.length, PAGE_SIZE))
        return [*pages[:1], *pages[1 + row.left_out // PAGE_SIZE :]]

    def page_at(self, row: Row, position: int) -> tuple[int, bool]:
        index = position and position - row.left_out // PAGE_SIZE
        return (row.pages[index], True) if index > 0 or position == 0 else (0, False)

    def add_row(self, pages: Iterable[int], first: int, length: int) -> Row:
        row = super().add_row(pages, first, length)
        row.left_out = (cdiv(length, PAGE_SIZE) - len(row.pages)) * PAGE_SIZE
        return row

    def take_back(self, row: Row, length: int) -> None:
        pages = cdiv(length, PAGE_SIZE)
        kept = max(pages - row.left_out // PAGE_SIZE, min(pages, 1))
        self._cut(row, kept, length)
        row.left_out = (pages - kept) * PAGE_SIZE

    def commit(self, rows: Sequence[Row], counts: Sequence[int], moves: Moves) -> None:
        """Also release the pages that the step has rounded."""
        super().commit(rows, counts, moves)
        for row in rows:
            if len(row.pages) > EXACT_PAGES:
                rounded = leaving(row)
                self.release(rounded)
                del row.pages[1 : 1 + len(rounded)]
                row.left_out += len(rounded) * PAGE_SIZE


class RoundedTable(PageTable):
    """A row lists a sequence's rounded pages, which begin with its second page. None is written twice."""

    def __init__(self) -> None:
        super().__init__(None)

    def pages_for(self, length: int) -> int:
        return max(cdiv(length, PAGE_SIZE) - EXACT_PAGES, 0)

    def pages_to_grow(self, row: Row, tokens: int) -> int:
        return max(self.pages_for(row.length + tokens) - len(row.pages), 0)

    def positions(self, row: Row) -> Sequence[int]:
        return range(1, cdiv(row.length, PAGE_SIZE))[: len(row.pages)]

    def page_at(self, row: Row, position: int) -> tuple[int, bool]:
        return (row.pages[position - 1], True) if 0 < position <= len(row.pages) else (0, False)

    def take_back(self, row: Row, length: int) -> None:
        self._cut(row, max(cdiv(length, PAGE_SIZE) - 1, 0), length)

    def demand(self, rows: Sequence[Row], counts: Sequence[int]) -> Demand:
        """A page for each exact page that the step leaves behind."""
        growing = [
            (row, pages)
            for row, count in zip(rows, counts, strict=True)
            if row.length + count > (len(row.pages) + EXACT_PAGES) * PAGE_SIZE
            and (pages := self.pages_to_grow(row, count))
        ]
        needed = sum(pages for _, pages in growing)
        return Demand([], growing, needed, needed)


def leaving(row: Row) -> Sequence[int]:
    """The pages that an open step rounds, of a row in the `ExactTable`."""
    return row.pages[1 : 1 - EXACT_PAGES]


def ends_in_a_rounded_page(row: Row) -> bool:
    """Whether the next token of a row in the `ExactTable` would go into a page that has been rounded."""
    return row.left_out > 0 and row.length < row.left_out + PAGE_SIZE
