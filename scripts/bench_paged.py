"""Attention over pages beside the floor, and FlashInfer and its cascade where that is installed.

32 query heads, 8 KV heads, head_dim 128 and bf16, unless a case says otherwise. The floor reads each
distinct token once at 3.0 TB/s. Also: prefill beside cuDNN and `kvops.attention`; writing, copying
and merging beside vLLM and FlashInfer; and the host's time for a step.
"""

import random
import statistics
import time
from functools import partial
from typing import Any

import torch
from lib import page_moves
from lib.cli import BarChart, Row, make_parser, report, select_cases
from lib.dense_peers import HAS_FLASHINFER
from lib.harness import BYTES_PER_SECOND, FP8, GPU, randn, synchronize
from lib.paged_peers import DECODE_PEERS, FLASHINFER_PEERS, PREFILL_PEERS, BatchSpec, Request, time_peers

import kvops
from kvops.formats.codec import INT4

HOST_LAYERS, HOST_STEPS = 32, 128


def ragged(count: int, low: int, high: int) -> list[int]:
    """`count` seeded random lengths, from `low` to `high`."""
    rng = random.Random(0)
    return [rng.randint(low, high) for _ in range(count)]


def unshared(lengths: list[int], **options: Any) -> BatchSpec:
    """A decode step of sequences that share no tokens."""
    return BatchSpec([], [Request((), length) for length in lengths], **options)


def groups(count: int, size: int, shared: int, low: int, high: int) -> BatchSpec:
    """A decode step of `count` groups of `size` sequences, each with `low` to `high` tokens of its own.

    A group shares a prefix of `shared` tokens. Its members are never next to each other in the batch.
    """
    requests = [Request((i % count,), own) for i, own in enumerate(ragged(count * size, low, high))]
    return BatchSpec([shared] * count, requests)


def prompts(lengths: list[int], cached: int = 0) -> BatchSpec:
    """A prefill of prompts of these lengths, each after `cached` tokens of its own."""
    return BatchSpec([], [Request((), cached + length, length) for length in lengths])


NESTED = BatchSpec(
    [2048] + [1024] * 16, [Request((0, 1 + i % 16), own) for i, own in enumerate(ragged(128, 64, 400))]
)
DECODE = {
    "64 x 2048": unshared([2048] * 64),
    "256 of 100 to 2048": unshared(ragged(256, 100, 2048)),
    "one of 32768, 63 of 512": unshared([512] * 40 + [32768] + [512] * 23),
    "32 groups of 8, 1024 shared, 64 to 400 own": groups(32, 8, 1024, 64, 400),
    "1 group of 256, 2048 shared, 32 to 200 own": groups(1, 256, 2048, 32, 200),
    "4 groups of 16, 16384 shared, 64 to 400 own": groups(4, 16, 16384, 64, 400),
    "64 groups of 3, 2048 shared, 64 to 400 own": groups(64, 3, 2048, 64, 400),
    "5 groups of 24, 8192 shared, 64 to 400 own": groups(5, 24, 8192, 64, 400),
    "2048 shared, then 16 groups of 8 with 1024": NESTED,
    "8 x 16384": unshared([16384] * 8),
    "1024 of 16 to 256": unshared(ragged(1024, 16, 256)),
    "8 x 1024": unshared([1024] * 8),
    "28/4 heads, 256 of 100 to 2048": unshared(ragged(256, 100, 2048), heads=(28, 4)),
    "32/32 heads x 64, 64 of 100 to 2048": unshared(ragged(64, 100, 2048), heads=(32, 32), head_dim=64),
    "fp8, 64 x 2048": unshared([2048] * 64, dtype=FP8),
    "fp8, 256 of 100 to 2048": unshared(ragged(256, 100, 2048), dtype=FP8),
    "int8, 64 x 2048": unshared([2048] * 64, dtype=torch.int8),
    "int8, 256 of 100 to 2048": unshared(ragged(256, 100, 2048), dtype=torch.int8),
    "int4, 64 x 2048": unshared([2048] * 64, dtype=INT4),
    "int4, 256 of 100 to 2048": unshared(ragged(256, 100, 2048), dtype=INT4),
    "int4, 32 groups of 8, 1024 shared, 64 to 400 own": groups(32, 8, 1024, 64, 400)._replace(dtype=INT4),
    "int4, 8 x 1024": unshared([1024] * 8, dtype=INT4),
}
for prefix, dtype in {"": torch.bfloat16, "int8, ": torch.int8, "int4, ": INT4}.items():
    DECODE[f"{prefix}16 x 16384"] = unshared([16384] * 16, dtype=dtype)
    DECODE[f"{prefix}16 x 16384, 7 drafts"] = BatchSpec([], [Request((), 16384, 8)] * 16, dtype=dtype)
