"""A PagedCache on the device: reading a step's metadata, appending, and rounding or widening pages."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvops.formats import pages
from kvops.kernels.codec import load_dequantized, load_or_make_centers, store_encoded
from kvops.kernels.elements import convert, multiple, pointer, to_fp8
from kvops.kernels.interpreter import inline, int64
from kvops.kernels.launch import chain
from kvops.kernels.nibbles import Rounded, load_rounded, store_rounded
from kvops.kernels.slots import centers, data, field, scales
from kvops.kernels.vectors import element_mask, vector_pointers

PAGE_SIZE = tl.constexpr(pages.PAGE_SIZE)
STEP = tl.constexpr(pages.STEP)
PAGE_BYTES = tl.constexpr(pages.PAGE_BYTES)
DESCRIPTOR_FIELDS = tl.constexpr(pages.DESCRIPTOR_FIELDS)
TOKENS = tl.constexpr(pages.TOKENS)
SPAN_COUNT = tl.constexpr(pages.SPAN_COUNT)
HEADER_FIELDS = tl.constexpr(pages.HEADER_FIELDS)
POSITIONS = tl.constexpr(pages.POSITIONS)
SLOTS = tl.constexpr(pages.SLOTS)
ORDER = tl.constexpr(pages.ORDER)
SPANS = tl.constexpr(pages.SPANS)


class Scale(NamedTuple):
    """The scale of a caller's fp8 pages: a `number`, or else a tensor with this `stride` between heads."""

    number: float
    stride: int


@inline
def load_scale(address, scale, head, TYPE: tl.constexpr):
    """A KV head's `Scale`. If it is a tensor, that is at `address` and of TYPE; otherwise TYPE is None."""
    if TYPE is None:
        return scale.number
    else:
        return convert(tl.load(pointer(address, TYPE) + int64(head) * scale.stride), TYPE, tl.float32)


@inline
def step_of(descriptor):
    """A pointer to the current step's metadata."""
    return pointer(tl.load(field(descriptor, STEP)), tl.int32)


@inline
def section(step, SECTION: tl.constexpr, tokens):
    """A pointer to one of the metadata's arrays: POSITIONS, SLOTS, ORDER or SPANS."""
    return step + HEADER_FIELDS + SECTION * int64(tokens)


