"""Adding a file's prefixes to a cache: the most recently used go to the device, and the next to the host."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from itertools import chain

import torch

from kvops.formats.codec import INT4
from kvops.memory.driver_memory import DEVICE_SHARE, free_bytes
from kvops.paged import layers
from kvops.paged.files.archive import Archive
from kvops.paged.files.manifest import Entry, check_layers, describe_layers, first_appends, read_chunks
from kvops.paged.files.saving import finish_copies, staging_buffer
from kvops.paged.four_bits.tables import EXACT, ROUNDED
from kvops.paged.host.pages import IN, Move, copy_between
from kvops.paged.pool import Format
from kvops.paged.prefixes.tree import Node
from kvops.paged.state import State

Chunks = list[list[Entry]]


def checked(state: State, archive: Archive) -> tuple[Sequence[Format], Chunks]:
    """The formats that the cache has or would take, and the file's entries. Raises unless they agree."""
    with archive.parsing():
        if archive.manifest["layers"] is None:  # its cache had had no step
            return (), []
    if state.is_formatted:
        formats = state.formats()
    else:
        device = state.device or torch.device("cpu")
        appends = first_appends(archive, device)
        if len(appends) != len(state.table_of):
            check_layers(archive, [{}] * len(state.table_of))
            raise ValueError(f"{archive.path} has recurrent state, which only a kvops.hf.PagedCache holds")
        dtypes = [INT4 if i in state.rounding_layers else state.dtype for i in range(len(appends))]
        formats = [
            layers.format_of(k, v, dtype, device) for (k, v), dtype in zip(appends, dtypes, strict=True)
        ]
    check_layers(archive, describe_layers(state, formats))
    return formats, read_chunks(archive, state, state.page_bytes(formats))


def load(state: State, archive: Archive, chunks: Chunks) -> None:
    """Add as many of the `checked` entries as fit. Older prefixes make room. An interruption keeps some."""
    try:
        _Loading(state, archive, chunks).run()
    except BaseException:
        state.rebuild_refcounts()
        raise


class _Loading:
    """One file on its way into a cache. `_nodes` are the entries'; a new one is linked once it has pages."""

    def __init__(self, state: State, archive: Archive, chunks: Chunks) -> None:
        self._state, self._levels, self._archive, self._chunks = state, state.prefixes.levels, archive, chunks
        self._entries, self._nodes = list(chain.from_iterable(chunks)), list[Node]()
        for entry in self._entries:
            parent = self._nodes[entry.parent] if entry.parent >= 0 else state.prefixes.root
            self._nodes.append(parent.children.get(entry.key) or Node(parent, entry.key, len(state.tables)))

    def run(self) -> None:
        self._levels.set_aside(filter(self._is_linked, self._nodes))
        on_device = self._make_room_on_device()
        buffer, first = staging_buffer(self._state, max(self._archive.sizes, default=0)), 0
        for i, chunk in enumerate(self._chunks):
            self._add_chunk(i, range(first, first := first + len(chunk)), on_device, buffer)
        finish_copies(self._state)
        self._levels.put_back()

    @staticmethod
    def _is_linked(node: Node | None) -> bool:
        return node is not None and (node.parent is None or node.parent.children.get(node.tokens) is node)

    def _lacking(self, i: int) -> list[int]:
        """The tables in which entry `i` has a page that its node lacks."""
        node = self._nodes[i]
        is_rounded = self._state.rounding_layers and node.has(ROUNDED)
        return [t for t in self._entries[i].tables if not (node.has(t) or (is_rounded and t == EXACT))]

    def _make_room_on_device(self) -> int:
        """Free pages for as many of the first entries as the device can hold. Returns how many."""
        state, count = self._state, 0
        assert state.device is not None
        held = sum(pool.nbytes for pool in state.pools)
        free = free_bytes(state.device, int(sum(self._archive.sizes) / DEVICE_SHARE))
        room = min(state.budget.max_bytes, held + int(DEVICE_SHARE * free))
        room -= sum(pool.table.used * pool.page_bytes for pool in state.pools)
        room -= sum(
            x.page_bytes
            for node in self._nodes
            for x, held in zip(state.pools, node.held, strict=True)
            if held
        )
        needs = [0] * len(state.tables)
        for lacking in map(self._lacking, range(len(self._nodes))):
            if (room := room - sum(state.pools[t].page_bytes for t in lacking)) < 0:
                break
            count, needs = count + 1, [pages + (t in lacking) for t, pages in enumerate(needs)]
        with contextlib.suppress(torch.OutOfMemoryError):  # then only the pages that are free get filled
            state.budget.find_pages(needs)
        return count

    def _add_chunk(self, chunk: int, indices: range, on_device: int, buffer: torch.Tensor) -> None:
        """Find places for a chunk's pages, copy them there, and only then give them to their nodes."""
        state, to_device = self._state, set[Node | None]()
        added = dict[Node | None, dict[int, int]]()  # by node: each table's page or offset
        for i in indices:
            node, lacking = self._nodes[i], self._lacking(i)
            has_parent = node.parent in added or self._is_linked(node.parent)
            if not has_parent or (self._is_linked(node) and not lacking):
                continue
            if i < on_device and all(state.tables[t].num_free for t in lacking):
                added[node] = {t: state.tables[t].allocate() for t in lacking}
                to_device.add(node)
            elif (offsets := self._place_on_host(lacking)) is not None:
                added[node] = offsets
        if added:
            self._copy(chunk, indices, added, to_device, buffer)
        for node in [self._nodes[i] for i in indices if self._nodes[i] in added]:
            self._give(node, added[node], node in to_device)

    def _place_on_host(self, tables: list[int]) -> dict[int, int] | None:
        """An offset for a page of each of `tables`, or None unless the host has room for all."""
        offsets = {t: offset for t in tables if (offset := self._levels.place_on_host(t)) is not None}
        if self._levels.host.capacity and len(offsets) == len(tables):
            return offsets
        for place in offsets.items():
            self._levels.host.free(*place)
        return None

    def _copy(
        self,
        chunk: int,
        indices: range,
        added: dict[Node | None, dict[int, int]],
        to_device: set[Node | None],
        buffer: torch.Tensor,
    ) -> None:
        finish_copies(self._state)
        self._archive.read(chunk, buffer.numpy().data)
        memory, end = self._levels.host.memory, 0
        for t, pool in enumerate(self._state.pools):
            moves = []
            for node in [self._nodes[i] for i in indices if t in self._entries[i].tables]:
                if (place := added.get(node, {}).get(t)) is not None and node in to_device:
                    moves.append(Move(t, place, end))
                elif place is not None and memory is not None:
                    page = buffer[end : end + pool.page_bytes]
                    memory.tensor[place : place + pool.page_bytes].numpy()[:] = page.numpy()
                end += pool.page_bytes
            if moves:
                copy_between(pool, buffer, moves, IN)

    def _give(self, node: Node, places: dict[int, int], on_device: bool) -> None:
        for t, place in places.items():
            if on_device:
                self._levels.hold(node, t, place)
                self._state.tables[t].release([place])
            else:
                node.stored[t] = place
        ancestor: Node | None = node
        while on_device and ancestor is not None and not ancestor.on_device:
            ancestor.on_device, ancestor = True, ancestor.parent
        node.link()
        self._state.prefixes.keep_one_form(node)
        self._levels.set_aside([node])
