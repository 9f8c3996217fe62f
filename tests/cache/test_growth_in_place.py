"""Mapped storage, which only an NVIDIA GPU has."""

import gc
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kvops
from kvops.graphs.capture import capture
from kvops.memory import virtual_memory
from tests.helpers import DEVICE, randn

pytestmark = pytest.mark.gpu


def chunk(tokens):
    return randn(1, 8, 1, 128, dtype=torch.bfloat16).expand(-1, -1, tokens, -1)


def test_growing_copies_nothing_past_a_few_mib_and_wastes_little(launches):
    cache = kvops.KVCache()
    addresses = set()
    chunks = [chunk(1), chunk(255), *(chunk(256) for _ in range(511))]
    for x in chunks:
        large = cache.length * 2048 > 6 << 20
        launches.clear()
        cache.append(x, x)
        if large:
            assert "strided_copy" not in launches
            addresses.add(cache.keys.data_ptr())
    assert len(addresses) == 1 and cache.length == 131_072
    assert cache.nbytes <= 1.05 * 2 * cache.keys.nbytes
    assert torch.equal(cache.values, torch.cat(chunks, 2))


def test_a_view_outlives_its_cache_and_can_be_saved(monkeypatch):
    freed, call = [], virtual_memory.call
    monkeypatch.setattr(
        virtual_memory, "call", lambda name, *args: (freed.append(name), call(name, *args))[1]
    )
    gc.collect()
    cache, x = kvops.KVCache(), chunk(5000)
    keys = cache.update(x, x)[0]
    cache.append(x, x)
    freed.clear()
    del cache
    assert freed.count("cuMemAddressFree") == 1
    torch.save(keys, io.BytesIO())
    assert torch.equal(keys, x)
    del keys
    assert freed.count("cuMemAddressFree") == 2


def test_past_its_reservation_it_grows_by_copying(monkeypatch):
    monkeypatch.setattr(
        virtual_memory.AddressRange,
        "reserve",
        classmethod(lambda cls, device, nbytes, share: cls(device, nbytes, virtual_memory.granule(device))),
    )
    cache, chunks = kvops.KVCache(), [chunk(5000) for _ in range(3)]
    for x in chunks:
        cache.append(x, x)
    assert torch.equal(cache.keys, torch.cat(chunks, 2))


def test_running_out_of_memory_leaves_the_cache_usable():
    """Keys that fit, and values larger than any GPU."""
    cache = kvops.KVCache()
    k = randn(1, 1, 1, 16).expand(-1, -1, 100_000, -1)
    v = randn(1, 1, 1, 4096).expand(-1, -1, 100_000, -1)
    cache.append(k, v)
    before = cache.nbytes, cache.capacity
    with pytest.raises(torch.OutOfMemoryError, match="a cache needs"):
        cache.reserve(torch.cuda.get_device_properties(DEVICE).total_memory // (4096 * 4) + 1000)
    assert (cache.nbytes, cache.capacity) == before
    assert torch.equal(cache.update(k[:, :, :9000], v[:, :, :9000])[1][:, :, ::999], v[:, :, :110])


@pytest.mark.whole_gpu
def test_it_grows_into_torchs_idle_memory_while_another_thread_captures(request):
    cache, x, count = kvops.KVCache(), chunk(5000), torch.zeros(1, device=DEVICE)
    capturing, grown = threading.Event(), threading.Event()

    def slow_step():
        count.add_(1)
        capturing.set()
        grown.wait(1)

    cache.append(x, x)
    count.add_(1)  # loads the kernel
    request.addfinalizer(torch.cuda.empty_cache)
    torch.cuda.empty_cache()
    torch.empty(torch.cuda.mem_get_info()[0] - (768 << 20), dtype=torch.uint8, device=DEVICE)  # left idle
    with ThreadPoolExecutor(1) as other:
        graph = other.submit(capture, slow_step, count.device)
        graph.add_done_callback(lambda _: capturing.set())  # in case it fails first
        capturing.wait()
        cache.reserve(500_000)  # 2 GB
        grown.set()
    graph.result().replay()
    assert count.item() == 2 and cache.capacity >= 500_000 and torch.equal(cache.keys, x)
