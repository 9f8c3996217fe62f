"""The engine on a cache with host memory: stock's tokens, and `cached_tokens` to show the hit."""

import random

import pytest
import torch

import kvops.hf
from kvops.hf.engine import arrivals
from kvops.paged.host.pages import IN, HostPages
from tests.helpers import GPU, mostly_slow
from tests.hf.batch import test_images as images
from tests.hf.batch.checks import alone, check_batch, drain, page_bytes, text, tokens_of
from tests.hf.batch.test_enabled_cache import enabled, in_a_batch, left_padded
from tests.hf.checks import fresh, no_fallback
from tests.hf.families import member
from tests.hf.models import tiny

pytestmark = [no_fallback, pytest.mark.usefixtures("late_copies")]
PLENTY = 2**24
KINDS = {
    "full": lambda: tiny("llama"),
    "windowed": lambda: tiny("mistral"),
    "full and windowed": lambda: tiny("gemma3_text"),
    "latent": lambda: tiny("deepseek_v3"),
    "delta rule": lambda: member("qwen3_5_text"),
    "Mamba 2": lambda: member("falcon_h1"),
    "chunked": lambda: tiny("llama4_text"),
}
QUANTIZED = [
    ("full", "int8"),
    ("full and windowed", "float8_e4m3fn"),
    ("full", "int4"),
    ("delta rule", "int4"),
]


@pytest.fixture
def brought_in(monkeypatch):
    """How many pages each copy to the device had."""
    counts, copy = [], HostPages.copy

    def noting(host, moves, direction):
        counts.extend([len(moves)] * (direction == IN))
        copy(host, moves, direction)

    monkeypatch.setattr(HostPages, "copy", noting)
    return counts


def room_for(model, tokens, kv_dtype=None, states=0):
    """The bytes of one sequence of so many `tokens`, and of further recurrent `states`."""
    cache = kvops.hf.PagedCache(model, kv_dtype=kv_dtype)
    kvops.hf.generate_batch(model, [[5]], max_new_tokens=1, cache=cache)
    return cache._pages.bytes_for(tokens) + states * cache._pages.bytes_for(1)


def two_turns(model, cache, prompts):
    """Each prompt alone, and then all their second turns at once. Returns those turns' outputs."""
    options = {"cache": cache, "max_new_tokens": 3, "return_logprobs": True}
    first = [kvops.hf.generate_batch(model, [x], **options)["req_0"] for x in prompts]
    turns = [x.prompt_ids + x.generated_tokens + text(4) for x in first]
    return list(kvops.hf.generate_batch(model, turns, **options).values())


@pytest.mark.parametrize("kind, kv_dtype", [*((kind, None) for kind in KINDS), *QUANTIZED])
def test_conversations_that_do_not_all_fit_are_not_computed_again(brought_in, kind, kv_dtype):
    model, prompts = KINDS[kind](), [text(158, seed) for seed in range(3)]
    sizes = {"max_bytes": room_for(model, 170, kv_dtype, 2), "host_bytes": PLENTY}
    outputs = two_turns(model, cache := kvops.hf.PagedCache(model, kv_dtype=kv_dtype, **sizes), prompts)
    assert [x.cached_tokens for x in outputs] == [160] * 3 and brought_in and cache.host_nbytes
    if kv_dtype is None:
        assert [x.generated_tokens for x in outputs] == [
            alone(model, x.prompt_ids, max_new_tokens=3) for x in outputs
        ]
    elif kv_dtype != "int4":  # whose rounding depends on the chunks, and so on the budget
        roomy = two_turns(model, kvops.hf.PagedCache(model, kv_dtype=kv_dtype), prompts)
        assert [x.logprobs for x in outputs] == [pytest.approx(x.logprobs, abs=1e-4) for x in roomy]


@pytest.mark.parametrize("kind", ["full", "delta rule"])
def test_4_bit_prefixes_come_back_as_they_were(brought_in, kind):
    model, logprobs = KINDS[kind](), []
    for moves in (False, True):
        options = {
            "cache": kvops.hf.PagedCache(model, kv_dtype="int4", host_bytes=PLENTY),
            "max_new_tokens": 3,
        }
        (answer,) = tokens_of(kvops.hf.generate_batch(model, [text(158)], **options))
        if moves:
            options["cache"]._pages.move_to_host()
        turn = kvops.hf.generate_batch(model, [text(158) + answer + [5]], return_logprobs=True, **options)
        logprobs.append(turn["req_0"].logprobs)
    assert logprobs[0] == logprobs[1] and brought_in


