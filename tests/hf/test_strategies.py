"""Beams, prompt lookup and assistants: transformers' own loops, on a replayed forward."""

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import kvops.hf
from kvops.cache.history import History
from kvops.hf import replayable
from kvops.hf.model.internals import CACHE_KEY
from tests.helpers import DEVICE, EIGHT_BITS, FP8
from tests.hf.checks import (
    WHOLE,
    Recorder,
    assert_same_output,
    check_as_stock,
    check_on_copies,
    falls_back,
    fresh,
    no_fallback,
)
from tests.hf.families import member
from tests.hf.models import prompt, randomized, tiny

pytestmark = no_fallback
LOOKUP = {"prompt_lookup_num_tokens": 4, "max_matching_ngram_size": 1}


def repetitive(padded=False):
    """Most of the vocabulary, so that nearly every token has a candidate."""
    ids = torch.randperm(97, generator=torch.Generator().manual_seed(0))[None, :80].to(DEVICE) + 2
    return {"input_ids": ids, "attention_mask": (torch.arange(80, device=DEVICE) >= 3 * padded).long()[None]}


def like(name, drafts=5, **changes):
    """An assistant that is often right, and always drafts."""
    assistant = fresh(name, **changes)
    assistant.lm_head.weight = torch.nn.Parameter(
        assistant.lm_head.weight + 0.04 * torch.randn_like(assistant.lm_head.weight)
    )
    assistant.generation_config.update(num_assistant_tokens=drafts, assistant_confidence_threshold=0.0)
    return assistant


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "deepseek_v3", "lfm2"])
@pytest.mark.slow
def test_beams_on_a_dense_cache(captures, name):
    check_as_stock(tiny(name), prompt(padded=True), num_beams=2, max_new_tokens=5)
    assert len(captures) == 1


def test_beams_and_drafts_on_the_kernels(on_kernels, launches, captures):
    model = tiny("llama", num_hidden_layers=1)
    check_as_stock(model, prompt(padded=True), num_beams=2, max_new_tokens=4)
    check_as_stock(model, repetitive(), **LOOKUP, max_new_tokens=5)
    assert len(captures) >= 2 and "move_rows" in launches


def test_beams_of_a_hybrid_layer(quick):
    check_as_stock(member("falcon_h1"), prompt(padded=True), num_beams=3)


@pytest.mark.parametrize("name", ["llama", "mistral", "deepseek_v3"])
def test_beams_on_pages_share_their_prompt(paged_steps, captures, monkeypatch, name):
    monkeypatch.delattr(History, "reorder")
    options = prompt(padded=True, tokens=34) | {"num_beams": 3, "max_new_tokens": 4}
    assert torch.equal(kvops.hf.generate(tiny(name), **options), tiny(name).generate(**options))
    assert sum(paged_steps[0]) == 34 + 31 and len(captures) == 1


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
@pytest.mark.parametrize(
    "options",
    [
        {"num_return_sequences": 3, "eos_token_id": list(range(2, 12)), "length_penalty": 0.5},
        {"do_sample": True, "no_repeat_ngram_size": 2},
    ],
    ids=["end tokens", "sampled"],
)
def test_long_searches_on_pages(quick, paged_steps, name, options):
    results = []
    for generate in (kvops.hf.generate, type(tiny(name)).generate):
        torch.manual_seed(0)
        results.append(generate(tiny(name), **prompt(padded=True), num_beams=4, max_new_tokens=40, **options))
    assert torch.equal(*results) and paged_steps


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", ["llama", "gemma2", "deepseek_v3"])
@pytest.mark.slow
def test_prompt_lookup(captures, name, padded):
    check_as_stock(tiny(name), repetitive(padded), **LOOKUP)
    assert captures


def with_huge_keys():
    """Half of each head is not rotated, and has a channel that only the right center takes out."""
    model = fresh("phi")
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias.view(2, -1)[:, -1] = 50
    return model


def in_a_fresh_cache(model, ids, dtype):
    return model(ids, **{CACHE_KEY: kvops.hf.Cache(model.config, kv_dtype=dtype)}).logits.log_softmax(-1)


@pytest.mark.parametrize("dtype", EIGHT_BITS, ids=str)
def test_beams_move_8_bit_state_across_a_runs_end(quick, paged_steps, dtype):
    model, inputs = with_huge_keys(), prompt(batch=1, tokens=29)
    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 9, "length_penalty": 0.0}
    result = kvops.hf.generate(model, **inputs, **options, **WHOLE, kv_dtype=dtype)
    scores = in_a_fresh_cache(model, result.sequences[:, :-1], dtype).gather(2, result.sequences[:, 1:, None])
    torch.testing.assert_close(result.sequences_scores, scores[:, 28:].sum((1, 2)), rtol=0, atol=0.01)
    assert not paged_steps
    assert torch.equal(kvops.hf.generate(model, **inputs, **options, kv_dtype=dtype), result.sequences)
    assert paged_steps


