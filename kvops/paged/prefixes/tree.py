"""The trie of remembered prefixes, keyed by each page's tokens. It holds no tensor."""

from __future__ import annotations

from array import array
from collections.abc import Iterator

from kvops.formats.pages import PAGE_SIZE

TOKEN_BYTES = array("q").itemsize
KEY_BYTES = PAGE_SIZE * TOKEN_BYTES  # of a whole page's tokens


class Node:
    """The tokens of one page, which follow its parent's. Only a leaf may have less than a whole page.

    `pages[t]` is the node's page in table `t`, and is valid only if `held[t]`. `stored[t]` is where the host
    has that page, if it does. A node has it on neither level if a sliding window had already freed the page,
    or if table `t` holds recurrent state and the node has no checkpoint. In 4 bits a node has either an exact
    page or a rounded one.

    A node that holds a page is `on_device`, and so are its ancestors.
    """

    __slots__ = ("children", "has_short_child", "held", "on_device", "pages", "parent", "stored", "tokens")

    def __init__(self, parent: Node | None, tokens: bytes, tables: int) -> None:
        self.parent, self.tokens = parent, tokens
        self.children: dict[bytes, Node] = {}
        self.has_short_child = False  # or has had one
        # The garbage collector skips these types. Lists would bring on its full collections sooner.
        self.pages, self.held = dict.fromkeys(range(tables), 0), bytearray(tables)
        self.stored: dict[int, int] = {}
        self.on_device = False

    def has(self, t: int) -> bool:
        """Whether either level has its page of table `t`."""
        return bool(self.held[t]) or t in self.stored

    def link(self) -> None:
        """Become a child of `parent`."""
        assert self.parent is not None
        self.parent.has_short_child |= len(self.tokens) < KEY_BYTES
        self.parent.children[self.tokens] = self


def path_from(node: Node) -> Iterator[Node]:
    """The node and its ancestors, excluding the root."""
    while node.parent is not None:
        yield node
        node = node.parent


def descendants(node: Node) -> list[Node]:
    """All the nodes below `node`, each before its children."""
    nodes = list(node.children.values())
    for each in nodes:
        nodes += each.children.values()
    return nodes


def keys_of(tokens: array[int], *, with_rest: bool = False) -> Iterator[bytes]:
    """The trie's keys for `tokens`: the bytes of each whole page, and `with_rest`, of a partial last page."""
    data = tokens.tobytes()
    starts = range(0, len(data) - (0 if with_rest else KEY_BYTES - 1), KEY_BYTES)
    return (data[start : start + KEY_BYTES] for start in starts)
