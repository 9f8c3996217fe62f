"""The device memory that the driver needs to map pages, load a kernel or instantiate a graph.

It cannot use the blocks that torch's allocator has cached, so it can run out where torch does not.
"""

import torch

from kvops.memory.virtual_memory import empty_torch_cache

LOW_BYTES = 512 << 20
DEVICE_SHARE = 0.85  # the share of free memory that pages may take; the rest is for activations
UNLIMITED = 2**62


def free_bytes(device: torch.device, wanted: int = 0) -> int:
    """What the device could still give, counting the memory that torch's allocator holds idle.

    torch cannot give back a graph's pool, or a segment that is partly in use. So if `wanted` bytes would
    need idle memory, its cache is emptied, and only what is then free counts.
    """
    if device.type != "cuda":
        return UNLIMITED
    if (free := torch.cuda.mem_get_info(device)[0]) < wanted:
        empty_torch_cache()
        return torch.cuda.mem_get_info(device)[0]
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def is_low(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < LOW_BYTES


def make_room(device: torch.device) -> None:
    """Empties torch's allocator cache if the device is low on free memory."""
    if is_low(device):
        empty_torch_cache()


def ran_out(error: RuntimeError, device: torch.device) -> bool:
    """Whether `error` is probably a kernel that found no memory to load in.

    Neither cuBLAS, Triton nor torch raises an OutOfMemoryError for that, and cuBLAS does not name the cause.
    """
    return any(words in str(error) for words in ("CUBLAS_STATUS", "out of memory")) and is_low(device)
