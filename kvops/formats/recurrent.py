"""How recurrent state and its steps lie in memory: what the host and the kernels agree on.

A recurrent layer is one array of slots, found through a descriptor as a layer's pages are. A slot holds one
sequence's state. No slot is cleared: a sequence's first step does not read one.

A sequence's tokens in a step are a *run* if there are at most MAX_RUN, as in decoding, and else a *prompt*.
A run only adds entries to rings, in which position `p` has the place `p % size`. So it can be taken back, or
run again after an interruption. A prompt overwrites its slot.
"""

import math
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from kvops.formats.layout import VECTOR_BYTES, round_up

PIECE_TOKENS, NO_SLOT = 64, -1
MAX_RUN = 8  # a token and seven drafts
MAX_LAG = 16  # the most tokens by which a scan's stored matrices are behind their sequence
LOG_TOKENS = MAX_LAG + MAX_RUN  # so that a run overwrites no entry that its own step reads


class Piece(NamedTuple):
    """One token of a run, or up to PIECE_TOKENS of a prompt, as int32."""

    first: Any  # in the step's packed tokens
    position: Any  # of that token in its sequence
    done: Any  # the sequence's tokens in this step before that one
    left: Any  # and from that one on, later pieces' included
    settled: Any  # the sequence's tokens that will never be taken back, and so may enter a scan's matrices
    source: Any  # the slot to start from. NO_SLOT is a state of zeros
    target: Any  # the slot to write, or NO_SLOT


class Pieces(NamedTuple):
    """A step's metadata for recurrent layers: its `Piece`s, and how many there are of each kind.

    `data` lists the runs' pieces (`decodes`), then the first piece of each prompt (`prompts`), then the
    prompts' remaining pieces (`later`). A padding token is a run of its own, with no slots.
    """

    data: np.ndarray[Any, Any]  # int32
    decodes: int
    prompts: int
    later: int

    def sequences(self) -> list[Piece]:
        """The first piece of every sequence. Its `left` is all of the sequence's tokens in this step."""
        pieces = map(Piece._make, self.data.reshape(-1, len(Piece._fields)).tolist())
        return [piece for piece in pieces if not piece.done]


class ConvolutionFormat(NamedTuple):
    """A convolution's slot: a ring of its inputs, [width + MAX_RUN, channels].

    That is enough to go on from one token before the last run. Like `PageFormat`, it has `page_bytes` and
    `offsets`: to a pool, a slot is a page with one array.
    """

    width: int
    channels: int
    dtype: torch.dtype
    device: torch.device

    @property
    def ring(self) -> int:
        return self.width + MAX_RUN

    @property
    def page_bytes(self) -> int:
        return round_up(self.ring * self.channels * self.dtype.itemsize, VECTOR_BYTES)

    @property
    def offsets(self) -> list[int]:
        return [0, self.page_bytes]

    def view(self, slot: torch.Tensor) -> torch.Tensor:
        """The ring in a slot's raw memory, uint8 [page_bytes]."""
        return _typed(slot, (self.ring, self.channels), self.dtype)

    def written(self, slot: torch.Tensor, length: int) -> torch.Tensor:
        """A copy of a `slot`, with zeros for all that a sequence of `length` tokens does not read again."""
        result, kept = torch.zeros_like(slot), places(max(length - self.width, 0), length, self.ring)
        self.view(result)[kept] = self.view(slot)[kept]
        return result


class ScanSlot(NamedTuple):
    """The arrays in a scan's slot: its matrices as of an earlier token, and a log of the tokens since.

    A logged token stands for `state = exp(decay) * state + outer(update, key)`.
    """

    state: Any  # fp32 [heads, value_dim, key_dim]
    folded: Any  # int32 [heads, value_dim]: the tokens in each row of `state`. Programs share no row
    updates: Any  # fp32 [heads, LOG_TOKENS, value_dim]
    decays: Any  # fp32 [heads, LOG_TOKENS]
    keys: Any  # [key_heads, LOG_TOKENS, key_dim], as they came: a key's norm is in its update


class ScanFormat(NamedTuple):
    """A scan's slot: the arrays of a `ScanSlot`, one after another. `dtype` is that of the keys."""

    heads: int
    value_dim: int
    key_heads: int
    key_dim: int
    dtype: torch.dtype
    device: torch.device

    @property
    def page_bytes(self) -> int:
        return self.starts()[-1]

    @property
    def offsets(self) -> list[int]:
        return [0, self.page_bytes]

    def starts(self) -> list[int]:
        """The byte at which each array starts, and then the slot's size."""
        sizes = (math.prod(shape) * dtype.itemsize for shape, dtype in self._arrays())
        return [0, *accumulate(round_up(size, VECTOR_BYTES) for size in sizes)]

    def view(self, slot: torch.Tensor) -> ScanSlot:
        """The arrays in a slot's raw memory, uint8 [page_bytes]."""
        arrays = zip(self.starts(), self._arrays(), strict=False)
        return ScanSlot._make(_typed(slot[start:], *array) for start, array in arrays)

    def written(self, slot: torch.Tensor, length: int) -> torch.Tensor:
        """A copy of a `slot`, with zeros for all that a sequence of `length` tokens does not read again."""
        result = torch.zeros_like(slot)
        target, source = self.view(result), self.view(slot)
        target.state[:], target.folded[:] = source.state, source.folded
        logged = places(int(source.folded.min()), length, LOG_TOKENS)
        for to, log in zip(target[2:], source[2:], strict=True):
            to[:, logged] = log[:, logged]
        return result

    def _arrays(self) -> ScanSlot:
        """Each array's shape and type."""
        return ScanSlot(
            state=((self.heads, self.value_dim, self.key_dim), torch.float32),
            folded=((self.heads, self.value_dim), torch.int32),
            updates=((self.heads, LOG_TOKENS, self.value_dim), torch.float32),
            decays=((self.heads, LOG_TOKENS), torch.float32),
            keys=((self.key_heads, LOG_TOKENS, self.key_dim), self.dtype),
        )


StateFormat = ConvolutionFormat | ScanFormat


def places(start: int, stop: int, size: int) -> list[int]:
    """Where the positions from `start` to `stop` lie in a ring of `size`."""
    return [position % size for position in range(start, stop)]


def _typed(memory: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return memory[: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
