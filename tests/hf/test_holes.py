"""Masks with padding after a token: right padding, ragged questions after a prefix, a padded chat."""

import copy

import pytest
import torch

import kvops.hf
from kvops.hf.model.internals import CACHE_KEY
from tests.hf.checks import WHOLE, assert_same_output, check_as_stock, check_second_turn, no_fallback
from tests.hf.models import prompt, tiny

pytestmark = no_fallback


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "gpt2", "gemma3n_text"])
@pytest.mark.parametrize("hidden", [slice(4, 6), slice(5, 7)], ids=["a hole", "right padding"])
@pytest.mark.slow
def test_a_prompt(captures, name, hidden):
    inputs = prompt(padded=True)
    inputs["attention_mask"][0, hidden] = 0
    check_as_stock(tiny(name), inputs, max_new_tokens=5)
    assert len(captures) == 1


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma3_text"])
def test_a_second_turn_of_a_padded_chat(name):
    check_second_turn(tiny(name))


def test_one_graph_serves_any_holes(on_kernels, captures):
    for tokens, hole in ((7, 2), (12, 9), (5, 1)):
        inputs = prompt(tokens=tokens)
        inputs["attention_mask"][1, hole] = 0
        check_as_stock(tiny("llama"), inputs, max_new_tokens=4)
    assert len(captures) == 1
    check_as_stock(tiny("llama"), prompt(padded=True), max_new_tokens=4)  # and none of them stays


def test_ragged_questions_after_a_cached_prefix():
    model, prefix, questions = tiny("qwen3"), prompt(batch=1, tokens=9), prompt(padded=True, tokens=5)
    inputs = {name: torch.cat([x.expand(2, -1), questions[name]], 1) for name, x in prefix.items()}
    cache = kvops.hf.Cache(model.config)
    model(**prefix, **{CACHE_KEY: cache})
    cache.batch_repeat_interleave(2)
    ours = kvops.hf.generate(model, **inputs, cache=copy.deepcopy(cache), max_new_tokens=5, **WHOLE)
    assert_same_output(ours, model.generate(**inputs, max_new_tokens=5, **WHOLE))


@pytest.mark.compiled_step
def test_a_compiled_step():
    inputs = prompt()
    inputs["attention_mask"][0, 3] = 0
    check_as_stock(tiny("llama", num_hidden_layers=1), inputs, own={"compile": True}, max_new_tokens=5)
