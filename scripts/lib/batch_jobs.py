"""bench_jobs.py's measurements of jobs with many requests: on each engine, and by each kvops entry point."""

import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import cache, lru_cache, partial
from itertools import pairwise
from typing import Any
from unittest import mock

import torch
from decoder import Decoder

import kvops.hf
from lib import engines, models
from lib.engines import ON_NOISE, SAMPLING, STOCK, Generate, Results, Tokens, left_padded
from lib.harness import DEVICE, GPU, free_memory, median_if_short, synchronize, timed
from lib.models import QWEN_06B, QWEN_8B, Model
from lib.vllm_peer import via_vllm
from lib.workloads import Workload, make_workload

# Two jobs that are not in WORKLOADS: a process's first call with no warm-up, and conversations.
FIRST_CALL, TURNS = "group, first call", "turns"
CONVERSATIONS, TURN_COUNT, FIRST_PROMPT, ANSWER, REPLY = (32, 6, 1024, 128, 256) if GPU else (2, 2, 40, 2, 4)
AUTOCAST = "fp32 under autocast"
# A model as it is trained, which runs on kvops alone: how to make each variant from the plain model.
TRAINING_VARIANTS: dict[str, Callable[[Model], Model]] = {
    "LoRA": models.with_lora,
    AUTOCAST: torch.nn.Module.float,
    "NF4": models.in_nf4,
    "NF4 and LoRA": lambda model: models.with_lora(models.in_nf4(model)),
}
KV_DTYPES = {"int8 pages": "int8", "int4 pages": "int4"}  # kvops with a quantized cache
# kvops runs a job through `generate_batch`, unless a user would call it another way.
KVOPS_ENTRY_POINTS = {"single": engines.via_generate, TURNS: engines.via_engine_steps}
STOCK_SECONDS = 4  # for how long stock `generate` runs before its time is projected
STOCK_BATCH_SIZE = {QWEN_06B: 128, QWEN_8B: 64}  # the most that fit

# One stream for the whole process, so that no run repeats an earlier run's prompts and hits its prefixes.
_rng = random.Random(1)


def warm_up_and_check(model: Model, work: Workload, **options: Any) -> None:
    """Captures a workload's graphs, and checks two answers' log-probabilities against the model's."""
    first, *_, last = kvops.hf.generate_batch(
        model, work.prompts, max_new_tokens=16, return_logprobs=True, **ON_NOISE | options
    ).values()
    # Random weights amplify rounding: on the 8B's shape 4 bits cost 0.4, and wrong keys over 1.
    tolerance = 0.7 if options.get("kv_dtype") == "int4" else 0.15
    for output in (first, last):
        answer = output.generated_tokens
        logits = models.stock_logits(model, output.prompt_ids, answer) / SAMPLING["temperature"]
        expected = logits.log_softmax(1)[range(len(answer)), answer]
        error = (torch.tensor(output.logprobs, device=DEVICE) - expected).abs().mean()
        assert error < tolerance * logits.std(), "kvops disagrees with the model"


def time_workload(generate: Generate, vocab: int, work: Workload) -> float:
    """Seconds to answer a workload. All token ids are shifted at random, so that no prefix is cached."""
    shift = _rng.randrange(vocab)
    prompts = [[(token + shift) % vocab for token in prompt] for prompt in work.prompts]
    seconds, answers = timed(partial(generate, prompts, work.new_tokens))
    assert [len(answer) for answer in answers] == work.new_tokens
    return seconds


def ms_a_token(run: Callable[[Workload], float], work: Workload) -> float:
    """Of decoding alone: a call that stops after the prefill is taken off. It is the median of three."""
    prefill = work._replace(new_tokens=[1] * len(work.prompts))
    seconds = statistics.median(run(work) - run(prefill) for _ in range(3 if GPU else 1))
    return 1000 * seconds / (work.new_tokens[0] - 1)


