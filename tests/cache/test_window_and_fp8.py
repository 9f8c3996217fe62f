import math

import pytest
import torch

import kvops
from tests.attention_model import check_attention
from tests.cache.test_kv_cache import ask, snapshot
from tests.helpers import DEVICE, FP8, probe, randn


def test_the_windows_edge(every_backend):
    cache = kvops.KVCache(window=4)
    assert [ask(cache, i, 1)[0] for i in range(6)] == [0, 0.5, 1, 1.5, 2.5, 3.5]


@pytest.mark.parametrize("length", [200, 300])
def test_rollback_after_eviction(both_backends, length):
    cache = kvops.KVCache(window=4)
    for i in range(length):
        cache.append(*probe(i, 1))
    cache.truncate(length - 64)
    assert ask(cache, length - 64, 1) == [length - 65.5]
    before = snapshot(cache)
    with pytest.raises(RuntimeError, match="evicted"):
        cache.truncate(10)
    assert snapshot(cache) == before
    cache.truncate(0)
    assert ask(cache, 0, 2) == [0, 0.5]


def test_a_chunk_longer_than_the_window_and_its_memory_coming_back(both_backends):
    cache = kvops.KVCache(window=4)
    for start in range(0, 300, 50):
        cache.append(*probe(start, 50))
    bound = cache.nbytes
    assert ask(cache, 300, 700) == [position - 1.5 for position in range(300, 1000)]
    assert cache.nbytes > bound
    assert ask(cache, 1000, 1) == [998.5] and cache.nbytes == bound
    with pytest.raises(RuntimeError, match="evicted"):
        cache.attend(probe(0, 700)[0])


def test_sizes():
    x = randn(1, 1, 1, 128, dtype=torch.bfloat16)
    plain, narrow, ring = (
        kvops.KVCache(capacity=4096),
        kvops.KVCache(capacity=4096, dtype=FP8),
        kvops.KVCache(window=4096),
    )
    ring.append(*[x.expand(-1, -1, 99_999, -1)] * 2)
    for cache in (plain, narrow, ring):
        cache.append(x, x)
    assert plain.nbytes == 2 * 4096 * x.nbytes
    assert narrow.nbytes <= 0.52 * plain.nbytes and ring.nbytes <= 1.1 * plain.nbytes


def test_each_token_has_its_own_scale(both_backends):
    cache, x = kvops.KVCache(dtype=FP8), randn(1, 2, 1, 64, dtype=torch.bfloat16)
    sizes = [0, 1, 1000, 1e-12, 1e30]
    for size in sizes:
        cache.append(x * size, x * size)
    assert cache.keys.dtype == torch.bfloat16
    for read, size in zip(cache.keys.split(1, 2), sizes, strict=True):
        torch.testing.assert_close(read, x * size, rtol=2**-4, atol=size * 2**-14)


def test_fp8_keeps_nan_and_saturates_infinity(both_backends):
    cache, x = kvops.KVCache(dtype=FP8), torch.tensor([[[[1, -2, math.nan, -math.inf]]]], device=DEVICE)
    assert cache.update(x, x)[0].nan_to_num(9).flatten().tolist() == pytest.approx([1, -2, 9, -2])


@pytest.mark.parametrize("q_size, v_size", [(1e6, 1e9), (1e-9, 1e-12), (1, 1)])
def test_fp8_attention_has_the_range_of_bf16(on_kernels, q_size, v_size):
    q, k, v = (
        randn(1, heads, tokens, 128, dtype=torch.bfloat16) for heads, tokens in ((4, 1), (1, 700), (1, 700))
    )
    q, k, v = q * q_size, k / q_size, v * v_size
    v[:, :, ::3] = 0
    cache, exact = kvops.KVCache(dtype=FP8), kvops.KVCache(dtype=FP8)
    cache.append(k, v)
    check_attention(cache.attend(q), q, *exact.update(k.float(), v.float()))


@pytest.mark.parametrize("dtype", [None, FP8], ids=str)
@pytest.mark.parametrize(
    "k_dim, v_dim", [(72, 40), (128, 64), (64, 128), (192, 128), (32, 16), (64, 64), (128, 128), (256, 256)]
)
def test_a_prefill_at_each_width(on_kernels, dtype, k_dim, v_dim):
    """Tall tiles take other matrix instructions than decoding does."""
    sizes = (4, k_dim), (2, k_dim), (2, v_dim)
    q, k, v = (randn(1, heads, 290, dim, dtype=torch.bfloat16) for heads, dim in sizes)
    cache, exact = kvops.KVCache(dtype=dtype), kvops.KVCache(dtype=dtype)
    cache.append(k, v)
    check_attention(cache.attend(q), q, *exact.update(k.float(), v.float()))


@pytest.mark.parametrize("dtype", [None, FP8], ids=str)
@pytest.mark.parametrize("dim, group", [(40, 8), (64, 3), (64, 16), (128, 4), (256, 2), (512, 1)])
def test_decoding_at_each_width(on_kernels, dtype, dim, group):
    q, k, v = (randn(2, *shape, dim, dtype=torch.bfloat16) for shape in ((group, 1), (1, 290), (1, 290)))
    cache, exact = kvops.KVCache(dtype=dtype), kvops.KVCache(dtype=dtype)
    cache.append(k, v)
    check_attention(cache.attend(q), q, *exact.update(k.float(), v.float()))
