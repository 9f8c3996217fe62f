"""What 8-bit caches cost in quality: on a pretrained model over prose, and on keys with a few huge channels.

KL is from a cache of the model's own type, which is exact with --dtype float32.
The default text is chapter 1 of Mark Twain's "The Adventures of Tom Sawyer" (1876, public domain).
"""

import argparse
from pathlib import Path

import torch
from lib.cli import BarChart, Row, make_parser, report
from lib.harness import DEVICE
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import kvops.hf
from kvops.hf.model.internals import CACHE_KEY

TYPES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn, "int8": torch.int8}


def log_probs(model: PreTrainedModel, ids: torch.Tensor, kv_dtype: torch.dtype | None) -> torch.Tensor:
    """Next-token log-probabilities [tokens - 1, vocab] for `ids` [1, tokens], with a cache of `kv_dtype`.

    Every query reads every key through the cache, its own included, as in decoding.
    """
    cache = kvops.hf.Cache(model.config, kv_dtype=kv_dtype)
    return model(ids, **{CACHE_KEY: cache}).logits[0, :-1].float().log_softmax(-1)


def model_rows(args: argparse.Namespace) -> list[Row]:
    """A row for each type of cache: the text's perplexity, and the distance from the model's own type."""
    try:
        text = args.text.read_text(encoding="utf-8-sig")
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype).to(DEVICE)
    except UnicodeError:
        raise SystemExit(f"{args.text} is not UTF-8: save it in that encoding") from None
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from None
    length = min(args.tokens, model.config.max_position_embeddings)
    ids = tokenizer(text, return_tensors="pt").input_ids[:, :length]
    if ids.shape[1] < 2:
        raise SystemExit(f"{args.text} and --tokens leave {ids.shape[1]} tokens: expected at least 2")
    ids = ids.to(DEVICE)

    def perplexity(x: torch.Tensor) -> float:
        return torch.nn.functional.nll_loss(x, ids[0, 1:]).exp().item()

    def row(name: str, x: torch.Tensor) -> Row:
        return {
            "case": name,
            "tokens": ids.shape[1],
            "perplexity": perplexity(x),
            "change, %": 100 * (perplexity(x) / perplexity(baseline) - 1),
            "KL, millinats": 1000 * (baseline.exp() * (baseline - x)).sum(-1).mean().item(),
            "top-1 agreement, %": 100 * (baseline.argmax(-1) == x.argmax(-1)).float().mean().item(),
        }

    baseline = log_probs(model, ids, None)
    others = [row(name, log_probs(model, ids, x)) for name, x in TYPES.items() if x != model.dtype]
    return [row(str(model.dtype).removeprefix("torch."), baseline), *others]


def outlier_row(bias: float) -> Row:
    """Attention's relative error with each type of cache, when 4 of the keys' 128 channels are near `bias`.

    Queries, keys and values are otherwise unit normal.
    """
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, 8, tokens, 128, generator=generator).to(DEVICE) for tokens in (16, 1024, 1024))
    k[..., :4] += bias * torch.tensor([1, -0.8, 0.6, -0.4], device=DEVICE)
    exact, row = kvops.attention(q, k, v), {"case": f"channels of up to {bias}"}
    for name, dtype in TYPES.items():
        cache = kvops.KVCache(dtype=dtype)
        cache.append(k, v)
        row[name] = 100 * ((cache.attend(q) - exact).norm() / exact.norm()).item()  # type: ignore[assignment]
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
    with torch.no_grad():
        on_model = model_rows(args) if args.filter.search("model") else []
        outliers = [outlier_row(bias) for bias in (0, 10, 30, 100, 300) if args.filter.search("outliers")]
    tables = {"model": on_model, "outliers: error of the attention result, %": outliers}
    report(args, tables, BarChart(outliers, list(TYPES), "error of the attention result, %"), timed=False)


if __name__ == "__main__":
    main()
