"""The table of recurrent state: a row's one page is its slot. Pure Python, with no tensor in it.

A step overwrites a slot in place, unless another row or a checkpoint holds it too. Then the step reads that
slot and writes a new one, so nothing is ever copied.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kvops.formats.recurrent import FOLLOWS, NO_SLOT, PIECE_TOKENS, Piece, Pieces
from kvops.paged.table import Demand, PageTable, Row


class SlotTable(PageTable):
    """A page table in which a row with any tokens holds exactly one page: its slot of recurrent state."""

    def __init__(self) -> None:
        super().__init__(None)

    def pages_for(self, length: int) -> int:
        return min(length, 1)

    def spare(self, sequences: int) -> int:
        return 0

    def is_shared(self, row: Row) -> bool:
        """Whether a fork or a checkpoint also holds the row's slot, so that it must not be overwritten."""
        return self.refcounts[row.pages[0]] + self._prefix_refcounts[row.pages[0]] > 1

    def demand(self, rows: Sequence[Row], counts: Sequence[int]) -> Demand:
        """The slots that a step needs: one for each new row, and one for each row whose slot is shared.

        Unlike a shared page, a shared slot is kept by none of its writers, since the other rows read it in
        the same launch.
        """
        new = [(row, 1) for row in rows if not row.pages]
        moving = [row for row in rows if row.pages and self.is_shared(row)]
        for_checkpoints = sum(self.refcounts[row.pages[0]] == 1 for row in moving)
        return Demand(moving, new, len(moving) + len(new), len(moving) + len(new) - for_checkpoints)


def describe_pieces(rows: Sequence[Row], counts: list[int], tokens: int, left: dict[Row, int]) -> Pieces:
    """A step's metadata for recurrent layers. Row `i` adds `counts[i]` tokens, and padding fills to `tokens`.

    Each row already holds the slot that it writes. `left` maps a row that moved off a shared slot to that old
    slot, which the row reads.
    """
    real = sum(counts)
    lengths = np.array(counts + [1] * (tokens - real), np.int64)
    padding = [NO_SLOT] * (tokens - real)
    targets = [row.pages[0] for row in rows]
    sources = [
        left.get(row, slot) if row.length else NO_SLOT for row, slot in zip(rows, targets, strict=True)
    ]
    firsts = np.array(Piece(lengths.cumsum() - lengths, lengths, sources + padding, targets + padding)).T
    decodes, prompts = firsts[lengths == 1], firsts[lengths > 1]
    later = [
        Piece(first + done, count - done, FOLLOWS, NO_SLOT)
        for first, count, _, _ in prompts.tolist()
        for done in range(PIECE_TOKENS, count, PIECE_TOKENS)
    ]
    data = np.concatenate([decodes.ravel(), prompts.ravel(), np.ravel(later)]).astype(np.int32)
    return Pieces(data, len(decodes), len(prompts), len(later))
