"""Where the GPU's time goes in a step of kvops.hf.generate, on bench_decode's models. It needs a GPU.

A kernel is charged from the end of the one before to its own end, so the parts add up to the step.
"""

import itertools
import re
from collections import Counter
from functools import partial
from typing import Any

import torch
from bench_decode import Case, all_cases, make_call
from harness import GPU, Row, bars, chosen, parser, report

PARTS = {
    "matrix products": "gemm|gemv|nvjet|cutlass|splitK",
    "append": "^append$",
    "attend": "^attend$",
    "merge": "^merge$",
    "fused layers": "^(rms_norm|rope|gated)$",
    "other kernels": "",
}
LOOP = "between replays"
NEW_TOKENS = 12


def measure(name: str, case: Case) -> Row:
    generate = partial(make_call(case), max_new_tokens=NEW_TOKENS)
    generate()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        generate()
    events = profile.events()
    replays = {event.id for event in events if event.name == "cudaGraphLaunch"}
    kernels = sorted((x for x in events if x.device_type.name == "CUDA"), key=lambda x: x.time_range.end)

    # From the end of the second replay, by when the loop runs ahead, to the end of the last.
    ends = sorted({x.id: i for i, x in enumerate(kernels) if x.id in replays}.values())[1:]
    times: Counter[str] = Counter()
    for before, kernel in itertools.pairwise(kernels[ends[0] : ends[-1] + 1]):
        part = next(part for part, pattern in PARTS.items() if re.search(pattern, kernel.name))
        times[part if kernel.id in replays else LOOP] += kernel.time_range.end - before.time_range.end
    parts = {part: times[part] / 1000 / (len(ends) - 1) for part in (*PARTS, LOOP)}
    return {"case": name, **parts, "step": sum(parts.values())}


def main() -> None:
    args = parser(__doc__).parse_args()
    if not GPU:
        raise SystemExit("There is no GPU to profile.")
    ours = {name: case for name, case in all_cases().items() if "kvops" in case.method and not case.padded}
    rows = [measure(name, case) for name, case in chosen(ours, args.filter)]

    def plot(figure: Any) -> None:
        bars(figure, rows, [*PARTS, LOOP], "ms a step", lambda row, part: row[part])

    report(args, {"ms a step": rows}, plot)


if __name__ == "__main__":
    main()
