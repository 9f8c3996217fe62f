"""The checks of `stress.py` on one long-lived engine or manager, around a tiny model with LoRA."""

import collections
import contextlib
import functools
import gc
import random
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, GenerationConfig

import kvops.hf
from kvops.paged.state import State
from lib.harness import DEVICE, GPU
from lib.models import stock_logits, with_lora
from lib.stress_requests import NEAR_TIE, watched
from lib.tiny_models import VOCAB, tiny_config, tiny_model

IMAGE, IMAGE_TOKENS = VOCAB - 1, 4
OPTIONS: dict[str, Any] = {"do_sample": False, "suppress_tokens": [IMAGE]}
MAX_BYTES = (4 if GPU else 1) << 20  # for a fraction of the requests that are open
OPEN_REQUESTS, CHECKED_SHARE = (256, 0.02) if GPU else (64, 0.1)
LRU_CACHE: Any = type(functools.cache(len))


def make_model(kind: str) -> Any:
    if kind == "llava":
        vision = {"image_size": 8, "patch_size": 4}
        config = tiny_config(kind, vision_config=vision, image_token_index=IMAGE)
        return with_lora(tiny_model(config, AutoModelForImageTextToText).to(DEVICE))
    return with_lora(tiny_model(tiny_config(kind)).to(DEVICE))


