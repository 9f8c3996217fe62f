"""The prefix cache: a trie of pages, keyed by their tokens, with LRU eviction. It holds no tensor.

Recurrent state is known only where a checkpoint was taken, so a match backs off to the last node with one.
"""

from __future__ import annotations

from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence

from kvops.formats.descriptor import ROLLBACK
from kvops.formats.pages import PAGE_SIZE
from kvops.paged.four_bits.tables import EXACT, ROUNDED, ExactTable
from kvops.paged.slots import SlotTable
from kvops.paged.table import Moves, PageTable, Row


class Node:
    """The tokens of one page, which follow its parent's. Only a leaf may have less than a whole page.

    `pages[t]` is the node's page in table `t`, and is valid only if `held[t]`. That is False if a sliding
    window had already freed the page, or if table `t` holds recurrent state and the node has no checkpoint.
    In 4 bits a node holds either an exact page or a rounded one.
    """

    __slots__ = ("children", "has_short_child", "held", "pages", "parent", "tokens")

    def __init__(self, parent: Node | None, tokens: bytes, tables: int) -> None:
        self.parent, self.tokens = parent, tokens
        self.children: dict[bytes, Node] = {}
        self.has_short_child = False  # or has had one
        self.pages, self.held = [0] * tables, [False] * tables


def _path_from(node: Node) -> Iterator[Node]:
    """The node and its ancestors, excluding the root."""
    while node.parent is not None:
        yield node
        node = node.parent


def _pages_of(tokens: array[int], *, with_rest: bool = False) -> Iterator[bytes]:
    """The trie's keys for `tokens`: the bytes of each whole page, and `with_rest`, of a partial last page."""
    data, size = tokens.tobytes(), PAGE_SIZE * tokens.itemsize
    return (
        data[start : start + size] for start in range(0, len(data) - (0 if with_rest else size - 1), size)
    )


