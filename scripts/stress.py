"""Hold kvops against torch far beyond the test suite: layouts, huge tensors, replays, requests and faults.

It is meant for a GPU; without one it runs small. Some checks launch every kernel, and suit the sanitizer
(memcheck or racecheck), which sees each tensor's bounds once torch's caching allocator is off:

    export PYTORCH_NO_CUDA_MEMORY_CACHING=1;
    compute-sanitizer --kernel-name-exclude kns=_Z python scripts/stress.py --filter kernels

That leaves out torch's own kernels, whose names are mangled.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lib.harness import DEVICE, GPU, chosen, console, parser
from lib.stress_engine import a_long_life, through_a_manager, through_an_engine
from lib.stress_graphs import paged_replays, replays, two_threads
from lib.stress_kernels import (
    FP8,
    a_million_tokens,
    attention_tiles,
    caches,
    copies_and_sums,
    experts_and_draws,
    past_32_bits,
    products,
    random_layouts,
    recurrent_state,
    small_layers,
)
from lib.stress_requests import faults, many_requests, ten_times_the_work, two_models

import kvops

# A check may say what it came to.
CHECKS: dict[str, Callable[[Any], str | None]] = {
    # The sanitizer is slow, so each of these may run in a process of its own.
    "all kernels: copies and sums": copies_and_sums,
    "all kernels: attention": attention_tiles,
    "all kernels: experts and draws": experts_and_draws,
    "all kernels: small layers": small_layers,
    "all kernels: products": products,
    "all kernels: recurrent state": recurrent_state,
    "all kernels: caches": lambda args: caches(None),
    "all kernels: fp8 caches": lambda args: caches(FP8),
    "all kernels: int8 caches": lambda args: caches(torch.int8),
    "random layouts": random_layouts,
    "past 32 bits": past_32_bits,
    "a million tokens": a_million_tokens,
    "two threads on two streams": two_threads,
    "20000 replays": lambda args: replays(20_010 if GPU else 20, 0, None),
    "20000 replays on a ring": lambda args: replays(20_010 if GPU else 20, 1, 300),
    "20000 replays on pages": paged_replays,
    "10000 requests": many_requests,
    "faults": faults,
    "two threads on two models": two_models,
    "ten times the work": ten_times_the_work,
    "a long life: an engine": partial(a_long_life, through_an_engine, "llama"),
    "a long life: an engine on a hybrid": partial(a_long_life, through_an_engine, "qwen3_5_text"),
    "a long life: an engine with images": partial(a_long_life, through_an_engine, "llava"),
    "a long life: a manager": partial(a_long_life, through_a_manager, "llama"),
    "a long life: a manager on a hybrid": partial(a_long_life, through_a_manager, "qwen3_5_text"),
    "a long life: a manager with images": partial(a_long_life, through_a_manager, "llava"),
}


def main() -> None:
    options = parser(__doc__, reports=False)
    options.add_argument(
        "--cases",
        type=int,
        default=5000 if GPU else 50,
        help="how many random layouts, and the most faults in a kind of call",
    )
    options.add_argument("--requests", type=int, default=100_000 if GPU else 20, help="in a long life")
    options.add_argument("--processes", type=int, default=12 if GPU else 1, help="that run them")
    args = options.parse_args()
    for name, check in chosen(CHECKS, args.filter):
        outcome = check(args)
        console.print(
            f"passed on the {kvops.backend(DEVICE)} back end: {name}" + (f" ({outcome})" if outcome else "")
        )
        if GPU:
            torch.cuda.empty_cache()
    if not GPU:
        console.print("There is no GPU, so the checks ran small and nothing was replayed.")


if __name__ == "__main__":
    main()
