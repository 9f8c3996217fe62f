"""Whole calls on kvops, stock transformers and, with --vllm, vLLM, on real shapes with random weights.

Useful values of --filter:
  Qwen      jobs with many requests, on each engine. A case's name is like "Qwen3-8B, group: LoRA"
  ^drafts   the gain of drafts on a widened SmolLM2's real text, and their cost where steps are short
  ^entry    turns and rollouts on Qwen3-0.6B, through each of kvops' entry points
  ^first    a job's first run on Qwen3-0.6B beside its second, after a short call and with no kernel compiled
  ^host     rereading documents from host memory, jobs that do not need it, and a file of prefixes
  ^decoder  scripts/decoder.py beside the engine
  ^scoring  a five-shot task, and the memory to score a long text
  ^schema   a decode step with a JSON schema on every request
  ^calls    64 new tokens from generate with beams, drafts, a cached prefix, or another architecture
  ^images   rollouts from prompts with an image
  ^decode,  generate's time for a token, beside its floor, DynamicCache and the compiled StaticCache

For --vllm, set VLLM_ENABLE_V1_MULTIPROCESSING=0, and without FlashInfer VLLM_USE_FLASHINFER_SAMPLER=0.
Random weights cannot time drafts, so all but ^drafts runs with drafts=False.
Stock generate runs a job with many requests for a few seconds, and its time is projected from those.
"""

import multiprocessing
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from lib import batch_jobs, drafts, engines, generate_calls, host_jobs, models, scoring
from lib.batch_jobs import AUTOCAST, FIRST_CALL, KV_DTYPES, TURNS
from lib.cli import BarChart, Row, make_parser, report, select_cases
from lib.decode_latency import METHODS, Shape, measure_decode
from lib.drafts import NO_DRAFTS, TEXT_JOBS, VLLM_DRAFTS
from lib.engines import STOCK, Generate, Results
from lib.generate_calls import PROMPT_TOKENS, Call, questions_after_prefix, random_prompts, repeating_prompt
from lib.harness import GPU
from lib.models import EXPERTS_30B, HYBRID_4B, QWEN_06B, QWEN_8B, Model
from lib.workloads import WORKLOADS

