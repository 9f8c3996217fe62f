"""Whole calls of 64 new tokens beyond plain decoding, beside stock `generate`. Weights are random.

Beams, drafts, questions after a cached prefix, a hybrid, latent attention and mixtures of experts.
"""

import copy
import gc
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from lib.harness import DEVICE, GPU, Row, bars, chosen, parser, report, synchronize
from lib.models import DRAFT, EXPERTS, HYBRID, LATENT, LLAMA_1B, make_model
from transformers import DynamicCache

import kvops.hf
from kvops.hf.model.internals import CACHE_KEY

NEW_TOKENS, PROMPT, CYCLE = (64, 1024, 256) if GPU else (4, 24, 8)
LOOKUP, WITH_CACHE = {"prompt_lookup_num_tokens": 10}, {"return_dict_in_generate": True}
Inputs = dict[str, Any]


def random_text(model: Any, rows: int = 1, tokens: int = PROMPT) -> Inputs:
    ids = torch.randint(
        1, model.config.vocab_size, (rows, tokens), generator=torch.Generator().manual_seed(0)
    )
    return {"input_ids": ids.to(DEVICE), "attention_mask": torch.ones_like(ids, device=DEVICE)}


def repeating_text(model: Any) -> Inputs:
    """It also makes the model count in a cycle, as the text does, at the same cost a token."""
    embeddings = model.get_input_embeddings().weight.data[1 : CYCLE + 1].normal_(std=30)
    model.lm_head.weight.data[1 : CYCLE + 1] = embeddings.roll(1, 0) / 1000
    return random_text(model) | {"input_ids": torch.arange(PROMPT, device=DEVICE)[None] % CYCLE + 1}


def questions(model: Any) -> Inputs:
    """32 of 33 to 64 tokens, padded on their left, after a prefix that they share."""
    rows = 32 if GPU else 3
    inputs = random_text(model, rows, PROMPT + 2 * rows)
    inputs["input_ids"][:, :PROMPT] = inputs["input_ids"][0, :PROMPT].clone()
    for row, mask in enumerate(inputs["attention_mask"]):
        mask[PROMPT : PROMPT + row] = 0
    return inputs


class Case(NamedTuple):
    model: str = LLAMA_1B
    text: Callable[[Any], Inputs] = random_text
    options: Callable[[], Inputs] = dict
    dtype: torch.dtype = torch.bfloat16


CASES = {
    "greedy": Case(),
    "4 beams": Case(options=lambda: {"num_beams": 4}),
    "4 beams, with their scores": Case(options=lambda: {"num_beams": 4} | WITH_CACHE),
    "prompt lookup": Case(options=lambda: LOOKUP),
    "an assistant": Case(options=lambda: {"assistant_model": make_model.__wrapped__(DRAFT)}),
    "32 questions after a prefix": Case(text=questions),
    "prompt lookup, on a text that repeats": Case(text=repeating_text, options=lambda: LOOKUP),
    "a hybrid": Case(HYBRID),
    "latent attention": Case(LATENT),
    **{
        f"experts, {rows} x 128, {str(dtype).removeprefix('torch.')}": Case(
            EXPERTS, partial(random_text, rows=rows, tokens=PROMPT // 8), lambda: WITH_CACHE, dtype
        )
        for dtype in (torch.bfloat16, torch.float16, torch.float32)
        for rows in (1, 32)
    },
}


def without_cudnn(ids: torch.Tensor, scores: Any) -> bool:
    """cuDNN is stock's best SDPA for a prompt, but plans anew for each length after it."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    return False


def cached_prefix(model: Any, inputs: Inputs, kind: Any) -> Inputs:
    cache = kind(config=model.config)
    model(inputs["input_ids"][:1, :PROMPT], **{CACHE_KEY: cache}, logits_to_keep=1)
    cache.batch_repeat_interleave(len(inputs["input_ids"]))
    return {CACHE_KEY: cache}


def run(generate: Callable[..., Any], inputs: Inputs, cache: Inputs, tokens: int) -> tuple[float, float, Any]:
    """Milliseconds, the most GiB held, and the tokens."""
    cache = copy.deepcopy(cache)
    torch.backends.cuda.enable_cudnn_sdp(True)
    synchronize()
    start = time.perf_counter()
    result = generate(**inputs, **cache, max_new_tokens=tokens, do_sample=False, pad_token_id=0)
    synchronize()
    elapsed = (time.perf_counter() - start) * 1000
    mapped = getattr(getattr(result, CACHE_KEY, None), "nbytes", 0)  # kvops' cache may lie outside torch
    peak = torch.cuda.max_memory_reserved() + mapped if GPU else 0
    return elapsed, peak / 2**30, getattr(result, "sequences", result)


def likelihood(model: Any, inputs: Inputs, ids: torch.Tensor) -> float:
    """The new tokens' mean logit, in standard deviations. Near ties let right answers' tokens differ."""
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, NEW_TOKENS - 1), value=1)
    logits = model(
        ids[:, :-1],
        attention_mask=mask,
        position_ids=mask.cumsum(1) - 1,
        logits_to_keep=NEW_TOKENS,
        use_cache=False,
    ).logits.float()
    return float(logits.gather(2, ids[:, -NEW_TOKENS:, None]).mean() / logits.std())


@torch.no_grad()
def measure(name: str, case: Case) -> Row:
    model = make_model(case.model, case.dtype)
    text, options = case.text(model), case.options()
    peers = {
        "kvops": (partial(kvops.hf.generate, model, **options), kvops.hf.Cache),
        "stock": (partial(model.generate, **options, stopping_criteria=[without_cudnn]), DynamicCache),
    }
    if case.text is repeating_text:
        peers["kvops, greedy"] = partial(kvops.hf.generate, model), kvops.hf.Cache
    row: Row = {"case": name}
    likelihoods, memory = [], {}
    for peer, (generate, kind) in peers.items():
        cache = cached_prefix(model, text, kind) if case.text is questions else {}
        gc.collect()
        if GPU:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        ours = peer != "stock"
        for _ in range(1 + ours):  # graphs are kept
            run(generate, text, cache, NEW_TOKENS if ours else 3)
        runs = [run(generate, text, cache, NEW_TOKENS) for _ in range(5 if ours and GPU else 1)]
        row[peer], (_, memory[peer], ids) = statistics.median(each[0] for each in runs), runs[-1]
        likelihoods.append(likelihood(model, text, ids))
    assert min(likelihoods) > 0.9 * max(likelihoods), f"the answers to {name} differ: {likelihoods}"
    if case.model == EXPERTS:
        row |= {f"{peer}, GiB": size for peer, size in memory.items()}
    return row | {"x stock": row["stock"] / row["kvops"]}


def main() -> None:
    args = parser(__doc__).parse_args()
    warnings.simplefilter("error", kvops.hf.FallbackWarning)
    rows = [measure(name, case) for name, case in chosen(CASES, args.filter)]

    def plot(figure: Any) -> None:
        bars(figure, rows, ["kvops", "stock"], "a whole call, ms", lambda row, peer: row[peer])

    report(args, {"whole calls, ms": rows}, plot)


if __name__ == "__main__":
    main()