class PrefixIndex:
    """The remembered prefixes of one cache. Each node holds a reference to a page in each of `tables`."""

    def __init__(self, tables: Sequence[PageTable]) -> None:
        self._tables = tables
        self._paged = sum(not isinstance(table, SlotTable) for table in tables)  # any slots come after these
        self._rounds = isinstance(tables[EXACT], ExactTable)
        self._root = Node(None, b"", 0)
        # Least recently used first. A node comes before its parent, so the first is always a leaf.
        self._nodes: OrderedDict[Node, None] = OrderedDict()

    def remember(self, tokens: array[int], rows: Sequence[Row], exactly: bool = False) -> None:
        """Add the whole pages of `tokens` to the trie. `rows` are the sequence's, one for each table.

        With `exactly`, also add a partial last page, and a checkpoint of any recurrent state.
        """
        node = self._root
        for i, key in enumerate(_pages_of(tokens, with_rest=exactly)):
            if key not in node.children:
                node.has_short_child |= len(key) < PAGE_SIZE * tokens.itemsize
                node.children[key] = Node(node, key, len(rows))
            node = node.children[key]
            for t, row in enumerate(rows[: self._paged]) if False in node.held else ():
                if not node.held[t]:
                    self._attach_page(node, t, *self._tables[t].page_at(row, i))
            if self._rounds and node.held[EXACT] and node.held[ROUNDED]:
                node.held[EXACT] = False
                self._tables[EXACT].forget(node.pages[EXACT])
        if exactly and tokens and self._paged < len(rows):
            self._attach_page(node, self._paged, rows[-1].pages[0], True)
        self._touch(node)

    def match(self, tokens: array[int], may_end_at: Callable[[int], bool] = lambda length: True) -> list[Row]:
        """New rows, one for each table, that hold the longest usable remembered prefix of `tokens`.

        The last token is always left out, so that the caller has a token to compute logits from.
        """
        usable = (x for x in self._prefixes_of(tokens) if may_end_at(x[1]) and self._can_resume(*x))
        path, length = next(usable, ([], 0))
        self._touch(path[-1] if path else self._root)
        rows = []
        for t, table in enumerate(self._tables):
            nodes = path if t < self._paged else path[-1:]
            pages = [node.pages[t] for node in nodes if node.held[t] or table.window is not None]
            rows.append(table.add_row(pages, table.first_needed_page(length - ROLLBACK), length))
        return rows

    def cached_length(self, tokens: array[int]) -> int:
        """How many leading `tokens` lie in cached whole pages, even if no sequence can resume there."""
        return len(self._whole_pages(tokens)) * PAGE_SIZE

    def evict(self, enough: Callable[[], bool]) -> None:
        """Forget the least recently used nodes until `enough()`. Nodes that sequences use go last."""
        spared: set[Node] = set()
        while self._nodes and not enough():
            node = next(iter(self._nodes))
            if node not in spared and self._in_use(node):
                spared.update(_path_from(node))
                self._touch(node)
            else:
                self._drop(node)

    def evict_unused(self, enough: Callable[[], bool]) -> None:
        """As `evict`, but it never forgets a node that a sequence is using."""
        for node in list(self._nodes):
            if not node.children and not self._in_use(node):
                if enough():
                    return
                self._drop(node)

    def forget(self) -> None:
        """Evict every prefix."""
        for node in list(self._nodes):
            self._drop(node)

    def rebuild_eviction_order(self) -> None:
        """Rebuild the LRU list from the trie after an interrupted change, children before parents."""
        nodes = list(self._root.children.values())
        for node in nodes:
            nodes += node.children.values()
        last_use = {node: i for i, node in enumerate(self._nodes)}
        for node in reversed(nodes):  # children first
            last_use[node] = max(
                [last_use.get(node, len(nodes)), *map(last_use.__getitem__, node.children.values())]
            )
        self._nodes = OrderedDict.fromkeys(sorted(reversed(nodes), key=last_use.__getitem__))

    def pages_in(self, table: PageTable) -> list[int]:
        """The pages of `table` that prefixes hold, once for each reference."""
        t = self._tables.index(table)
        return [node.pages[t] for node in self._nodes if node.held[t]]

    def renumber(self, table: PageTable, moves: Moves) -> None:
        """Follow a compaction of `table`, which moved each (from, to) pair of pages."""
        t, moved = self._tables.index(table), dict(moves)
        for node in self._nodes:
            node.pages[t] = moved.get(node.pages[t], node.pages[t])

    def check(self) -> None:
        """Assert that the index and every table are consistent."""
        seen: set[Node] = set()
        for node in self._nodes:
            assert node.parent is not None and node.parent.children[node.tokens] is node, (
                "a prefix is cut off"
            )
            assert seen.issuperset(node.children.values()), "a prefix would be evicted before its extension"
            seen.add(node)
        assert seen.issuperset(self._root.children.values()), "a prefix would never be evicted"
        for table in self._tables:
            table.check(self.pages_in(table))

    def _whole_pages(self, tokens: array[int]) -> list[Node]:
        """The nodes that match the leading whole pages of `tokens`, from the root down."""
        node, path = self._root, []
        for key in _pages_of(tokens):
            if key not in node.children:
                break
            path.append(node := node.children[key])
        return path

    def _prefixes_of(self, tokens: array[int]) -> Iterator[tuple[list[Node], int]]:
        """Each cached prefix of `tokens` that leaves a token out, as (nodes, length), longest first."""
        path = self._whole_pages(tokens)
        while True:
            node, length = path[-1] if path else self._root, len(path) * PAGE_SIZE
            most = min(length + PAGE_SIZE, len(tokens)) - 1 if node.has_short_child else length
            for end in range(most, length, -1):
                if leaf := node.children.get(tokens[length:end].tobytes()):
                    yield [*path, leaf], end
            if not path:
                return
            if length < len(tokens) or self._paged == len(self._tables):  # a state cannot drop a token
                yield path, min(length, len(tokens) - 1)
            path.pop()

    def _attach_page(self, node: Node, t: int, page: int, held: bool) -> None:
        """Give `node` its `page` in table `t`, unless it has one. Only a `held` page takes a reference."""
        if not node.held[t]:
            node.pages[t], node.held[t] = page, held
            if held:
                self._tables[t].remember(page)

    def _can_resume(self, path: list[Node], length: int) -> bool:
        """Whether a sequence can continue from this prefix.

        It needs a checkpoint of any recurrent state, and every page within each sliding window at `length`.
        """
        return all(path[-1].held[self._paged :]) and all(
            node.held[t]
            for t, table in enumerate(self._tables)
            if table.window is not None
            for node in reversed(path[table.first_needed_page(length - ROLLBACK) :])
        )

    def _held_pages(self, node: Node) -> Iterator[tuple[PageTable, int]]:
        """The (table, page) pairs that `node` holds a reference to."""
        return (
            (table, page)
            for table, page, held in zip(self._tables, node.pages, node.held, strict=True)
            if held
        )

    def _in_use(self, node: Node) -> bool:
        """Whether a live sequence shares one of the node's pages, which eviction would then not free."""
        return any(table.refcounts[page] for table, page in self._held_pages(node))

    def _touch(self, node: Node) -> None:
        """Mark `node` and its ancestors as the most recently used."""
        for each in _path_from(node):
            self._nodes[each] = None
            self._nodes.move_to_end(each)

    def _drop(self, leaf: Node) -> None:
        """Remove a leaf from the trie, and release its pages."""
        assert leaf.parent is not None
        del leaf.parent.children[leaf.tokens], self._nodes[leaf]
        for table, page in self._held_pages(leaf):
            table.forget(page)
