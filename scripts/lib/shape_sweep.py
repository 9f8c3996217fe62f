"""bench_kernels.py's cases on unusual shapes, beside torch's best: copies, sums, decode and prefill.

They find the cliffs in speed that round shapes hide. Attention's rows have one length, which suits SDPA.
"""

import math
import random
from collections.abc import Callable
from functools import partial
from itertools import cycle, product
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend

from lib import paged_peers
from lib.cli import Row
from lib.harness import FP8, GPU, randn
from lib.op_cases import OpCase, concat_case, copy_case, repeat_case, sum_case
from lib.paged_peers import Batch, BatchSpec, Call, Request

BF16, FP32 = torch.bfloat16, torch.float32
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
DTYPE_WEIGHTS = {BF16: 10, torch.float16: 3, FP32: 1, FP8: 1, torch.int8: 1}  # how often each is drawn
MIN_ELEMENTS, MAX_ELEMENTS = 4 << 20, 128 << 20  # of a case's keys. Fewer would time a launch, not a kernel.


class Shape(NamedTuple):
    batch: int
    tokens: int
    q_heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype = BF16

    def __str__(self) -> str:
        return "{} x {}, {}/{} x {}, {}".format(*self).replace("torch.", "")

    def keys(self, tokens: int | None = None) -> torch.Tensor:
        """Random keys, [batch, kv_heads, tokens, head_dim]."""
        return randn(self.batch, self.kv_heads, tokens or self.tokens, self.head_dim, dtype=self.dtype)

    def token_major_keys(self) -> torch.Tensor:
        """The shape of `keys`, laid out as a projection leaves it: a token's heads lie together."""
        return randn(self.batch, self.tokens, self.kv_heads, self.head_dim, dtype=self.dtype).transpose(1, 2)


def _time_operation(make_case: Callable[[Shape], OpCase], shape: Shape) -> Row:
    """Checks and times a copy or a sum, on kvops and on torch."""
    return make_case(shape if GPU else shape._replace(batch=2, tokens=3)).measure()


def _time_attention(kvops_peer: Callable[[Batch], Call | None], phase: str, shape: Shape) -> Row:
    """Checks and times a "decode" step or a "prefill", on one kvops peer and on SDPA's fastest back end."""
    tokens = shape.tokens if GPU else 9
    requests = [Request((), tokens, tokens if phase == "prefill" else 1)] * shape.batch
    spec = BatchSpec([], requests, (shape.q_heads, shape.kv_heads), shape.head_dim, shape.dtype)
    backends = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
    sdpa_peers = {
        f"torch: {backend.name}": partial(paged_peers.dense_sdpa, backend=backend) for backend in backends
    }
    return paged_peers.time_peers(spec, {"kvops": kvops_peer, **sdpa_peers})


OPERATIONS: dict[str, Callable[[Shape], OpCase]] = {
    "copy BTHD to BHTD": lambda shape: copy_case(shape.token_major_keys, shape.dtype),
    "copy out of a longer cache": lambda shape: copy_case(
        lambda: shape.keys(2 * shape.tokens)[:, :, : shape.tokens], shape.dtype
    ),
    "copy by concat": lambda shape: concat_case(lambda: (shape.keys(), shape.keys(1)), 2),
    "copy by repeat_kv": lambda shape: repeat_case(
        shape.keys, min(max(shape.q_heads // shape.kv_heads, 2), 8)
    ),
    "sum over tokens": lambda shape: sum_case(shape.keys, 2),
    "sum over head_dim": lambda shape: sum_case(shape.keys, 3),
}
CACHES = {
    "KVCache": paged_peers.kv_cache,
    "PagedCache": paged_peers.paged_cache,
    "pages": paged_peers.paged_attention,
}
# The kinds of case, each with the function that times it on a shape. A seed's shapes depend on this order.
KINDS = {kind: partial(_time_operation, make_case) for kind, make_case in OPERATIONS.items()} | {
    f"{phase} on {cache}": partial(_time_attention, CACHES[cache], phase)
    for phase, cache in product(("decode", "prefill"), CACHES)
}


def _draw_shape(rng: random.Random, kind: str) -> tuple[str, Shape]:
    """A model's name, and a shape with its heads and a log-uniform batch and length."""

    def log_uniform(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    model, is_prefill = rng.choice(list(MODELS)), kind.startswith("prefill")
    dtypes = [x for x in DTYPE_WEIGHTS if kind.endswith("Cache") or x.itemsize > 1]  # only caches have 8 bits
    (dtype,) = rng.choices(dtypes, [DTYPE_WEIGHTS[x] for x in dtypes])
    max_batch, max_tokens = (64, 8192) if is_prefill else (256, 65536)
    while True:
        shape = Shape(log_uniform(1, max_batch), log_uniform(128, max_tokens), *MODELS[model], dtype)
        heads = shape.q_heads if is_prefill else shape.kv_heads
        if MIN_ELEMENTS <= shape.batch * shape.tokens * heads * shape.head_dim <= MAX_ELEMENTS:
            return model, shape


def random_cases(seed: int, count: int) -> dict[str, Callable[[], Row]]:
    """`count` cases by name, which take the KINDS in turn, each on a random shape."""

    def measure(kind: str, shape: Shape) -> Row:
        torch.cuda.empty_cache()  # blocks cached for the shape before would only fragment the memory
        return KINDS[kind](shape)

    rng, cases = random.Random(seed), dict[str, Callable[[], Row]]()
    for i, kind in zip(range(count), cycle(KINDS)):
        model, shape = _draw_shape(rng, kind)
        cases[f"sweep {i}: {kind}, {model}, {shape}"] = partial(measure, kind, shape)
    return cases


def cliff_cases() -> dict[str, Callable[[], Row]]:
    """Cases by name, on ordinary shapes where a kernel is apt to fall off its limit.

    Copies of 128 MiB at widths that are no power of two, decode batches that just overfill the GPU, and
    prefill with wide heads, in 8 bits and in fp32.
    """
    copies = [Shape(7, (128 << 20) // (7 * 6 * dim * BF16.itemsize), 6, 6, dim) for dim in range(40, 257, 8)]
    decode = [(20, 3000, 32, 8, 64), (17, 3000, 32, 8, 128), (5, 4000, 32, 32, 96), (24, 4096, 14, 2, 64)]
    prefill = [Shape(2, 4096, 16, 8, dim) for dim in (128, 192, 256)]
    prefill += [Shape(2, 4096, 16, 8, 128, dtype) for dtype in (FP8, torch.int8)]
    prefill += [Shape(1, 2048, 16, 16, dim, FP32) for dim in (128, 256)]
    cases = [
        *product(copies, ["copy BTHD to BHTD"]),
        *product([Shape(*sizes) for sizes in decode], ["decode on KVCache", "decode on PagedCache"]),
        *product(prefill, ["prefill on KVCache", "prefill on PagedCache"]),
    ]
    return {f"cliff: {kind}, {shape}": partial(KINDS[kind], shape) for shape, kind in cases}
