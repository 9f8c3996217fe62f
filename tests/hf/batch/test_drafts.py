"""Drafts change no token: each kind against none, which the other tests hold against stock."""

import copy
import dataclasses
import functools
import math
import random

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import kvops.hf
from kvops.hf.engine import sampler, scheduler
from kvops.hf.engine.drafts import sparse
from kvops.hf.engine.drafts.ngrams import CONTEXT
from kvops.hf.engine.passes import Passes
from kvops.paged.engine_cache import EngineCache
from tests.helpers import DEVICE, INT8, mostly_slow
from tests.hf.batch import test_images as images
from tests.hf.batch.checks import alone, check_batch, drain, page_bytes, text, tokens_of
from tests.hf.batch.test_hybrids import FAMILIES as HYBRIDS
from tests.hf.checks import falls_back, fresh, no_fallback
from tests.hf.families import member
from tests.hf.models import VOCAB, randomized, tiny
from tests.hf.test_vision import IMAGE
from tests.interrupting import interrupt_everywhere

pytestmark = no_fallback
KINDS = ["lookup", "self"]
each_kind = pytest.mark.parametrize("drafts", KINDS)


@pytest.fixture(autouse=True)
def drafts_read_little(monkeypatch):
    """So that the model's own drafts are often wrong, on texts of a few pages."""
    monkeypatch.setattr(sparse, "MIN_RECENT_PAGES", 1)


@functools.cache
def letters():
    """A tokenizer for the tiny models' vocabulary."""
    texts = [*map(chr, range(33, 127)), "aa", "bb", "cc", "dd", "<end>"]
    tokenizer = Tokenizer(models.BPE(dict(zip(texts, range(VOCAB), strict=True)), []))
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@functools.cache
def model_of(name):
    if name == "long RoPE":
        rope = {
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "short_factor": [1.0] * 4,
            "long_factor": [9.0] * 4,
        }
        config = tiny("phi3").config.to_dict() | {
            "rope_parameters": rope,
            "original_max_position_embeddings": 70,
        }
        return randomized(AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)))
    if name == "LoRA":
        return get_peft_model(
            fresh(), LoraConfig(target_modules="all-linear", init_lora_weights=False)
        ).eval()
    return tiny(name)


def stream(engine):
    """Each request's last output, after checking that its outputs came one token at a time."""
    last = {}
    while engine.pending:
        for output in engine.step():
            before = last.get(output.request_id)
            assert output.generated_tokens[:-1] == (before.generated_tokens if before else [])
            assert before is None or before.finish_reason is None
            last[output.request_id] = output
    return [last[name] for name in sorted(last, key=lambda name: int(name[4:]))]


def assert_same(outputs, expected):
    assert [(x.generated_tokens, x.finish_reason) for x in outputs] == [
        (x.generated_tokens, x.finish_reason) for x in expected
    ]
    for ours, theirs in zip(outputs, expected, strict=True):
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=2e-3)
        for a, b in zip(ours.top_logprobs, theirs.top_logprobs, strict=True):
            assert list(a.values()) == pytest.approx(list(b.values()), abs=2e-3)


def some_request(draw, seed):
    """A prompt that ends near a page's edge or long RoPE's threshold, with options of its own."""
    prompt = text(130, draw.randrange(2))[: draw.choice([24, 56, 62, 120])] + text(draw.randint(1, 6), seed)
    options = {
        "max_new_tokens": draw.randint(12, 18),
        "seed": seed,
        "return_logprobs": draw.choice([True, "raw"]),
    }
    if draw.random() < 0.7:
        options |= {"do_sample": True, "temperature": draw.choice([0.3, 1.0]), "num_return_sequences": 2}
        options |= draw.choice([{"top_k": 0}, {"top_k": 5}, {"top_p": 0.8}, {"min_p": 0.1}])
    options |= draw.choice(
        [
            {},
            {"repetition_penalty": 1.4},
            {"presence_penalty": 0.4, "frequency_penalty": 0.7},
            {"top_logprobs": 2},
        ]
    )
    return {"input_ids": prompt, **options}


