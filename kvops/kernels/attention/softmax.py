"""The online softmax behind all attention: one tile of rows against a run of key tiles.

The rows of a tile are (query, head) pairs of one KV head, so one read of that head serves its
whole group. Scores are in base 2. Dense tensors, rings and pages differ only in how a tile is found.

In latent attention a key is a stored `k` and `v` side by side, and `k` is also the value: one load serves
both products.

The running state is (totals, weight, peak), which FlashAttention calls O, l and m.
"""

from dataclasses import dataclass
from typing import Any

import triton.language as tl

from kvops.kernels.codec import (
    add_value_offsets,
    dequantize_rest_scores,
    dequantize_scores,
    load_operands,
    load_values,
    prepare_center_queries,
)
from kvops.kernels.elements import convert
from kvops.kernels.interpreter import dot, from_bf16, inline, loop, tanh
from kvops.kernels.vectors import Operand, join_planes, load_vectors, split_planes

LOG2_E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(-1e38)  # the maximum of no scores; finite, so that differences are never NaN


@dataclass(frozen=True)
class Config:
    """The constexprs of the online softmax, which the dense and the paged kernels extend."""

    q: Operand
    q_rest: Operand  # in latent attention, the end of a query, which multiplies `v`
    k: Operand
    v: Operand
    result: Operand  # `v`, or for latent attention `k`
    latent: bool
    eight_bits: bool
    four_bits: bool  # such keys lie in whole pages before all the queries, and need no mask
    kv_heads: int
    group: int  # query heads for each KV head
    rows: int  # a tile of scores is [rows, keys]
    keys: int
    dot_type: Any  # the type of both operands of a product
    bf16x6: bool  # whether matrix units multiply fp32, as three bf16 terms each
    planes: int  # in each part: 2 of 8-bit values, 4 of 4-bit keys and values, or 1
    capped: bool  # whether scores are soft-capped
    prefill: bool  # whether to skip the causal mask where it hides nothing, which pays when compute-bound
    sinks_type: Any  # None where there are none
    native_fp8: bool
    ptx: bool  # whether the GPU is NVIDIA's
    reciprocal: bool  # whether to multiply by 1 / weight, which is faster than dividing but rounds twice
    returns_lse: bool
    masked: bool  # whether LOOK_UP returns a mask [keys], which is 0 for the keys to skip


