"""The table of recurrent state: a row's one page is its slot. Pure Python, with no tensor in it.

A step writes to a slot in place, unless another row or a checkpoint holds it too. Then the step reads that
slot and writes a new one, so nothing is ever copied.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from kvops.formats.recurrent import MAX_RUN, NO_SLOT, PIECE_TOKENS, Piece, Pieces
from kvops.paged.table import Demand, Moves, PageTable, Row

_A_TOKEN_ON = np.array(Piece(first=1, position=1, done=1, left=-1, settled=0, source=0, target=0))


class SlotTable(PageTable):
    """A page table in which a row with any tokens holds exactly one page: its slot of recurrent state."""

    def __init__(self) -> None:
        super().__init__(None)

    def pages_for(self, length: int) -> int:
        return min(length, 1)

    def pages_to_grow(self, row: Row, tokens: int) -> int:
        """A slot that the row alone holds is updated in place."""
        return 0 if row.pages and not self.is_shared(row.pages[0]) else self.pages_for(tokens)

    def positions(self, row: Row) -> Sequence[int]:
        return range(self.pages_for(row.length))

    def spare(self, sequences: int) -> int:
        return 0

    def demand(self, rows: Sequence[Row], counts: Sequence[int]) -> Demand:
        """The slots that a step needs: one for each new row, and one for each row whose slot is shared.

        Unlike a shared page, a shared slot is kept by none of its writers, since the other rows read it in
        the same launch.
        """
        new = [(row, 1) for row in rows if not row.pages]
        moving = [row for row in rows if row.pages and self.is_shared(row.pages[0])]
        for_checkpoints = sum(self.refcounts[row.pages[0]] == 1 for row in moving)
        return Demand(moving, new, len(moving) + len(new), len(moving) + len(new) - for_checkpoints)

    def settle(self, rows: Sequence[Row], moving: dict[Row, int]) -> None:
        """Before a step: give up going back past the tokens that it may fold into the stored state.

        That is all but the last, since a pass that ran ahead may be taken back with the one before it. A row
        that is `moving` off a shared slot takes no log along.
        """
        for row in rows:
            keeps_last = row.settled < row.length and row not in moving
            row.settled = row.length - keeps_last

    def commit(self, rows: Sequence[Row], counts: Sequence[int], moves: Moves) -> None:
        super().commit(rows, counts, moves)
        for row, count in zip(rows, counts, strict=True):
            if count > MAX_RUN:
                row.settled = row.length


def describe_pieces(rows: Sequence[Row], counts: list[int], tokens: int, moving: dict[Row, int]) -> Pieces:
    """A step's metadata for recurrent layers. Row `i` adds `counts[i]` tokens, and padding fills to `tokens`.

    Each row already holds the slot that it writes. `moving` maps a row that left a shared slot to that slot,
    which the row reads.
    """
    padding = tokens - sum(counts)
    lengths, zeros, no_slots = np.array(counts + [1] * padding, np.int64), [0] * padding, [NO_SLOT] * padding
    whole = Piece(
        first=lengths.cumsum() - lengths,
        position=[row.length for row in rows] + zeros,
        done=0 * lengths,
        left=lengths,
        settled=[row.settled for row in rows] + zeros,
        source=[moving.get(row, row.pages[0]) if row.length else NO_SLOT for row in rows] + no_slots,
        target=[row.pages[0] for row in rows] + no_slots,
    )
    firsts = np.array(whole, np.int64).T
    decodes, prompts = _cut(firsts[lengths <= MAX_RUN], 1), firsts[lengths > MAX_RUN]
    later = _cut(prompts + PIECE_TOKENS * _A_TOKEN_ON, PIECE_TOKENS) if len(prompts) else prompts
    Piece(*later.T).target[:] = NO_SLOT
    data = np.concatenate([decodes, prompts, later]).ravel().astype(np.int32)
    return Pieces(data, len(decodes), len(prompts), len(later))


def _cut(firsts: np.ndarray[Any, Any], size: int) -> np.ndarray[Any, Any]:
    """The pieces of `size` tokens that cover all that `firsts` have left. Both are [pieces, fields]."""
    counts = (Piece(*firsts.T).left + size - 1) // size
    index = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    return firsts.repeat(counts, 0) + np.outer(index * size, _A_TOKEN_ON)
