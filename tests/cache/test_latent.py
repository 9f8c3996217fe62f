"""Latent attention, on a dense cache and on pages: a key is both stored sides, and a value is the first."""

import pytest
import torch

import kvops
from kvops.cache import access as dense_access
from kvops.paged.engine_cache import EngineCache
from tests.attention_model import check_attention
from tests.helpers import DEVICE, FP8, as_stored, name_of, randn, random_keys

SHAPES = [
    (16, 512, 64, 1, torch.bfloat16, None),
    (5, 40, 6, 3, torch.float32, None),
    (40, 32, 16, 20, torch.float16, None),
    (4, 64, 16, 1, torch.bfloat16, FP8),
    (4, 64, 16, 2, torch.float32, FP8),
    (4, 64, 16, 1, torch.bfloat16, torch.int8),
    (4, 40, 6, 2, torch.float32, torch.int8),
]
shapes = pytest.mark.parametrize("heads, rank, rope, queries, dtype, stored", SHAPES, ids=name_of)


def check(result, q, latent, k_rope, stored, **options):
    latent, k_rope = as_stored(latent, k_rope, stored)
    check_attention(result, q, torch.cat([latent, k_rope], 3), latent, scale=0.1, **options)


@shapes
@pytest.mark.slow_on_small_tiles
def test_a_dense_cache(every_backend, heads, rank, rope, queries, dtype, stored):
    latent, k_rope = random_keys(2, 1, 150, rank, dtype=dtype), 3 * randn(2, 1, 150, rope, dtype=dtype)
    q, starts = randn(2, heads, queries, rank + rope, dtype=dtype), torch.tensor([0, 70], device=DEVICE)
    cache = kvops.KVCache(dtype=stored)
    cache.append(latent, k_rope)
    result = dense_access.attend_latent(cache, q, rank, scale=0.1, seq_starts=starts)
    check(result, q, latent, k_rope, stored, seq_starts=starts)


@shapes
@pytest.mark.slow
def test_forks_on_pages(every_backend, heads, rank, rope, queries, dtype, stored):
    sides = [random_keys(1, 1, 100 + 2 * queries, width, dtype=dtype) for width in (rank, rope)]
    q, cache = randn(1, heads, 2 * queries, rank + rope, dtype=dtype), EngineCache([None], DEVICE, stored)
    parent = cache.sequence()
    with cache.step([parent], 100):
        cache.append(0, *(x[:, :, :100] for x in sides))
    with cache.step([parent, parent.fork()], queries):
        cache.append(0, *(x[:, :, 100:] for x in sides))
        result = cache.attend_latent(0, q, rank, scale=0.1)

    def rows(x):
        return torch.cat(x.chunk(2, 2))

    whole = [torch.cat([x[:, :, :100].expand(2, -1, -1, -1), rows(x[:, :, 100:])], 2) for x in sides]
    check(rows(result), rows(q), *whole, stored)


def test_attend_itself_takes_no_wider_queries():
    cache = kvops.KVCache()
    cache.append(randn(1, 1, 3, 16), randn(1, 1, 3, 8))
    with pytest.raises(ValueError, match="q has shape"):
        cache.attend(randn(1, 2, 1, 24))
    with pytest.raises(ValueError, match="q has shape"):
        dense_access.attend_latent(cache, randn(1, 2, 1, 16), 16, scale=None)
