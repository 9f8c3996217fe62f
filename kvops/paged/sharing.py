"""Finding the keys that several of a step's sequences share, so that attention reads them once.

Sorted by their page numbers, the sequences below any prefix are neighbours. So the prefixes that
neighbours have in common give the whole tree, in whatever order the sequences came.
"""

from itertools import count
from typing import Any, NamedTuple

import numpy as np

from kvops.formats.pages import PAGE_SIZE

LEAST_SHARED = 64  # keys; fewer are cheaper to read again than to merge
MAX_DEPTH = 6  # shared spans above a query; the merge visits them one after another

Array = np.ndarray[Any, Any]


class Tree(NamedTuple):
    """The shared prefixes of a step, as a tree for cascade attention.

    For prefix `i`, the sorted rows `first[i] <= row < last[i]` all see the keys `start[i] <= key < stop[i]`.
    """

    first: Array  # `first` to `parent` are [prefixes]
    last: Array
    start: Array
    stop: Array
    parent: Array  # the prefix that stops where this one starts, or -1
    deepest: Array  # [rows]: each row's last prefix, or -1
    shared_from: Array  # [rows]: the key where each row's first prefix starts


def find_shared(tables: list[bytes], lengths: Array, oldest: Array) -> tuple[Array, Tree]:
    """Sort two or more rows by their page numbers. Returns that order, and the tree of prefixes they share.

    `tables` has each row's int32 page numbers. `lengths` and `oldest` are [rows]: all of a row's queries see
    its keys from `oldest` up to its length.
    """
    padded = np.array(tables)
    order = padded.argsort()
    pages = padded[order].view(np.int32).reshape(len(order), -1)
    whole_pages = lengths[order] // PAGE_SIZE
    # Leading pages that each row has in common with the next, [rows - 1].
    differs = np.pad(pages[:-1] != pages[1:], ((0, 0), (0, 1)), constant_values=True)
    common = np.minimum(differs.argmax(1), np.minimum(whole_pages[:-1], whole_pages[1:]))
    trees = (_tree(common * PAGE_SIZE, oldest[order], LEAST_SHARED << doublings) for doublings in count())
    return order, next(tree for tree in trees if tree is not None)


def _tree(common: Array, oldest: Array, least: int) -> Tree | None:
    """Level by level, the prefixes that add at least `least` keys to their parent. None if it is too deep.

    `common` is the number of keys that each row has in common with the next.
    """
    floor = oldest.copy()  # for each row, the first key that is still to be shared
    deepest, shared_from = np.full(len(oldest), -1), np.zeros_like(oldest)
    prefixes = np.empty((5, 0), np.int64)
    joined = np.zeros(len(oldest) + 1, bool)  # whether a row goes with the one before it
    for _ in range(MAX_DEPTH + 1):
        joined[1:-1] = common - np.maximum(floor[:-1], floor[1:]) >= least
        if not joined.any():
            return Tree(*prefixes, deepest, shared_from)  # type: ignore[call-arg]
        # Groups of joined rows. A row that is alone is a group too, whose `stop` is 0.
        first = (~joined[:-1]).nonzero()[0]
        last = np.append(first[1:], len(oldest))
        start = np.maximum.reduceat(floor, first)
        with_next = np.where(joined[1:], np.append(common, 0), common.max())
        stop = np.minimum.reduceat(with_next, first) * (last - first > 1)
        # A group shares nothing if one row's window has passed the common keys. Its subgroups still may.
        useful = start < stop
        number = np.where(useful, prefixes.shape[1] + useful.cumsum() - 1, -1).repeat(last - first)
        prefixes = np.hstack([prefixes, np.array([first, last, start, stop, deepest[first]])[:, useful]])
        shared_from = np.where((number >= 0) & (deepest < 0), start.repeat(last - first), shared_from)
        deepest, floor = np.maximum(deepest, number), np.maximum(floor, stop.repeat(last - first))
    return None
