"""An engine's requests come and go, and each gets what stock generate would give it alone."""

import copy
import dataclasses
import gc
import pickle
import random
import sys
import warnings
import weakref

import pytest
import torch
from peft import PromptTuningConfig, get_peft_model
from transformers import AutoConfig, AutoModelForSeq2SeqLM, BatchEncoding

import kvops.hf
from kvops.hf import Engine
from kvops.hf.engine import backend, scheduler
from kvops.hf.runner.runner import Runner
from tests.helpers import DEVICE, mostly_slow
from tests.hf.batch.checks import Stock, alone, drain, held, page_bytes, text, tokens_of
from tests.hf.checks import falls_back, fresh, no_fallback
from tests.hf.models import VOCAB, randomized, tiny

pytestmark = no_fallback


def with_an_encoder():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    config = AutoConfig.for_model(
        "t5", vocab_size=VOCAB, decoder_start_token_id=0, eos_token_id=None, **sizes
    )
    return randomized(AutoModelForSeq2SeqLM.from_config(config))


def with_a_hook():
    (model := fresh()).model.norm.register_forward_hook(lambda module, args, y: -y)
    return model


MODELS = {
    "pages": fresh,
    "window": lambda: fresh("gemma3_text"),
    "hybrid": lambda: fresh("lfm2"),
    "own attention": lambda: fresh("bloom"),
    "no cache": lambda: fresh("openai-gpt"),
    "encoder": with_an_encoder,
    "unmarked hook": with_a_hook,
}


@pytest.fixture(params=MODELS)
def any_model(request):
    if request.param not in ("pages", "window"):
        warnings.filterwarnings("ignore", ".*not on pages")
    return MODELS[request.param]()


def test_requests_join_stream_and_leave(any_model):
    prompts, history = [text(7), text(40), text(3)], []
    expected = [alone(any_model, prompt, max_new_tokens=6) for prompt in prompts]
    with Engine(any_model, max_new_tokens=6) as engine:
        assert engine.step() == [] and engine.add(prompts[0]) == ["req_0"]
        history += engine.step() + engine.step()
        assert engine.add(prompts[1]) + engine.add(prompts[2], max_new_tokens=2) == ["req_1", "req_2"]
        engine.release()
        while engine.pending:
            history += engine.step()
    for i, length in enumerate([6, 6, 2]):
        outputs = [x for x in history if x.request_id == f"req_{i}"]
        assert [x.generated_tokens for x in outputs] == [expected[i][: n + 1] for n in range(length)]
        assert [x.finish_reason for x in outputs] == [None] * (length - 1) + ["length"]
        assert [x.is_finished() for x in outputs] == [False] * (length - 1) + [True]


def test_a_cancelled_request_is_reported_once_wherever_it_was(any_model):
    with Engine(any_model, max_new_tokens=5) as engine:
        (running,) = engine.add(text(7))
        first = engine.step()[0].generated_tokens
        leader, fork = engine.add(text(9), num_return_sequences=2)
        for name in (running, leader, running, "req_99"):
            engine.cancel(name)
        assert engine.pending == 3
        outputs = drain(engine)
        engine.cancel(fork)
        assert engine.step() == []
    assert {name: (x.finish_reason, x.generated_tokens) for name, x in outputs.items()} == {
        running: ("cancelled", first),
        leader: ("cancelled", []),
        fork: ("length", alone(any_model, text(9), max_new_tokens=5)),
    }


def test_the_forks_of_a_prompt_that_is_cancelled_midway_go_on():
    with Engine(tiny("llama"), max_new_tokens=3, prefill_chunk_size=16) as engine:
        leader, *forks = engine.add(text(70), num_return_sequences=3)
        assert engine.step() == []
        engine.cancel(leader)
        outputs = drain(engine)
    assert [outputs[x].generated_tokens for x in forks] == [
        alone(tiny("llama"), text(70), max_new_tokens=3)
    ] * 2


def test_a_request_that_waited_for_memory_holds_up_nobody_once_it_is_cancelled(quick):
    model = tiny("llama")
    with Engine(model, max_new_tokens=20, max_bytes=3 * page_bytes(model)) as engine:
        for prompt in (text(7), text(70)):
            (last,) = engine.add(prompt)
            engine.step()
        assert [x.request_id for x in engine.step()] == ["req_0"]
        engine.cancel(last)
        engine.add(text(3))
        assert "req_2" in [x.request_id for x in engine.step() + engine.step()]


