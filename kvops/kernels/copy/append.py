"""The dense KVCache's kernels: appending tokens, and dequantizing them. `cache` is the descriptor."""

import triton
import triton.language as tl

from kvops.kernels.centers import CENTER_RUN
from kvops.kernels.codec import load_dequantized, load_or_make_centers, store_encoded
from kvops.kernels.interpreter import inline, int64, loop, only_if
from kvops.kernels.launch import chain
from kvops.kernels.slots import (
    CAPACITY,
    DROPPED,
    LENGTHS,
    center_offset,
    centers,
    data,
    field,
    scale_offset,
    scales,
)
from kvops.kernels.vectors import element_mask, vector_pointers


@inline
def cache_offsets(vector, first, capacity, row, batch, CODEC: tl.constexpr, RING: tl.constexpr):
    """Offsets in the cache of a row's vectors [VECTORS, tile_dim], and of their scales and centers.

    `vector` [VECTORS] is `token * heads + head`, where token 0 is at position `first`.
    """
    slot = (first + vector // CODEC.heads).to(tl.uint32)
    if RING:
        slot = slot % tl.maximum(capacity, 1).to(tl.uint32)
    flat_head = int64(row) * CODEC.heads + vector % CODEC.heads
    flat_heads = int64(batch) * CODEC.heads
    start = (int64(slot) * flat_heads + flat_head) * CODEC.dim
    offset = start[:, None] + tl.arange(0, CODEC.tile_dim)[None, :]
    scale_at = scale_offset(slot, flat_head, flat_heads)
    return offset, scale_at, center_offset(slot, flat_head, flat_heads, CODEC.dim)


@inline
def check_room(cache, row, tokens, ring_slots):
    """Returns a row's length, the capacity, and whether `tokens` more fit. In a full ring they always do."""
    length, capacity = tl.load(field(cache, LENGTHS + row)), tl.load(field(cache, CAPACITY))
    return length, capacity, tl.minimum(length + tokens, int64(ring_slots)) <= capacity


@inline
def commit_length(cache, row, length, fits):
    """Stores the row's new length, or marks the append as dropped if it did not fit."""
    tl.store(field(cache, LENGTHS + row), length, fits)
    tl.store(field(cache, DROPPED), 1, fits == 0)


@triton.jit
def append(
    cache,
    k,
    v,
    k_strides,
    v_strides,
    batch,
    tokens,
    ring_slots,
    row_programs,
    tiles,
    K: tl.constexpr,
    V: tl.constexpr,
    VECTORS: tl.constexpr,
    RING: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """A program writes `tiles` tiles of one row's new keys and values, at the length in the descriptor.

    A program that has the row to itself also advances the length. Otherwise the row's other programs
    may still be reading the length, so a second launch, `advance`, does that.
    """
    row, program = tl.program_id(0) // row_programs, tl.program_id(0) % row_programs
    chain(CHAINED)
    length, capacity, fits = check_room(cache, row, tokens, ring_slots)
    keys, key_scales = data(cache, 0, K.stored), scales(cache, 0)
    values, value_scales = data(cache, 1, V.stored), scales(cache, 1)
    for tile in loop(0, tiles):
        vector = (int64(program) * tiles + tile) * VECTORS + tl.arange(0, VECTORS)
        k_source, k_live = vector_pointers(k, k_strides, row, vector, tokens, K)
        v_source, v_live = vector_pointers(v, v_strides, row, vector, tokens, V)
        # Neither load waits for the descriptor or for a store, so an append is one round trip.
        new_keys = tl.load(k_source, element_mask(k_live, K), other=0.0)
        new_values = tl.load(v_source, element_mask(v_live, V), other=0.0)
        k_place = cache_offsets(vector, length, capacity, row, batch, K, RING)
        v_place = cache_offsets(vector, length, capacity, row, batch, V, RING)
        k_live, center = only_if(k_live, fits), None
        if K.centered:
            token = vector // K.heads
            into_run, held = (length + token) % CENTER_RUN, centers(cache) + k_place[2]
            center = load_or_make_centers(k_source, k_strides, into_run, into_run <= token, k_live, held, K)
        store_encoded(new_keys, center, k_live, keys, key_scales, k_place, K, NATIVE_FP8)
        store_encoded(new_values, None, only_if(v_live, fits), values, value_scales, v_place, V, NATIVE_FP8)
    if row_programs == 1:
        tl.debug_barrier()  # every warp has read the old length
        commit_length(cache, row, length + tokens, fits)


@triton.jit
def advance(cache, tokens, ring_slots):
    """A program advances one row's length after a long append."""
    length, _, fits = check_room(cache, tl.program_id(0), tokens, ring_slots)
    commit_length(cache, tl.program_id(0), length + tokens, fits)


@triton.jit
def dequantize(
    cache,
    out,
    first,
    strides,
    batch,
    tokens,
    row_programs,
    SIDE: tl.constexpr,
    CODEC: tl.constexpr,
    VECTORS: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
):
    """A program widens one tile of a row's 8-bit keys (SIDE 0) or values (1), from position `first` on."""
    row = tl.program_id(0) // row_programs
    vector = int64(tl.program_id(0) % row_programs) * VECTORS + tl.arange(0, VECTORS)
    target, live = vector_pointers(out, strides, row, vector, tokens, CODEC)
    capacity = tl.load(field(cache, CAPACITY))
    offset, scale_at, center_at = cache_offsets(vector, first, capacity, row, batch, CODEC, True)
    stored = data(cache, SIDE, CODEC.stored) + offset
    x = load_dequantized(
        stored, scales(cache, SIDE) + scale_at, centers(cache) + center_at, live, CODEC, NATIVE_FP8
    )
    tl.store(target, x, element_mask(live, CODEC))
