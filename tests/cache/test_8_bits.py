"""fp8 and int8 storage."""

import math

import pytest
import torch

import kvops
from tests.attention_model import check_attention
from tests.helpers import DEVICE, EIGHT_BITS, FP8, INT8, name_of, randn

either_type = pytest.mark.parametrize("dtype", EIGHT_BITS, ids=name_of)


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
def test_a_prefill_at_each_width(on_kernels, dtype, k_dim, v_dim):
    """Tall tiles take other matrix instructions than decoding does."""
    sizes = (4, k_dim), (2, k_dim), (2, v_dim)
    q, k, v = (randn(1, heads, 290, dim, dtype=torch.bfloat16) for heads, dim in sizes)
    cache, exact = kvops.KVCache(dtype=dtype), kvops.KVCache(dtype=dtype)
    cache.append(k, v)
    check_attention(cache.attend(q), q, *exact.update(k.float(), v.float()))


@pytest.mark.parametrize("dtype", [None, *EIGHT_BITS], ids=str)
@pytest.mark.parametrize("dim, group", [(40, 8), (64, 3), (64, 16), (128, 4), (256, 2), (512, 1)])
def test_decoding_at_each_width(on_kernels, dtype, dim, group):
    q, k, v = (randn(2, *shape, dim, dtype=torch.bfloat16) for shape in ((group, 1), (1, 290), (1, 290)))
    cache, exact = kvops.KVCache(dtype=dtype), kvops.KVCache(dtype=dtype)
    cache.append(k, v)
    check_attention(cache.attend(q), q, *exact.update(k.float(), v.float()))
