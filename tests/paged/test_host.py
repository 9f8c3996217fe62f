"""Prefixes in host memory."""

import gc
import random
import threading

import pytest
import torch

import kvops
from kvops.memory import host
from kvops.paged.host import pages
from kvops.paged.host.extents import Extents
from tests.helpers import DEVICE, FP8, GPU, INT4, INT8, assert_same_bits, name_of
from tests.paged.model import PAGE, FourBitModel, Model

pytestmark = pytest.mark.usefixtures("late_copies")
PAGE_BYTES = PAGE * 2 * 2 * 16 * 4  # of `Model`'s default layer


@pytest.fixture
def copied(monkeypatch):
    """The pages that have been queued for copying, as ("in" or "out", how many)."""
    noted, copy = [], pages.HostPages.copy

    def noting(host_pages, moves, direction):
        noted.extend([("out" if direction == pages.OUT else "in", len(moves))] * bool(moves))
        copy(host_pages, moves, direction)

    monkeypatch.setattr(pages.HostPages, "copy", noting)
    return noted


def document(number, pages=4):
    return [number] * (pages * PAGE) + [0]


def read(model, tokens):
    """Compute and remember a text, from what is cached of it. Returns how many pages that was."""
    sequence = model.sequence(tokens)
    found = sequence.length // PAGE
    model.step({sequence: tokens[sequence.length :]})
    model.check()
    sequence.remember(tokens)
    model.free(sequence)
    return found


def limited(device_pages, host_pages):
    return Model(device=DEVICE, max_bytes=device_pages * PAGE_BYTES, host_bytes=host_pages * PAGE_BYTES)


@pytest.mark.parametrize("dtype", [None, FP8, INT8, INT4], ids=name_of)
def test_a_prefix_comes_back_bit_for_bit(both_backends, dtype):
    layers = [(None, 4, 2, 16, 8), (40, 2, 1, 24, 24), (None, 2, 2, 8, 8)]
    model = (FourBitModel if dtype == INT4 else Model)(layers, dtype, host_bytes=2**20)
    (sequence := model.filled(text := document(1, 6))).remember(text)
    before = [x for layer in range(3) for x in model.cache.sequence(text).read(layer)]
    model.free(sequence)
    model.cache._state.on_host("a test").budget.release(True)
    assert model.cache.nbytes == 0 < model.cache.host_nbytes
    back = model.sequence(text)
    assert back.length == 6 * PAGE
    for each in zip((x for layer in range(3) for x in back.read(layer)), before, strict=True):
        assert_same_bits(*each)
    model.step({back: [0, 1]})
    model.check()


def test_a_page_that_the_host_has_is_not_copied_out_again(both_backends, copied):
    model = limited(5, 12)
    assert [read(model, document(i)) for i in (1, 2, 1, 2, 1, 2)] == [0, 0, 4, 4, 4, 4]
    assert sum(count for way, count in copied if way == "out") == 8
    assert model.cache.host_nbytes == 8 * PAGE_BYTES and model.cache.nbytes == 5 * PAGE_BYTES


def test_what_fits_on_the_device_is_never_copied(both_backends, copied):
    model = limited(9, 99)
    assert [read(model, document(i)) for i in (1, 2, 1, 2)] == [0, 0, 4, 4]
    assert not copied and model.cache.host_nbytes == 0


def test_past_host_bytes_the_least_recently_used_go(both_backends):
    model = limited(5, 12)
    for i in (1, 2, 3, 1, 4, 5):
        read(model, document(i))
    assert [
        model.cache._state.prefixes.cached_length(kvops.paged.sequence.token_ids(document(i))) // PAGE
        for i in range(1, 6)
    ] == [4, 0, 4, 4, 4]


def test_a_prefix_too_long_for_the_host_keeps_its_start(both_backends):
    model = limited(9, 3)
    read(model, document(1, 8))
    model.free(model.filled(document(2, 8)))
    assert read(model, document(1, 8)) == 3


def test_with_no_room_on_the_device_a_sequence_starts_from_what_is_there(both_backends):
    model = limited(6, 12)
    read(model, document(1))
    other = model.filled(document(2, 3))
    assert model.sequence(document(1)).length == 2 * PAGE
    model.check()
    model.free(other)
    assert model.sequence(document(1)).length == 4 * PAGE
    model.check()


def test_the_next_pages_to_go_are_copied_ahead(both_backends, copied):
    model = limited(13, 16 * 4)
    for i in range(4):
        read(model, document(i))
    assert copied == [("out", 4), ("out", 4)] and model.cache.host_nbytes == 8 * PAGE_BYTES
    assert [read(model, document(i)) for i in (1, 0)] == [4, 4]


