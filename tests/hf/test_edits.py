"""A layer's keys and values can be assigned and written to, as a DynamicCache's can."""

import copy
import pickle

import pytest
import torch
from transformers import DynamicCache

import kvops.hf
from kvops.hf.model.internals import CACHE_KEY
from tests.helpers import FP8, in_8_bits, randn
from tests.hf.checks import WHOLE, assert_same_output, check_on_copies, no_fallback
from tests.hf.models import prompt, tiny

pytestmark = no_fallback


def filled(kind, model, tokens, **options):
    cache = kind(config=model.config, **options)
    for chunk in prompt(tokens=tokens)["input_ids"].split(43, 1):
        model(chunk, **{CACHE_KEY: cache})
    return cache


def prune(layer, cache=None):
    layer.keys, layer.values = layer.keys[:, :, [0, 2, 5]], layer.values[:, :, [0, 2, 5]]


def keep_the_end(layer, cache):
    layer.keys, layer.values = layer.keys[:, :, 2:], layer.values[:, :, 2:]


def swap(layer, cache):
    layer.keys, layer.values = layer.values, layer.keys


def assign_then_write(layer, cache):
    layer.values = x = layer.values.flip(2)
    x.mul_(3)


def write_later(layer, cache):
    x = layer.keys
    cache.get_seq_length()
    x.data[:, 0] = 0


def scale(layer, cache):
    layer.values *= -2


SAME_SHAPE = [swap, assign_then_write, write_later, scale]


@pytest.mark.parametrize(
    "name, tokens, edit",
    [("llama", 7, edit) for edit in (prune, keep_the_end, *SAME_SHAPE)]
    + [("mistral", 257, edit) for edit in SAME_SHAPE],  # its window lies across the end of its ring
)
@pytest.mark.parametrize(
    "carry", [lambda cache: cache, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_an_edit_acts_as_in_a_dynamic_cache(quick, name, tokens, edit, carry):
    model, results = tiny(name), []
    for kind, generate in ((kvops.hf.Cache, kvops.hf.generate), (DynamicCache, type(model).generate)):
        cache = filled(kind, model, tokens)
        for layer in cache.layers:
            edit(layer, cache)
        inputs = prompt(tokens=cache.get_seq_length() + 2)
        results.append(generate(model, **inputs, **{CACHE_KEY: carry(cache)}, max_new_tokens=3, **WHOLE))
    assert_same_output(*results)


def test_an_fp8_layer_keeps_an_edit_and_is_not_rounded_again_by_a_read(both_backends):
    model = copy.deepcopy(tiny("llama")).bfloat16()
    layer = filled(kvops.hf.Cache, model, 7, kv_dtype=FP8).layers[0]
    before = copy.deepcopy(layer.kv).__getstate__()["tokens"]
    assert layer.keys is layer.keys
    layer.values[:, :, 3] = written = randn(2, 2, 8, dtype=torch.bfloat16)
    after = layer.settled().__getstate__()["tokens"]
    assert all(torch.equal(before[0][part], after[0][part]) for part in ("data", "scales"))
    assert torch.equal(layer.values[:, :, 3], in_8_bits(written, FP8).bfloat16())


def test_a_processor_may_prune_the_cache_between_replays():
    def prepare(model):
        cache = next(kinds)(config=model.config)

        def processor(ids, scores):
            for layer in cache.layers if ids.shape[1] == 11 else ():
                prune(layer)
            return scores

        return {CACHE_KEY: cache, "logits_processor": [processor]}

    kinds = iter((kvops.hf.Cache, DynamicCache))
    with pytest.warns(kvops.hf.FallbackWarning, match="does not match the cached tokens"):
        check_on_copies(prepare, prompt(padded=True))


def test_an_edit_that_cannot_be_kept_raises_and_can_be_mended(quick):
    sliding, full = filled(kvops.hf.Cache, tiny("gemma2"), 7).layers
    with pytest.raises(TypeError, match="keys is a list"):
        full.keys = []
    full.keys = full.keys[:, :, :2]
    with pytest.raises(ValueError, match="Assign the other one too"):
        full.get_seq_length()
    full.values = full.values[:, :, :2]
    assert full.get_seq_length() == 2
    full.keys = full.values = None
    assert (full.get_seq_length(), full.is_initialized) == (0, False)

    keys, values = sliding.keys, sliding.values
    sliding.keys, sliding.values = keys[:, :, :2], values[:, :, :2]
    with pytest.raises(ValueError, match="cannot tell their positions"):
        sliding.update(keys, values)
    sliding.keys, sliding.values = keys, values
    assert sliding.get_seq_length() == 7
