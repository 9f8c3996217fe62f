"""Device functions on a scan's slot: a tile of its matrices, and the log of the tokens that they lack.

`kvops.formats.recurrent.ScanSlot` has the layout. A tile is held transposed, [tile_keys, tile_values].
"""

from typing import Any, NamedTuple

import triton.language as tl

from kvops.formats import recurrent
from kvops.kernels.elements import convert
from kvops.kernels.interpreter import dot, inline, only_if
from kvops.kernels.recurrent.pieces import slot_at

MAX_LAG, LOG_TOKENS = tl.constexpr(recurrent.MAX_LAG), tl.constexpr(recurrent.LOG_TOKENS)


class Tile(NamedTuple):
    """The part of a sequence's state that one program owns: some rows of one head's matrix."""

    head: Any
    first_value: Any
    value: Any  # [1, tile_values]
    key: Any  # [tile_keys, 1]


@inline
def program_tile(C: tl.constexpr):
    """What this program works on: a piece's index in the launch, and a `Tile`."""
    TILES: tl.constexpr = (C.value_dim + C.tile_values - 1) // C.tile_values
    i = tl.program_id(0)
    first = i % TILES * C.tile_values
    value, key = first + tl.arange(0, C.tile_values)[None, :], tl.arange(0, C.tile_keys)[:, None]
    return i // TILES // C.heads, Tile(i // TILES % C.heads, first, value, key)


@inline
def matrix_at(descriptor, slot, tile, C: tl.constexpr):
    """Pointers to the tile in `slot`, and their mask, which is all False if `slot < 0`."""
    at = slot_at(descriptor, slot, tl.float32) + (tile.head * C.value_dim + tile.value) * C.key_dim + tile.key
    return at, only_if((tile.value < C.value_dim) & (tile.key < C.key_dim), slot >= 0)


@inline
def folded_at(descriptor, slot, tile, C: tl.constexpr):
    return slot_at(descriptor, slot, tl.int32) + C.folded_start // 4 + tile.head * C.value_dim


@inline
def load_state(descriptor, slot, tile, C: tl.constexpr):
    """The tile as it is stored, and how many tokens are folded into it."""
    at, mask = matrix_at(descriptor, slot, tile, C)
    folded = tl.load(folded_at(descriptor, slot, tile, C) + tile.first_value, slot >= 0, other=0)
    return tl.load(at, mask, other=0.0), folded


@inline
def store_state(state, folded, descriptor, slot, tile, C: tl.constexpr):
    """Stores the tile with its count of `folded` tokens, so that a step that runs again folds none twice."""
    tl.debug_barrier()  # every warp must have read the old count
    at, mask = matrix_at(descriptor, slot, tile, C)
    tl.store(at, state, mask)
    counts = folded_at(descriptor, slot, tile, C) + tile.value
    tl.store(counts, folded + tl.zeros_like(tile.value), only_if(tile.value < C.value_dim, slot >= 0))


@inline
def log_at(descriptor, slot, tile, C: tl.constexpr):
    """Pointers to the head's first update, decay and key in the log."""
    floats, key_head = slot_at(descriptor, slot, tl.float32), tile.head // (C.heads // C.key_heads)
    keys = slot_at(descriptor, slot, C.dtype) + C.keys_start // (C.dtype.primitive_bitwidth // 8)
    return (
        floats + C.updates_start // 4 + tile.head * LOG_TOKENS * C.value_dim,
        floats + C.decays_start // 4 + tile.head * LOG_TOKENS,
        keys + key_head * LOG_TOKENS * C.key_dim,
    )


@inline
def apply_log(state, start, stop, descriptor, slot, tile, C: tl.constexpr):
    """Moves `state` on from `start` tokens to `stop`, at most MAX_LAG later, in one matrix product."""
    entry = tl.arange(0, MAX_LAG)
    place, live = (start + entry) % LOG_TOKENS, entry < stop - start
    updates, decays, keys = log_at(descriptor, slot, tile, C)
    g = tl.load(decays + place, live, other=0.0)
    updates += place[:, None] * C.value_dim + tile.value
    u = tl.load(updates, live[:, None] & (tile.value < C.value_dim), other=0.0)
    keys += place[None, :] * C.key_dim + tile.key
    k = convert(tl.load(keys, live[None, :] & (tile.key < C.key_dim), other=0.0), C.dtype, C.operand)

    u *= tl.exp(tl.sum(tl.where(entry[None, :] > entry[:, None], g[None, :], 0.0), 1))[:, None]
    state *= tl.exp(tl.sum(g, 0))
    # Three bf16 operands hold all the bits of an fp32 update, and the keys are bf16 already.
    PARTS: tl.constexpr = 1 if C.operand == tl.float32 else 3
    for _ in tl.static_range(PARTS):
        part = convert(u, tl.float32, C.operand)
        state = dot(k, part, state)
        u -= convert(part, C.operand, tl.float32)
    return state


@inline
def log_token(update, decay, key, position, descriptor, slot, tile, C: tl.constexpr):
    """Writes a token's entry. Of the programs that share its decay or its key, the first writes that."""
    updates, decays, keys = log_at(descriptor, slot, tile, C)
    place, leads = position % LOG_TOKENS, (slot >= 0) & (tile.first_value == 0)
    tl.store(updates + place * C.value_dim + tile.value, update, only_if(tile.value < C.value_dim, slot >= 0))
    tl.store(decays + place, decay, leads)
    leads &= tile.head % (C.heads // C.key_heads) == 0
    tl.store(keys + place * C.key_dim + tile.key, key, only_if(tile.key < C.key_dim, leads))
