"""What a quantized cache costs in quality, as decoding sees it. --filter picks among three tables:

  prose     a pretrained model's perplexity, and its KL from a cache of its own type (exact in float32)
  recall    how many numbers planted in that prose the model can give back at its end
  outliers  attention's error on keys with a few huge channels

transformers' QuantizedCache is measured too, if hqq is installed. The default text is chapter 1 of Mark
Twain's "The Adventures of Tom Sawyer" (1876, public domain).
"""

import argparse
import importlib.util
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lib.cli import BarChart, Row, make_parser, report
from lib.harness import DEVICE
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedModel

import kvops.hf
from kvops.hf.model.internals import CACHE_KEY

TYPES = {"bf16": "bfloat16", "fp8": "float8_e4m3fn", "int8": "int8", "int4": "int4"}
THEIR_CACHE = {"cache_implementation": "quantized", "cache_config": {"backend": "hqq", "nbits": 4}}
ANIMALS = """otter heron badger falcon lizard beaver walrus spider donkey salmon parrot rabbit turtle monkey
camel eagle tiger zebra moose goose snail whale sheep crow""".split()  # noqa: SIM905
PLANTED, ASKED = " The secret number of the {} is {}.", "\nThe secret number of the {} is"

# Gives the log-probabilities at each of `ids` [tokens] from `start` on: [tokens - start, vocab].
Reader = Callable[[torch.Tensor, int], torch.Tensor]


def in_one_pass(model: PreTrainedModel, kv_dtype: str | None, ids: torch.Tensor, start: int) -> torch.Tensor:
    """A `Reader` for a cache that rounds each token as it comes, so one pass sees what decoding would."""
    cache = kvops.hf.Cache(model.config, kv_dtype=kv_dtype)
    return model(ids[None], **{CACHE_KEY: cache}).logits[0, start - 1 : -1].float().log_softmax(-1)


def by_decoding(generate: Callable[..., Any], ids: torch.Tensor, start: int) -> torch.Tensor:
    """A `Reader` for a cache that keeps its latest tokens exact: `generate` is made to write the text."""
    found = []

    def force(written: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        found.append(scores[0].log_softmax(0))
        return torch.zeros_like(scores).index_fill(1, ids[written.shape[1], None], 1)

    prompt = ids[None, :start]
    generate(prompt, attention_mask=torch.ones_like(prompt), max_length=len(ids), logits_processor=[force])
    return torch.stack(found)


def readers_of(model: PreTrainedModel) -> dict[str, Reader]:
    """A `Reader` for each kind of cache. The first is of the model's own type."""
    own = str(model.dtype).removeprefix("torch.")
    readers: dict[str, Reader] = {own: partial(in_one_pass, model, None)}
    readers |= {name: partial(in_one_pass, model, x) for name, x in TYPES.items() if x not in (own, "int4")}
    readers["int4"] = partial(by_decoding, partial(kvops.hf.generate, model, kv_dtype="int4"))
    if importlib.util.find_spec("hqq"):
        readers["QuantizedCache, 4 bits"] = partial(by_decoding, partial(model.generate, **THEIR_CACHE))
    return readers


def load(args: argparse.Namespace) -> tuple[PreTrainedModel, Any, list[int]]:
    """The model, its tokenizer, and the text's tokens."""
    try:
        text = args.text.read_text(encoding="utf-8-sig")
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype).to(DEVICE)
    except UnicodeError:
        raise SystemExit(f"{args.text} is not UTF-8: save it in that encoding") from None
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from None
    model.generation_config = GenerationConfig()  # no end token and no penalty: the text is given
    tokens = tokenizer(text).input_ids[: min(args.tokens, model.config.max_position_embeddings)]
    if len(tokens) < 2:
        raise SystemExit(f"{args.text} and --tokens leave {len(tokens)} tokens: expected at least 2")
    return model, tokenizer, tokens


def prose_rows(readers: dict[str, Reader], tokens: list[int]) -> list[Row]:
    """A row for each kind of cache: the text's perplexity, and the distance from the model's own type."""
    ids = torch.tensor(tokens, device=DEVICE)
    found = {name: read(ids, 1) for name, read in readers.items()}
    baseline = next(iter(found.values()))

    def perplexity(x: torch.Tensor) -> float:
        return torch.nn.functional.nll_loss(x, ids[1:]).exp().item()

    return [
        {
            "case": name,
            "tokens": len(tokens),
            "perplexity": perplexity(x),
            "change, %": 100 * (perplexity(x) / perplexity(baseline) - 1),
            "KL, millinats": 1000 * (baseline.exp() * (baseline - x)).sum(-1).mean().item(),
            "top-1 agreement, %": 100 * (baseline.argmax(-1) == x.argmax(-1)).float().mean().item(),
        }
        for name, x in found.items()
    ]


