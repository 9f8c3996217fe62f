"""Whole jobs on kvops and, with --vllm, on vLLM, on real models' shapes with random weights.

Each engine has a process of its own for each model. "single" is milliseconds a token, and the rest seconds.
A model as it is trained runs on kvops alone. Stock `generate`'s times are projected, as in bench_batch.py.
A case's name is like "Qwen3-8B, group: LoRA".
"""

import multiprocessing
import random
import statistics
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
from bench_batch import SAMPLING, SHORT_SECONDS, stock_generate, timed, warm_up
from bench_engine import by_steps, in_a_batch, turns
from lib.harness import DEVICE, GPU, Row, bars, chosen, parser, report
from lib.models import EXPERTS_30B, HYBRID_4B, QWEN_06B, QWEN_8B, in_nf4, make_config, make_model, with_lora
from lib.vllm_peer import FLAG_HELP, Answer, Tokens, by_vllm
from lib.workloads import WORKLOADS, Workload, even, group
from transformers import ContinuousBatchingConfig, GenerationConfig

import kvops.hf

MODELS = (QWEN_06B, QWEN_8B, EXPERTS_30B, HYBRID_4B)
FIRST_CALL = "group, first call"
JOBS: dict[str, Callable[[random.Random, int], Workload]] = {
    FIRST_CALL: group,
    "single": partial(even, 1, 1024, 257),
    "group": group,
    **WORKLOADS,
    "short": partial(even, 16, 200, 8),
    "long": partial(even, 64, 3900, 16),
}
TURNS, AUTOCAST = "turns", "fp32 under autocast"
TRAINED: dict[str, tuple[Callable[[Any], Any], list[str]]] = {
    "LoRA": (with_lora, [QWEN_06B, QWEN_8B]),
    AUTOCAST: (torch.nn.Module.float, [QWEN_06B]),
    "NF4": (in_nf4, [QWEN_8B]),
    "NF4 and LoRA": (lambda model: with_lora(in_nf4(model)), [QWEN_8B]),
}
TRAINED_JOBS = ("single", "group", "rollouts")
STOCK, STOCK_JOBS = "stock generate", ("group", "rollouts", "fewshot")
VLLM_CACHE_BYTES = 30 << 30


def by_kvops(model: Any) -> Answer:
    """One prompt goes through `generate`, and more through `generate_batch`."""

    def answer(prompts: Tokens, lengths: list[int]) -> Tokens:
        if len(prompts) > 1:
            return in_a_batch(model)(prompts, lengths)
        ids = torch.tensor(prompts, device=DEVICE)
        options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": lengths[0], **SAMPLING}
        return kvops.hf.generate(model, ids, **options)[:, ids.shape[1] :].tolist()

    return answer


def seconds_for(answer: Answer, work: Workload, vocab: int, draw: random.Random) -> float:
    """The ids move, so that no prefix is left from a run before."""
    shift = draw.randrange(vocab)
    prompts = [[(token + shift) % vocab for token in prompt] for prompt in work.prompts]
    seconds, answers = timed(partial(answer, prompts, work.new_tokens))
    assert [len(each) for each in answers] == work.new_tokens
    return seconds


def by_transformers(model: Any) -> Answer:
    """Its own `generate_batch`, which takes one length for all."""

    def answer(prompts: Tokens, lengths: list[int]) -> Tokens:
        config = GenerationConfig(**SAMPLING, eos_token_id=-1, max_new_tokens=lengths[0])
        sizes = ContinuousBatchingConfig(**{} if GPU else {"num_blocks": 64, "max_batch_tokens": 256})
        outputs = model.generate_batch(prompts, config, continuous_batching_config=sizes, progress_bar=False)
        return [output.generated_tokens for output in outputs.values()]

    return answer


def figure_of(job: str, answer: Answer, model: Any, vocab: int, draw: random.Random) -> float:
    """`model` is the one that kvops runs, or None for a peer."""
    if job == TURNS:
        answer = by_steps(model) if model else answer
        return [turns(answer, vocab, draw) for _ in range(2)][-1]
    work, measure = JOBS[job](random.Random(0), vocab), partial(seconds_for, answer, vocab=vocab, draw=draw)
    if job == FIRST_CALL:
        return measure(work)
    if model and len(work.prompts) > 1:
        warm_up(model, work)  # and checks the answers
    else:
        measure(work._replace(new_tokens=[4] * len(work.prompts)))

    def figure() -> float:
        if job != "single":
            return measure(work)
        return 1000 * (measure(work) - measure(work._replace(new_tokens=[1]))) / (work.new_tokens[0] - 1)

    first = figure()
    return statistics.median([first, figure(), figure()]) if GPU and first < SHORT_SECONDS else first


def run(engine: str, name: str, jobs: list[str]) -> dict[str, float]:
    make_model.cache_clear()  # a trained one is changed in place
    config, draw, model = make_config(name), random.Random(1), None
    if engine == STOCK:
        works = {job: JOBS[job](random.Random(0), config.vocab_size) for job in jobs}
        return {job: stock_generate(make_model(name), work, name)["s"] for job, work in works.items()}
    if engine == "vLLM":
        answer = by_vllm(config, VLLM_CACHE_BYTES)
    elif engine == "transformers":
        answer = by_transformers(make_model(name))
    else:
        model = TRAINED[engine][0](make_model(name)) if engine in TRAINED else make_model(name)
        answer = by_kvops(model)
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=engine == AUTOCAST):
        return {job: figure_of(job, answer, model, config.vocab_size, draw) for job in jobs}


def plot(rows: list[Row], figure: Any) -> None:
    """Each job beside vLLM, or where that did not run, beside kvops."""
    base = "vLLM" if any("vLLM" in row for row in rows) else "kvops"
    rows = [row for row in rows if base in row and FIRST_CALL not in row["case"]]
    label = f"time, as a multiple of {base}'s (stock's is projected)"
    axes = bars(figure, rows, ["kvops", STOCK], label, lambda row, engine: row[engine] / row[base])
    axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--vllm", action="store_true", help=FLAG_HELP)
    args, jobs_of, rows = options.parse_args(), defaultdict(list), defaultdict[str, Row](dict)
    plain = ["kvops", *["vLLM"] * args.vllm]
    cases = [(x, name, job) for name in MODELS for job in [*JOBS, TURNS] for x in plain]
    cases += [(x, name, job) for x, (_, names) in TRAINED.items() for name in names for job in TRAINED_JOBS]
    cases += [(STOCK, name, job) for name in (QWEN_06B, QWEN_8B) for job in STOCK_JOBS]
    cases += [("transformers", QWEN_06B, "group")]
    named = {f"{name}, {job}: {engine}": (engine, name, job) for engine, name, job in cases}
    for _, (engine, name, job) in chosen(named, args.filter):
        jobs_of[engine, name].append(job)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for (engine, name), jobs in jobs_of.items():
            figures = pool.submit(run, engine, name, jobs).result() if GPU else run(engine, name, jobs)
            for job, figure in figures.items():
                rows[f"{name}, {job}"] |= {"case": f"{name}, {job}", engine: figure}
    for row in rows.values():
        if {"kvops", "vLLM"} <= row.keys():
            row["x vLLM"] = row["kvops"] / row["vLLM"]
    report(args, {"whole jobs": (table := list(rows.values()))}, partial(plot, table))


if __name__ == "__main__":
    main()