DENSE, TRAINING_JOBS = [QWEN_06B, QWEN_8B], ["single", "group", "rollouts"]
# Every combination of a line's models, jobs and engines is a case.
JOBS = [
    ([*DENSE, EXPERTS_30B, HYBRID_4B], [FIRST_CALL, *WORKLOADS, TURNS], ["kvops", "vLLM"]),
    (DENSE, ["deep", "mixed", "rollouts", "long"], list(KV_DTYPES)),
    (DENSE, TRAINING_JOBS, ["LoRA"]),
    ([QWEN_06B], TRAINING_JOBS, [AUTOCAST]),
    ([QWEN_8B], TRAINING_JOBS, ["NF4", "NF4 and LoRA"]),
    (DENSE, ["group", "rollouts", "fewshot"], [STOCK]),
    ([QWEN_06B], ["group"], ["transformers"]),
]
ENTRY_POINTS: dict[tuple[str, str], Callable[[Model], Generate]] = {
    ("generate_batch", "rollouts"): engines.via_generate_batch,
    ("generate_batch with cache=", TURNS): engines.via_cached_generate_batch,
    ("generate, enabled with cache=", TURNS): engines.via_enabled_generate,
    ("options by request", "rollouts"): engines.via_varied_requests,
    ("Engine.step", TURNS): engines.via_engine_steps,
    ("Engine.step", "rollouts"): engines.via_engine_steps,
    ("manager", "rollouts"): engines.via_manager,
    ("top-k and top-p", "rollouts"): partial(engines.via_generate_batch, top_k=50, top_p=0.9),
    ("padded generate", "rollouts"): engines.via_ragged_generate,
}
*CHATS, ROWS_32, ROWS_128 = TEXT_JOBS
TEXT_JOBS_BY_WIDTH = {8: [*CHATS, ROWS_32], 2: [ROWS_128], 1: [*CHATS, ROWS_32]}  # SmolLM2, so many times
LOOKUP, RETURN_DICT = {"prompt_lookup_num_tokens": 10}, {"return_dict_in_generate": True}
CALLS = {
    "greedy": Call(),
    "4 beams": Call(make_options=lambda: {"num_beams": 4}),
    "4 beams, with their scores": Call(make_options=lambda: {"num_beams": 4} | RETURN_DICT),
    "prompt lookup": Call(make_options=LOOKUP.copy),
    "an assistant": Call(make_options=lambda: {"assistant_model": models.make_model(models.DRAFT)}),
    "32 questions after a prefix": Call(make_inputs=questions_after_prefix, prefix_is_cached=True),
    # The last case on this model, whose weights it edits.
    "prompt lookup, on a text that repeats": Call(make_inputs=repeating_prompt, make_options=LOOKUP.copy),
    "latent attention": Call(models.LATENT),
}
for dtype, batch in product(("bfloat16", "float16", "float32"), (1, 32)):
    prompts = partial(random_prompts, rows=batch, tokens=PROMPT_TOKENS // 8)
    experts = Call(models.EXPERTS, prompts, RETURN_DICT.copy, getattr(torch, dtype))
    CALLS[f"experts, {batch} x 128, {dtype}"] = experts
SIZES = [(1, 1024), (1, 32768), (8, 8192), (32, 4096)]  # batch and context
# Each shape, and the variants of METHODS that run on it.
DECODE = {
    **{Shape(*size, padded): ["plain"] for size in SIZES for padded in (False, True)},
    **{Shape(*size): ["plain", "not fused", "compiled"] for size in [(1, 1024), (8, 8192)] if GPU},
    Shape(1, 1024, model=QWEN_06B): ["plain", "not fused", "a marked hook"],
    Shape(8, 256, padded=True, model=models.LORA_1B): ["plain", "not fused"],
}


class Case(NamedTuple):
    row: str  # the label of its rows in the table
    engine: str
    process: str  # cases with the same value run in one process, in order, and share its model and warm-ups
    measure: Callable[[], Results]


def all_cases() -> Iterator[Case]:
    """Every case of the tables above, and those that stand alone."""
    for line in JOBS:
        for model, job, engine in product(*line):
            measure = partial(batch_jobs.measure_job, model, job, engine)
            yield Case(f"{model}, {job}", engine, f"{engine} on {model}", measure)
    for times, jobs in TEXT_JOBS_BY_WIDTH.items():
        for job in jobs:
            row = f"drafts, SmolLM2 x {times}, {job}"
            yield Case(row, "kvops", f"drafts x {times}", partial(drafts.measure_text_job, times, job))
            for engine in ("vLLM", VLLM_DRAFTS) if times == 8 and job in CHATS else ():
                measure = partial(drafts.measure_text_job_on_vllm, times, job, engine)
                yield Case(row, engine, f"text on {engine}", measure)
    for job in WORKLOADS:
        measure = partial(drafts.measure_on_noise, QWEN_06B, job)
        yield Case(f"drafts, random 0.6B, {job}", "kvops", "drafts on noise", measure)
    yield Case("drafts, a hybrid's check", "kvops", "check", partial(drafts.measure_check, HYBRID_4B))
    for job in WORKLOADS:
        yield Case(f"first run, {job}", "kvops", f"first {job}", partial(batch_jobs.measure_first_run, job))
    for model, engine in product(DENSE, ("kvops", host_jobs.NO_HOST, host_jobs.OFFLOADING)):
        measure = partial(host_jobs.measure_reread, model, engine)
        yield Case(f"host, {model}, reread", engine, f"reread on {engine}, {model}", measure)
    for job in ("group", "rollouts", "long"):
        yield Case(f"host, {job}", "kvops", "fitting", partial(host_jobs.measure_fitting, job))
    yield Case("host, a file", "kvops", "file", host_jobs.measure_file)
    yield Case("decoder, single", "kvops", "decoder", batch_jobs.measure_short_decoder)
    for (name, job), entry_point in ENTRY_POINTS.items():
        measure = partial(batch_jobs.measure_entry_point, job, entry_point)
        yield Case(f"entry, {name} ({job})", "kvops", "entry", measure)
    yield Case("entry, end tokens (rollouts)", "kvops", "entry", batch_jobs.measure_end_tokens)
    yield Case("entry, as completed (rollouts)", "kvops", "entry", batch_jobs.measure_page_memory)
    for engine in ("kvops", "transformers", "vLLM"):
        measure = partial(scoring.measure_scoring, engine)
        yield Case("scoring, five shots", engine, f"scoring on {engine}", measure)
    yield Case("scoring, a long text", "kvops", "long text", scoring.measure_scoring_memory)
    yield Case("schema on every request", "kvops", "schema", scoring.measure_schema)
    for name, call in CALLS.items():
        yield Case(f"calls, {name}", "kvops and stock", "calls", partial(generate_calls.measure_call, call))
    yield Case("images in 8 prompts", "kvops and stock", "images", generate_calls.measure_images)
    for shape, (variant, engine) in product(DECODE, METHODS):
        if variant in DECODE[shape]:
            measure = partial(measure_decode, shape, variant, engine)
            yield Case(f"decode, {shape}, {variant}", engine, "decode", measure)


CASES = {f"{case.row}: {case.engine}": case for case in all_cases()}


def run_cases(names: list[str]) -> list[Results]:
    """What a worker process runs. It is sent the cases' names, since a case cannot be pickled.

    Each case's figures are shown at once, so that a later failure does not lose them.
    """
    measured = []
    for name in names:
        measured.append(CASES[name].measure())
        print(name, measured[-1], file=sys.stderr)
    return measured


def make_chart(rows: list[Row]) -> BarChart:
    """kvops' time as a multiple of vLLM's, or of stock's if vLLM did not run."""
    base = "vLLM" if any("vLLM" in row for row in rows) else STOCK
    times = [row for row in rows if row["unit"] in ("s", "ms", "ms a token")]
    shown = [row for row in times if base in row and FIRST_CALL not in row["case"]]
    label = f"time, as a multiple of {base}'s"
    return BarChart(shown, ["kvops"], label, lambda row, peer: row[peer] / row[base], dashed_line=1)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--vllm", action="store_true", help="also run vLLM")
    args = parser.parse_args()
    available = {name: case for name, case in CASES.items() if "vLLM" not in case.engine or args.vllm}
    by_process = defaultdict(list)
    for name, case in select_cases(available, args.filter):
        by_process[case.process].append(name)

    table: dict[tuple[str, str], Row] = {}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for names in by_process.values():
            measured = pool.submit(run_cases, names).result() if GPU else run_cases(names)
            for name, results in zip(names, measured, strict=True):
                label = CASES[name].row
                for unit, figures in results.items():
                    table.setdefault((label, unit), {"case": label, "unit": unit}).update(figures)

    rows = list(table.values())
    for row in rows:
        if "kvops" in row and "vLLM" in row:
            row["x vLLM"] = row["kvops"] / row["vLLM"]
        if NO_DRAFTS in row:
            row[f"x {NO_DRAFTS}"] = row["kvops"] / row[NO_DRAFTS]
        if row.get("kvops") and STOCK in row:
            row["stock / kvops"] = row[STOCK] / row["kvops"]
    report(args, {"whole jobs": rows}, make_chart(rows))


if __name__ == "__main__":
    main()
