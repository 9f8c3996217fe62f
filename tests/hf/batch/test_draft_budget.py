"""Where drafts come from, and how many the default makes, on machines whose speeds a test makes up."""

import gc
import weakref

import numpy as np
import pytest

import kvops.hf
from kvops.hf.engine.drafts import costs, lookup, ngrams
from kvops.hf.engine.passes import Passes
from kvops.paged.segments import Recent
from tests.hf.batch.checks import drain, text
from tests.hf.checks import no_fallback
from tests.hf.models import tiny

pytestmark = no_fallback
# For a tiny model, whose weights are 74 kB and whose cache takes 256 bytes for each token.
BOUND_BY_READING = costs.Machine(1e7, 1e12, 0, 0, 1e-5, 1e-4, 0)
BOUND_BY_THE_HOST = costs.Machine(1e12, 1e15, 1e-6, 0, 0, 1e-3, 0)
NOISE = {"do_sample": True, "top_k": 0, "temperature": 5.0, "seed": 0}


@pytest.fixture
def on(monkeypatch):
    def use(machine):
        for name in ("CPU", "GPU", "EAGER_GPU"):
            monkeypatch.setattr(costs, name, machine)

    return use


@pytest.fixture
def calls(monkeypatch):
    """For each of some methods, its calls' arguments."""
    made = {}
    for owner, name in ((Passes, "decode_runs"), (Passes, "run"), (lookup.Lookup, "offer")):
        method, made[name] = getattr(owner, name), []
        monkeypatch.setattr(owner, name, lambda *x, f=method, seen=made[name]: seen.append(x[1:]) or f(*x))
    return made


def sparse_passes(calls):
    return [args for args in calls["decode_runs"] if isinstance(args[-1], Recent)]


def stats_of(prompts, **options):
    with kvops.hf.Engine(tiny("llama"), **options) as engine:
        for prompt in prompts:
            engine.add(prompt)
        drain(engine)
        return engine.stats


def test_a_text_that_repeats_is_looked_up_and_a_call_repeats(on, calls):
    on(BOUND_BY_READING)
    first, second = (stats_of([text(3) * 5], repetition_penalty=0.1, max_new_tokens=60) for _ in range(2))
    assert first == second and first.steps < 30 and not sparse_passes(calls)


def test_long_texts_get_the_models_own_drafts(on, calls):
    on(BOUND_BY_READING)
    stats = stats_of([text(400, seed) for seed in range(8)], max_new_tokens=16, **NOISE)
    assert stats.steps < 12 and sparse_passes(calls)
    assert all(max(args[-1].pages) == 4 for args in sparse_passes(calls))


def test_short_steps_on_noise_all_run_ahead_and_are_seldom_looked_at(on, calls):
    on(BOUND_BY_THE_HOST)
    assert stats_of([text(5)], max_new_tokens=300, **NOISE).drafted_tokens == 0
    assert all(in_flight is not None for _, in_flight in calls["run"][1:]) and 1 <= len(calls["offer"]) <= 3


@pytest.mark.parametrize("times, looks", [(3, range(1, 5)), (6, range(55, 60))])
def test_looks_are_free_only_where_the_device_takes_far_longer_than_the_host(on, calls, times, looks):
    on(BOUND_BY_THE_HOST._replace(layer=times * BOUND_BY_THE_HOST.host_step / 2))  # for 2 layers
    kvops.hf.generate_batch(tiny("llama"), [text(5)], max_new_tokens=60, **NOISE)
    assert len(calls["offer"]) in looks


@pytest.mark.parametrize("drafts", [True, "lookup", "self"])
def test_passes_with_prompts_run_ahead_even_where_drafts_pay(on, calls, drafts):
    on(BOUND_BY_READING)
    prompts = [text(200, seed) for seed in range(8)]
    kvops.hf.generate_batch(tiny("llama"), prompts, drafts=drafts, max_new_tokens=24, prefill_chunk_size=200)
    with_prompts = [in_flight for batch, in_flight in calls["run"] if max(batch.counts) > 1]
    assert len(with_prompts) == 8 and None not in with_prompts[1:] and calls["decode_runs"]