def test_a_model_that_only_its_own_generate_can_run():
    config = PromptTuningConfig(num_virtual_tokens=5, task_type="CAUSAL_LM")
    model = get_peft_model(fresh(), config).eval()
    with falls_back("adds tokens"), Engine(model, max_new_tokens=4) as engine:
        engine.add(text(7))
        assert tokens_of(drain(engine)) == [alone(model, text(7), max_new_tokens=4)]


def test_why_a_request_ends():
    model = tiny("llama")
    answer = alone(model, text(7), max_new_tokens=3)
    owns = [{"eos_token_id": answer[1]}, {"eos_token_id": answer[2]}, {}]
    owns += [{"stopping_criteria": [lambda ids, scores: ids[:, -1] == answer[0]]}]
    outputs = kvops.hf.generate_batch(model, [{"input_ids": text(7), **x} for x in owns], max_new_tokens=3)
    assert tokens_of(outputs) == [answer[:2], answer, answer, answer[:1]]
    assert [x.finish_reason for x in outputs.values()] == ["stop", "stop", "length", "stop"]


def test_a_prompt_may_be_what_a_tokenizer_returns():
    ids = torch.tensor([[0, 0, *text(7)]], device=DEVICE)
    with Engine(tiny("llama"), max_new_tokens=9) as engine:
        engine.add(BatchEncoding({"input_ids": ids, "attention_mask": ids != 0}), max_new_tokens=3)
        engine.add({"input_ids": text(7), "max_length": 10})
        assert tokens_of(drain(engine)) == [alone(tiny("llama"), text(7), max_new_tokens=3)] * 2


