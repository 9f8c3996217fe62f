"""The checks of `stress.py` on a tiny transformers model: many requests, faults, threads and scale."""

import contextlib
import itertools
import random
import statistics
import sys
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any, TypeVar
from unittest import mock

import torch

import kvops.hf
from kvops.hf.engine.scheduler import Scheduler
from lib.engines import Tokens, generate_batch, generate_padded
from lib.harness import DEVICE, GPU, timed
from lib.models import Model, stock_logits
from lib.tiny_models import VOCAB, tiny_config, tiny_model

T = TypeVar("T")
PACKAGE = str(Path(kvops.__file__).parent)
NEAR_TIE = 1e-3  # two fp32 logits this close may rank either way
# The names of kvops' functions that allocate device memory during a step.
ALLOCATING_FUNCTIONS = {
    "begin",
    "grow",
    "upload_step",
    "copy_pages",
    "positions",
    "append",
    "attend",
    "sample",
    "_capture",
}


def make_model(windowed: bool = True) -> Model:
    """A tiny model of two layers. If `windowed`, the first layer has a sliding window."""
    sizes = {"num_hidden_layers": 2, "max_position_embeddings": 2**17}
    if windowed:
        config = tiny_config("gemma3_text", layer_types=["sliding_attention", "full_attention"], **sizes)
    else:
        config = tiny_config("llama", **sizes)
    model = tiny_model(config).to(DEVICE)
    model.generation_config.eos_token_id = None
    return model


def random_prompts(rng: random.Random, count: int, longest: int = 100) -> Tokens:
    """`count` prompts, each of which begins with one of 20 shared prefixes."""

    def text(length: int) -> list[int]:
        return rng.choices(range(3, VOCAB), k=length)

    prefixes = [text(rng.randint(0, longest)) for _ in range(20)]
    return [rng.choice(prefixes) + text(rng.randint(1, longest)) for _ in range(count)]


def generate_in_one_call(model: Model, prompts: Tokens, length: int, **options: Any) -> Tokens:
    """`length` new tokens for each prompt, from `kvops.hf.generate` on one padded batch."""
    return generate_padded(partial(kvops.hf.generate, model), prompts, [length] * len(prompts), **options)


def check_answers(model: Model, prompts: Tokens, answers: Tokens) -> None:
    """Fails unless each answer is the stock model's greedy one, up to near ties."""
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = stock_logits(model, prompt, answer)
        if not (logits.amax(1) - logits[range(len(answer)), answer]).max() < NEAR_TIE:
            raise AssertionError(f"the answer to {prompt} is not stock's: {answer}")


def many_requests() -> str:
    """Runs many requests in a page pool small enough to force preemptions, and checks a sample of answers."""
    rng, model = random.Random(0), make_model()
    prompts = random_prompts(rng, 10_000 if GPU else 12)
    lengths = [rng.choice([1, 40, 300, 600]) for _ in prompts]
    # The scheduler reserves pages for running requests to grow into. With that reserve, none is preempted.
    with (
        mock.patch("kvops.hf.engine.scheduler.GROWTH", 0),
        mock.patch.object(Scheduler, "_preempt", autospec=True, side_effect=Scheduler._preempt) as preempt,
    ):
        answers = generate_batch(model, prompts, lengths, max_bytes=(24 << 20) if GPU else (3 << 17))
    assert list(map(len, answers)) == lengths
    assert preempt.called, "the pool was too large to force a preemption"
    sample = rng.sample(range(len(prompts)), min(len(prompts), 500))
    check_answers(model, [prompts[i] for i in sample], [answers[i] for i in sample])
    return f"{len(prompts)} requests, {preempt.call_count} preemptions, {len(sample)} checked"


def run_traced(call: Callable[[], T], on_entry: Callable[[CodeType], None]) -> T:
    """Runs `call`, and `on_entry` as each kvops function begins. The function raises what `on_entry` does."""

    def trace(frame: Any, event: str, argument: Any) -> None:
        if frame.f_code.co_filename.startswith(PACKAGE):
            on_entry(frame.f_code)

    sys.settrace(trace)
    try:
        return call()
    finally:
        sys.settrace(None)


def count_entries(call: Callable[[], Tokens]) -> Counter[CodeType]:
    """How many times `call` enters each of kvops' functions."""
    entries = Counter[CodeType]()
    run_traced(call, lambda code: entries.update([code]))
    return entries


