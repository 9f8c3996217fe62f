"""The page table: which pages each sequence holds. Pure Python, with no tensor in it.

The layers with one window share a table, and a page's number is the same in each of them.
A page that two rows hold, or that a prefix remembers, is never written: the writer takes a copy.
"""

from __future__ import annotations

import heapq
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from kvops.formats.descriptor import ROLLBACK
from kvops.formats.layout import cdiv
from kvops.formats.pages import MAX_PAGES, PAGE_SIZE

Moves = list[tuple[int, int]]  # pages to copy: from, to
NO_STEP = None, None


class Row:
    """One sequence's block table. Position `p` is in `pages[p // PAGE_SIZE]`.

    A sliding window has released the pages before index `first`. Their numbers stay in the list, so that
    forks still have a common prefix when `find_shared` compares them.

    Recurrent state cannot go back to fewer than `settled` tokens, except to 0. Only `SlotTable` uses that.

    A row may skip pages after its first, of `left_out` tokens in all. Its later pages then come earlier in
    the list.
    """

    __slots__ = ("first", "left_out", "length", "pages", "settled")

    def __init__(self, pages: Iterable[int], first: int, length: int) -> None:
        self.pages, self.first, self.length = array("i", pages), first, length
        self.settled, self.left_out = length, 0

    @property
    def entries(self) -> int:
        """The most pages that the row lists for its `length`."""
        return cdiv(self.length - self.left_out, PAGE_SIZE)


class Demand(NamedTuple):
    """The pages that a step needs from a table."""

    copying: list[Row]  # rows that write into a shared last page, and so need a copy of it
    growing: list[tuple[Row, int]]  # rows that need new pages, and how many
    pages: int  # free pages needed in all
    pages_without_prefixes: int  # the same if every prefix were evicted, which spares some copies