@pytest.mark.parametrize(
    "prompt, options, message",
    [
        ([], {}, "is empty"),
        ([VOCAB], {}, "token id"),
        ("text", {}, "it is a str"),
        ({"ids": [5]}, {}, "input_ids"),
        ({"input_ids": [[5], [6]]}, {}, "flat list"),
        ({"input_ids": [5], "attention_mask": [1, 1]}, {}, "attention_mask"),
        ({"input_ids": [5], "pixel_values": torch.ones(1)}, {}, "pixel_values"),
        ([5] * 200, {}, "max_bytes is"),
        *[
            ([5], {"do_sample": True, name: value}, name)
            for name, value in [
                ("temprature", 1.0),
                ("temperature", 0),
                ("temperature", "hot"),
                ("top_k", 1.5),
                ("top_p", -1),
                ("min_p", 2),
                ("repetition_penalty", 0),
                ("presence_penalty", float("nan")),
                ("frequency_penalty", "1"),
                ("suppress_tokens", ["a"]),
                ("eos_token_id", 1.5),
                ("max_new_tokens", [3]),
                ("min_new_tokens", -1),
                ("num_return_sequences", 0),
                ("num_return_sequences", 10**9),
                ("do_sample", "false"),
                ("renormalize_logits", "no"),
                ("record_timestamps", "no"),
                ("bad_words_ids", [[3], [4, VOCAB]]),
                ("sequence_bias", [[[VOCAB], 1.0]]),
                ("sequence_bias", {(3, VOCAB): 1.0}),
                ("forced_bos_token_id", VOCAB),
                ("forced_bos_token_id", -1),
                ("forced_eos_token_id", [3, VOCAB]),
                ("exponential_decay_length_penalty", [3]),
                ("no_repeat_ngram_size", "2"),
                ("watermarking_config", {"bias": 2.0}),
                ("stop_strings", ["a" * 10**6]),
                ("seed", 0.5),
                ("top_logprobs", 21),
                ("return_logprobs", "cooked"),
                ("stop_strings", "a"),
                ("logits_processor", print),
                ("typical_p", -1.0),
                ("num_beams", 2),
                ("prefill_chunk_size", 4),
                ("kv_dtype", torch.int8),
            ]
        ],
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_request_is_refused_and_disturbs_nothing(quick, prompt, options, message):
    model = tiny("llama")
    with Engine(model, max_new_tokens=2, max_bytes=3 * page_bytes(model)) as engine:
        engine.add(text(7))
        engine.step()
        with pytest.raises((TypeError, ValueError), match=rf"req_1\).*{message}"):
            engine.add(prompt, **options)
        assert engine.add(text(7)) == ["req_1"]
        assert tokens_of(drain(engine)) == [alone(model, text(7), max_new_tokens=2)] * 2


def test_a_decoders_start_outside_the_vocabulary_is_refused():
    with Engine(with_an_encoder()) as engine, pytest.raises(ValueError, match="decoder_start_token_id is 99"):
        engine.add(text(7), decoder_start_token_id=VOCAB)


def test_a_callback_with_state_needs_an_object_for_each_request():
    def new():
        return {"logits_processor": [lambda ids, scores: -scores]}

    with Engine(tiny("llama"), max_new_tokens=2) as engine:
        engine.add(text(7), **(used := new()))
        engine.add(text(7), **new())
        with pytest.raises(ValueError, match=r"an object of its own.*replayable"):
            engine.add(text(7), **used)
        assert tokens_of(drain(engine)) == [alone(tiny("llama"), text(7), max_new_tokens=2, **used)] * 2


def at_the_third(failure):
    return [lambda ids, scores: failure(scores) if ids.shape[1] == 9 + (scores is None) else scores]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"logits_processor": at_the_third(lambda scores: 1 / 0)}, "ZeroDivisionError"),
        ({"logits_processor": at_the_third(lambda scores: scores * torch.nan)}, "NaN"),
        ({"logits_processor": at_the_third(lambda scores: scores[:, :5])}, "shape"),
        ({"prefix_allowed_tokens_fn": lambda _, ids: [*range(VOCAB + (len(ids) == 9))]}, "token id 99"),
        ({"stopping_criteria": [lambda ids, scores: 1 / (ids.shape[1] - 10) == 0]}, "ZeroDivisionError"),
    ],
    ids=["raises", "NaN", "shape", "allowed", "criterion"],
)
@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_a_failure_ends_one_request(quick, name, options, message):
    warnings.filterwarnings("ignore", ".*in padded batches")
    expected = alone(tiny(name), text(7), max_new_tokens=5)
    with Engine(tiny(name), max_new_tokens=5) as engine:
        (bad,), (good,) = engine.add(text(7), **options), engine.add(text(7))
        outputs = drain(engine)
    assert message in outputs[bad].error and outputs[bad].finish_reason == "error"
    assert outputs[bad].generated_tokens == expected[:2] and outputs[good].generated_tokens == expected


@pytest.mark.slow
def test_a_nan_in_one_prompt_reaches_no_other(on_kernels):
    model, clean = fresh(), [x for x in text(40) if x != 7]
    expected = alone(model, clean, max_new_tokens=2)
    model.get_input_embeddings().weight.data[7] = torch.nan
    with Engine(model, max_new_tokens=2) as engine:
        for prompts in ([[*clean, 7], [5]], [clean]):
            names = [engine.add(prompt)[0] for prompt in prompts]
            outputs = drain(engine)
            assert [outputs[x].finish_reason for x in names] == ["error", "length"][-len(prompts) :]
    assert tokens_of(outputs) == [expected]


def test_a_request_with_no_memory_for_its_pass_ends_alone(monkeypatch):
    model, forward = tiny("llama"), Runner.__call__

    def without_room(runner, **inputs):
        if (inputs["input_ids"] == 1).any():
            raise torch.OutOfMemoryError("no room")
        return forward(runner, **inputs)

    with Engine(model, max_new_tokens=3) as engine:
        (bad,), (good,) = engine.add([1] * 9), engine.add(text(7))
        monkeypatch.setattr(Runner, "__call__", without_room)
        monkeypatch.setattr(Runner, "step", without_room)
        outputs = drain(engine)
    assert "no room" in outputs[bad].error
    assert outputs[good].generated_tokens == alone(model, text(7), max_new_tokens=3)


def test_a_next_turn_computes_only_what_is_new(paged_steps):
    model, conversation = tiny("llama"), text(60)
    with Engine(model, max_new_tokens=5) as engine:
        for computed in (60, 32, 32):
            paged_steps.clear()
            engine.add(conversation)
            (answer,) = tokens_of(drain(engine))
            assert answer == alone(model, conversation, max_new_tokens=5) and paged_steps[0] == [computed]
            conversation = conversation + answer + text(96 - 65 if computed == 60 else 27)


