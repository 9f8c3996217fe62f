"""Causal attention over dense keys and values: strided tensors, or a KVCache."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvops.kernels.attention import softmax
from kvops.kernels.attention.key_ranges import causal_range, rows_of, split_range
from kvops.kernels.attention.results import (
    normalize,
    partial_at,
    result_at,
    store_lse,
    store_partials,
    store_results,
)
from kvops.kernels.attention.softmax import NO_SCORE, load_queries, online_softmax
from kvops.kernels.centers import center_keys
from kvops.kernels.codec import Stored
from kvops.kernels.elements import multiple, pointer
from kvops.kernels.interpreter import inline, int64
from kvops.kernels.launch import chain
from kvops.kernels.slots import (
    CAPACITY,
    MASK,
    MASK_WIDTH,
    center_offset,
    centers,
    data,
    field,
    scale_offset,
    scales,
)
from kvops.kernels.vectors import offset


@dataclass(frozen=True)
class Config(softmax.Config):
    """The constexprs of dense attention, on top of the online softmax's."""

    cached: bool  # whether `k` is a cache's descriptor
    ring: bool  # whether position `i` is in slot `i % capacity`
    split: bool  # whether `attend` writes partial results for `merge`
    lens_type: Any  # these two are None where the argument is absent
    starts_type: Any


class Problem(NamedTuple):
    """The run-time sizes and strides of a call. A change in them compiles nothing."""

    batch: int
    queries: int
    query_tiles: int  # tiles of (query, head) pairs for each KV head of a batch row
    keys: int
    window: int
    behind: int  # how far the first query stands before a row's end: `queries`, or 0 if not causal
    splits: int
    scale: float
    softcap: float
    q_strides: tuple[int, ...]  # all three as [batch, heads, tokens, head_dim]
    k_strides: tuple[int, ...]
    v_strides: tuple[int, ...]
    lens_stride: int
    starts_stride: int
    sinks_stride: int


class Merging(NamedTuple):
    """The run-time sizes of `merge`."""

    splits: int
    queries: int  # of each head
    sinks_stride: int


class Head(NamedTuple):
    """One KV head of one batch row: the `source` of the online softmax."""

    k: Stored  # pointers [keys] to this head's first tile, and to the whole cache's scales and centers
    v: Stored
    flat_head: Any  # row * kv_heads + kv_head
    flat_heads: Any  # batch * kv_heads
    capacity: Any
    mask: Any  # points to this row of the cache's mask
    mask_width: Any


@inline
def head_of(k, v, row, kv_head, p, C: tl.constexpr):
    """The `Head` for one batch row and KV head. For a cache, `k` is the descriptor, and `v` is unused."""
    K: tl.constexpr = C.k
    V: tl.constexpr = C.v
    if C.cached:
        capacity = tl.load(field(k, CAPACITY)).to(tl.int32)
        keys, values = data(k, 0, K.dtype), data(k, 1, V.dtype)
        key_scales, value_scales = scales(k, 0), scales(k, 1)
    else:
        keys, values = pointer(k, K.dtype, K.grain), pointer(v, V.dtype, V.grain)
        capacity, key_scales, value_scales = p.keys, keys, values  # never used
    key_centers = centers(k) if C.eight_bits else keys
    key = tl.arange(0, C.keys)
    keys += (
        offset(row, p.k_strides[0], K) + offset(kv_head, p.k_strides[1], K) + offset(key, p.k_strides[2], K)
    )
    values += (
        offset(row, p.v_strides[0], V) + offset(kv_head, p.v_strides[1], V) + offset(key, p.v_strides[2], V)
    )
    flat_head, flat_heads = int64(row) * C.kv_heads + kv_head, int64(p.batch) * C.kv_heads
    mask, width = keys, capacity  # never used
    if C.masked:
        width = tl.load(field(k, MASK_WIDTH)).to(tl.int32)
        mask = pointer(tl.load(field(k, MASK)), tl.uint8) + int64(row) * width
    stored_k = Stored(keys, key_scales, key_centers)
    stored_v = Stored(values, value_scales, key_centers)
    return Head(stored_k, stored_v, flat_head, flat_heads, capacity, mask, width)


@inline
def look_up(head, first_key, key_range, C: tl.constexpr):
    """The online softmax's LOOK_UP for dense keys: the tile's mask [keys], or a dummy if there is no mask.

    Keys past the mask's width are not hidden.
    """
    if C.masked:
        key = first_key + tl.arange(0, C.keys)
        return tl.load(head.mask + key, key < head.mask_width, other=1)
    else:
        return first_key


@inline
def locate(head, stored, first_key, found, strides, X: tl.constexpr, C: tl.constexpr):
    """The online softmax's LOCATE for dense keys, for the tile that starts at `first_key`.

    Returns pointers to the tile's vectors [keys], their scales [keys] and its centers [CENTER_ROWS].
    """
    slot = first_key % head.capacity if C.ring else first_key
    # A tile lies within one run of scales.
    scale = multiple(scale_offset(slot, head.flat_head, head.flat_heads), C.keys) + tl.arange(0, C.keys)
    runs = stored.centers
    if C.eight_bits:
        runs += center_offset(slot, head.flat_head, head.flat_heads, X.dim)
        runs += center_offset(center_keys(C.keys), 0, head.flat_heads, X.dim)
    return Stored(stored.vectors + offset(slot, strides[2], X), stored.scales + scale, runs)