@pytest.mark.parametrize("dtype", EIGHT_BITS, ids=str)
def test_prompt_lookup_takes_8_bit_drafts_back_across_a_runs_end(quick, dtype):
    model = with_huge_keys()
    result = kvops.hf.generate(model, **repetitive(), **LOOKUP, **WHOLE, max_new_tokens=24, kv_dtype=dtype)
    expected = in_a_fresh_cache(model, result.sequences[:, :-1], dtype)[:, 79:]
    torch.testing.assert_close(torch.stack(result.logits, 1).log_softmax(-1), expected, rtol=0, atol=0.01)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_an_assistant(captures, name):
    check_as_stock(tiny(name), prompt(True, batch=1), assistant_model=like("llama", 2), max_new_tokens=10)
    assert len(captures) >= 2


@pytest.mark.parametrize("name", ["gemma3_text", "gpt_oss", "gpt2", "gemma3n_text"])
def test_long_drafts_are_greedy_decoding(quick, name):
    """Stock cannot take a sliding assistant on 5.17."""
    options = prompt(batch=1) | {"max_new_tokens": 24}
    ours = kvops.hf.generate(tiny(name), **options, assistant_model=like(name, 6))
    assert torch.equal(ours, tiny(name).generate(**options))


def test_an_assistant_takes_back_more_than_its_window_keeps(quick):
    stop = [lambda ids, scores: ids.shape[1] in (82, 83)]
    options = repetitive() | {"max_new_tokens": 100, "stopping_criteria": stop}
    ours = kvops.hf.generate(tiny("llama"), **options, assistant_model=like("mistral", 90))
    assert ours.shape[1] > 81
    assert torch.equal(ours, tiny("llama").generate(**repetitive(), max_new_tokens=ours.shape[1] - 80))


def test_sampled_drafts_with_pad_tokens_among_them(quick):
    options = {"max_new_tokens": 30, "do_sample": True, "sequence_bias": {(0,): 5.0}}
    result = check_as_stock(tiny("llama"), prompt(batch=1), assistant_model=like("llama", 4), **options)
    assert 0 in result.sequences[0, :20]


def test_an_assistant_that_judges_its_confidence(quick):
    assistant = fresh("qwen2")
    check_as_stock(tiny("llama"), prompt(batch=1), assistant_model=assistant, max_new_tokens=20)
    check_as_stock(tiny("llama"), prompt(batch=1), assistant_model=tiny("llama"))  # itself


def test_later_calls_replay(captures, operations):
    options = {"assistant_model": like("llama", drafts=2), "max_new_tokens": 6, **prompt(batch=1)}
    results = [kvops.hf.generate(tiny("llama"), **options) for _ in range(2)]
    operations.clear()
    results.append(kvops.hf.generate(tiny("llama"), **options))
    assert all(torch.equal(results[0], each) for each in results)
    assert operations.count("append") == 2 * 2  # the two prompts


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize("whole_text", [True, False])
@pytest.mark.parametrize("strategy", ["lookup", "assistant"])
def test_drafts_on_a_filled_cache_are_greedy_decoding(quick, name, whole_text, strategy):
    model, inputs, cache = tiny(name), repetitive(), kvops.hf.Cache(tiny(name).config)
    inputs["attention_mask"][0, 72] = 0
    expected = model.generate(**inputs, max_new_tokens=9)
    model(inputs["input_ids"][:, :70], **{CACHE_KEY: cache})
    inputs["input_ids"] = inputs["input_ids"][:, 0 if whole_text else 70 :]
    options = LOOKUP if strategy == "lookup" else {"assistant_model": like(name)}
    ours = kvops.hf.generate(model, **inputs, cache=cache, max_new_tokens=9, **options)
    assert torch.equal(ours[:, -19:], expected[:, -19:]) and cache.get_seq_length() == 88


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_turn_after_drafts_or_before_beams(quick, name):
    model, inputs = tiny(name), repetitive()
    first = kvops.hf.generate(model, **inputs, max_new_tokens=6, **LOOKUP, **WHOLE)
    ids = torch.cat([first.sequences, inputs["input_ids"][:, :3]], 1)
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 4, "num_beams": 2, **WHOLE}
    first[CACHE_KEY].batch_repeat_interleave(2)
    assert_same_output(
        kvops.hf.generate(model, ids, cache=first[CACHE_KEY], **options), model.generate(ids, **options)
    )


