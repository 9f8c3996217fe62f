"""Hybrids on pages: each request gets stock's tokens, however its state is shared, cut or given back."""

import copy
import random

import peft
import pytest
import torch

import kvops.hf
from kvops.hf.engine import scheduler
from kvops.hf.layers import mixers
from kvops.paged.engine_cache import EngineCache
from tests.helpers import DEVICE, GPU, mostly_slow
from tests.hf.batch.checks import Stock, alone, check_batch, drain, page_bytes, ragged, text, tokens_of
from tests.hf.checks import Recorder, falls_back, no_fallback
from tests.hf.families import member
from tests.hf.models import prompt

pytestmark = no_fallback
NAMES = """
    qwen3_5_text falcon_h1 lfm2 nemotron_h qwen3_5_moe_text qwen3_next olmo_hybrid lfm2_moe granitemoehybrid
    bamba
"""
FAMILIES = NAMES.split()
LENGTHS = [6, 2, 5, 3, 1, 7, 4, 6]


def computed(steps):
    return sum(map(sum, steps))


@pytest.mark.parametrize("name", mostly_slow(FAMILIES, 3))
def test_each_request_gets_its_own_tokens(captures, paged_steps, name):
    model = member(name)
    expected = tokens_of(check_batch(model, ragged(), LENGTHS))
    assert paged_steps and captures
    for options in ({"max_bytes": 3 * page_bytes(model)}, {"prefill_chunk_size": 13}):
        outputs = kvops.hf.generate_batch(model, ragged()[::-1], max_new_tokens=LENGTHS[::-1], **options)
        assert tokens_of(outputs) == expected[::-1]


@pytest.mark.parametrize("name", mostly_slow(["qwen3_5_text", "nemotron_h", "lfm2"]))
def test_on_kernels_with_graphs(on_kernels, launches, captures, name):
    check_batch(member(name), [text(1), text(7), text(70), text(7)], [4, 4, 2, 3])
    scans = {"scan_run", "mix_chunk", "scan_chunks", "gated_norm"} if name != "lfm2" else set()
    assert captures and {"convolve", *scans} <= set(launches)


@pytest.mark.parametrize("name", mostly_slow(FAMILIES))
def test_a_shared_prefix_and_an_earlier_turn_are_computed_once(paged_steps, name):
    model, shared = member(name), text(70)
    cache, prompts = kvops.hf.PagedCache(model), [shared + text(5, i) for i in range(3)] * 2
    answers = tokens_of(check_batch(model, prompts, 3, own={"cache": cache}))
    assert computed(paged_steps) == 64 + 3 * 11 + 6 * 2
    paged_steps.clear()
    turns = [x + answer + text(4, i) for i, (x, answer) in enumerate(zip(prompts, answers, strict=True))]
    check_batch(model, turns, 1, own={"cache": cache})
    assert computed(paged_steps) == 6 * (1 + 4)


def test_a_prompt_that_parts_from_an_earlier_one_leaves_a_snapshot_there(paged_steps):
    model, counts = member("qwen3_5_text"), []
    with kvops.hf.Engine(model, max_new_tokens=1) as engine:
        for prompt_ids in (text(70) + text(9, i) for i in range(3)):
            paged_steps.clear()
            engine.add(prompt_ids)
            assert tokens_of(drain(engine)) == [alone(model, prompt_ids, max_new_tokens=1)]
            counts.append(computed(paged_steps))
    assert counts == [79, 79, 15]


@pytest.mark.parametrize("name", mostly_slow(FAMILIES, 2))
def test_generate_gives_stocks_tokens(paged_steps, name):
    model = member(name)
    sampled = {"do_sample": True, "num_return_sequences": 2, "eos_token_id": list(range(20))}
    for inputs, options in ((prompt(batch=1), {}), (prompt(True), sampled), (prompt(True), {"num_beams": 3})):
        results = []
        for generate in (model.generate, lambda **x: kvops.hf.generate(model, **x)):
            torch.manual_seed(0)
            paged_steps.clear()
            results.append(generate(**inputs, **options, max_new_tokens=6))
        assert torch.equal(*results) and paged_steps