@pytest.mark.parametrize("name", mostly_slow(["qwen3_5", "gemma3", "llava"], 2))
def test_images(brought_in, name):
    model = images.model_of(name)
    pictures = [images.image(name) for _ in range(2)]
    prompts = [images.chat(name, text(5), x, text(70), text(4, i)) for x in pictures for i in range(2)]
    cache = kvops.hf.PagedCache(model, host_bytes=PLENTY)
    for _ in range(2):
        outputs = kvops.hf.generate_batch(model, prompts, max_new_tokens=4, cache=cache)
        assert tokens_of(outputs) == [images.alone(model, prompt) for prompt in prompts]
        cache._pages.move_to_host()
    assert all(x.cached_tokens >= 64 for x in outputs.values()) and brought_in


@pytest.mark.slow
def test_on_the_kernels(on_kernels, launches):
    model = tiny("gemma3_text")
    cache = kvops.hf.PagedCache(model, max_bytes=room_for(model, 80, states=1), host_bytes=PLENTY)
    for x in two_turns(model, cache, [text(63, seed) for seed in range(2)]):
        assert (x.cached_tokens, x.generated_tokens) == (64, alone(model, x.prompt_ids, max_new_tokens=3))
    assert "copy_pages" in launches


@pytest.mark.parametrize("kind", mostly_slow(["delta rule", "full", "full and windowed"]))
def test_a_preempted_request_is_not_computed_again(monkeypatch, paged_steps, brought_in, kind):
    monkeypatch.setattr("kvops.hf.engine.scheduler.GROWTH", 0)
    model, prompts = KINDS[kind](), [text(20, seed) for seed in range(3)]
    cache = kvops.hf.PagedCache(model, max_bytes=3 * room_for(model, 32) + 999, host_bytes=PLENTY)
    paged_steps.clear()
    with kvops.hf.Engine(model, max_new_tokens=50, cache=cache, drafts=False) as engine:
        for prompt in prompts:
            engine.add(prompt)
        assert tokens_of(drain(engine)) == [alone(model, prompt, max_new_tokens=50) for prompt in prompts]
    assert engine.stats.preemptions and brought_in and sum(map(sum, paged_steps)) == 3 * (20 + 49)


def on_the_host(model, *prompts):
    cache = kvops.hf.PagedCache(model, host_bytes=PLENTY)
    kvops.hf.generate_batch(model, list(prompts), max_new_tokens=1, cache=cache)
    cache._pages.move_to_host()
    return cache


