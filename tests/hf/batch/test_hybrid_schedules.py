"""However a hybrid's work is cut up, the result is that of its own forward pass over the whole text.

Stock `generate` is no reference here: its decode step leaves out Mamba 2's `time_step_limit`.
"""

import copy
import functools

import pytest
import torch

import kvops.hf
from tests.helpers import DEVICE, mostly_slow
from tests.hf.batch.checks import drain, text
from tests.hf.batch.test_hybrids import FAMILIES, computed
from tests.hf.checks import no_fallback
from tests.hf.families import member

pytestmark = no_fallback
each_family = pytest.mark.parametrize("name", mostly_slow(sorted(FAMILIES, key=lambda x: x != "nemotron_h")))


@functools.cache
def with_a_narrow_time_step_limit(name):
    """The limit is set on the layers, since nemotron_h's ignore the config's in transformers 5.17."""
    model = copy.deepcopy(member(name))
    for module in model.modules():
        if hasattr(module, "time_step_limit"):
            module.time_step_limit = (0.3, 0.5)
    return model


def whole_text_logprobs(model, prompt, answer):
    """[tokens of the answer, vocab]"""
    logits = model(torch.tensor([prompt + answer], device=DEVICE), use_cache=False).logits
    return logits[0, len(prompt) - 1 : -1].log_softmax(1).cpu()


def check_logprobs(model, prompt, answer, logprobs):
    expected = whole_text_logprobs(model, prompt, answer)[range(len(answer)), answer]
    torch.testing.assert_close(torch.tensor(logprobs), expected, rtol=0, atol=2e-4)


def check_outputs(model, outputs):
    for output in outputs.values():
        check_logprobs(model, output.prompt_ids, output.generated_tokens, output.logprobs)


@each_family
@pytest.mark.parametrize("chunk", [1, 4])
def test_chunks_of_one_token(paged_steps, name, chunk):
    model, options = with_a_narrow_time_step_limit(name), {"max_new_tokens": 3, "return_logprobs": "raw"}
    check_outputs(model, kvops.hf.generate_batch(model, [text(5)], prefill_chunk_size=chunk, **options))
    assert paged_steps[:2] == [[chunk], [1]]


@each_family
def test_a_release_between_tokens(paged_steps, name):
    model = with_a_narrow_time_step_limit(name)
    with kvops.hf.Engine(model, max_new_tokens=7, return_logprobs="raw") as engine:
        engine.add(text(5))
        for _ in range(3):
            engine.step()
        engine.release()
        check_outputs(model, drain(engine))
    assert computed(paged_steps) > 5 + 7


@each_family
def test_a_next_turn_starts_from_the_state_that_decoding_left(paged_steps, name):
    model = with_a_narrow_time_step_limit(name)
    options = {"cache": kvops.hf.PagedCache(model), "max_new_tokens": 4, "return_logprobs": "raw"}
    answer = kvops.hf.generate_batch(model, [text(33)], **options)["req_0"].generated_tokens
    paged_steps.clear()
    check_outputs(model, kvops.hf.generate_batch(model, [text(33) + answer + text(2)], **options))
    assert paged_steps[0] == [3]


@each_family
def test_one_token_after_a_shared_prefix(paged_steps, name):
    model, prompts = with_a_narrow_time_step_limit(name), [[*text(32), last] for last in (3, 4)]
    check_outputs(model, kvops.hf.generate_batch(model, prompts, max_new_tokens=2, return_logprobs="raw"))
    assert computed(paged_steps) == 32 + 2 * 2


@each_family
def test_scores_of_one_token_and_of_several(paged_steps, name):
    model, pairs = with_a_narrow_time_step_limit(name), [(text(5), text(count)) for count in (1, 2, 6)]
    for pair, score in zip(pairs, kvops.hf.score(model, pairs), strict=True):
        check_logprobs(model, *pair, score.logprobs)
    assert paged_steps


@each_family
def test_generate_on_pages(paged_steps, name):
    model, scores = with_a_narrow_time_step_limit(name), []

    def record(input_ids, logits):
        scores.append(logits.log_softmax(1).cpu())
        return logits

    ids = torch.tensor([text(5)], device=DEVICE)
    answer = kvops.hf.generate(model, ids, max_new_tokens=4, logits_processor=[record])[0, 5:].tolist()
    expected = whole_text_logprobs(model, text(5), answer)
    torch.testing.assert_close(torch.cat(scores), expected, rtol=0, atol=2e-4)
    assert paged_steps
