"""Naming a cache to an operator, for torch.compile.

A handle is a number in a CPU tensor, so one compiled graph serves any cache at any length and the
cache may grow. Every operator claims to mutate the handle, which keeps them in order.
"""

import itertools
import weakref
from typing import Any

import torch

# The compiler's own graphs would replay such operators without the host's part.
TAGS = (torch.Tag.cudagraph_unsafe,)

_caches: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_next_id = itertools.count()


def new_handle(cache: Any) -> torch.Tensor:
    cache_id = next(_next_id)
    _caches[cache_id] = cache
    with torch.inference_mode(False):
        return torch.tensor([cache_id], device="cpu")


def cache_of(handle: torch.Tensor) -> Any:
    return _caches[int(handle)]
