"""Random shapes with real models' heads, beside torch's best: copies, sums, decode and prefill.

It finds the cliffs that a fixed list of shapes hides. Attention's rows are of one length, which suits SDPA.
"""

import math
import random
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import bench_ops
import torch
from lib.harness import GPU, Row, chosen, device_time, parser, randn, report, rotation
from lib.paged_peers import Batch, Call, Regrouped, Request, Work, paged_attention, paged_cache, time_peers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import kvops

# Query heads, KV heads and head_dim.
MODELS = {
    "Falcon-7B": (71, 1, 64),
    "Gemma-2-9B": (16, 8, 256),
    "Gemma-3-1B": (4, 1, 256),
    "GPT-2": (12, 12, 64),
    "Llama-3.1-8B": (32, 8, 128),
    "Llama-3.1-70B": (64, 8, 128),
    "Llama-3.2-1B": (32, 8, 64),
    "Nemotron-4-340B": (96, 8, 192),
    "Phi-2": (32, 32, 80),
    "Phi-3-mini": (32, 32, 96),
    "Qwen2.5-0.5B": (14, 2, 64),
    "Qwen2.5-7B": (28, 4, 128),
    "Qwen3-0.6B": (16, 8, 128),
    "SmolLM2-135M": (9, 3, 64),
    "StableLM-2-12B": (32, 8, 160),
}
STORED = {
    "bfloat16": 10,
    "float16": 3,
    "float32": 1,
    "float8_e4m3fn": 1,
    "int8": 1,
}  # how often each is drawn
ELEMENTS = 4 << 20, 128 << 20  # of a case's keys. Fewer would time a launch, not a kernel.
WORST = 10


class Shape(NamedTuple):
    batch: int
    tokens: int
    q_heads: int
    kv_heads: int
    dim: int
    dtype: torch.dtype

    def keys(self, tokens: int | None = None) -> torch.Tensor:
        return randn(self.batch, self.kv_heads, tokens or self.tokens, self.dim, dtype=self.dtype)

    def token_major(self) -> torch.Tensor:
        return randn(self.batch, self.tokens, self.kv_heads, self.dim, dtype=self.dtype).transpose(1, 2)


def time_operation(make_case: Callable[[Shape], bench_ops.Case], name: str, shape: Shape) -> Row:
    case = make_case(shape if GPU else shape._replace(batch=2, tokens=3))
    peers, inputs = {"kvops": case.ours, "torch": case.theirs}, case.make()
    for call in peers.values():
        bench_ops.check(case, call, inputs)
    sets = rotation(case.make, sum(x.nbytes for x in inputs))
    return {"case": name} | {peer: device_time(call, sets) for peer, call in peers.items()}


def repeat_case(shape: Shape) -> bench_ops.Case:
    times = min(max(shape.q_heads // shape.kv_heads, 2), 8)
    ours = partial(kvops.repeat_kv, n_rep=times)
    theirs = partial(torch.repeat_interleave, repeats=times, dim=1)
    return bench_ops.Case(lambda: (shape.keys(),), ours, theirs, "copies")


def dense_tensors(batch: Batch) -> list[torch.Tensor]:
    """New copies of q, k and v, each [batch, heads, tokens, head_dim]."""
    tensors = batch.q.unflatten(0, (len(batch.counts), -1)), *torch.stack(batch.segments, 1)
    return [x.transpose(1, 2).contiguous() for x in tensors]


def kv_cache(batch: Batch) -> Call:
    q, k, v = dense_tensors(batch)
    cache = kvops.KVCache(dtype=batch.work.dtype)
    cache.append(k, v)
    return lambda: Regrouped([cache.attend(q)], list(range(len(q))))


def sdpa(batch: Batch, backend: SDPBackend) -> Call | None:
    """It has no 8-bit cache, and reads bf16 in its place."""
    q, k, v = dense_tensors(batch)
    if backend == SDPBackend.EFFICIENT_ATTENTION:  # which takes no groups, and is only the best in fp32
        if q.dtype != torch.float32:
            return None
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))

    def call() -> Regrouped:
        with sdpa_kernel(backend):
            result = scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)
        return Regrouped([result], list(range(len(q))))

    try:
        with warnings.catch_warnings(action="ignore"):
            call()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # this back end does not take the shape or the type
        return None
    return call


