"""Which keys a tile of rows sees, and the key tiles that cover them. `C` is a `softmax.Config`."""

from typing import Any, NamedTuple

import triton.language as tl

from kvops.kernels.interpreter import inline, int64


class KeyRange(NamedTuple):
    """The keys that a tile's rows may attend to.

    Each row sees `oldest <= key <= newest`. The scalars bound all the rows: `low <= key < high`.
    """

    oldest: Any  # [rows]
    newest: Any  # [rows]
    low: Any
    high: Any


@inline
def rows_of(row_tile, kv_head, queries, C: tl.constexpr):
    """For each row of a tile of (query, head) pairs: its query, its query head, and whether it exists.

    All three are [rows].
    """
    pair = int64(row_tile) * C.rows + tl.arange(0, C.rows)
    query, head = (pair // C.group).to(tl.int32), kv_head * C.group + (pair % C.group).to(tl.int32)
    return query, head, pair < int64(queries) * C.group


@inline
def causal_range(row_tile, query, position, window, start, stop, C: tl.constexpr):
    """The `KeyRange` of a tile of rows under a causal mask and a sliding window.

    Query `i` is at `position + i`, and only the keys `start <= key < stop` exist. Queries that come after
    all the keys see them all, which is how a shared prefix is read, and attention that is not causal.
    """
    first_pair = int64(row_tile) * C.rows
    first, last = (first_pair // C.group).to(tl.int32), ((first_pair + C.rows - 1) // C.group).to(tl.int32)
    return KeyRange(
        tl.maximum(tl.maximum(position + query, -1) - window + 1, start),
        tl.minimum(position + query, stop - 1),
        tl.maximum(tl.maximum(position + first, -1) - window + 1, start),
        tl.minimum(position + last + 1, stop),
    )


@inline
def count_tiles(low, high, KEYS: tl.constexpr):
    """How many tiles cover the keys `low <= key < high`.

    Tiles start at multiples of their size, so that none straddles a ring's end or a run of scales.
    """
    return tl.where(high > low, (high - 1) // KEYS + 1 - low // KEYS, 0)


@inline
def split_range(key_range, split, splits, C: tl.constexpr):
    """The key tiles `start <= tile < stop` of one of `splits` equal shares of the keys in key_range."""
    first, tiles = key_range.low // C.keys, int64(count_tiles(key_range.low, key_range.high, C.keys))
    start = first + (tiles * split // splits).to(tl.int32)
    stop = first + (tiles * (split + 1) // splits).to(tl.int32)
    return start, stop
