"""The codecs in plain torch: the back end where Triton cannot run. Nothing here checks an argument."""

import torch
from torch.nn.functional import pad

from kvops.formats.codec import (
    CENTER_DTYPE,
    CENTER_RUN,
    FP8,
    FP16_MAX,
    FP16_OVERSHOOT,
    LARGEST,
    MIN_SCALE,
    MIN_STEP,
    NIBBLES,
    SCALE_MANTISSA,
    TOP_CODE,
    Codec,
    Encoded,
)
from kvops.formats.pages import PAGE_SIZE


def as_center(key: torch.Tensor) -> torch.Tensor:
    """The center of a run whose first key is `key`, [..., head_dim]: bf16, with 0 for NaN and infinity."""
    return key.float().to(CENTER_DTYPE).nan_to_num(0, 0, 0)


def quantize(
    x: torch.Tensor, dtype: torch.dtype, centers: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize `x`, [..., head_dim], to the 8-bit `dtype`. Returns the data, and fp32 scales [...].

    A vector's scale maps its largest finite element to the type's largest. With `centers`, [..., head_dim], a
    vector that is nearer to its center than to 0 is stored less the center, and its scale is negated.
    """
    x, limit = x.float(), LARGEST[dtype]
    if centers is not None:
        nearer = (x - centers).square().sum(-1) < x.square().sum(-1)
        data, scale = quantize(torch.where(nearer[..., None], x - centers, x), dtype)
        return data, torch.where(nearer, -scale, scale)
    scale = (x.abs().nan_to_num(0, 0).amax(-1) * (1 / limit)).clamp(min=MIN_SCALE)
    scaled = (x * scale.reciprocal()[..., None]).clamp(-limit, limit)
    if dtype == FP8:
        return scaled.to(FP8), scale
    return scaled.nan_to_num(0).round().to(dtype), scale.masked_fill(x.isnan().any(-1), torch.nan)


def dequantize(data: torch.Tensor, scales: torch.Tensor, centers: torch.Tensor | None) -> torch.Tensor:
    """The inverse of `quantize`, in fp32. `data` and `centers` are [..., head_dim], and `scales` is [...]."""
    x = data.float() * scales[..., None]
    return x if centers is None else torch.where(scales[..., None] < 0, centers - x, x)


def from_rounded(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`x.to(dtype)` for dequantized numbers.

    Quantization can round a finite fp16 number to just above fp16's largest. Such a number is clamped, where
    a plain conversion would make it infinite.
    """
    if dtype == torch.float16 != x.dtype:
        x = torch.where(x.abs() < FP16_OVERSHOOT, x.clamp(-FP16_MAX, FP16_MAX), x)
    return x.to(dtype)


def encode(codec: Codec, x: torch.Tensor, position: int, open_center: torch.Tensor | None) -> Encoded:
    """Encode `x`, [batch, heads, tokens, head_dim], whose first token goes to `position` of a dense cache.

    For a codec with centers, `open_center` is the stored center of the run that `position` continues:
    [batch, heads, 1, head_dim], or [batch, heads, 0, head_dim] if a run starts there. Floats are returned
    unconverted, since the copy into the cache converts them.
    """
    if not codec.quantized:
        return Encoded(x, None, None)
    if open_center is None:
        return Encoded(*quantize(x, codec.stored), None)
    centers = torch.cat([open_center, as_center(x[:, :, -position % CENTER_RUN :: CENTER_RUN])], 2)
    return Encoded(*quantize(x, codec.stored, _for_each_token(centers, position, x.shape[2])), centers)


def decode(encoded: Encoded, position: int) -> torch.Tensor:
    """The inverse of `encode`: [batch, heads, tokens, head_dim], in fp32 if it was quantized."""
    data, scales, centers = encoded
    if centers is not None:
        centers = _for_each_token(centers, position, data.shape[2])
    return data if scales is None else dequantize(data, scales, centers)


def _for_each_token(centers: torch.Tensor, position: int, tokens: int) -> torch.Tensor:
    """Repeat the runs' centers, [batch, heads, runs, head_dim], for `tokens` tokens from `position` on."""
    return centers.repeat_interleave(CENTER_RUN, 2).narrow(2, position % CENTER_RUN, tokens)


def write_slots(codec: Codec, pages: Encoded, slots: torch.Tensor, x: torch.Tensor) -> None:
    """Encode `x`, [tokens, heads, head_dim], into `slots` [tokens] of `pages`, from `PageFormat.views`."""
    page, offset, centers = slots // PAGE_SIZE, slots % PAGE_SIZE, None
    if pages.centers is not None:
        pages.centers[page[offset == 0]] = _as_bytes(as_center(x[offset == 0]))
        centers = pages.centers[page].view(CENTER_DTYPE)
    if pages.scales is not None:
        x, scales = quantize(x, codec.stored, centers)
        _by_slot(pages.scales)[page, :, offset] = _as_bytes(scales[..., None])
    _by_slot(pages.data)[page, :, offset] = _as_bytes(x.to(codec.stored))


def read_slots(codec: Codec, pages: Encoded, slots: torch.Tensor) -> torch.Tensor:
    """The inverse of `write_slots`: a copy, [tokens, heads, head_dim], in fp32 if it was quantized."""
    page, offset = slots // PAGE_SIZE, slots % PAGE_SIZE
    x = _by_slot(pages.data)[page, :, offset].view(codec.stored)
    if pages.scales is None:
        return x
    scales = _by_slot(pages.scales)[page, :, offset].view(torch.float32)[..., 0]
    return dequantize(x, scales, None if pages.centers is None else pages.centers[page].view(CENTER_DTYPE))


def write_rounded(codec: Codec, pages: Encoded, numbers: torch.Tensor, x: torch.Tensor) -> None:
    """Round `x`, [count, heads, PAGE_SIZE, head_dim], to 4 bits, in the `pages` with these `numbers`."""
    assert pages.scales is not None
    x, axis, dtype = x.float(), 2 if codec.by_channel else 3, codec.read_dtype
    low = x.where(x.isfinite(), torch.inf).amin(axis, keepdim=True)
    high = x.where(x.isfinite(), torch.inf).amax(axis, keepdim=True)
    # Cutting the scale's mantissa, rather than rounding it, keeps the top code within the type's range.
    kept_bits = -round(max(torch.finfo(dtype).eps, 2**-SCALE_MANTISSA) / torch.finfo(torch.float32).eps)
    scale = (((high - low) * (1 / TOP_CODE)).view(torch.int32) & kept_bits).view(torch.float32).to(dtype)
    steps = (x - low) * scale.float().clamp(min=MIN_STEP).reciprocal()
    codes = pad(steps.nan_to_num(0).clamp(0, TOP_CODE).round().int(), (0, -codec.dim % NIBBLES))
    words = (codes.unflatten(3, (-1, NIBBLES)) << _nibble_shifts(x.device)).sum(4).to(torch.int16)
    minimum = low.where(high.isfinite(), torch.nan).to(dtype)
    pages.data[numbers] = _as_bytes(words).flatten(2)
    pages.scales[numbers] = _as_bytes(torch.stack([scale, minimum], 4)).flatten(2)


def read_rounded(codec: Codec, pages: Encoded, numbers: torch.Tensor) -> torch.Tensor:
    """The inverse of `write_rounded`: [count, heads, PAGE_SIZE, head_dim], in the type that was rounded."""
    assert pages.scales is not None
    words = _by_slot(pages.data)[numbers].view(torch.int16)
    codes = (words[..., None] >> _nibble_shifts(words.device) & TOP_CODE).flatten(3)[..., : codec.dim]
    shape = (1, codec.dim, 2) if codec.by_channel else (PAGE_SIZE, 1, 2)
    scale, minimum = pages.scales[numbers].view(codec.read_dtype).unflatten(2, shape).float().unbind(4)
    return (codes * scale + minimum).to(codec.read_dtype)


def _nibble_shifts(device: torch.device) -> torch.Tensor:
    return 4 * torch.arange(NIBBLES, dtype=torch.int32, device=device)


def _by_slot(array: torch.Tensor) -> torch.Tensor:
    """One of `PageFormat.views`, as [pages, heads, PAGE_SIZE, bytes]."""
    return array.unflatten(2, (PAGE_SIZE, -1))


def _as_bytes(x: torch.Tensor) -> torch.Tensor:
    """A dense uint8 copy of `x`. Pages are written as bytes, whatever they store."""
    return x.new_empty(x.shape).copy_(x).view(torch.uint8)
