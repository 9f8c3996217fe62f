"""How recurrent state and its steps lie in memory: what the host and the kernels agree on.

A recurrent layer is one array of slots, found through a descriptor as a layer's pages are. A slot holds one
sequence's state: a convolution's last inputs, `[width - 1, channels]`, or a scan's matrices,
`[heads, value_dim, key_dim]` in fp32. No slot is cleared: a sequence's first step does not read one.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from kvops.formats.layout import VECTOR_BYTES, round_up

PIECE_TOKENS = 64
NO_SLOT, FOLLOWS = -1, -2


class Piece(NamedTuple):
    """Up to PIECE_TOKENS of one sequence's tokens in a step, as four int32."""

    first: Any  # in the step's packed tokens
    left: Any  # the sequence's tokens in this step from `first` on, later pieces' included
    source: Any  # the slot to start from. NO_SLOT is a state of zeros, and a later piece FOLLOWS
    target: Any  # the slot that gets the state after the sequence's last token, or NO_SLOT


class Pieces(NamedTuple):
    """A step's metadata for recurrent layers: its `Piece`s, and how many there are of each kind.

    `data` lists the sequences with one token (`decodes`), then the first piece of each longer sequence
    (`prompts`), then those sequences' remaining pieces (`later`). A padding token is a sequence of its own,
    with no slots.
    """

    data: np.ndarray[Any, Any]  # int32
    decodes: int
    prompts: int
    later: int

    def sequences(self) -> list[Piece]:
        """The first piece of every sequence. Its `left` is all of the sequence's tokens in this step."""
        rows = self.data.reshape(-1, len(Piece._fields))
        return [Piece(*fields) for fields in rows[: self.decodes + self.prompts].tolist()]


class StateFormat(NamedTuple):
    """The layout of one recurrent layer's slots. It mirrors `PageFormat`: to a pool, a slot is a page."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def page_bytes(self) -> int:
        return round_up(math.prod(self.shape) * self.dtype.itemsize, VECTOR_BYTES)

    @property
    def offsets(self) -> list[int]:
        """As `PageFormat.offsets`: where the slot's one array starts, then the slot's size, in bytes."""
        return [0, self.page_bytes]

    def view(self, slots: torch.Tensor) -> torch.Tensor:
        """A typed view, [slots, *shape], of a layer's raw memory, uint8 [slots, page_bytes]."""
        return slots.view(self.dtype)[:, : math.prod(self.shape)].unflatten(1, self.shape)
