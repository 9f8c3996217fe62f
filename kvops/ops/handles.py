"""Handles, by which a cache is passed to a custom operator under torch.compile.

An operator cannot take a Python object, so it takes a handle: the cache's id in a CPU tensor. One compiled
graph then serves any cache at any length, and the cache may grow. Every such operator declares that it
mutates the handle, which stops the compiler from reordering them.
"""

import itertools
import weakref
from typing import Any

import torch

# Keeps these operators out of Inductor's CUDA graphs, whose replays would skip the cache's host bookkeeping.
TAGS = (torch.Tag.cudagraph_unsafe,)

_caches: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_next_id = itertools.count()


def new_handle(cache: Any) -> torch.Tensor:
    """Registers `cache`, without keeping it alive, and returns its handle: an int64 CPU tensor [1]."""
    cache_id = next(_next_id)
    _caches[cache_id] = cache
    with torch.inference_mode(False):
        return torch.tensor([cache_id], device="cpu")


def cache_of(handle: torch.Tensor) -> Any:
    """The cache that `new_handle` returned this handle for."""
    return _caches[int(handle)]