PREFILL = {
    **{
        f"prefill {count} x {length}, head_dim {dim}": prompts([length] * count)._replace(head_dim=dim)
        for dim in (128, 64, 256)
        for count, length in ((16, 1024), (4, 4096), (1, 32768))
    },
    "prefill 16 of 100 to 2048": prompts(ragged(16, 100, 2048)),
    "prefill 64 of 32 to 512": prompts(ragged(64, 32, 512)),
    "prefill 16 of 100 to 1024, after 2048": prompts(ragged(16, 100, 1024), 2048),
    "prefill 8 x 512, after 8192": prompts([512] * 8, 8192),
}
# The number of sequences, how many share each prompt, and the layers' repeating pattern of windows.
HOST: dict[str, tuple[int, int, list[int | None]]] = {
    "step of 256": (256, 1, [None]),
    "step of 2560": (2560, 1, [None]),
    "step of 256 in groups of 8": (256, 8, [None]),
    "step of 2560 in groups of 8": (2560, 8, [None]),
    "step of 256 in groups of 8, every other layer windowed": (256, 8, [None, 512]),
}


def time_decode(spec: BatchSpec) -> Row:
    """Microseconds for each peer's decode attention, beside the floor."""
    peers = DECODE_PEERS | (FLASHINFER_PEERS if HAS_FLASHINFER else {})
    row = {"floor": 1e6 * spec.nbytes / BYTES_PER_SECOND} | time_peers(spec, peers)
    return row | {"x floor": row["PagedCache"] / row["floor"], "TB/s": spec.nbytes / row["PagedCache"] / 1e6}


def time_prefill(spec: BatchSpec) -> Row:
    """Microseconds for each peer's prefill, and the slower paged time as a multiple of cuDNN's."""
    row = time_peers(spec, PREFILL_PEERS)
    return row | (
        {"x cuDNN": max(row["PagedCache"], row["paged_attention"]) / row["cuDNN"]} if "cuDNN" in row else {}
    )


def time_host(count: int, group: int, windows: list[int | None]) -> Row:
    """The host's milliseconds to enter and leave `cache.step`, for `count` sequences in groups of `group`."""
    count, layers, steps = (count, HOST_LAYERS, HOST_STEPS) if GPU else (2 * group, 2, 2)
    cache = kvops.PagedCache(layers, window=windows * (layers // len(windows)))

    def step(sequences: list[Any], counts: Any) -> float:
        """Runs a step, and times its bookkeeping. The appends count as the model's time, and are left out."""
        start = time.perf_counter()
        with cache.step(sequences, counts):
            entered = time.perf_counter()
            x = randn(1, 1, len(cache.positions), 128)
            for layer in range(layers):
                cache.append(layer, x, x)
            appended = time.perf_counter()
        return (entered - start + time.perf_counter() - appended) * 1e3

    parents = [cache.sequence() for _ in range(count // group)]
    step(parents, ragged(len(parents), *((100, 1024) if GPU else (10, 70))))
    sequences = [parent.fork() for _ in range(group) for parent in parents]
    del parents
    step(sequences, 1)
    synchronize()
    times = [step(sequences, 1) for _ in range(steps)]
    return {"median": statistics.median(times), "mean": statistics.mean(times), "worst": max(times)}


def main() -> None:
    args = make_parser(__doc__).parse_args()
    decode, prefill, moves, host = list[Row](), list[Row](), list[Row](), list[Row]()
    cases = {name: (decode, partial(time_decode, spec)) for name, spec in DECODE.items()}
    cases |= {name: (prefill, partial(time_prefill, spec)) for name, spec in PREFILL.items()}
    cases |= {name: (moves, partial(case)) for name, case in page_moves.cases().items()}
    cases |= {name: (host, partial(time_host, *case)) for name, case in HOST.items()}
    for name, (rows, measure) in select_cases(cases, args.filter):
        rows.append({"case": name} | measure())
    tables = {"decode, microseconds": decode, "prefill, microseconds": prefill}
    tables |= {"writes, copies and merges, microseconds": moves, "host, milliseconds": host}
    peers = ["PagedCache", "paged_attention", "FlashInfer", "cascade"]
    label = "time, as a multiple of the floor"
    report(args, tables, BarChart(decode, peers, label, lambda row, peer: row[peer] / row["floor"]))


if __name__ == "__main__":
    main()
