"""What is computed, and when: prefixes once, finished rows never, and everything in the end."""

import gc
import itertools
import random
import sys
import types

import pytest
import torch

import kvops.hf
from kvops.hf.engine import pages, passes, sampler, scheduler
from kvops.hf.runner import kept
from kvops.hf.runner.runner import Runner
from kvops.memory import driver_memory
from tests.helpers import fragmented_gpu, mostly_slow
from tests.hf.batch.checks import alone, check_batch, drain, page_bytes, ragged, text, tokens_of
from tests.hf.checks import no_fallback
from tests.hf.models import VOCAB, tiny

pytestmark = [no_fallback, pytest.mark.usefixtures("quick")]


def computed(steps):
    return sum(map(sum, steps))


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
@pytest.mark.parametrize("chunk", [None, 50])
def test_each_prefix_is_computed_once(paged_steps, name, chunk):
    trunk, branches = text(96), [text(64, seed) for seed in range(2)]
    prompts = [trunk + branch + text(5, i) for i in range(3) for branch in branches]
    check_batch(tiny(name), [*prompts, prompts[0], text(20)], 1, own={"prefill_chunk_size": chunk})
    assert computed(paged_steps) == 96 + 2 * 64 + 6 * 5 + 20
    assert max(map(sum, paged_steps)) <= (chunk or 200)


def test_prompts_that_extend_each_other_take_two_steps(paged_steps):
    check_batch(tiny("llama"), [text(300)[:length] for length in range(33, 300, 32)], 1)
    assert len(paged_steps) == 2 and computed(paged_steps) == 289 + 8


def test_samples_are_forks_and_finished_rows_leave(paged_steps):
    outputs = kvops.hf.generate_batch(
        tiny("llama"), [text(40), text(9)], max_new_tokens=[2, 4], do_sample=True, num_return_sequences=3
    )
    assert [(len(x.prompt_ids), len(x.generated_tokens)) for x in outputs.values()] == [(40, 2)] * 3 + [
        (9, 4)
    ] * 3
    assert [sorted(step) for step in paged_steps] == [[9, 40], [1] * 6, [1] * 3, [1] * 3]


@pytest.mark.parametrize(
    "call, queued", [("generate_batch", [2, 3, 3]), ("generate_as_completed", [1, 2, 3])]
)
def test_prompts_run_ahead_only_where_the_model_cannot_change(monkeypatch, paged_steps, call, queued):
    passes_so_far, deliver = [], sampler.deliver
    monkeypatch.setattr(
        sampler, "deliver", lambda draw: passes_so_far.append(len(paged_steps)) or deliver(draw)
    )
    prompts = [text(20, seed) for seed in range(3)]
    list(getattr(kvops.hf, call)(tiny("llama"), prompts, max_new_tokens=1, prefill_chunk_size=20))
    assert passes_so_far == queued


def test_waiting_rows_join_together(monkeypatch, paged_steps):
    monkeypatch.setattr(scheduler, "MAX_ROWS", 16)
    lengths = [2 + i % 13 for i in range(40)]
    check_batch(tiny("llama"), [text(3, i) for i in range(40)], lengths, own={"drafts": False})
    joining = [step.count(3) for step in paged_steps if 3 in step]
    assert max(map(len, paged_steps)) == joining[0] == 16 and min(joining[:-1]) >= 2 and len(joining) > 3


