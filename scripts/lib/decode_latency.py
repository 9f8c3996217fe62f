"""bench_jobs.py's measurement of a decode step in `generate`, beside its floor and transformers' caches."""

import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

import kvops.hf
from lib.engines import STOCK, Results
from lib.generate_calls import FORCED_TOKENS, GREEDY, Inputs, forced_logits, padded_logits, random_prompts
from lib.harness import BYTES_PER_SECOND, DEVICE, GPU, free_memory, synchronize, timed
from lib.models import LLAMA_8B, LORA_1B, QWEN_06B, Model, cached_model, kv_bytes_per_token

NEW_TOKENS = 64 if GPU else 6
CHECKED_ROWS = 2


def _generate_with_hook(model: Model, **kwargs: Any) -> Any:
    """`kvops.hf.generate` under a replayable steering hook. It adds 0, so that the logits can be checked."""
    mlp = model.model.layers[-1].mlp
    with mlp.register_forward_hook(kvops.hf.replayable(lambda module, args, hidden: hidden + 0)):
        return kvops.hf.generate(model, **kwargs)


# By variant and engine. Each is called as `generate(model, **kwargs)`.
METHODS: dict[tuple[str, str], Callable[..., Any]] = {
    ("plain", "kvops"): kvops.hf.generate,
    ("plain", STOCK): lambda model, **kwargs: model.generate(**kwargs),
    ("not fused", "kvops"): partial(kvops.hf.generate, fuse=False),
    ("a marked hook", "kvops"): _generate_with_hook,
    ("compiled", "kvops"): partial(kvops.hf.generate, compile=True),
    ("compiled", STOCK): lambda model, **kwargs: model.generate(**kwargs, cache_implementation="static"),
}


class Shape(NamedTuple):
    batch: int
    context: int
    padded: bool = False
    model: str = LLAMA_8B

    def __str__(self) -> str:
        size = {LLAMA_8B: "8B", QWEN_06B: "0.6B", LORA_1B: "1B with LoRA"}[self.model]
        return f"{size} at {self.batch} x {self.context}{', padded' * self.padded}"

    def inputs(self) -> Inputs:
        """input_ids and attention_mask, each [batch, context]. If padded, rows lose 1 to 8 first tokens."""
        batch, context = (self.batch, self.context) if GPU else (min(self.batch, 2), 16)
        padding = (torch.arange(batch)[:, None] % 8 + 1) * self.padded
        mask = (torch.arange(context) >= padding).long().to(DEVICE)
        return random_prompts(cached_model(self.model), batch, context) | {"attention_mask": mask}


class TokenClock:
    """A streamer that notes when each token reaches the host, and the most device memory in use."""

    def __init__(self) -> None:
        synchronize()
        self.times, self.peak_bytes = [time.perf_counter()], 0

    def put(self, tokens: torch.Tensor) -> None:
        if tokens.ndim == 1:  # a new token for each row; the prompt has two axes
            self.times.append(time.perf_counter())
            # cuDNN is the best SDPA for a prefill, but plans anew for each length that decoding brings.
            torch.backends.cuda.enable_cudnn_sdp(False)
            if GPU and len(self.times) in (2, NEW_TOKENS + 1):  # torch's allocator keeps its peak reserved
                free, total = torch.cuda.mem_get_info()
                self.peak_bytes = max(self.peak_bytes, total - free)

    def end(self) -> None:
        torch.backends.cuda.enable_cudnn_sdp(True)


@cache
def _expected_logits(shape: Shape) -> tuple[torch.Tensor, float]:
    """What `forced_logits` should give for the first rows, by a forward pass with no cache, and a tolerance.

    The tolerance is how far stock's own decoding is from those logits, by rounding alone.
    """
    model = cached_model(shape.model)
    ids, mask = (x[:CHECKED_ROWS] for x in shape.inputs().values())
    stock = partial(model.generate, input_ids=ids, attention_mask=mask, streamer=TokenClock())
    decoded = forced_logits(stock)
    logits = padded_logits(model, pad(ids, (0, FORCED_TOKENS)), mask, 1)[:, 0]
    return logits, max(float((decoded - logits).norm()), torch.finfo(model.dtype).eps * float(logits.norm()))


def measure_decode(shape: Shape, variant: str, engine: str) -> Results:
    """Checks and times one of METHODS. The floor reads the weights and the prompts' cache once a step."""
    model, inputs = cached_model(shape.model), shape.inputs()
    generate, tokens = partial(METHODS[variant, engine], model, **inputs), inputs["input_ids"].numel()
    expected, rounding = _expected_logits(shape)
    torch.compiler.reset()  # or a second batch size would be compiled for all sizes
    free_memory()

    # The check is the warm-up too, and a StaticCache is compiled for its length.
    logits = forced_logits(partial(generate, streamer=TokenClock()), NEW_TOKENS)[:CHECKED_ROWS]
    assert (logits - expected).norm() < 2 * rounding, f"{engine}, {variant}, disagrees on {shape}"

    def time_call() -> tuple[float, TokenClock]:
        clock = TokenClock()
        return timed(partial(generate, **GREEDY, max_new_tokens=NEW_TOKENS, streamer=clock))[0], clock

    rounds = 3 if tokens <= 2048 and GPU else 1
    with_capture = []
    for _ in range(rounds if rounds > 1 and engine == "kvops" else 0):
        model.config.revision = time.perf_counter()  # any change to the model makes kvops capture again
        with_capture.append(time_call()[0])
    whole_calls, clocks = zip(*(time_call() for _ in range(rounds)), strict=True)

    seconds = {
        "ms a token": [b - a for clock in clocks for a, b in pairwise(clock.times[1:])],
        "ms to the first token": [clock.times[1] - clock.times[0] for clock in clocks],
        "ms": list(whole_calls),
        "ms with a capture": with_capture,
    }
    results = {unit: {engine: 1000 * statistics.median(each)} for unit, each in seconds.items() if each}
    weights = sum(p.nbytes for p in model.parameters()) - model.get_input_embeddings().weight.nbytes
    results["ms a token"]["floor"] = 1000 * (weights + tokens * kv_bytes_per_token(model)) / BYTES_PER_SECOND
    return results | {"peak GiB": {engine: max(clock.peak_bytes for clock in clocks) / 2**30}}