@inline
def products(q, k, C: tl.constexpr):
    """`q @ k.T`, [rows, keys], summed over the parts.

    Without matrix units, an fp32 dot rounds after each term in turn. Several shorter chains lose less, as in
    cuBLAS.
    """
    total = tl.full([C.rows, C.keys], 0, tl.float32)
    for i in tl.static_range(len(q)):
        if C.dot_type == tl.float32 and not C.bf16x6 and q[i].shape[1] > 16:
            total += in_chains(q[i], k[i], min(q[i].shape[1] // 16, 8), C)
        else:
            total = dot(q[i], tl.trans(k[i]), total, C.bf16x6)
    return total


@inline
def in_chains(q, k, CHAINS: tl.constexpr, C: tl.constexpr):
    """`q @ k.T` as the sum of CHAINS products, each over a slice of head_dim."""
    q = tl.permute(tl.reshape(q, [C.rows, CHAINS, q.shape[1] // CHAINS]), [1, 0, 2])
    k = tl.permute(tl.reshape(k, [C.keys, CHAINS, k.shape[1] // CHAINS]), [1, 2, 0])
    return tl.sum(dot(q, k, tl.full([CHAINS, C.rows, C.keys], 0, tl.float32)), 0)


@inline
def exponent(x):
    """floor(log2(x)), as an integer."""
    return (x.to(tl.int32, bitcast=True) >> 23) - 127


@inline
def load_queries(starts, live, strides, C: tl.constexpr):
    """Loads the queries at `starts` [rows]. Returns the parts that multiply `k`, then those for `v`.

    Only latent attention has the second; otherwise the first is returned twice.
    """
    Q: tl.constexpr = C.q
    REST: tl.constexpr = C.q_rest
    q = load_vectors(starts, live, strides, Q)
    if C.latent:
        return q, load_vectors(starts + Q.dim, live, strides, REST)
    else:
        return q, q


@inline
def prepare_queries(q, scale, C: tl.constexpr):
    """Converts the queries to `C.dot_type`. Also returns the factor [rows] that makes a product a score."""
    operands, factor = (), tl.full([C.rows], 1, tl.float32) * scale
    if C.q.dtype == tl.bfloat16 and C.dot_type == tl.float16:
        # 8-bit keys widen fastest to fp16. So scale each bf16 row into fp16's range, by a power of two.
        largest = tl.full([C.rows], 0, tl.float32)
        for i in tl.static_range(len(q)):
            largest = tl.maximum(largest, tl.max(tl.abs(from_bf16(q[i])), 1))
        shift = tl.minimum(13 - exponent(largest), 64)
        up = ((127 + shift) << 23).to(tl.float32, bitcast=True)
        factor *= ((127 - shift) << 23).to(tl.float32, bitcast=True)
        for i in tl.static_range(len(q)):
            operands += ((from_bf16(q[i]) * up[:, None]).to(tl.float16),)
    else:
        for i in tl.static_range(len(q)):
            part = convert(q[i], C.q.dtype, C.dot_type)
            operands += split_planes(part) if C.planes == 4 else (part,)
    return operands, factor


@inline
def no_totals(C: tl.constexpr):
    """Zeroed accumulators, [rows, width] for each tile that `load_operands` or `load_pairs` gives."""
    RESULT: tl.constexpr = C.result
    totals = ()
    for i in tl.static_range(len(RESULT.parts) * C.planes):
        totals += (tl.full([C.rows, RESULT.parts[i // C.planes] // C.planes], 0, tl.float32),)
    return totals


@inline
def decayed(totals, decay):
    """Rescales each accumulator [rows, width] by `decay` [rows], after the running maximum has risen."""
    result = ()
    for i in tl.static_range(len(totals)):
        result += (totals[i] * decay[:, None],)
    return result


@inline
def add_weighted(totals, weights, values, C: tl.constexpr):
    """`totals + weights @ values` for each part: [rows, keys] times [keys, width]."""
    weights, result = convert(weights, tl.float32, C.dot_type), ()
    for i in tl.static_range(len(totals)):
        result += (dot(weights, values[i], totals[i], C.bf16x6),)
    return result


@inline
def online_softmax(
    queries, scale, key_range, tiles, source, LOOK_UP: tl.constexpr, LOCATE: tl.constexpr, p, C: tl.constexpr
):
    """Attends over the range `tiles` of key tiles, and returns (totals, weight, peak).

    `totals`, [rows, width] for each part, sums the values weighted by `2**(score - peak)`. `weight`, [rows],
    sums those weights.

    The caller says how to find a tile. `LOOK_UP` reads its page numbers or its mask, and `LOCATE` turns that
    into pointers [keys] into `source.k` or `source.v`. `LOOK_UP` runs one tile ahead, because Triton
    pipelines a load less deeply if it depends on another load of the same iteration.
    """
    K: tl.constexpr = C.k
    V: tl.constexpr = C.v
    SCALED_FP16: tl.constexpr = C.eight_bits and C.dot_type == tl.float16
    first_tile, last_tile = tiles
    found = LOOK_UP(source, first_tile * C.keys, key_range, C)
    q, factor = prepare_queries(queries[0], scale, C)
    if C.latent:
        q_rest, rest_factor = prepare_queries(queries[1], scale, C)
        first_factor, factor = factor, tl.full([C.rows], 1, tl.float32)
    center_queries = prepare_center_queries(q, C)
    key = tl.arange(0, C.keys)
    # Every row sees the keys in this range, so a tile inside it needs no causal mask.
    common_low, common_high = tl.max(key_range.oldest, 0), tl.min(key_range.newest, 0) + 1

    peak = tl.full([C.rows], NO_SCORE, tl.float32)
    weight = tl.full([C.rows], 0, tl.float32)
    totals = no_totals(C)
    for tile in loop(first_tile, last_tile):
        first_key = tile * C.keys
        here, found = found, LOOK_UP(source, first_key + C.keys, key_range, C)
        # low <= key < high in one comparison: a negative difference wraps to a large one.
        live = (first_key - key_range.low + key).to(tl.uint32) < (key_range.high - key_range.low).to(
            tl.uint32
        )
        k = LOCATE(source, source.k, first_key, here, p.k_strides, K, C)
        v = LOCATE(source, source.v, first_key, here, p.v_strides, V, C)
        keys = load_operands(k, live, p.k_strides, K, C)
        score = products(q, keys, C)  # [rows, keys]
        if C.eight_bits:
            score, scaling = dequantize_scores(
                score, center_queries, k, v, first_key, key_range, live, p.k_strides, C
            )
        if C.latent:
            rest = products(q_rest, load_operands(v, live, p.v_strides, V, C), C)
            if C.eight_bits:
                rest = dequantize_rest_scores(rest, v)
            score = score * first_factor[:, None] + rest * rest_factor[:, None]
        if C.capped:
            score = tanh(score * (factor / p.softcap)[:, None]) * p.softcap * LOG2_E
        else:
            score *= (factor * LOG2_E)[:, None]
        if not C.four_bits and (
            not C.prefill or (first_key < common_low) | (first_key > common_high - C.keys)
        ):
            first_seen, last_seen = (
                (key_range.oldest - first_key)[:, None],
                (key_range.newest - first_key)[:, None],
            )
            score = tl.where((key[None, :] >= first_seen) & (key[None, :] <= last_seen), score, float("-inf"))
        if C.masked:
            score = tl.where(here[None, :] != 0, score, float("-inf"))

        # The weights are multiplied by the values' scales and then rounded to fp16. Adding each scale's
        # exponent to the peak keeps that product in range.
        reach = score + exponent(scaling.value_scale).to(tl.float32) if SCALED_FP16 else score
        new_peak = tl.maximum(peak, tl.max(reach, 1))  # [rows]
        decay, weights = tl.exp2(peak - new_peak), tl.exp2(score - new_peak[:, None])  # [rows], [rows, keys]
        peak, weight = new_peak, weight * decay + tl.sum(weights, 1)
        totals = decayed(totals, decay)
        values = load_values(v, keys, live, p.v_strides, C)
        if C.eight_bits:
            totals = add_value_offsets(totals, weights, scaling, C)
            weights *= scaling.value_scale
        totals = add_weighted(totals, weights, values, C)
    return join_planes(totals, C.planes), weight, peak
