"""The copies in plain torch: the back end where Triton cannot run. Nothing here checks an argument."""

import torch


def convert(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`x.to(dtype)`, except that fp8 saturates."""
    if x.dtype == dtype:
        return x
    if dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        largest = torch.finfo(dtype).max
        x = x.float().clamp(-largest, largest)
    return x.to(dtype)


def copy(dst: torch.Tensor, src: torch.Tensor) -> None:
    dst.copy_(convert(src, dst.dtype))


def interleave(dst: torch.Tensor, a: torch.Tensor, b: torch.Tensor, promoted: torch.dtype) -> None:
    """Fills `dst` [..., 2] from `a` and `b`, converting them to `promoted` and then to the dtype of `dst`."""
    copy(dst[..., 0], convert(a, promoted))
    copy(dst[..., 1], convert(b, promoted))
