"""Lets a model be captured although it copies a scalar from the host, which no CUDA graph can hold.

The `Runner` retries a capture under `ScalarsAsFills` once the capture has failed for that reason.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kvops.torch_internals import parse_to


def copies_from_host(error: BaseException) -> bool:
    """Whether a capture failed because the model copied a tensor between the host and the GPU."""
    return "Cannot copy between CPU and CUDA" in str(error)


class ScalarsAsFills(TorchFunctionMode):
    """Turns `torch.tensor(number)` and a 0-d CPU tensor's `.to(device)` into fills, which a graph can hold.

    The graph fixes the value, so use this mode only for code whose numbers are the same at each step.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, x = kwargs or {}, args[0] if args else None
        if func is torch.tensor and isinstance(x, int | float):
            return torch.full((), x, **kwargs)
        if func is torch.Tensor.to and type(x) is torch.Tensor and x.is_cpu and not x.ndim:
            device, dtype, *_ = parse_to(*args[1:], **kwargs)
            if device is not None and device.type != "cpu":
                return torch.full((), x.item(), dtype=dtype or x.dtype, device=device)
        return func(*args, **kwargs)
