"""The memory policy of a PagedCache: when pools grow or shrink, and when cached prefixes are evicted."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Sequence

import torch

from kvops.formats.pages import MAX_PAGES
from kvops.interrupts import complete
from kvops.paged.host.pages import HostPages
from kvops.paged.pool import Format, Layer, Pool
from kvops.paged.prefixes.levels import Levels
from kvops.paged.table import Demand, Moves, PageTable

IDLE = 1 / 4  # a pool with more than this share free shrinks before any prefix is evicted


class Budget:
    """Keeps a cache's pools within `max_bytes` and the device's memory.

    Throughout, `needs[i]` is the number of free pages that the step needs in pool `i`.
    """

    def __init__(self, pools: Sequence[Pool], prefixes: Levels, max_bytes: int | None) -> None:
        self._pools, self._prefixes = pools, prefixes
        self.max_bytes = 2**63 if max_bytes is None else max_bytes
        self.prefix_bytes = 2**63  # from this size on, unused prefixes are evicted before a pool grows

    @property
    def host(self) -> HostPages:
        return self._prefixes.host

    def admit(self, pool: Pool, layer: Layer, format: Format) -> None:
        """Allocate a layer's pages once its first append has shown their format, if `max_bytes` allows."""
        self._check_max_bytes(self._capacity_bytes() + pool.table.capacity * format.page_bytes)
        pool.set_format(layer, format)

    def make_room(self, demands: Sequence[Demand], sequences: int) -> bool:
        """Get each table the free pages that its demand needs, or raise OutOfMemoryError.

        In order, it grows the pools, takes idle pages from other pools, evicts prefixes, and shrinks the
        other pools to the minimum. `sequences` is the step's batch size.

        Returns whether any pages were lacking. If so, the caller must work out the demands again, since
        evicting a prefix can make a copy-on-write needless.
        """
        needs = [each.pages for each in demands]
        if not (any(needs) and self._lacks_pages(needs)):
            return False
        least = [each.pages_without_prefixes for each in demands]
        live = [(pool, pool.table.used + need) for pool, need in zip(self._pools, least, strict=True)]
        self._check_max_bytes(sum(pages * pool.page_bytes for pool, pages in live))
        if (most := max(pages for _, pages in live)) > MAX_PAGES:
            raise torch.OutOfMemoryError(
                f"this step needs {most} pages: a PagedCache has at most {MAX_PAGES}"
            )

        spare = [pool.table.spare(sequences) for pool in self._pools]
        if self._capacity_bytes() >= self.prefix_bytes:
            self._prefixes.evict_unused(lambda: not self._lacks_pages(list(map(operator.add, needs, spare))))
        self._try_to_grow(needs, spare)
        # A prefix may hold few pages of the pool that lacks them, and many of another, which can then shrink.
        while self._lacks_pages(needs):
            self._prefixes.evict(lambda: not self._lacks_pages(needs) or bool(self._idle(needs, IDLE)))
            if not (self._lacks_pages(needs) and self._trim(needs, IDLE)):
                break
            self._try_to_grow(needs, spare)
        if self._lacks_pages(needs):  # even with every prefix evicted
            self._trim(least, 0)
            self._grow(least, None)
        return True

    def find_pages(self, needs: Sequence[int]) -> None:
        """`make_room` for pages that belong to no step."""
        self.make_room([Demand([], [], pages, pages) for pages in needs], 0)
        if self._lacks_pages(needs):
            raise torch.OutOfMemoryError(
                f"a PagedCache has no room for more pages: max_bytes is {self.max_bytes}"
            )

    def release(self, keeps_prefixes: bool) -> None:
        """Shrink each pool to the pages of live sequences. If it `keeps_prefixes`, those move to the host."""
        if not keeps_prefixes:
            self._prefixes.forget()
        self._prefixes.evict(lambda: False)
        for pool in self._pools:
            self._shrink(pool, pool.table.used)

    def _check_max_bytes(self, nbytes: int) -> None:
        if nbytes > self.max_bytes:
            raise torch.OutOfMemoryError(
                f"with this step, a PagedCache's live sequences need at least {nbytes} bytes of pages, "
                f"but max_bytes is {self.max_bytes}: free some, or step fewer tokens"
            )

    def _capacity_bytes(self) -> int:
        return sum(pool.table.capacity * pool.page_bytes for pool in self._pools)

    def _lacks_pages(self, needs: Sequence[int]) -> bool:
        """Whether any pool has fewer free pages than it needs."""
        return any(pool.table.num_free < need for pool, need in zip(self._pools, needs, strict=True))

    def _try_to_grow(self, needs: Sequence[int], spare: Sequence[int]) -> None:
        """Grow with headroom, or if the device lacks the memory, without. If that fails too, do not raise."""
        for headroom in (spare, None):
            with contextlib.suppress(torch.OutOfMemoryError):
                return self._grow(needs, headroom)

    def _grow(self, needs: Sequence[int], spare: Sequence[int] | None) -> None:
        """Grow the pools for `needs` within `max_bytes`. Unless `spare` is None, add headroom too.

        `spare` is the least headroom to ask for, in pages.
        """
        lacking = [max(need - pool.table.num_free, 0) for pool, need in zip(self._pools, needs, strict=True)]
        left = max(self.max_bytes - self._capacity_bytes(), 0)  # the limit may have been lowered
        beyond_needs = left - sum(
            pages * pool.page_bytes for pool, pages in zip(self._pools, lacking, strict=True)
        )
        for i, (pool, pages) in enumerate(zip(self._pools, lacking, strict=True)):
            capacity = pool.table.capacity
            if pages and pool.page_bytes:  # in the first step, pages have no size yet
                # Each pool leaves the others their share of what remains.
                affordable = max(beyond_needs, 0) // (len(self._pools) * pool.page_bytes)
                if spare is not None:
                    pages += min(max(pool.headroom(capacity + pages), spare[i]), affordable)
                pages = min(pages, left // pool.page_bytes, MAX_PAGES - capacity)
                left -= pages * pool.page_bytes
            if pages:
                if not pool.grows_in_place(capacity + pages):
                    self.host.wait_for_all()
                pool.grow(capacity + pages)

    def _idle(self, needs: Sequence[int], share: float) -> list[tuple[Pool, int]]:
        """Each pool whose unneeded free pages exceed this `share` of its capacity, and their number."""
        spare = [(pool, pool.table.num_free - need) for pool, need in zip(self._pools, needs, strict=True)]
        return [(pool, pages) for pool, pages in spare if pages > share * pool.table.capacity]

    def _trim(self, needs: Sequence[int], share: float) -> bool:
        """Shrink the pools that are `_idle`, and return whether there were any."""
        spare = self._idle(needs, share)
        for pool, pages in spare:
            self._shrink(pool, pool.table.capacity - pages)
        return bool(spare)

    def _shrink(self, pool: Pool, capacity: int) -> None:
        """Compact a pool's pages into its first `capacity`, and free the rest of its memory."""
        self.host.wait_for_all()
        moves = pool.table.compaction(capacity)
        pool.copy_pages(moves)
        complete(self._renumber, pool.table, moves, capacity)
        pool.shrink_to_table()

    def _renumber(self, table: PageTable, moves: Moves, capacity: int) -> None:
        """Point the rows and the prefixes at the pages' new places after a compaction. It can run twice."""
        table.renumber(moves)
        self._prefixes.renumber(table, moves)
        table.recount(table.rows, (), self._prefixes.pages_in(table), capacity)