@inline
def write_to_slots(
    x,
    source,
    strides,
    vector,
    live,
    descriptor,
    tokens,
    SIDE: tl.constexpr,
    CODEC: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
):
    """Encodes keys (SIDE 0) or values (1), `x` [VECTORS, tile_dim], and stores them in their tokens' slots.

    `x` was loaded from the pointers `source`, and `vector` [VECTORS] is `token * heads + head`. A padding
    token has the slot -1, and is not stored.
    """
    token, head = vector // CODEC.heads, vector % CODEC.heads
    slots = section(step_of(descriptor), SLOTS, tokens)
    slot = tl.load(slots + token, live, other=-1)
    page_start = int64(slot // PAGE_SIZE) * multiple(tl.load(field(descriptor, PAGE_BYTES)), 16)
    into_page = slot % PAGE_SIZE
    in_page = head * PAGE_SIZE + into_page
    BYTES: tl.constexpr = CODEC.stored.primitive_bitwidth // 8
    offset = multiple(page_start // BYTES, 16 // BYTES) + in_page * CODEC.dim
    place = offset[:, None] + tl.arange(0, CODEC.tile_dim)[None, :], page_start // 4 + in_page
    target, center = data(descriptor, SIDE, CODEC.stored), None
    if CODEC.centered:
        first_slot = tl.load(slots + token - into_page, (slot >= 0) & (token >= into_page), other=-1)
        held = centers(descriptor) + multiple(page_start // 2, 8) + head * CODEC.dim
        fresh = first_slot == slot - into_page  # whether the page's first token is in this step too
        center = load_or_make_centers(source, strides, into_page, fresh, slot >= 0, held, CODEC)
    store_encoded(x, center, slot >= 0, target, scales(descriptor, SIDE), place, CODEC, NATIVE_FP8)


@dataclass(frozen=True)
class Callers:
    """The constexprs of `write_pages`: how the caller's pages lie. A tuple is for keys and values."""

    page_size: int
    slots_type: Any
    strides: tuple[tuple[int, ...], ...]  # as [pages, page_size, heads, head_dim]
    grains: tuple[int, ...]
    scale_types: tuple[Any, ...]


class Targets(NamedTuple):
    """What `write_pages` passes in place of a descriptor: addresses, for the keys and the values."""

    pages: tuple[Any, Any]
    scales: tuple[Any, Any]
    slots: Any
    slots_stride: Any
    slot_count: Any  # in all the pages


@inline
def write_to_callers(
    x,
    vector,
    live,
    at,
    scale,
    SIDE: tl.constexpr,
    CODEC: tl.constexpr,
    C: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
):
    """`write_to_slots` for a caller's pages, with any strides. A slot outside them is skipped."""
    STRIDES: tl.constexpr = C.strides[SIDE]
    token, head = vector // CODEC.heads, vector % CODEC.heads
    slot = int64(tl.load(pointer(at.slots, C.slots_type) + token * at.slots_stride, live, other=0))
    live = live & (slot >= 0) & (slot < at.slot_count)
    start = slot // C.page_size * STRIDES[0] + slot % C.page_size * STRIDES[1] + head * STRIDES[2]
    target = pointer(at.pages[SIDE], CODEC.stored, C.grains[SIDE]) + multiple(start, C.grains[SIDE])
    if CODEC.stored.is_fp8():
        divisor = load_scale(at.scales[SIDE], scale, head[:, None], C.scale_types[SIDE])
        x = to_fp8(tl.div_rn(convert(x, CODEC.outside, tl.float32), divisor), CODEC.stored, NATIVE_FP8)
    else:
        x = convert(x, CODEC.outside, CODEC.stored, NATIVE_FP8)
    element = int64(tl.arange(0, CODEC.tile_dim)) * STRIDES[3]
    tl.store(target[:, None] + element[None, :], x, element_mask(live, CODEC))


@triton.jit
def append_to_pages(
    pages,
    k,
    v,
    k_strides,
    v_strides,
    tokens,
    page_scales,
    K: tl.constexpr,
    V: tl.constexpr,
    CALLERS: tl.constexpr,
    VECTORS: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """A program writes one tile of the keys and one of the values.

    `pages` is a layer's descriptor. Or it is `Targets`, and then `CALLERS` and `page_scales` describe those.
    """
    vector = int64(tl.program_id(0)) * VECTORS + tl.arange(0, VECTORS)
    k_source, k_live = vector_pointers(k, k_strides, 0, vector, tokens, K)
    v_source, v_live = vector_pointers(v, v_strides, 0, vector, tokens, V)
    chain(CHAINED)
    keys = tl.load(k_source, element_mask(k_live, K), other=0.0)
    values = tl.load(v_source, element_mask(v_live, V), other=0.0)
    if CALLERS is None:
        write_to_slots(keys, k_source, k_strides, vector, k_live, pages, tokens, 0, K, NATIVE_FP8)
        write_to_slots(values, v_source, v_strides, vector, v_live, pages, tokens, 1, V, NATIVE_FP8)
    else:
        write_to_callers(keys, vector, k_live, pages, page_scales[0], 0, K, CALLERS, NATIVE_FP8)
        write_to_callers(values, vector, v_live, pages, page_scales[1], 1, V, CALLERS, NATIVE_FP8)


@inline
def page_offset(descriptor, page, TYPE: tl.constexpr):
    """A page's offset from page 0, in elements of TYPE."""
    BYTES: tl.constexpr = TYPE.primitive_bitwidth // 8
    return int64(page) * multiple(tl.load(field(descriptor, PAGE_BYTES)) // BYTES, 16 // BYTES)


@inline
def widen_tile(
    target, source, to, page, vector, SIDE: tl.constexpr, CODEC: tl.constexpr, NATIVE_FP8: tl.constexpr
):
    """Dequantizes some keys (SIDE 0) or values (1) from `page` of `source` into page `to` of `target`.

    `source` and `target` are layers' descriptors, and `vector` [VECTORS] is `head * PAGE_SIZE + offset`.
    """
    live = vector < CODEC.heads * PAGE_SIZE
    element = (vector * CODEC.dim)[:, None] + tl.arange(0, CODEC.tile_dim)[None, :]
    stored = data(source, SIDE, CODEC.stored) + page_offset(source, page, tl.int8) + element
    scale = scales(source, SIDE) + page_offset(source, page, tl.float32) + vector
    center = centers(source) + page_offset(source, page, tl.bfloat16) + vector // PAGE_SIZE * CODEC.dim
    out = data(target, SIDE, CODEC.outside) + page_offset(target, to, CODEC.outside) + element
    tl.store(out, load_dequantized(stored, scale, center, live, CODEC, NATIVE_FP8), element_mask(live, CODEC))


@triton.jit
def widen_pages(
    target,
    source,
    targets,
    sources,
    page_tiles,
    K: tl.constexpr,
    V: tl.constexpr,
    VECTORS: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
):
    """Dequantizes 8-bit pages from the layer `source` to the layer `target`. A program takes one tile.

    `targets` and `sources` are int32 arrays of page numbers.
    """
    move, tile = tl.program_id(0) // page_tiles, tl.program_id(0) % page_tiles
    to, page = tl.load(pointer(targets, tl.int32) + move), tl.load(pointer(sources, tl.int32) + move)
    vector = tile * VECTORS + tl.arange(0, VECTORS)
    widen_tile(target, source, to, page, vector, 0, K, NATIVE_FP8)
    widen_tile(target, source, to, page, vector, 1, V, NATIVE_FP8)


@inline
def rounded_head(descriptor, page, head, SIDE: tl.constexpr, F: tl.constexpr):
    """The `Rounded` keys (SIDE 0) or values (1) of one head in a page of a layer."""
    words = data(descriptor, SIDE, tl.int16) + page_offset(descriptor, page, tl.int16)
    pairs = scales(descriptor, SIDE, F.dtype) + page_offset(descriptor, page, F.dtype)
    return Rounded(words + head * (PAGE_SIZE * F.words), pairs + head * (2 * F.pairs))


@inline
def exact_head(descriptor, page, head, SIDE: tl.constexpr, F: tl.constexpr):
    """Pointers [PAGE_SIZE, tile_dim] to one head's keys (SIDE 0) or values (1) in an exact page."""
    start = data(descriptor, SIDE, F.dtype) + page_offset(descriptor, page, F.dtype)
    vector = head * PAGE_SIZE + tl.arange(0, PAGE_SIZE)
    return start + vector[:, None] * F.dim + tl.arange(0, F.tile_dim)[None, :]


@triton.jit
def round_pages(rounded, exact, tokens, layers, K: tl.constexpr, V: tl.constexpr, CHAINED: tl.constexpr):
    """Rounds the pages that leave the exact ones in this step, in `layers` layers of one format.

    `rounded` and `exact` are the first layer's descriptors. A program takes one head of one layer, in every
    so many of the step's moves, until it meets the -1 that ends them.
    """
    head, layer = tl.program_id(0) % K.heads, tl.program_id(0) // K.heads % layers
    move, workers = tl.program_id(0) // K.heads // layers, tl.num_programs(0) // K.heads // layers
    skip = int64(layer) * (DESCRIPTOR_FIELDS * 8)
    rounded, exact = int64(rounded) + skip, int64(exact) + skip
    step = step_of(rounded)
    sources, targets = section(step, POSITIONS, tokens), section(step, SLOTS, tokens)
    target = tl.load(targets + move, move < tokens, other=-1)
    chain(CHAINED)
    while target >= 0:
        source = tl.load(sources + move)
        store_rounded(rounded_head(rounded, target, head, 0, K), exact_head(exact, source, head, 0, K), K)
        store_rounded(rounded_head(rounded, target, head, 1, V), exact_head(exact, source, head, 1, V), V)
        move += workers
        target = tl.load(targets + move, move < tokens, other=-1)


@inline
def widen_head(target, source, F: tl.constexpr):
    """Dequantizes one head of a `Rounded` page, to the pointers `target` [PAGE_SIZE, tile_dim]."""
    x = load_rounded(source, PAGE_SIZE, 0, F.tile_dim, F)
    tl.store(target, x, tl.arange(0, F.tile_dim)[None, :] < F.dim)


@triton.jit
def widen_rounded(target, source, targets, sources, K: tl.constexpr, V: tl.constexpr):
    """`widen_pages` for 4-bit pages. A program takes one head of a page."""
    move, head = tl.program_id(0) // K.heads, tl.program_id(0) % K.heads
    to, page = tl.load(pointer(targets, tl.int32) + move), tl.load(pointer(sources, tl.int32) + move)
    widen_head(exact_head(target, to, head, 0, K), rounded_head(source, page, head, 0, K), K)
    widen_head(exact_head(target, to, head, 1, V), rounded_head(source, page, head, 1, V), V)


@triton.jit
def read_positions(out, descriptor, tokens, BLOCK: tl.constexpr):
    """A program copies a block of the step's positions to `out`, as int64."""
    step, token = step_of(descriptor), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    described = tl.minimum(tl.load(step + TOKENS), tokens)
    position = tl.load(section(step, POSITIONS, tokens) + token, token < described, other=0)
    tl.store(pointer(out, tl.int64) + token, position, token < tokens)
