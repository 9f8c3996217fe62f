"""The kernel of `KVCache.reorder`: gathering batch rows, in place or into another cache."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvops.kernels.elements import pointer
from kvops.kernels.interpreter import inline, int64


class Array(NamedTuple):
    """A target and its source, each [slots, batch, row]. The programs from `first` up to `last` move it."""

    slots: int
    dst_batch: int
    src_batch: int
    first: int
    last: int


@dataclass(frozen=True)
class Tile:
    """The constexprs of one array: a program copies [slots, moves, words] integers of type `word`."""

    word: Any
    grain: int
    row: int  # words in one batch row of one slot
    slots: int
    moves: int
    words: int


@inline
def move_tile(program, dst, src, moves, count, move_tiles, p, TILES: tl.constexpr, WHICH: tl.constexpr):
    """Copies one tile of array number WHICH from the `src` rows to the `dst` rows that `moves` lists.

    The whole tile is read before any of it is written. So when one tile holds every move, `dst` may be `src`.
    """
    T: tl.constexpr = TILES[WHICH]
    WORD_TILES: tl.constexpr = (T.row + T.words - 1) // T.words
    word = (program % WORD_TILES * T.words + tl.arange(0, T.words))[None, None, :]
    move = (program // WORD_TILES % move_tiles * T.moves + tl.arange(0, T.moves))[None, :, None]
    slot = (int64(program // WORD_TILES // move_tiles) * T.slots + tl.arange(0, T.slots))[:, None, None]
    to_row = tl.load(pointer(moves, tl.int32) + 2 * move, move < count)
    from_row = tl.load(pointer(moves, tl.int32) + 2 * move + 1, move < count)
    mask = (slot < p.slots) & (move < count) & (word < T.row)

    x = tl.load(pointer(src, T.word, T.grain) + (slot * p.src_batch + from_row) * T.row + word, mask)
    tl.debug_barrier()
    tl.store(pointer(dst, T.word, T.grain) + (slot * p.dst_batch + to_row) * T.row + word, x, mask)


@triton.jit
def move_rows(dsts, srcs, moves, count, move_tiles, arrays, TILES: tl.constexpr):
    """A program carries out a tile of `moves`, (to, from) pairs of rows, on some words of some slots."""
    program = tl.program_id(0)
    for i in tl.static_range(len(dsts)):
        if (arrays[i].first <= program) & (program < arrays[i].last):
            move_tile(
                program - arrays[i].first, dsts[i], srcs[i], moves, count, move_tiles, arrays[i], TILES, i
            )
