import gc
import math
import threading

import pytest
import torch

import kvops
from kvops.cache.tokens import plan_append
from kvops.formats.descriptor import CAPACITY
from kvops.formats.layout import Layout, signature
from tests.attention_model import check_attention
from tests.helpers import (
    DEVICE,
    FP8,
    GPU,
    INT8,
    OTHER_DEVICE,
    assert_same_bits,
    probe,
    randn,
    random_bits,
    unchanged,
)

OPTIONS = [{}, {"window": 8}, {"dtype": FP8}, {"window": 8, "dtype": INT8}]


def filled(tokens=5, batch=3, **options):
    cache = kvops.KVCache(**options)
    cache.append(randn(batch, 2, tokens, 16), randn(batch, 2, tokens, 8))
    return cache


def snapshot(cache):
    return (
        cache.length,
        cache.capacity,
        cache.nbytes,
        cache.seq_lens.tolist(),
        cache.keys.tolist(),
        cache.values.tolist(),
    )


def ask(cache, start, count, batch=1, **options):
    """Appends a probe, and gives each new query's mean position in the first row."""
    k, v = probe(start, count, batch)
    cache.append(k, v)
    return cache.attend(k, **options)[0, 0, :, 0].tolist()


def test_an_empty_cache():
    cache = kvops.KVCache()
    assert (cache.keys, cache.values, cache.seq_lens, cache.length, cache.nbytes) == (None, None, None, 0, 0)
    for call in (lambda: cache.attend(randn(1, 1, 1, 16)), lambda: cache.reorder([0])):
        with pytest.raises(RuntimeError, match="empty"):
            call()


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_decode_append_is_one_launch(launches, options):
    cache = kvops.KVCache(**options)
    for _ in range(2):
        cache.append(randn(3, 64, 1, 128), randn(3, 64, 1, 128))
    assert launches == ["append"] * 2 and cache.seq_lens.tolist() == [2] * 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("tokens", [1, 3, 90])
@pytest.mark.slow_on_small_tiles
def test_appends_keep_raw_bits_from_any_strides(every_backend, dtype, tokens):
    k = random_bits((2, 72, tokens, 3), dtype).permute(0, 3, 2, 1)
    v = random_bits((1, 1, tokens, 21), torch.float32)[..., 1:].expand(2, 5, -1, -1)
    cache = kvops.KVCache()
    cache.append(k, v)
    for actual, x in zip(cache.update(k, v), (k, v), strict=True):
        assert_same_bits(actual, torch.cat([x, x], 2))
    assert cache.seq_lens.tolist() == [2 * tokens] * 2


def test_update_returns_views_that_outlive_the_cache():
    cache = filled(capacity=16)
    address = cache.keys.data_ptr()
    keys, _ = cache.update(randn(3, 2, 1, 16), randn(3, 2, 1, 8))
    expected = keys.clone()
    del cache
    gc.collect()
    assert keys.data_ptr() == address and torch.equal(keys, expected)


def test_later_input_is_converted_to_the_stored_type(both_backends):
    cache, x = filled(), randn(3, 2, 1, 16, dtype=torch.bfloat16)
    assert_same_bits(cache.update(x, x[..., :8].double())[0][:, :, -1:], x.float())


def test_growth_is_geometric_and_keeps_every_token(on_kernels):
    cache, capacities = kvops.KVCache(capacity=4), []
    for start, count in [(0, 3), (3, 20), *((23 + 100 * i, 100) for i in range(60))]:
        cache.append(*probe(start, count))
        capacities.append(cache.capacity)
    assert capacities[0] == 4 and len(set(capacities)) <= 2 + math.log(6023 / 256, 9 / 8)
    assert cache.values[0, 0, :, 0].tolist() == list(range(6023))


def test_appending_its_own_stale_view(every_backend):
    cache = filled(200)
    k, v = cache.keys[:, :, 10:], cache.values[:, :, 10:]
    expected = torch.cat([cache.keys[:, :, :15], k], 2)
    cache.truncate(15)
    assert torch.equal(cache.update(k, v)[0], expected)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_unwritten_memory_never_shows(both_backends, options):
    assert ask(kvops.KVCache(capacity=128, **options), 0, 3) == pytest.approx([0, 0.5, 1])


@pytest.mark.parametrize("batch", [4, 8])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_nothing_stale_shows_after_a_reset(both_backends, options, batch):
    cache = kvops.KVCache(**options)
    cache.append(*(x * math.nan for x in probe(0, 8, batch=8)))
    cache.reset()
    assert ask(cache, 0, 3, batch) == pytest.approx([0, 0.5, 1])
    assert cache.seq_lens.tolist() == [3] * batch


def test_queries_are_the_last_tokens(both_backends):
    cache = kvops.KVCache()
    ask(cache, 0, 3)
    assert ask(cache, 3, 2) == [1.5, 2]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.slow