def time_attention(ours: dict[str, Any], prefill: bool, name: str, shape: Shape) -> Row:
    tokens = shape.tokens if GPU else 9
    requests = [Request((), tokens, tokens if prefill else 1)] * shape.batch
    work = Work([], requests, (shape.q_heads, shape.kv_heads), shape.dim, shape.dtype)
    backends = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
    return time_peers(name, work, ours | {f"torch: {x.name}": partial(sdpa, backend=x) for x in backends})


OPERATIONS: dict[str, Callable[[Shape], bench_ops.Case]] = {
    "copy BTHD to BHTD": lambda shape: bench_ops.copy_case(shape.token_major, shape.dtype),
    "copy out of a longer cache": lambda shape: bench_ops.copy_case(
        lambda: shape.keys(2 * shape.tokens)[:, :, : shape.tokens], shape.dtype
    ),
    "copy by concat": lambda shape: bench_ops.concat_case(lambda: (shape.keys(), shape.keys(1)), 2),
    "copy by repeat_kv": repeat_case,
    "sum over tokens": lambda shape: bench_ops.sum_case(shape.keys, 2),
    "sum over head_dim": lambda shape: bench_ops.sum_case(shape.keys, 3),
}
KINDS: dict[str, Callable[[str, Shape], Row]] = {
    **{kind: partial(time_operation, case) for kind, case in OPERATIONS.items()},
    **{
        f"{phase} on {cache}": partial(time_attention, {"kvops": peer}, phase == "prefill")
        for phase in ("decode", "prefill")
        for cache, peer in (("KVCache", kv_cache), ("PagedCache", paged_cache), ("pages", paged_attention))
    },
}


def draw_case(rng: random.Random, kind: str) -> tuple[str, Shape]:
    def size(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    model = rng.choice(list(MODELS))
    types = [name for name in STORED if kind.endswith("Cache") or getattr(torch, name).itemsize > 1]
    (dtype,) = rng.choices(types, [STORED[name] for name in types])
    most_rows, most_tokens = (64, 8192) if kind.startswith("prefill") else (256, 65536)
    while True:
        shape = Shape(size(1, most_rows), size(128, most_tokens), *MODELS[model], getattr(torch, dtype))
        heads = shape.q_heads if kind.startswith("prefill") else shape.kv_heads
        if ELEMENTS[0] <= shape.batch * shape.tokens * heads * shape.dim <= ELEMENTS[1]:
            return f"{kind}, {model}, {shape.batch} x {shape.tokens}, {dtype}", shape


def summary(name: str, rows: list[Row]) -> Row:
    ratios = [row["x torch's time"] for row in rows]
    return {
        "case": name,
        "shapes": len(ratios),
        "median": statistics.median(ratios),
        "geometric mean": statistics.geometric_mean(ratios),
        "worst": max(ratios),
    }


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--shapes", type=int, default=240, help="how many to draw")
    args = options.parse_args()
    rng, cases = random.Random(args.seed), {}
    for i in range(args.shapes):
        kind = list(KINDS)[i % len(KINDS)]
        name, shape = draw_case(rng, kind)
        cases[f"{i}: {name}"] = kind, shape

    families: dict[str, list[Row]] = {}
    for name, (kind, shape) in chosen(cases, args.filter):
        row = KINDS[kind](name, shape)
        families.setdefault(kind.split()[0], []).append(row | {"x torch's time": row["kvops"] / row["torch"]})
        if GPU:
            torch.cuda.empty_cache()
    rows = sorted((row for each in families.values() for row in each), key=lambda row: -row["x torch's time"])

    def plot(figure: Any) -> None:
        axes = figure.subplots()
        for family, each in families.items():
            axes.scatter(
                [row["torch"] for row in each], [row["x torch's time"] for row in each], 9, label=family
            )
        axes.axhline(1, color="black", linestyle="--", linewidth=0.8)
        axes.set(xscale="log", yscale="log", xlabel="torch's best, microseconds", ylabel="kvops, x that time")
        axes.legend(frameon=False)

    tables = {
        "x the time of torch's best": [summary(*each) for each in (families | {"all": rows}).items()],
        "furthest behind, microseconds": rows[:WORST],
    }
    report(args, tables, plot, {"seed": args.seed})


if __name__ == "__main__":
    main()