def time_turns(generate: Generate, vocab: int) -> float:
    """Seconds for all turns of a batch of conversations. Each turn appends an answer and a user's reply."""
    texts, total = [_rng.choices(range(vocab), k=FIRST_PROMPT) for _ in range(CONVERSATIONS)], 0.0
    for _ in range(TURN_COUNT):
        seconds, answers = timed(partial(generate, texts, [ANSWER] * len(texts)))
        assert [len(answer) for answer in answers] == [ANSWER] * len(texts)
        total += seconds
        texts = [x + y + _rng.choices(range(vocab), k=REPLY) for x, y in zip(texts, answers, strict=True)]
    return total


@lru_cache(maxsize=1)
def _start_engine(engine: str, model_name: str) -> tuple[Generate, Model | None]:
    """An engine for consecutive jobs, and the model if kvops is what runs it."""
    if engine == "vLLM":
        return via_vllm(models.make_config(model_name)), None
    model = models.make_model(model_name)
    if engine == "transformers":
        return engines.via_transformers(model), None
    if engine in TRAINING_VARIANTS:
        model = TRAINING_VARIANTS[engine](model)
    return engines.via_generate_batch(model, kv_dtype=KV_DTYPES.get(engine)), model


def measure_job(model_name: str, job: str, engine: str) -> Results:
    """Times a job on "kvops", "vLLM", "transformers", STOCK, or one of TRAINING_VARIANTS and KV_DTYPES."""
    vocab = models.make_config(model_name).vocab_size
    if engine == STOCK:
        return {"s": {STOCK: project_stock_generate(model_name, make_workload(job, vocab))}}
    generate, model = _start_engine(engine, model_name)
    if model and job in KVOPS_ENTRY_POINTS:
        generate = KVOPS_ENTRY_POINTS[job](model)
    if job == TURNS:
        time_turns(generate, vocab)  # a warm-up
        return {"s": {engine: median_if_short(partial(time_turns, generate, vocab))}}
    run = partial(time_workload, generate, vocab)
    if job == FIRST_CALL:
        return {"s": {engine: run(make_workload("group", vocab))}}

    work = make_workload(job, vocab)
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=engine == AUTOCAST):
        if model and len(work.prompts) > 1:
            warm_up_and_check(model, work, kv_dtype=KV_DTYPES.get(engine))
        else:
            run(work._replace(new_tokens=[4] * len(work.prompts)))
        if job in ("single", "deep"):
            return {"ms a token": {engine: ms_a_token(run, work)}}
        seconds = {engine: median_if_short(partial(run, work))}
    if engine == "kvops" and model_name in (QWEN_06B, QWEN_8B):  # the floor assumes a dense model
        seconds["floor"] = sum(work.floors(model).values())
    return {"s": seconds}


def measure_first_run(job: str) -> Results:
    """A job's first and second run on Qwen3-0.6B in a new process, after a call with answers of 4 tokens.

    Triton's cache starts empty.
    """
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TRITON_CACHE_DIR=folder):
        model = models.make_model(QWEN_06B)
        run = partial(time_workload, engines.via_generate_batch(model), model.config.vocab_size)
        work = make_workload(job, model.config.vocab_size)
        short, first, second = map(run, (work._replace(new_tokens=[4] * len(work.prompts)), work, work))
    return {
        "s, the short call": {"kvops": short},
        "s": {"kvops": first},
        "first / second": {"kvops": first / second},
    }


def measure_short_decoder() -> Results:
    """scripts/decoder.py's time for a token of one stream, beside the engine's."""
    model = models.make_model(models.LLAMA_06B)
    work = make_workload("single", model.config.vocab_size)
    decoder = Decoder(model, 1, len(work.prompts[0]) + work.new_tokens[0])

    def by_decoder(prompts: Tokens, lengths: list[int]) -> Tokens:
        return decoder.generate(prompts, lengths[0], [], seed=0, temperature=SAMPLING["temperature"])

    (answer,) = decoder.generate(work.prompts, 2, [], seed=0, temperature=0)
    logits = models.stock_logits(model, work.prompts[0], answer)
    assert (logits.amax(1) - logits[range(2), answer] < 0.15 * logits.std()).all(), "the decoder disagrees"
    peers = {"kvops": engines.via_generate_batch(model), "decoder.py": by_decoder}
    runs = {name: partial(time_workload, each, model.config.vocab_size) for name, each in peers.items()}
    return {"ms a token": {name: ms_a_token(run, work) for name, run in runs.items()}}


