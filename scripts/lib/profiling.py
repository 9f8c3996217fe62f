"""Tracing the kernels of a call, and dividing the GPU's time among them."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch


class Kernel(NamedTuple):
    name: str
    start: float  # seconds
    end: float
    replay: int | None  # identifies the CUDA graph launch that ran the kernel; None for an eager launch


def trace_kernels(call: Callable[[], Any]) -> list[Kernel]:
    """Runs `call` under torch's profiler. Returns its kernels and copies, in the order in which they end."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
    # The raw events: `profile.events()` builds a tree in Python, and a long call has a million.
    events = profile.profiler.kineto_results.events()
    replays = {x.correlation_id() for x in events if x.name() == "cudaGraphLaunch"}
    origin = min(x.start_ns() for x in events)
    kernels = []
    for x in events:
        if x.device_type().name == "CUDA":
            replay = x.correlation_id() if x.correlation_id() in replays else None
            start, end = ((ns - origin) / 1e9 for ns in (x.start_ns(), x.end_ns()))
            kernels.append(Kernel(x.name(), start, end, replay))
    return sorted(kernels, key=lambda kernel: kernel.end)


def first_match(parts: Mapping[str, str], kernel: Kernel) -> str:
    """The name of the first part whose regular expression matches the kernel's name."""
    return next(part for part, pattern in parts.items() if re.search(pattern, kernel.name))


def seconds_by_part(
    kernels: Sequence[Kernel], part_of: Callable[[Kernel], str], idle: str
) -> defaultdict[str, float]:
    """Divides the seconds from the first kernel's end to the last one's among the parts named by `part_of`.

    Chained kernels overlap, so each is charged from the end of the one before. A gap within a graph replay is
    charged to the next kernel, and any other gap to the part named `idle`.
    """
    seconds = defaultdict[str, float](float)
    for before, kernel in pairwise(kernels):
        same_replay = kernel.replay is not None and kernel.replay == before.replay
        start = before.end if same_replay else max(kernel.start, before.end)
        seconds[idle] += start - before.end
        seconds[part_of(kernel)] += kernel.end - start
    return seconds