def test_memory_goes_back_when_it_is_released_closed_or_dropped():
    model = fresh()
    cache = kvops.hf.PagedCache(model)
    engine, with_cache = Engine(model), Engine(model, cache=cache)
    for each in (engine, with_cache):
        each.add(text(40))
        each.step()
    assert cache.used_bytes
    with_cache.release()
    assert cache.nbytes == 0 and with_cache.step()
    with_cache.close()
    assert cache.used_bytes == with_cache.pending == 0 < cache.nbytes
    with pytest.raises(RuntimeError, match="closed"):
        with_cache.add([5])
    reference = weakref.ref(engine)
    del engine
    assert reference() is None and held(model) == 0


CHANGES = {
    "in place": lambda model: model.model.layers[0].self_attn.v_proj.weight.neg_(),
    "data": lambda model: model.model.layers[0].self_attn.v_proj.weight.data.neg_(),
    "replaced": lambda model: setattr(
        (layer := model.model.layers[1].self_attn.k_proj), "weight", torch.nn.Parameter(-layer.weight, False)
    ),
    "setting": lambda model: setattr((x := model.model.layers[0].self_attn), "scaling", 3.3 - x.scaling),
    "marked hook": lambda model: model.model.layers[0].self_attn.k_proj.register_forward_hook(
        kvops.hf.replayable(lambda module, args, y: -y)
    ),
}


@pytest.mark.parametrize("change", [*CHANGES, "unmarked hook"])
def test_a_running_request_keeps_its_keys_and_no_other_gets_them(change):
    def unmarked(model):
        warnings.filterwarnings("ignore", ".*one at a time")
        model.model.layers[0].self_attn.k_proj.register_forward_hook(lambda module, args, y: -y)

    stock = Stock(model := fresh(), text(70))
    with Engine(model, max_new_tokens=8) as engine:
        engine.add(text(70))
        for _ in range(3):
            stock.check(*engine.step())
        CHANGES.get(change, unmarked)(model)
        while engine.pending:
            stock.check(*engine.step())
        engine.add(stock.tokens)
        assert tokens_of(drain(engine)) == [alone(model, stock.tokens, max_new_tokens=8)]


def test_a_change_at_every_step_stalls_no_prompt_and_leaves_no_prefix(quick, paged_steps):
    with Engine(model := fresh(), max_new_tokens=1, prefill_chunk_size=40) as engine:
        engine.add(text(70), num_return_sequences=2)
        for _ in range(scheduler.MAX_RESTARTS + 2):
            CHANGES["data"](model)
            engine.step()
        assert engine.pending == 0
        paged_steps.clear()
        engine.add(text(70))
        assert tokens_of(drain(engine)) == [alone(model, text(70), max_new_tokens=1)] and paged_steps == [
            [40],
            [30],
        ]


def test_a_write_that_the_sample_misses_is_found_before_keys_are_reused(monkeypatch, paged_steps):
    monkeypatch.setattr("kvops.hf.model.weights.SAMPLE_BYTES", 32)
    with Engine(model := fresh(), max_new_tokens=2) as engine:
        for computed in (70, 6, 70):
            paged_steps.clear()
            engine.add(text(70))
            drain(engine)
            assert paged_steps[0] == [computed]
            model.lm_head.weight.data[50, 5] += computed == 6


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_a_write_during_a_prompt_that_is_put_back_leaves_no_keys(monkeypatch, name):
    monkeypatch.setattr("kvops.hf.model.weights.SAMPLE_BYTES", 32)
    model, prompt = fresh(name), [x for x in text(120) if x != 50][:99]
    prompt[40:50] = [50] * 10
    row, options = (
        model.get_input_embeddings().weight.data[50],
        {"max_new_tokens": 2, "return_logprobs": True},
    )
    expected = kvops.hf.generate_batch(model, [prompt], **options)["req_0"]
    with Engine(model, prefill_chunk_size=32, **options) as engine:
        engine.add(prompt)
        for _ in range(2):
            engine.step()
            row.neg_()
        drain(engine), engine.add(prompt)
        assert drain(engine)["req_1"].logprobs == pytest.approx(expected.logprobs, abs=1e-5)


