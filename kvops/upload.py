"""Copying small arrays to and from a device, without making the host wait for its queued work."""

from typing import Any

import numpy as np
import torch


def upload_into(target: torch.Tensor, values: Any) -> torch.Tensor:
    """From pinned memory a copy is only queued, and torch keeps that memory until it has run."""
    source = torch.empty(target.shape, dtype=target.dtype, device="cpu", pin_memory=target.is_cuda)
    source.numpy()[:] = values  # torch's own copy would wake its threads
    return target.copy_(source, non_blocking=target.is_cuda)


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    values = np.asarray(values)
    return upload_into(torch.empty(values.shape, dtype=dtype, device=device), values)


class Download:
    """Tensors on their way to the host."""

    def __init__(self, *tensors: torch.Tensor) -> None:
        device = tensors[0].device
        self._copies = [x.to("cpu", non_blocking=x.is_cuda) for x in tensors]
        self._arrived = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def wait(self) -> list[torch.Tensor]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._copies