def test_generate_remembers_a_turn_that_ends_early(paged_steps):
    model, ids = member("qwen3_5_text"), prompt(batch=1, tokens=40)["input_ids"]
    cache, end = kvops.hf.PagedCache(model), alone(model, ids[0].tolist(), max_new_tokens=5)[-1]
    ids = torch.cat(
        [kvops.hf.generate(model, ids, cache=cache, max_new_tokens=9, eos_token_id=end), ids[:, :3]], 1
    )
    paged_steps.clear()
    assert torch.equal(
        kvops.hf.generate(model, ids, cache=cache, max_new_tokens=4), model.generate(ids, max_new_tokens=4)
    )
    assert paged_steps[0] == [1 + 3]


@pytest.mark.parametrize("drafts", [False, "lookup"])
def test_a_change_of_weights_at_any_step_computes_no_running_request_again(paged_steps, drafts):
    """The head's bias is no part of any state, and adding to all of it changes no token."""
    model, options = copy.deepcopy(member("qwen3_5_text")), {"max_new_tokens": 40}
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(len(model.lm_head.weight), device=DEVICE))
    expected, outputs = alone(model, text(20), **options), []
    with kvops.hf.Engine(model, drafts=drafts, **options) as engine:
        engine.add(text(20))
        while engine.pending:
            outputs += engine.step()
            model.lm_head.bias.data += 0.125
    assert outputs[-1].generated_tokens == expected
    assert paged_steps[0] == [20] and max(map(max, paged_steps[1:])) <= 8


@pytest.mark.parametrize("name", mostly_slow(["qwen3_5_text", "falcon_h1", "lfm2", "nemotron_h"], 2))
@pytest.mark.parametrize("change", ["weights", "setting"])
def test_a_streamer_that_changes_the_model(paged_steps, name, change):
    def run(generate):
        model = copy.deepcopy(member(name))
        attention = next(x for x in model.modules() if hasattr(x, "scaling"))

        def act(count):
            if count == 5 and change == "weights":
                model.get_input_embeddings().weight.neg_()
            elif count == 5:
                attention.scaling = 9.0

        return generate(model, **prompt(True), max_new_tokens=9, streamer=Recorder(act))

    assert torch.equal(run(kvops.hf.generate), run(lambda model, **x: model.generate(**x))) and paged_steps


def test_padding_that_a_bias_carries_into_the_state_stays_padding(paged_steps):
    model = member("lfm2", conv_bias=True)
    expected = model.generate(**prompt(True), max_new_tokens=5)
    assert (
        torch.equal(kvops.hf.generate(model, **prompt(True), max_new_tokens=5), expected) and not paged_steps
    )
    check_batch(model, ragged()[:3])


@pytest.mark.parametrize("name", mostly_slow(FAMILIES))
def test_lora_on_the_projections(paged_steps, name):
    model = copy.deepcopy(member(name))
    children = {name for mixer in mixers.mixers_of(model) for name, _ in mixer.module.named_children()}
    targets = [name for name in children if "proj" in name and name != "out_proj"]
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    check_batch(model.eval(), ragged()[:4])
    assert paged_steps


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_in_bf16_it_is_about_as_close_to_fp32_as_stock(on_kernels, name):
    every_expert = {"num_experts_per_tok": 4} if hasattr(member(name).config, "num_experts_per_tok") else {}
    exact = member(name, **every_expert)  # so that no rounding tips a choice between two
    model, count = copy.deepcopy(exact).bfloat16(), 2000 if GPU else 3
    texts = torch.tensor([text(70 + count, i) for i in range(2)], device=DEVICE)
    ids = texts[:, :70]

    def logits(generate):
        found = []

        def force(input_ids, scores):
            found.append(scores.clone())
            return torch.zeros_like(scores).scatter_(1, texts[:, input_ids.shape[1], None], 1)

        generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, logits_processor=[force])
        return torch.stack(found, 1)

    with torch.no_grad():
        expected = exact(texts).logits[:, 69:-1]
    ours = logits(lambda *args, **x: kvops.hf.generate(model, *args, **x))
    assert (ours - expected).norm() <= 2 * (logits(model.generate) - expected).norm()


