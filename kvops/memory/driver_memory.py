"""The device memory that the driver needs to load a kernel or instantiate a graph.

It cannot use the blocks that torch's allocator has cached, so it can run out where torch does not.
"""

import torch

from kvops.interrupts import holding
from kvops.memory import virtual_memory

LOW_BYTES = 512 << 20


def is_low(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < LOW_BYTES


def make_room(device: torch.device) -> None:
    """Empties torch's allocator cache if the device is low on free memory."""
    if is_low(device):
        holding(virtual_memory.capture_lock, torch.cuda.empty_cache)


def ran_out(error: RuntimeError, device: torch.device) -> bool:
    """Whether `error` is probably a kernel that found no memory to load in.

    Neither cuBLAS, Triton nor torch raises an OutOfMemoryError for that, and cuBLAS does not name the cause.
    """
    return any(words in str(error) for words in ("CUBLAS_STATUS", "out of memory")) and is_low(device)
