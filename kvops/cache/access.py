"""What `kvops.hf` needs of a KVCache beyond its public methods."""

import torch

from kvops.cache import operators, tokens
from kvops.cache.kv_cache import KVCache
from kvops.cache.storage import Storage


def dtype_of(cache: KVCache) -> torch.dtype | None:
    return cache._history.dtype


def window_of(cache: KVCache) -> int | None:
    return cache._history.window


def storage_of(cache: KVCache) -> Storage | None:
    return cache._history.storage


def pin(cache: KVCache, length: int | None) -> None:
    """Keep a window able to be truncated to `length`, however far it moves on. None ends that."""
    cache._history.positions.pinned = length


def expect_length(cache: KVCache, length: int) -> None:
    """Let the cache grow in larger steps up to `length`. Nothing is reserved."""
    cache._history.expected_length = length


def is_view_of(x: torch.Tensor, cache: KVCache) -> bool:
    """Whether writing to `x`, which `keys` or `values` gave, writes to the cache."""
    storage = cache._history.storage
    return not x.numel() or (storage is not None and storage.holds(x.data_ptr(), x.data_ptr()))


def overwrite(cache: KVCache, side: int, x: torch.Tensor) -> None:
    """Replace the last keys (0) or values (1) that the cache holds."""
    storage = cache._history.storage
    assert storage is not None
    position = cache.length - x.shape[2]
    tokens.write_stored(storage, side, position, tokens.encode(storage, side, position, x.detach()))


def attend_latent(
    cache: KVCache, q: torch.Tensor, rank: int, *, scale: float | None, seq_starts: torch.Tensor | None = None
) -> torch.Tensor:
    """`attend` for latent attention: a key is the stored `k` and `v` joined, and a value is `k`.

    `rank` is the head_dim of `k`, which torch.compile needs for the result's shape.
    """
    return operators.attend_latent(q, seq_starts, scale, rank, cache._handle)
