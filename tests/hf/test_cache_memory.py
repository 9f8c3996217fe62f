"""The bytes that `kvops.hf.Cache` holds where it grows by copying, beside those of a `DynamicCache`."""

import pytest
from transformers import DynamicCache, MistralConfig

import kvops.hf
from tests.helpers import randn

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


def capacities_while_decoding(cache, prompt, tokens):
    append(cache, prompt)
    capacities = {cache.layers[0].kv.capacity}
    for _ in range(tokens):
        append(cache, 1)
        capacities.add(cache.layers[0].kv.capacity)
    return sorted(capacities)


@pytest.mark.parametrize("window", [None, 1024])
@pytest.mark.parametrize(("batch", "prompt"), [(1, 512), (1, 230), (3, 257), (3, 1000), (1, 2000)])
def test_after_a_prompt_and_each_later_token(quick, window, batch, prompt):
    check_bytes(window, batch, [prompt, *[1] * 150])


@pytest.mark.parametrize("window", [None, 4096])
def test_a_prompt_in_chunks(quick, window):
    check_bytes(window, 2, [300] * 9)


@pytest.mark.parametrize("window", [None, 1024])
def test_an_expected_length_makes_growth_rarer_and_leaves_no_more_spare(quick, window):
    unhinted, hinted = (kvops.hf.Cache(config_with(window)) for _ in range(2))
    hinted._expect_length(900)
    assert len(capacities_while_decoding(unhinted, 300, 600)) <= 10
    capacities = capacities_while_decoding(hinted, 300, 600)
    assert len(capacities) <= 3 and capacities[-1] <= LIMIT * 900


def test_an_expected_length_is_not_reserved_up_front(quick):
    cache = kvops.hf.Cache(config_with(None))
    cache._expect_length(10**6)
    append(cache, 512)
    assert cache.layers[0].kv.capacity <= 1.5 * 512
