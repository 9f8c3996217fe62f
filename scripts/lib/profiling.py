"""What the profiles share: a call's kernels, and the division of the GPU's time among them."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch

MATRIX_PRODUCTS = "gemm|gemv|nvjet|cutlass|splitK|^(project|multiply)$"
FUSED_LAYERS = "^(rms_norm|gated_norm|rope|gated|top_k|route)$"


class Kernel(NamedTuple):
    name: str
    start: float  # seconds
    end: float
    replay: int | None  # the launch of a graph that it is part of


def kernels_of(call: Callable[[], Any]) -> list[Kernel]:
    """In the order in which they end. Copies count as kernels."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
    # The raw events: `profile.events()` builds a tree in Python, and a long call has a million.
    events = profile.profiler.kineto_results.events()
    replays = {x.correlation_id() for x in events if x.name() == "cudaGraphLaunch"}
    origin = min(x.start_ns() for x in events)
    kernels = [
        Kernel(
            x.name(),
            (x.start_ns() - origin) / 1e9,
            (x.end_ns() - origin) / 1e9,
            x.correlation_id() if x.correlation_id() in replays else None,
        )
        for x in events
        if x.device_type().name == "CUDA"
    ]
    return sorted(kernels, key=lambda kernel: kernel.end)


def first_match(parts: Mapping[str, str], kernel: Kernel) -> str:
    return next(part for part, pattern in parts.items() if re.search(pattern, kernel.name))


def divide(kernels: Sequence[Kernel], part_of: Callable[[Kernel], str], idle: str) -> defaultdict[str, float]:
    """The seconds from the first kernel's end to the last one's, by part.

    Chained kernels overlap, so each is charged from the end of the one before. A gap within a replay is the
    next kernel's, and any other gap is `idle`.
    """
    seconds = defaultdict[str, float](float)
    for before, kernel in pairwise(kernels):
        same_replay = kernel.replay is not None and kernel.replay == before.replay
        start = before.end if same_replay else max(kernel.start, before.end)
        seconds[idle] += start - before.end
        seconds[part_of(kernel)] += kernel.end - start
    return seconds
