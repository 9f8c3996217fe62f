"""A request is fixed and checked when it is added: nothing that its caller changes later can reach it."""

import copy

import numpy as np
import pytest
import torch
from transformers import GenerationConfig

import kvops.hf
from kvops.hf import Engine
from tests.hf.batch.checks import alone, drain, text, tokens_of
from tests.hf.checks import fresh, no_fallback
from tests.hf.models import VOCAB, tiny

pytestmark = [no_fallback, pytest.mark.usefixtures("quick")]


def emptied(x):
    """Changes a nested option in place, from the inside out."""
    for each in x.values() if isinstance(x, dict) else x:
        if isinstance(each, list):
            emptied(each)
    x.clear()


@pytest.mark.parametrize("given_to", ["add", "the engine", "a config", "the model"])
@pytest.mark.parametrize(
    "name, make",
    [
        ("bad_words_ids", lambda token: [[token]]),
        ("sequence_bias", lambda token: [[[token], -99.0]]),
        ("sequence_bias", lambda token: {(token,): -99.0}),
        ("begin_suppress_tokens", lambda token: [token]),
        ("suppress_tokens", lambda token: [token]),
        ("eos_token_id", lambda token: [token]),
    ],
)
def test_an_option_stays_as_it_was_given(given_to, name, make):
    model = fresh()
    plain = alone(model, text(7), max_new_tokens=4)
    option = {name: make(plain[0])}
    expected = alone(model, text(7), max_new_tokens=4, **copy.deepcopy(option))
    vars(model.generation_config).update(option if given_to == "the model" else {})
    config = GenerationConfig(**option) if given_to == "a config" else None
    with Engine(model, config, **option if given_to == "the engine" else {}) as engine:
        if given_to != "add":
            emptied(option[name])
        engine.add(text(7), max_new_tokens=4, **option if given_to == "add" else {})
        emptied(option[name])
        assert tokens_of(drain(engine)) == [expected] != [plain]


def test_a_list_of_callbacks_an_array_and_a_prompt_stay_as_they_were_given():
    model, prompt = tiny("llama"), text(7)
    processors = [kvops.hf.replayable(lambda ids, scores: -scores)]
    first = alone(model, prompt, max_new_tokens=1, logits_processor=processors)
    expected = alone(model, prompt, max_new_tokens=4, logits_processor=processors, suppress_tokens=first)
    with Engine(model, logits_processor=processors) as engine:
        processors.clear()
        engine.add(prompt, max_new_tokens=4, suppress_tokens=(banned := np.array(first)))
        banned[:], prompt[:] = 0, [5]
        assert tokens_of(drain(engine)) == [expected]


def test_outputs_share_no_list():
    def run(change):
        options = {"return_logprobs": True, "top_logprobs": 2, "no_repeat_ngram_size": 2}
        with Engine(tiny("llama"), max_new_tokens=3, num_return_sequences=2, **options) as engine:
            engine.add(text(7))
            seen = []
            for output in (output for _ in range(3) for output in engine.step()):
                lists = [output.prompt_ids, output.generated_tokens, output.logprobs, output.top_logprobs]
                seen.append(copy.deepcopy(lists))
                for each in (*output.top_logprobs, *lists) if change else ():
                    each.clear()
        return seen

    assert run(change=True) == run(change=False)
