"""How kernels store and load one head of a 4-bit page. `FourBitCodec` describes the format.

Attention dequantizes each tile in registers, at two instructions an element, so the softmax sees plain keys.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

from kvops.formats import codec, pages
from kvops.kernels.elements import convert, load_float, to_int8
from kvops.kernels.interpreter import inline
from kvops.kernels.vectors import split_planes

NIBBLES, TOP_CODE = tl.constexpr(codec.NIBBLES), tl.constexpr(codec.TOP_CODE)
PAGE_SIZE = tl.constexpr(pages.PAGE_SIZE)
SCALE_MANTISSA, MIN_STEP = tl.constexpr(codec.SCALE_MANTISSA), tl.constexpr(codec.MIN_STEP)


@dataclass(frozen=True)
class FourBits:
    """The constexprs of a layer's rounded keys, or of its rounded values."""

    heads: int
    dim: int
    tile_dim: int  # `dim` rounded up to a power of two, and to a whole word
    words: int  # in a vector
    dtype: Any  # of the exact pages, and of the scales and minimums
    by_channel: bool  # whether each channel has a scale and a minimum, rather than each token
    pairs: int  # how many (scale, minimum) pairs one head has in a page


class Rounded(NamedTuple):
    """Pointers to one head of a rounded page, from one of its tokens on."""

    words: Any  # int16 [tokens, F.words]
    scales: Any  # [pairs, 2]: a scale, and a minimum


