"""Many requests through the public calls, on real models' shapes with random weights.

Stock `generate` and transformers' `generate_batch` run beside kvops for a few seconds each, and their times
for the whole job are projected from that. Run it twice for the first call: that also fills Triton's cache.
"""

import gc
import math
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from lib.harness import DEVICE, GPU, Row, bars, chosen, parser, report, synchronize
from lib.models import QWEN_06B, QWEN_8B, make_model
from lib.workloads import WORKLOADS, Workload, token_bytes
from transformers import ContinuousBatchingConfig, GenerationConfig

import kvops.hf

SAMPLING: dict[str, Any] = {"do_sample": True, "temperature": 0.6, "top_k": 0, "pad_token_id": 0}
FIRST_CALL = "kvops, first call"
PEER_SECONDS, SHORT_SECONDS = 4, 2
STOCK_ROWS = {QWEN_06B: 128, QWEN_8B: 64}  # the most that fit


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    synchronize()
    start = time.perf_counter()
    result = call()
    synchronize()
    return time.perf_counter() - start, result


def typical(call: Callable[[], Any]) -> tuple[float, Any]:
    """A short call is the median of three: one garbage collection would be a tenth of it."""
    seconds, result = timed(call)
    if GPU and seconds < SHORT_SECONDS:
        seconds = statistics.median([seconds, timed(call)[0], timed(call)[0]])
    return seconds, result


def batch_call(model: Any, work: Workload, **options: Any) -> Callable[[], Any]:
    options = {**SAMPLING, "max_new_tokens": work.new_tokens, "seed": 0, **options}
    return partial(kvops.hf.generate_batch, model, work.prompts, **options)


def run_batch(model: Any, work: Workload, **options: Any) -> tuple[float, list[int]]:
    """Seconds, and the answers' lengths."""
    seconds, outputs = typical(batch_call(model, work, **options))
    return seconds, [len(output.generated_tokens) for output in outputs.values()]


def warm_up(model: Any, work: Workload) -> None:
    """Three steps with each number of rows that has a graph. Two answers are held against the model's own."""
    rows = len(work.prompts)
    lengths = [4 + 3 * ((rows - 1 - i) // 16 + max(4 - i.bit_length(), 0)) for i in range(rows)]
    first, *_, last = kvops.hf.generate_batch(
        model, work.prompts, max_new_tokens=lengths, return_logprobs=True, **SAMPLING
    ).values()
    for output in (first, last):
        ids = torch.tensor([output.prompt_ids + output.generated_tokens], device=DEVICE)
        count = len(output.logprobs)
        with torch.no_grad():
            logits = model(ids[:, :-1], logits_to_keep=count).logits[0].float() / SAMPLING["temperature"]
        expected = logits.log_softmax(1).gather(1, ids[0, -count:, None])[:, 0]
        error = (torch.tensor(output.logprobs, device=DEVICE) - expected).abs().mean()
        assert error < 0.15 * logits.std(), "kvops disagrees with the model"


def plain(model: Any, work: Workload, name: str) -> Row:
    return {"s": run_batch(model, work)[0]}


def filtered(model: Any, work: Workload, name: str) -> Row:
    run_batch(model, Workload([[1]], [1]), top_k=50, top_p=0.9)  # compiles
    return {"s": run_batch(model, work, top_k=50, top_p=0.9)[0]}


def with_end_tokens(model: Any, work: Workload, name: str) -> Row:
    """So many tokens end an answer that about a third are cut short. Then the same lengths, foreseen."""
    ends = list(range(int(model.config.vocab_size / statistics.mean(work.new_tokens) / 2)))
    seconds, lengths = run_batch(model, work, eos_token_id=ends)
    work = work._replace(new_tokens=lengths)
    return {"s": seconds, "floor": work.floor(model), "foreseen, s": run_batch(model, work)[0]}


def left_padded(prompts: list[list[int]]) -> dict[str, Any]:
    width = max(map(len, prompts))
    ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=DEVICE)
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}


def padded_call(model: Any, work: Workload) -> Callable[..., Any]:
    """One `kvops.hf.generate` call. A stopping criterion ends each row at its length."""
    inputs = left_padded(work.prompts)
    limits = torch.tensor(work.new_tokens, device=DEVICE) + inputs["input_ids"].shape[1]
    return partial(
        kvops.hf.generate,
        model,
        **inputs,
        **SAMPLING,
        max_new_tokens=max(work.new_tokens),
        eos_token_id=model.config.vocab_size,  # never drawn; with one, finished rows are padded
        stopping_criteria=[lambda ids, scores: ids.shape[1] >= limits],
    )


def padded(model: Any, work: Workload, name: str) -> Row:
    call = padded_call(model, work)
    call(max_new_tokens=4)
    return {"s": typical(call)[0]}


