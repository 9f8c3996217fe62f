"""A storage's mask, which serves `kvops.hf` for padding between tokens."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import kvops
from kvops.cache.access import storage_of
from tests.helpers import DEVICE, FP8, randn


@pytest.mark.parametrize(
    "tokens, width, queries, window, dtype",
    [(70, 69, 1, None, None), (300, 131, 3, 40, None), (300, 290, 20, 40, None), (150, 100, 1, None, FP8)],
)
@pytest.mark.slow_on_small_tiles
def test_attention_skips_what_is_masked(every_backend, tokens, width, queries, window, dtype):
    cache, plain = kvops.KVCache(window=window, dtype=dtype), kvops.KVCache(dtype=dtype)
    for part in randn(2, 2, 2, tokens, 32).split(50, 3):
        cache.append(*part)
        plain.append(*part)
    q, key = randn(2, 4, queries, 32), torch.arange(tokens, device=DEVICE)
    real = (randn(2, tokens) > 0) | (key >= width)
    real[0, :64] = False  # whole tiles
    causal = (key <= key[-queries:, None]) & (key > key[-queries:, None] - (window or tokens))

    def expected(mask):
        return scaled_dot_product_attention(q, plain.keys, plain.values, mask, enable_gqa=True)

    storage_of(cache).set_mask(real[:, :width])
    torch.testing.assert_close(cache.attend(q), expected(causal & real[:, None, None]))
    storage_of(cache).set_mask(None)
    torch.testing.assert_close(cache.attend(q), expected(causal))
