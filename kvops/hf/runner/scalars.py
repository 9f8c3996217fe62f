"""Models that make a number on the host and copy it to the device, which no graph can hold."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kvops.torch_internals import parse_to


def copies_from_host(error: BaseException) -> bool:
    return "Cannot copy between CPU and CUDA" in str(error)


class ScalarsAsFills(TorchFunctionMode):
    """Turns those copies into fills, which a graph can hold.

    The graph fixes the value, so use it only for code whose numbers are the same at each step.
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
