"""Mixture-of-experts kernels: top-k routing and a grouped matmul, with no host sync.

A *pair* is a token with one of its top-k experts, numbered `token * top_k + choice`. `top_k` picks the
experts, `route` sorts the pairs by expert, and `multiply` cuts each expert's list of pairs into tiles. So the
weights of an expert that no token chose are never read, and those that a few tokens chose are read once.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from kvops.kernels.elements import convert, load_float, pointer
from kvops.kernels.interpreter import dot, inline, int64, loop
from kvops.kernels.launch import chain
from kvops.kernels.layers.fused import activate


@dataclass(frozen=True)
class Config:
    """The constexpr config of `multiply`."""

    dtype: Any
    grain: int  # elements in one vector load; divides the input and output widths, and every address
    experts: int
    inputs: int
    outputs: int
    transposed: bool  # whether an expert's weight is [inputs, outputs], rather than [outputs, inputs]
    biased: bool
    gated: bool  # whether the result is `activation(first half of the outputs) * second half`
    gelu: bool
    # None, unless results are scaled by the routing weights. They are then [top_k, tokens, outputs].
    routing_weight_dtype: Any
    expert_tile: int  # `experts` rounded up to a power of two
    rows: int  # a program multiplies [rows, depth] by [depth, columns] at a time
    columns: int
    depth: int


@dataclass(frozen=True)
class Router:
    """The constexpr config of `top_k`."""

    logits_dtype: Any
    routing_weight_dtype: Any
    parts: int  # the logits come as this many split-K partial sums
    experts: int
    expert_tile: int
    top_k: int
    choice_tile: int  # `top_k` rounded up to a power of two
    normalized: bool  # whether a token's routing weights are rescaled to sum to 1


@triton.jit
def top_k(routing_weights, choices, logits, tokens, R: tl.constexpr, CHAINED: tl.constexpr):
    """Softmax and top-k over the router's logits. A program handles one token.

    `logits` is [parts, tokens, experts], and is summed over the parts first. `routing_weights` gets the top-k
    probabilities and `choices` their experts, each [tokens, top_k].
    """
    PARTS: tl.constexpr = R.parts
    TOP_K: tl.constexpr = R.top_k
    token, expert, choice = int64(tl.program_id(0)), tl.arange(0, R.expert_tile), tl.arange(0, R.choice_tile)
    logits, unchosen = pointer(logits, R.logits_dtype) + token * R.experts + expert, expert < R.experts
    chain(CHAINED)
    x = tl.where(unchosen, 0.0, float("-inf"))
    for part in tl.static_range(PARTS):
        x += load_float(logits + int64(tokens) * (part * R.experts), unchosen)
    exps = tl.exp(x - tl.max(x, 0))
    chosen, probs = tl.full([R.choice_tile], 0, tl.int64), tl.full([R.choice_tile], 0, tl.float32)
    for i in tl.static_range(TOP_K):
        # Non-negative floats order as their bits do. A NaN ranks first, so it reaches the routing weights.
        bits = tl.where(unchosen, exps.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
        best = tl.max(bits, 0)
        found = tl.min(tl.where(bits == best, expert, R.experts), 0)
        chosen, unchosen = tl.where(choice == i, found, chosen), unchosen & (expert != found)
        probs = tl.where(choice == i, best.to(tl.float32, bitcast=True), probs)
    probs /= tl.sum(probs if R.normalized else exps, 0)
    index, live = token * R.top_k + choice, choice < R.top_k
    tl.store(
        pointer(routing_weights, R.routing_weight_dtype) + index,
        convert(probs, tl.float32, R.routing_weight_dtype),
        live,
    )
    tl.store(pointer(choices, tl.int64) + index, chosen, live)


@inline
def expert_of_pair(choices, pair, pairs, experts):
    """Each pair's expert, clamped into range. A pair past the last gets `experts`, meaning none."""
    expert = tl.load(pointer(choices, tl.int64) + pair, pair < pairs, other=0)
    return tl.where(pair < pairs, tl.minimum(tl.maximum(expert, 0), experts - 1), experts)


