"""Finding the keys that several of a step's sequences share, so that attention reads them once.

Sorted by their page numbers, the sequences below any prefix are neighbours. So the prefixes that
neighbours have in common give the whole tree, in whatever order the sequences came.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import count, groupby, pairwise
from typing import NamedTuple

from kvops.paged.table import Row
from kvops.pages import PAGE_SIZE

LEAST_SHARED = 64  # keys; fewer are cheaper to read again than to merge
MAX_DEPTH = 6  # shared spans above a query; the merge visits them one after another
ENTRY_BYTES = 4


class Shared(NamedTuple):
    """The sorted sequences from `first` up to `last` all see the keys from `start` up to `stop`."""

    first: int
    last: int
    start: int
    stop: int
    parent: int  # an earlier one, which stops where this starts; or -1


def find_shared(rows: Sequence[Row], oldest: Sequence[int]) -> tuple[list[int], list[Shared]]:
    """The rows' sorted order, and what they share. All of a row's queries see from its `oldest` key on."""
    pages = [row.pages.tobytes() for row in rows]
    order = sorted(range(len(rows)), key=pages.__getitem__)
    common = [PAGE_SIZE * each for each in _common_pages([pages[i] for i in order])]
    oldest = [oldest[i] for i in order]
    gains = [keys - max(pair) for keys, pair in zip(common, pairwise(oldest), strict=True)]
    trees = (_tree(common, gains, oldest, LEAST_SHARED << doublings) for doublings in count())
    return order, next(tree for tree in trees if tree is not None)


def _common_pages(tables: Sequence[bytes]) -> list[int]:
    """How many pages each has in common with the next."""
    found, pages = [], 0
    for a, b in pairwise(tables):
        end = pages * ENTRY_BYTES  # siblings part at one page, so the last answer is a good guess
        if a[end : end + ENTRY_BYTES] == b[end : end + ENTRY_BYTES] or not b.startswith(a[:end]):
            ends = range(ENTRY_BYTES, len(a) + 1, ENTRY_BYTES)
            pages = bisect_left(ends, True, key=lambda end: not b.startswith(a[:end]))
        found.append(pages)
    return found


def _tree(common: list[int], gains: list[int], oldest: list[int], least: int) -> list[Shared] | None:
    """Level by level, the prefixes that add at least `least` keys to their parent. None if it is too deep.

    `common` and `gains` are for each row and the next: the keys that they share, and those that both see.
    """
    found: list[Shared] = []
    level = [(0, len(oldest), 0, -1)]  # rows from and up to, the keys that are dealt with, their span
    for _ in range(MAX_DEPTH + 1):
        below = []
        for first, last, covered, parent in level:
            pairs = zip(common[first : last - 1], gains[first : last - 1], strict=True)
            for joined, run in groupby([keys - covered >= least <= gain for keys, gain in pairs]):
                end = first + len(list(run))
                if joined:
                    start, stop = max(covered, *oldest[first : end + 1]), min(common[first:end])
                    if start < stop:  # or some window has passed it, and only smaller groups can share
                        found.append(Shared(first, end + 1, start, stop, parent))
                    below.append((first, end + 1, stop, len(found) - 1 if start < stop else parent))
                first = end
        if not below:
            return found
        level = below
    return None
