"""fp8 and int8 storage."""

import copy
import math

import pytest
import torch

import kvops
from tests.attention_model import check_attention, definition
from tests.helpers import (
    DEVICE,
    EIGHT_BITS,
    FP8,
    INT8,
    as_stored,
    assert_same_bits,
    in_8_bits,
    mostly_slow,
    name_of,
    randn,
    random_keys,
)

either_type = pytest.mark.parametrize("dtype", EIGHT_BITS, ids=name_of)


@pytest.mark.slow
def test_sizes():
    x = randn(1, 1, 1, 128, dtype=torch.bfloat16)
    plain = kvops.KVCache(capacity=4096)
    narrow = kvops.KVCache(capacity=4096, dtype=FP8)
    ring = kvops.KVCache(window=4096)
    ring.append(*[x.expand(-1, -1, 99_999, -1)] * 2)
    for cache in (plain, narrow, ring):
        cache.append(x, x)
    assert plain.nbytes == 2 * 4096 * x.nbytes
    assert narrow.nbytes <= 0.54 * plain.nbytes and ring.nbytes <= 1.1 * plain.nbytes


@either_type
def test_each_token_has_its_own_scale(both_backends, dtype):
    cache, x = kvops.KVCache(dtype=dtype), randn(1, 2, 1, 64, dtype=torch.bfloat16)
    sizes = [0, 1, 1000, 1e-12, 1e30]
    for size in sizes:
        cache.append(x * size, x * size)
    assert cache.keys.dtype == torch.bfloat16
    for read, size in zip(cache.keys.split(1, 2), sizes, strict=True):
        rtol, atol = (2**-4, 2**-14) if dtype == FP8 else (2**-8, x.abs().max().item() / 254)
        torch.testing.assert_close(read, x * size, rtol=rtol, atol=size * atol)


def test_fp8_keeps_nan_and_saturates_infinity(both_backends):
    cache, x = kvops.KVCache(dtype=FP8), torch.tensor([[[[1, -2, math.nan, -math.inf]]]], device=DEVICE)
    assert cache.update(x, x)[0].nan_to_num(9).flatten().tolist() == pytest.approx([1, -2, 9, -2])


def test_int8_spreads_nan_over_its_vector_and_saturates_infinity(both_backends):
    x = torch.tensor([[[[127, 0.5, -1.5, -math.inf], [1, math.nan, 2, 3]]]], device=DEVICE)
    for read in kvops.KVCache(dtype=INT8).update(x, x):
        assert read.nan_to_num(9)[0, 0].tolist() == [[127, 0, -2, -127], [9] * 4]


@either_type
@pytest.mark.parametrize("side", [0, 1], ids=["key", "value"])
def test_attention_shows_a_nan_unless_it_is_padding(both_backends, dtype, side):
    sides, cache = [randn(2, 1, 9, 32), randn(2, 1, 9, 32)], kvops.KVCache(dtype=dtype)
    sides[side][:, :, 0, 5] = math.nan
    cache.append(*sides)
    result = cache.attend(randn(2, 2, 1, 32), seq_starts=torch.tensor([0, 1], device=DEVICE))
    assert result[0, :, :, 5].isnan().all() and result[1].isfinite().all()


@either_type
@pytest.mark.parametrize("q_size, v_size", [(1e6, 1e9), (1e-9, 1e-12), (1, 1)])
def test_attention_has_the_range_of_bf16(on_kernels, dtype, q_size, v_size):
    q, k, v = (
        randn(1, heads, tokens, 128, dtype=torch.bfloat16) for heads, tokens in ((4, 1), (1, 700), (1, 700))
    )
    q, k, v = q * q_size, k / q_size, v * v_size
    v[:, :, ::3] = 0
    cache, exact = kvops.KVCache(dtype=dtype), kvops.KVCache(dtype=dtype)
    cache.append(k, v)
    check_attention(cache.attend(q), q, *exact.update(k.float(), v.float()))


