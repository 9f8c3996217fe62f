"""The pages that a cache keeps in host memory, and their copies in flight.

A page lies there in one piece, layer after layer. Each direction has its own lane, so both run at once. One
rule orders them and the steps: whatever touches a page first waits for the copies that touch it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch

from kvops.formats.layout import VECTOR_BYTES
from kvops.memory.host import HostMemory
from kvops.ops.pages.copy_pages import move_pages
from kvops.paged.host.extents import Extents
from kvops.paged.host.lanes import Lane
from kvops.paged.pool import Pool
from kvops.upload import upload

IN, OUT = False, True  # the direction of a copy, seen from the device


class Move(NamedTuple):
    """A page of the device, and its place in host memory."""

    table: int
    page: int
    offset: int


class Copy(NamedTuple):
    """Some pages of one table, in flight."""

    direction: bool
    event: Any
    table: int
    pages: frozenset[int]
    offsets: frozenset[int]


def copy_between(pool: Pool, flat: torch.Tensor, moves: Sequence[Move], direction: bool) -> None:
    """Queue one launch that copies pages between a pool and `flat`, bytes that its device can reach."""
    pages, places = upload([(x.page, x.offset // VECTOR_BYTES) for x in moves], pool.device).T
    layers = [layer.buffer.tensor for layer in pool.layers]
    # A page may start at any vector, so these views' "pages" overlap.
    count = (len(flat) - pool.page_bytes) // VECTOR_BYTES + 1
    starts = accumulate((x.shape[1] for x in layers), initial=0)
    views = [flat.as_strided((count, x.shape[1]), (VECTOR_BYTES, 1), next(starts)) for x in layers]
    if direction == OUT:
        move_pages(views, layers, places, pages)
    else:
        move_pages(layers, views, pages, places)
    for layer in pool.layers:
        layer.buffer.hold_for_stream()


class HostPages:
    """The host's side of `pools`, in `memory`. With none, it has room for no page."""

    def __init__(self, memory: HostMemory | None = None, pools: Sequence[Pool] = ()) -> None:
        self.memory, self._pools = memory, pools
        self._extents = Extents(0 if memory is None else len(memory.tensor))
        self._lanes = [Lane(pools[0].device) for _ in (IN, OUT)] if memory and pools else []
        self._in_flight: list[Copy] = []  # those that the steps have not waited for
        self._has_freed = False  # bytes that a copy to the device may still be reading
        if memory and pools:
            memory.pin_for(pools[0].device)

    @property
    def capacity(self) -> int:
        return self._extents.size

    @property
    def nbytes(self) -> int:
        return self._extents.nbytes

    def page_bytes(self, table: int) -> int:
        return self._pools[table].page_bytes

    def limit(self, capacity: int) -> None:
        """Put no further page past the first `capacity` bytes."""
        self._extents.size = min(self.capacity, capacity)

    def allocate(self, table: int) -> int | None:
        """The offset of a place for one of the table's pages, or None. It waits for that to be pinned."""
        nbytes = self.page_bytes(table)
        if self.memory is None or (offset := self._extents.allocate(nbytes)) is None:
            return None
        if (usable := self.memory.usable(offset + nbytes)) < offset + nbytes:
            self._extents.free(offset, nbytes)
            self.limit(usable)
            return None
        return offset

    def free(self, table: int, offset: int) -> None:
        self._has_freed = True
        self._extents.free(offset, self.page_bytes(table))

    def copy(self, moves: Sequence[Move], direction: bool) -> None:
        """Queue the `moves`, as one launch for each table."""
        assert self.memory is not None or not moves
        for table in sorted({x.table for x in moves}):
            self._copy_table(table, [x for x in moves if x.table == table], direction)
        self._has_freed &= not (moves and direction == OUT)

    @property
    def is_copying(self) -> bool:
        return bool(self._in_flight)

    def wait_for(self, table: int, pages: Iterable[Iterable[int]]) -> None:
        """Make the current stream wait for the copies that touch any of the table's `pages`, by row."""
        self._in_flight = [x for x in self._in_flight if not x.event.query()]
        touched = set(chain.from_iterable(pages)) if any(x.table == table for x in self._in_flight) else ()
        for copy in [x for x in self._in_flight if x.table == table and not x.pages.isdisjoint(touched)]:
            self._lanes[copy.direction].hold_up_steps(copy.event)
            self._in_flight.remove(copy)

    def wait_for_all(self) -> None:
        """Make the current stream wait for every copy, even one that Ctrl-C kept from being noted."""
        for lane in self._lanes:
            lane.hold_up_steps()
        self._in_flight = []

    def recount(self, stored: Iterable[tuple[int, int]]) -> None:
        """Rebuild the allocator from the (table, offset) of every page that is stored."""
        self.wait_for_all()
        self._extents = self._extents_of(stored, self.capacity)

    def check(self, stored: Iterable[tuple[int, int]]) -> None:
        assert self._extents.nbytes == self._extents_of(stored, self.capacity).nbytes, (
            "host memory is miscounted"
        )

    def _extents_of(self, stored: Iterable[tuple[int, int]], size: int) -> Extents:
        return Extents(size, [(offset, self.page_bytes(table)) for table, offset in stored])

    def _copy_table(self, table: int, moves: Sequence[Move], direction: bool) -> None:
        pages, offsets = frozenset(x.page for x in moves), frozenset(x.offset for x in moves)

        def touches(other: Copy) -> bool:
            shares_page = other.table == table and not pages.isdisjoint(other.pages)
            return shares_page or (
                self._has_freed if direction == OUT else not offsets.isdisjoint(other.offsets)
            )

        assert self.memory is not None
        pool, flat = self._pools[table], self.memory.tensor
        after = [x.event for x in self._in_flight if x.direction != direction and touches(x)]
        if event := self._lanes[direction].queue(lambda: copy_between(pool, flat, moves, direction), after):
            self._in_flight.append(Copy(direction, event, table, pages, offsets))
