"""Storing the online softmax's state: as attention's output, or as a partial result for a merge."""

import triton.language as tl

from kvops.kernels.attention.softmax import LOG2_E
from kvops.kernels.elements import convert, from_rounded, pointer
from kvops.kernels.interpreter import inline, int64
from kvops.kernels.vectors import dims_of


@inline
def load_sinks(sinks, head, live, p, C: tl.constexpr):
    """The heads' sinks, as scores in base 2."""
    sink = tl.load(pointer(sinks, C.sinks_type) + int64(head) * p.sinks_stride, live, other=0.0)
    return convert(sink, C.sinks_type, tl.float32) * LOG2_E


@inline
def store_lse(lse, index, weight, peak, sinks, head, live, p, C: tl.constexpr):
    """If the call returns it, stores the natural log-sum-exp of the scores and sink as `lse[index]`."""
    if C.returns_lse:
        if C.sinks_type is not None:
            sink = load_sinks(sinks, head, live, p, C)
            top = tl.maximum(peak, sink)
            weight, peak = weight * tl.exp2(peak - top) + tl.exp2(sink - top), top
        tl.store(pointer(lse, tl.float32) + index, (peak + tl.log2(weight)) * (1 / LOG2_E), live)


@inline
def normalize(total, weight, peak, sinks, head, live, p, C: tl.constexpr):
    """`total / weight` in the queries' type, with any sink added to `weight`. No weight gives 0."""
    if C.sinks_type is not None:
        weight += tl.exp2(load_sinks(sinks, head, live, p, C) - peak)
    weight = tl.where(weight == 0, 1.0, weight)
    if C.reciprocal:
        x = total * tl.div_rn(1.0, weight)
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
def store_results(out, lse, index, state, sinks, head, live, p, C: tl.constexpr):
    """Normalizes the softmax's `state` for a tile of rows, and stores it as the output's vectors `index`."""
    RESULT: tl.constexpr = C.result
    totals, weight, peak = state
    for i in tl.static_range(len(totals)):
        dim = dims_of(RESULT, i)[None, :]
        x = normalize(totals[i], weight[:, None], peak[:, None], sinks, head[:, None], live[:, None], p, C)
        tl.store(result_at(out, index[:, None], C) + dim, x, live[:, None] & (dim < C.result.dim))
    store_lse(lse, index, weight, peak, sinks, head, live, p, C)


@inline
def store_partials(partials, index, state, live, C: tl.constexpr):
    """Stores the softmax's `state` for a tile of rows, unnormalized, as the partial results `index`."""
    RESULT: tl.constexpr = C.result
    totals, weight, peak = state
    partial = partial_at(partials, index, C)
    for i in tl.static_range(len(totals)):
        dim = dims_of(RESULT, i)[None, :]
        tl.store(partial[:, None] + dim, totals[i], live[:, None] & (dim < C.result.dim))
    tl.store(partial + C.result.tile_dim, peak, live)
    tl.store(partial + C.result.tile_dim + 1, weight, live)
