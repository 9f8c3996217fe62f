"""Device functions on a scan's slot: a tile of its matrices, and the log of the tokens that they lack.

`kvops.formats.recurrent.ScanSlot` has the layout.
"""

from typing import Any, NamedTuple

import triton.language as tl

from kvops.formats import recurrent
from kvops.kernels.elements import convert
from kvops.kernels.interpreter import dot, inline, loop, only_if
from kvops.kernels.recurrent.pieces import slot_at

MAX_LAG, LOG_TOKENS = tl.constexpr(recurrent.MAX_LAG), tl.constexpr(recurrent.LOG_TOKENS)


class Tile(NamedTuple):
    """The part of a sequence's state that one program owns: some rows of one head's matrix."""

    head: Any
    first_value: Any
    value: Any  # [tile_values, 1], or [1, tile_values] to load and store the tile transposed


@inline
def program_tile(C: tl.constexpr):
    """What this program works on: a piece's index in the launch, and a `Tile`."""
    TILES: tl.constexpr = (C.value_dim + C.tile_values - 1) // C.tile_values
    i = tl.program_id(0)
    first = i % TILES * C.tile_values
    value = first + tl.arange(0, C.tile_values)[:, None]
    return i // TILES // C.heads, Tile(i // TILES % C.heads, first, value)


@inline
def matrix_at(descriptor, slot, tile, key, C: tl.constexpr):
    """Pointers to the tile's columns `key` in `slot`, and their mask, which is all False if `slot < 0`."""
    at = slot_at(descriptor, slot, tl.float32) + (tile.head * C.value_dim + tile.value) * C.key_dim + key
    return at, only_if((tile.value < C.value_dim) & (key < C.key_dim), slot >= 0)


@inline
def load_state(descriptor, slot, tile, key, C: tl.constexpr):
    at, mask = matrix_at(descriptor, slot, tile, key, C)
    return tl.load(at, mask, other=0.0)


@inline
def store_state(state, descriptor, slot, tile, key, C: tl.constexpr):
    at, mask = matrix_at(descriptor, slot, tile, key, C)
    tl.store(at, state, mask)


@inline
def folded_at(descriptor, slot, tile, C: tl.constexpr):
    return slot_at(descriptor, slot, tl.int32) + C.folded_start // 4 + tile.head * C.value_dim


@inline
def load_folded(descriptor, slot, tile, C: tl.constexpr):
    """How many tokens are folded into the stored tile."""
    return tl.load(folded_at(descriptor, slot, tile, C) + tile.first_value, slot >= 0, other=0)


@inline
def store_folded(count, descriptor, slot, tile, C: tl.constexpr):
    """Follows the stores of a tile, so that a step that runs again folds no token twice."""
    tl.debug_barrier()  # every warp has then read the old count, and may read the new tile
    counts = folded_at(descriptor, slot, tile, C) + tile.value
    tl.store(counts, count + tl.zeros_like(tile.value), only_if(tile.value < C.value_dim, slot >= 0))


@inline
def log_at(position, descriptor, slot, tile, C: tl.constexpr):
    """Pointers to the log's updates [tile_values, n], decays [n] and keys [n, 1] for `position` [n]."""
    floats, key_head = slot_at(descriptor, slot, tl.float32), tile.head // (C.heads // C.key_heads)
    keys = slot_at(descriptor, slot, C.dtype) + C.keys_start // (C.dtype.primitive_bitwidth // 8)
    place = position % LOG_TOKENS
    return (
        floats
        + C.updates_start // 4
        + ((tile.head * LOG_TOKENS + place) * C.value_dim)[None, :]
        + tile.value,
        floats + C.decays_start // 4 + tile.head * LOG_TOKENS + place,
        keys + ((key_head * LOG_TOKENS + place) * C.key_dim)[:, None],
    )


@inline
def logged_updates(start, stop, descriptor, slot, tile, C: tl.constexpr):
    """The log from `start` tokens to `stop`, as in `state = decay * state + updates @ keys`.

    Returns the scalar `decay`, and `updates` [tile_values, MAX_LAG], each decayed by the tokens after it.
    """
    entry = tl.arange(0, MAX_LAG)
    live = entry < stop - start
    updates, decays, _ = log_at(start + entry, descriptor, slot, tile, C)
    g = tl.load(decays, live, other=0.0)
    u = tl.load(updates, live[None, :] & (tile.value < C.value_dim), other=0.0)
    later_g = tl.sum(tl.where(entry[:, None] > entry[None, :], g[:, None], 0.0), 0)
    return tl.exp(tl.sum(g, 0)), u * tl.exp(later_g)[None, :]


@inline
def logged_keys(start, stop, descriptor, slot, tile, C: tl.constexpr):
    """Pointers [MAX_LAG, 1] to the keys that go with `logged_updates`, and their mask."""
    entry = tl.arange(0, MAX_LAG)
    return log_at(start + entry, descriptor, slot, tile, C)[2], entry[:, None] < stop - start


@inline
def load_operands(vectors, live, key, C: tl.constexpr):
    """The elements `key` [1, n] of the queries or keys at `vectors` [m, 1], as a product's operand."""
    return convert(tl.load(vectors + key, live & (key < C.key_dim), other=0.0), C.dtype, C.operand)


@inline
def exact_dot(a, b, total, C: tl.constexpr):
    """`total + a @ b` for fp32 `a`, with no bit of `a` lost. If `b` is bf16, `a` is cut into three bf16."""
    if b.dtype == tl.float32:
        return dot(a, b, total, C.bf16x6)
    else:
        for _ in tl.static_range(3):
            bits = a.to(tl.int32, bitcast=True)  # truncating is far cheaper than the GPU's rounding
            total = dot((bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True), b, total)
            a -= (bits & -(1 << 16)).to(tl.float32, bitcast=True)
        return total


@inline
def fold_log(folded, stop, descriptor, piece, tile, C: tl.constexpr):
    """Moves the source slot's tile on from `folded` tokens to `stop`, and stores it in the target slot."""
    decay, updates = logged_updates(folded, stop, descriptor, piece.source, tile, C)
    keys, live = logged_keys(folded, stop, descriptor, piece.source, tile, C)
    for first in loop(0, C.key_dim, C.block_keys):
        key = first + tl.arange(0, C.block_keys)[None, :]
        state = load_state(descriptor, piece.source, tile, key, C) * decay
        state = exact_dot(updates, load_operands(keys, live, key, C), state, C)
        store_state(state, descriptor, piece.target, tile, key, C)
    store_folded(stop, descriptor, piece.target, tile, C)
