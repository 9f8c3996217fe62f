"""The checks of `stress.py` on single calls: random layouts, every kernel once, and huge tensors."""

import functools
import itertools
import math
import multiprocessing
import random
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

import kvops
from kvops import reference
from kvops.cache.access import attend_latent
from kvops.ops import experts, fused, linear
from kvops.ops.recurrent import Convolution, Rule, Scan
from kvops.ops.sample import Edit, Sampling, sample
from kvops.ops.score import score
from kvops.paged import access
from lib.harness import DEVICE, FP8, GPU, check_close, randn

# The relative error that attention may have, by the stored type. None stores the bf16 inputs as they are.
ERRORS = {torch.float32: 1e-5, torch.bfloat16: 0.005, None: 0.005, FP8: 0.06, torch.int8: 0.02}
INTEGER_TYPES = [torch.bool, torch.int8, torch.int32, torch.int64]
FLOAT_TYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def same(actual: Any, expected: torch.Tensor) -> None:
    if actual.dtype != expected.dtype or not torch.equal(actual, expected):
        raise AssertionError(f"{actual.dtype} {list(actual.shape)} differs from torch's result")


near = functools.partial(check_close, tolerance=0.02)


def scattered(rng: random.Random, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Small whole numbers, so that every sum is exact, in a random layout that ends with its allocation."""
    order = list(reversed(range(len(shape))))
    if rng.random() < 0.4:
        rng.shuffle(order)
    strides, reach = [0] * len(shape), 1
    for dim in order:
        strides[dim] = reach * rng.choice([1] * 7 + [2])
        reach = strides[dim] * shape[dim] + rng.choice([0, 0, 0, 1, 16])
    offset = rng.choice([0, 0, 1, 2, 4])
    size = offset + 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    return torch.randint(4, (size,), device=DEVICE).to(dtype).as_strided(shape, strides, offset)


def random_case(seed: int) -> None:
    rng = random.Random(seed)
    dtype = rng.choice(INTEGER_TYPES + FLOAT_TYPES)
    operation = rng.choice(["copy", "copy", "concat", "repeat_kv", "interleave", "sum", "sum"])
    shape = [
        rng.choice([1, 2, 3, 7, 16, 33, 64, 128, 1000])
        for _ in range(4 if operation == "repeat_kv" else rng.randint(1, 5))
    ]
    while math.prod(shape) > (2**20 if GPU else 2**10):
        shape[shape.index(max(shape))] //= 3
    x, y, dim = scattered(rng, shape, dtype), scattered(rng, shape, dtype), rng.randrange(len(shape))
    dims = rng.sample(range(len(shape)), dim + 1)
    target = rng.choice([dtype, dtype, torch.float32])
    calls: dict[str, tuple[Callable[[torch.Tensor], Any], Callable[[], torch.Tensor]]] = {
        "copy": (lambda out: kvops.copy(out, x), lambda: x.to(target)),
        "concat": (lambda out: kvops.concat([x, y], dim, out=out), lambda: torch.cat([x, y], dim)),
        "repeat_kv": (lambda out: kvops.repeat_kv(x, 3, out=out), lambda: x.repeat_interleave(3, 1)),
        "interleave": (lambda out: kvops.interleave(x, y, out=out), lambda: torch.stack([x, y], -1)),
        "sum": (lambda out: kvops.sum(x, dims, out=out), lambda: x.double().sum(dims).to(x.sum().dtype)),
    }
    ours, theirs = calls[operation]
    expected = theirs()
    out = scattered(rng, expected.shape, expected.dtype)
    whole = out.as_strided((out.untyped_storage().nbytes() // out.itemsize,), (1,), 0)
    twin = whole.clone()
    twin.as_strided(out.shape, out.stride(), out.storage_offset()).copy_(expected)
    ours(out)
    if not torch.equal(whole, twin):
        raise AssertionError(f"random case {seed} ({operation}, {dtype}, {shape}) differs from torch")


def random_layouts(cases: int, processes: int) -> None:
    """Most of the time goes to compiling, hence the processes."""
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(random_case, range(cases), chunksize=10))


def probe(positions: torch.Tensor, heads: int = 1, dim: int = 16) -> tuple[torch.Tensor, torch.Tensor]:
    """With keys and queries of 0, attention gives the mean of the values that it sees."""
    values = positions.float()[:, None, :, None].expand(-1, heads, -1, dim)
    return torch.zeros_like(values), values


def check_attention(
    result: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    error: float,
    window: int | None = None,
    starts: torch.Tensor | None = None,
) -> None:
    """Against SDPA in fp64, by the norm of the difference."""
    key = torch.arange(k.shape[2], device=DEVICE)
    position = key[-q.shape[2] :, None]
    seen = (key <= position) & (key > position - (window or len(key)))
    if starts is not None:
        seen = seen & (key >= starts.view(-1, 1, 1, 1))
    exact = scaled_dot_product_attention(q.double(), k.double(), v.double(), seen, enable_gqa=True)
    check_close(result, exact, error, f"attention over keys of {list(k.shape)}")


def pages_and_forks(window: int | None, dtype: torch.dtype | None) -> None:
    """A prefill, then its forks in one step, as they are and through `paged_attention`."""
    cache = kvops.PagedCache(1, window=window, dtype=dtype)
    sequences = [cache.sequence()]
    for counts in ([300], [1, 2, 1, 1, 1, 20, 1]):
        sequences += [sequences[0].fork() for _ in counts[1:]]
        with cache.step(sequences, counts, pad_to=8):
            positions = cache.positions
            k, v = probe(positions[None], 2, 72)
            cache.append(0, k, v)
            means = cache.attend(0, k.repeat(1, 2, 1, 1))[0, 3, :, 71]
        oldest = (positions - (window or 2**30) + 1).clamp(min=0)
        torch.testing.assert_close(means, (oldest + positions) / 2, rtol=1e-5, atol=0)
    pages = probe(torch.arange(320, device=DEVICE).view(20, 16), 2, 72)[1].transpose(1, 2).half()
    table = torch.arange(20, device=DEVICE).expand(2, -1)
    ints = functools.partial(torch.tensor, device=DEVICE)
    q = pages.new_zeros(41, 4, 72)
    result = kvops.paged_attention(q, pages, pages, table, ints([320, 99]), cu_seqlens_q=ints([0, 1, 41]))
    torch.testing.assert_close(result[:, 0, 0], (ints([319, *range(59, 99)]) / 2).half())


def small_layers() -> None:
    """Widths that fill no tile."""
    x, heads, norm = randn(3, 7, 1000), randn(3, 7, 5, 72).transpose(1, 2), fused.Norm(randn(72), 1e-6, 1.0)
    cos, sin = randn(2, 3, 7, 72)
    close = functools.partial(torch.testing.assert_close, rtol=0.02, atol=0.02, check_dtype=False)
    close(fused.rms_norm(heads, norm, heads)[1], reference.rms_norm(heads * 2, *norm))
    gate, up = x.chunk(2, 2)
    close(fused.gated(gate, up, gelu=False), reference.gated(gate, up, gelu=False))
    normed = fused.rope(heads, heads[:, :2], cos, sin, (norm, norm))[0]
    close(normed, reference.rope(reference.rms_norm(heads, *norm), cos, sin))
    cos, sin = cos[..., :20], sin[..., :20]
    close(fused.rope(heads, heads[:, :2], cos, sin)[1], reference.rope(heads[:, :2], cos, sin))


def attention_tiles() -> None:
    """Decoding's and the tallest, for heads of one tile and of two, and latent attention's."""
    for dim, dtype in itertools.product((96, 128, 256), (torch.bfloat16, torch.float32)):
        k, v = randn(2, 1, 1, 300, dim, dtype=dtype)
        for queries in (1, 150):
            q = randn(1, 4, queries, dim, dtype=dtype)
            check_attention(kvops.attention(q, k, v), q, k, v, ERRORS[dtype])
    q, latents, rotated = randn(2, 16, 1, 576), randn(2, 1, 300, 512), randn(2, 1, 300, 64)
    for stored in (None, FP8):
        cache = kvops.KVCache(dtype=stored)
        cache.append(latents, rotated)
        result = attend_latent(cache, q, 512, scale=None)
        check_attention(result, q, torch.cat([latents, rotated], 3), latents, ERRORS[stored])


def experts_and_draws() -> None:
    for tokens in (1, 70, 330):
        x = randn(tokens, 136)
        weight = randn(5, 72, 136)
        choices = torch.randint(5, (tokens, 2), device=DEVICE)
        result = experts.multiply(x, weight, None, experts.route(choices, 5), False)
        exact = torch.einsum("tkoi,ti->tko", weight[choices].double(), x.double()).flatten(0, 1)
        torch.testing.assert_close(result, exact.bfloat16())
        shares, choices = experts.top_k(randn(2, tokens, 5), 2, True, x.dtype)
        result = experts.multiply_fused(x, weight, None, experts.route(choices, 5), False, False, shares)
        gate, up = torch.einsum("tkoi,ti->kto", weight[choices].double(), x.double()).chunk(2, 2)
        near(result, reference.gated(gate, up, False) * shares.T[..., None])
    logits, keys = randn(3, 50257, dtype=torch.float32), np.arange(3, dtype=np.uint64)
    samplings = [Sampling(), Sampling(False, top_k=1), Sampling(False, top_p=1e-9, needs_logprob=False)]
    same(sample(logits, range(3), keys, samplings)[0], logits.argmax(1))
    same(score(logits, torch.tensor([[2, 50256]], device=DEVICE))[2].long(), logits[2:].argmax(1))
    best, second = logits.topk(2).indices.T
    edits = [Edit(array("q", [50256] * 9), 4, array("q", [token])) for token in best.tolist()]
    same(sample(logits, range(3), keys, samplings, edits)[0], second)


def products() -> None:
    """Each kind of weight under LoRA, with rows and tokens that fill no tile."""
    inputs, outputs, types = 1088, 72, linear.Types(torch.bfloat16, torch.bfloat16)
    packed, scales = (torch.randint(256, (inputs * outputs // n,), device=DEVICE).byte() for n in (2, 64))
    nested = tuple(torch.rand(n, device=DEVICE) for n in (256, 5, 1))
    four_bits = linear.FourBits(packed, (outputs, inputs), tuple(range(-8, 8)), 64, scales, nested)
    weights: list[Any] = [randn(outputs, inputs), randn(outputs, inputs).float(), four_bits]
    for weight, tokens in itertools.product(weights, (1, 70)):
        adapter = linear.Adapter(randn(5, inputs).float(), randn(outputs, 5).float(), 0.5)
        x, layer = randn(tokens, inputs), linear.Linear(weight, randn(outputs), (adapter,))
        plain = reference.from_four_bits(*weight, x.dtype) if weight is four_bits else weight
        y, norm = reference.linear(x, plain, *layer[1:], x.dtype), fused.Norm(randn(outputs), 1e-6, 0.0)
        near(linear.project(x, [layer, layer], types)[1], y)
        near(linear.project_gated(x, layer, layer, types, False), reference.gated(y, y, False))
        near(fused.rms_norm(y, norm, linear.project_in_parts(x, layer, types))[0], 2 * y)


def recurrent_state() -> None:
    """A prompt of several pieces, and then a token."""
    heads = randn(3)
    cache = access.new_cache([None], 3, heads.device, None)
    sequence, states = cache.sequence(), dict[int, torch.Tensor]()
    for tokens in (150, 1):
        (q, k, v), dt = randn(3, tokens, 3, 40) / 4, randn(tokens, 3)
        scans = [Scan(q, k, v, dt, dt, heads, heads, heads, Rule(delta)) for delta in (True, False)]
        operations: list[Any] = [Convolution(v.flatten(1), randn(120, 4), None, True), *scans]
        with cache.step([sequence], tokens):
            cache.append(0, *[k.transpose(0, 1)[None]] * 2)
            for i, each in enumerate(operations):
                state = states.setdefault(i, v.new_zeros(each.format().shape, dtype=each.format().dtype))
                near(access.advance(cache, i, each), each.with_torch(slice(None), state))
        arguments = q, k, v[0, 0], 1e-6, 40, False
        near(fused.gated_norm(*arguments), reference.gated_norm(*arguments))


def copies_and_sums() -> None:
    for seed in range(40 if GPU else 4):
        random_case(seed)
    for summed in (randn(2, 40001), randn(9000, 48), randn(999, 17)):  # ragged runs, and two launches
        for dim in (0, 1):
            torch.testing.assert_close(kvops.sum(summed, dim), summed.double().sum(dim).bfloat16())
    x = randn(3, 67, 72)
    same(kvops.copy(x.new_empty(3, 72, 67), x.mT), x.mT)
    x = randn(2, 1100, 6, 40).transpose(1, 2)  # large enough to be cut into vectors
    same(kvops.copy(x.new_empty(x.shape), x), x)


def caches(dtype: torch.dtype | None) -> None:
    for window in (None, 70):
        pages_and_forks(window, dtype)
        cache = kvops.KVCache(capacity=1, window=window, dtype=dtype)
        k, v = randn(3, 2, 295, 72), randn(3, 2, 295, 40)
        for start, stop in itertools.pairwise((0, 1, 4, 294, 295)):
            q, starts = randn(3, 4, stop - start, 72), torch.tensor([0, -5, start], device=DEVICE)
            cache.append(k[:, :, start:stop], v[:, :, start:stop])
            result = cache.attend(q, seq_starts=starts)
            check_attention(result, q, k[:, :, :stop], v[:, :, :stop], ERRORS[dtype], window, starts)
        for rows in ([2, 0, 1], [1, 1]):
            held: Any = cache.keys
            expected = held[rows]
            cache.reorder(rows)
            same(cache.keys, expected)


def past_32_bits() -> None:
    """More than 2**31 elements, all of them touched."""
    tokens = 2**20 + 3 if GPU else 67
    x = torch.randint(-8, 8, (2, 8, tokens, 128), dtype=torch.int8, device=DEVICE)
    same(kvops.copy(x.new_empty(x.mT.shape), x.mT), x.mT)
    same(kvops.copy(x.new_empty(x.shape, dtype=torch.half), x), x.half())
    same(kvops.slice_set(x.new_empty(2, 8, tokens, 129), x, 3, 1)[..., 1:], x)
    same(kvops.copy2d(torch.empty_like(x), x, x.numel(), 1, dst_stride=1, src_stride=1), x)
    column = x.new_empty(x.numel(), 3)  # more than 2**31 rows
    same(kvops.copy(column[:, :2], x.view(-1, 1))[:, 1], x.view(-1))
    same(kvops.sum(column[:, :2], 1, dtype=torch.int8), 2 * x.view(-1))
    del column
    same(kvops.concat([x, x[:, :, :1]], 2), torch.cat([x, x[:, :, :1]], 2))
    same(kvops.repeat_kv(x, 2), x.repeat_interleave(2, 1))
    same(kvops.interleave(x, -x), torch.stack([x, -x], -1))
    for dims in (3, 2, 0, (0, 1, 2, 3)):
        same(kvops.sum(x, dims, dtype=torch.int8), x.sum(dims, dtype=torch.int8))
    v = x.half()
    same(kvops.attention(v, v, v, window=1), v)


def a_million_tokens() -> None:
    length, step = (2**20, 2**16) if GPU else (64, 32)
    for dtype in (torch.float32, FP8):
        cache = kvops.KVCache(dtype=dtype)
        for start in range(0, length, step):
            k, v = probe(torch.arange(start, start + step, device=DEVICE).expand(3, -1), 8, 128)
            cache.append(k, v)
        cache.reorder([1, 2, 0])
        starts = torch.tensor([0, length // 2, length - 1], device=DEVICE)
        means = cache.attend(k[:, :, :1], seq_starts=starts)
        expected = ((starts + length - 1) / 2).view(3, 1, 1, 1).expand_as(means)
        torch.testing.assert_close(means, expected, rtol=1e-4, atol=0)
