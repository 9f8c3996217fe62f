import copy
import itertools
import pickle
from pathlib import Path

import pytest
import torch

import kvops
from tests.cache.test_kv_cache import OPTIONS, ask, filled
from tests.helpers import DEVICE, FP8, INT8, probe, randn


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
    """The file holds a cache for each of these options, after 300 probes. It is never written again."""
    caches = torch.load(Path(__file__).with_name("format_1.pt"), map_location=DEVICE)
    saved_with = [{}, {"window": 8}, {"dtype": FP8}, {"window": 8, "dtype": FP8}]
    for cache, options in zip(caches, saved_with, strict=True):
        assert cache.length == 300
        expected = probe(0, 300, dim=2)[1][:, :, -options.get("window", 300) :]
        torch.testing.assert_close(cache.values, expected)
        cache.truncate(236)
        k, v = probe(236, 1, dim=2)
        cache.append(k, v)
        assert cache.attend(k)[0, 0, 0, 0].item() == pytest.approx(232.5 if "window" in options else 118)


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match=r"format 3.*upgrade kvops"):
        kvops.KVCache().__setstate__(filled().__getstate__() | {"format": 3})


@pytest.mark.parametrize(
    "options, damage, message",
    [
        ({}, lambda s: s.update(tokens=None, length=300), "no tokens for a length of 300"),
        ({}, lambda s: s.update(length=9), "5 tokens for a length of 9"),
        ({}, lambda s: s.update(length=4), "5 tokens for a length of 4"),
        ({"window": 2}, lambda s: s.update(length=2**31), "length is 2147483648"),
        ({"window": 2}, lambda s: s.update(window=9, length=20), "5 tokens for a length of 20"),
        ({"dtype": FP8}, lambda s: s.update(dtype=None), "k's data has dtype torch.uint8"),
        ({}, lambda s: s.update(dtype=FP8), "k's data has dtype torch.float32"),
        ({}, lambda s: s.update(dtype=torch.float16), "k has dtype torch.float32"),
        ({"dtype": FP8}, lambda s: s["tokens"][1].update(scales=None), "v's scales is a NoneType"),
        ({"dtype": FP8}, lambda s: s["tokens"][0].update(scales=randn(3, 2, 4)), "k's scales has shape"),
        ({"dtype": FP8}, lambda s: s["tokens"][0].update(scales=randn(3, 2, 5).half()), "scales has dtype"),
        ({"dtype": INT8}, lambda s: s["tokens"][0].update(centers=None), "negative scales, but no centers"),
        ({"dtype": INT8}, lambda s: s["tokens"][0].update(centers=randn(3, 2, 1, 16)), "centers has dtype"),
        (
            {"dtype": INT8},
            lambda s: s["tokens"][1].update(centers=s["tokens"][0]["centers"]),
            "v has centers",
        ),
        ({"dtype": INT8, "window": 2}, lambda s: s.update(length=34), "k's centers has shape"),
        ({}, lambda s: s["tokens"][0].update(scales=randn(3, 2, 5)), "k has scales"),
        ({}, lambda s: s["tokens"][1].update(data=randn(3, 2, 4, 8)), "v has shape"),
        ({}, lambda s: s["tokens"].pop(), "not a list of the keys and the values"),
    ],
)
def test_a_damaged_state_is_refused_by_its_cause(options, damage, message):
    damage(state := filled(**options).__getstate__())
    with pytest.raises(ValueError, match=f"damaged: .*{message}"):
        kvops.KVCache().__setstate__(state)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("junk", ["missing", "text", -1, 1.5, [], {}, torch.ones(2)], ids=str)
def test_no_field_may_be_missing_or_junk(options, junk):
    cache = filled(**options)
    fields = [(None, name) for name in cache.__getstate__()]
    for side, name in [*fields, *itertools.product((0, 1), ("data", "scales", "centers", "dtype"))]:
        state = cache.__getstate__()
        part = state if side is None else state["tokens"][side]
        part[name] = junk
        if junk == "missing":
            del part[name]
        with pytest.raises(ValueError, match="damaged"):
            kvops.KVCache().__setstate__(state)


def test_an_empty_cache_keeps_its_options():
    twin = pickle.loads(pickle.dumps(kvops.KVCache(window=2)))
    assert ask(twin, 0, 3) == [0, 0.5, 1.5]
