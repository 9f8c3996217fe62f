import pytest
import torch

import kvops
from kvops.formats.descriptor import RING_GRANULE
from kvops.ops.attention import reference
from tests.cache.test_kv_cache import ask, snapshot
from tests.helpers import INT8, probe, randn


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


@pytest.mark.parametrize("dtype", [None, INT8], ids=str)
def test_a_ring_grows_through_capacities_that_are_not_whole_granules(both_backends, dtype):
    cache, whole, capacities = kvops.KVCache(window=300, dtype=dtype), kvops.KVCache(dtype=dtype), []
    for tokens in (260, 32, 1, 100, 100, 60):
        q, k, v = randn(3, 1, 1, tokens, 16)
        cache.append(k, v)
        whole.append(k, v)
        capacities.append(cache.capacity)
        expected = reference.attention(q, whole.keys, whole.values, None, None, None, 300, None, None)
        torch.testing.assert_close(cache.attend(q), expected, rtol=1e-4, atol=1e-4)
    assert capacities[0] % RING_GRANULE and not capacities[-1] % RING_GRANULE