def test_attend_with_every_option(every_backend, options, dtype):
    cache, whole = kvops.KVCache(**options), kvops.KVCache(dtype=options.get("dtype"))
    for tokens in (100, 100, 55, 3):
        k, v = randn(2, 1, tokens, 32, dtype=dtype), randn(2, 1, tokens, 16, dtype=dtype)
        cache.append(k, v)
        whole.append(k.float(), v.float())
    q = randn(2, 3, 3, 32, dtype=dtype)
    extra = {
        "seq_starts": torch.tensor([7, 254], device=DEVICE),
        "scale": 0.2,
        "softcap": 4,
        "sinks": randn(3),
    }
    check_attention(
        cache.attend(q, **extra), q, whole.keys, whole.values, window=options.get("window"), **extra
    )


def test_attend_on_keys_and_values_of_different_types(both_backends):
    q, k, v = randn(1, 2, 2, 16).bfloat16(), randn(1, 2, 9, 16), randn(1, 2, 9, 16).bfloat16()
    cache = kvops.KVCache()
    cache.append(k, v)
    check_attention(cache.attend(q), q, k, v)


@pytest.mark.parametrize("batch", [5, 40, 300])
@pytest.mark.slow_on_small_tiles
def test_reorder_in_place(every_backend, batch):
    cache, rows = filled(3, batch, capacity=4), torch.randint(batch, (batch,))
    address, expected = cache.keys.data_ptr(), (cache.keys[rows], cache.values[rows])
    cache.reorder(rows)
    assert cache.keys.data_ptr() == address
    assert torch.equal(cache.keys, expected[0]) and torch.equal(cache.values, expected[1])


@pytest.mark.parametrize("rows", [[1, 0, 2], [2, 1]])
def test_reorder_rows_of_odd_width(every_backend, rows):
    cache, x = kvops.KVCache(), randn(3, 3, 4, 5, dtype=torch.float16)
    cache.append(x, x.double())
    cache.reorder(rows)
    assert torch.equal(cache.keys, x[rows]) and torch.equal(cache.values, x[rows].double())


@pytest.mark.parametrize("tokens", [1, 3000])
def test_the_kernel_drops_an_append_that_does_not_fit(on_kernels, tokens):
    """As a replay would launch it, without the host making room."""
    cache, k, v = filled(3, capacity=4000), randn(3, 2, tokens, 16), randn(3, 2, tokens, 8)
    history = cache._history
    history.storage.descriptor[CAPACITY], history.user_graphs.append = 3, True
    launch = plan_append(history.storage.format, signature(k), signature(v)).launch
    with unchanged(*history.storage.views(0, 4000)):
        launch(history.storage.address, k.data_ptr(), v.data_ptr())
    with pytest.raises(RuntimeError, match="dropped"):
        cache.truncate(0)
    assert cache.seq_lens.tolist() == [3] * 3


def test_reorder_moves_only_live_tokens_of_rows_that_change(launches):
    cache = filled(9)
    stale = cache.keys
    before = stale.clone()
    cache.truncate(4)
    launches.clear()
    cache.reorder([0, 1, 2])
    assert not launches
    cache.reorder([0, 2, 2])
    before[1, :, :4] = before[2, :, :4]
    assert torch.equal(stale, before)


@pytest.mark.parametrize("shape", [(65536, 1, 1, 16), (8192, 8, 1, 16), (1, 1, 65536, 16)], ids=str)
def test_long_axes_meet_no_grid_limit(on_kernels, shape):
    if shape[0] > 1 and not GPU:
        shape = (70, *shape[1:])  # a program for each row is minutes in the interpreter
    x, cache = randn(*shape, dtype=torch.float16), kvops.KVCache()
    cache.append(x, x)
    cache.reorder(torch.arange(len(x)).flip(0))
    assert torch.equal(cache.keys, x.flip(0))


