"""After Ctrl-C anywhere in a call, the model, its cache and its kept graphs still give stock's results."""

import functools
import warnings

import pytest
import torch

import kvops.hf
from kvops.hf.cache import attention_layers
from kvops.hf.model.internals import CACHE_KEY
from kvops.hf.runner import kept
from tests.helpers import DEVICE
from tests.hf.batch.checks import alone, drain, text, tokens_of
from tests.hf.checks import fresh, no_fallback
from tests.hf.models import tiny
from tests.interrupting import interrupt_everywhere

pytestmark = no_fallback


@pytest.mark.parametrize(
    "name, options",
    [("mistral", {}), ("lfm2", {}), ("llama", {"prompt_lookup_num_tokens": 2, "max_matching_ngram_size": 1})],
    ids=["window", "hybrid", "drafts"],
)
def test_a_cache_holds_whole_passes(most, name, options):
    model, ids = tiny(name), torch.tensor([text(60)], device=DEVICE)
    whole = model.generate(ids, max_new_tokens=6)
    expected = model(whole).logits[:, -1]
    stop = [lambda ids, scores: torch.tensor([ids.shape[1] >= 63], device=DEVICE)]  # behind a step

    def call(cache):
        kvops.hf.generate(model, ids, cache=cache, max_new_tokens=5, stopping_criteria=stop, **options)

    def check(cache):
        (length,) = {layer.get_seq_length() for layer in attention_layers(cache)}
        assert torch.equal(kvops.hf.generate(model, ids[:, :9], max_new_tokens=3), other)  # on the same graph
        for token in whole[0, length:].split(1 if length else 99):
            logits = model(token[None], **{CACHE_KEY: cache}).logits[:, -1]
        torch.testing.assert_close(logits, expected, rtol=1e-4, atol=2e-4)

    other = model.generate(ids[:, :9], max_new_tokens=3)
    files = "interrupts graph.py bindings decoding recurrent kept"
    interrupt_everywhere(
        lambda: kvops.hf.Cache(model.config), call, check, files=files, most=(most or 100) // 2
    )


@pytest.mark.parametrize("users", [False, True], ids=["kvops' cache", "the user's"])
def test_generate_batch_gives_its_memory_back_and_can_be_called_again(most, users):
    model, prompts = fresh(num_hidden_layers=1), [text(33), text(33)[:32] + [4]]
    expected = [alone(model, each, max_new_tokens=3) for each in prompts]
    cache = kvops.hf.PagedCache(model.train()) if users else None
    call = functools.partial(kvops.hf.generate_batch, model, prompts, max_new_tokens=3)

    def check(_):
        held = [x.nbytes for each in kept._idle.get(model, ()) for x in each.pages.values()]
        assert not any(held) and not (users and cache.used_bytes) and model.lm_head.training == users
        assert tokens_of(call(cache=cache)) == expected

    files = "interrupts engine/pages eval_mode kept api/ passes"
    interrupt_everywhere(int, lambda _: call(cache=cache), check, files=files, most=(most or 100) // 2)


@pytest.mark.parametrize("name", ["llama", "lfm2", "bloom"])
def test_an_engine_loses_no_request(most, name):
    warnings.filterwarnings("ignore", ".*in padded batches")
    model, lengths = tiny(name), [2, 4, 4]
    expected = [alone(model, text(5), max_new_tokens=n) for n in (2, 1, 4)]

    def prepare():
        engine = kvops.hf.Engine(model, return_logprobs=True)
        for length in lengths:
            engine.add(text(5), max_new_tokens=length)
        engine.step()
        engine.cancel("req_1")
        return engine, {}

    def step(x):
        x[1].update({output.request_id: output for output in x[0].step()})

    def check(x):
        outputs = dict(sorted((x[1] | drain(x[0])).items()))
        assert tokens_of(outputs) == expected and [len(x.logprobs) for x in outputs.values()] == [2, 1, 4]

    files = (
        "paged/step paged/state slots" if name == "lfm2" else "api/ engine/backend sampler scheduler padded"
    )
    interrupt_everywhere(prepare, step, check, files=files, most=most or 40)
