"""The codecs: how a cache stores its keys or its values. No other host code tells stored dtypes apart.

A codec says which arrays it stores (data, scales, centers) and what attention must know to read them.
`descriptor.py` and `pages.py` lay those arrays out for the dense and the paged cache. A stored format is:

- a subclass of `Codec` here, with an entry in `QUANTIZED`;
- its encoding in plain torch, in `kvops/ops/codec_reference.py`;
- its loading and storing of a tile, in `kvops/kernels/codec.py`, or for 4 bits in `nibbles.py` beside it.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from kvops.formats.layout import Layout, cdiv

FP8, INT4 = torch.float8_e4m3fn, torch.int4  # type: ignore[attr-defined]  # torch's stubs lack int4
LARGEST = {FP8: 448.0, torch.int8: 127.0}  # the largest magnitude of each 8-bit type
MIN_SCALE = 2.0**-64  # keeps attention's weights, which carry 1 / scale, within fp32
CENTER_RUN, CENTER_DTYPE = 32, torch.bfloat16
NIBBLES, TOP_CODE = 4, 15  # the 4-bit codes in a 16-bit word, and the largest code
SCALE_MANTISSA = 19  # the most bits after a 4-bit scale's point: then `code * scale` is exact in fp32
MIN_STEP = 2.0**-126  # the least scale that 4-bit codes are computed with: its inverse is finite
SCALE_RUN = 64  # a dense cache stores the scales of this many consecutive tokens of a head together
FP16_MAX = 65504.0
FP16_OVERSHOOT = FP16_MAX * 9 / 8  # how far rounding to 8 bits can carry an fp16 number
# Once this many (query, head) pairs read each 8-bit key, it pays to dequantize (widen) a copy first.
WIDEN_PAIRS = 192
MAX_DIM = 8192  # an append holds a whole vector in one tile


class Array(NamedTuple):
    """One array that a codec stores. Each head has `width` elements for every `run` consecutive tokens."""

    heads: int
    width: int
    dtype: torch.dtype
    run: int

    def nbytes(self, tokens: int) -> int:
        """Bytes for `tokens` tokens of one sequence, in all heads."""
        return self.heads * self.width * self.dtype.itemsize * tokens // self.run


class Encoded(NamedTuple):
    """Keys or values as they are stored: a tensor for each of the codec's arrays, or None if it lacks one."""

    data: torch.Tensor
    scales: torch.Tensor | None
    centers: torch.Tensor | None


class _CodecFields(NamedTuple):
    """A codec is a tuple because every call hashes one, as part of its plan's key."""

    heads: int
    dim: int
    stored: torch.dtype  # the cache's `dtype`
    read_dtype: torch.dtype  # the dtype that reading the cache returns
    centered: bool  # whether vectors may be stored relative to a center
    by_channel: bool = False  # whether scales belong to a page's channels, rather than to tokens


class Codec(_CodecFields):
    """How one layer's keys, or its values, are stored. This base class stores plain floats."""

    __slots__ = ()
    quantized = False  # whether reading must dequantize, so that no view of the storage can be returned

    @classmethod
    def for_input(cls, x: Layout, stored: torch.dtype, *, is_keys: bool) -> Codec:
        """The codec that stores tensors like `x`, [batch, heads, tokens, head_dim], as `stored`."""
        return cls(x.shape[1], x.shape[3], stored, stored, centered=False)

    @property
    def data(self) -> Array:
        return Array(self.heads, self.dim, self.stored, 1)

    @property
    def scales(self) -> Array | None:
        return None

    @property
    def centers(self) -> Array | None:
        return None

    @property
    def bits(self) -> int:
        """Bits in one stored element."""
        return 8 * self.stored.itemsize

    @property
    def saved_dtype(self) -> torch.dtype:
        """The dtype of `data` in a saved cache."""
        return self.stored

    @property
    def loads_in_pairs(self) -> bool:
        """Whether attention can load two values of a vector as one 16-bit word."""
        return False

    def dot_dtype(self, q_dtype: torch.dtype) -> torch.dtype:
        """The dtype that attention converts a tile to, to multiply it by queries of `q_dtype`."""
        return q_dtype if q_dtype == self.stored else torch.float32

    def is_stored_as(self, dtype: torch.dtype) -> bool:
        """Whether the stored bits are numbers of `dtype`, so that they need no conversion."""
        return self.stored == dtype

    def widened(self) -> Codec:
        """The codec of a dequantized copy."""
        return Codec(self.heads, self.dim, self.read_dtype, self.read_dtype, centered=False)


