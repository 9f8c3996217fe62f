"""The online softmax behind all attention: one tile of rows against a run of key tiles.

The rows of a tile are (query, head) pairs of one KV head, so one read of that head serves its
whole group. Scores are in base 2. Dense tensors, rings and pages differ only in how a tile is found.

In latent attention a key is a stored `k` and `v` side by side, and `k` is also the value: one load serves
both products.

A tile is a power of two wide, so vectors are held as a tuple of one or two parts: 96 as 64 and 32.

The running state is (totals, weight, peak), which FlashAttention calls O, l and m.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

from kvops.kernels.centers import add_weighted_centers, center_scores, query_terms, seen_centers
from kvops.kernels.elements import (
    convert,
    from_fp8,
    from_fp8_pairs,
    from_int8,
    from_int8_pairs,
    from_rounded,
    multiple,
    pointer,
)
from kvops.kernels.interpreter import dot, from_bf16, inline, int64, loop, tanh

LOG2_E = tl.constexpr(1.4426950408889634)
NOTHING = tl.constexpr(-1e38)  # the maximum of no scores; finite, so that differences are never NaN


@dataclass(frozen=True)
class Operand:
    """What the compiler may assume about the queries, the keys or the values."""

    dtype: Any
    dim: int
    tile_dim: int  # `dim` rounded up to a power of two, at least 16
    parts: tuple[int, ...]  # the width of each part
    unit: bool  # whether head_dim has stride 1
    grain: int


@dataclass(frozen=True)
class Config:
    q: Operand
    q_rest: Operand  # in latent attention, the end of a query, which multiplies `v`
    k: Operand
    v: Operand
    result: Operand  # `v`, or for latent attention `k`
    latent: bool
    quantized: bool
    kv_heads: int
    group: int  # query heads for each KV head
    rows: int  # a tile of scores is [rows, keys]
    keys: int
    dot_type: Any  # the type of both operands of a product
    bf16x6: bool  # whether matrix units multiply fp32, as three bf16 terms each
    paired: bool  # whether 8-bit values are read two at a time
    capped: bool  # whether scores are soft-capped
    prefill: bool  # whether to skip the causal mask where it hides nothing, which pays when compute-bound
    sinks_type: Any  # None where there are none
    native_fp8: bool
    ptx: bool  # whether the GPU is NVIDIA's
    reciprocal: bool  # whether to multiply by 1 / weight, which is faster than dividing but rounds twice
    masked: bool  # whether LOOK_UP returns a mask [keys], which is 0 for the keys to skip


class Sight(NamedTuple):
    """The keys that a tile's rows may attend to.

    Each row sees `oldest <= key <= newest`. The scalars bound all the rows: `low <= key < high`.
    """

    oldest: Any  # [rows]
    newest: Any  # [rows]
    low: Any
    high: Any


class Stored(NamedTuple):
    """Pointers to keys or to values. Only 8-bit ones have scales, and only such keys have centers."""

    vectors: Any
    scales: Any
    centers: Any


@inline
def offset(index, stride, X: tl.constexpr):
    return int64(index) * multiple(stride, X.grain)


@inline
def dims_of(X: tl.constexpr, PART: tl.constexpr, AT_ONCE: tl.constexpr = 1):
    """The indices along head_dim of one part, [width]. They count words of AT_ONCE elements."""
    WIDTH: tl.constexpr = X.parts[PART] // AT_ONCE
    return PART * X.parts[0] // AT_ONCE + tl.arange(0, WIDTH)


@inline
def load_vectors(starts, live, strides, X: tl.constexpr):
    """A tile [n, width] for each part of the vectors at `starts` [n]. Those not `live` read as 0."""
    parts = ()
    for i in tl.static_range(len(X.parts)):
        dim = dims_of(X, i)
        element = dim if X.unit else int64(dim) * strides[3]
        pointers = starts[:, None] + element[None, :]
        parts += (tl.load(pointers, live[:, None] & (dim < X.dim)[None, :], other=0.0),)
    return parts


@inline
def load_queries(starts, live, strides, C: tl.constexpr):
    """The queries for `k`, and those for `v`. Only latent attention uses the second."""
    Q: tl.constexpr = C.q
    REST: tl.constexpr = C.q_rest
    q = load_vectors(starts, live, strides, Q)
    if C.latent:
        return q, load_vectors(starts + Q.dim, live, strides, REST)
    else:
        return q, q


@inline
def load_operands(starts, live, strides, X: tl.constexpr, C: tl.constexpr):
    """Keys or values in the type of a product: [keys, width] for each part. Scales are not applied."""
    parts, operands = load_vectors(starts, live, strides, X), ()
    for i in tl.static_range(len(parts)):
        if X.dtype.is_fp8():
            operands += (from_fp8(parts[i], X.dtype, C.native_fp8).to(C.dot_type),)
        elif C.quantized:
            operands += (from_int8(parts[i], C.ptx).to(C.dot_type),)
        else:
            operands += (convert(parts[i], X.dtype, C.dot_type),)
    return operands


@inline
def load_pairs(starts, live, X: tl.constexpr, C: tl.constexpr):
    """`load_operands` for 8-bit values, as two tiles [keys, width / 2] a part: even and odd elements.

    A GPU transposes 16-bit words on their way out of shared memory; bytes it would fetch one by one.
    """
    ALIGNMENT: tl.constexpr = X.grain
    words, operands = tl.multiple_of(starts.to(tl.pointer_type(tl.uint16)), ALIGNMENT), ()
    for i in tl.static_range(len(X.parts)):
        pair = dims_of(X, i, 2)
        x = tl.load(words[:, None] + pair[None, :], live[:, None] & (pair < X.dim // 2)[None, :], other=0)
        if X.dtype.is_fp8():
            even, odd = from_fp8_pairs(x, C.native_fp8)
        else:
            even, odd = from_int8_pairs(x, C.ptx)
        operands += (even.to(C.dot_type), odd.to(C.dot_type))
    return operands


@inline
def value_scales(scales, live, C: tl.constexpr):
    """The values' scales, [keys].

    A key that is not live has weight 0, but its scale may be unwritten memory, and 0 * NaN is NaN. So those
    scales are made finite. In fp8 a clamp of the bits does that. In int8 a live scale may be NaN and must
    stay so.
    """
    scale = tl.abs(tl.load(scales)) if C.latent else tl.load(scales)
    if C.v.dtype.is_fp8():
        return tl.minimum(scale.to(tl.uint32, bitcast=True), 0x7F000000).to(tl.float32, bitcast=True)
    else:
        return tl.where(live, scale, 1.0)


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
def prepare_queries(q, scale, C: tl.constexpr):
    """The queries in the type of a product, and the factor [rows] that turns a product into a score."""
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
            operands += (convert(q[i], C.q.dtype, C.dot_type),)
    return operands, factor


@inline
def rows_of(row_tile, kv_head, queries, C: tl.constexpr):
    """Each row's query, its query head, and whether it exists. All are [rows]."""
    pair = int64(row_tile) * C.rows + tl.arange(0, C.rows)
    query, head = (pair // C.group).to(tl.int32), kv_head * C.group + (pair % C.group).to(tl.int32)
    return query, head, pair < int64(queries) * C.group


@inline
def causal_sight(row_tile, query, position, window, start, stop, C: tl.constexpr):
    """The rows' Sight of the keys `start <= key < stop`, where query `i` is at `position + i`."""
    first_pair = int64(row_tile) * C.rows
    first, last = (first_pair // C.group).to(tl.int32), ((first_pair + C.rows - 1) // C.group).to(tl.int32)
    return Sight(
        tl.maximum(tl.maximum(position + query, -1) - window + 1, start),
        position + query,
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
def split_range(sight, split, splits, C: tl.constexpr):
    """The key tiles `start <= tile < stop` of one of `splits` equal shares of the keys in sight."""
    first, tiles = sight.low // C.keys, int64(count_tiles(sight.low, sight.high, C.keys))
    start = first + (tiles * split // splits).to(tl.int32)
    stop = first + (tiles * (split + 1) // splits).to(tl.int32)
    return start, stop


@inline
def no_totals(C: tl.constexpr):
    """Zeroed accumulators, [rows, width] for each tile that `load_operands` or `load_pairs` gives."""
    RESULT: tl.constexpr = C.result
    totals = ()
    for i in tl.static_range(len(RESULT.parts) * (1 + C.paired)):
        totals += (tl.full([C.rows, RESULT.parts[i // (1 + C.paired)] // (1 + C.paired)], 0, tl.float32),)
    return totals


@inline
def decayed(totals, decay):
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
def unpaired(totals):
    """Joins the even and odd accumulators of `load_pairs` into one [rows, width] for each part."""
    result = ()
    for i in tl.static_range(0, len(totals), 2):
        result += (tl.interleave(totals[i], totals[i + 1]),)
    return result


@inline
def online_softmax(
    queries, sight, tiles, source, LOOK_UP: tl.constexpr, LOCATE: tl.constexpr, p, C: tl.constexpr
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
    SCALED_FP16: tl.constexpr = C.quantized and C.dot_type == tl.float16
    first_tile, last_tile = tiles
    found = LOOK_UP(source, first_tile * C.keys, sight, C)
    q, factor = prepare_queries(queries[0], p.scale, C)
    if C.latent:
        q_rest, rest_factor = prepare_queries(queries[1], p.scale, C)
        first_factor, factor = factor, tl.full([C.rows], 1, tl.float32)
    q_terms = query_terms(q, C.q.dtype) if C.quantized else q
    key = tl.arange(0, C.keys)
    common_low, common_high = tl.max(sight.oldest, 0), tl.min(sight.newest, 0) + 1  # what every row sees

    peak = tl.full([C.rows], NOTHING, tl.float32)
    weight = tl.full([C.rows], 0, tl.float32)
    totals = no_totals(C)
    for tile in loop(first_tile, last_tile):
        first_key = tile * C.keys
        here, found = found, LOOK_UP(source, first_key + C.keys, sight, C)
        # low <= key < high in one comparison: a negative difference wraps to a large one.
        live = (first_key - sight.low + key).to(tl.uint32) < (sight.high - sight.low).to(tl.uint32)
        k = LOCATE(source, source.k, first_key, here, p.k_strides, K, C)
        v = LOCATE(source, source.v, first_key, here, p.v_strides, V, C)
        keys = load_operands(k.vectors, live, p.k_strides, K, C)
        score = products(q, keys, C)  # [rows, keys]
        if C.quantized:
            key_scale = tl.load(k.scales)  # [keys]; if one is unwritten, its score is masked below
            score *= tl.abs(key_scale)[None, :]
            value_scale = value_scales(k.scales if C.latent else v.scales, live, C)[None, :]  # [1, keys]
            centers = load_vectors(k.centers, seen_centers(first_key, sight, C.keys), p.k_strides, K)
            score += center_scores(q_terms, centers, key_scale < 0)
        if C.latent:
            rest = products(q_rest, load_operands(v.vectors, live, p.v_strides, V, C), C)
            if C.quantized:
                rest *= tl.load(v.scales)[None, :]
            score = score * first_factor[:, None] + rest * rest_factor[:, None]
        if C.capped:
            score = tanh(score * (factor / p.softcap)[:, None]) * p.softcap * LOG2_E
        else:
            score *= (factor * LOG2_E)[:, None]
        if not C.prefill or (first_key < common_low) | (first_key > common_high - C.keys):
            since, until = (sight.oldest - first_key)[:, None], (sight.newest - first_key)[:, None]
            score = tl.where((key[None, :] >= since) & (key[None, :] <= until), score, float("-inf"))
        if C.masked:
            score = tl.where(here[None, :] != 0, score, float("-inf"))

        # The weights are multiplied by the values' scales and then rounded to fp16. Adding each scale's
        # exponent to the peak keeps that product in range.
        reach = score + exponent(value_scale).to(tl.float32) if SCALED_FP16 else score
        new_peak = tl.maximum(peak, tl.max(reach, 1))  # [rows]
        decay, weights = tl.exp2(peak - new_peak), tl.exp2(score - new_peak[:, None])  # [rows], [rows, keys]
        peak, weight = new_peak, weight * decay + tl.sum(weights, 1)
        totals = decayed(totals, decay)
        if C.latent:
            values = keys
            if C.quantized:
                totals = add_weighted_centers(totals, weights, centers, key_scale < 0)
        elif C.paired:
            values = load_pairs(v.vectors, live, V, C)
        else:
            values = load_operands(v.vectors, live, p.v_strides, V, C)
        totals = add_weighted(totals, weights * value_scale if C.quantized else weights, values, C)
    return unpaired(totals) if C.paired else totals, weight, peak


@inline
def normalize(total, weight, peak, sinks, head, live, p, C: tl.constexpr):
    """`total / weight` in the queries' type, with any sink added to `weight`. No weight gives 0."""
    if C.sinks_type is not None:
        sink = tl.load(pointer(sinks, C.sinks_type) + int64(head) * p.sinks_stride, live, other=0.0)
        weight += tl.exp2(convert(sink, C.sinks_type, tl.float32) * LOG2_E - peak)
    weight = tl.where(weight == 0, 1.0, weight)
    if C.reciprocal:
        x = total * tl.div_rn(tl.full(weight.shape, 1, tl.float32), weight)
    else:
        x = tl.div_rn(total, weight)
    return from_rounded(x, C.q.dtype) if C.dot_type == tl.float16 else convert(x, tl.float32, C.q.dtype)


@inline
def result_at(out, index, C: tl.constexpr):
    """Pointers to vectors of the output, which is dense: [results, head_dim]."""
    return pointer(out, C.q.dtype, 128 // C.q.dtype.primitive_bitwidth) + index * C.result.dim


@inline
def partial_at(partials, index, C: tl.constexpr):
    """Pointers to partial results. Each is fp32: `tile_dim` totals, peak, weight, and 2 of padding."""
    return pointer(partials, tl.float32, 4) + index * (C.result.tile_dim + 4)


@inline
def store_results(out, index, state, sinks, head, live, p, C: tl.constexpr):
    RESULT: tl.constexpr = C.result
    totals, weight, peak = state
    for i in tl.static_range(len(totals)):
        dim = dims_of(RESULT, i)[None, :]
        x = normalize(totals[i], weight[:, None], peak[:, None], sinks, head[:, None], live[:, None], p, C)
        tl.store(result_at(out, index[:, None], C) + dim, x, live[:, None] & (dim < C.result.dim))


@inline
def store_partials(partials, index, state, live, C: tl.constexpr):
    RESULT: tl.constexpr = C.result
    totals, weight, peak = state
    partial = partial_at(partials, index, C)
    for i in tl.static_range(len(totals)):
        dim = dims_of(RESULT, i)[None, :]
        tl.store(partial[:, None] + dim, totals[i], live[:, None] & (dim < C.result.dim))
    tl.store(partial + C.result.tile_dim, peak, live)
    tl.store(partial + C.result.tile_dim + 1, weight, live)
