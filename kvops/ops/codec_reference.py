"""The codecs in plain torch: the back end where Triton cannot run. Nothing here checks an argument."""

import torch

from kvops.formats.codec import (
    CENTER_DTYPE,
    CENTER_RUN,
    FP8,
    FP16_MAX,
    FP16_OVERSHOOT,
    LARGEST,
    MIN_SCALE,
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
        pages.centers[page[offset == 0]] = as_center(x[offset == 0])
        centers = pages.centers[page]
    if pages.scales is not None:
        x, scales = quantize(x, codec.stored, centers)
        pages.scales[page, :, offset] = _as_bytes(scales[..., None])
    pages.data[page, :, offset] = _as_bytes(x.to(codec.stored))


def read_slots(codec: Codec, pages: Encoded, slots: torch.Tensor) -> torch.Tensor:
    """The inverse of `write_slots`: a copy, [tokens, heads, head_dim], in fp32 if it was quantized."""
    page, offset = slots // PAGE_SIZE, slots % PAGE_SIZE
    x = pages.data[page, :, offset].view(codec.stored)
    if pages.scales is None:
        return x
    scales = pages.scales[page, :, offset].view(torch.float32)[..., 0]
    return dequantize(x, scales, None if pages.centers is None else pages.centers[page])


def _as_bytes(x: torch.Tensor) -> torch.Tensor:
    """A dense uint8 copy of `x`. Pages are written as bytes, whatever they store."""
    return x.new_empty(x.shape).copy_(x).view(torch.uint8)