def stock_generate(model: Any, work: Workload, name: str) -> Row:
    """Length-sorted batches. The middle one is timed, and stands for all."""
    ranked = sorted(zip(work.prompts, work.new_tokens, strict=True), key=lambda pair: len(pair[0]))
    rows, times = STOCK_ROWS[name], []
    steps = [max(count for _, count in ranked[i : i + rows]) for i in range(0, len(ranked), rows)]
    middle = ranked[max(len(ranked) - rows, 0) // 2 :][:rows]
    call = partial(model.generate, **left_padded([prompt for prompt, _ in middle]), **SAMPLING)

    def clock(ids: torch.Tensor, scores: Any) -> bool:
        synchronize()
        times.append(time.perf_counter())
        return len(times) > 8 and times[-1] - start > PEER_SECONDS

    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length
    model.generate(**left_padded([work.prompts[0][:8]]), **SAMPLING, max_new_tokens=2)
    start = time.perf_counter()
    call(max_new_tokens=max(steps), stopping_criteria=[clock])
    torch.backends.cuda.enable_cudnn_sdp(True)
    step = statistics.median(b - a for a, b in pairwise(times))
    seconds = len(steps) * (times[0] - start) + (sum(steps) - len(steps)) * step
    return {"s": seconds, "share timed": len(times) / sum(steps)}


def stock_generate_batch(model: Any, work: Workload, name: str) -> Row:
    """Timed from its first token on, so its start is left out."""
    lengths, start = dict[str, int](), None
    config = GenerationConfig(**SAMPLING, eos_token_id=-1, max_new_tokens=max(work.new_tokens))
    batching = (
        ContinuousBatchingConfig() if GPU else ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=256)
    )
    manager = model.init_continuous_batching(config, batching)
    manager.start()
    for i, (prompt, count) in enumerate(zip(work.prompts, work.new_tokens, strict=True)):
        manager.add_request(prompt, f"{i}", max_new_tokens=count, streaming=True)
    while (
        sum(lengths.values()) < sum(work.new_tokens)
        and time.perf_counter() < (start or math.inf) + PEER_SECONDS
    ):
        if (output := manager.get_result(timeout=60)) is None or output.error:
            break
        lengths[output.request_id], start = len(output.generated_tokens), start or time.perf_counter()
    seconds, share = time.perf_counter() - (start or 0), sum(lengths.values()) / sum(work.new_tokens)
    manager.stop(hard_stop=True)
    return {"s": seconds / share if share else math.nan, "share timed": share}


def peak_memory(model: Any, work: Workload, name: str) -> Row:
    """Pages are mapped outside torch's allocator and only grow in a call, so the driver's count has them."""

    def outside_torch() -> int:
        free, total = torch.cuda.mem_get_info() if GPU else (0, 0)
        return total - free - torch.cuda.memory_reserved()

    before = outside_torch()
    outputs = kvops.hf.generate_as_completed(model, work.prompts, max_new_tokens=work.new_tokens, **SAMPLING)
    seconds, peak = timed(lambda: max(outside_torch() for _ in outputs))
    return {
        "s": seconds,
        "pages / live tokens": float((peak - before) / (work.live_tokens().max() * token_bytes(model))),
    }


METHODS = {
    FIRST_CALL: plain,
    "kvops": plain,
    "kvops, top-k and top-p": filtered,
    "kvops, end tokens": with_end_tokens,
    "kvops, as completed": peak_memory,
    "kvops, generate": padded,
    "stock generate": stock_generate,
    "stock generate_batch": stock_generate_batch,
}
PLOTTED = ["kvops", "kvops, generate", "stock generate"]


def all_cases() -> dict[str, tuple[str, str, str]]:
    cases = [(QWEN_8B, "rollouts", FIRST_CALL)]
    for name in (QWEN_8B, QWEN_06B):
        for kind in WORKLOADS:
            left_out = {
                FIRST_CALL,
                *["kvops, as completed"] * (kind != "rollouts"),
                *["kvops, generate"] * (kind == "mixed"),
            }
            cases += [(name, kind, method) for method in METHODS if method not in left_out]
    return {f"{name}, {kind}: {method}": (name, kind, method) for name, kind, method in cases}


def main() -> None:
    args, rows, warm = parser(__doc__).parse_args(), list[Row](), set()
    for _, (name, kind, method) in chosen(all_cases(), args.filter):
        model = make_model(name)
        work = WORKLOADS[kind](random.Random(0), model.config.vocab_size)
        if method.startswith("kvops") and method != FIRST_CALL and (name, kind) not in warm:
            warm.add((name, kind))
            warm_up(model, work)
        row: Row = {
            "case": f"{name}, {kind}",
            "method": method,
            "s": 0,
            "floor": work.floor(model),
            "x floor": 0,
        }
        row |= METHODS[method](model, work, name)
        rows.append(row | {"x floor": row["s"] / row["floor"]})
        del model
        gc.collect()
        torch.cuda.empty_cache()

    def plot(figure: Any) -> None:
        by_case: dict[str, Row] = {}
        for row in rows:
            by_case.setdefault(row["case"], {"case": row["case"]})[row["method"]] = row["x floor"]
        label = "the whole job, as a multiple of the floor (stock times are projected)"
        axes = bars(figure, list(by_case.values()), PLOTTED, label, lambda row, method: row[method])
        axes.set_xscale("log")

    report(args, {"many requests": rows}, plot)


if __name__ == "__main__":
    main()