def check_recovery(
    call: Callable[[], Tokens], expected: Tokens, code: CodeType, nth: int, error: BaseException
) -> None:
    """Injects `error` at the `nth` entry to the function `code`.

    The call must raise that error or give the expected tokens, and the next call must give them.
    """
    entries = Counter[CodeType]()

    def fail(entered: CodeType) -> None:
        entries[entered] += 1
        if entered is code and entries[code] == nth:
            raise error

    try:
        with contextlib.suppress(type(error)):
            assert run_traced(call, fail) == expected
        assert call() == expected
    except Exception as fault:
        fault.add_note(f"after {error!r} at entry {nth} to {code.co_qualname} in {code.co_filename}")
        raise


def faults(max_faults: int) -> str:
    """Injects Ctrl-C into kvops' functions, and out-of-memory into those that allocate, one fault a call."""
    rng, model, count = random.Random(0), make_model(), Counter[str]()
    prompts = random_prompts(rng, 3, 40)
    calls = [
        partial(generate_batch, model, prompts, 4),
        partial(generate_in_one_call, model, prompts, 4),
        partial(generate_in_one_call, model, prompts, 4, return_dict_in_generate=True),  # on the dense cache
    ]
    for call in calls:
        check_answers(model, prompts, expected := call())
        entries = count_entries(call)
        cases: list[tuple[CodeType, BaseException]] = [(code, KeyboardInterrupt()) for code in entries]
        allocating = [code for code in entries if code.co_name in ALLOCATING_FUNCTIONS]
        cases += [(code, torch.OutOfMemoryError()) for code in allocating] * 4
        for code, error in rng.sample(cases, min(len(cases), max_faults)):
            check_recovery(call, expected, code, rng.randint(1, entries[code]), error)
            count[type(error).__name__] += 1
    return ", ".join(f"{n} times {name}" for name, n in count.items())


def two_models() -> None:
    """Generates in two threads at once, each on its own model, and checks the answers."""

    def work(model: Model, seed: int) -> None:
        rng = random.Random(seed)
        for _ in range(20 if GPU else 2):
            prompts = random_prompts(rng, rng.randint(1, 40 if GPU else 4))
            generate = generate_batch if rng.random() < 0.5 else generate_in_one_call
            check_answers(model, prompts, generate(model, prompts, 12))

    models = make_model(), make_model(windowed=False)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, models, (1, 2)))


def ten_times_the_work() -> str:
    """Checks that ten times the requests, or their length, cost under 12 times the host's work and memory.

    The host's work is counted in calls of kvops' functions, which no other process can disturb.
    """
    rng, model = random.Random(0), make_model()
    # Several times the largest batch, since the first requests are cheaper: they evict nothing.
    count, length = (2500, 300) if GPU else (4, 40)

    def cost(count: int, length: int, runs: int = 1) -> dict[str, float]:
        """The function calls, peak memory and mean seconds for `count` prompts with parts up to `length`."""
        call = partial(generate_batch, model, random_prompts(rng, count, length), 16)
        calls, before, peak_blocks = itertools.count(), sys.getallocatedblocks(), [0]

        def count_call(code: CodeType) -> None:
            if next(calls) % 10_000 == 0:
                peak_blocks[0] = max(peak_blocks[0], sys.getallocatedblocks() - before)

        if GPU:
            torch.cuda.reset_peak_memory_stats()
        run_traced(call, count_call)
        memory = {"host memory": peak_blocks[0], "torch's memory": torch.cuda.max_memory_allocated()}
        seconds = statistics.mean(timed(call)[0] for _ in range(runs))
        return {"calls": next(calls), **(memory if GPU else {}), "time": seconds}

    cost(count, length)  # compiles and captures
    # A full garbage collection is a quarter of a small run, or misses it. Ten runs get a large one's share.
    usual, report = cost(count, length, runs=10 if GPU else 1), []
    for name, costs in {"requests": cost(10 * count, length), "length": cost(count, 10 * length)}.items():
        ratios = {kind: costs[kind] / usual[kind] for kind in costs}
        report.append(f"{name}: " + ", ".join(f"{ratio:.1f}x the {kind}" for kind, ratio in ratios.items()))
        assert all(ratio < 12 for kind, ratio in ratios.items() if kind != "time"), report[-1]
    return "; ".join(report)