def test_others_run_on_while_a_prefix_arrives_and_two_requests_share_one_copy(monkeypatch, brought_in):
    model, document, joined = tiny("llama"), text(128), {}
    weights = sum(x.nbytes for x in model.parameters())
    monkeypatch.setattr(arrivals, "LINK_RATIO", 2 * weights // page_bytes(model))  # about half a page a step
    with kvops.hf.Engine(model, cache=on_the_host(model, document), max_new_tokens=2, drafts=False) as engine:
        engine.add(text(5), max_new_tokens=30)
        engine.step()
        engine.add(document + [5]), engine.add(document + [6, 7]), engine.add(text(9))
        for step in range(20):
            outputs = engine.step()
            assert "req_0" in [x.request_id for x in outputs]
            joined = {x.request_id: (step, x.cached_tokens) for x in outputs} | joined
    assert joined["req_3"][0] + 3 < joined["req_1"][0] == joined["req_2"][0] < 10
    assert joined["req_1"][1] == joined["req_2"][1] == 128 and brought_in == [4]


@pytest.mark.parametrize("event", ["cancel", "release", "new weights"])
def test_while_a_prefix_arrives(monkeypatch, event):
    monkeypatch.setattr(arrivals, "LINK_RATIO", 10**6)
    model, prompts = fresh(), [text(5), text(128) + [5], text(128) + [6], text(200)]
    with kvops.hf.Engine(model, cache=(cache := on_the_host(model, text(128))), max_new_tokens=6) as engine:
        ids = [engine.add(prompt)[0] for prompt in prompts[:3]]
        assert [x.request_id for x in engine.step()] == ids[:1]
        if event == "cancel":
            engine.cancel(ids[1]), engine.cancel(ids[2])
        elif event == "release":
            engine.release()
        else:
            model.model.layers[0].self_attn.v_proj.weight.mul_(2)
        engine.add(prompts[3])
        outputs = list(drain(engine).values())
    for output in outputs[3 if event == "cancel" else 1 :]:
        assert output.generated_tokens == alone(model, output.prompt_ids, max_new_tokens=6)
    assert (cache.host_nbytes > 0) == (event == "cancel")


def test_prefixes_on_the_device_are_used_before_others_push_them_out(brought_in):
    model, documents = tiny("llama"), [text(128, seed) for seed in range(4)]
    cache = kvops.hf.PagedCache(model, max_bytes=10 * page_bytes(model), host_bytes=PLENTY)
    for question in (5, 6, 7):
        brought_in.clear()
        check_batch(model, [x + [question] for x in documents], 2, own={"cache": cache})
    assert sum(brought_in) == 2 * 4


@pytest.mark.parametrize("generate", [left_padded, in_a_batch])
def test_an_enabled_models_prefixes_outlast_a_forward_pass_but_not_an_update(paged_steps, generate):
    (model, cache), prompts = enabled(host_bytes=PLENTY), [text(70), text(100)]
    for computed, update in ((170, 1), (6 + 4, 2), (170, 1)):
        paged_steps.clear()
        answers = generate(model, prompts, max_new_tokens=3)
        assert sum(map(sum, paged_steps)) == computed + 2 * 2
        stock = fresh()
        stock.load_state_dict(model.state_dict())
        assert answers == [alone(stock, prompt, max_new_tokens=3) for prompt in prompts]
        model(torch.tensor([[5]], device=model.device))
        assert cache.nbytes == 0 < cache.host_nbytes
        model.model.layers[0].self_attn.v_proj.weight.data.mul_(update)


def test_scoring(paged_steps):
    model, pairs = tiny("llama"), [(text(100), text(3)), (text(100), text(5))]
    expected, cache = kvops.hf.score(model, pairs), on_the_host(model, text(100))
    paged_steps.clear()
    for ours, theirs in zip(kvops.hf.score(model, pairs, cache=cache), expected, strict=True):
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-5)
    assert sum(map(sum, paged_steps)) == 4 + 2 + 4


@pytest.mark.parametrize("kind", mostly_slow(KINDS, 2))
@pytest.mark.parametrize("seed", mostly_slow([0, 1]))
def test_random_conversations_with_tight_limits_on_both_levels(
    monkeypatch, paged_steps, brought_in, kind, seed
):
    """Each history runs twice, and takes the same steps."""
    monkeypatch.setattr("kvops.hf.engine.scheduler.GROWTH", 0)
    model, histories = KINDS[kind](), []
    sizes = {"max_bytes": room_for(model, 260, states=2), "host_bytes": 2 * room_for(model, 260, states=2)}
    for _ in range(2):
        rng, texts, ended = random.Random(seed), [text(n, seed) for n in (40, 64, 90, 130, 131)], []
        paged_steps.clear()
        with kvops.hf.Engine(
            model, cache=kvops.hf.PagedCache(model, **sizes), prefill_chunk_size=70
        ) as engine:
            while len(ended) < (60 if GPU else 24) or engine.pending:
                if engine.pending < 4 and len(ended) < (60 if GPU else 24):
                    prompt = rng.choice(texts[:3] + texts[-5:]) + text(rng.randint(1, 9), len(ended))
                    (last,) = engine.add(prompt, max_new_tokens=rng.choice([1, 3, 12]))
                if rng.random() < 0.03:
                    engine.cancel(last)
                for x in [x for x in engine.step() if x.finish_reason == "length"]:
                    ended.append(x)
                    texts += [x.prompt_ids + x.generated_tokens] * (len(x.prompt_ids) < 200)
        histories.append(
            (paged_steps[:], [(x.prompt_ids, x.generated_tokens, x.cached_tokens) for x in ended])
        )
    assert histories[0] == histories[1] and brought_in
    for prompt, tokens, _ in histories[0][1]:
        assert tokens == alone(model, prompt, max_new_tokens=len(tokens))