class Traffic:
    """Prompts that share prefixes and images or go on from answers, and checks of some of those answers."""

    def __init__(self, model: Any) -> None:
        self.model, self.rng, self.count = model, random.Random(0), collections.Counter[str]()
        self.open: dict[str, dict[str, Any] | None] = {}  # a request's prompt, or None after an update
        self._texts = collections.deque[dict[str, Any]](maxlen=20)

    def prompt(self) -> dict[str, Any]:
        rng, before = self.rng, {"input_ids": list[int]()}
        if self._texts and rng.random() < 0.7 and len((text := rng.choice(self._texts))["input_ids"]) < 120:
            before = text
        elif hasattr(self.model.config, "vision_config") and rng.random() < 0.5:
            pixels: Any = torch.full((1, 3, 8, 8), rng.randrange(4) - 1.5, device=DEVICE)
            before = {"input_ids": [3] * 33 + [IMAGE] * IMAGE_TOKENS, "pixel_values": pixels}
        return before | {
            "input_ids": before["input_ids"] + rng.choices(range(3, IMAGE), k=rng.randint(1, 40))
        }

    def take(self, output: Any) -> None:
        if not output.finish_reason:
            return
        assert output.error is None or (self.count["full devices"] and "memory" in output.error), output.error
        self.count[output.finish_reason] += 1
        if (prompt := self.open.pop(output.request_id)) and (answer := output.generated_tokens):
            self._texts.append(prompt | {"input_ids": prompt["input_ids"] + answer})
            if self.rng.random() < CHECKED_SHARE:
                expected, best = self._stock(prompt, answer)
                assert (best - expected).max() < NEAR_TIE, f"the answer to {prompt} is not stock's: {answer}"
                self.count["checked"] += 1

    def update(self) -> None:
        """Requests that span it have tokens of both models, so they are not checked."""
        for name, weight in self.model.named_parameters():
            if "lora_B" in name:
                weight.data.normal_(0, 0.3)
        self.open = dict.fromkeys(self.open)
        self.count["updates"] += 1

    def score(self) -> None:
        pairs = [(self.prompt(), self.rng.choices(range(3, IMAGE), k=5)) for _ in range(4)]
        for pair, found in zip(pairs, kvops.hf.score(self.model, pairs), strict=True):
            assert (torch.tensor(found.logprobs) - self._stock(*pair)[0]).abs().max() < NEAR_TIE
        self.count["scored"] += len(pairs)

    def _stock(self, prompt: dict[str, Any], answer: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """The log-probabilities of the answer's tokens, and of the likeliest that are not suppressed."""
        logprobs = stock_logits(self.model, answer=answer, **prompt).log_softmax(1).cpu()
        return logprobs[range(len(answer)), answer], logprobs[:, :IMAGE].amax(1)


@contextlib.contextmanager
def a_full_device() -> Iterator[None]:
    taken, size = [], torch.cuda.mem_get_info()[1] if GPU else 0
    while size >= 1 << 20:
        try:
            taken.append(torch.empty(size, dtype=torch.uint8, device=DEVICE))
        except torch.OutOfMemoryError:
            size //= 2
    yield
    taken.clear()
    torch.cuda.empty_cache()


def check_tables() -> None:
    """Counts every page of every cache again."""
    for state in [x for x in gc.get_objects() if type(x) is State]:
        state.on_host("check_tables").prefixes.check()


def through_an_engine(traffic: Traffic, requests: int) -> Iterator[None]:
    """Yields after each round, with no request open and the memory released."""
    rng = traffic.rng

    def interrupt(code: Any) -> None:
        if rng.random() < 1 / 300:
            raise KeyboardInterrupt

    def interrupted_step() -> Any:
        try:
            return watched(engine.step, interrupt)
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
        if traffic.open:
            engine.cancel(rng.choice(list(traffic.open)))

    with kvops.hf.Engine(traffic.model, max_bytes=MAX_BYTES, **OPTIONS) as engine:
        events: dict[Any, float] = {
            engine.step: 100,
            cancel: 10,
            interrupted_step: 2,
            steps_on_a_full_device: 0.2,
        }
        events |= dict.fromkeys([engine.release, traffic.update, traffic.score, check_tables], 1)
        while True:
            left = requests
            while left > 0 or engine.pending:
                while left > 0 and engine.pending < OPEN_REQUESTS and rng.random() > 5 / OPEN_REQUESTS:
                    prompt, forks = traffic.prompt(), rng.choice([1, 1, 3])
                    names = engine.add(prompt, max_new_tokens=rng.randint(1, 12), num_return_sequences=forks)
                    traffic.open |= dict.fromkeys(names, prompt)
                    left -= forks
                (event,) = rng.choices([*events], [*events.values()])
                for output in event() or ():
                    traffic.take(output)
            engine.release()
            yield


def through_a_manager(traffic: Traffic, requests: int) -> Iterator[None]:
    """As `through_an_engine`, with what a manager offers."""
    rng, config = traffic.rng, GenerationConfig(**OPTIONS, eos_token_id=-1)
    with kvops.hf.enable(traffic.model).continuous_batching_context_manager(config) as manager:
        while True:
            for _ in range(0, requests, OPEN_REQUESTS):
                for prompt in [traffic.prompt() for _ in range(min(OPEN_REQUESTS, requests))]:
                    name = manager.add_request(prompt, max_new_tokens=rng.randint(1, 12))
                    traffic.open[name] = prompt
                if rng.random() < 0.2:
                    with manager.pause(release_memory=rng.random() < 0.5):
                        traffic.update()
                        check_tables()
                for output in [manager.get_result(name, timeout=600) for name in traffic.open]:
                    traffic.take(output)
            with manager.pause(release_memory=True):
                yield


def footprint() -> tuple[int, int]:
    """Python's objects, and the bytes that torch has allocated on the device."""
    for x in gc.get_objects():  # each function keeps its last 1,024 plans, which would hide a leak
        if type(x) is LRU_CACHE and str(x.__module__).startswith("kvops") and "plan" in x.__name__:
            x.cache_clear()
    gc.collect()
    return len(gc.get_objects()), torch.cuda.memory_allocated() if GPU else 0


def a_long_life(drive: Any, requests: int, kind: str) -> str:
    traffic = Traffic(make_model(kind))
    with contextlib.closing(drive(traffic, max(requests // 2, 1))) as halves:
        middle, end = [footprint() for _ in islice(halves, 2)]
    objects, nbytes = end[0] - middle[0], end[1] - middle[1]
    assert not traffic.open, "a request was lost"
    # Graphs for rare numbers of rows still come late, but nothing may be left of each request.
    assert objects < 5000, f"the host's memory grows: {middle, end}"
    assert nbytes < 16 << 20, f"the device's memory grows: {middle, end}"
    counts = ", ".join(f"{name}: {count}" for name, count in traffic.count.items())
    return f"{counts}; its second half left {objects} objects, {nbytes} bytes"
