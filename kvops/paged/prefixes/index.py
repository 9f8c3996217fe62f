"""Remembering prefixes in the trie, and matching them.

Recurrent state is known only where a checkpoint was taken, so a match backs off to the last node with one.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile

from kvops.formats.descriptor import ROLLBACK
from kvops.formats.pages import PAGE_SIZE
from kvops.paged.four_bits.tables import EXACT, ROUNDED, ExactTable
from kvops.paged.prefixes.levels import Levels
from kvops.paged.prefixes.tree import Node, keys_of, path_from
from kvops.paged.slots import SlotTable
from kvops.paged.table import PageTable, Row

MayEndAt = Callable[[int], bool]  # whether a sequence may start from a prefix of that length


class PrefixIndex:
    """The remembered prefixes of one cache. A node has a page in each of `tables`, on one of the `levels`."""

    def __init__(self, tables: Sequence[PageTable]) -> None:
        self._tables = tables
        self._paged = sum(not isinstance(table, SlotTable) for table in tables)  # any slots come after these
        self._unwindowed = [t for t, table in enumerate(tables[: self._paged]) if table.window is None]
        self._rounds = isinstance(tables[EXACT], ExactTable)
        self.root = Node(None, b"", 0)
        self.levels = Levels(self.root, tables)

    def remember(self, tokens: array[int], rows: Sequence[Row], exactly: bool = False) -> None:
        """Add the whole pages of `tokens` to the trie. `rows` are the sequence's, one for each table.

        With `exactly`, also add a partial last page, and a checkpoint of any recurrent state.
        """
        node = self.root
        for i, key in enumerate(keys_of(tokens, with_rest=exactly)):
            if key not in node.children:
                Node(node, key, len(rows)).link()
            node = node.children[key]
            node.on_device = True
            for t, row in enumerate(rows[: self._paged]) if False in node.held else ():
                if not node.held[t]:
                    node.pages[t], is_held = self._tables[t].page_at(row, i)
                    if is_held:
                        self.levels.hold(node, t, node.pages[t])
            self.keep_one_form(node)
        if exactly and tokens and self._paged < len(rows) and not node.held[self._paged]:
            self.levels.hold(node, self._paged, rows[-1].pages[0])
        self.levels.touch(path_from(node))

    def keep_one_form(self, node: Node) -> None:
        """In 4 bits: a node that has its page rounded does not keep it exact too."""
        if self._rounds and node.has(EXACT) and node.has(ROUNDED):
            self.levels.discard(node, EXACT)

    def match(self, tokens: array[int], may_end_at: MayEndAt) -> list[Row]:
        """New rows, one for each table, that hold the longest usable prefix of `tokens` on the device.

        The last token is always left out, so that the caller has a token to compute logits from.
        """
        path = self._whole_pages(tokens)
        if self.levels.has_host_pages:
            path = list(
                takewhile(lambda x: all(x.held[t] or t not in x.stored for t in self._unwindowed), path)
            )
        usable = (x for x in self._usable(tokens, path, may_end_at) if not self._on_host_alone(*x))
        path, length = next(usable, ([], 0))
        self.levels.touch(reversed(path))
        rows = []
        for t, table in enumerate(self._tables):
            nodes = path if t < self._paged else path[-1:]
            pages = [node.pages[t] for node in nodes if node.held[t] or table.window is not None]
            rows.append(table.add_row(pages, table.first_needed_page(length - ROLLBACK), length))
        return rows

    def to_bring_in(
        self, tokens: array[int], may_end_at: MayEndAt
    ) -> tuple[list[Node], list[tuple[Node, int]]]:
        """The longest usable prefix on either level, and its (node, table) pages that the device lacks."""
        if not self.levels.has_host_pages:
            return [], []
        path, length = next(self._usable(tokens, self._whole_pages(tokens), may_end_at), ([], 0))
        return path, self._on_host_alone(path, length)

    def cached_length(self, tokens: array[int]) -> int:
        """How many leading `tokens` lie in cached whole pages, even if no sequence can resume there."""
        return len(self._whole_pages(tokens)) * PAGE_SIZE

    def is_whole(self, node: Node) -> bool:
        """Whether `node` has a page in each table that every longer prefix needs."""
        if not self._rounds:
            return all(map(node.has, self._unwindowed))
        if node.parent is None or node.parent.parent is None:  # a first page is never rounded
            return node.has(EXACT) and not node.has(ROUNDED)
        may_be_rounded = node.parent.has(ROUNDED) or node.parent.parent is self.root
        return may_be_rounded if node.has(ROUNDED) else node.has(EXACT)

    def rebuild(self) -> None:
        """Recover from an interrupted change."""
        self.levels.rebuild(self.is_whole)

    def check(self) -> None:
        """Assert that the index and every table are consistent."""
        self.levels.check()
        assert all(map(self.is_whole, self.levels)), "a prefix lacks a page"

    def _whole_pages(self, tokens: array[int]) -> list[Node]:
        """The nodes that match the leading whole pages of `tokens`, from the root down."""
        node, path = self.root, []
        for key in keys_of(tokens):
            if key not in node.children:
                break
            path.append(node := node.children[key])
        return path

    def _usable(
        self, tokens: array[int], path: list[Node], may_end_at: MayEndAt
    ) -> Iterator[tuple[list[Node], int]]:
        """The prefixes along `path` from which a sequence can go on, as (nodes, length), longest first."""
        for nodes, length in self._prefixes_along(tokens, path):
            if may_end_at(length) and all(node.has(t) for node, t in self._needed_at_end(nodes, length)):
                yield nodes, length

    def _prefixes_along(self, tokens: array[int], path: list[Node]) -> Iterator[tuple[list[Node], int]]:
        """Each cached prefix of `tokens` that leaves a token out, as (nodes, length), longest first."""
        while True:
            node, length = path[-1] if path else self.root, len(path) * PAGE_SIZE
            most = min(length + PAGE_SIZE, len(tokens)) - 1 if node.has_short_child else length
            for end in range(most, length, -1):
                if leaf := node.children.get(tokens[length:end].tobytes()):
                    yield [*path, leaf], end
            if not path:
                return
            if length < len(tokens) or self._paged == len(self._tables):  # a state cannot drop a token
                yield path, min(length, len(tokens) - 1)
            path.pop()

    def _needed_at_end(self, path: list[Node], length: int) -> Iterator[tuple[Node, int]]:
        """The (node, table) of any recurrent state's checkpoint, and of each window's pages at `length`."""
        yield from ((path[-1], t) for t in range(self._paged, len(self._tables)))
        for t, table in enumerate(self._tables):
            if table.window is not None:
                yield from (
                    (node, t) for node in reversed(path[table.first_needed_page(length - ROLLBACK) :])
                )

    def _on_host_alone(self, path: list[Node], length: int) -> list[tuple[Node, int]]:
        """The (node, table) pages that a sequence would take from this prefix, and the device lacks."""
        if not (path and self.levels.has_host_pages):
            return []
        needed = [(node, t) for t in self._unwindowed for node in path if t in node.stored]
        return [(node, t) for node, t in (*needed, *self._needed_at_end(path, length)) if not node.held[t]]