@inline
def bounds(seq_lens, seq_starts, row, p, C: tl.constexpr):
    """A row's first key and its length, clamped to the keys that exist."""
    length = int64(p.keys)
    if C.lens_type is not None:
        given = int64(tl.load(pointer(seq_lens, C.lens_type) + int64(row) * p.lens_stride))
        length = tl.minimum(tl.maximum(given, 0), length)
    start = tl.full([], 0, tl.int64)
    if C.starts_type is not None:
        given = int64(tl.load(pointer(seq_starts, C.starts_type) + int64(row) * p.starts_stride))
        start = tl.minimum(tl.maximum(given, 0), length)
    return start.to(tl.int32), length.to(tl.int32)


@triton.jit
def attend(out, lse, q, k, v, seq_lens, seq_starts, sinks, p, C: tl.constexpr, CHAINED: tl.constexpr):
    """A program runs an online softmax for one tile of rows over its share of the keys they see.

    The shares are cut here, from lengths on the device. With more than one, `out` is scratch
    that `merge` reads: partial results, [batch, heads, queries, splits].
    """
    Q: tl.constexpr = C.q
    # The tiles of a batch row run together, so that its keys stay in L2.
    # The last queries see the most keys, so their tiles start first.
    program = tl.program_id(0)
    kv_head, program = program % C.kv_heads, program // C.kv_heads
    query_tile, program = p.query_tiles - 1 - program % p.query_tiles, program // p.query_tiles
    row, split = program % p.batch, program // p.batch
    query, head, live = rows_of(query_tile, kv_head, p.queries, C)  # [rows]
    chain(CHAINED)

    q = pointer(q, Q.dtype, Q.grain) + offset(row, p.q_strides[0], Q)
    q += offset(head, p.q_strides[1], Q) + offset(query, p.q_strides[2], Q)
    q = load_queries(q, live, p.q_strides, C)
    source = head_of(k, v, row, kv_head, p, C)
    start, length = bounds(seq_lens, seq_starts, row, p, C)
    key_range = causal_range(query_tile, query, length - p.behind, p.window, start, length, C)
    state = online_softmax(
        q, p.scale, key_range, split_range(key_range, split, p.splits, C), source, look_up, locate, p, C
    )

    result = (int64(row) * (C.kv_heads * C.group) + head) * p.queries + query  # in [batch, heads, queries]
    if C.split:
        store_partials(out, result * p.splits + split, state, live, C)
    else:
        store_results(out, lse, result, state, sinks, head, live, p, C)


@triton.jit
def merge(
    out,
    lse,
    partials,
    sinks,
    p,
    C: tl.constexpr,
    CHAINED: tl.constexpr,
    SPLITS: tl.constexpr,
    DIMS: tl.constexpr,
    APART: tl.constexpr,
):
    """The second launch of split-K attention: combines the partial results that `attend` wrote.

    A program rescales the splits of one (batch, head, query) to a common maximum, and stores DIMS elements of
    the normalized result. A result's splits lie APART partial results from each other.
    """
    DIM_TILES: tl.constexpr = (C.result.dim + DIMS - 1) // DIMS
    result = int64(tl.program_id(0) // DIM_TILES)
    dim = tl.program_id(0) % DIM_TILES * DIMS + tl.arange(0, DIMS)
    split = tl.arange(0, SPLITS)
    live = split < p.splits
    index = (result // APART * p.splits + split) * APART + result % APART  # [SPLITS]
    partial = partial_at(partials, index, C)
    chain(CHAINED)

    totals = tl.load(
        partial[:, None] + dim[None, :], live[:, None] & (dim < C.result.dim)[None, :], other=0.0
    )
    peaks = tl.load(partial + C.result.tile_dim, live, other=NO_SCORE)
    weights = tl.load(partial + C.result.tile_dim + 1, live, other=0.0)
    peak = tl.max(peaks, 0)
    decay = tl.exp2(peaks - peak)
    head = result // p.queries % (C.kv_heads * C.group)
    total = tl.sum(totals * decay[:, None], 0)  # [SPLITS, DIMS] to [DIMS]
    weight = tl.sum(weights * decay, 0)
    x = normalize(total, weight, peak, sinks, head, head >= 0, p, C)
    store_lse(lse, result, weight, peak, sinks, head, tl.program_id(0) % DIM_TILES == 0, p, C)
    # Stored as row 0 of a [SPLITS, DIMS] tile. Those threads have `x` already, whereas a store of [DIMS]
    # would first exchange it through shared memory.
    target = result_at(out, result, C) + dim[None, :]
    mask = (split == 0)[:, None] & (dim < C.result.dim)[None, :]
    tl.store(target + split[:, None] * C.result.dim, x[None, :], mask)
