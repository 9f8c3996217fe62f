import copy
import pickle
from pathlib import Path

import pytest
import torch

import kvops
from tests.cache.test_kv_cache import OPTIONS, ask, filled
from tests.helpers import DEVICE, probe, randn


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_saved_cache_carries_its_tokens_alone(options):
    assert len(pickle.dumps(filled(capacity=100_000, **options))) < 8000


def test_a_copy_is_independent():
    cache = filled()
    twin, expected = copy.deepcopy(cache), cache.keys.clone()
    twin.truncate(2)
    twin.append(randn(3, 2, 3, 16), randn(3, 2, 3, 8))
    assert torch.equal(cache.keys, expected) and not torch.equal(twin.keys, expected)


def test_format_1_opens_whole():
    """The file holds a cache for each of OPTIONS, after 300 probes. It is never written again."""
    caches = torch.load(Path(__file__).with_name("format_1.pt"), map_location=DEVICE)
    for cache, options in zip(caches, OPTIONS, strict=True):
        assert cache.length == 300
        expected = probe(0, 300, dim=2)[1][:, :, -options.get("window", 300) :]
        torch.testing.assert_close(cache.values, expected)
        cache.truncate(236)
        k, v = probe(236, 1, dim=2)
        cache.append(k, v)
        assert cache.attend(k)[0, 0, 0, 0].item() == pytest.approx(232.5 if "window" in options else 118)


@pytest.mark.parametrize("change, message", [({"format": 2}, "format 2"), ({"length": 9}, "damaged")])
def test_a_state_that_cannot_be_read_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        kvops.KVCache().__setstate__(filled().__getstate__() | change)


def test_an_empty_cache_keeps_its_options():
    twin = pickle.loads(pickle.dumps(kvops.KVCache(window=2)))
    assert ask(twin, 0, 3) == [0, 0.5, 1.5]
