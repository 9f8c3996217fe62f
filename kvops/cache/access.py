"""What `kvops.hf` needs of a KVCache beyond its public methods."""

import torch

from kvops.cache import operators, tokens
from kvops.cache.kv_cache import KVCache
from kvops.cache.storage import Storage


def dtype_of(cache: KVCache) -> torch.dtype | None:
    """The `dtype` that the cache was created with. None means that it stores what is appended."""
    return cache._history.dtype


def window_of(cache: KVCache) -> int | None:
    return cache._history.window


def storage_of(cache: KVCache) -> Storage | None:
    """The cache's memory and descriptor, or None before the first append."""
    return cache._history.storage


def pin(cache: KVCache, length: int | None) -> None:
    """Keep a window's old tokens, so that the cache can always be truncated to `length`. None unpins."""
    cache._history.positions.pinned = length


def expect_length(cache: KVCache, length: int) -> None:
    """Hint that the cache may reach `length`, so that it grows in larger steps. Nothing is reserved."""
    cache._history.expected_length = length


def is_view_of(x: torch.Tensor, cache: KVCache) -> bool:
    """Whether `x`, a result of `cache.keys` or `cache.values`, aliases the cache's storage."""
    storage = cache._history.storage
    return not x.numel() or (storage is not None and storage.holds(x.data_ptr(), x.data_ptr()))


def overwrite(cache: KVCache, side: int, x: torch.Tensor) -> None:
    """Replace the cache's last keys (side 0) or values (1) with `x`, [batch, heads, tokens, head_dim]."""
    storage = cache._history.storage
    assert storage is not None
    position = cache.length - x.shape[2]
    tokens.write_stored(storage, side, position, tokens.encode(storage, side, position, x.detach()))


def attend_latent(
    cache: KVCache, q: torch.Tensor, rank: int, *, scale: float | None, seq_starts: torch.Tensor | None = None
) -> torch.Tensor:
    """`KVCache.attend` for latent attention: a key is the stored `k` and `v` joined, and a value is `k`.

    `q` is [batch, heads, queries, rank + rope_dim], `seq_starts` is [batch], and the result is [batch, heads,
    queries, rank]. `rank` is the head_dim of `k`, which torch.compile needs for that shape.
    """
    return operators.attend_latent(q, seq_starts, scale, rank, cache._handle)
