"""Moving batch rows of a cache, in place or into another."""

from dataclasses import dataclass

import triton
import triton.language as tl

from kvops.kernels.elements import pointer
from kvops.kernels.interpreter import int64


@dataclass(frozen=True)
class Tile:
    slots: int
    moves: int
    words: int


@triton.jit
def move_rows(
    dst,
    src,
    moves,
    count,
    slots,
    dst_batch,
    src_batch,
    move_tiles,
    ROW: tl.constexpr,
    WORD: tl.constexpr,
    GRAIN: tl.constexpr,
    TILE: tl.constexpr,
):
    """A program carries out a tile of `moves`, (to, from) pairs of rows, on some words of some slots.

    Both tensors are [slots, batch, ROW]. It reads all before it writes any, so when one tile holds
    every move, they may be one tensor.
    """
    WORD_TILES: tl.constexpr = (ROW + TILE.words - 1) // TILE.words
    program = tl.program_id(0)
    word = (program % WORD_TILES * TILE.words + tl.arange(0, TILE.words))[None, None, :]
    move = (program // WORD_TILES % move_tiles * TILE.moves + tl.arange(0, TILE.moves))[None, :, None]
    slot = (int64(program // WORD_TILES // move_tiles) * TILE.slots + tl.arange(0, TILE.slots))[:, None, None]
    to_row = tl.load(pointer(moves, tl.int32) + 2 * move, move < count)
    from_row = tl.load(pointer(moves, tl.int32) + 2 * move + 1, move < count)
    mask = (slot < slots) & (move < count) & (word < ROW)

    x = tl.load(pointer(src, WORD, GRAIN) + (slot * src_batch + from_row) * ROW + word, mask)
    tl.debug_barrier()
    tl.store(pointer(dst, WORD, GRAIN) + (slot * dst_batch + to_row) * ROW + word, x, mask)
