"""Scoring a five-shot task, and a JSON schema's cost for a token, on Qwen3-8B's shape with random weights."""

import random
import string
from collections.abc import Callable
from functools import partial
from typing import Any

import tokenizers
import torch
from bench_batch import SAMPLING, timed
from lib.harness import DEVICE, GPU, Row, bars, chosen, parser, report
from lib.models import HYBRID_4B, QWEN_8B, make_config, make_model
from lib.vllm_peer import FLAG_HELP, Pairs, Scorer, scored_by_vllm
from lib.workloads import FLOPS
from transformers import PreTrainedTokenizerFast

import kvops.hf

SHOTS, QUESTIONS, QUESTION, CHOICES, CHOICE = (600, 128, 80, 4, 12) if GPU else (40, 2, 4, 2, 3)
STOCK_ROWS, LONG_TEXT = 16, 32768 if GPU else 8
REQUESTS, NEW_TOKENS = (256, 129) if GPU else (2, 3)
FIELDS = {"name": {"type": "string", "maxLength": 40}, "count": {"type": "integer"}}
SCHEMA = {  # which no answer is long enough to finish
    "type": "array",
    "minItems": 100,
    "items": {"type": "object", "properties": FIELDS, "required": [*FIELDS], "additionalProperties": False},
}


def task(vocab: int, seed: int) -> Pairs:
    text = partial(random.Random(seed).choices, range(vocab))
    shots = text(k=SHOTS)
    contexts = [shots + text(k=QUESTION) for _ in range(QUESTIONS)]
    return [(context, text(k=CHOICE)) for context in contexts for _ in range(CHOICES)]


def by_kvops(model: Any) -> Scorer:
    return lambda pairs: [each.logprobs for each in kvops.hf.score(model, pairs)]


def by_stock(model: Any) -> Scorer:
    """Whole rows, as lm-eval sends them, but with logits only where they are read."""

    @torch.no_grad()
    def scores(pairs: Pairs) -> list[list[float]]:
        rows, found = torch.tensor([context + choice for context, choice in pairs], device=DEVICE), []
        for ids in rows.split(STOCK_ROWS):
            logits = model(ids[:, :-1], logits_to_keep=CHOICE, use_cache=False).logits.float()
            found.append(logits.log_softmax(2).gather(2, ids[:, -CHOICE:, None])[..., 0])
        return torch.cat(found).tolist()

    return scores


def scoring(make: Callable[[Any], Scorer]) -> Row:
    """The timed task is another than the warm-up's, so that no prefix is left."""
    model = make_model(QWEN_8B)
    scorer, vocab = make(model), model.config.vocab_size
    pairs = task(vocab, 0)[: None if make is by_kvops else 2 * STOCK_ROWS]  # kvops' graphs depend on the size
    found = torch.tensor(scorer(pairs))
    assert found.shape == (len(pairs), CHOICE)
    if make is by_kvops:  # vLLM's weights are its own
        expected = torch.tensor(by_stock(model)(pairs[-STOCK_ROWS:]))
        assert (found[-STOCK_ROWS:] - expected).abs().mean() < 0.15 * expected.std(), "kvops disagrees"
    distinct = SHOTS + QUESTIONS * (QUESTION + CHOICES * CHOICE)
    floor = 2 * sum(x.numel() for x in model.model.layers.parameters()) * distinct / FLOPS
    seconds, _ = timed(partial(scorer, task(vocab, 1)))
    return {"s": seconds, "x floor": seconds / floor}


def scoring_memory() -> Row:
    """What torch holds at most beside the weights. Pages of this size lie outside its allocator."""
    model, draw = make_model(HYBRID_4B), random.Random(0)
    pairs = [([1], draw.choices(range(model.config.vocab_size), k=LONG_TEXT))]
    kvops.hf.score(model, [([1], [2])])
    if not GPU:
        return {"tokens": len(kvops.hf.score(model, pairs)[0].logprobs)}
    torch.cuda.reset_peak_memory_stats()
    held, (found,) = torch.cuda.memory_allocated(), kvops.hf.score(model, pairs)
    return {"tokens": len(found.logprobs), "GiB": (torch.cuda.max_memory_allocated() - held) / 2**30}


def made_up_tokenizer(vocab: int) -> Any:
    """Random words, as many as the model has logits. Its last token ends an answer."""
    draw, pieces = random.Random(0), dict.fromkeys(["\u0120", *map(chr, range(33, 127))])
    while len(pieces) < vocab - 1:
        word = "".join(draw.choices(string.ascii_letters, k=draw.randint(2, 8)))
        pieces["\u0120" * draw.randrange(2) + word] = None
    core = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(pieces)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


def with_a_schema() -> Row:
    model = make_model(QWEN_8B)
    vocab, draw = model.config.vocab_size, random.Random(0)
    tokenizer = made_up_tokenizer(vocab)
    prompts = [draw.choices(range(vocab), k=QUESTION) for _ in range(REQUESTS)]

    def milliseconds(engine: Any, **options: Any) -> float:
        for prompt in prompts:
            engine.add(prompt, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, **options)
        while len(engine.step()) < REQUESTS:  # the prompts
            pass
        seconds, steps = timed(lambda: [engine.step() for _ in iter(lambda: engine.pending, 0)])
        assert all(output.finish_reason == "length" for output in steps[-1])
        assert not options or all(tokenizer.decode(x.generated_tokens)[0] == "[" for x in steps[-1])
        return 1000 * seconds / len(steps)

    with kvops.hf.Engine(model, tokenizer=tokenizer, eos_token_id=vocab - 1, **SAMPLING) as engine:
        *_, free, held = (milliseconds(engine, **x) for x in [{}, {"json_schema": SCHEMA}] * 2)
    return {"ms a token": held, "without it": free, "x without": held / free}


CASES: dict[str, Callable[[], Row]] = {
    "score: kvops": partial(scoring, by_kvops),
    "score: stock": partial(scoring, by_stock),
    "a schema on every request": with_a_schema,
    f"a long text on {HYBRID_4B}": scoring_memory,
    "score: vLLM": partial(scoring, lambda model: scored_by_vllm(make_config(QWEN_8B), 16 << 30)),
}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--vllm", action="store_true", help=FLAG_HELP)
    args = arguments.parse_args()
    cases = {name: case for name, case in CASES.items() if args.vllm or "vLLM" not in name}
    rows: list[Row] = [{"case": name} | case() for name, case in chosen(cases, args.filter)]
    scored, held, long = ([row for row in rows if column in row] for column in ("s", "ms a token", "tokens"))

    def plot(figure: Any) -> None:
        bars(figure, scored, ["s"], "seconds", lambda row, column: row[column])

    report(args, {"scoring": scored, "schemas": held, "memory": long}, plot)


if __name__ == "__main__":
    main()
