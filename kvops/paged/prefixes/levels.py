"""Which prefixes stay on the device, which move to the host, and which go: the least recently used first."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, takewhile

import torch

from kvops.paged.host.pages import IN, OUT, HostPages, Move
from kvops.paged.prefixes.tree import Node, descendants, path_from
from kvops.paged.table import Moves, PageTable

# Once the device has had to evict, its oldest pages are copied out before their turn, so that no step waits
# for them. They may take this share of the host's memory.
AHEAD = 1 / 16


class Levels:
    """The trie's nodes in their order of eviction, and their references to the pages of `tables` and `host`.

    In each order a node comes before its parent, so the first is a leaf of that level.
    """

    def __init__(self, root: Node, tables: Sequence[PageTable]) -> None:
        self._root, self._tables, self.host = root, tables, HostPages()
        self._on_device: OrderedDict[Node, None] = OrderedDict()
        self._on_host: OrderedDict[Node, None] = OrderedDict()
        self._aside: dict[Node, None] = {}  # being filled, so in neither order. Parents come first
        self._on_both: dict[Node, None] = {}  # used since they were stored, so the host can spare their pages
        self._unsent: dict[tuple[Node, int], Move] = {}  # stored pages whose copies are not yet queued
        self._ahead = 0  # bytes that can be evicted before more are copied ahead

    def __iter__(self) -> Iterator[Node]:
        """Every node, from the next to go to the last."""
        return chain(self._on_host, self._on_device, reversed(self._aside))

    @property
    def has_host_pages(self) -> bool:
        return self.host.nbytes > 0

    def touch(self, nodes: Iterable[Node]) -> None:
        """Mark `nodes`, which come before their parents and include them, as the most recently used."""
        for node in nodes:
            self._on_host.pop(node, None)
            order = self._on_device if node.on_device else self._on_host
            order[node] = None
            order.move_to_end(node)
            if node.stored and node.on_device:
                self._on_both[node] = None

    def set_aside(self, nodes: Iterable[Node]) -> None:
        """Evict none of `nodes` until `put_back`. They come after their parents, and include them."""
        for node in nodes:
            self._aside[node] = None
            for order in (self._on_device, self._on_host, self._on_both):
                order.pop(node, None)

    def put_back(self) -> None:
        self.touch(reversed(self._aside))
        self._aside = {}

    def hold(self, node: Node, t: int, page: int) -> None:
        """Give `node` a reference to a `page` of table `t`."""
        node.pages[t], node.held[t] = page, True
        self._tables[t].remember(page)

    def discard(self, node: Node, t: int) -> None:
        """Take the page of table `t` from `node`, on both levels."""
        self._release(node, t)
        if t in node.stored:
            self.host.free(t, node.stored.pop(t))

    def evict(self, enough: Callable[[], bool]) -> None:
        """Take the least recently used nodes off the device until `enough()`. Those in use go last."""
        spared: set[Node] = set()
        while self._on_device and not enough():
            node = next(iter(self._on_device))
            if node not in spared and self._in_use(node):
                spared.update(path_from(node))
                self.touch(path_from(node))
            else:
                self._move_out(node)
        self._send()

    def evict_unused(self, enough: Callable[[], bool]) -> None:
        """As `evict`, but it never takes a node that a sequence is using."""
        spared: set[Node | None] = set()
        for node in list(self._on_device):
            if node in spared or self._in_use(node):
                spared.add(node.parent)
            elif enough():
                break
            else:
                self._move_out(node)
        self._send()

    def bring_in(self, wanted: Sequence[tuple[Node, int]]) -> None:
        """Queue the copies that give each (node, table) its stored page back. The tables have free pages."""
        moves = [Move(t, self._tables[t].allocate(), node.stored[t]) for node, t in wanted]
        self.host.copy(moves, IN)
        for (node, t), move in zip(wanted, moves, strict=True):
            self.hold(node, t, move.page)
            self._tables[t].release([move.page])

    def place_on_host(self, t: int) -> int | None:
        """An offset for a page of table `t`, at the cost of older ones. None if there is no room even so.

        Pages that the device also has go first, since copying one again is cheaper than computing another.
        """
        while (offset := self.host.allocate(t)) is None and self.host.page_bytes(t) <= self.host.capacity:
            if self._on_both:
                node, _ = self._on_both.popitem()
                for table in [table for table in node.stored if node.held[table]]:
                    self.host.free(table, node.stored.pop(table))
            elif self._on_host:
                self._drop(next(iter(self._on_host)))
            else:
                break
        return offset

    def forget(self) -> None:
        """Drop every prefix, on both levels."""
        for node in list(self):
            self._drop(node)

    def pages_in(self, table: PageTable) -> list[int]:
        """The pages of `table` that prefixes hold, once for each reference."""
        t = self._tables.index(table)
        return [node.pages[t] for node in self if node.held[t]]

    def renumber(self, table: PageTable, moves: Moves) -> None:
        """Follow a compaction of `table`, which moved each (from, to) pair of pages."""
        t, moved = self._tables.index(table), dict(moves)
        for node in self:
            node.pages[t] = moved.get(node.pages[t], node.pages[t])

    def rebuild(self, is_whole: Callable[[Node], bool]) -> None:
        """After an interrupted change: rebuild the orders and the host's allocator from the trie.

        A page whose copy was never queued is lost, and with it each node that then fails `is_whole`.
        """
        for (node, t), move in self._unsent.items():
            if node.stored.get(t) == move.offset:
                del node.stored[t]
        for node in [x for x in descendants(self._root) if not is_whole(x)]:
            assert node.parent is not None
            del node.parent.children[node.tokens]
        nodes, last_use = descendants(self._root), {node: i for i, node in enumerate(self)}
        for node in reversed(nodes):  # children first
            children = node.children.values()
            node.on_device = True in node.held or any(child.on_device for child in children)
            last_use[node] = max([last_use.get(node, len(last_use)), *map(last_use.__getitem__, children)])
        self._on_device, self._on_host = OrderedDict(), OrderedDict()
        self._aside, self._on_both, self._unsent = {}, {}, {}
        self.touch(sorted(reversed(nodes), key=last_use.__getitem__))
        self.host.recount(self._stored())

    def check(self) -> None:
        """Assert that the orders, the trie, the host and every table agree."""
        seen: set[Node] = set()
        for node in self:
            assert node.parent is not None and node.parent.children[node.tokens] is node, (
                "a prefix is cut off"
            )
            assert seen.issuperset(node.children.values()), "a prefix would be evicted before its extension"
            assert node.on_device == (node in self._on_device) >= (True in node.held), "a level is wrong"
            seen.add(node)
        assert seen.issuperset(self._root.children.values()), "a prefix would never be evicted"
        assert not (self._aside or self._unsent), "a change was left unfinished"
        self.host.check(self._stored())
        for table in self._tables:
            table.check(self.pages_in(table))

    def _stored(self) -> Iterator[tuple[int, int]]:
        return chain.from_iterable(node.stored.items() for node in self)

    def _in_use(self, node: Node) -> bool:
        """Whether a live sequence shares one of the node's pages, which eviction would then not free."""
        pages = zip(self._tables, node.pages.values(), node.held, strict=True)
        return any(held and table.refcounts[page] for table, page, held in pages)

    def _bytes_held(self, node: Node) -> int:
        return sum(self.host.page_bytes(t) for t, held in enumerate(node.held) if held)

    def _move_out(self, node: Node) -> None:
        """Move a leaf of the device's level to the host, or with no room there drop it and its children."""
        self._on_both.pop(node, None)
        if self.host.capacity and self._store(node) and (node.stored or node.children):
            self._ahead -= self._bytes_held(node)
            for t in range(len(self._tables)):
                self._release(node, t)
            node.on_device, self._on_host[node] = False, None
            del self._on_device[node]
        else:
            for each in reversed([node, *descendants(node)]):
                self._drop(each)

    def _store(self, node: Node) -> bool:
        """Find a place for each of the node's pages that the host lacks. Returns whether all have one."""
        for t in [t for t, held in enumerate(node.held) if held and t not in node.stored]:
            if (offset := self.place_on_host(t)) is None:
                return False
            self._unsent[node, t] = Move(t, node.pages[t], offset)
            node.stored[t] = offset
        return True

    def _send(self) -> None:
        """Queue the copies of the pages that were just evicted, and then of those that will be next."""
        self._queue_unsent()
        if self._ahead < 0:
            room = int(AHEAD * self.host.capacity)
            self._ahead = room // 2
            for node in takewhile(lambda node: not self._in_use(node), self._on_device):
                if (room := room - self._bytes_held(node)) < 0:
                    break
                self._on_both.pop(node, None)
                self._store(node)
            self._queue_unsent()

    def _queue_unsent(self) -> None:
        """If the device is too full even to launch a copy, the evicted pages' prefixes are dropped."""
        unsent = {key: x for key, x in self._unsent.items() if key[0].stored.get(x.table) == x.offset}
        try:
            self.host.copy(list(unsent.values()), OUT)
        except torch.OutOfMemoryError:
            for node, t in unsent:
                if node.on_device and t in node.stored:
                    self.host.free(t, node.stored.pop(t))
                for each in reversed([node, *descendants(node)]) if node in self._on_host else ():
                    self._drop(each)
        self._unsent = {}

    def _release(self, node: Node, t: int) -> None:
        if node.held[t]:
            node.held[t] = False
            self._tables[t].forget(node.pages[t])

    def _drop(self, leaf: Node) -> None:
        """Remove a leaf from the trie, and release its pages on both levels."""
        assert leaf.parent is not None
        del leaf.parent.children[leaf.tokens]
        for order in (self._on_device, self._on_host, self._on_both):
            order.pop(leaf, None)
        for t in range(len(self._tables)):
            self.discard(leaf, t)