@triton.jit
def route(routes, choices, pairs, experts, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    """Sorts the pairs by expert, as a stable counting sort. A program writes one expert's list.

    `routes` is int32, with three parts: each list's start [experts], each list's end [experts], and the
    sorted pair numbers [pairs].
    """
    expert, routes = tl.program_id(0), pointer(routes, tl.int32)
    chain(CHAINED)
    start = tl.full([], 0, tl.int32)
    for first in loop(0, pairs, BLOCK):
        earlier = expert_of_pair(choices, first + tl.arange(0, BLOCK), pairs, experts) < expert
        start += tl.sum(earlier.to(tl.int32), 0)
    end = start
    for first in loop(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        is_own_pair = (expert_of_pair(choices, pair, pairs, experts) == expert).to(tl.int32)
        tl.store(routes + 2 * experts + end + tl.cumsum(is_own_pair, 0) - 1, pair, is_own_pair != 0)
        end += tl.sum(is_own_pair, 0)
    tl.store(routes + expert, start)
    tl.store(routes + experts + expert, end)


@inline
def find_tile(routes, tile, C: tl.constexpr):
    """Maps a row tile's number to its expert, its first index in the sorted pairs, and its list's end.

    The grid is sized for the worst case, so a tile may be past the last; all three are then 0.
    """
    expert = tl.arange(0, C.expert_tile)
    starts = tl.load(routes + expert, expert < C.experts, other=0)
    ends = tl.load(routes + C.experts + expert, expert < C.experts, other=0)
    tiles = (ends - starts + (C.rows - 1)) // C.rows
    # [expert_tile]: this tile's number, counted from each expert's first tile.
    tile_in_expert = tile - (tl.cumsum(tiles, 0) - tiles)
    owns_tile = ((tile_in_expert >= 0) & (tile_in_expert < tiles)).to(tl.int32)
    return (
        tl.sum(owns_tile * expert, 0),
        tl.sum(owns_tile * (starts + tile_in_expert * C.rows), 0),
        tl.sum(owns_tile * ends, 0),
    )


@triton.jit
def multiply(
    out,
    x,
    weight,
    bias,
    routes,
    routing_weights,
    tiles,
    tokens,
    per_token,
    per_input,
    C: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """The grouped matmul: `out[pair] = x[pair // per_input] @ weight[expert] + bias[expert]`.

    A program computes some output columns for one tile of one expert's pairs. The gated activation and the
    routing weights are applied before the store, if configured. `per_token` is top-k, and `per_input` is how
    many pairs share a row of `x`: top-k if `x` has a row for each token, 1 if it has one for each pair.
    """
    STORED: tl.constexpr = C.columns // (1 + C.gated)
    WIDTH: tl.constexpr = C.outputs // (1 + C.gated)
    # An expert's row tiles have neighbouring program ids, so they share its weight columns in L2.
    tile, first_column, routes = (
        tl.program_id(0) % tiles,
        tl.program_id(0) // tiles * STORED,
        pointer(routes, tl.int32),
    )
    column, inner = tl.arange(0, C.columns), tl.arange(0, C.depth)
    in_columns = first_column + column % STORED < WIDTH
    column = first_column + column % STORED + column // STORED * WIDTH
    chain(CHAINED)
    expert, first, end = find_tile(routes, tile, C)
    if first < end:
        index = first + tl.arange(0, C.rows)
        live = index < end
        pair = tl.load(routes + 2 * C.experts + index, live, other=0)
        rows = pointer(x, C.dtype, C.grain) + int64(pair // per_input)[:, None] * C.inputs + inner[None, :]
        matrix = pointer(weight, C.dtype, C.grain) + int64(expert) * (C.inputs * C.outputs)
        if C.transposed:
            matrix += inner[:, None] * C.outputs + column[None, :]
        else:
            matrix += inner[:, None] + column[None, :] * C.inputs

        total = tl.full([C.rows, C.columns], 0, tl.float32)
        for depth_start in range(0, C.inputs, C.depth):
            in_depth = inner < C.inputs - depth_start
            a = tl.load(rows + depth_start, live[:, None] & in_depth[None, :], other=0.0)
            b = tl.load(
                matrix + depth_start * (C.outputs if C.transposed else 1),
                in_depth[:, None] & in_columns[None, :],
                other=0.0,
            )
            total = dot(a, b, total)
        if C.biased:
            total += load_float(pointer(bias, C.dtype) + int64(expert) * C.outputs + column, in_columns)[
                None, :
            ]
        if C.gated:
            gate, up = total.reshape(C.rows, 2, STORED).permute(0, 2, 1).split()
            total = activate(gate, C.gelu) * up
        if C.routing_weight_dtype is not None:
            total *= load_float(pointer(routing_weights, C.routing_weight_dtype) + pair, live)[:, None]
            pair = pair % per_token * tokens + pair // per_token
        stored = first_column + tl.arange(0, STORED)[None, :]
        target = pointer(out, C.dtype, C.grain) + int64(pair)[:, None] * WIDTH + stored
        tl.store(target, convert(total, tl.float32, C.dtype), live[:, None] & (stored < WIDTH))
