"""Requests that come and go: a conversation's turns, and rollouts with options of their own, by each way in.

The model has Qwen3-0.6B's shape and random weights. With --vllm, vLLM runs the same jobs in this process.
"""

import gc
import random
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from bench_batch import SAMPLING, left_padded, timed, warm_up
from lib.harness import GPU, Row, bars, chosen, parser, report
from lib.models import QWEN_06B, make_config, make_model
from lib.vllm_peer import FLAG_HELP, Answer, Tokens, by_vllm
from lib.workloads import rollouts
from transformers import GenerationConfig

import kvops.hf

CONVERSATIONS, TURNS, FIRST, DRAWN, READ = (32, 6, 1024, 128, 256) if GPU else (2, 2, 40, 2, 4)
REPEATS = 3 if GPU else 1


def turns(answer: Answer, vocab: int, draw: random.Random) -> float:
    """Seconds. Each conversation draws an answer and then reads more, again and again."""
    texts, total = [draw.choices(range(vocab), k=FIRST) for _ in range(CONVERSATIONS)], 0.0
    for _ in range(TURNS):
        seconds, answers = timed(partial(answer, texts, [DRAWN] * len(texts)))
        assert [len(each) for each in answers] == [DRAWN] * len(texts)
        total += seconds
        texts = [x + y + draw.choices(range(vocab), k=READ) for x, y in zip(texts, answers, strict=True)]
    return total


def one_round(answer: Answer, vocab: int, draw: random.Random) -> float:
    """bench_batch.py's rollouts. The ids move, so that no prefix is left from the run before."""
    work, shift = rollouts(random.Random(0), vocab), draw.randrange(vocab)
    prompts = [[(token + shift) % vocab for token in prompt] for prompt in work.prompts]
    seconds, answers = timed(partial(answer, prompts, work.new_tokens))
    assert [len(each) for each in answers] == work.new_tokens
    return seconds


def in_a_batch(model: Any, own: Callable[[int], dict[str, Any]] = lambda i: {}, **options: Any) -> Answer:
    def answer(prompts: Tokens, lengths: list[int]) -> Tokens:
        inputs = [{"input_ids": prompt, **own(i)} for i, prompt in enumerate(prompts)]
        outputs = kvops.hf.generate_batch(model, inputs, max_new_tokens=lengths, **SAMPLING, **options)
        return [output.generated_tokens for output in outputs.values()]

    return answer


def varied(i: int) -> dict[str, Any]:
    return {"temperature": 0.5 + i / 512, "top_p": 0.99 - i / 1024, "repetition_penalty": 1.05 + i / 1024}


def by_steps(model: Any) -> Answer:
    engine = kvops.hf.Engine(model, **SAMPLING)

    def answer(prompts: Tokens, lengths: list[int]) -> Tokens:
        names = [engine.add(x, max_new_tokens=n)[0] for x, n in zip(prompts, lengths, strict=True)]
        ended: dict[str, list[int]] = {}
        while engine.pending:
            ended |= {x.request_id: x.generated_tokens for x in engine.step() if x.finish_reason}
        return [ended[name] for name in names]

    return answer


def by_manager(model: Any) -> Answer:
    def answer(prompts: Tokens, lengths: list[int]) -> Tokens:
        with kvops.hf.enable(model).continuous_batching_context_manager(
            GenerationConfig(**SAMPLING)
        ) as manager:
            names = [manager.add_request(x, max_new_tokens=n) for x, n in zip(prompts, lengths, strict=True)]
            return [manager.get_result(name).generated_tokens for name in names]

    return answer


def by_generate(model: Any) -> Answer:
    """As TRL's tool loop calls it."""
    kvops.hf.enable(model, cache=kvops.hf.PagedCache(model))

    def answer(prompts: Tokens, lengths: list[int]) -> Tokens:
        ids = model.generate(**left_padded(prompts), **SAMPLING, max_new_tokens=lengths[0])
        return ids[:, -lengths[0] :].tolist()

    return answer


JOBS = {"turns": turns, "rollouts": one_round}
METHODS: dict[str, tuple[Callable[[Any], Answer], list[str]]] = {
    "generate_batch": (in_a_batch, ["turns", "rollouts"]),
    "generate_batch with cache=": (
        lambda model: in_a_batch(model, cache=kvops.hf.PagedCache(model)),
        ["turns"],
    ),
    "generate, enabled with cache=": (by_generate, ["turns"]),
    "options by request": (partial(in_a_batch, own=varied), ["rollouts"]),
    "Engine.step": (by_steps, ["turns", "rollouts"]),
    "manager": (by_manager, ["rollouts"]),
    "vLLM": (lambda model: by_vllm(make_config(QWEN_06B), 16 << 30), ["turns", "rollouts"]),
}


def measure(method: str, answer: Answer, vocab: int) -> list[Row]:
    """The first run of an engine or a cache makes its graphs and maps its memory. The others are its life."""
    rows, draw = [], random.Random(0)
    for job in METHODS[method][1]:
        first, *later = (JOBS[job](answer, vocab, draw) for _ in range(1 + REPEATS))
        rows.append({"job": job, "method": method, "s": statistics.median(later), "first, s": first})
    return rows


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--vllm", action="store_true", help=FLAG_HELP)
    args, rows, model = arguments.parse_args(), list[Row](), make_model(QWEN_06B)
    vocab = model.config.vocab_size
    work = rollouts(random.Random(0), vocab)
    warm_up(model, work)  # and checks the answers
    in_a_batch(model, varied)(work.prompts[:2], [2, 2])  # compiles
    for method, (make, _) in chosen(
        {k: x for k, x in METHODS.items() if k != "vLLM" or args.vllm}, args.filter
    ):
        rows += measure(method, make(model), vocab)
        kvops.hf.disable(model)
        gc.collect()
        torch.cuda.empty_cache()

    def plot(figure: Any) -> None:
        cases = [{"case": f"{row['job']}: {row['method']}", "s": row["s"]} for row in rows]
        bars(figure, cases, ["s"], "seconds", lambda row, column: row[column])

    report(args, {"requests that come and go": sorted(rows, key=lambda row: row["job"])}, plot)


if __name__ == "__main__":
    main()
