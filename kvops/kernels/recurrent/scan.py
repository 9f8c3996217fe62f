"""Kernels for the gated delta rule and Mamba 2's selective scan, which are one recurrence.

For each head and token, with the state S of shape [value_dim, key_dim]:

    S = exp(g) * S + u k^T
    y = S q

Mamba 2's update is `u = dt * v`. The delta rule's is `u = beta * (v - exp(g) * S k)`, with q and k
L2-normalized.

Decode, in `run.py`, logs each u and k and seldom writes S. Prefill takes a chunk at a time (Yang et al.,
2024), in two launches: `mix_chunk` computes the intra-chunk matrices, which need no state, and `scan_chunks`
carries the state from chunk to chunk with a few matmuls each.

`kvops.formats.recurrent` defines runs, pieces and slots.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvops.kernels.elements import convert, load_float, multiple, pointer
from kvops.kernels.interpreter import dot, inline, int64, loop
from kvops.kernels.launch import chain
from kvops.kernels.recurrent.pieces import PIECE_TOKENS, load_piece
from kvops.kernels.recurrent.state import (
    Tile,
    fold_log,
    load_folded,
    load_state,
    program_tile,
    store_folded,
    store_state,
)

NORM_EPS = tl.constexpr(1e-6)
# The per-token scales that `mix_chunk` hands to `scan_chunks`: for S q, for S k, for the token's update of
# the state, and the state's decay over the whole chunk.
QUERY_SCALE, KEY_SCALE, UPDATE_SCALE, STATE_DECAY, NUM_SCALES = map(tl.constexpr, range(5))


@dataclass(frozen=True)
class Config:
    dtype: Any
    operand: Any  # the dtype of the matmuls' operands
    split: bool  # whether an fp32 matrix enters a matmul as a high and a low operand, for twice the precision
    intermediate: Any  # the dtype of computed matrices that enter a matmul: fp32 if `split`, else `operand`
    bf16x6: bool  # whether decoding multiplies fp32 on matrix units, as three bf16 terms each
    a_log_dtype: Any
    dt_bias_dtype: Any
    skip_dtype: Any
    grain: int
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    delta: bool  # the gated delta rule if True, else Mamba 2
    beta_scale: float
    dt_min: float
    dt_max: float
    tile_keys: int  # `key_dim` rounded up to a power of two
    block_keys: int  # columns of the state that decoding and folding take at once
    tile_values: int
    chunk: int  # tokens in a chunk; divides PIECE_TOKENS
    folded_start: int  # this and the next three are the bytes at which a slot's arrays start
    updates_start: int
    decays_start: int
    keys_start: int


class Strides(NamedTuple):
    """Elements from one token to the next, in each input."""

    q: int
    k: int
    v: int
    dt: int
    beta: int


@inline
def vectors_at(address, token, stride, first, C: tl.constexpr):
    """Pointers to element `first` of each token's row, in a tensor whose rows are `stride` apart."""
    return pointer(address, C.dtype, C.grain) + multiple(int64(token) * stride + first, C.grain)


@inline
def load_queries_or_keys(address, token, stride, head, live, C: tl.constexpr):
    """Loads one head's queries or keys, [tokens, tile_keys], in their stored dtype.

    Several value heads may share a key head, as in grouped-query attention.
    """
    key, first = tl.arange(0, C.tile_keys)[None, :], head // (C.heads // C.key_heads) * C.key_dim
    at = vectors_at(address, token, stride, first, C)[:, None] + key
    return tl.load(at, live[:, None] & (key < C.key_dim), other=0.0)


@inline
def inverse_norms(x, C: tl.constexpr):
    """1 / the L2 norm of each row of `x`, in fp32."""
    wide = convert(x, C.dtype, tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, 1) + NORM_EPS)


