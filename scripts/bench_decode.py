"""Real generate calls on real models' shapes, with random weights.

DynamicCache and the compiled StaticCache run beside kvops.
The floor is the weights (without the embedding table) and the live cache, read once at 3.0 TB/s.
"""

import gc
import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from lib.harness import DEVICE, GPU, Row, bars, chosen, parser, report, synchronize
from lib.models import LLAMA_8B, LORA_1B, QWEN_06B, make_model
from torch.nn.functional import pad

import kvops.hf

FLOOR_BYTES_PER_MS = 3.0e9
NEW_TOKENS = 64 if GPU else 6
FORCED, CHECKED_ROWS = 5, 2
FIRST_CALL = "the first call of a process"
MARKED = "kvops, a marked hook"


def with_a_marked_hook(model: Any, **kwargs: Any) -> Any:
    """It steers by nothing, so that the logits can be checked."""
    mlp = model.model.layers[-1].mlp
    with mlp.register_forward_hook(kvops.hf.replayable(lambda module, args, hidden: hidden + 0)):
        return kvops.hf.generate(model, **kwargs)


METHODS: dict[str, Callable[..., Any]] = {
    "kvops": kvops.hf.generate,
    "kvops, not fused": partial(kvops.hf.generate, fuse=False),
    "kvops, compile": partial(kvops.hf.generate, compile=True),
    MARKED: with_a_marked_hook,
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
        if "," not in method or (GPU and context in (1024, 8192) and not padded and method != MARKED)
    ]
    eager = [method for method in METHODS if "compile" not in method]
    cases += [Case(1, 1024, False, method, QWEN_06B) for method in eager]
    cases += [Case(8, 256, True, method, LORA_1B) for method in eager if method != MARKED]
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


def forced_logits(call: Callable[..., Any], tokens: int = FORCED + 1, **inputs: Any) -> torch.Tensor:
    """Of the first rows, after FORCED new tokens of 0. Random weights leave near ties, so none is chosen."""
    force = [lambda ids, scores: torch.zeros_like(scores).index_fill_(1, ids.new_zeros(1), 1)]
    options = {"logits_processor": force, "return_dict_in_generate": True, "output_logits": True}
    return call(**inputs, **options, max_new_tokens=tokens, streamer=Clock()).logits[FORCED][:CHECKED_ROWS]


@cache
def stock_logits(case: Case) -> tuple[torch.Tensor, float]:
    """Those of one pass with no cache, and how far stock's own decoding is from them, by rounding alone."""
    model = make_model(case.model)
    ids, mask = (x[:CHECKED_ROWS] for x in make_inputs(model, case).values())
    decoded = forced_logits(make_call(case), input_ids=ids, attention_mask=mask)
    ids, mask = pad(ids, (0, FORCED)), pad(mask, (0, FORCED), value=1)
    with torch.no_grad():
        inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        logits = model(ids, **inputs, use_cache=False, logits_to_keep=1).logits[:, 0].float()
    return logits, max(float((decoded - logits).norm()), torch.finfo(model.dtype).eps * float(logits.norm()))


def measure(case: Case) -> Row:
    model, call = make_model(case.model), make_call(case)
    tokens = make_inputs(model, case)["input_ids"].numel()
    expected, rounding = stock_logits(case._replace(method="DynamicCache"))
    torch.compiler.reset()  # or a second batch size would be compiled for all sizes
    gc.collect()
    if GPU:
        torch.cuda.empty_cache()

    # A StaticCache is compiled for its length.
    logits = forced_logits(call, NEW_TOKENS if "Static" in case.method else FORCED + 1)
    assert (logits - expected).norm() < 2 * rounding, f"{case.method} disagrees on {case.shape}"

    rounds = 3 if tokens <= 2048 and GPU else 1
    capturing = []
    for _ in range(rounds if rounds > 1 and "kvops" in case.method else 0):
        model.config.revision = time.perf_counter()  # any change to the model makes kvops capture again
        capturing.append(timed(call).total)
    clocks = [timed(call) for _ in range(rounds)]

    config = model.config
    weights = sum(p.nbytes for p in model.parameters()) - model.get_input_embeddings().weight.nbytes
    cached = tokens * config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * 2
    per_token = 1000 * statistics.median(
        b - a for c in clocks for a, b in zip(c.times[1:], c.times[2:], strict=False)
    )
    floor = (weights + cached) / FLOOR_BYTES_PER_MS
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
    first: list[Row] = []
    rows: list[Row] = []
    for _, case in chosen({FIRST_CALL: None} | all_cases(), args.filter):
        if case is None:
            first.append(measure_first_call())
        else:
            rows.append(measure(case))

    def plot(figure: Any) -> None:
        by_shape: dict[str, Row] = {}
        for row in rows:
            by_shape.setdefault(row["case"], {"case": row["case"]})[row["method"]] = row["ms a token"]
        label = f"ms a token (batch x context; {LLAMA_8B} unless named)"
        bars(figure, list(by_shape.values()), list(METHODS), label, lambda row, method: row[method])

    report(args, {f"generate, {NEW_TOKENS} new tokens": rows, "1 x 1024": first}, plot)


if __name__ == "__main__":
    main()
