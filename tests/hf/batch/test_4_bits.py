"""int4 pages against the model's own `generate` on a cache that rounds the same pages at the same steps."""

import pickle

import pytest
import torch
from transformers import DynamicCache

import kvops.hf
from kvops.hf.model.internals import CACHE_KEY
from tests.helpers import DEVICE, INT4, in_4_bits, mostly_slow
from tests.hf.batch import test_images as images
from tests.hf.batch.checks import alone, drain, page_bytes, text, tokens_of
from tests.hf.checks import WHOLE, fresh, no_fallback
from tests.hf.families import member
from tests.hf.models import CONFIGS, prompt, tiny
from tests.paged.model import PAGE

pytestmark = no_fallback
OPTIONS = {"kv_dtype": "int4", "return_logprobs": "raw", "max_new_tokens": 5, "drafts": False}


class RoundingCache(DynamicCache):
    def update(self, keys, values, index, *args, **kwargs):
        seen, layer = super().update(keys, values, index, *args, **kwargs), self.layers[index]
        if not layer.is_sliding:
            length, held = seen[0].shape[2], [x.clone() for x in seen]
            for page in range(max((length - keys.shape[2] - 1) // PAGE - 1, 1), (length - 1) // PAGE - 1):
                for side, x in enumerate(x.narrow(2, page * PAGE, PAGE) for x in held):
                    x.copy_(in_4_bits(x, 2 + side))
            layer.keys, layer.values = held
        return seen


def stock(model, inputs, rounds=True, **options):
    """The new tokens, and their log-probabilities."""
    if isinstance(inputs, list):
        ids = torch.tensor([inputs], device=DEVICE)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    cache = (RoundingCache if rounds else DynamicCache)(config=model.config)
    result = model.generate(**inputs, max_new_tokens=5, **{CACHE_KEY: cache}, **WHOLE, **options)
    return result.sequences[0, -5:].tolist(), torch.cat(result.logits).log_softmax(1).amax(1).cpu()


def check(model, prompts, outputs, **options):
    """fp32's own rounding may tip an element to the next code, so the bound is a tenth of 4 bits' effect."""
    errors = []
    for inputs, output in zip(prompts, outputs.values(), strict=True):
        tokens, logprobs = stock(model, inputs, **options)
        assert output.generated_tokens == tokens
        errors.append((torch.tensor(output.logprobs) - logprobs).abs().max())
    assert max(errors) < (stock(model, inputs, rounds=False)[1] - logprobs).abs().max() / 10


@pytest.mark.parametrize(
    "name", mostly_slow(["llama", "gemma3_text", "qwen3_5_text", "gpt_oss", "gemma2", "falcon_h1"], 3)
)
def test_each_request_gets_the_tokens_of_its_rounded_pages(captures, paged_steps, name):
    model = tiny(name) if name in CONFIGS else member(name)
    prompts = [text(7), text(94), text(158), text(158), text(190)]
    check(model, prompts, kvops.hf.generate_batch(model, prompts, **OPTIONS))
    assert paged_steps and captures


@pytest.mark.parametrize("backend", ["torch", pytest.param("kernels", marks=pytest.mark.slow)])
def test_chunks_read_the_pages_that_earlier_ones_rounded(use_backend, backend):
    use_backend(backend)
    model, prompts, chunks = tiny("llama"), [text(222)], {"prefill_chunk_size": 75}
    check(model, prompts, kvops.hf.generate_batch(model, prompts, **OPTIONS, **chunks), **chunks)


@pytest.mark.parametrize("name", mostly_slow(["qwen3_vl", "gemma4, bidirectional"]))
def test_images(name):
    model = images.model_of(name)
    prompts = [images.chat(name, text(n), images.image(name, True), text(100)) for n in (3, 29)]
    check(model, prompts, kvops.hf.generate_batch(model, prompts, **OPTIONS))


def test_generate_runs_on_pages_even_for_one_row_and_a_pickled_model_keeps_its_type(paged_steps):
    model, tokens = kvops.hf.enable(fresh(), kv_dtype="int4"), text(190, 1)
    expected = stock(tiny("llama"), tokens)[0]
    assert alone(pickle.loads(pickle.dumps(model)), tokens, max_new_tokens=5) == expected and paged_steps
    assert len(alone(model, tokens, max_new_tokens=5, num_beams=2)) == 5
    assert tokens_of(model.generate_batch([tokens], max_new_tokens=5, progress_bar=False)) == [expected]


@pytest.mark.parametrize("drafts", ["lookup", "self"])
def test_drafts_change_no_token_while_no_page_is_rounded_under_them(paged_steps, drafts):
    options = OPTIONS | {"max_new_tokens": 14, "repetition_penalty": 0.5}
    prompts = [text(9 * PAGE + 1), text(9 * PAGE + 1), text(29)]
    expected = tokens_of(kvops.hf.generate_batch(tiny("llama"), prompts, **options))
    paged_steps.clear()
    assert (
        tokens_of(kvops.hf.generate_batch(tiny("llama"), prompts, **options | {"drafts": drafts})) == expected
    )
    assert any(max(counts) > 1 for counts in paged_steps[1:])


def test_a_second_turn_and_a_score_start_from_rounded_pages():
    model, cache, tokens = tiny("llama"), kvops.hf.PagedCache(tiny("llama"), kv_dtype=INT4), text(200)
    answer, logprobs = stock(model, tokens)
    kvops.hf.generate_batch(model, [tokens], cache=cache, **OPTIONS)
    (score,) = kvops.hf.score(model, [(tokens + answer[:1], answer[1:])], cache=cache)
    torch.testing.assert_close(torch.tensor(score.logprobs), logprobs[1:], rtol=0, atol=0.02)  # other chunks
    (output,) = kvops.hf.generate_batch(model, [tokens[: 4 * PAGE]], cache=cache, **OPTIONS).values()
    assert output.cached_tokens == 4 * PAGE - 1 and len(output.generated_tokens) == 5


def test_prompts_that_would_not_fit_exactly_are_cut_to_the_budget_and_preempted(paged_steps):
    model, limit = tiny("llama"), 13 * page_bytes(tiny("llama"))
    prompts = [text(14 * PAGE), *(text(30, i) for i in range(4))]
    with kvops.hf.Engine(model, max_bytes=limit, kv_dtype="int4", drafts=False, max_new_tokens=40) as engine:
        for each in prompts:
            engine.add(each)
        answers = tokens_of(drain(engine))
    assert max(map(sum, paged_steps)) < 2 * PAGE and len(answers[0]) == 40
    assert answers[1:] == [alone(model, each, max_new_tokens=40) for each in prompts[1:]]


@pytest.mark.parametrize("kv_dtype", ["int8", "int4"])
def test_prompts_replay_a_graph_unless_they_read_much(monkeypatch, operations, captures, kv_dtype):
    model, options = tiny("llama"), {"max_new_tokens": 1, "kv_dtype": kv_dtype, "return_logprobs": True}
    eager, _, replayed = (kvops.hf.generate_batch(model, [text(130)], **options)["req_0"] for _ in range(3))
    assert replayed.logprobs == eager.logprobs and len(captures) == 1
    operations.clear()
    kvops.hf.generate_batch(model, [text(140)], **options)
    assert not operations
    monkeypatch.setattr("kvops.hf.engine.passes.GRAPHED_SCORES", 2**14)
    kvops.hf.generate_batch(model, [text(140)], **options)
    assert operations


def hooked():
    (model := fresh()).model.norm.register_forward_hook(lambda *args: None)
    return model


def generate(model, **options):
    return kvops.hf.generate(model, **prompt(), max_new_tokens=2, kv_dtype=INT4, **options)


REFUSED = {
    "latent attention: use int8": lambda: kvops.hf.enable(fresh("deepseek_v3"), kv_dtype="int4"),
    "only pages hold: use int8": lambda: kvops.hf.Cache(tiny("llama").config, kv_dtype=INT4),
    "since it returns a cache. int8": lambda: generate(tiny("llama"), return_dict_in_generate=True),
    "given a cache.*int8": lambda: generate(tiny("llama"), **{CACHE_KEY: DynamicCache()}),
    "prompt lookup. int8": lambda: generate(tiny("llama"), prompt_lookup_num_tokens=2),
    "cannot run on pages.*Cache. int8": lambda: generate(tiny("llama"), use_cache=False),
    "cannot run on pages.*hook.*int8": lambda: generate(hooked()),
    "cannot run on pages.*int8": lambda: kvops.hf.generate_batch(tiny("bloom"), [[5]], **OPTIONS),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_take_4_bits_says_so_before_any_work(paged_steps, cause):
    with pytest.raises(ValueError, match=cause):
        REFUSED[cause]()
    assert not paged_steps
