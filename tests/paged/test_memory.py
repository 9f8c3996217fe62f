"""What a PagedCache holds, and what it does when it may not have more."""

import pytest
import torch

import kvops
from kvops.formats.layout import Layout
from kvops.memory.virtual_memory import AddressRange
from tests.helpers import DEVICE, FP8, probe, randn
from tests.paged.model import PAGE, Model, check_integrity, probe_step
from tests.paged.test_sharing import LAYER, PAGE_BYTES, ids


def remembered(model, prompt):
    sequence = model.filled(prompt)
    sequence.remember(prompt)
    model.free(sequence)


def test_a_window_gives_its_pages_back(use_backend):
    use_backend("torch")
    cache = kvops.PagedCache(1, window=100)
    sequence, token_bytes = cache.sequence(), 2 * 16 * 4
    probe_step(cache, [sequence], 1000)
    sequence.truncate(3)  # as far as the start of the last step
    for _ in range(400):
        assert probe_step(cache, [sequence], 1) == pytest.approx(
            [(max(sequence.length - 100, 0) + sequence.length - 1) / 2]
        )
        assert cache.used_bytes <= (100 + 64 + 2 * PAGE) * token_bytes
    with pytest.raises(RuntimeError, match="the window has evicted: expected 0, or at least"):
        sequence.truncate(200)
    sequence.truncate(403 - 64)
    assert sequence.read(0)[1][0, 0, :, 0].tolist() == list(range(239, 339))


@pytest.mark.parametrize("first_bytes, mapped", [(1 << 20, [False, True]), (1, [True, True])])
def test_a_small_pools_first_memory_is_not_mapped(monkeypatch, use_backend, first_bytes, mapped):
    use_backend("torch")
    cache, asked = kvops.PagedCache(1), []
    probe_step(cache, [], 1)
    monkeypatch.setattr("kvops.memory.buffer.SMALL_BYTES", 0)
    monkeypatch.setattr("kvops.paged.pool.FIRST_BYTES", first_bytes)
    monkeypatch.setattr(AddressRange, "reserve", lambda *args: asked.append(args))
    for expected in mapped:
        asked.clear()
        assert probe_step(cache, [cache.sequence()], 300 + 900 * bool(cache.nbytes))[2] == pytest.approx(1)
        assert bool(asked) == expected


def test_at_max_bytes_the_least_recently_used_prefix_goes_first():
    model, prompts = Model(max_bytes=7 * PAGE_BYTES), [ids(2 * PAGE, seed) for seed in range(3)]
    for prompt in prompts:
        remembered(model, prompt)
    model.free(model.sequence(prompts[0]))
    model.filled(ids(3 * PAGE, 9))
    assert [model.sequence(prompt + [0]).length for prompt in prompts] == [2 * PAGE, 0, 2 * PAGE]
    assert model.cache.nbytes == model.cache.used_bytes == 7 * PAGE_BYTES
    model.check()


def test_a_prefix_in_use_is_not_forgotten_in_vain():
    model, old, new = Model(max_bytes=4 * PAGE_BYTES), ids(2 * PAGE), ids(2 * PAGE, 1)
    model.filled(old).remember(old)
    remembered(model, new)
    model.filled(ids(PAGE, 2))
    assert [model.cache.sequence(prompt + [0]).length for prompt in (old, new)] == [2 * PAGE, PAGE]


def test_past_max_bytes_entering_raises_and_nothing_changes():
    model, prompt = Model(max_bytes=4 * PAGE_BYTES + 99), ids(PAGE)
    remembered(model, prompt)
    sequence = model.filled(ids(PAGE + 1, 1))
    with pytest.raises(torch.OutOfMemoryError, match="max_bytes"), model.cache.step([sequence], 3 * PAGE):
        pytest.fail("the step was entered")
    model.check()
    assert model.cache.sequence(prompt + [0]).length == PAGE
    model.step({sequence: ids(3 * PAGE - 1)})
    model.check()


def test_a_first_step_past_max_bytes_raises_at_an_append_and_sets_no_shape():
    cache = kvops.PagedCache(2, max_bytes=3 * PAGE * 2 * 16 * 4)
    sequence = cache.sequence()
    with pytest.raises(torch.OutOfMemoryError, match="max_bytes"):
        probe_step(cache, [sequence], PAGE + 1)
    assert (sequence.length, cache.nbytes) == (0, 0)
    with cache.step([sequence], PAGE + 1):
        for layer in range(2):
            cache.append(layer, *probe(0, PAGE + 1, dim=8))
    check_integrity(cache)


def test_a_prefix_is_forgotten_rather_than_its_page_copied_into_a_full_pool():
    model, prompt = Model(max_bytes=2 * PAGE_BYTES), ids(2 * PAGE)
    remembered(model, prompt)
    model.step({model.sequence(prompt): [5]})
    model.check()