@inline
def store_rounded(target, source, F: tl.constexpr):
    """Rounds the page of one head at the pointers `source` [PAGE_SIZE, tile_dim], into `Rounded` `target`."""
    AXIS: tl.constexpr = 0 if F.by_channel else 1
    live = tl.arange(0, F.tile_dim)[None, :] < F.dim
    x = load_float(source, live)
    finite = tl.abs(x) < float("inf")
    low = tl.min(tl.where(finite & live, x, float("inf")), AXIS)
    high = tl.max(tl.where(finite, tl.where(live, x, float("-inf")), float("inf")), AXIS)
    # Cutting the scale's mantissa, rather than rounding it, keeps the top code within the type's range.
    CUT: tl.constexpr = 23 - min(F.dtype.fp_mantissa_width, SCALE_MANTISSA)
    bits = ((high - low) * (1 / TOP_CODE)).to(tl.int32, bitcast=True) >> CUT << CUT
    scale = convert(bits.to(tl.float32, bitcast=True), tl.float32, F.dtype)
    step = tl.maximum(convert(scale, F.dtype, tl.float32), MIN_STEP)
    inverse = tl.div_rn(tl.full(step.shape, 1, tl.float32), step)
    steps = (x - tl.expand_dims(low, AXIS)) * tl.expand_dims(inverse, AXIS)
    codes = to_int8(tl.where(live & (steps > 0), tl.minimum(steps, TOP_CODE), 0.0)).to(tl.int32)

    word = tl.arange(0, F.tile_dim // NIBBLES)[None, :]
    nibbles = tl.reshape(codes, [PAGE_SIZE, F.tile_dim // NIBBLES, NIBBLES]) << 4 * tl.arange(0, NIBBLES)
    words = target.words + tl.arange(0, PAGE_SIZE)[:, None] * F.words + word
    tl.store(words, tl.sum(nibbles, 2).to(tl.int16), word < F.words)
    pair = tl.arange(0, low.shape[0])
    minimum = tl.where(high < float("inf"), low, float("nan"))
    tl.store(target.scales + 2 * pair, scale, pair < F.pairs)
    tl.store(target.scales + 2 * pair + 1, convert(minimum, tl.float32, F.dtype), pair < F.pairs)


@inline
def load_words(page, TOKENS: tl.constexpr, FIRST: tl.constexpr, WIDTH: tl.constexpr, F: tl.constexpr):
    """The words [TOKENS, WIDTH / 4] that hold WIDTH channels from FIRST on, with 0 past head_dim."""
    word = FIRST // NIBBLES + tl.arange(0, WIDTH // NIBBLES)[None, :]
    return tl.load(page.words + tl.arange(0, TOKENS)[:, None] * F.words + word, word < F.words, other=0)


@inline
def load_rounded(page, TOKENS: tl.constexpr, FIRST: tl.constexpr, WIDTH: tl.constexpr, F: tl.constexpr):
    """A tile [TOKENS, WIDTH] of a `Rounded` page, from channel FIRST on, in the exact pages' type.

    Past head_dim, keys are 0 and values hold their minimum.
    """
    nibbles = load_words(page, TOKENS, FIRST, WIDTH, F)[:, :, None] >> 4 * tl.arange(0, NIBBLES) & TOP_CODE
    codes = tl.reshape(nibbles, [TOKENS, WIDTH]).to(tl.float32)
    pair = FIRST + tl.arange(0, WIDTH)[None, :] if F.by_channel else tl.arange(0, TOKENS)[:, None]
    if F.dtype == tl.float32:
        scale = tl.load(page.scales + 2 * pair, pair < F.pairs, other=0.0)
        minimum = tl.load(page.scales + 2 * pair + 1, pair < F.pairs, other=0.0)
    else:  # one load for both
        both = tl.load(page.scales.to(tl.pointer_type(tl.int32)) + pair, pair < F.pairs, other=0)
        scale = convert(both.to(tl.int16).to(F.dtype, bitcast=True), F.dtype, tl.float32)
        minimum = convert((both >> 16).to(tl.int16).to(F.dtype, bitcast=True), F.dtype, tl.float32)
    return convert(codes * scale + minimum, tl.float32, F.dtype)


def _unpack(kind: str, one: int, anchor: int) -> tl.constexpr:
    """Builds inline PTX that converts the nibbles of two words to four pairs of the 16-bit `kind` of float.

    `one` and `anchor` are such floats' bits. The anchor's last bit is worth 1, so a nibble put in its lowest
    bits gives the anchor plus that integer.
    """
    pairs = one * 0x10001, anchor * 0x10001, (anchor | 0x8000) * 0x10001
    start = "{{.reg .b32 t, one, up, down; mov.b32 one, {}; mov.b32 up, {}; mov.b32 down, {};".format(*pairs)
    each = " shr.b32 t, $4, {1}; lop3.b32 t, t, 0xf000f, up, 0xea; fma.rn.{2}x2 ${0}, t, one, down;"
    return tl.constexpr(start + "".join(each.format(i, 4 * i, kind) for i in range(codec.NIBBLES)) + "}")


def _scale(kind: str) -> tl.constexpr:
    """Builds inline PTX for `code * scale + minimum` on two elements, with each one's pair in a register."""
    sort = "prmt.b32 scale, $2, $3, 0x5410; prmt.b32 low, $2, $3, 0x7632;"
    return tl.constexpr(f"{{.reg .b32 scale, low; {sort} fma.rn.{kind}x2 $0, $1, scale, low;}}")


_UNPACK_FP16, _UNPACK_BF16 = _unpack("f16", 0x3C00, 0x6400), _unpack("bf16", 0x3F80, 0x4300)
_SCALE_FP16, _SCALE_BF16 = _scale("f16"), _scale("bf16")


@inline
def load_planes(page, TOKENS: tl.constexpr, FIRST: tl.constexpr, WIDTH: tl.constexpr, F: tl.constexpr):
    """`load_rounded` for a 16-bit type, by instructions that take two elements each. They need sm_80.

    It returns the tile as four planes (see `vectors.py`), so every step is elementwise. Triton then loads the
    words straight into a product's registers, and dequantizes them there.
    """
    UNPACK: tl.constexpr = _UNPACK_BF16 if F.dtype == tl.bfloat16 else _UNPACK_FP16
    SCALE: tl.constexpr = _SCALE_BF16 if F.dtype == tl.bfloat16 else _SCALE_FP16
    words = load_words(page, TOKENS, FIRST, WIDTH, F)
    codes = tl.inline_asm_elementwise(
        UNPACK, "=r,=r,=r,=r,r", [words], (tl.int16, tl.int16, tl.int16, tl.int16), is_pure=True, pack=2
    )
    pairs = page.scales.to(tl.pointer_type(tl.int32))
    if F.by_channel:
        dim = FIRST + tl.arange(0, WIDTH)
        pairs = split_planes(tl.load(pairs + dim, dim < F.dim, other=0)[None, :])
    else:
        pair = tl.load(pairs + tl.arange(0, TOKENS))[:, None]
        pairs = pair, pair, pair, pair
    planes = ()
    for i in tl.static_range(NIBBLES):
        operands = codes[i], pairs[i]
        planes += (tl.inline_asm_elementwise(SCALE, "=r,r,r,r", operands, F.dtype, is_pure=True, pack=2),)
    return planes
