"""Hold kvops against torch far beyond the test suite: layouts, huge tensors, replays, requests and faults.

It is meant for a GPU of its own, which it fills at times; without one it runs small. Some checks launch every
kernel, and suit the sanitizer (memcheck or racecheck), which sees each tensor's bounds once torch's caching
allocator is off:

    export PYTORCH_NO_CUDA_MEMORY_CACHING=1;
    compute-sanitizer --kernel-name-exclude kns=_Z python scripts/stress.py --filter kernels

That leaves out torch's own kernels, whose names are mangled.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from lib import stress_engine, stress_graphs, stress_kernels, stress_pages, stress_requests
from lib.cli import console, make_parser, select_cases
from lib.harness import DEVICE, FP8, GPU

import kvops


def all_checks(args: argparse.Namespace) -> dict[str, Callable[[], str | None]]:
    """The checks by name. Each raises if it fails, and may return a summary of what it did."""
    on_engine = partial(stress_engine.a_long_life, stress_engine.through_an_engine, args.requests)
    on_manager = partial(stress_engine.a_long_life, stress_engine.through_a_manager, args.requests)
    on_cache = partial(stress_engine.a_long_life, stress_engine.through_one_cache, args.requests)
    in_four_bits = partial(stress_engine.through_one_cache, kv_dtype="int4")
    replays = partial(stress_graphs.replays, 20_010 if GPU else 20)
    return {
        # The sanitizer is slow, so the kernels are split into checks that can run in separate processes.
        "all kernels: copies and sums": stress_kernels.copies_and_sums,
        "all kernels: attention": stress_kernels.attention_tiles,
        "all kernels: experts and draws": stress_kernels.experts_and_draws,
        "all kernels: small layers": stress_kernels.small_layers,
        "all kernels: products": stress_kernels.products,
        "all kernels: recurrent state": stress_kernels.recurrent_state,
        "all kernels: caches": partial(stress_kernels.caches, None),
        "all kernels: fp8 caches": partial(stress_kernels.caches, FP8),
        "all kernels: int8 caches": partial(stress_kernels.caches, torch.int8),
        "all kernels: int4 pages": stress_pages.four_bit_pages,
        "all kernels: moves of pages": stress_pages.moves,
        "all kernels: attention on your own pages": stress_pages.own_pages,
        "random layouts": partial(stress_kernels.random_layouts, args.cases, args.processes),
        "past 32 bits": stress_kernels.past_32_bits,
        "a million tokens": stress_kernels.a_million_tokens,
        "two threads on two streams": stress_graphs.two_threads,
        "20000 replays": partial(replays, seed=0, window=None),
        "20000 replays on a ring": partial(replays, seed=1, window=300),
        "20000 replays on pages": stress_graphs.paged_replays,
        "10000 requests": stress_requests.many_requests,
        "faults": partial(stress_requests.faults, args.cases),
        "two threads on two models": stress_requests.two_models,
        "ten times the work": stress_requests.ten_times_the_work,
        "a long life: an engine": partial(on_engine, "llama"),
        "a long life: an engine on a hybrid": partial(on_engine, "qwen3_5_text"),
        "a long life: an engine with images": partial(on_engine, "llava"),
        "a long life: one cache": partial(on_cache, "llama"),
        "a long life: one cache on a hybrid": partial(on_cache, "qwen3_5_text"),
        "a long life: one cache with images": partial(on_cache, "llava"),
        "a long life: one cache in 4 bits": partial(
            stress_engine.a_long_life, in_four_bits, args.requests, "llama"
        ),
        "a long life: a manager": partial(on_manager, "llama"),
        "a long life: a manager on a hybrid": partial(on_manager, "qwen3_5_text"),
        "a long life: a manager with images": partial(on_manager, "llava"),
    }


def main() -> None:
    parser = make_parser(__doc__, reports=False)
    cases_help = "how many random layouts, and the most faults in a kind of call"
    parser.add_argument("--cases", type=int, default=5000 if GPU else 50, help=cases_help)
    parser.add_argument("--requests", type=int, default=100_000 if GPU else 20, help="in each long life")
    parser.add_argument("--processes", type=int, default=12 if GPU else 1, help="that run the random layouts")
    args = parser.parse_args()
    for name, check in select_cases(all_checks(args), args.filter):
        summary = f" ({outcome})" if (outcome := check()) else ""
        console.print(f"passed on the {kvops.backend(DEVICE)} back end: {name}{summary}")
        torch.cuda.empty_cache()
    if not GPU:
        console.print("There is no GPU, so the checks ran small and nothing was replayed.")


if __name__ == "__main__":
    main()