@pytest.mark.parametrize("method", ["forget", "release"])
def test_forgetting_covers_the_host(both_backends, method):
    model = limited(5, 12)
    read(model, document(1)), read(model, document(2))
    getattr(model.cache, method)()
    assert model.cache.host_nbytes == 0 == read(model, document(1))


@pytest.mark.parametrize("direction", [pages.IN, pages.OUT], ids=["in", "out"])
def test_a_copy_that_finds_the_device_full_only_loses_its_prefix(both_backends, monkeypatch, direction):
    def failing(host_pages, moves, way, copy=pages.HostPages.copy):
        if moves and way == direction:
            raise torch.OutOfMemoryError
        copy(host_pages, moves, way)

    monkeypatch.setattr(pages.HostPages, "copy", failing)
    model = limited(5, 12)
    assert [read(model, document(i)) for i in (1, 2, 1)] == [0, 0, 0]


@pytest.mark.parametrize("backend", ["kernels"] if GPU else ["kernels", "torch"])  # a GPU's torch copies wait
def test_a_missing_wait_would_show(use_backend, backend, monkeypatch):
    use_backend(backend)
    monkeypatch.setattr(pages.HostPages, "wait_for", lambda *arguments: None)
    monkeypatch.setattr("tests.late_lanes.SlowLane.cycles", 500_000_000)
    model = limited(5, 12)
    with pytest.raises(AssertionError):
        for i in (1, 2, 1):
            read(model, document(i))


def test_a_host_with_less_to_give_says_so_once(both_backends, monkeypatch):
    monkeypatch.setattr(host, "available_bytes", lambda: 8 * PAGE_BYTES)
    with pytest.warns(RuntimeWarning, match=f"can give only {7 * PAGE_BYTES}") as caught:
        model = limited(5, 2**20)
        assert [read(model, document(i)) for i in (1, 2, 1)] == [0, 0, 4]
    assert len([x for x in caught if "can give" in str(x.message)]) == 1


def collect_and_unpin():
    gc.collect()
    for thread in [x for x in threading.enumerate() if x.name == "kvops unpinning"]:
        thread.join()


def test_an_eviction_waits_for_its_piece_and_makes_do_if_pinning_fails(use_backend, monkeypatch):
    use_backend("torch")
    collect_and_unpin()  # under the mocks, earlier tests' addresses would stay pinned, and never pin again
    may_pin, unpinned, pinned = threading.Event(), threading.Event(), []
    monkeypatch.setattr(host, "PIECE_BYTES", 2 * PAGE_BYTES)
    monkeypatch.setattr(host, "_enter_thread", lambda device: may_pin.wait())
    monkeypatch.setattr(host, "_register", lambda piece: len(pinned) < 1 and not pinned.append(len(piece)))
    monkeypatch.setattr(host._Range, "_unpin", lambda _: unpinned.set())
    model = Model(device="cpu", max_bytes=5 * PAGE_BYTES, host_bytes=12 * PAGE_BYTES)
    memory = model.cache._state._host_memory
    memory.pin_for(torch.device("cuda"))
    threading.Timer(0.2, may_pin.set).start()
    with pytest.warns(RuntimeWarning, match=f"can give only {2 * PAGE_BYTES}"):
        assert memory.usable(PAGE_BYTES) == PAGE_BYTES and pinned == [2 * PAGE_BYTES]
        assert memory.usable(3 * PAGE_BYTES) == 2 * PAGE_BYTES
    if DEVICE.type == "cpu":
        read(model, document(1))
        model.free(model.filled(document(2)))
        assert read(model, document(1)) == 2
    del model, memory
    collect_and_unpin()  # now, or a later test's collection would really unpin what was never pinned
    assert unpinned.is_set()


@pytest.mark.gpu
def test_memory_is_pinned_in_the_background_and_given_back():
    memory = host.HostMemory(size := 3 * host.PIECE_BYTES + 4096 + 16, DEVICE)
    assert memory.usable(size) == size and memory.tensor.is_pinned()
    tensor = memory.tensor
    del memory
    collect_and_unpin()
    assert not tensor.is_pinned()


@pytest.mark.parametrize("value, error", [(-1, ValueError), (1.5, TypeError), (None, TypeError)])
def test_a_bad_size_is_named(value, error):
    with pytest.raises(error, match="host_bytes"):
        kvops.PagedCache(1, host_bytes=value)


def test_extents_never_overlap_and_join_again():
    rng, extents, taken = random.Random(0), Extents(100), {}
    for _ in range(2000):
        if taken and rng.random() < 0.5:
            offset = rng.choice(list(taken))
            extents.free(offset, taken.pop(offset))
        elif (offset := extents.allocate(nbytes := rng.choice([1, 3, 20]))) is not None:
            taken[offset] = nbytes
        assert vars(extents) == vars(Extents(100, taken.items()))