def test_it_goes_back_to_pages_and_follows_a_cast(paged_steps):
    with falls_back("one at a time"), Engine(model := with_a_hook(), max_new_tokens=3) as engine:
        for change in (int, model.model.norm._forward_hooks.clear, model.half):
            change()
            paged_steps.clear()
            engine.add(text(7))
            assert tokens_of(drain(engine)) == [alone(model, text(7), max_new_tokens=3)]
            assert bool(paged_steps) == (change is not int)


@pytest.mark.parametrize("seed", mostly_slow(range(8), 2))
def test_random_use_against_stock(monkeypatch, paged_steps, seed):
    """A request's keys come from whichever weights there were when they were computed, and so do stock's."""
    rng, model = random.Random(seed), fresh(["llama", "gemma3_text", "mistral"][seed % 3])
    monkeypatch.setattr(scheduler, "GROWTH", rng.choice([0, 128]))
    monkeypatch.setattr(scheduler, "MAX_ROWS", rng.choice([3, 512]))
    stocks, texts, ended, requeue = {}, [text(40)], set(), scheduler.Scheduler._requeue

    def preempted(self, request):
        requeue(self, request)
        stocks[request.name].cache = None

    def add():
        prompt = rng.choice(texts)[: rng.randint(1, 80)] + text(rng.randint(1, 9), rng.random())
        options = {"max_new_tokens": rng.choice([1, 4, 14]), "repetition_penalty": rng.choice([1.0, 1.5])}
        for name in engine.add(prompt, num_return_sequences=rng.choice([1, 1, 2]), **options):
            stocks[name] = Stock(model, prompt, repetition_penalty=options["repetition_penalty"])

    def release():
        engine.release()
        for stock in stocks.values():
            stock.cache = None

    def step():
        for output in engine.step():
            (stock := stocks[output.request_id]).check(output)
            assert output.request_id not in ended and output.error is None
            if output.finish_reason:
                ended.add(output.request_id)
                texts.append(stock.tokens)

    monkeypatch.setattr(scheduler.Scheduler, "_requeue", preempted)
    limits = {
        "max_bytes": rng.choice([4, 6, 99]) * page_bytes(model),
        "prefill_chunk_size": rng.choice([None, 33]),
    }
    with Engine(model, **limits) as engine:
        actions = [add, step, release, lambda: engine.cancel(f"req_{rng.randint(0, len(stocks))}")]
        actions += [lambda: rng.choice(list(CHANGES.values()))(model)]
        for action in rng.choices(actions, [5, 16, 1, 2, 2], k=60):
            action()
        while engine.pending:
            step()
    assert ended == stocks.keys() and held(model) == 0


@pytest.mark.slow
def test_an_engine_does_not_grow(quick, monkeypatch):
    monkeypatch.setattr(backend, "MIN_KEPT", 1024)
    model, sizes, rng = tiny("llama", num_hidden_layers=1), [], random.Random(0)
    with Engine(model, max_new_tokens=2, do_sample=True) as engine:
        for turn in range(120):
            for _ in range(20):
                own = {"stopping_criteria": [lambda ids, scores: False], "temperature": 1 + turn % 5}
                (name,) = engine.add(rng.choices(range(VOCAB), k=33), **own)
            engine.cancel(name)
            drain(engine)
            if turn in (39, 119):
                gc.collect()
                sizes.append((sys.getallocatedblocks(), engine._backend.nbytes))
    assert sizes[1][0] - sizes[0][0] < 1000 and sizes[1][1] == sizes[0][1]


def test_an_output_that_is_first_read_later_is_still_that_of_its_step():
    with kvops.hf.Engine(tiny("llama"), max_new_tokens=4, return_logprobs=True, top_logprobs=2) as engine:
        engine.add(text(5))
        *running, last = [engine.step()[0] for _ in range(4)]
    for count, output in enumerate(running, 1):
        for each in (pickle.loads(pickle.dumps(output)), copy.copy(output), output):
            fields = dataclasses.asdict(each)
            for name in ("generated_tokens", "logprobs", "top_logprobs"):
                assert fields[name] == getattr(last, name)[:count]
        assert output.generated_tokens is output.generated_tokens and not hasattr(output, "tokens")
