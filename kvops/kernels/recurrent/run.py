"""The scan's decode kernel, for runs of a few tokens. `scan.py` has the recurrence, and the inputs.

A run needs only the state's products with its own keys and queries. So the state streams through tensor cores
once, however long the run, and the recurrence is followed on those products: a tile with 2 * MAX_RUN columns,
in which column `2 * i` is for the key of token `i` and the next for its query.
"""

import triton
import triton.language as tl

from kvops.formats import recurrent
from kvops.kernels.elements import convert, load_float, pointer
from kvops.kernels.interpreter import dot, inline, loop
from kvops.kernels.launch import chain
from kvops.kernels.recurrent.pieces import load_piece
from kvops.kernels.recurrent.scan import NORM_EPS, gates, vectors_at
from kvops.kernels.recurrent.state import (
    MAX_LAG,
    exact_dot,
    fold_log,
    load_folded,
    load_operands,
    load_state,
    log_at,
    logged_keys,
    logged_updates,
    program_tile,
)

MAX_RUN, COLUMNS = tl.constexpr(recurrent.MAX_RUN), tl.constexpr(2 * recurrent.MAX_RUN)


@inline
def project(vectors, live, folded, descriptor, piece, tile, C: tl.constexpr):
    """Multiplies the state, with its log applied, by the keys and queries at `vectors` [COLUMNS, 1].

    Returns those products [tile_values, COLUMNS], and the vectors' with each other [COLUMNS, COLUMNS].
    """
    slot, products = piece.target, tl.full([C.tile_values, COLUMNS], 0, tl.float32)
    keys, in_log = logged_keys(folded, piece.position, descriptor, slot, tile, C)
    logged, gram = tl.full([MAX_LAG, COLUMNS], 0, tl.float32), tl.full([COLUMNS, COLUMNS], 0, tl.float32)
    for first in loop(0, C.key_dim, C.block_keys):
        key = first + tl.arange(0, C.block_keys)[None, :]
        x = load_operands(vectors, live, key, C)
        products = exact_dot(load_state(descriptor, slot, tile, key, C), tl.trans(x), products, C)
        logged = dot(load_operands(keys, in_log, key, C), tl.trans(x), logged, C.bf16x6)
        gram = dot(x, tl.trans(x), gram, C.bf16x6)
    decay, updates = logged_updates(folded, piece.position, descriptor, slot, tile, C)
    return dot(updates, logged, products * decay, C.bf16x6), gram


@inline
def follow_run(products, gram, x, g, update_rate, skip, count, C: tl.constexpr):
    """The updates and the outputs of a run's `count` tokens, each [tile_values, MAX_RUN].

    `products` and `gram` are from `project`. `x` has the value of each column's token, and the gates
    `g` and `update_rate` are [COLUMNS].
    """
    column = tl.arange(0, COLUMNS)
    row, is_key = column[:, None], column % 2 == 0
    # A column's result is `x * direct + (S @ its vector) * through_state`, for the state S at that column.
    if C.delta:
        inverse_norm = tl.rsqrt(tl.sum(tl.where(row == column[None, :], gram, 0.0), 0) + NORM_EPS)
        direct = tl.where(is_key, update_rate * inverse_norm, 0.0)
        through_state = tl.where(is_key, -direct, C.key_dim**-0.5) * inverse_norm
    else:
        direct, through_state = tl.where(is_key, update_rate, skip), tl.where(is_key, 0.0, 1.0)
    cumulative_g = tl.sum(tl.where((row <= column[None, :]) & (row % 2 == 0), g[:, None], 0.0), 0)
    results = x * direct[None, :] + products * (tl.exp(cumulative_g) * through_state)[None, :]
    # What a unit of each row's update adds to a later column.
    effects = gram * tl.exp(cumulative_g[None, :] - cumulative_g[:, None]) * through_state[None, :]
    for done in loop(0, 2 * count, 2):
        update = tl.sum(tl.where(column[None, :] == done, results, 0.0), 1, keep_dims=True)
        effect = tl.sum(tl.where(row == done, effects, 0.0), 0, keep_dims=True)
        results = tl.where(column[None, :] > done, results + update * effect, results)
    return tl.split(tl.reshape(results, [C.tile_values, MAX_RUN, 2]))


@inline
def log_run(u, g, keys, descriptor, piece, tile, C: tl.constexpr):
    """Logs a run's updates [tile_values, MAX_RUN], its decays, and the keys at the pointers `keys`.

    Of the programs that share a decay or a key, the first writes it.
    """
    in_piece, key = tl.arange(0, MAX_RUN), tl.arange(0, C.tile_keys)[None, :]
    live = in_piece < piece.left
    updates, decays, log_keys = log_at(piece.position + in_piece, descriptor, piece.target, tile, C)
    tl.store(updates, u, live[None, :] & (tile.value < C.value_dim))
    if tile.first_value == 0:
        tl.store(decays, g, live)
        if tile.head % (C.heads // C.key_heads) == 0:
            exists = live[:, None] & (key < C.key_dim)
            tl.store(log_keys + key, tl.load(keys[:, None] + key, exists), exists)


@triton.jit
def scan_run(
    out, q, k, v, dt, beta, a_log, dt_bias, skip, descriptor, p, C: tl.constexpr, CHAINED: tl.constexpr
):
    """A program writes the outputs of one run for one tile of one head's state, and logs their updates.

    It writes the tile only when the log is full, or when the sequence moves to a slot of its own.
    """
    index, tile = program_tile(C)
    piece, head, has_value = load_piece(descriptor, index), tile.head, tile.value < C.value_dim
    if piece.done > 0:  # a graph has programs for every token, and those of a run's first do all the work
        return
    in_piece, first_key = tl.arange(0, MAX_RUN), head // (C.heads // C.key_heads) * C.key_dim
    out = vectors_at(out, piece.first + in_piece, C.heads * C.value_dim, head * C.value_dim, C)[None, :]
    has_output = (in_piece < piece.left)[None, :] & has_value
    chain(CHAINED)
    if piece.target < 0:  # padding
        tl.store(out + tile.value, 0.0, has_output)
        return

    folded = load_folded(descriptor, piece.source, tile, C)
    if (piece.source != piece.target) | (piece.position + piece.left - folded > MAX_LAG):
        fold_log(folded, piece.settled, descriptor, piece, tile, C)
        folded = piece.settled

    column = tl.arange(0, COLUMNS)
    token, live = piece.first + column // 2, column // 2 < piece.left
    keys, queries = vectors_at(k, token, p.k, first_key, C), vectors_at(q, token, p.q, first_key, C)
    ALIGNMENT: tl.constexpr = C.grain * C.dtype.primitive_bitwidth // 8
    vectors = tl.multiple_of(tl.where(column % 2 == 0, keys, queries), ALIGNMENT)
    products, gram = project(vectors[:, None], live[:, None], folded, descriptor, piece, tile, C)
    values = vectors_at(v, token, p.v, head * C.value_dim, C)[None, :] + tile.value
    x = load_float(values, live[None, :] & has_value)
    g, update_rate = gates(dt, beta, a_log, dt_bias, token, head, live, p, C)
    skip = 0.0 if C.delta else load_float(pointer(skip, C.skip_dtype) + head, head >= 0)
    u, y = follow_run(products, gram, x, g, update_rate, skip, piece.left, C)
    tl.store(out + tile.value, convert(y, tl.float32, C.dtype), has_output)
    g, _ = tl.split(tl.reshape(g, [MAX_RUN, 2]))
    log_run(u, g, vectors_at(k, piece.first + in_piece, p.k, first_key, C), descriptor, piece, tile, C)
