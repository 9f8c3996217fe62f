"""Three kinds of job with many requests, and the least time that each could take."""

import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lib.harness import GPU

FLOPS, BYTES_PER_SECOND = 750e12, 3.0e12


class Workload(NamedTuple):
    prompts: list[list[int]]  # one for each sample, so a rollout's prompt repeats, as TRL passes it
    new_tokens: list[int]
    shared: int = 0  # tokens that all prompts begin with

    def live_tokens(self) -> np.ndarray[Any, Any]:
        """The distinct ones, at each step."""
        live, last_step = np.full(max(self.new_tokens), self.shared), dict[tuple[int, ...], int]()
        for prompt, count in zip(map(tuple, self.prompts), self.new_tokens, strict=True):
            live[:count] += np.arange(count)
            last_step[prompt] = max(last_step.get(prompt, 0), count)
        for prompt, count in last_step.items():
            live[:count] += len(prompt) - self.shared
        return live

    def floors(self, model: Any) -> dict[str, float]:
        """Seconds for the prompts' products, and to read the weights and each live token once a step."""
        layers, live = list(model.model.layers.parameters()), self.live_tokens()
        weights = sum(x.nbytes for x in layers) + model.lm_head.weight.nbytes
        return {
            "prompts": float(2 * sum(x.numel() for x in layers) * live[0] / FLOPS),
            "weights": weights * len(live) / BYTES_PER_SECOND,
            "tokens": float(token_bytes(model) * live.sum() / BYTES_PER_SECOND),
        }

    def floor(self, model: Any) -> float:
        return sum(self.floors(model).values())


def token_bytes(model: Any) -> int:
    config = model.config
    return 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * model.dtype.itemsize


def _scaled(count: int) -> int:
    return count if GPU else max(count // 64, 2)


def _text(draw: random.Random, vocab: int, least: int, most: int) -> list[int]:
    return draw.choices(range(vocab), k=_scaled(draw.randint(least, most)))


def mixed(draw: random.Random, vocab: int) -> Workload:
    prompts = [_text(draw, vocab, 100, 1024) for _ in range(_scaled(256))]
    return Workload(prompts, [_scaled(draw.randint(100, 1024)) for _ in prompts])


def rollouts(draw: random.Random, vocab: int) -> Workload:
    distinct = [_text(draw, vocab, 256, 2048) for _ in range(_scaled(32))]
    prompts = [prompt for prompt in distinct for _ in range(_scaled(8))]
    lengths = (round(draw.lognormvariate(math.log(200), 0.8)) for _ in prompts)
    return Workload(prompts, [_scaled(min(max(length, 16), 1024)) for length in lengths])


def fewshot(draw: random.Random, vocab: int) -> Workload:
    examples = _text(draw, vocab, 2048, 2048)
    prompts = [examples + _text(draw, vocab, 32, 128) for _ in range(_scaled(256))]
    return Workload(prompts, [_scaled(128)] * len(prompts), len(examples))


def group(draw: random.Random, vocab: int) -> Workload:
    """A small step of RL."""
    return Workload([x for _ in range(2) for x in [_text(draw, vocab, 512, 512)] * 8], [_scaled(512)] * 16)


def even(count: int, tokens: int, new_tokens: int, draw: random.Random, vocab: int) -> Workload:
    prompts = [_text(draw, vocab, tokens, tokens) for _ in range(count if GPU else min(count, 2))]
    return Workload(prompts, [_scaled(new_tokens)] * len(prompts))


WORKLOADS: dict[str, Callable[[random.Random, int], Workload]] = {
    "mixed": mixed,
    "rollouts": rollouts,
    "fewshot": fewshot,
}
