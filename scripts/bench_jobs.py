"""Whole jobs on kvops and, with --vllm, on vLLM, on real models' shapes with random weights.

Each engine has a process of its own for each model. "single" is milliseconds a token, and the rest seconds.
"""

import multiprocessing
import random
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
from batch_workloads import WORKLOADS, Workload, even, group
from bench_batch import SAMPLING, timed, warm_up
from bench_engine import in_a_batch
from harness import DEVICE, GPU, Row, bars, chosen, parser, report
from models import EXPERTS_30B, HYBRID_4B, QWEN_06B, QWEN_8B, make_config, make_model
from vllm_peer import FLAG_HELP, Answer, Tokens, by_vllm

import kvops.hf

FIRST_CALL = "group, first call"
JOBS: dict[str, Callable[[random.Random, int], Workload]] = {
    FIRST_CALL: group,
    "single": partial(even, 1, 1024, 257),
    "group": group,
    **WORKLOADS,
    "short": partial(even, 16, 200, 8),
    "long": partial(even, 64, 3900, 16),
}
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


def run(engine: str, name: str, jobs: list[str]) -> dict[str, float]:
    vocab, draw, figures = make_config(name).vocab_size, random.Random(1), {}
    answer = by_kvops(make_model(name)) if engine == "kvops" else by_vllm(make_config(name), VLLM_CACHE_BYTES)
    measure = partial(seconds_for, answer, vocab=vocab, draw=draw)
    for job in jobs:
        work = JOBS[job](random.Random(0), vocab)
        if job != FIRST_CALL:
            if engine == "kvops" and len(work.prompts) > 1:
                warm_up(make_model(name), work)  # and checks the answers
            else:
                measure(work._replace(new_tokens=[4] * len(work.prompts)))
        figures[job] = measure(work)
        if job == "single":
            figures[job] = (
                1000 * (figures[job] - measure(work._replace(new_tokens=[1]))) / (work.new_tokens[0] - 1)
            )
    return figures


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--vllm", action="store_true", help=FLAG_HELP)
    args, jobs_of, rows = options.parse_args(), defaultdict(list), list[Row]()
    cases = {
        f"{name}, {job}": (name, job) for name in (QWEN_06B, QWEN_8B, EXPERTS_30B, HYBRID_4B) for job in JOBS
    }
    for _, (name, job) in chosen(cases, args.filter):
        jobs_of[name].append(job)
    engines = ["kvops", *["vLLM"] * args.vllm]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, jobs in jobs_of.items():
            figures = {
                x: pool.submit(run, x, name, jobs).result() if GPU else run(x, name, jobs) for x in engines
            }
            for job in jobs:
                row: Row = {"case": f"{name}, {job}", **{x: figures[x][job] for x in engines}}
                rows.append(row | ({"x vLLM": row["kvops"] / row["vLLM"]} if args.vllm else {}))

    def plot(figure: Any) -> None:
        bars(figure, rows, engines, "seconds, or for one stream ms a token", lambda row, engine: row[engine])

    report(args, {"whole jobs": rows}, plot)


if __name__ == "__main__":
    main()
