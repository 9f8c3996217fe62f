"""The scales of a caller's fp8 pages, which `write_pages` and `paged_attention` take alike."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch

from kvops import kernels
from kvops.formats.layout import Layout
from kvops.ops import checks
from kvops.ops.checks import Shaped

PageScale = Layout | float | None  # as a plan sees `k_scale` or `v_scale`
Numbers = tuple[float | None, ...]  # those two, where they are numbers
SCALED = checks.FP8  # the types of pages that take a scale


def split_scales(k_scale: Any, v_scale: Any) -> tuple[list[torch.Tensor | None], Numbers]:
    """Each scale as a tensor, and each as a number, with None for the form that it does not have."""
    tensors: list[torch.Tensor | None] = []
    found: list[float | None] = []
    for name, scale in (("k_scale", k_scale), ("v_scale", v_scale)):
        is_number = scale is not None and not isinstance(scale, torch.Tensor)
        if is_number and (isinstance(scale, bool) or not isinstance(scale, float | numbers.Real)):
            raise TypeError(f"{name} is {scale!r}: expected a number, a tensor or None")
        if is_number and not 0 < scale < math.inf:
            raise ValueError(f"{name} is {scale}: expected a positive, finite number, or None for no scale")
        tensors.append(None if is_number else scale)
        found.append(float(scale) if is_number else None)
    return tensors, tuple(found)


def either(tensor: Any, number: float | None) -> Any:
    """The inverse of `split_scales`, for one scale."""
    return number if tensor is None else tensor


def check_scales(k_pages: Shaped, v_pages: Shaped, tensors: Sequence[Any], values: Numbers) -> None:
    """Raise unless the results of `split_scales` suit the pages."""
    for name, pages, tensor, number in zip("kv", (k_pages, v_pages), tensors, values, strict=True):
        if pages.dtype not in SCALED and not (tensor is None and number in (None, 1.0)):
            raise ValueError(
                f"{name}_scale is given, but {name}_pages is {pages.dtype}: pass None, except for fp8"
            )
        if tensor is not None:
            checks.check_device(f"{name}_scale", tensor, pages.device)
            checks.check_dtype(f"{name}_scale", tensor.dtype, checks.FLOATS)
            if math.prod(tensor.shape) != 1:
                checks.check_shape(f"{name}_scale", tensor, (pages.shape[2],))


def scale_argument(scale: PageScale) -> "kernels.pages.Scale":
    """A kernel's run-time argument for a scale."""
    if isinstance(scale, Layout):
        return kernels.pages.Scale(1.0, scale.strides[0] if scale.numel > 1 else 0)
    return kernels.pages.Scale(1.0 if scale is None else scale, 0)


def scale_type(scale: PageScale) -> Any:
    """The constexpr that goes with `scale_argument`."""
    return kernels.elements.TYPES[scale.dtype] if isinstance(scale, Layout) else None
