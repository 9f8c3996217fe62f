"""Where the GPU's time goes in bench_jobs.py's calls, by kind of kernel. It needs a GPU.

A "decode" case is one step of kvops.hf.generate. The other cases are whole jobs, beside their floors' parts.
"""

from collections.abc import Callable
from functools import partial
from itertools import product

from bench_jobs import DECODE, DENSE
from lib.batch_jobs import warm_up_and_check
from lib.cli import BarChart, Row, make_parser, report, select_cases
from lib.decode_latency import METHODS, Shape
from lib.engines import Generate, via_generate_batch, via_ragged_generate
from lib.generate_calls import GREEDY
from lib.harness import GPU, free_memory, median_if_short, timed
from lib.models import Model, cached_model
from lib.profiling import Kernel, first_match, seconds_by_part, trace_kernels
from lib.workloads import make_workload

# The parts of a replayed CUDA graph, each with a regular expression for its kernels' names.
REPLAYED = {
    "matrix products": "gemm|gemv|nvjet|cutlass|splitK|^(project|multiply)$",
    "attend": "^attend$",
    "narrow spans": "^attend_narrow$",
    "wide spans": "^attend_wide$",
    "plan and merge": "^(plan|merge|merge_spans)$",
    "append": "^append(_to_pages)?$",
    "fused layers": "^(rms_norm|gated_norm|rope|gated|top_k|route)$",
    "other kernels": "",
}
# Only a step with a prefill runs the model outside a graph, so the model's eager kernels are the prompts'.
EAGER = {"prompts": "|".join(filter(None, REPLAYED.values())), "sampling and other eager kernels": ""}
KERNEL_PARTS, HOST = [*EAGER, *REPLAYED], "host"
ENTRY_POINTS: dict[str, Callable[[Model], Generate]] = {
    "generate_batch": partial(via_generate_batch, seed=0),
    "generate": via_ragged_generate,
}


def part_of(kernel: Kernel) -> str:
    """The row of the table that a kernel's time is charged to."""
    return first_match(EAGER if kernel.replay is None else REPLAYED, kernel)


def profile_job(model_name: str, job: str, entry_point: str) -> dict[str, float]:
    """Seconds by part for a job. The profiler slows the host, so HOST is a plain run less all the kernels."""
    model = cached_model(model_name)
    work = make_workload(job, model.config.vocab_size)
    warm_up_and_check(model, work)
    call = partial(ENTRY_POINTS[entry_point](model), work.prompts, work.new_tokens)
    total = median_if_short(lambda: timed(call)[0])
    seconds = seconds_by_part(trace_kernels(call), part_of, idle=HOST)
    parts = {part: seconds[part] for part in KERNEL_PARTS}
    floors = {f"floor: {part}": floor for part, floor in work.floors(model).items()}
    return parts | {HOST: total - sum(parts.values()), "total": total} | floors


def profile_decode_step(shape: Shape, variant: str) -> dict[str, float]:
    """Seconds by part for a mean decode step. HOST is the time for which the GPU idles between replays."""
    generate = METHODS[variant, "kvops"]
    call = partial(generate, cached_model(shape.model), **shape.inputs(), **GREEDY, max_new_tokens=12)
    call()
    kernels = trace_kernels(call)
    # From the end of the second replay, by when the host runs ahead of the GPU, to the end of the last.
    ends = sorted({x.replay: i for i, x in enumerate(kernels) if x.replay is not None}.values())[1:]
    seconds = seconds_by_part(kernels[ends[0] : ends[-1] + 1], part_of, idle=HOST)
    parts = {part: seconds[part] / (len(ends) - 1) for part in (*KERNEL_PARTS, HOST)}
    return parts | {"total": sum(parts.values())}


def main() -> None:
    args = make_parser(__doc__).parse_args()
    if not GPU:
        raise SystemExit("There is no GPU to profile.")
    jobs = product(DENSE, ("mixed", "rollouts", "fewshot"), ENTRY_POINTS)
    cases = {"{}, {}: {}".format(*job): partial(profile_job, *job) for job in jobs}
    steps = [(shape, variant) for shape in DECODE if not shape.padded for variant in DECODE[shape]]
    cases |= {"decode, {}, {}".format(*step): partial(profile_decode_step, *step) for step in steps}
    rows: list[Row] = []
    for name, profile in select_cases(cases, args.filter):
        rows.append({"case": name} | {part: 1000 * seconds for part, seconds in profile().items()})
        free_memory()
    parts = list(rows[0])[1:]
    by_part = [{"part": part} | {row["case"]: row.get(part, "") for row in rows} for part in parts]
    report(args, {"milliseconds": by_part}, BarChart(rows, [*KERNEL_PARTS, HOST], "milliseconds"))


if __name__ == "__main__":
    main()
