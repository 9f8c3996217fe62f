"""Where the time goes in bench_batch's whole calls, beside the parts of their floors. It needs a GPU.

The profiler slows the host, so "host" is the time of a call without it, less that of all the kernels.
"""

import gc
import random
from itertools import product
from typing import Any

import torch
from bench_batch import batch_call, padded_call, typical, warm_up
from lib.harness import GPU, Row, bars, chosen, parser, report
from lib.models import QWEN_06B, QWEN_8B, make_model
from lib.profiling import FUSED_LAYERS, MATRIX_PRODUCTS, Kernel, divide, first_match, kernels_of
from lib.workloads import WORKLOADS

REPLAYED = {
    "matrix products": MATRIX_PRODUCTS,
    "narrow spans": "^attend_narrow$",
    "wide spans": "^attend_wide$",
    "plan and merge": "^(plan|merge_spans)$",
    "append": "^append_to_pages$",
    "fused layers": FUSED_LAYERS,
    "other kernels": "",
}
# Only a pass with a prompt in it runs the model outside a graph.
EAGER = {
    "prompts": "|".join(filter(None, REPLAYED.values())),
    "sampling and other eager kernels": "",
}
HOST = "host"
CALLS = {"generate_batch": batch_call, "generate": padded_call}


def part_of(kernel: Kernel) -> str:
    return first_match(EAGER if kernel.replay is None else REPLAYED, kernel)


def measure(name: str, kind: str, method: str) -> Row:
    model = make_model(name)
    work = WORKLOADS[kind](random.Random(0), model.config.vocab_size)
    warm_up(model, work)
    call = CALLS[method](model, work)
    whole, seconds = typical(call)[0], divide(kernels_of(call), part_of, idle=HOST)
    parts = {part: seconds[part] for part in (*EAGER, *REPLAYED)}
    parts |= {HOST: whole - sum(parts.values()), "call": whole}
    parts |= {f"floor: {part}": floor for part, floor in work.floors(model).items()}
    return {part: 1000.0 * each for part, each in parts.items()}


def main() -> None:
    args, rows = parser(__doc__).parse_args(), list[Row]()
    if not GPU:
        raise SystemExit("There is no GPU to profile.")
    cases = {"{}, {}: {}".format(*case): case for case in product((QWEN_06B, QWEN_8B), WORKLOADS, CALLS)}
    for label, case in chosen(cases, args.filter):
        rows.append({"case": label, **measure(*case)})
        gc.collect()
        torch.cuda.empty_cache()

    def plot(figure: Any) -> None:
        bars(figure, rows, [*EAGER, *REPLAYED, HOST], "ms a call", lambda row, part: row[part])

    by_part = [{"part": part} | {row["case"]: row[part] for row in rows} for part in list(rows[0])[1:]]
    report(args, {"ms a call": by_part}, plot)


if __name__ == "__main__":
    main()