class ByteCodec(Codec):
    """Elements of one byte. This class has no scales: it is the fp8 of the pages that a caller manages."""

    __slots__ = ()

    @property
    def loads_in_pairs(self) -> bool:
        return self.dim % 2 == 0 and self.stored != torch.float8_e5m2

    def dot_dtype(self, q_dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if q_dtype == torch.float32 else torch.float16  # 8 bits widen fastest to fp16


class EightBitCodec(ByteCodec):
    """int8 or fp8, with an fp32 scale for each vector. Keys are also centered.

    Some models' keys have a few huge channels that change little from token to token, and would take all of
    8 bits' precision. So each run of 32 positions has a center: its first key, in bf16. A key that is nearer
    to the center than to 0 is stored as `key - center`, and marked by a negative scale. Any other key is
    stored as it is, so a first key that is padding, huge or NaN harms no other.
    """

    __slots__ = ()
    quantized = True

    @classmethod
    def for_input(cls, x: Layout, stored: torch.dtype, *, is_keys: bool) -> Codec:
        return cls(x.shape[1], x.shape[3], stored, x.dtype, centered=is_keys)

    @property
    def scales(self) -> Array:
        return Array(self.heads, SCALE_RUN, torch.float32, SCALE_RUN)

    @property
    def centers(self) -> Array | None:
        return Array(self.heads, self.dim, CENTER_DTYPE, CENTER_RUN) if self.centered else None

    @property
    def saved_dtype(self) -> torch.dtype:
        return torch.uint8  # pickle cannot load fp8 tensors


class FourBitCodec(Codec):
    """int4, for whole pages that were first stored exactly. An element is `minimum + code * scale`.

    Keys have a scale and a minimum for each channel of a page, so a few huge channels cost the others
    nothing. Values have them for each token. Both numbers are in the input's type, and so have its range.
    If a channel of keys or a token's values are not all finite, their minimum is NaN.

    A 16-bit word holds four consecutive channels, the first in its lowest bits. Past head_dim, codes are 0.
    """

    __slots__ = ()
    quantized = True

    @classmethod
    def for_input(cls, x: Layout, stored: torch.dtype, *, is_keys: bool) -> Codec:
        return cls(x.shape[1], x.shape[3], stored, x.dtype, centered=False, by_channel=is_keys)

    @property
    def data(self) -> Array:
        return Array(self.heads, cdiv(self.dim, NIBBLES), torch.int16, 1)

    @property
    def scales(self) -> Array:
        """(scale, minimum) pairs."""
        width, run = (2 * self.dim, CENTER_RUN) if self.by_channel else (2, 1)
        return Array(self.heads, width, self.read_dtype, run)

    @property
    def bits(self) -> int:
        return 4

    def dot_dtype(self, q_dtype: torch.dtype) -> torch.dtype:
        return self.widened().dot_dtype(q_dtype)


Codecs = tuple[Codec, Codec]  # the keys' and the values'. `side` indexes it: 0 for keys, 1 for values
QUANTIZED: dict[torch.dtype, type[Codec]] = {
    FP8: EightBitCodec,
    torch.int8: EightBitCodec,
    INT4: FourBitCodec,
}


def codec_class(dtype: torch.dtype | None) -> type[Codec]:
    """The kind of codec that a cache's `dtype` argument asks for."""
    return Codec if dtype is None else QUANTIZED.get(dtype, Codec)


def codecs_for(k: Layout, v: Layout, dtype: torch.dtype | None = None) -> Codecs:
    """The codecs that store `k` and `v` as `dtype`, or by default each in its own dtype."""
    for_input = codec_class(dtype).for_input
    return for_input(k, dtype or k.dtype, is_keys=True), for_input(v, dtype or v.dtype, is_keys=False)


def callers_codecs(k: Layout, v: Layout) -> Codecs:
    """The codecs of pages that a caller manages, whose only scales are the caller's own."""
    for_input = (ByteCodec if k.dtype.itemsize == 1 else Codec).for_input
    return for_input(k, k.dtype, is_keys=True), for_input(v, v.dtype, is_keys=False)


def arrays_of(codecs: Codecs) -> tuple[Array | None, ...]:
    """One layer's arrays, in the order of a descriptor's addresses. Absent arrays are None, and come last."""
    k, v = codecs
    return k.data, v.data, k.scales, v.scales, k.centers


def pays_to_widen(codecs: Codecs, q: torch.Tensor, readers: float) -> bool:
    """Whether to attend over a dequantized copy, rather than dequantize again for each tile of queries.

    `q` is [batch, heads, tokens, head_dim], and `readers` of its tokens read the average key.
    """
    k, v = codecs
    return (
        k.quantized
        and q.dtype == k.read_dtype == v.read_dtype
        and readers * q.shape[1] >= WIDEN_PAIRS * k.heads
    )


def runs_of(start: int, stop: int) -> range:
    """The numbers of the center runs that hold the positions `start <= p < stop`.

    If `start == stop`, the result is the run that `start` continues, or is empty if a run begins there.
    """
    return range(start // CENTER_RUN, cdiv(stop, CENTER_RUN))