def with_facts(tokenizer: Any, prose: list[int]) -> tuple[list[int], list[slice]]:
    """A text as long as `prose`: part of that with facts spread through it, and then each asked and answered.

    Also returns where each answer lies. A short text gets fewer facts, but at least one.
    """
    rng, encode = random.Random(0), partial(tokenizer.encode, add_special_tokens=False)
    facts = [(name, rng.randrange(10**4, 10**5)) for name in ANIMALS[: max(len(prose) // 80, 1)]]
    planted = [encode(PLANTED.format(*fact)) for fact in facts]
    asked = [(encode(ASKED.format(name)), encode(f" {x}")) for name, x in rng.sample(facts, len(facts))]
    gap = max(len(prose) - sum(map(len, planted)) - sum(len(q + a) for q, a in asked), 0) // (len(facts) + 1)
    text, answers = prose[:gap], []
    for i, fact in enumerate(planted, 1):
        text += fact + prose[i * gap : (i + 1) * gap]
    for question, answer in asked:
        text += question + answer
        answers.append(slice(len(text) - len(answer), len(text)))
    return text, answers


def recall_rows(readers: dict[str, Reader], tokenizer: Any, prose: list[int]) -> list[Row]:
    """A row for each kind of cache. A fact is recalled if greedy decoding would give all its number."""
    text, answers = with_facts(tokenizer, prose)
    ids, start, rows = torch.tensor(text, device=DEVICE), answers[0].start - 1, list[Row]()
    for name, read in readers.items():
        x = torch.nn.functional.pad(read(ids, start), (0, 0, start, 0))  # a row for each token
        recalled = sum(torch.equal(x[each].argmax(1), ids[each]) for each in answers)
        nats = [-x[each].gather(1, ids[each, None]).sum().item() for each in answers]
        rows.append({"case": name, "facts": len(answers), "recalled": recalled})
        rows[-1] |= {"nats an answer": sum(nats) / len(nats), "the worst": max(nats)}
    return rows


def outlier_row(bias: float) -> Row:
    """Attention's relative error with each type of cache, when 4 of the keys' 128 channels are near `bias`.

    Queries, keys and values are otherwise unit normal.
    """
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, 8, tokens, 128, generator=generator).to(DEVICE) for tokens in (16, 1024, 1024))
    k[..., :4] += bias * torch.tensor([1, -0.8, 0.6, -0.4], device=DEVICE)
    exact, row = kvops.attention(q, k, v), {"case": f"channels of up to {bias}"}
    for name, dtype in TYPES.items():
        cache = kvops.PagedCache(1, dtype=dtype)
        sequence = cache.sequence()
        with cache.step([sequence], 1008):
            cache.append(0, k[:, :, :1008], v[:, :, :1008])
        with cache.step([sequence], 16):
            cache.append(0, k[:, :, 1008:], v[:, :, 1008:])
            error = cache.attend(0, q) - exact
        row[name] = 100 * (error.norm() / exact.norm()).item()  # type: ignore[assignment]
    return row


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--dtype", default="auto", choices=["auto", "float32", "bfloat16", "float16"])
    parser.add_argument(
        "--text", type=Path, default=Path(__file__).with_name("tom_sawyer.txt"), help="UTF-8 text"
    )
    parser.add_argument("--tokens", type=int, default=2048, help="use at most this many")
    args = parser.parse_args()
    wanted, prose, recall = args.filter.search, list[Row](), list[Row]()
    with torch.no_grad():
        if wanted("model: prose") or wanted("model: recall"):
            model, tokenizer, tokens = load(args)
            prose = prose_rows(readers_of(model), tokens) if wanted("model: prose") else []
            recall = recall_rows(readers_of(model), tokenizer, tokens) if wanted("model: recall") else []
        outliers = [outlier_row(bias) for bias in (0, 10, 30, 100, 300) if wanted("outliers")]
    tables = {"model": prose, "recall": recall, "outliers: error of the attention result, %": outliers}
    report(args, tables, BarChart(outliers, list(TYPES), "error of the attention result, %"), timed=False)


if __name__ == "__main__":
    main()
