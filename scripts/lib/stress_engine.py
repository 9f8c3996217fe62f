"""The checks of `stress.py` on one long-lived engine or manager, around a tiny model with LoRA."""

import collections
import contextlib
import functools
import gc
import random
import tempfile
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from transformers import AutoModelForImageTextToText, GenerationConfig

import kvops.hf
from kvops.paged.state import State
from lib.harness import DEVICE, GPU
from lib.models import Model, stock_logits, with_lora
from lib.stress_requests import NEAR_TIE, run_traced
from lib.tiny_models import VOCAB, tiny_config, tiny_model

IMAGE, IMAGE_TOKENS = VOCAB - 1, 4  # the image placeholder's id, and how many stand for an image
OPTIONS: dict[str, Any] = {"do_sample": False, "suppress_tokens": [IMAGE]}
MAX_BYTES = (4 if GPU else 1) << 20  # room for only a fraction of the open requests
OPEN_REQUESTS, CHECKED_SHARE = (256, 0.02) if GPU else (64, 0.1)
FOUR_BITS_TOLERANCE = 1.0  # nats. Rounding costs these tiny models tenths, and a wrong page several
LRU_CACHE: Any = type(functools.cache(len))
PLANNERS = "kvops.ops", "kvops.cache", "kvops.paged"  # the packages that plan launches


def make_model(kind: str) -> Model:
    """A tiny model of this `model_type`, with LoRA adapters."""
    if kind == "llava":
        vision = {"image_size": 8, "patch_size": 4}
        config = tiny_config(kind, vision_config=vision, image_token_index=IMAGE)
        return with_lora(tiny_model(config, AutoModelForImageTextToText).to(DEVICE))
    return with_lora(tiny_model(tiny_config(kind)).to(DEVICE))


