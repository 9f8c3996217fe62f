"""The requests of each job, as random tokens, and the least time in which a GPU could answer them."""

import math
import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lib.harness import BYTES_PER_SECOND, FLOPS, GPU
from lib.models import Model, kv_bytes_per_token


class Workload(NamedTuple):
    prompts: list[list[int]]  # one for each sample, so a rollout's prompt repeats, as TRL passes it
    new_tokens: list[int]  # the length of each answer
    shared_prefix: int = 0  # how many tokens all prompts begin with

    def live_tokens(self) -> np.ndarray[Any, Any]:
        """How many distinct tokens the unfinished requests have in the cache at each decode step: [steps]."""
        live, last_step = np.full(max(self.new_tokens), self.shared_prefix), dict[tuple[int, ...], int]()
        for prompt, count in zip(map(tuple, self.prompts), self.new_tokens, strict=True):
            live[:count] += np.arange(count)
            last_step[prompt] = max(last_step.get(prompt, 0), count)
        for prompt, count in last_step.items():
            live[:count] += len(prompt) - self.shared_prefix
        return live

    def floors(self, model: Model) -> dict[str, float]:
        """The least seconds for the prefill's matmuls, and to read the weights and the cache once a step."""
        layers, live = list(model.model.layers.parameters()), self.live_tokens()
        weights = sum(x.nbytes for x in layers) + model.lm_head.weight.nbytes
        return {
            "prompts": float(2 * sum(x.numel() for x in layers) * live[0] / FLOPS),
            "weights": weights * len(live) / BYTES_PER_SECOND,
            "tokens": float(kv_bytes_per_token(model) * live.sum() / BYTES_PER_SECOND),
        }


def _scaled(count: int) -> int:
    """`count` on a GPU, and a tiny stand-in for it without one."""
    return count if GPU else max(count // 64, 2)


def _random_tokens(rng: random.Random, vocab: int, shortest: int, longest: int) -> list[int]:
    return rng.choices(range(vocab), k=_scaled(rng.randint(shortest, longest)))


def mixed(rng: random.Random, vocab: int) -> Workload:
    """Unrelated prompts, with prompts and answers of many lengths."""
    prompts = [_random_tokens(rng, vocab, 100, 1024) for _ in range(_scaled(256))]
    return Workload(prompts, [_scaled(rng.randint(100, 1024)) for _ in prompts])


def rollouts(rng: random.Random, vocab: int) -> Workload:
    """A step of RL: several samples of each prompt, whose lengths have a long tail."""
    distinct = [_random_tokens(rng, vocab, 256, 2048) for _ in range(_scaled(32))]
    prompts = [prompt for prompt in distinct for _ in range(_scaled(8))]
    lengths = (round(rng.lognormvariate(math.log(200), 0.8)) for _ in prompts)
    return Workload(prompts, [_scaled(min(max(length, 16), 1024)) for length in lengths])


def fewshot(rng: random.Random, vocab: int) -> Workload:
    """Short questions after one long prefix."""
    examples = _random_tokens(rng, vocab, 2048, 2048)
    prompts = [examples + _random_tokens(rng, vocab, 32, 128) for _ in range(_scaled(256))]
    return Workload(prompts, [_scaled(128)] * len(prompts), len(examples))


def group(rng: random.Random, vocab: int) -> Workload:
    """A small step of RL: 8 samples of each of 2 prompts."""
    first, second = (_random_tokens(rng, vocab, 512, 512) for _ in range(2))
    return Workload([first] * 8 + [second] * 8, [_scaled(512)] * 16)


def uniform(count: int, prompt_tokens: int, new_tokens: int, rng: random.Random, vocab: int) -> Workload:
    """`count` unrelated requests of the same lengths."""
    count = count if GPU else min(count, 2)
    prompts = [_random_tokens(rng, vocab, prompt_tokens, prompt_tokens) for _ in range(count)]
    return Workload(prompts, [_scaled(new_tokens)] * count)


WORKLOADS: dict[str, Callable[[random.Random, int], Workload]] = {
    "single": partial(uniform, 1, 1024, 257),
    "group": group,
    "mixed": mixed,
    "rollouts": rollouts,
    "fewshot": fewshot,
    "short": partial(uniform, 16, 200, 8),
    "long": partial(uniform, 64, 3900, 16),
    "deep": partial(uniform, 16, 8000, 257),
    "document": partial(uniform, 4, 32000, 16),
}


def make_workload(job: str, vocab: int) -> Workload:
    """The requests of a job in WORKLOADS, the same in every run."""
    return WORKLOADS[job](random.Random(0), vocab)
