"""`generate` on a padded or repetitive batch: stock's result, for the work of the distinct live tokens."""

import pytest
import torch
from transformers import MinPLogitsWarper

import kvops.hf
from kvops.hf import replayable
from kvops.hf.model.internals import CACHE_KEY
from tests.helpers import DEVICE, mostly_slow
from tests.hf.batch.checks import ragged, text
from tests.hf.checks import Recorder, fresh, no_fallback
from tests.hf.families import member
from tests.hf.models import CONFIGS, NO_GRAPH, prompt, tiny

pytestmark = no_fallback
ENDS = {"eos_token_id": list(range(20, 35)), "max_new_tokens": 9}


def left_padded(prompts):
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=DEVICE)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def check(prepare, inputs, name="llama"):
    """Tokens, what was streamed, and the random generator. `prepare(model)` gives the call's options."""
    results = []
    for generate in (kvops.hf.generate, lambda model, **kwargs: model.generate(**kwargs)):
        model = fresh(name)
        options = {"streamer": Recorder(), "max_new_tokens": 6} | prepare(model)
        torch.manual_seed(1)
        results.append(
            (
                generate(model, **inputs, **options).tolist(),
                options["streamer"].seen,
                torch.rand(1, device=DEVICE),
            )
        )
    assert results[0] == results[1]
    return results[0][0]


@pytest.mark.parametrize("name", mostly_slow([name for name in CONFIGS if name not in NO_GRAPH], 8))
def test_each_architecture(quick, paged_steps, name):
    check(lambda model: ENDS | {"do_sample": True}, left_padded(ragged()), name)
    assert paged_steps


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_p": 0.8, "temperature": 0.7, "min_new_tokens": 2, "num_return_sequences": 2},
        {"do_sample": True, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"do_sample": True, "logits_processor": [MinPLogitsWarper(0.2)]},
        {"logits_processor": [lambda ids, scores: scores - scores.roll(1, 0)]},
        {"stopping_criteria": [lambda ids, scores: ids[:, -1] > 80], "eos_token_id": None},
        {"prefill_chunk_size": 16},
    ],
    ids=" ".join,
)
def test_options(quick, paged_steps, options):
    check(lambda model: ENDS | options, left_padded(ragged()))
    assert paged_steps


def test_no_padding_repeated_prompt_or_finished_row_is_computed(captures, paged_steps):
    limits = torch.tensor([2, 8, 8, 4], device=DEVICE) + 9
    criteria = [lambda ids, scores: ids.shape[1] >= limits]
    options = {"eos_token_id": 99, "stopping_criteria": criteria, "max_new_tokens": 8, "do_sample": True}
    check(lambda model: options, left_padded([text(9), text(3), text(9), text(3)]))
    assert sorted(paged_steps[0]) == [3, 9] and captures
    # A step that is a graph runs before the host knows who has finished.
    assert [len(step) for step in paged_steps[1:]] == [4, 3, 3, 3, 2, 2, 2]


def test_repeated_prompts_without_padding(quick, paged_steps):
    check(lambda model: {"do_sample": True, "num_return_sequences": 3}, left_padded([text(7)]))
    assert paged_steps[0] == [7]


def test_whatever_could_tell_gets_its_dense_cache(quick, paged_steps):
    inputs, shapes = left_padded(ragged()[:3]), []

    def hooked(model):
        model.model.norm.register_forward_hook(
            lambda module, args, y: y + y[:, :1].roll(1, 0) * (y.shape[1] == 1)
        )
        replayable(model)
        return {}

    check(hooked, inputs)
    check(lambda model: {"position_ids": 2 * inputs["attention_mask"].cumsum(1)}, inputs)
    check(lambda model: {}, left_padded([text(7), text(7, 1)]))
    cache = kvops.hf.Cache(tiny("llama").config)
    kvops.hf.generate(tiny("llama"), **inputs, max_new_tokens=2, cache=cache)
    returned = kvops.hf.generate(tiny("llama"), **inputs, max_new_tokens=2, return_dict_in_generate=True)
    shapes += [each.layers[0].keys.shape[::2] for each in (cache, returned[CACHE_KEY])]
    assert shapes == [(3, 41)] * 2 and not paged_steps


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.slow
def test_a_model_that_changes_in_the_call_goes_on_in_a_dense_cache(paged_steps, name, padded):
    def prepare(model):
        def steer(token):
            if token == 4:
                model.model.norm.register_forward_hook(
                    lambda module, args, y: torch.cat([y[:, :-1], -y[:, -1:]], 1)
                )
                replayable(model)

        first_ends = [lambda ids, scores: torch.arange(3, device=DEVICE) == 0]
        return {
            "streamer": Recorder(steer),
            "do_sample": True,
            "eos_token_id": 99,
            "stopping_criteria": first_ends,
        }

    check(prepare, left_padded([text(7), text(7), text(7 - 4 * padded, 1)]), name)
    assert 4 <= len(paged_steps) <= 5


def test_a_model_that_counts_its_padding_keeps_its_dense_cache(quick):
    model, options = member("whisper"), prompt(padded=True) | {"max_new_tokens": 6, "num_beams": 2}
    assert torch.equal(kvops.hf.generate(model, **options), model.generate(**options))


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_a_streamers_write_to_a_weight_counts_from_the_next_token(paged_steps, captures, name):
    def prepare(model):
        alias = model.model.norm.weight.detach()
        return {"streamer": Recorder(lambda count: count == 4 and alias.sub_(2)), "max_new_tokens": 8}

    check(prepare, left_padded(ragged()[:3]), name)
    assert len(captures) == 1 and len(paged_steps) == 8 + 1  # one step ran ahead, and ran again