class Traffic:
    """Makes random requests for an engine, and checks a sample of the answers against the stock model."""

    def __init__(self, model: Model) -> None:
        self.model, self.rng, self.count = model, random.Random(0), collections.Counter[str]()
        self.in_four_bits = False
        # Each unfinished request's prompt, or None if the weights have changed since it was added.
        self.pending: dict[str, dict[str, Any] | None] = {}
        self._conversations = collections.deque[dict[str, Any]](maxlen=20)

    def new_prompt(self) -> dict[str, Any]:
        """Random tokens, which may continue a finished conversation or follow one of four images."""
        rng, before = self.rng, {"input_ids": list[int]()}
        text = rng.choice(self._conversations) if self._conversations and rng.random() < 0.7 else None
        if text and len(text["input_ids"]) < 120:
            before = text
        elif hasattr(self.model.config, "vision_config") and rng.random() < 0.5:
            pixels: Any = torch.full((1, 3, 8, 8), rng.randrange(4) - 1.5, device=DEVICE)
            before = {"input_ids": [3] * 33 + [IMAGE] * IMAGE_TOKENS, "pixel_values": pixels}
        return before | {
            "input_ids": before["input_ids"] + rng.choices(range(3, IMAGE), k=rng.randint(1, 40))
        }

    def record(self, output: Any) -> None:
        """Takes an engine's output. A finished answer is counted, kept to continue, and sometimes checked."""
        if not output.finish_reason:
            return
        assert output.error is None or (self.count["full devices"] and "memory" in output.error), output.error
        self.count[output.finish_reason] += 1
        if (prompt := self.pending.pop(output.request_id)) and (answer := output.generated_tokens):
            self._conversations.append(prompt | {"input_ids": prompt["input_ids"] + answer})
            if self.rng.random() < CHECKED_SHARE:
                assert self._is_right(prompt, answer), f"the answer to {prompt} is not stock's: {answer}"
                self.count["checked"] += 1

    def update_weights(self) -> None:
        """Changes the LoRA weights, as a training step would.

        Pending requests then have tokens from both models, so their answers are not checked.
        """
        for name, weight in self.model.named_parameters():
            if "lora_B" in name:
                weight.data.normal_(0, 0.3)
        self.pending = dict.fromkeys(self.pending)
        self.count["updates"] += 1

    def score(self) -> None:
        """Checks `kvops.hf.score` on a few random continuations, while the engine has requests."""
        pairs = [(self.new_prompt(), self.rng.choices(range(3, IMAGE), k=5)) for _ in range(4)]
        for pair, found in zip(pairs, kvops.hf.score(self.model, pairs), strict=True):
            assert (torch.tensor(found.logprobs) - self._stock_logprobs(*pair)[0]).abs().max() < NEAR_TIE
        self.count["scored"] += len(pairs)

    def _is_right(self, prompt: dict[str, Any], answer: list[int]) -> bool:
        """Whether stock prefers no other token by more than rounding explains."""
        expected, best = self._stock_logprobs(prompt, answer)
        gap = (best - expected).max().item()
        if self.in_four_bits and gap >= FOUR_BITS_TOLERANCE:
            gap = self._gap_on_new_pages(prompt, answer)  # rounding costs a few in a thousand that much
        return gap < (FOUR_BITS_TOLERANCE if self.in_four_bits else NEAR_TIE)

    def _gap_on_new_pages(self, prompt: dict[str, Any], answer: list[int]) -> float:
        """By how much the model prefers another token, once a new cache has rounded the whole text."""
        cache = kvops.hf.PagedCache(self.model, kv_dtype="int4")
        text = prompt | {"input_ids": prompt["input_ids"] + answer}
        kvops.hf.generate_batch(self.model, [text], max_new_tokens=1, cache=cache)
        (found,) = kvops.hf.score(self.model, [(prompt, answer)], cache=cache, top_logprobs=2)
        best = [max(x for token, x in top.items() if token != IMAGE) for top in found.top_logprobs]
        return max(top - x for top, x in zip(best, found.logprobs, strict=True))

    def _stock_logprobs(self, prompt: dict[str, Any], answer: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """At each position of the answer, its token's log-probability and the best unsuppressed token's."""
        logprobs = stock_logits(self.model, answer=answer, **prompt).log_softmax(1).cpu()
        return logprobs[range(len(answer)), answer], logprobs[:, :IMAGE].amax(1)


@contextlib.contextmanager
def a_full_device() -> Iterator[None]:
    """Allocates all free GPU memory for the length of the block."""
    taken, size = [], torch.cuda.mem_get_info()[1] if GPU else 0
    while size >= 1 << 20:
        try:
            taken.append(torch.empty(size, dtype=torch.uint8, device=DEVICE))
        except torch.OutOfMemoryError:
            size //= 2
    yield
    taken.clear()
    torch.cuda.empty_cache()


def check_page_tables() -> None:
    """Recounts the references to every page of every live PagedCache, and fails on a mismatch."""
    for state in [x for x in gc.get_objects() if type(x) is State]:
        state.on_host("check_tables").prefixes.check()


def run_among_faults(traffic: Traffic, engine: kvops.hf.Engine, requests: int) -> None:
    """Sends `requests` requests through the engine, among cancels, faults and weight updates."""
    rng = traffic.rng

    def interrupt(code: Any) -> None:
        if rng.random() < 1 / 300:
            raise KeyboardInterrupt

    def interrupted_step() -> Any:
        try:
            return run_traced(engine.step, interrupt)
        except KeyboardInterrupt:
            traffic.count["interrupts"] += 1

    def steps_on_a_full_device() -> Any:
        traffic.count["full devices"] += 1
        outputs = []
        with a_full_device(), contextlib.suppress(torch.OutOfMemoryError):
            for _ in range(3):
                outputs += engine.step()
        return outputs

    def cancel() -> None:
        if traffic.pending:
            engine.cancel(rng.choice(list(traffic.pending)))

    events: dict[Any, float] = {
        engine.step: 100,
        cancel: 10,
        interrupted_step: 2,
        steps_on_a_full_device: 0.2,
    }
    events |= dict.fromkeys([engine.release, traffic.update_weights, traffic.score, check_page_tables], 1)
    while requests > 0 or engine.pending:
        while requests > 0 and engine.pending < OPEN_REQUESTS and rng.random() > 5 / OPEN_REQUESTS:
            prompt, forks = traffic.new_prompt(), rng.choice([1, 1, 3])
            names = engine.add(prompt, max_new_tokens=rng.randint(1, 12), num_return_sequences=forks)
            traffic.pending |= dict.fromkeys(names, prompt)
            requests -= forks
        (event,) = rng.choices([*events], [*events.values()])
        for output in event() or ():
            traffic.record(output)


def through_an_engine(traffic: Traffic, requests: int) -> Iterator[None]:
    """Sends rounds of `requests` requests through one Engine. Yields after each, with the memory released."""
    with kvops.hf.Engine(traffic.model, max_bytes=MAX_BYTES, **OPTIONS) as engine:
        while True:
            run_among_faults(traffic, engine, requests)
            engine.release()
            yield


def through_one_cache(traffic: Traffic, requests: int, kv_dtype: str | None = None) -> Iterator[None]:
    """Sends rounds of `requests` requests through engines that take turns on one cache with host memory.

    They draft in each way. Between two engines, the prefixes are saved, dropped and loaded.
    """
    cache = kvops.hf.PagedCache(traffic.model, kv_dtype=kv_dtype, max_bytes=MAX_BYTES, host_bytes=MAX_BYTES)
    traffic.in_four_bits = kv_dtype == "int4"
    each = max(min(requests // 2, 2500), 1)
    ways: Iterator[Any] = cycle(["lookup", "self"])
    with tempfile.TemporaryDirectory() as folder:
        while True:
            for drafts in islice(ways, -(-requests // each)):
                with kvops.hf.Engine(traffic.model, cache=cache, drafts=drafts, **OPTIONS) as engine:
                    run_among_faults(traffic, engine, each)
                    traffic.count[f"kept drafts ({drafts})"] += engine.stats.accepted_tokens
                    traffic.count["preemptions"] += engine.stats.preemptions
                assert cache.host_nbytes <= MAX_BYTES
                cache.save(path := Path(folder, "prefixes"))
                cache.release()
                cache.load(path)
                traffic.count["KiB loaded to the host"] += cache.host_nbytes >> 10
            cache.release()
            yield


def through_a_manager(traffic: Traffic, requests: int) -> Iterator[None]:
    """Sends rounds of `requests` requests through one continuous-batching manager, among weight updates.

    Yields after each round, with the manager paused and its memory released.
    """
    rng, config = traffic.rng, GenerationConfig(**OPTIONS, eos_token_id=-1)
    with kvops.hf.enable(traffic.model).continuous_batching_context_manager(config) as manager:
        while True:
            for _ in range(0, requests, OPEN_REQUESTS):
                for prompt in [traffic.new_prompt() for _ in range(min(OPEN_REQUESTS, requests))]:
                    name = manager.add_request(prompt, max_new_tokens=rng.randint(1, 12))
                    traffic.pending[name] = prompt
                if rng.random() < 0.2:
                    with manager.pause(release_memory=rng.random() < 0.5):
                        traffic.update_weights()
                        check_page_tables()
                for output in [manager.get_result(name, timeout=600) for name in traffic.pending]:
                    traffic.record(output)
            with manager.pause(release_memory=True):
                yield


class Footprint(NamedTuple):
    objects: int  # that Python has
    host_bytes: int  # resident, which pinned memory is
    pinned_bytes: int  # in torch's own pool
    device_bytes: int  # that torch has allocated


def footprint() -> Footprint:
    for x in gc.get_objects():  # plans and checks slowly fill bounded caches, which would hide a leak
        if type(x) is LRU_CACHE and str(x.__module__).startswith(PLANNERS) and x.cache_info().maxsize:
            x.cache_clear()
    gc.collect()
    pinned = torch.cuda.host_memory_stats()["allocated_bytes.current"] if GPU else 0
    resident = psutil.Process().memory_info().rss
    return Footprint(len(gc.get_objects()), resident, pinned, torch.cuda.memory_allocated() if GPU else 0)


def a_long_life(drive: Any, requests: int, kind: str) -> str:
    """Checks for leaks: runs `requests` in two halves, and compares the memory in use after each.

    `drive` is one of the `through_` functions, and `kind` is the model's type.
    """
    torch.manual_seed(0)  # for the adapters' weights, so that a failure can be run again
    traffic = Traffic(make_model(kind))
    with contextlib.closing(drive(traffic, max(requests // 2, 1))) as halves:
        middle, end = [footprint() for _ in islice(halves, 2)]
    left = Footprint(*(b - a for a, b in zip(middle, end, strict=True)))
    assert not traffic.pending, "a request was lost"
    # Graphs for rare batch sizes may still be captured late, but no request may leave anything behind.
    limits = Footprint(objects=5000, host_bytes=128 << 20, pinned_bytes=16 << 20, device_bytes=16 << 20)
    assert all(x < limit for x, limit in zip(left, limits, strict=True)), f"memory grows: {middle, end}"
    counts = ", ".join(f"{name}: {count}" for name, count in traffic.count.items())
    return f"{counts}; its second half left {left}"