def three_waves(model, seed, drafts):
    """Some requests; the same with stops inside their answers, which a lookup now knows; and next turns."""
    draw = random.Random(seed)
    limit = draw.choice([None, 9 * page_bytes(model)])
    with kvops.hf.Engine(model, drafts=drafts, tokenizer=letters(), max_bytes=limit) as engine:
        requests = [some_request(draw, 10 * seed + i) for i in range(3)]
        firsts = [int(engine.add(request)[0][4:]) for request in requests]
        outputs = stream(engine)
        answers = [outputs[i].generated_tokens for i in firsts]
        for request, answer, stop in zip(requests, answers, draw.sample(range(4), 3), strict=True):
            stops = [
                {"eos_token_id": answer[7]},
                {"stop_strings": letters().decode(answer[6:8])},
                {"max_new_tokens": 9},
                {"eos_token_id": answer[4], "min_new_tokens": 7},
            ]
            engine.add(request | stops[stop])
        outputs += stream(engine)
        for request, answer in zip(requests, answers, strict=True):
            engine.add(request | {"input_ids": request["input_ids"] + answer + text(2), "max_new_tokens": 4})
        return outputs + stream(engine), engine.stats


MODELS = ["llama", "gemma3_text", "long RoPE", "deepseek_v3", "qwen3_moe", "LoRA", "llama4_text", "gpt2"]


@pytest.mark.parametrize("seed", mostly_slow(range(len(MODELS)), 2))
def test_drafts_change_no_token(monkeypatch, paged_steps, seed):
    monkeypatch.setattr(scheduler, "GROWTH", 0)
    model = model_of(MODELS[seed % len(MODELS)])
    expected, plain = three_waves(model, seed, False)
    assert plain.drafted_tokens == plain.accepted_tokens == 0
    for drafts in (*KINDS, True):
        outputs, stats = three_waves(model, seed, drafts)
        assert_same(outputs, expected)
        assert stats.generated_tokens == plain.generated_tokens
        assert drafts is True or (0 < stats.accepted_tokens < stats.drafted_tokens)


@pytest.mark.parametrize("name", mostly_slow(HYBRIDS))
def test_drafts_change_no_token_of_a_hybrid(monkeypatch, paged_steps, name):
    monkeypatch.setattr(scheduler, "GROWTH", 0)
    model, seed = member(name), HYBRIDS.index(name)
    outputs, stats = three_waves(model, seed, "lookup")
    assert_same(outputs, three_waves(model, seed, False)[0])
    assert 0 < stats.accepted_tokens < stats.drafted_tokens


@each_kind
def test_a_fault_in_the_taking_back_is_found(monkeypatch, drafts):
    expected, take_back = three_waves(tiny("llama"), 0, False)[0], EngineCache.take_back

    def keeps_a_draft(cache, lengths):
        take_back(cache, {x: min(length + 1, x.length) for x, length in lengths.items()})

    monkeypatch.setattr(EngineCache, "take_back", keeps_a_draft)
    with pytest.raises(AssertionError):
        assert_same(three_waves(tiny("llama"), 0, drafts)[0], expected)


@each_kind
def test_on_the_kernels(on_kernels, launches, captures, paged_steps, drafts):
    model, prompts = tiny("llama", num_hidden_layers=1), [text(4) * 17, text(5) * 6]
    options = {"max_new_tokens": 9, "repetition_penalty": 0.2}  # which makes it repeat
    outputs = kvops.hf.generate_batch(model, prompts, drafts=drafts, **options)
    assert tokens_of(outputs) == [alone(model, prompt, **options) for prompt in prompts]
    checks = [counts for counts in paged_steps[1:] if max(counts) > 1]
    assert checks and captures and launches.count("sample") < 9 + 8 * (drafts == "self")


@each_kind
def test_8_bits(drafts):
    options = {"max_new_tokens": 14, "kv_dtype": INT8, "repetition_penalty": 0.5, "return_logprobs": True}
    run = functools.partial(kvops.hf.generate_batch, tiny("llama"), [text(90), text(29)], **options)
    assert tokens_of(run(drafts=drafts)) == tokens_of(run(drafts=False))


@each_kind
@pytest.mark.parametrize("name", mostly_slow(["qwen2_5_vl", "gemma3"]))
def test_an_images_placeholder_may_be_drafted(monkeypatch, name, drafts):
    model, drafted, draw = images.model_of(name), [], sampler.draw
    prompt = images.chat(name, text(30), images.image(name), text(3), images.image(name), text(4))
    monkeypatch.setattr(
        sampler, "draw", lambda *args: drafted.extend((args[3] or {}).values()) or draw(*args)
    )
    unwanted = set(range(model.config.text_config.vocab_size)) - {IMAGE, IMAGE + 1}
    options = {"max_new_tokens": 8, "do_sample": True, "suppress_tokens": unwanted, "seed": 0}
    run = functools.partial(kvops.hf.generate_batch, model, [prompt], return_logprobs=True, **options)
    assert_same(run(drafts=drafts).values(), run(drafts=False).values())
    assert any(IMAGE in each for each in drafted)