@pytest.mark.parametrize("seed", mostly_slow(range(6), 2))
def test_any_limits_give_the_same_samples(monkeypatch, paged_steps, seed):
    draw = random.Random(seed)
    model = tiny(["llama", "mistral", "gemma3_text"][seed % 3], max_position_embeddings=512)
    prompts = [
        text(200, draw.randrange(2))[: draw.randrange(200)] + text(draw.randint(1, 9), i) for i in range(7)
    ]
    lengths = [draw.choice([1, 5, 40]) for _ in prompts]
    options = {"do_sample": True, "num_return_sequences": 3, "seed": seed, "eos_token_id": [3, 4]}
    expected = tokens_of(kvops.hf.generate_batch(model, prompts, max_new_tokens=lengths, **options))
    monkeypatch.setattr(scheduler, "MAX_ROWS", draw.choice([2, 7, 512]))
    monkeypatch.setattr(scheduler, "GROWTH", draw.choice([0, 128]))
    pages = min(
        -(-max(len(p) + n - 1 for p, n in zip(prompts, lengths, strict=True)) // 32), [99, 5, 99][seed % 3]
    )
    cache = kvops.hf.PagedCache(model, max_bytes=(pages + draw.choice([0, 2])) * page_bytes(model))
    outputs = kvops.hf.generate_as_completed(
        model,
        iter(prompts),
        max_new_tokens=lengths,
        cache=cache,
        prefill_chunk_size=draw.choice([None, 45]),
        **options,
    )
    assert {x.request_id: x.generated_tokens for x in outputs} == {
        f"req_{i}": x for i, x in enumerate(expected)
    }
    assert cache.used_bytes == 0 and cache.nbytes <= cache._max_bytes


def test_preempted_requests_are_computed_again(monkeypatch, paged_steps):
    monkeypatch.setattr(scheduler, "GROWTH", 0)
    model = tiny("llama")
    limit = 4 * page_bytes(model)
    check_batch(model, [text(30, i) for i in range(4)], 40, own={"max_bytes": limit})
    assert computed(paged_steps) > 1 + 4 * 69


def test_the_youngest_is_preempted_so_requests_finish_as_they_began(monkeypatch):
    monkeypatch.setattr(scheduler, "GROWTH", 0)
    model, prompts = tiny("llama"), [[90 - i, *text(29)] for i in range(4)]  # in the scheduler's own order
    options = {"max_new_tokens": 40, "max_bytes": 4 * page_bytes(model)}
    assert [x.prompt_ids for x in kvops.hf.generate_as_completed(model, prompts, **options)] == prompts


def test_steps_shrink_when_activations_do_not_fit(monkeypatch, paged_steps):
    def in_little_memory(method, most):
        def forward(runner, **inputs):
            if inputs["input_ids"].numel() > most:
                raise torch.OutOfMemoryError("no room for activations")
            return method(runner, **inputs)

        return forward

    monkeypatch.setattr(Runner, "__call__", in_little_memory(Runner.__call__, 25))
    monkeypatch.setattr(Runner, "step", in_little_memory(Runner.step, 4))
    check_batch(tiny("llama"), ragged(), 12)
    monkeypatch.setattr(Runner, "step", in_little_memory(Runner.step, 0))
    with pytest.raises(torch.OutOfMemoryError, match="no room for activations"):
        check_batch(tiny("llama"), ragged())


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`",
        "Triton Error [CUDA]: out of memory",
    ],
)
def test_a_kernel_with_no_memory_to_load_in_gets_torchs_idle_memory(monkeypatch, message):
    model, prompts, device = tiny("llama"), ragged(), types.SimpleNamespace(is_low=False, fails=False)
    expected, attempt = tokens_of(kvops.hf.generate_batch(model, prompts, max_new_tokens=6)), Runner._attempt

    def loading_a_kernel(*args):
        if device.fails:
            raise RuntimeError(message)
        return attempt(*args)

    monkeypatch.setattr(Runner, "_attempt", loading_a_kernel)
    monkeypatch.setattr(driver_memory, "is_low", lambda _: device.is_low)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: vars(device).update(is_low=False, fails=False))
    with kvops.hf.Engine(model, max_new_tokens=6) as engine:
        names = [engine.add(prompt)[0] for prompt in prompts]
        device.fails = True
        with pytest.raises(RuntimeError) as raised:  # with memory to spare, the cause is another
            engine.step()
        assert type(raised.value) is RuntimeError
        engine.add(text(3))  # which starts a new backend
        device.is_low = True
        outputs = drain(engine)
    assert [outputs[name].generated_tokens for name in names] == expected and not device.fails


def test_a_request_that_can_never_fit_is_refused_by_name(paged_steps):
    model, prompts = tiny("llama"), [text(5), text(60), text(5, 1)]
    limit = 2 * page_bytes(model)
    check_batch(model, prompts, 5, own={"max_bytes": limit})
    paged_steps.clear()
    for call in (kvops.hf.generate_batch, kvops.hf.generate_as_completed):
        with pytest.raises(ValueError, match=rf"inputs\[1\] \(req_1\) has 60 tokens.*max_bytes is {limit}"):
            list(call(model, prompts, max_new_tokens=6, max_bytes=limit))
    assert not paged_steps
    check_batch(tiny("gpt2"), [text(508)], 5)
    with pytest.raises(ValueError, match=r"req_0.* has 512 positions"):
        kvops.hf.generate_batch(tiny("gpt2"), [text(508)], max_new_tokens=6)


def test_only_idle_memory_that_torch_gives_back_lets_a_request_fit(monkeypatch, paged_steps):
    model = tiny("llama")
    page = page_bytes(model)
    gpu = fragmented_gpu(monkeypatch, pages, free=2 * page, idle=100 * page, returnable=3 * page)
    for length, emptied in ((20, 0), (100, 1)):
        check_batch(model, [text(length)] * 2, 3)
        assert gpu.emptied == emptied
    paged_steps.clear()
    with pytest.raises(ValueError, match="the device has room for"):
        kvops.hf.generate_batch(model, [text(5), text(200)], max_new_tokens=3)
    assert not paged_steps


def test_the_device_gets_a_step_before_the_host_reads_the_last(paged_steps):
    model, seen = tiny("llama"), []
    end = alone(model, text(7), max_new_tokens=3)[-1]

    def criterion(ids, scores):
        seen.append((ids.shape[1] - 7, len(paged_steps)))
        return False

    kvops.hf.generate_batch(
        model, [text(7)], max_new_tokens=9, eos_token_id=end, stopping_criteria=[criterion]
    )
    assert seen == [(1, 2), (2, 3), (3, 4)]


def test_buckets():
    sizes = sorted({passes.bucket(rows) for rows in range(1, 513)})
    assert sizes == [1, 2, 4, 8, *range(16, 257, 16), *range(288, 513, 32)]


def test_inputs_are_read_lazily_and_results_come_as_they_finish(monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_ROWS", 4)
    read = []
    endless = (read.append(i) or text(3, i) for i in itertools.count())
    outputs = kvops.hf.generate_as_completed(tiny("llama"), endless, max_new_tokens=2)
    assert not read
    first = list(itertools.islice(outputs, 6))
    assert len(read) <= 12 and all(x.is_finished() and x.error is None for x in first)
    outputs = kvops.hf.generate_as_completed(tiny("llama"), ragged()[:3], max_new_tokens=[9, 1, 4])
    assert [x.request_id for x in outputs] == ["req_1", "req_2", "req_0"]


@pytest.mark.slow
def test_a_hundred_thousand_lazy_requests_in_flat_memory(monkeypatch):
    """The forward pass is left out, and the rest is real."""
    model = tiny("llama", num_hidden_layers=1)
    kvops.hf.generate_batch(model, [[5]], max_new_tokens=1)
    (state,) = (cache._pages._state for cache in kept._idle[model][0].pages.values())

    def forward(runner, input_ids, logits_to_keep=None, **_):
        state.step.appended.add(0)
        rows = input_ids.shape[1] if logits_to_keep is None else len(logits_to_keep)
        return types.SimpleNamespace(logits=torch.zeros(1, rows, VOCAB, device=input_ids.device))

    monkeypatch.setattr(Runner, "__call__", forward)
    monkeypatch.setattr(Runner, "step", forward)
    prompts = ([i % 97, i // 97 % 97, i // 97**2, *range(30)] for i in range(100_000))
    blocks = []
    for i, _ in enumerate(kvops.hf.generate_as_completed(model, prompts, max_new_tokens=1), 1):
        if i % 20_480 == 0:
            gc.collect()
            blocks.append((sys.getallocatedblocks(), state.tables[0].capacity))
    assert i == 100_000 and blocks[-1][0] - blocks[0][0] < 10_000 and blocks[-1][1] == blocks[0][1]
