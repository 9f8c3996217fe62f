"""Real generate calls on real models' shapes, with random weights.

DynamicCache and the compiled StaticCache run beside kvops.
The floor is the weights (without the embedding table) and the live cache, read once at 3.0 TB/s.
"""

import gc
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from harness import DEVICE, GPU, Row, bars, chosen, parser, report, synchronize
from models import LLAMA_8B, LORA_1B, QWEN_06B, make_model

import kvops.hf

FLOOR_BYTES_PER_MS = 3.0e9
NEW_TOKENS = 64 if GPU else 6
FIRST_CALL = "the first call of a process"

METHODS: dict[str, Callable[..., Any]] = {
    "kvops": kvops.hf.generate,
    "kvops, not fused": partial(kvops.hf.generate, fuse=False),
    "kvops, compile": partial(kvops.hf.generate, compile=True),
    "DynamicCache": lambda model, **kwargs: model.generate(**kwargs),
    "StaticCache, compiled": lambda model, **kwargs: model.generate(**kwargs, cache_implementation="static"),
}


class Case(NamedTuple):
    batch: int
    context: int
    padded: bool
    method: str
    model: str = LLAMA_8B

    @property
    def shape(self) -> str:
        model = "" if self.model == LLAMA_8B else f"{self.model}, "
        return f"{model}{self.batch} x {self.context}{', padded' * self.padded}"


def all_cases() -> dict[str, Case]:
    cases = [
        Case(batch, context, padded, method)
        for batch, context in ((1, 1024), (1, 32768), (8, 8192), (32, 4096))
        for padded in (False, True)
        for method in METHODS
        if "," not in method or (GPU and context in (1024, 8192) and not padded)
    ]
    eager = [method for method in METHODS if "compile" not in method]
    cases += [Case(1, 1024, False, method, QWEN_06B) for method in eager]
    cases += [Case(8, 256, True, method, LORA_1B) for method in eager]
    return {f"{case.shape}: {case.method}": case for case in cases}


class Clock:
    """A streamer that notes when each token reaches the host, and the driver's count of memory."""

    def __init__(self) -> None:
        synchronize()
        self.times, self.used, self.total = [time.perf_counter()], 0, 0.0

    def put(self, tokens: torch.Tensor) -> None:
        if tokens.ndim == 1:
            self.times.append(time.perf_counter())
            # cuDNN is the best SDPA for a prefill, but plans anew for each length that decoding brings.
            torch.backends.cuda.enable_cudnn_sdp(False)
            if GPU and len(self.times) in (2, NEW_TOKENS + 1):  # torch's allocator keeps its peak
                free, total = torch.cuda.mem_get_info()
                self.used = max(self.used, total - free)

    def end(self) -> None:
        torch.backends.cuda.enable_cudnn_sdp(True)


def make_inputs(model: Any, case: Case) -> dict[str, torch.Tensor]:
    batch, context = (case.batch, case.context) if GPU else (min(case.batch, 2), 16)
    ids = torch.randint(model.config.vocab_size, (batch, context), generator=torch.Generator().manual_seed(0))
    padding = (torch.arange(batch)[:, None] % 8 + 1) * case.padded
    return {
        "input_ids": ids.to(DEVICE),
        "attention_mask": (torch.arange(context) >= padding).long().to(DEVICE),
    }


def make_call(case: Case) -> Callable[..., Any]:
    model = make_model(case.model)
    return partial(METHODS[case.method], model, **make_inputs(model, case), do_sample=False, pad_token_id=0)


def timed(call: Callable[..., Any]) -> Clock:
    call(max_new_tokens=NEW_TOKENS, streamer=(clock := Clock()))
    synchronize()
    clock.total = time.perf_counter() - clock.times[0]
    return clock


def measure_first_call() -> Row:
    """Run the script twice: the first run also fills Triton's cache on disk."""
    call = make_call(Case(1, 1024, False, "kvops"))
    first, *later = (timed(call).total for _ in range(4))
    return {"case": FIRST_CALL, "first, s": first, "later, s": statistics.median(later)}


def measure(case: Case, first_logits: dict[str, torch.Tensor]) -> Row:
    model, call = make_model(case.model), make_call(case)
    tokens = make_inputs(model, case)["input_ids"].numel()
    torch.compiler.reset()  # or a second batch size would be compiled for all sizes
    gc.collect()
    if GPU:
        torch.cuda.empty_cache()

    # Random weights leave near ties, so all methods are made to take the same tokens, and logits compared.
    forced = [lambda ids, scores: torch.zeros_like(scores).index_fill_(1, ids[0, :1], 1)]
    warm_up = NEW_TOKENS if "Static" in case.method else 6  # a StaticCache compiles for its length
    logits = call(
        max_new_tokens=warm_up,
        logits_processor=forced,
        return_dict_in_generate=True,
        output_logits=True,
        streamer=Clock(),
    ).logits[5]
    expected = first_logits.setdefault(case.shape, logits)
    assert (logits - expected).norm() < 0.15 * expected.norm(), f"{case.method} disagrees on {case.shape}"

    rounds = 3 if tokens <= 2048 and GPU else 1
    capturing = []
    for _ in range(rounds if rounds > 1 and "kvops" in case.method else 0):
        model.config.revision = time.perf_counter()  # any change to the model makes kvops capture again
        capturing.append(timed(call).total)
    clocks = [timed(call) for _ in range(rounds)]

    config = model.config
    weights = sum(p.nbytes for p in model.parameters()) - model.get_input_embeddings().weight.nbytes
    cache = tokens * config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * 2
    per_token = 1000 * statistics.median(
        b - a for c in clocks for a, b in zip(c.times[1:], c.times[2:], strict=False)
    )
    floor = (weights + cache) / FLOOR_BYTES_PER_MS
    return {
        "case": case.shape,
        "method": case.method,
        "ms a token": per_token,
        "floor": floor,
        "x floor": per_token / floor,
        "first token, ms": 1000 * statistics.median(c.times[1] - c.times[0] for c in clocks),
        "whole call, ms": 1000 * statistics.median(c.total for c in clocks),
        **({"with a capture, ms": 1000 * statistics.median(capturing)} if capturing else {}),
        "peak GiB": max(c.used for c in clocks) / 2**30,
    }


def main() -> None:
    args = parser(__doc__).parse_args()
    first_logits: dict[str, torch.Tensor] = {}
    first: list[Row] = []
    rows: list[Row] = []
    for _, case in chosen({FIRST_CALL: None} | all_cases(), args.filter):
        if case is None:
            first.append(measure_first_call())
        else:
            rows.append(measure(case, first_logits))

    def plot(figure: Any) -> None:
        by_shape: dict[str, Row] = {}
        for row in rows:
            by_shape.setdefault(row["case"], {"case": row["case"]})[row["method"]] = row["ms a token"]
        label = f"ms a token (batch x context; {LLAMA_8B} unless named)"
        bars(figure, list(by_shape.values()), list(METHODS), label, lambda row, method: row[method])

    report(args, {f"generate, {NEW_TOKENS} new tokens": rows, "1 x 1024": first}, plot)


if __name__ == "__main__":
    main()