def fails_once(monkeypatch, owner, name, in_a_round):
    function, failures = getattr(owner, name), []

    def failing(*args):
        if in_a_round(*args) and not failures:
            failures.append(name)
            raise torch.OutOfMemoryError("no room")
        return function(*args)

    monkeypatch.setattr(owner, name, failing)
    return failures


@each_kind
@pytest.mark.parametrize("event", ["cancel", "release", "weights", "no room to check", "no room to draw"])
def test_between_drafting_and_checking(monkeypatch, paged_steps, event, drafts):
    model, prompts, options = fresh(), [text(4) * 14, text(88)], {"repetition_penalty": 0.3}
    cache, outputs, failures = kvops.hf.PagedCache(model), {}, [event]
    with kvops.hf.Engine(model, drafts=drafts, cache=cache, max_new_tokens=30, **options) as engine:
        for prompt in prompts:
            engine.add(prompt)
        while engine.stats.generated_tokens < 8:
            outputs |= {x.request_id: x for x in engine.step()}
        assert engine._backend._ahead.drafts  # the next round is queued already
        so_far = [outputs[f"req_{i}"].generated_tokens for i in range(2)]
        if event == "cancel":
            engine.cancel("req_0")
        elif event == "release":
            engine.release()
        elif event == "weights":
            model.lm_head.weight.copy_(model.lm_head.weight.roll(1, 0))
        elif event == "no room to check":
            failures = fails_once(
                monkeypatch, Passes, "decode_runs", lambda *args: max(args[3], default=0) > 1
            )
        else:
            failures = fails_once(monkeypatch, sampler, "launch", lambda *args: len(args[1]) > 2)
        answers = tokens_of(drain(engine))
    expected = [
        before + alone(model, prompt + before, max_new_tokens=30 - len(before), **options)
        for prompt, before in zip(prompts, so_far, strict=True)
    ]
    assert failures and answers == [so_far[0] if event == "cancel" else expected[0], expected[1]]
    turns = [prompt + answer + text(3) for prompt, answer in zip(prompts, answers, strict=True)]
    cached = [x.cached_tokens for x in check_batch(model, turns, own={"cache": cache}).values()]
    assert cached[1] == (0 if event == "weights" else 96)


@pytest.mark.parametrize(("name", "drafts"), [("llama", "lookup"), ("llama", "self"), ("hybrid", "lookup")])
def test_ctrl_c_in_a_round_loses_no_token_and_leaves_no_draft(most, name, drafts):
    model = member("qwen3_5_text") if name == "hybrid" else tiny(name, num_hidden_layers=1)
    options = {"repetition_penalty": 0.3}
    prompt = text(4) * 7
    answer = alone(model, prompt, max_new_tokens=12, **options)
    turn = alone(model, prompt + answer, max_new_tokens=1)

    def prepare():
        engine = kvops.hf.Engine(model, drafts=drafts, return_logprobs=True)
        engine.add(prompt, max_new_tokens=12, **options)
        engine.step()
        return engine, {}

    def step(x):
        x[1].update({output.request_id: output for output in x[0].step()})

    def check(x):
        with x[0] as engine:
            (output,) = (x[1] | drain(engine)).values()
            assert output.generated_tokens == answer and len(output.logprobs) == 12
            engine.add(prompt + answer, max_new_tokens=1)
            assert tokens_of(drain(engine)) == [turn]

    files = "drafts/ engine/backend sampler engine_cache api/"
    interrupt_everywhere(prepare, step, check, files=files, most=most or 60)


def test_a_draft_with_a_nan_harms_nobody(on_kernels):
    model, bad = fresh(num_hidden_layers=1), VOCAB - 1
    prompt = [token for token in text(9) if token != bad]
    answer = alone(model, prompt, max_new_tokens=4, suppress_tokens=[bad])
    model.model.embed_tokens.weight[bad] = math.nan
    with kvops.hf.Engine(model, drafts="lookup", suppress_tokens=[bad], max_new_tokens=4) as engine:
        window = [-1] * (CONTEXT - 1 - len(prompt)) + prompt + [answer[0], bad]
        engine._sources.each[0]._table.add_prompt(np.array([window]).view(np.uint64))
        engine.add(prompt)
        (output,) = stream(engine)
        assert output.generated_tokens == answer and engine.stats.drafted_tokens


