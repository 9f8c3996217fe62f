"""bench_jobs.py's measurements of scoring, and of what a JSON schema adds to a decode step."""

import random
import string
from functools import partial
from typing import Any

import tokenizers
import torch
from transformers import PreTrainedTokenizerFast

import kvops.hf
from lib.engines import ON_NOISE, Results
from lib.harness import DEVICE, FLOPS, GPU, medians_in_turns, timed
from lib.models import HYBRID_4B, QWEN_8B, Model, cached_model, make_config
from lib.vllm_peer import Pairs, vllm_scorer

QUESTIONS, CHOICES = (128, 4) if GPU else (2, 2)
SHOT_TOKENS, QUESTION_TOKENS, CHOICE_TOKENS = (600, 80, 12) if GPU else (40, 4, 3)
STOCK_BATCH_SIZE = 16
SCHEMA_REQUESTS, NEW_TOKENS = (256, 129) if GPU else (2, 3)
FIELDS = {"name": {"type": "string", "maxLength": 40}, "count": {"type": "integer"}}
SCHEMA = {  # no answer is long enough to complete this array, so every step is constrained
    "type": "array",
    "minItems": 100,
    "items": {"type": "object", "properties": FIELDS, "required": [*FIELDS], "additionalProperties": False},
}


def _multiple_choice_task(vocab: int, seed: int) -> Pairs:
    """A pair for each choice of each question. All contexts begin with the same few-shot examples."""
    random_tokens = partial(random.Random(seed).choices, range(vocab))
    shots = random_tokens(k=SHOT_TOKENS)
    contexts = [shots + random_tokens(k=QUESTION_TOKENS) for _ in range(QUESTIONS)]
    return [(context, random_tokens(k=CHOICE_TOKENS)) for context in contexts for _ in range(CHOICES)]


def _score_with_kvops(model: Model, pairs: Pairs) -> list[list[float]]:
    return [output.logprobs for output in kvops.hf.score(model, pairs)]


@torch.no_grad()
def _score_with_stock(model: Model, pairs: Pairs) -> list[list[float]]:
    """Forward passes on whole rows, as lm-eval sends them, but with logits only for the choices' tokens."""
    rows, logprobs = torch.tensor([context + choice for context, choice in pairs], device=DEVICE), []
    for ids in rows.split(STOCK_BATCH_SIZE):
        logits = model(ids[:, :-1], logits_to_keep=CHOICE_TOKENS, use_cache=False).logits.float()
        logprobs.append(logits.log_softmax(2).gather(2, ids[:, -CHOICE_TOKENS:, None])[..., 0])
    return torch.cat(logprobs).tolist()


def measure_scoring(engine: str) -> Results:
    """Times a five-shot task on Qwen3-8B, on "kvops", "transformers" or "vLLM"."""
    config = make_config(QWEN_8B)
    if engine == "vLLM":
        score = vllm_scorer(config)
    else:
        model = cached_model(QWEN_8B)
        score = partial(_score_with_kvops if engine == "kvops" else _score_with_stock, model)
    # The warm-up has other tokens, so that it leaves no prefix. kvops' graphs depend on the task's size.
    warm_up, task = (_multiple_choice_task(config.vocab_size, seed) for seed in (0, 1))
    warm_up = warm_up if engine == "kvops" else warm_up[: 2 * STOCK_BATCH_SIZE]
    logprobs, floor = torch.tensor(score(warm_up)), {}
    assert logprobs.shape == (len(warm_up), CHOICE_TOKENS)
    if engine == "kvops":  # vLLM draws weights of its own, so its scores cannot be checked
        expected = torch.tensor(_score_with_stock(model, warm_up[-STOCK_BATCH_SIZE:]))
        error = (logprobs[-STOCK_BATCH_SIZE:] - expected).abs().mean()
        assert error < 0.15 * expected.std(), "kvops disagrees with the model"
        distinct_tokens = SHOT_TOKENS + QUESTIONS * (QUESTION_TOKENS + CHOICES * CHOICE_TOKENS)
        floor["floor"] = 2 * sum(x.numel() for x in model.model.layers.parameters()) * distinct_tokens / FLOPS
    return {"s": {engine: timed(partial(score, task))[0], **floor}}


def measure_scoring_memory() -> Results:
    """torch's peak memory beyond the weights while Qwen3.5-4B scores a long text. Pages lie outside torch."""
    model = cached_model(HYBRID_4B)
    text = random.Random(0).choices(range(model.config.vocab_size), k=32768 if GPU else 8)
    kvops.hf.score(model, [([1], [2])])
    if GPU:
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    kvops.hf.score(model, [([1], text)])
    return {"GiB": {"kvops": (torch.cuda.max_memory_allocated() - before) / 2**30}}


def _random_tokenizer(vocab: int) -> PreTrainedTokenizerFast:
    """A byte-level tokenizer of `vocab` tokens, mostly random words. The last is the end token."""
    space = "\u0120"  # as byte-level BPE writes it
    rng, pieces = random.Random(0), dict.fromkeys([space, *map(chr, range(33, 127))])
    while len(pieces) < vocab - 1:
        word = "".join(rng.choices(string.ascii_letters, k=rng.randint(2, 8)))
        pieces[space * rng.randrange(2) + word] = None
    core = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(pieces)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


def _step_until_idle(engine: kvops.hf.Engine) -> tuple[int, list[Any]]:
    """How many steps it took, and the last one's outputs. Keeping all would bring on a garbage collection."""
    count, outputs = 0, []
    while engine.pending:
        count, outputs = count + 1, engine.step()
    return count, outputs


def measure_schema() -> Results:
    """Times an engine's decode step on Qwen3-8B, with a JSON schema on every request and with none."""
    model = cached_model(QWEN_8B)
    vocab, rng = model.config.vocab_size, random.Random(0)
    tokenizer = _random_tokenizer(vocab)
    prompts = [rng.choices(range(vocab), k=QUESTION_TOKENS) for _ in range(SCHEMA_REQUESTS)]

    def ms_a_step(engine: kvops.hf.Engine, **options: Any) -> float:
        for prompt in prompts:
            engine.add(prompt, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, **options)
        while len(engine.step()) < SCHEMA_REQUESTS:  # the prefill is not timed
            pass
        seconds, (count, last) = timed(partial(_step_until_idle, engine))
        assert all(output.finish_reason == "length" for output in last)
        assert not options or all(tokenizer.decode(x.generated_tokens)[0] == "[" for x in last)
        return 1000 * seconds / count

    with kvops.hf.Engine(model, tokenizer=tokenizer, eos_token_id=vocab - 1, **ON_NOISE) as engine:
        plain = partial(ms_a_step, engine)
        runs = {"ms a step": partial(plain, json_schema=SCHEMA), "ms a step, no schema": plain}
        return {unit: {"kvops": median} for unit, median in medians_in_turns(runs).items()}