def test_pools_trade_pages_within_max_bytes(both_backends):
    model = Model([LAYER, (8, *LAYER[1:])], max_bytes=24 * PAGE_BYTES)
    sequence = model.filled(ids(12 * PAGE))
    model.step({sequence: []})
    model.truncate(sequence, 12 * PAGE - 1)
    for _ in range(7 * PAGE // 16):
        model.step({sequence: ids(1 if sequence.length < 12 * PAGE else 16)}, attend=False)
    assert sequence.length > 18 * PAGE and model.cache.nbytes <= 24 * PAGE_BYTES
    model.check()


def test_a_prefix_moves_with_its_pages_when_a_pool_shrinks(use_backend):
    use_backend("torch")
    model, prompt = Model([LAYER, (8, *LAYER[1:])], max_bytes=30 * PAGE_BYTES), ids(2 * PAGE)
    in_front = model.filled(ids(12 * PAGE, 1))
    remembered(model, prompt)
    model.free(in_front)
    sequence, windowed = model.sequence(), model.cache._state.tables[1]
    for seed in range(18):
        model.step({sequence: ids(PAGE, seed + 2)}, attend=False)
    assert windowed.capacity < 12 and model.sequence(prompt + [0]).length == 2 * PAGE
    model.check()


def test_a_full_device_takes_prefixes_and_then_refuses(monkeypatch):
    model, prompt = Model(), ids(4 * PAGE)
    remembered(model, prompt)
    sequence, allocate = model.sequence(), Layout.empty

    def full(layout):
        if layout.dtype == torch.uint8:
            raise torch.OutOfMemoryError("the device is full")
        return allocate(layout)

    monkeypatch.setattr(Layout, "empty", full)
    model.step({sequence: ids(PAGE, 1)}, attend=False)
    assert model.cache.sequence(prompt).length == 3 * PAGE
    with pytest.raises(torch.OutOfMemoryError, match="the device is full"):
        model.step({sequence: ids(3 * PAGE + 1)})
    model.check()


def test_release_keeps_only_the_live_pages(both_backends):
    model = Model([LAYER, (40, 2, 1, 8, 24)])
    first, second = model.filled(ids(300)), model.filled(ids(70, 1))
    first.remember(ids(300))
    child = model.fork(second)
    model.free(first)
    model.cache.release()
    assert model.cache.nbytes == model.cache.used_bytes == 3 * (PAGE_BYTES + PAGE_BYTES // 2)
    model.step({second: [1], child: [2]})
    model.check()
    for sequence in (second, child):
        model.free(sequence)
    model.cache.release()
    assert model.cache.nbytes == 0
    model.step({model.sequence(): [1, 2]})
    model.check()


@pytest.mark.slow_on_small_tiles
def test_8_bit_layers_of_two_head_sizes_in_a_nearly_full_pool(every_backend):
    layers = [(None, 4, 2, 64, 64), (None, 3, 1, 24, 10)]
    page_bytes = PAGE * (2 * (64 + 64 + 8) + (24 + 10 + 8)) + 256 + 64  # centers fill whole sectors
    model = Model(layers, dtype=FP8, given=torch.bfloat16, max_bytes=5 * page_bytes)
    first, second = model.filled(ids(2 * PAGE - 1)), model.filled(ids(2 * PAGE, 1))
    model.step({first: [1], second: ids(PAGE - 1)})
    assert model.cache.used_bytes == 5 * page_bytes
    model.check()


def test_a_pool_of_more_than_2_to_the_31_elements(both_backends, monkeypatch):
    """The low pages are taken by hand, so that their memory is never touched."""
    cache, x = kvops.PagedCache(1, dtype=FP8), randn(1, 8, PAGE + 3, 512)
    parent, low = cache.sequence(), 2**31 // (2 * 8 * PAGE * 512) + 1
    with cache.step([parent], 0):
        cache.append(0, x[:, :, :0], x[:, :, :0])
    pool = cache._state.pools[0]
    pool.grow(low + 3)
    pool.table.add_row([pool.table.allocate() for _ in range(low)], 0, low * PAGE)
    with cache.step([parent], PAGE + 2):
        cache.append(0, x[:, :, :-1], -x[:, :, :-1])
    with cache.step([child := parent.fork()]):
        cache.append(0, x[:, :, -1:], -x[:, :, -1:])
        result = cache.attend(0, x[:, :, -1:], scale=0.01)
    k, v = child.read(0)
    assert cache.nbytes > 2**31 and (k - x).norm() < 0.04 * x.norm()
    torch.testing.assert_close(result, (0.01 * x[:, :, -1:] @ k.mT).softmax(-1) @ v)


@pytest.mark.gpu
def test_a_large_pool_grows_in_place_and_its_memory_goes_back_to_the_driver():
    cache, x = kvops.PagedCache(2), randn(1, 8, 1, 128, dtype=torch.bfloat16).expand(-1, -1, 4096, -1)
    sequence, addresses = cache.sequence(), set()
    for _ in range(300):  # past 2**31 elements in all
        with cache.step([sequence], 4096):
            cache.append(0, x, x)
            cache.append(1, x, x)
        addresses.add(cache._state.layers[0].buffer.tensor.data_ptr())
    assert len(addresses) == 1 and cache.used_bytes <= cache.nbytes <= 1.05 * cache.used_bytes
    with cache.step([sequence]):
        for layer in range(2):
            cache.append(layer, x[:, :, :1], x[:, :, :1])
        torch.testing.assert_close(cache.attend(1, x[:, :, :1]), x[:, :, :1])
    mapped = cache._state.layers[0].buffer.addresses._ends
    sequence.truncate(5)
    cache.release()
    assert not mapped and torch.equal(sequence.read(1)[0], x[:, :, :5])


@pytest.mark.gpu
def test_a_step_never_waits_for_the_device():
    model = Model([LAYER, (8, *LAYER[1:])])
    parent, x = model.filled(ids(70)), randn(1, 2, 50, 16)
    sequences = [parent.fork() for _ in range(50)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(40):
            with model.cache.step(sequences):
                for layer in range(2):
                    model.cache.append(layer, x, x)
                    model.cache.attend(layer, x)
                positions = model.cache.positions
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(positions, torch.full((50,), 109, device=DEVICE))