@inline
def softplus(x):
    """`log(1 + exp(x))`, with a series where `1 + exp(-|x|)` would lose the small term's precision."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(
        small < 2.0**-6, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small)
    )


@inline
def gates(dt, beta, a_log, dt_bias, token, head, live, p, C: tl.constexpr):
    """Each token's log decay g, and its update rate: beta for the delta rule, dt for Mamba 2.

    Both are 0 for a token that is not `live`, which therefore leaves the state unchanged.
    """
    step = load_float(pointer(dt, C.dtype) + int64(token) * p.dt + head, live)
    step = softplus(step + load_float(pointer(dt_bias, C.dt_bias_dtype) + head, head >= 0))
    step = tl.where(step < C.dt_min, C.dt_min, tl.where(step > C.dt_max, C.dt_max, step))
    g = -tl.exp(load_float(pointer(a_log, C.a_log_dtype) + head, head >= 0)) * step
    if C.delta:
        step = C.beta_scale / (
            1 + tl.exp(-load_float(pointer(beta, C.dtype) + int64(token) * p.beta + head, live))
        )
    return tl.where(live, g, 0.0), tl.where(live, step, 0.0)


@inline
def rounding_residual(x, C: tl.constexpr):
    """The error of rounding fp32 `x` to the operand dtype, itself in the operand dtype."""
    rounded = convert(convert(x, tl.float32, C.operand), C.operand, tl.float32)
    return convert(x - rounded, tl.float32, C.operand)


@inline
def matmul_add(total, a, b, C: tl.constexpr):
    """`total + a @ b`, with `a` and `b` rounded to the operand dtype.

    With `C.split`, the rounding residual of each fp32 matrix is multiplied too, for twice the precision.
    """
    rounded_a, rounded_b = convert(a, a.dtype, C.operand), convert(b, b.dtype, C.operand)
    if C.split and a.dtype == tl.float32:
        total = dot(rounding_residual(a, C), rounded_b, total)
    if C.split and b.dtype == tl.float32:
        total = dot(rounded_a, rounding_residual(b, C), total)
    return dot(rounded_a, rounded_b, total)


@inline
def matmul(a, b, C: tl.constexpr):
    """`a @ b` in fp32, with operands as in `matmul_add`."""
    return matmul_add(tl.full([a.shape[0], b.shape[1]], 0, tl.float32), a, b, C)


@inline
def delta_inverse(key_scores, beta, row, column, C: tl.constexpr):
    """`(diag(1 / beta) + key_scores)^-1`: the triangular solve of the chunked delta rule.

    `key_scores` is the decayed K K^T, strictly lower triangular. The inverse is built from the inverses of
    diagonal blocks that double in size. Each level reads the earlier entries rounded exactly as `scan_chunks`
    will read them, so the new entries correct those roundings, as the recurrence corrects a wrong state. If
    the result were scaled or rounded afresh, its errors would add up over repeated keys.
    """
    pairs = tl.where(row // 2 == column // 2, -key_scores * beta[:, None], 0.0)
    inverse = tl.where(row == column, 1.0, pairs) * beta[None, :]
    for level in tl.static_range(1, 6):
        if (1 << level) < C.chunk:
            corners = tl.where((row ^ column) >> level == 1, key_scores, 0.0)
            inverse -= matmul(matmul(inverse, corners, C), inverse, C)
    return inverse


@inline
def scratch_at(matrices, scales, token, head, C: tl.constexpr):
    """Pointers into the scratch that `mix_chunk` writes and `scan_chunks` reads, for one head's tokens.

    Returns each token's row of the scores matrix, [tokens, chunk], and its first scale, [tokens]. The delta
    rule's inverse matrix lies `C.chunk` elements after the scores.
    """
    row = int64(token) * C.heads + head
    matrix = (
        pointer(matrices, C.intermediate, 8)
        + row[:, None] * (C.chunk << C.delta)
        + tl.arange(0, C.chunk)[None, :]
    )
    return matrix, pointer(scales, tl.float32) + row * NUM_SCALES


@triton.jit
def mix_chunk(
    matrices,
    scales,
    q,
    k,
    dt,
    beta,
    a_log,
    dt_bias,
    descriptor,
    first_piece,
    p,
    C: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """The first prefill launch: a program computes one head's intra-chunk matrices and scales for one chunk.

    The scores, a causal and decayed Q K^T, map the tokens' updates u to their outputs. The delta rule also
    needs an inverse matrix, which maps `v - S k`, for the state S at the chunk's start, to the updates u.
    """
    CHUNKS: tl.constexpr = PIECE_TOKENS // C.chunk
    head, chunk = tl.program_id(0) % C.heads, tl.program_id(0) // C.heads
    position = tl.arange(0, C.chunk)
    row, column = position[:, None], position[None, :]
    chain(CHAINED)

    piece = load_piece(descriptor, first_piece + chunk // CHUNKS)
    position += chunk % CHUNKS * C.chunk
    token, live = piece.first + position, position < piece.left
    queries, keys = (
        load_queries_or_keys(q, token, p.q, head, live, C),
        load_queries_or_keys(k, token, p.k, head, live, C),
    )
    g, update_rate = gates(dt, beta, a_log, dt_bias, token, head, live, p, C)
    cumulative_g, total_g = tl.cumsum(g, 0), tl.sum(g, 0)
    decay = tl.exp(tl.where(row >= column, cumulative_g[:, None] - cumulative_g[None, :], -float("inf")))
    if C.delta:
        query_scale, key_scale = inverse_norms(queries, C) * C.key_dim**-0.5, inverse_norms(keys, C)
    else:
        query_scale, key_scale = tl.full([C.chunk], 1, tl.float32), update_rate
    queries, keys = convert(queries, C.dtype, C.operand), convert(keys, C.dtype, C.operand)

    matrix, token_scales = scratch_at(matrices, scales, token, head, C)
    scores = matmul(queries, tl.trans(keys), C) * decay * query_scale[:, None] * key_scale[None, :]
    tl.store(matrix, convert(scores, tl.float32, C.intermediate), live[:, None])
    if C.delta:
        key_scores = matmul(keys, tl.trans(keys), C) * decay * key_scale[:, None] * key_scale[None, :]
        inverse_matrix = delta_inverse(tl.where(row > column, key_scores, 0.0), update_rate, row, column, C)
        tl.store(matrix + C.chunk, convert(inverse_matrix, tl.float32, C.intermediate), live[:, None])
    tl.store(token_scales + QUERY_SCALE, query_scale * tl.exp(cumulative_g), live)
    tl.store(token_scales + KEY_SCALE, key_scale * tl.exp(cumulative_g), live)
    tl.store(token_scales + UPDATE_SCALE, key_scale * tl.exp(total_g - cumulative_g), live)
    tl.store(token_scales + STATE_DECAY, tl.exp(total_g) + tl.zeros_like(g), live)


@triton.jit
def scan_chunks(
    out, matrices, scales, q, k, v, skip, descriptor, first_piece, p, C: tl.constexpr, CHAINED: tl.constexpr
):
    """The second prefill launch: carries each sequence's state through its chunks, and writes the outputs.

    A program holds one tile of one head's state for all of the sequence's tokens in this step.
    """
    index, tile = program_tile(C)
    head, key = tile.head, tl.arange(0, C.tile_keys)[:, None]
    value = tile.first_value + tl.arange(0, C.tile_values)[None, :]
    chain(CHAINED)

    piece = load_piece(descriptor, first_piece + index)
    slot, transposed = piece.source, Tile(head, tile.first_value, value)
    folded = load_folded(descriptor, slot, tile, C)
    if folded < piece.position:
        fold_log(folded, piece.position, descriptor, piece, tile, C)
        slot = piece.target
    state = load_state(descriptor, slot, transposed, key, C)  # [tile_keys, tile_values]
    for start in loop(0, piece.left, C.chunk):
        position = start + tl.arange(0, C.chunk)
        token, live = piece.first + position, position < piece.left
        matrix, token_scales = scratch_at(matrices, scales, token, head, C)
        queries = convert(load_queries_or_keys(q, token, p.q, head, live, C), C.dtype, C.operand)
        keys = convert(load_queries_or_keys(k, token, p.k, head, live, C), C.dtype, C.operand)
        exists = live[:, None] & (value < C.value_dim)
        u = load_float(vectors_at(v, token, p.v, head * C.value_dim, C)[:, None] + value, exists)

        rounded = convert(state, tl.float32, C.intermediate)
        y = matmul(queries, rounded, C) * load_float(token_scales + QUERY_SCALE, live)[:, None]
        if C.delta:
            u -= matmul(keys, rounded, C) * load_float(token_scales + KEY_SCALE, live)[:, None]
            inverse_matrix = tl.load(matrix + C.chunk, live[:, None], other=0.0)
            u = matmul(inverse_matrix, convert(u, tl.float32, C.intermediate), C)
        else:
            y += u * load_float(pointer(skip, C.skip_dtype) + head, head >= 0)
        scores = tl.load(matrix, live[:, None], other=0.0)
        y = matmul_add(y, scores, convert(u, tl.float32, C.intermediate), C)
        at = vectors_at(out, token, C.heads * C.value_dim, head * C.value_dim, C)[:, None] + value
        tl.store(at, convert(y, tl.float32, C.dtype), exists)

        update = convert(
            u * load_float(token_scales + UPDATE_SCALE, live)[:, None], tl.float32, C.intermediate
        )
        first_token_scales = (
            pointer(scales, tl.float32) + (int64(piece.first + start) * C.heads + head) * NUM_SCALES
        )
        state = matmul_add(state * tl.load(first_token_scales + STATE_DECAY), tl.trans(keys), update, C)
    store_state(state, descriptor, piece.target, transposed, key, C)
    store_folded(piece.position + piece.left, descriptor, piece.target, tile, C)
