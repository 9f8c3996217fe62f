"""Every private torch name that kvops uses, each with its reason."""

import contextlib
import warnings
from typing import Any

import torch
from torch.autograd import forward_ad

# A launch needs these two at every call. The public route builds a Stream object, which takes
# longer than the launch's own Python. CPU builds of torch lack them, and never call them.
current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)

# Takes a tuple. A kernel's write is invisible to autograd unless the version is bumped.
bump_versions = torch._C._increment_version

_dispatch_modes = torch._C._len_torch_dispatch_stack
_functorch_active = torch._C._are_functorch_transforms_active
_jit_tracing = torch._C._is_tracing


def forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def observed() -> bool:
    """Whether a tracer or transform is watching the dispatcher. No public call tells."""
    return bool(_dispatch_modes() or _functorch_active() or _jit_tracing() or forward_ad._current_level >= 0)


def version(x: torch.Tensor) -> int:
    """Counts the in-place writes to `x`."""
    return x._version


def abandon_capture(graph: torch.cuda.CUDAGraph, device: int, pool: Any) -> None:
    """End a capture that failed.

    Once CUDA has invalidated one, `capture_end` raises before it has told the allocator and the
    random generator, and every later random number in the process is an error.
    """
    with warnings.catch_warnings(action="ignore"):  # of empty graphs
        try:
            graph.capture_end()
        except RuntimeError:
            with contextlib.suppress(RuntimeError):  # newer releases have done it
                torch._C._cuda_endAllocateToPool(device, pool)
                torch._C._cuda_releasePool(device, pool)
            nothing = torch.cuda.CUDAGraph()
            nothing.capture_begin(capture_error_mode="thread_local")
            nothing.capture_end()
