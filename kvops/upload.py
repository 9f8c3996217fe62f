"""Asynchronous copies of small arrays between host and device, which do not wait for queued GPU work."""

from typing import Any

import numpy as np
import torch


def upload_into(target: torch.Tensor, values: Any) -> torch.Tensor:
    """Queues a copy of host `values` (a list or numpy array) into `target`, and returns `target`.

    The copy goes through pinned memory, so the host does not wait. torch keeps that memory until it has run.
    """
    source = torch.empty(target.shape, dtype=target.dtype, device="cpu", pin_memory=target.is_cuda)
    source.numpy()[:] = values  # through numpy, since torch's CPU copy would wake its thread pool
    return target.copy_(source, non_blocking=target.is_cuda)


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    """A new tensor on `device` with the host `values`, copied without a sync."""
    values = np.asarray(values)
    return upload_into(torch.empty(values.shape, dtype=dtype, device=device), values)


class Download:
    """An asynchronous copy of tensors to the host, which is queued when this object is made."""

    def __init__(self, *tensors: torch.Tensor) -> None:
        device = tensors[0].device
        self._copies = [x.to("cpu", non_blocking=x.is_cuda) for x in tensors]
        self._arrived = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def wait(self) -> list[torch.Tensor]:
        """Waits for these copies, but not for work queued after them, and returns the CPU tensors."""
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._copies