def test_offsets_past_32_bits(on_kernels):
    cache, x = kvops.KVCache(capacity=2**20), randn(3, 8, 2, 128, dtype=torch.float16)
    cache.append(x, x)
    history = cache._history  # as if a million tokens had come, without touching their memory
    history.positions.length = 2**20 - 2
    history.storage.set_length(history.positions.length)
    assert torch.equal(cache.update(x, x)[0][:, :, -2:], x)
    starts = torch.full((3,), 2**20 - 2, device=DEVICE)
    check_attention(cache.attend(x, seq_starts=starts), x, x, x)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (
            lambda c: c.append(randn(2, 2, 1, 16), randn(2, 2, 1, 8)),
            ValueError,
            r"k has shape \[2, 2, 1, 16\]: expected \[3",
        ),
        (lambda c: c.append(randn(3, 2, 1, 16), randn(3, 2, 2, 8)), ValueError, "v has shape"),
        (lambda c: c.append(randn(3, 2, 999, 16), randn(3, 2, 999, 16)), ValueError, "v has shape"),
        (lambda c: c.append(randn(3, 2, 16), randn(3, 2, 8)), ValueError, "batch, heads"),
        (lambda c: c.append(randn(3, 2, 1, 16), randn(3, 2, 1, 8).int()), TypeError, "v has dtype"),
        (lambda c: c.append(randn(3, 2, 1, 16), randn(3, 2, 1, 8).to(OTHER_DEVICE)), ValueError, "v is on"),
        (lambda c: c.append(randn(3, 2, 1, 16), None), TypeError, "v is a NoneType"),
        (
            lambda c: c.append(*(randn(3, 2, 1, d).expand(-1, -1, 2**30, -1) for d in (16, 8))),
            ValueError,
            "limit",
        ),
        (lambda c: c.update(randn(3, 2, 1, 16), randn(3, 2, 1, 8), n_rep=0), ValueError, "n_rep is 0"),
        (lambda c: c.attend(randn(3, 3, 1, 16)), ValueError, "q has 3 heads"),
        (lambda c: c.attend(randn(3, 2, 1, 8)), ValueError, "q has shape"),
        (lambda c: c.truncate(6), ValueError, "at most the cache's 5"),
        (lambda c: c.truncate(-1), ValueError, "length is -1"),
        (lambda c: c.reserve(2**31), ValueError, "at most"),
        (lambda c: c.reorder([0, 1, 3]), IndexError, r"rows\[2\] is 3"),
        (lambda c: c.reorder(torch.tensor([1, -1], device=DEVICE)), IndexError, r"rows\[1\] is -1"),
        (lambda c: c.reorder(torch.tensor([True, False, True])), TypeError, "rows has dtype"),
        (lambda c: c.reorder([0.0]), TypeError, r"rows\[0\]"),
        (lambda c: c.reorder([]), ValueError, "at least one"),
        (lambda c: c.reorder(torch.zeros(3, 1, dtype=torch.int64)), ValueError, "one axis"),
    ],
)
@pytest.mark.parametrize("options", OPTIONS[::3], ids=str)
def test_a_refused_call_changes_nothing(options, call, error, message):
    cache = filled(**options)
    before = snapshot(cache)
    with pytest.raises(error, match=message):
        call(cache)
    assert snapshot(cache) == before


@pytest.mark.parametrize(
    "options, error",
    [
        ({"capacity": -1}, ValueError),
        ({"window": 0}, ValueError),
        ({"window": 1.5}, TypeError),
        ({"dtype": torch.uint8}, TypeError),
        ({"dtype": torch.float8_e5m2}, TypeError),
    ],
)
def test_bad_options(options, error):
    with pytest.raises(error, match=next(iter(options))):
        kvops.KVCache(**options)


@pytest.mark.parametrize("successes", [0, 1])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(
    "call",
    [
        lambda c: c.append(randn(3, 2, 500, 16), randn(3, 2, 500, 8)),
        lambda c: c.update(randn(3, 2, 1, 16), randn(3, 2, 1, 8), n_rep=2),
        lambda c: c.reorder([0, 1]),
    ],
)
def test_running_out_of_memory_changes_nothing(monkeypatch, options, successes, call):
    cache, allocate, left = filled(**options), Layout.empty, iter(range(successes))
    before = snapshot(cache)

    def scarce(layout):
        if next(left, None) is None:
            raise torch.OutOfMemoryError
        return allocate(layout)

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(Layout, "empty", scarce)
        call(cache)
    assert snapshot(cache) == before
    call(cache)


def test_inference_mode_and_gradients_in_any_order():
    with torch.inference_mode():
        cache = filled(capacity=5)
        cache.append(randn(3, 2, 1, 16), randn(3, 2, 1, 8))
    k, v = randn(3, 2, 1, 16).requires_grad_(), randn(3, 2, 1, 8)
    results = [*cache.update(k * 2, v), cache.keys, cache.attend(randn(3, 2, 1, 16))]
    assert torch.equal(results[0][:, :, -1:], k * 2)
    for result in results:
        with pytest.raises(RuntimeError, match="no backward pass"):
            torch.autograd.grad(result.sum(), k, allow_unused=True)
    with torch.inference_mode():
        cache.truncate(2)
    cache.reset()
    assert not cache.update(k.detach(), v)[0].requires_grad


def test_a_saved_view_that_was_overwritten_fails_the_backward_pass():
    cache, q = filled(), randn(3, 2, 5, 16).requires_grad_()
    loss = (q * cache.keys).sum()
    cache.reorder([1, 0, 2])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_separate_caches_on_separate_threads():
    results = {}

    def work(start):
        with torch.cuda.stream(torch.cuda.Stream() if GPU else None):
            cache = kvops.KVCache(capacity=2)
            results[start] = [ask(cache, start + i, 1)[0] for i in range(20)]

    threads = [threading.Thread(target=work, args=(start,)) for start in (0, 100)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert results == {start: [start + i / 2 for i in range(20)] for start in (0, 100)}


@pytest.mark.gpu
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_decode_append_neither_allocates_nor_waits(options):
    cache, k, v = filled(capacity=256, **options), randn(3, 2, 1, 16), randn(3, 2, 1, 8)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(200):
            cache.append(k, v) if options else cache.update(k, v)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
