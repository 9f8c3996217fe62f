"""The codecs in plain torch: the back end where Triton cannot run. Nothing here checks an argument."""

import torch

from kvops.formats.codec import CENTER_DTYPE, FP8, FP16_MAX, FP16_OVERSHOOT, LARGEST, MIN_SCALE


def as_center(key: torch.Tensor) -> torch.Tensor:
    return key.float().to(CENTER_DTYPE).nan_to_num(0, 0, 0)


def quantize(
    x: torch.Tensor, dtype: torch.dtype, centers: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """8-bit vectors, and a scale for each that puts its largest finite element at the type's largest."""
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
    x = data.float() * scales[..., None]
    return x if centers is None else torch.where(scales[..., None] < 0, centers - x, x)


def from_rounded(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`x.to(dtype)`, but what quantizing carried just past fp16's largest is clamped, not infinite."""
    if dtype == torch.float16 != x.dtype:
        x = torch.where(x.abs() < FP16_OVERSHOOT, x.clamp(-FP16_MAX, FP16_MAX), x)
    return x.to(dtype)