def test_a_mixer_that_computes_something_else_runs_in_padded_batches(paged_steps):
    with falls_back("recurrent state that kvops' kernels do not compute"):
        check_batch(member("qwen3_5_text", hidden_act="relu"), ragged()[:3])
    assert not paged_steps


@pytest.mark.parametrize("failing", [4, 8, 12])
def test_a_pass_that_runs_out_of_memory_halfway_is_computed_again(quick, monkeypatch, failing):
    model, advance, calls = member("qwen3_5_text"), EngineCache.advance, []
    check_batch(model, ragged()[:1], 1)

    def in_little_memory(*args):
        calls.append(advance(*args))
        if len(calls) == failing:
            raise torch.OutOfMemoryError
        return calls[-1]

    monkeypatch.setattr(EngineCache, "advance", in_little_memory)
    check_batch(model, [text(5), text(9), text(3)], 6, own={"prefill_chunk_size": 12})
    assert len(calls) > failing


@pytest.mark.parametrize("seed", mostly_slow(range(6), 2))
def test_random_adds_cancels_releases_and_updates_in_tight_memory(paged_steps, seed):
    """A request that spans an update may or may not be computed again, so only the others are checked."""
    model, draw = copy.deepcopy(member(FAMILIES[seed % 4])), random.Random(seed)
    texts, stocks = [text(40), text(70)], {}
    options = {"max_bytes": draw.choice([4, 12]) * page_bytes(model), "prefill_chunk_size": 24}
    with kvops.hf.Engine(model, **options) as engine:
        for _ in range(70):
            action = draw.choices(["step", "add", "cancel", "release", "update"], [20, 6, 1, 1, 1])[0]
            if action == "add":
                ids = draw.choice(texts)[:90] + text(draw.randint(0, 3), draw.random())
                names = engine.add(
                    ids, max_new_tokens=draw.randint(1, 6), num_return_sequences=draw.randint(1, 2)
                )
                stocks |= {name: Stock(model, ids) for name in names}
            elif action == "cancel" and stocks:
                engine.cancel(draw.choice(list(stocks)))
            elif action == "release":
                engine.release()
            elif action == "update":
                model.get_input_embeddings().weight.data.add_(
                    0.1 * torch.randn_like(model.get_input_embeddings().weight)
                )
                stocks = {name: None for name in stocks}
            for output in engine.step() if action == "step" else ():
                if stock := stocks[output.request_id]:
                    stock.check(output)
                if output.finish_reason:
                    assert output.error is None
                    texts.append(output.prompt_ids + output.generated_tokens)
                    del stocks[output.request_id]


@pytest.mark.parametrize("name", mostly_slow(FAMILIES))
def test_options_hold_across_a_preemption(paged_steps, name):
    model, options = member(name), {"repetition_penalty": 1.5, "suppress_tokens": [3, 4]}
    prompts = [{"input_ids": text(30, i), "do_sample": i % 2 == 1, "seed": i} for i in range(4)]
    expected = tokens_of(kvops.hf.generate_batch(model, prompts, max_new_tokens=8, **options))
    assert expected[::2] == [alone(model, x["input_ids"], max_new_tokens=8, **options) for x in prompts[::2]]
    paged_steps.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "GROWTH", 0)  # so that more start than can finish
        cache = kvops.hf.PagedCache(model, max_bytes=2 * page_bytes(model) + 1)
        assert (
            tokens_of(kvops.hf.generate_batch(model, prompts, max_new_tokens=8, cache=cache, **options))
            == expected
        )
    assert computed(paged_steps) > 4 * 37