def test_padding_never_passes_a_table_of_positions(quick):
    model = member("bart", max_position_embeddings=90)
    check_as_stock(model, repetitive(), **LOOKUP, max_new_tokens=6)


def test_a_hook_sees_no_padding():
    seen = []

    def prepare(model):
        seen.append(widths := [])
        model.model.norm.register_forward_hook(replayable(lambda module, args, y: widths.append(y.shape[1])))
        return LOOKUP

    check_on_copies(prepare, repetitive())
    assert set(seen[0]) == set(seen[1]) and 5 in seen[0]


@pytest.mark.parametrize("options", [LOOKUP, {"num_beams": 2}], ids=["lookup", "beams"])
def test_a_processor_that_replaces_weights(options):
    def prepare(model):
        flipped = torch.nn.Parameter(model.lm_head.weight.flip(0))

        def replace(ids, scores):
            if ids.shape[1] == 84:
                model.lm_head.weight = flipped
            return scores

        return options | {"logits_processor": [replace]}

    check_on_copies(prepare, repetitive())


def test_lora_and_fp8(quick):
    adapter = peft.LoraConfig(
        r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
    )
    model, assistant = (peft.get_peft_model(fresh(), adapter).eval() for _ in range(2))
    options = prompt(batch=1) | {"max_new_tokens": 8}
    for strategy in ({"num_beams": 2}, {"assistant_model": assistant}):
        assert torch.equal(
            kvops.hf.generate(model, **options, **strategy), model.generate(**options, **strategy)
        )
    rounded = [
        kvops.hf.generate(model, **repetitive(), max_new_tokens=8, kv_dtype=FP8, **each)
        for each in ({}, LOOKUP)
    ]
    assert torch.equal(*rounded)


def test_an_assistant_that_cannot_be_replayed_runs_as_it_is(quick):
    with falls_back("the assistant's own code.*cannot be replaced"):
        check_as_stock(tiny("llama"), prompt(batch=1), assistant_model=tiny("bloom"))


def test_drafts_for_a_hybrid_fall_back(quick):
    with falls_back("record their past"):
        check_as_stock(tiny("lfm2"), repetitive(), **LOOKUP)


def test_stock_errors_are_raised():
    with pytest.raises(ValueError, match="streamer"):
        kvops.hf.generate(tiny("llama"), **prompt(), num_beams=2, streamer=Recorder(), max_new_tokens=2)
    with pytest.raises(ValueError, match="different tokenizers"):
        kvops.hf.generate(
            tiny("llama"), **prompt(batch=1), assistant_model=tiny("llama", vocab_size=50), max_new_tokens=2
        )


@pytest.mark.compiled_step
def test_a_compiled_step():
    check_as_stock(tiny("llama", num_hidden_layers=1), repetitive(), own={"compile": True}, **LOOKUP)


def with_long_rope(limit=16, drafts=4):
    """Phi-3 drops its cache when a text outgrows `limit`, and its forward then makes a new one."""
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    changes = {"rope_parameters": rope, "original_max_position_embeddings": limit}
    config = AutoConfig.for_model(**tiny("phi3").config.to_dict() | changes)
    model = randomized(AutoModelForCausalLM.from_config(config))
    model.generation_config.update(num_assistant_tokens=drafts, assistant_confidence_threshold=0.0)
    return model


@pytest.mark.parametrize("tokens", [12, 16, 17])
@pytest.mark.parametrize("padded", [False, True])
def test_beams_follow_a_model_that_swaps_its_cache(tokens, padded):
    with pytest.warns(kvops.hf.FallbackWarning):
        check_as_stock(with_long_rope(), prompt(padded, tokens=tokens), num_beams=3)


@pytest.mark.parametrize("tokens", [9, 15, 16, 17])
@pytest.mark.parametrize("swaps", ["model with lookup", "model", "assistant", "both"])
def test_drafts_follow_a_model_that_swaps_its_cache(tokens, swaps):
    """Sampled, since only then do the tokens depend on the assistant's logits."""
    model = fresh("phi3") if swaps == "assistant" else with_long_rope()
    assistant = like("phi3") if swaps == "model" else with_long_rope()
    options = LOOKUP if "lookup" in swaps else {"assistant_model": assistant}
    ids = prompt(batch=1, tokens=tokens)["input_ids"]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    with pytest.warns(kvops.hf.FallbackWarning):
        check_as_stock(model, inputs, do_sample=True, max_new_tokens=12, **options)