@pytest.mark.parametrize("dtype", [None, *EIGHT_BITS], ids=str)
@pytest.mark.parametrize(
    "k_dim, v_dim", [(72, 40), (128, 64), (64, 128), (192, 128), (32, 16), (64, 64), (128, 128), (256, 256)]
)
@pytest.mark.slow
def test_a_prefill_at_each_width(on_kernels, monkeypatch, dtype, k_dim, v_dim):
    """Tall tiles take other matrix instructions than decoding does."""
    monkeypatch.setattr("kvops.formats.codec.WIDEN_PAIRS", math.inf)
    sizes = (4, k_dim), (2, k_dim), (2, v_dim)
    q, k, v = (random_keys(1, heads, 290, dim, dtype=torch.bfloat16) for heads, dim in sizes)
    cache, exact = kvops.KVCache(dtype=dtype), kvops.KVCache(dtype=dtype)
    cache.append(k, v)
    check_attention(cache.attend(q), q, *exact.update(k.float(), v.float()))


@pytest.mark.parametrize("dtype", mostly_slow(EIGHT_BITS), ids=name_of)
@pytest.mark.parametrize("window", mostly_slow([70, None]))
def test_a_long_prefill_widens_its_keys_once(on_kernels, launches, dtype, window):
    sizes = (16, 40), (2, 40), (2, 16)
    q, k, v = (random_keys(2, heads, 200, dim, dtype=torch.float16) for heads, dim in sizes)
    options = {"seq_starts": torch.tensor([0, 130], device=DEVICE), "softcap": 9.0, "sinks": randn(16)}
    cache, stored = kvops.KVCache(dtype=dtype, window=window), as_stored(k, v, dtype)
    for part in (slice(72), slice(72, 200)):
        cache.append(k[:, :, part], v[:, :, part])
    check_attention(cache.attend(q[:, :, 72:], **options), q[:, :, 72:], *stored, window=window, **options)
    assert launches.count("dequantize") == 2

    pages = kvops.PagedCache(1, dtype=dtype, window=window)
    sequences = [pages.sequence(), pages.sequence()]
    for part in (slice(72), slice(72, 200)):
        packed = [x[:, :, part].transpose(0, 1).flatten(1, 2)[None] for x in (q, k, v)]
        with pages.step(sequences, packed[0].shape[2] // 2):
            pages.append(0, *packed[1:])
            result = pages.attend(0, packed[0])[0].unflatten(1, (2, -1)).transpose(0, 1)
    check_attention(result, q[:, :, 72:], *stored, window=window)
    assert launches.count("widen_pages") == 2


def test_a_long_prefill_in_a_graph_follows_the_length(on_kernels, launches):
    cache, (q, k, v) = kvops.KVCache(dtype=INT8), (random_keys(1, heads, 96, 16) for heads in (32, 1, 1))
    step = kvops.graphed(lambda q, k, v: (cache.append(k, v), cache.attend(q))[1], cache)
    results = [step(*chunk) for chunk in zip(*(x.split(32, 2) for x in (q, k, v)), strict=True)]
    check_attention(torch.cat(results, 2), q, *as_stored(k, v, INT8))
    assert "dequantize" not in launches


@pytest.mark.parametrize("dtype", mostly_slow([*EIGHT_BITS, None]), ids=str)
@pytest.mark.parametrize("dim, group", [(40, 8), (64, 3), (64, 16), (128, 4), (256, 2), (512, 1)])
def test_decoding_at_each_width(on_kernels, dtype, dim, group):
    q, k, v = (
        random_keys(2, *shape, dim, dtype=torch.bfloat16) for shape in ((group, 1), (1, 290), (1, 290))
    )
    cache, exact = kvops.KVCache(dtype=dtype), kvops.KVCache(dtype=dtype)
    cache.append(k, v)
    check_attention(cache.attend(q), q, *exact.update(k.float(), v.float()))


def with_huge_channels(tokens, size=300):
    q, k, v = randn(2, 4, 16, 64), randn(2, 2, tokens, 64), randn(2, 2, tokens, 64)
    k[..., :4] += size * torch.tensor([1, -0.8, 0.6, -0.4], device=DEVICE)
    return q, k, v


def error_of(q, k, v, dtype, **options):
    cache = kvops.KVCache(dtype=dtype)
    cache.append(k, v)
    exact = definition(q.double(), k, v, **options)
    return ((cache.attend(q, **options) - exact).norm() / exact.norm()).item()


@either_type
@pytest.mark.slow_on_small_tiles
def test_huge_channels_cost_little(every_backend, dtype):
    plain, huge = (error_of(*with_huge_channels(150, size), dtype) for size in (0, 300))
    assert huge < 2 * plain


@either_type
@pytest.mark.parametrize("first", [0, 1e4, 3.4e38, math.inf, math.nan])
def test_a_runs_first_key_spoils_no_other(both_backends, dtype, first):
    q, k, v = with_huge_channels(40, 0)
    k[:, :, 0] = first
    starts = torch.ones(2, dtype=torch.int64, device=DEVICE)
    cache = kvops.KVCache(dtype=dtype)
    keys, values = cache.update(k, v)
    assert torch.equal(keys[:, :, 1:32], in_8_bits(k[:, :, 1:32], dtype))
    check_attention(cache.attend(q, seq_starts=starts), q, keys, values, seq_starts=starts)


@either_type
@pytest.mark.parametrize("window", [None, 40])
def test_no_history_of_calls_changes_what_is_stored(both_backends, dtype, window):
    _, k, v = with_huge_channels(330)
    cache, expected = kvops.KVCache(dtype=dtype, window=window), as_stored(k.flip(0), v.flip(0), dtype)
    for stop in (1, 31, 32, 33, 95, 288, 300):
        cache.append(k[:, :, cache.length : stop], v[:, :, cache.length : stop])
        cache.append(-k[:, :, :40], v[:, :, :40])  # drafts, into the next run
        cache.truncate(stop)
    cache.reorder([1, 0])
    seen = copy.deepcopy(cache).update(k.flip(0)[:, :, 300:], v.flip(0)[:, :, 300:])
    for actual, whole in zip(seen, expected, strict=True):
        assert_same_bits(actual, whole[:, :, -actual.shape[2] :])


@either_type
def test_a_ring_that_is_saved_nearly_full(both_backends, dtype):
    """It holds 256 tokens, from the middle of one run to the middle of another."""
    _, k, v = with_huge_channels(300)
    cache = kvops.KVCache(dtype=dtype, window=6)
    for part in (slice(50), slice(50, 300)):
        cache.append(k[:, :, part], v[:, :, part])
    twin = copy.deepcopy(cache)
    twin.truncate(50)
    assert_same_bits(twin.keys, as_stored(k, v, dtype)[0][:, :, 44:50])


@either_type
@pytest.mark.slow_on_small_tiles
def test_a_softcap_and_sinks_see_the_whole_score(every_backend, dtype):
    (q, k, v), cache = with_huge_channels(70, 10), kvops.KVCache(dtype=dtype)
    seen, options = cache.update(k, v), {"softcap": 3.0, "sinks": randn(4)}
    check_attention(cache.attend(q, **options), q, *seen, **options)


@pytest.mark.parametrize("dtype", [None, *EIGHT_BITS], ids=name_of)
def test_the_largest_fp16_numbers_stay_finite(both_backends, dtype):
    """All weights but the first round up by nearly 2**-11."""
    q, k = torch.zeros(2, 1, 1, 24, 16, dtype=torch.float16, device=DEVICE)
    q[..., 0], k[:, :, 1:, 0] = 1, -1
    v, scale = torch.full_like(k, 65504), -math.log(0.50025)
    v[..., ::2] *= -1
    cache, pages = kvops.KVCache(dtype=dtype), kvops.PagedCache(1, dtype=dtype)
    cache.append(k, v)
    with pages.step([pages.sequence()], 24):
        pages.append(0, k, v)
        results = pages.attend(0, q, scale=scale), cache.attend(q, scale=scale)
    for result in results:
        torch.testing.assert_close(result, v)


@either_type
def test_the_largest_fp16_keys_are_read_as_finite(both_backends, dtype):
    k = torch.full((1, 1, 32, 16), 65504, dtype=torch.float16, device=DEVICE)
    k[..., :8], k[:, :, 1:, 0] = 60000, torch.linspace(-65504, 0, 31)
    k[:, :, 1:, 1:8] = 65504
    cache, pages = kvops.KVCache(dtype=dtype), kvops.PagedCache(1, dtype=dtype)
    with pages.step([sequence := pages.sequence()], 32):
        pages.append(0, k, k)
    for keys in (cache.update(k, k)[0], sequence.read(0)[0]):
        torch.testing.assert_close(keys, k, rtol=0, atol=65504 / (8 if dtype == FP8 else 120))
