"""Calls into the CUDA driver, for what torch has no interface to."""

import functools
import importlib
from typing import Any

import torch


@functools.cache
def bindings() -> Any:
    """Imported on first use, since only CUDA builds of torch install them."""
    return importlib.import_module("cuda.bindings.driver")


def call(function: str, *args: Any) -> Any:
    """Returns the function's first result, if it has any. A status other than success is raised."""
    status, *results = getattr(bindings(), function)(*args)
    if status == bindings().CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(f"CUDA out of memory in {function}")
    if status != bindings().CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function} failed with {status.name}")
    return results[0] if results else None