@each_kind
def test_requests_with_python_or_a_schema_get_none_beside_others_that_do(paged_steps, drafts):
    pytest.importorskip("llguidance")
    seen, tokenizer = [], copy.deepcopy(letters())
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(VOCAB - 1)
    own = [
        {"logits_processor": [lambda ids, scores: seen.append(ids.shape[1]) or scores]},
        {"stopping_criteria": [lambda ids, scores: False]},
        {"json_schema": {"type": "string", "minLength": 30}, "eos_token_id": VOCAB - 1},
        {},
    ]
    prompts = [{"input_ids": text(4, i) * 3, **options} for i, options in enumerate(own)]
    options = {"max_new_tokens": 12, "repetition_penalty": 0.2, "return_logprobs": "raw"}
    run = functools.partial(kvops.hf.generate_batch, tiny("llama"), prompts, tokenizer=tokenizer, **options)
    assert_same(run(drafts=drafts).values(), run(drafts=False).values())
    assert seen == [*range(12, 24)] * 2
    assert max(sum(count > 1 for count in counts) for counts in paged_steps if counts != [12] * 4) == 1


@each_kind
def test_models_off_pages_draft_nothing_and_hybrids_only_look_up(drafts):
    with kvops.hf.Engine(tiny("lfm2"), drafts=drafts, max_new_tokens=6, repetition_penalty=0.1) as engine:
        engine.add(text(3) * 4)
        expected = alone(tiny("lfm2"), text(3) * 4, max_new_tokens=6, repetition_penalty=0.1)
        assert tokens_of(drain(engine)) == [expected]
        assert bool(engine.stats.drafted_tokens) == (drafts == "lookup")
    with falls_back("padded batches"):
        check_batch(tiny("bloom"), [text(3) * 4], own={"drafts": drafts})


@pytest.mark.parametrize("value", ["ngram", "True", 1, 0, 5, ["lookup"], None])
def test_a_bad_value_is_refused_by_name(value):
    model = fresh()
    calls = [
        functools.partial(kvops.hf.generate_batch, model, [[5]]),
        functools.partial(kvops.hf.generate_as_completed, model, [[5]]),
        functools.partial(kvops.hf.Engine, model),
        functools.partial(kvops.hf.generate, model, torch.tensor([[5]], device=DEVICE)),
        *[functools.partial(kvops.hf.enable, model)] * (value is not None),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=r'drafts is .*: expected True, False, "lookup" or "self"'):
            call(drafts=value)
    assert "generate" not in vars(model)


def test_stats_and_cached_tokens(monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_ROWS", 3)
    model = tiny("llama")
    with kvops.hf.Engine(model, drafts="lookup", max_new_tokens=10) as engine:
        engine.add(text(70), num_return_sequences=3)
        engine.add(text(70)[:69] + [5])
        assert dataclasses.astuple(engine.stats) == (0, 4, 0, 0, 0, 0, 0, 0, 0)
        engine.step()
        assert dataclasses.astuple(engine.stats) == (3, 1, 1, 210, 140, 3, 0, 0, 0)
        outputs = drain(engine)
        engine.add(text(70))
        assert (last := drain(engine)["req_4"]).generated_tokens == outputs["req_0"].generated_tokens
        assert [x.cached_tokens for x in (*outputs.values(), last)] == [0, 70, 70, 64, 64]
    stats = engine.stats
    assert (stats.running, stats.waiting, stats.prompt_tokens, stats.cached_tokens) == (0, 0, 350, 268)
    assert stats.generated_tokens == 50 and 6 <= stats.accepted_tokens <= stats.drafted_tokens
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.steps = 0

    monkeypatch.setattr(scheduler, "GROWTH", 0)
    with kvops.hf.Engine(model, max_bytes=3 * page_bytes(model), max_new_tokens=40) as engine:
        for seed in range(3):
            engine.add(text(30, seed))
        drain(engine)
        assert engine.stats.preemptions >= 2 and engine.stats.prompt_tokens == 90


def test_a_manager_streams_a_token_at_a_time_and_a_bar_shows_the_savings(capsys, paged_steps):
    model, prompt, options = kvops.hf.enable(fresh(), drafts="self"), text(9), {"max_new_tokens": 9}
    with model.continuous_batching_context_manager() as manager:
        names = [manager.add_request(prompt, streaming=streams, **options) for streams in (True, False)]
        streamed, whole = ([x.generated_tokens for x in manager.request_id_iter(name)] for name in names)
    answer = alone(tiny("llama"), prompt, **options)
    assert streamed == [answer[: i + 1] for i in range(9)] and whole == [answer]
    assert max(paged_steps[-1]) > 1
    kvops.hf.generate_batch(model, [prompt] * 2, progress_bar=True, drafts="self", max_new_tokens=4)
    assert "50% of new tokens from drafts, 50% of prompt tokens cached" in capsys.readouterr().err