def test_the_request_with_the_most_to_go_gets_the_most(on, paged_steps):
    on(BOUND_BY_READING._replace(token_in_layer=2e-4))
    with kvops.hf.Engine(tiny("llama"), repetition_penalty=0.1) as engine:
        for length in (400, *[20] * 7):
            engine.add(text(3) * 5, max_new_tokens=length)
        for _ in range(8):
            engine.step()
    checks = [counts for counts in paged_steps[1:] if max(counts) > 1]
    assert checks and all(counts[0] == max(counts) for counts in checks) and checks[0][0] > min(checks[0])


def test_experts_make_each_draft_cost_more(on):
    on(BOUND_BY_READING)

    def growth(model):
        with kvops.hf.Engine(model) as engine:
            engine.add([5])
            forward = engine._backend._drafter._costs.forward
            return forward[4] / forward[1]

    assert growth(tiny("llama")) < 1.02 and growth(tiny("mixtral")) > 1.3


@pytest.mark.parametrize("source", ["its prompt", "another sample", "a finished answer"])
def test_drafts_are_found_in(source):
    prompt, options = text(20), NOISE | {"max_new_tokens": 24}
    with kvops.hf.Engine(tiny("llama"), drafts="lookup") as engine:
        if source == "its prompt":  # at this temperature the noise alone decides the tokens
            options["temperature"] = 1e6
            (known,) = kvops.hf.generate_batch(tiny("llama"), [{"input_ids": text(44), **options}]).values()
            prompt = known.generated_tokens + prompt
        else:
            engine.add(prompt, **options)
            for _ in range(12 if source == "another sample" else 24):
                engine.step()
            assert engine.pending == (source == "another sample")
        before = engine.stats.accepted_tokens
        engine.add(prompt, **options)
        drain(engine)
        assert engine.stats.accepted_tokens - before >= 8


def test_the_table_grows_to_a_limit_and_keeps_what_it_knew(monkeypatch):
    monkeypatch.setattr(ngrams, "MAX_ENTRIES", 2**17)
    table, tokens = (
        ngrams.NgramTable(),
        np.random.default_rng(0).integers(2**18, size=200_000, dtype=np.uint64),
    )
    windows, salt = (
        np.lib.stride_tricks.sliding_window_view(tokens, ngrams.CONTEXT + 1),
        np.ones(1, np.uint64),
    )

    def follows(at):
        guessed, chances = table.guess(windows[None, at, :-1], salt, 7, 0.01)
        return guessed[0].tolist() == windows[at : at + 7, -1].tolist() and 0 < chances[0, -1] < chances[0, 0]

    table.add_prompt(windows[:100])
    table.add_prompt(windows[100:5000])
    assert len(table._entries) > ngrams.MIN_ENTRIES and follows(50) and not follows(6000)
    table.add_prompt(windows[5000:])
    assert len(table._entries) == 2**17 and follows(len(windows) - 20)


def test_the_commonest_continuation_wins():
    table, context, salt = ngrams.NgramTable(), list(range(ngrams.CONTEXT)), np.ones(1, np.uint64)
    for token in (70, 70, 70, 80, 70, 90):
        table.add_answers(np.array([[*context, token]], np.uint64), salt)
    assert table.guess(np.array([context], np.uint64), salt, 1, 0)[0].tolist() == [[70]]


@pytest.mark.parametrize("drafts", [True, "lookup", "self"])
def test_an_engine_keeps_no_finished_request(on, drafts):
    on(BOUND_BY_READING)
    with kvops.hf.Engine(tiny("llama"), drafts=drafts, repetition_penalty=0.1, max_new_tokens=12) as engine:
        for seed in range(20):
            engine.add(text(3, seed) * 3)
        requests = list(map(weakref.ref, engine._requests.values()))
        drain(engine)
        gc.collect()
        assert engine.stats.accepted_tokens and not any(request() for request in requests)
