"""The bytes that `kvops.hf.Cache` holds where it grows by copying, beside those of a `DynamicCache`."""

import pytest
from transformers import DynamicCache, MistralConfig

import kvops.hf
from kvops.cache.storage import Storage
from kvops.hf.cache import expect_length
from tests.helpers import randn
from tests.hf.models import prompt, tiny

LIMIT = 1.15


def config_with(window):
    return MistralConfig(num_hidden_layers=1, sliding_window=window)


def append(cache, tokens, batch=1):
    cache.update(*[randn(batch, 2, tokens, 8)] * 2, 0)


def check_bytes(window, batch, appends):
    ours, stock = kvops.hf.Cache(config_with(window)), DynamicCache(config=config_with(window))
    for tokens in appends:
        append(ours, tokens, batch)
        append(stock, tokens, batch)
        layer = stock.layers[0]  # a sliding layer's keys are a view, which keeps the whole append alive
        assert ours.nbytes <= LIMIT * sum(x.untyped_storage().nbytes() for x in (layer.keys, layer.values))


def capacities_while_decoding(cache, start, tokens):
    append(cache, start)
    capacities = {cache.layers[0].kv.capacity}
    for _ in range(tokens):
        append(cache, 1)
        capacities.add(cache.layers[0].kv.capacity)
    return sorted(capacities)


@pytest.mark.parametrize("window", [None, 1024])
@pytest.mark.parametrize(("batch", "tokens"), [(1, 512), (1, 230), (3, 257), (3, 1000), (1, 2000)])
def test_after_a_prompt_and_each_later_token(quick, window, batch, tokens):
    check_bytes(window, batch, [tokens, *[1] * 150])


@pytest.mark.parametrize("window", [None, 4096])
def test_a_prompt_in_chunks(quick, window):
    check_bytes(window, 2, [300] * 9)


@pytest.mark.parametrize("window", [None, 1024])
def test_an_expected_length_makes_growth_rarer_and_leaves_no_more_spare(quick, window):
    unhinted, hinted = (kvops.hf.Cache(config_with(window)) for _ in range(2))
    expect_length(hinted, 900)
    assert len(capacities_while_decoding(unhinted, 300, 600)) <= 10
    capacities = capacities_while_decoding(hinted, 300, 600)
    assert len(capacities) <= 3 and capacities[-1] <= LIMIT * 900


def test_an_expected_length_is_not_reserved_up_front(quick):
    cache = kvops.hf.Cache(config_with(None))
    expect_length(cache, 10**6)
    append(cache, 512)
    assert cache.layers[0].kv.capacity <= 1.5 * 512


def test_generate_makes_room_for_its_max_length_at_once(monkeypatch):
    model, capacities, resize = tiny("llama"), [], Storage.resize
    monkeypatch.setattr(Storage, "resize", lambda *args: capacities.append(args[1]) or resize(*args))
    kvops.hf.generate(model, **prompt(batch=1, tokens=240), max_new_tokens=40)
    assert capacities == [280] * model.config.num_hidden_layers
