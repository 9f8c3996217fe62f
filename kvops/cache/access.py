"""What `kvops.hf` needs of a KVCache beyond its public methods."""

import torch

from kvops.cache.kv_cache import KVCache
from kvops.cache.storage import Storage


def dtype_of(cache: KVCache) -> torch.dtype | None:
    return cache._history.dtype


def window_of(cache: KVCache) -> int | None:
    return cache._history.window


def storage_of(cache: KVCache) -> Storage | None:
    return cache._history.storage


def pin(cache: KVCache, length: int | None) -> None:
    """Keep a window able to return to `length`, however far it moves on. None lets go."""
    cache._history.positions.pinned = length
