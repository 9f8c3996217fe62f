"""Device functions that the convolution and scan kernels share, to find their sequences and states.

A *piece* is up to PIECE_TOKENS of one sequence's tokens in a step, and a *slot* holds one sequence's
recurrent state. Both are found through the layer's descriptor, a small device tensor of addresses.
"""

import triton.language as tl

from kvops.formats import recurrent
from kvops.formats.recurrent import Piece
from kvops.kernels.elements import multiple
from kvops.kernels.interpreter import inline, int64
from kvops.kernels.pages import PAGE_BYTES, step_of
from kvops.kernels.slots import data, field

PIECE_TOKENS = tl.constexpr(recurrent.PIECE_TOKENS)
PIECE_FIELDS = tl.constexpr(len(Piece._fields))


@inline
def load_piece(descriptor, index):
    """Loads piece number `index`."""
    at = step_of(descriptor) + PIECE_FIELDS * index
    first, position, done, left = tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)
    return Piece(first, position, done, left, tl.load(at + 4), tl.load(at + 5), tl.load(at + 6))


@inline
def slot_at(descriptor, slot, TYPE: tl.constexpr):
    """A pointer, to elements of TYPE, to the start of the layer's state slot number `slot`."""
    size = tl.load(field(descriptor, PAGE_BYTES)) // (TYPE.primitive_bitwidth // 8)
    return data(descriptor, 0, TYPE) + multiple(int64(slot) * size, 128 // TYPE.primitive_bitwidth)
