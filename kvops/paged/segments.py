"""Splitting a sequence's queries into segments, for masks other than causal with a sliding window.

There are three: chunked attention (Llama 4), blocks that attend both ways (Gemma's images), and a draft
pass, which reads only a sequence's first page and its latest ones.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from kvops.formats.layout import cdiv
from kvops.formats.pages import PAGE_SIZE
from kvops.paged.table import PageTable, Row


class Blocks(NamedTuple):
    """Runs of a step's tokens, such as images, within which attention is bidirectional."""

    ranges: Sequence[Sequence[tuple[int, int]]]  # for each sequence, each block's (start, stop) positions
    windows_only: bool  # layers with no window stay causal


class Recent(NamedTuple):
    """In layers with no window, a sequence attends only to its first page and its latest pages.

    The first page holds the attention sinks, as in StreamingLLM. Each sequence adds one token in such a step.
    """

    pages: Sequence[int]  # for each sequence, how many latest pages: at least 1


Mask = Blocks | Recent | None


class Segment(Row):
    """A run of one sequence's queries, which attention treats as a row of its own.

    The queries start at position `length`, and see no key before `floor`. If `is_block`, they also see each
    other both ways.
    """

    __slots__ = ("floor", "is_block")

    def __init__(self, row: Row, start: int, stop: int, floor: int, is_block: bool) -> None:
        super().__init__(row.pages[: cdiv(stop - row.left_out, PAGE_SIZE)], row.first, start)
        self.floor, self.is_block, self.left_out = floor, is_block, row.left_out


def _first_and_latest(row: Row, latest: int) -> Segment:
    """A row with one query, less the pages between its first page and its `latest` last ones."""
    segment = Segment(row, row.length, row.length + 1, 0, False)
    segment.left_out += max(len(row.pages) - 1 - latest, 0) * PAGE_SIZE
    del segment.pages[1:-latest]
    return segment


def segments_of(
    table: PageTable, rows: Sequence[Row], counts: list[int], mask: Mask
) -> tuple[Sequence[Row], list[int]]:
    """The rows and query counts to attend with: the step's own, split at the edges of chunks and blocks."""
    if isinstance(mask, Recent) and table.window is None:
        return list(map(_first_and_latest, rows, mask.pages)), counts
    blocks = mask if isinstance(mask, Blocks) else None
    if blocks is not None and blocks.windows_only and table.window is None:
        blocks = None
    if blocks is None and table.chunk is None:
        return rows, counts
    segments, sizes = [], []
    for i, (row, count) in enumerate(zip(rows, counts, strict=True)):
        ranges, end = blocks.ranges[i] if blocks else (), row.length + count
        chunk = table.chunk or end
        edges = {row.length, *range(row.length // chunk * chunk + chunk, end, chunk), end}
        for start, stop in pairwise(sorted(edges.union(*ranges))):
            segments.append(Segment(row, start, stop, start // chunk * chunk, (start, stop) in ranges))
            sizes.append(stop - start)
    return segments, sizes
