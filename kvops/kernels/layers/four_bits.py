"""Dequantizing bitsandbytes' 4-bit weights (NF4 and FP4) in registers, for the matmul in linear.py.

A byte holds two indices into a table of 16 values, and each block of weights has a scale.
"""

import struct
from dataclasses import dataclass

import triton.language as tl

from kvops.kernels.elements import convert
from kvops.kernels.interpreter import inline

SCALES_BLOCK = tl.constexpr(256)  # quantized scales that share one outer scale


@dataclass(frozen=True)
class Format:
    """The constexpr description of a 4-bit weight."""

    table: tuple[int, ...]  # the bit patterns of the 16 values, in the matmul's 16-bit dtype
    block: int  # weights that share a scale
    nested: bool  # double quantization: the scales are bytes, with their own table and outer scales
    ptx: str | None  # from `look_up_ptx`, or None on a GPU that cannot run it


def look_up_ptx(table: tuple[int, ...], bf16: bool) -> str:
    """Inline PTX that dequantizes four packed bytes, given their scales, into four pairs of 16-bit weights.

    `prmt` acts as a lookup in a table of 8 bytes held in registers. So the 16 values are split into low and
    high bytes, and each of those into two halves.
    """
    planes = struct.unpack("<8I", bytes(x >> shift & 0xFF for shift in (0, 8) for x in table))
    lines = [
        ".reg .b32 index, side, a, b, low, high, zero;",
        "mov.b32 zero, 0x80008000;",
        "and.b32 index, $4, 0x77777777;",
        "shr.u32 side, $4, 1;",  # an index's top bit says which half of the table it means
        "lop3.b32 side, side, 0x44444444, 0x32103210, 0xEA;",
    ]
    for first in (0, 2):
        for name, words in (("low", planes[:4]), ("high", planes[4:])):
            lines += [
                f"prmt.b32 a, {words[0]}, {words[1]}, index;",
                f"prmt.b32 b, {words[2]}, {words[3]}, index;",
                f"prmt.b32 {name}, a, b, side;",
            ]
        for pair, order in ((first, 0x4051), (first + 1, 0x6273)):
            lines += [
                f"prmt.b32 a, low, high, {order};",
                f"fma.rn.{'bf16x2' if bf16 else 'f16x2'} ${pair}, a, ${5 + pair}, zero;",
            ]
        lines += ["shr.u32 index, index, 16;", "shr.u32 side, side, 16;"]
    return "{" + " ".join(lines) + "}"


@inline
def load_scales(addresses, block, mask, F: tl.constexpr):
    """Loads the fp32 scales of the weight blocks numbered `block`.

    `addresses[0]` points to the scales. Under double quantization those are bytes, and the other three
    addresses point to their table, the outer scales and the offset.
    """
    FLOATS: tl.constexpr = tl.pointer_type(tl.float32)
    if F.nested:
        index = tl.load(addresses[0].to(tl.pointer_type(tl.uint8)) + block, mask, other=0)
        outer = tl.load(addresses[2].to(FLOATS) + block // SCALES_BLOCK, mask, other=0.0)
        return tl.load(addresses[1].to(FLOATS) + index) * outer + tl.load(addresses[3].to(FLOATS))
    else:
        return tl.load(addresses[0].to(FLOATS) + block, mask, other=0.0)


@inline
def look_up(index, scales, TYPE: tl.constexpr, F: tl.constexpr):
    """`table[index] * scales` in TYPE, by a chain of selects: the portable form of `look_up_ptx`."""
    TABLE: tl.constexpr = F.table
    bits = tl.full(index.shape, 0, tl.uint16)
    for i in tl.static_range(16):
        bits = tl.where(index == i, TABLE[i], bits).to(tl.uint16)
    value = convert(bits.to(TYPE, bitcast=True), TYPE, tl.float32)
    return convert(value * convert(scales, TYPE, tl.float32), tl.float32, TYPE)


@inline
def dequantize(packed, scales, TYPE: tl.constexpr, F: tl.constexpr):
    """Turns packed bytes [rows, depth / 2] and fp32 scales [rows, blocks] into weights [rows, depth]."""
    ROWS: tl.constexpr = packed.shape[0]
    BYTES: tl.constexpr = packed.shape[1]
    scales = convert(scales, tl.float32, TYPE)[:, :, None]
    scales = tl.broadcast_to(scales, [ROWS, 2 * BYTES // F.block, F.block // 2]).reshape(ROWS, BYTES)
    if F.ptx is not None:
        twice = scales.to(tl.uint16, bitcast=True).to(tl.uint32) * 0x10001
        pairs = tl.inline_asm_elementwise(F.ptx, "=r,=r,=r,=r,r,r,r,r,r", [packed, twice], tl.uint32, True, 4)
        first = pairs.to(tl.uint16).to(TYPE, bitcast=True)
        second = (pairs >> 16).to(tl.uint16).to(TYPE, bitcast=True)
    else:
        first, second = look_up(packed >> 4, scales, TYPE, F), look_up(packed & 15, scales, TYPE, F)
    return tl.join(first, second).reshape(ROWS, 2 * BYTES)
