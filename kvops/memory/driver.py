"""Calls into the CUDA driver API, for virtual memory and streams, where torch has no interface."""

import functools
import importlib
from typing import Any

import torch


@functools.cache
def bindings() -> Any:
    """The driver's Python bindings. Imported on first use, since only CUDA builds of torch install them."""
    return importlib.import_module("cuda.bindings.driver")


def call(function: str, *args: Any) -> Any:
    """Calls the driver function of that name, and returns its first result or None. Raises if it fails."""
    status, *results = getattr(bindings(), function)(*args)
    if status == bindings().CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(f"CUDA out of memory in {function}")
    if status != bindings().CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function} failed with {status.name}")
    return results[0] if results else None
