"""Element types: pointers to them, and conversions between them that match torch's."""

import torch
import triton.language as tl

from kvops.formats import codec
from kvops.kernels.interpreter import from_bf16, inline, int64, to_bf16

FP16_MAX, FP16_OVERSHOOT = tl.constexpr(codec.FP16_MAX), tl.constexpr(codec.FP16_OVERSHOOT)

TYPES = {
    torch.bool: tl.int1,
    torch.int8: tl.int8,
    torch.int16: tl.int16,
    torch.int32: tl.int32,
    torch.int64: tl.int64,
    torch.uint8: tl.uint8,
    torch.uint16: tl.uint16,
    torch.uint32: tl.uint32,
    torch.uint64: tl.uint64,
    torch.float8_e4m3fn: tl.float8e4nv,
    torch.float8_e5m2: tl.float8e5,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}


@inline
def pointer(address, TYPE: tl.constexpr, GRAIN: tl.constexpr = 1):
    """A pointer to TYPE, aligned to GRAIN elements. bool and fp8 travel as bytes: not every GPU has them."""
    if TYPE.primitive_bitwidth <= 8 and tl.int8 != TYPE:
        return tl.multiple_of(int64(address).to(tl.pointer_type(tl.uint8)), GRAIN)
    else:
        return tl.multiple_of(int64(address).to(tl.pointer_type(TYPE)), GRAIN * TYPE.primitive_bitwidth // 8)


@inline
def multiple(x, GRAIN: tl.constexpr):
    """`x` rounded down to a multiple of GRAIN, which also proves to the compiler that it is one."""
    if GRAIN == 1:
        return x
    else:
        return x // GRAIN * GRAIN


@inline
def from_fp8(byte, TYPE: tl.constexpr, NATIVE: tl.constexpr):
    """fp8 bytes as fp16, which holds all of them exactly."""
    if tl.float8e5 == TYPE:
        return (byte.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif NATIVE:
        return byte.to(TYPE, bitcast=True).to(tl.float16)
    else:
        magnitude = byte.to(tl.uint16) & 0x7F
        bits = ((byte.to(tl.uint16) & 0x80) << 8) | tl.where(magnitude == 0x7F, 0x7E00, magnitude << 7)
        return bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256  # the exponents' biases differ by 8


# Of two words, the low bytes go to one half of a register and the high bytes to the other.
_SORT_BYTES = "{.reg .b32 t; .reg .b16 low, high; prmt.b32 t, $1, 0, 0x3120; mov.b32 {low, high}, t;"
_WIDEN_LOW = tl.constexpr(_SORT_BYTES + " cvt.rn.f16x2.e4m3x2 $0, low;}")
_WIDEN_HIGH = tl.constexpr(_SORT_BYTES + " cvt.rn.f16x2.e4m3x2 $0, high;}")


@inline
def from_fp8_pairs(words, NATIVE: tl.constexpr):
    """The low and the high e4m3 bytes of 16-bit words, as fp16."""
    if NATIVE:  # three instructions for four elements, where shifts and casts compile to eight
        low = tl.inline_asm_elementwise(_WIDEN_LOW, "=r,r", [words], tl.float16, is_pure=True, pack=2)
        return low, tl.inline_asm_elementwise(_WIDEN_HIGH, "=r,r", [words], tl.float16, is_pure=True, pack=2)
    else:
        low = from_fp8(words.to(tl.uint8), tl.float8e4nv, False)
        return low, from_fp8((words >> 8).to(tl.uint8), tl.float8e4nv, False)


@inline
def to_fp8(x, TYPE: tl.constexpr, NATIVE: tl.constexpr):
    """fp32 as fp8 bytes: rounded to nearest even, saturated, NaN kept."""
    if NATIVE:
        return x.to(TYPE).to(tl.uint8, bitcast=True)
    else:
        MANTISSA: tl.constexpr = TYPE.fp_mantissa_width
        LEAST_EXPONENT: tl.constexpr = 128 - TYPE.exponent_bias
        LARGEST: tl.constexpr = 448.0 if tl.float8e4nv == TYPE else 57344.0
        magnitude = tl.minimum(tl.abs(x), LARGEST)
        exponent = tl.maximum(magnitude.to(tl.int32, bitcast=True) >> 23, LEAST_EXPONENT)
        # The last bit of this power of two is worth one fp8 step, so adding it makes the adder round.
        anchor = (exponent + (23 - MANTISSA)) << 23
        steps = (magnitude + anchor.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - anchor
        code = tl.where(x != x, 0x7F, ((exponent - LEAST_EXPONENT) << MANTISSA) + steps)
        return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


# A GPU's own conversion of integers is too slow for a cache's bandwidth. With its sign bit flipped, a byte
# is the low half of the fp16 number 1152 (0x6480) plus that integer.
def _widen_int8(*selectors: int) -> tl.constexpr:
    """Builds inline PTX that converts int8 to fp16.

    The PTX takes four bytes. Each `prmt` selector picks two of them, and fills one output register.
    """
    start = f"{{.reg .b32 t, base; xor.b32 t, ${len(selectors)}, 0x80808080; mov.b32 base, 0x64806480;"
    widen = " prmt.b32 ${0}, t, base, {1:#x}; sub.f16x2 ${0}, ${0}, base;"
    return tl.constexpr(start + "".join(widen.format(*each) for each in enumerate(selectors)) + "}")


_INT8_ALL, _INT8_LOW, _INT8_HIGH = _widen_int8(0x5150, 0x5352), _widen_int8(0x5250), _widen_int8(0x5351)


@inline
def from_int8(x, PTX: tl.constexpr):
    """int8 as fp16: by inline PTX on NVIDIA GPUs, and otherwise by the same trick in Triton."""
    if PTX:
        return tl.inline_asm_elementwise(_INT8_ALL, "=r,=r,r", [x], tl.float16, is_pure=True, pack=4)
    else:
        return (x.to(tl.uint8, bitcast=True).to(tl.uint16) ^ 0x6480).to(tl.float16, bitcast=True) - 1152


@inline
def from_int8_pairs(words, PTX: tl.constexpr):
    """Splits 16-bit words into their low and their high int8 bytes, each converted to fp16."""
    if PTX:
        low = tl.inline_asm_elementwise(_INT8_LOW, "=r,r", [words], tl.float16, is_pure=True, pack=2)
        return low, tl.inline_asm_elementwise(_INT8_HIGH, "=r,r", [words], tl.float16, is_pure=True, pack=2)
    else:
        return from_int8(words.to(tl.uint8), False), from_int8((words >> 8).to(tl.uint8), False)


@inline
def to_int8(x):
    """fp32 as int8: rounded to nearest even, and saturated at 127 either way."""
    anchored = tl.minimum(tl.maximum(x, -127.0), 127.0) + 3 * 2.0**22  # the sum's last bit is worth 1
    return anchored.to(tl.int32, bitcast=True).to(tl.int8)


@inline
def convert(x, FROM: tl.constexpr, TO: tl.constexpr, NATIVE_FP8: tl.constexpr = False):
    """Converts `x` from the element type FROM to TO, rounding as torch does.

    `x` is as loaded through `pointer(..., FROM)`, and the result is ready to store through `pointer(...,
    TO)`. So bool and fp8 come and go as bytes.
    """
    if FROM != TO:
        if tl.int1 == FROM:
            x = (x != 0).to(tl.uint8)
        elif tl.bfloat16 == FROM:
            x = from_bf16(x)
        elif FROM.is_fp8():
            x = from_fp8(x, FROM, NATIVE_FP8)

        if tl.int1 == TO:
            x = (x != 0).to(tl.uint8)
        elif tl.bfloat16 == TO:
            x = to_bf16(x.to(tl.float32))
        elif tl.float16 == TO:
            x = x.to(tl.float32).to(tl.float16)
        elif TO.is_fp8():
            x = to_fp8(x.to(tl.float32), TO, NATIVE_FP8)
        else:
            x = x.to(TO)
    return x


@inline
def load_float(at, mask):
    """Loads from the pointers `at` and converts to fp32, with 0 outside the mask."""
    return convert(tl.load(at, mask, other=0.0), at.dtype.element_ty, tl.float32)


@inline
def from_rounded(x, TO: tl.constexpr):
    """`convert` for fp32 that was computed from quantized numbers.

    Quantizing can carry a finite fp16 number a little past fp16's largest. That is clamped, not made
    infinite.
    """
    if tl.float16 == TO:
        x = tl.where(tl.abs(x) < FP16_OVERSHOOT, tl.minimum(tl.maximum(x, -FP16_MAX), FP16_MAX), x)
    return convert(x, tl.float32, TO)