class PageTable:
    """The page allocator of one pool: the sequences' rows, each page's refcounts, and the free list."""

    def __init__(self, window: int | None, *, chunked: bool = False) -> None:
        self.window = window
        self.chunk = window if chunked else None  # a token then sees only the keys of its own chunk
        # Pages that a row keeps: the window and ROLLBACK, counted back from the start of its last page,
        # so that a prefix which ends there can roll back too.
        self.window_pages = MAX_PAGES if window is None else cdiv(window + ROLLBACK, PAGE_SIZE) + 1
        self.refcounts = array("i")  # for each page, how many rows hold it
        self.used = 0  # pages that some row holds
        # The last step's (rows, order, tree) from `find_shared`. It holds while the same rows only grow.
        self.last_sharing: Any = None
        self.last_decode: Any = NO_STEP  # the last step's (rows, metadata), if it added a token to each
        self._prefix_refcounts: list[int] = []  # for each page, how many remembered prefixes hold it
        self._free: list[int] = []  # a heap: the lowest go first, so that the pool can shrink
        self.rows: set[Row] = set()

    @property
    def capacity(self) -> int:
        return len(self.refcounts)

    @property
    def num_free(self) -> int:
        """Pages that no sequence and no cached prefix holds."""
        return len(self._free)

    def pages_for(self, length: int) -> int:
        """The most pages that a row holds while it grows to `length`, a token at a time."""
        return min(cdiv(length, PAGE_SIZE), self.window_pages + 1)

    def pages_to_grow(self, row: Row, tokens: int) -> int:
        """The most pages that `row` needs beyond its own, to add `tokens` a token at a time."""
        return self.pages_for(tokens)

    def positions(self, row: Row) -> Sequence[int]:
        """Which of its sequence's pages a row lists between steps, counted from 0."""
        return range(cdiv(row.length, PAGE_SIZE))

    def page_at(self, row: Row, position: int) -> tuple[int, bool]:
        """The row's number for one of its sequence's pages, and whether the row holds that page."""
        return row.pages[position], position >= row.first

    def is_shared(self, page: int) -> bool:
        """Whether a second row or a prefix also holds a row's `page`, so that it must not be written."""
        return self.refcounts[page] + self._prefix_refcounts[page] > 1

    def spare(self, sequences: int) -> int:
        """The least headroom to grow by: pages for about eight decode steps of `sequences` rows."""
        return sequences // 4

    def add_row(self, pages: Iterable[int], first: int, length: int) -> Row:
        """A new row that shares existing `pages`, from index `first` on: for a fork, or a cached prefix."""
        row = Row(pages, first, length)
        for page in row.pages[first:]:
            self.used += not self.refcounts[page]
            self.refcounts[page] += 1
        self.rows.add(row)
        return row

    def remove_row(self, row: Row) -> None:
        self.rows.remove(row)
        self.truncate(row, 0)

    def first_needed_page(self, length: int) -> int:
        """The index of the first page that a row needs in order to go on from `length`."""
        return 0 if self.window is None else max(length - self.window, 0) // PAGE_SIZE

    def truncate(self, row: Row, length: int) -> None:
        """Cut a row to `length` tokens, and release the pages after them.

        `length` must be 0, or a length whose `first_needed_page` the row still holds.
        """
        self.last_sharing = None
        self.take_back(row, length)

    def take_back(self, row: Row, length: int) -> None:
        """As `truncate`, for tokens of the latest steps. The keys that those steps found shared must stay."""
        self._cut(row, cdiv(length, PAGE_SIZE), length)

    def forget_last_step(self) -> None:
        """Have the next step's metadata built from nothing, since rows have changed their pages."""
        self.last_sharing, self.last_decode = None, NO_STEP

    def remember(self, page: int) -> None:
        """Add a cached prefix's reference to `page`."""
        self._prefix_refcounts[page] += 1

    def forget(self, page: int) -> None:
        """Drop a cached prefix's reference to `page`, and free the page if that was the last reference."""
        self._prefix_refcounts[page] -= 1
        self._free_if_unused(page)

    def demand(self, rows: Sequence[Row], counts: Sequence[int]) -> Demand:
        """The new pages and the copy-on-write pages needed for row `i` to add `counts[i]` tokens."""
        refcounts, prefix_refcounts = self.refcounts, self._prefix_refcounts
        sharing, growing = [], []
        for row, count in zip(rows, counts, strict=True):
            room = -row.length % PAGE_SIZE
            if room and refcounts[last := row.pages[-1]] + prefix_refcounts[last] > 1:
                sharing.append(row)
            if count > room:
                growing.append((row, cdiv(count - room, PAGE_SIZE)))

        # If all of a page's holders write, the longest keeps the page and the others copy it. The longest
        # writes past the others' tokens, so those are intact if the step is undone.
        copying, left, for_prefixes = [], Counter[int](), 0
        for row in sorted(sharing, key=lambda row: row.length):
            page = row.pages[-1]
            left[page] += 1
            if left[page] < refcounts[page] or prefix_refcounts[page]:
                copying.append(row)
                for_prefixes += left[page] == refcounts[page]
        needed = len(copying) + sum(count for _, count in growing)
        return Demand(copying, growing, needed, needed - for_prefixes)

    def reserve(self, demand: Demand) -> Moves:
        """Allocate the pages of `demand` to its rows. Returns the copy-on-write moves for the pool to make.

        The original of a copied page stays held until `commit`, so that the step can be undone.
        """
        moves = []
        for row in demand.copying:
            moves.append((row.pages[-1], self.allocate()))
            row.pages[-1] = moves[-1][1]
        for row, count in demand.growing:
            row.pages.extend([self.allocate() for _ in range(count)])
        return moves

    def commit(self, rows: Sequence[Row], counts: Sequence[int], moves: Moves) -> None:
        """End a step: release the originals of copied pages, advance the lengths, and slide the windows."""
        self.release([original for original, _ in moves])
        for row, count in zip(rows, counts, strict=True):
            row.length += count
        if self.window is not None:
            for row, count in zip(rows, counts, strict=True):
                self.slide(row, row.length - count)

    def slide(self, row: Row, length: int) -> None:
        """Release the row's pages that have left the window, except those needed to go back to `length`."""
        if len(row.pages) - self.window_pages > row.first:
            first = min(len(row.pages) - self.window_pages, self.first_needed_page(length))
            self.release(row.pages[row.first : first])
            row.first = first

    def empty_rows(self) -> None:
        for row in self.rows:
            self.truncate(row, 0)

    def recount(
        self, rows: Iterable[Row], held: Iterable[int], remembered: Iterable[int], capacity: int
    ) -> None:
        """Rebuild the refcounts and the free list of `capacity` pages from all references to them.

        The references are the `rows`, the pages `held` by an open step, and the pages `remembered` by
        prefixes.
        """
        self.rows = set(rows)
        self.forget_last_step()
        refcounts, prefix_refcounts = array("i", [0]) * capacity, [0] * capacity
        for page in chain(held, *(row.pages[row.first :] for row in self.rows)):
            refcounts[page] += 1
        for page in remembered:
            prefix_refcounts[page] += 1
        self.refcounts, self._prefix_refcounts, self.used = (
            refcounts,
            prefix_refcounts,
            capacity - refcounts.count(0),
        )
        self._free = [page for page in range(capacity) if not (refcounts[page] or prefix_refcounts[page])]

    def grow(self, capacity: int) -> None:
        """Add free pages up to `capacity`."""
        added = range(self.capacity, capacity)
        self._free += added  # above every page in the heap, so it stays one
        self.refcounts.extend([0] * len(added))
        self._prefix_refcounts += [0] * len(added)

    def compaction(self, capacity: int) -> Moves:
        """The (from, to) moves that bring every used page below `capacity`, so that the pool can shrink."""
        taken = [
            page
            for page in range(capacity, self.capacity)
            if self.refcounts[page] or self._prefix_refcounts[page]
        ]
        return list(zip(taken, heapq.nsmallest(len(taken), self._free), strict=True))

    def renumber(self, moves: Moves) -> None:
        """Point the rows at their pages' new places after `moves`. The caller must then `recount`."""
        moved = dict(moves)
        for row in self.rows if moves else ():
            row.pages = array("i", [moved.get(page, page) for page in row.pages])

    def check(self, remembered: Iterable[int]) -> None:
        """For tests, between steps: assert that the refcounts and the free list agree with all references.

        `remembered` lists the pages that prefixes hold.
        """
        for row in self.rows:
            assert len(row.pages) == len(self.positions(row)), "a row's pages do not fit its length"
            assert row.first <= self.first_needed_page(row.length), "a row gave back a page that it needs"
        places = {
            place
            for row in self.rows
            for place in zip(row.pages[row.first :], self.positions(row)[row.first :], strict=True)
        }
        held = Counter(page for row in self.rows for page in row.pages[row.first :])
        prefix_refcounts = Counter(remembered)
        assert len(places) == len(held) == self.used, "a page is at two positions, or miscounted"
        assert held == Counter(dict(enumerate(self.refcounts))), "refcounts are miscounted"
        assert prefix_refcounts == Counter(dict(enumerate(self._prefix_refcounts))), "prefixes are miscounted"
        assert sorted([*self._free, *(held | prefix_refcounts)]) == list(range(self.capacity)), (
            "a page is lost, or free and taken"
        )

    def allocate(self) -> int:
        """Allocate the lowest free page to one row."""
        page = heapq.heappop(self._free)
        self.refcounts[page] = 1
        self.used += 1
        return page

    def release(self, pages: Iterable[int]) -> None:
        """Drop one row's reference to each of `pages`, and free those that have no reference left."""
        for page in pages:
            self.refcounts[page] -= 1
            self.used -= not self.refcounts[page]
            self._free_if_unused(page)

    def _cut(self, row: Row, kept: int, length: int) -> None:
        """Leave a row with its first `kept` entries, and `length` tokens."""
        self.last_decode = NO_STEP
        self.release(row.pages[max(kept, row.first) :])
        del row.pages[kept:]
        row.first, row.length = min(row.first, kept), length

    def _free_if_unused(self, page: int) -> None:
        if not (self.refcounts[page] or self._prefix_refcounts[page]):
            heapq.heappush(self._free, page)
