"""Each format's folder was written by that format's commit, with torch 2.11 and transformers 5.17.

They never change. In format 2, fp8 keys may come with centers or without.
"""

import pickle
from pathlib import Path

import pytest
import torch

import kvops.hf
from tests.attention_model import check_attention
from tests.helpers import DEVICE, FP8, as_stored, assert_same_bits, in_8_bits
from tests.released.caches import KINDS, LENGTH, tokens

SAVED = [(format, kind) for format in ("1", "2") for kind in KINDS if format != "1" or "int8" not in kind]
SAVED += [("2_centered_fp8", "fp8"), ("2_centered_fp8", "windowed_fp8")]
pytestmark = [
    pytest.mark.parametrize("format, kind", SAVED),
    pytest.mark.parametrize("suffix", ["pt", "pickle"]),
]


def load(format, name, suffix):
    path = Path(__file__).with_name(f"format_{format}") / f"{name}.{suffix}"
    return torch.load(path, map_location=DEVICE) if suffix == "pt" else pickle.loads(path.read_bytes())


def check_whole(format, cache, window, dtype, layer=0):
    """It has every token, goes back as far as a window promises, and takes more."""
    device = cache.keys.device
    k, v = (x.to(device) for x in tokens(0, LENGTH, layer))
    stored = as_stored(k, v, dtype)
    uncentered = dtype == FP8 and format != "2_centered_fp8"
    if uncentered:
        stored[0] = in_8_bits(k, dtype)
    for length in (LENGTH, LENGTH - 64):
        cache.truncate(length)
        for actual, whole in zip((cache.keys, cache.values), stored, strict=True):
            assert_same_bits(actual, whole[:, :, length - (window or length) : length].bfloat16())
    cache.append(k[:, :, -64:], v[:, :, -64:])
    if uncentered:  # runs that begin from here on get centers
        stored[0][:, :, 96:] = as_stored(k, v, dtype)[0][:, :, 96:]
    check_attention(cache.attend(k[:, :, -2:]), k[:, :, -2:], *stored, window=window)


def test_a_kv_cache_opens_whole(format, kind, suffix):
    cache = load(format, "kv_cache", suffix)[kind]
    assert cache.length == LENGTH
    check_whole(format, cache, *KINDS[kind])


def test_a_transformers_cache_opens_whole(graphs, format, kind, suffix):
    cache, (window, dtype) = load(format, "hf_cache", suffix)[kind], KINDS[kind]
    assert type(cache) is kvops.hf.Cache and cache.get_seq_length() == LENGTH
    assert cache.is_sliding == [window is not None] * 2
    assert cache.get_mask_sizes(1, 0)[0] == (window or LENGTH + 1)
    for i, layer in enumerate(cache.layers):
        assert (layer.dtype, layer.device) == (torch.bfloat16, layer.keys.device)
        check_whole(format, layer.kv, window, dtype, i)
        cache.update(*(x.to(layer.device) for x in tokens(LENGTH, LENGTH + 2)), i)
    cache.crop(-1)
    assert cache.get_seq_length() == LENGTH + 1
