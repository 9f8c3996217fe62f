"""Reading a cache's descriptor in a kernel, and finding a slot's scale and center in a dense cache.

The descriptor is an int64 array of addresses and sizes: see `kvops/formats/descriptor.py`. A paged layer's
begins with the same five addresses.
"""

import triton.language as tl

from kvops.formats import codec, descriptor
from kvops.kernels.centers import CENTER_RUN
from kvops.kernels.elements import pointer
from kvops.kernels.interpreter import inline, int64

KEYS = tl.constexpr(descriptor.KEYS)
KEY_SCALES = tl.constexpr(descriptor.KEY_SCALES)
CENTERS = tl.constexpr(descriptor.CENTERS)
CAPACITY = tl.constexpr(descriptor.CAPACITY)
MASK = tl.constexpr(descriptor.MASK)
MASK_WIDTH = tl.constexpr(descriptor.MASK_WIDTH)
DROPPED = tl.constexpr(descriptor.DROPPED)
LENGTHS = tl.constexpr(descriptor.LENGTHS)
SCALE_RUN = tl.constexpr(codec.SCALE_RUN)


@inline
def field(cache, index):
    """A pointer to one field of the descriptor at the address `cache`."""
    return pointer(cache, tl.int64) + index


@inline
def data(cache, SIDE: tl.constexpr, TYPE: tl.constexpr):
    """A pointer to the cache's keys (SIDE 0) or values (SIDE 1), as elements of TYPE."""
    return pointer(tl.load(field(cache, KEYS + SIDE)), TYPE, 128 // TYPE.primitive_bitwidth)


@inline
def scales(cache, SIDE: tl.constexpr, TYPE: tl.constexpr = tl.float32):
    """A pointer to a quantized cache's scales for the keys (SIDE 0) or the values (SIDE 1)."""
    return pointer(tl.load(field(cache, KEY_SCALES + SIDE)), TYPE, 128 // TYPE.primitive_bitwidth)


@inline
def centers(cache):
    """A pointer to the centers of a quantized cache's keys."""
    return pointer(tl.load(field(cache, CENTERS)), tl.bfloat16, 8)


@inline
def center_offset(slot, flat_head, flat_heads, DIM: tl.constexpr):
    """Where the center of a slot's run starts, in [runs, flat_heads, DIM]."""
    return (int64(slot // CENTER_RUN) * flat_heads + flat_head) * DIM


@inline
def scale_offset(slot, flat_head, flat_heads):
    """Where a slot's scale is. `flat_head` is `row * heads + head`, and `flat_heads` is `batch * heads`."""
    return (int64(slot // SCALE_RUN) * flat_heads + flat_head) * SCALE_RUN + slot % SCALE_RUN
