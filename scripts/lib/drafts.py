"""bench_jobs.py's measurements of drafts: their gain on real text, and their cost where they gain nothing."""

import statistics
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch

import kvops.hf
from kvops.hf.engine.drafts.costs import graph_size
from lib import batch_jobs, engines, models, real_text
from lib.engines import Results, Tokens
from lib.harness import GPU, free_memory, medians_in_turns, timed
from lib.real_text import TextJob
from lib.vllm_peer import vllm_on_text
from lib.workloads import make_workload

TEXT_JOBS: dict[str, Callable[[], TextJob]] = {
    "repeat": real_text.repeat,
    "arithmetic": real_text.arithmetic,
    "functions at 0.6": partial(real_text.functions, 0.6),
    "functions at 1.0": partial(real_text.functions, 1.0),
    "stories": real_text.stories,
    "32 long rows": partial(real_text.long_source, 32),
    "128 long rows": partial(real_text.long_source, 128),
}
NO_DRAFTS, VLLM_DRAFTS, TOKENS_A_SECOND = "drafts=False", "vLLM with drafts", "tokens a second"
CHECKED_ROWS, CHECKED_DRAFTS, CHECKS = 16, 4, 45 if GPU else 1
MIN_SECONDS = 0.9  # a shorter call is repeated, with drafts and without in turns, and its median counts

_widened = lru_cache(maxsize=1)(models.widened_smollm2)


def _options(job: TextJob) -> dict[str, Any]:
    sampling = {"do_sample": True, "temperature": job.temperature, "top_k": 0} if job.temperature else {}
    return sampling | ({"eos_token_id": []} if job.is_prefilled else {})


def _check(model: models.Model, prompts: Tokens, **options: Any) -> None:
    """Fails unless an answer with drafts has the log-probabilities that a plain forward pass gives it."""
    output = kvops.hf.generate_batch(model, prompts, return_logprobs="raw", **options)["req_0"]
    answer = output.generated_tokens
    logprobs = models.stock_logits(model, output.prompt_ids, answer).log_softmax(1)[
        range(len(answer)), answer
    ]
    assert (torch.tensor(output.logprobs) - logprobs.cpu()).abs().mean() < 0.1, "drafts changed the answer"


def measure_text_job(times: int, name: str) -> Results:
    """A job on SmolLM2 widened so many `times`, with the default `drafts` and with none.

    In 16 bits the two would write other texts. So the run with no drafts, whose time does not depend on
    the text, is given the answers' lengths from the run with drafts.
    """
    model, job = _widened(times), TEXT_JOBS[name]()
    free_memory()
    options = _options(job)
    options["cache"] = kvops.hf.PagedCache(model) if job.is_prefilled else None
    calls = [[prompt for prompt in call for _ in range(job.samples)] for call in job.calls]

    def run(prompts: Tokens, seed: int) -> tuple[int, float, float]:
        """A call's tokens, and its seconds with drafts and without."""
        generate = partial(engines.generate_batch, model, prompts, seed=seed, **options)
        turns = list[tuple[float, float]]()
        while not turns or (GPU and sum(seconds for seconds, _ in turns) < MIN_SECONDS):
            seconds, answers = timed(partial(generate, job.new_tokens))
            lengths = list(map(len, answers))
            turns.append((seconds, timed(partial(generate, lengths, drafts=False, eos_token_id=[]))[0]))
        drafted, plain = map(statistics.median, zip(*turns, strict=True))
        return sum(lengths), drafted, plain

    # Other seeds warm up: they capture the graphs, and leave none of the timed answers in the cache.
    _check(model, calls[0], max_new_tokens=job.new_tokens, seed=len(calls), **options)
    run(calls[-1], len(calls) + 1)
    tokens, seconds, plain = map(sum, zip(*map(run, calls, range(len(calls))), strict=True))
    return {TOKENS_A_SECOND: {"kvops": tokens / seconds, NO_DRAFTS: tokens / plain}}


def measure_text_job_on_vllm(times: int, name: str, engine: str) -> Results:
    job, generate = TEXT_JOBS[name](), vllm_on_text(times, drafts=engine == VLLM_DRAFTS)
    generate(job.calls[-1], job._replace(new_tokens=16))
    runs = [timed(partial(generate, prompts, job)) for prompts in job.calls]
    tokens = sum(len(answer) for _, answers in runs for answer in answers)
    return {TOKENS_A_SECOND: {engine: tokens / sum(seconds for seconds, _ in runs)}}


@torch.no_grad()
def measure_check(model_name: str) -> Results:
    """A pass on CHECKED_ROWS rows, with CHECKED_DRAFTS drafts each that are all kept, and with none."""
    model = models.cached_model(model_name)
    with kvops.hf.Engine(model, drafts=False, max_new_tokens=2, eos_token_id=[]) as engine:
        for prompt in torch.randint(model.config.vocab_size, (CHECKED_ROWS, 512 if GPU else 9)).tolist():
            engine.add(prompt)
        engine.step()
        backend: Any = engine._backend
        running = backend.sequences()

        def milliseconds(count: int) -> float:
            ids = torch.zeros(count * len(running), dtype=torch.int64, device=model.device)
            step = [*running], [*running.values()], [count] * len(running), ids, int(graph_size(len(ids)))
            run = partial(backend._passes.decode_runs, *step)
            run(), run()
            return 1000 * timed(lambda: [len(run()) for _ in range(CHECKS)])[0] / CHECKS

        return {"ms a pass": {NO_DRAFTS: milliseconds(1), "kvops": milliseconds(1 + CHECKED_DRAFTS)}}


def measure_on_noise(model_name: str, job: str) -> Results:
    """A job on random weights, with the default `drafts` and with none, in turns."""
    model = models.cached_model(model_name)
    work = make_workload(job, vocab := model.config.vocab_size)
    peers = {name: engines.via_generate_batch(model, drafts=name == "kvops") for name in ("kvops", NO_DRAFTS)}
    runs = {name: partial(batch_jobs.time_workload, each, vocab, work) for name, each in peers.items()}
    times = medians_in_turns(runs, 3 * MIN_SECONDS)
    return {TOKENS_A_SECOND: {name: sum(work.new_tokens) / seconds for name, seconds in times.items()}}