def project_stock_generate(model_name: str, work: Workload) -> float:
    """Estimated seconds for stock `generate` on length-sorted batches, from the start of the middle batch."""
    model, batch_size = models.cached_model(model_name), STOCK_BATCH_SIZE[model_name]
    ranked = sorted(zip(work.prompts, work.new_tokens, strict=True), key=lambda pair: len(pair[0]))
    steps = [max(count for _, count in ranked[i : i + batch_size]) for i in range(0, len(ranked), batch_size)]
    middle = ranked[max(len(ranked) - batch_size, 0) // 2 :][:batch_size]
    inputs, token_times = left_padded([prompt for prompt, _ in middle]), []

    def time_is_up(ids: torch.Tensor, scores: Any) -> bool:
        """A stopping criterion that also notes when each step ends."""
        synchronize()
        token_times.append(time.perf_counter())
        return len(token_times) > 8 and token_times[-1] - start > STOCK_SECONDS

    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN plans anew for each length
    model.generate(**left_padded([work.prompts[0][:8]]), **SAMPLING, max_new_tokens=2)
    start = time.perf_counter()
    model.generate(**inputs, **SAMPLING, max_new_tokens=max(steps), stopping_criteria=[time_is_up])
    torch.backends.cuda.enable_cudnn_sdp(True)
    prefill, decode_step = token_times[0] - start, statistics.median(b - a for a, b in pairwise(token_times))
    return len(steps) * prefill + (sum(steps) - len(steps)) * decode_step


@cache
def _warm_rollouts() -> tuple[Model, Workload]:
    """Qwen3-0.6B and its rollouts, with the graphs captured and the sampling kernels compiled."""
    model = models.make_model(QWEN_06B)
    work = make_workload("rollouts", model.config.vocab_size)
    warm_up_and_check(model, work)
    engines.via_varied_requests(model)(work.prompts[:2], [2, 2])
    return model, work


def measure_entry_point(job: str, entry_point: Callable[[Model], Generate]) -> Results:
    """Times turns or rollouts on Qwen3-0.6B. The first run captures graphs and maps memory, so is apart."""
    model, rollouts = _warm_rollouts()
    free_memory()
    run = time_turns if job == TURNS else partial(time_workload, work=rollouts)
    generate = entry_point(model)
    first, *later = (run(generate, model.config.vocab_size) for _ in range(4 if GPU else 2))
    kvops.hf.disable(model)
    return {"s": {"kvops": statistics.median(later)}, "s, the first run": {"kvops": first}}


def measure_end_tokens() -> Results:
    """Rollouts of which about a third stop at an end token, beside the same lengths known in advance."""
    model, work = _warm_rollouts()
    free_memory()
    end_tokens = list(range(int(model.config.vocab_size / statistics.mean(work.new_tokens) / 2)))
    generate = engines.via_generate_batch(model, eos_token_id=end_tokens, seed=0)
    seconds, answers = timed(partial(generate, work.prompts, work.new_tokens))
    work = work._replace(new_tokens=[len(answer) for answer in answers])
    known = time_workload(engines.via_generate_batch(model), model.config.vocab_size, work)
    return {"s": {"kvops": seconds}, "s, lengths known": {"kvops": known}}


def measure_page_memory() -> Results:
    """The peak memory of the pages during rollouts, as a multiple of what the live tokens need."""

    def outside_torch() -> int:
        """Pages are mapped outside torch's allocator, so only the driver's count of memory has them."""
        free, total = torch.cuda.mem_get_info() if GPU else (0, 0)
        return total - free - torch.cuda.memory_reserved()

    model, work = _warm_rollouts()
    free_memory()
    before, needed = outside_torch(), int(work.live_tokens().max()) * models.kv_bytes_per_token(model)
    outputs = kvops.hf.generate_as_completed(model, work.prompts, max_new_tokens=work.new_tokens, **ON_NOISE)
    seconds, peak = timed(lambda: max(outside_torch() for _ in outputs))
    return {"s": {"kvops": seconds}, "pages / live tokens": {"kvops": (peak - before) / needed}}
