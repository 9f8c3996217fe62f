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
from kvops.cache.access import attend_latent
from kvops.ops.layers import experts, fused, linear, reference
from kvops.ops.recurrent.recurrent import Convolution, Rule, Scan
from kvops.ops.sampling.sample import Edit, Sampling, sample
from kvops.ops.sampling.score import score
from kvops.paged.engine_cache import EngineCache
from lib.harness import DEVICE, FP8, GPU, check_close, randn

# The relative error that attention may have, by the stored type. None stores the bf16 inputs as they are.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 0.005, None: 0.005, FP8: 0.06, torch.int8: 0.02}
INTEGER_TYPES = [torch.bool, torch.int8, torch.int32, torch.int64]
FLOAT_TYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def assert_equal(actual: Any, expected: torch.Tensor) -> None:
    """Fails unless the types and values are equal. Unlike `assert_close`, it suits huge tensors."""
    if actual.dtype != expected.dtype or not torch.equal(actual, expected):
        raise AssertionError(f"{actual.dtype} {list(actual.shape)} differs from torch's result")


assert_near = functools.partial(check_close, tolerance=0.02)


def random_strided(rng: random.Random, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A tensor with random strides and offset, whose last element is its allocation's last.

    So the sanitizer sees any read past the end. The values are small whole numbers, so every sum is exact.
    """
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


def check_random_layout(seed: int) -> None:
    """Runs one random copy or sum, on random shapes, types and strides, and compares it with torch's."""
    rng = random.Random(seed)
    dtype = rng.choice(INTEGER_TYPES + FLOAT_TYPES)
    operation = rng.choice(["copy", "copy", "concat", "repeat_kv", "interleave", "sum", "sum"])
    shape = [
        rng.choice([1, 2, 3, 7, 16, 33, 64, 128, 1000])
        for _ in range(4 if operation == "repeat_kv" else rng.randint(1, 5))
    ]
    while math.prod(shape) > (2**20 if GPU else 2**10):
        shape[shape.index(max(shape))] //= 3
    x, y = random_strided(rng, shape, dtype), random_strided(rng, shape, dtype)
    dim = rng.randrange(len(shape))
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
    out = random_strided(rng, expected.shape, expected.dtype)
    storage = out.as_strided((out.untyped_storage().nbytes() // out.itemsize,), (1,), 0)
    # The whole allocation is compared, so that a write between the output's elements is caught too.
    expected_storage = storage.clone()
    expected_storage.as_strided(out.shape, out.stride(), out.storage_offset()).copy_(expected)
    ours(out)
    if not torch.equal(storage, expected_storage):
        raise AssertionError(f"random case {seed} ({operation}, {dtype}, {shape}) differs from torch")


def random_layouts(cases: int, processes: int) -> None:
    """Runs `check_random_layout` for many seeds, in several processes: most of the time goes to compiling."""
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(check_random_layout, range(cases), chunksize=10))


def position_kv(positions: torch.Tensor, heads: int = 1, dim: int = 16) -> tuple[torch.Tensor, torch.Tensor]:
    """Keys of 0, and values that equal `positions`: [batch, tokens] gives [batch, heads, tokens, dim] each.

    All scores are then equal, so attention gives the mean of the visible positions, which is easy to predict.
    """
    values = positions.float()[:, None, :, None].expand(-1, heads, -1, dim)
    return torch.zeros_like(values), values


def check_attention(
    result: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    tolerance: float,
    window: int | None = None,
    starts: torch.Tensor | None = None,
) -> None:
    """Compares causal attention's `result` with SDPA's in fp64. Tensors are [batch, heads, tokens, head_dim].

    `window` is a sliding window's size, and `starts`, [batch], is each row's first key after its padding.
    """
    key = torch.arange(k.shape[2], device=DEVICE)
    position = key[-q.shape[2] :, None]
    visible = (key <= position) & (key > position - (window or len(key)))
    if starts is not None:
        visible = visible & (key >= starts.view(-1, 1, 1, 1))
    exact = scaled_dot_product_attention(q.double(), k.double(), v.double(), visible, enable_gqa=True)
    check_close(result, exact, tolerance, f"attention over keys of {list(k.shape)}")


def check_paged_forks(window: int | None, dtype: torch.dtype | None) -> None:
    """Checks a PagedCache on a prefill and a ragged step of its forks, then `paged_attention` on a batch."""
    cache = kvops.PagedCache(1, window=window, dtype=dtype)
    sequences = [cache.sequence()]
    for counts in ([300], [1, 2, 1, 1, 1, 20, 1]):
        sequences += [sequences[0].fork() for _ in counts[1:]]
        with cache.step(sequences, counts, pad_to=8):
            positions = cache.positions
            k, v = position_kv(positions[None], 2, 72)
            cache.append(0, k, v)
            means = cache.attend(0, k.repeat(1, 2, 1, 1))[0, 3, :, 71]
        oldest = (positions - (window or 2**30) + 1).clamp(min=0)
        torch.testing.assert_close(means, (oldest + positions) / 2, rtol=1e-5, atol=0)
    pages = position_kv(torch.arange(320, device=DEVICE).view(20, 16), 2, 72)[1].transpose(1, 2).half()
    table = torch.arange(20, device=DEVICE).expand(2, -1)
    ints = functools.partial(torch.tensor, device=DEVICE)
    q = pages.new_zeros(41, 4, 72)
    result = kvops.paged_attention(q, pages, pages, table, ints([320, 99]), cu_seqlens_q=ints([0, 1, 41]))
    torch.testing.assert_close(result[:, 0, 0], (ints([319, *range(59, 99)]) / 2).half())


def small_layers() -> None:
    """Checks the fused RMSNorm, gated activation and RoPE against torch, at widths that fill no tile."""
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
    """Checks attention with decoding's tile and the tallest, at three head sizes, and latent attention."""
    for dim, dtype in itertools.product((96, 128, 256), (torch.bfloat16, torch.float32)):
        k, v = randn(2, 1, 1, 300, dim, dtype=dtype)
        for queries in (1, 150):
            q = randn(1, 4, queries, dim, dtype=dtype)
            check_attention(kvops.attention(q, k, v), q, k, v, TOLERANCES[dtype])
    q, latents, rotated = randn(2, 16, 1, 576), randn(2, 1, 300, 512), randn(2, 1, 300, 64)
    for stored in (None, FP8):
        cache = kvops.KVCache(dtype=stored)
        cache.append(latents, rotated)
        result = attend_latent(cache, q, 512, scale=None)
        check_attention(result, q, torch.cat([latents, rotated], 3), latents, TOLERANCES[stored])


def experts_and_draws() -> None:
    """Checks the mixture-of-experts kernels, then sampling and scoring, against torch."""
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
        assert_near(result, reference.gated(gate, up, False) * shares.T[..., None])
    logits, keys = randn(3, 50257, dtype=torch.float32), np.arange(3, dtype=np.uint64)
    samplings = [Sampling(), Sampling(False, top_k=1), Sampling(False, top_p=1e-9, needs_logprob=False)]
    assert_equal(sample(logits, range(3), keys, samplings)[0], logits.argmax(1))
    assert_equal(score(logits, torch.tensor([[2, 50256]], device=DEVICE))[2].long(), logits[2:].argmax(1))
    best, second = logits.topk(2).indices.T
    edits = [Edit(array("q", [50256] * 9), 4, array("q", [token])) for token in best.tolist()]
    assert_equal(sample(logits, range(3), keys, samplings, edits)[0], second)


def products() -> None:
    """Checks the matmul kernels on bf16, fp32 and 4-bit weights with LoRA, at sizes that fill no tile."""
    inputs, outputs, types = 1088, 72, linear.Types(torch.bfloat16, torch.bfloat16)
    packed, scales = (torch.randint(256, (inputs * outputs // n,), device=DEVICE).byte() for n in (2, 64))
    nested = tuple(torch.rand(n, device=DEVICE) for n in (256, 5, 1))
    four_bits = linear.FourBits(packed, (outputs, inputs), tuple(range(-8, 8)), 64, scales, nested)
    weights: list[Any] = [randn(outputs, inputs), randn(outputs, inputs).float(), four_bits]
    for weight, tokens in itertools.product(weights, (1, 70)):
        adapter = linear.Adapter(randn(5, inputs).float(), randn(outputs, 5).float(), 0.5)
        x, layer = randn(tokens, inputs), linear.Linear(weight, randn(outputs), (adapter,))
        plain = reference.dequantize_four_bits(*weight, x.dtype) if weight is four_bits else weight
        y, norm = reference.linear(x, plain, *layer[1:], x.dtype), fused.Norm(randn(outputs), 1e-6, 0.0)
        assert_near(linear.project(x, [layer, layer], types)[1], y)
        assert_near(linear.project_gated(x, layer, layer, types, False), reference.gated(y, y, False))
        assert_near(fused.rms_norm(y, norm, linear.project_split_k(x, layer, types))[0], 2 * y)


def recurrent_state() -> None:
    """Checks the convolution, delta rule and Mamba 2 kernels on prompts, and on runs that fill a log."""
    heads = randn(3)
    cache = EngineCache([None], heads.device, recurrent=3)
    sequence, slots = cache.sequence(), dict[int, torch.Tensor]()
    for tokens in (150, 1, 8, 8, 5, 20):
        (q, k, v), dt = randn(3, tokens, 3, 40) / 4, randn(tokens, 3)
        scans = [Scan(q, k, v, dt, dt, heads, heads, heads, Rule(delta)) for delta in (True, False)]
        operations: list[Any] = [Convolution(v.flatten(1), randn(120, 4), None, True), *scans]
        with cache.step([sequence], tokens):
            cache.append(0, *[k.transpose(0, 1)[None]] * 2)
            for i, each in enumerate(operations):
                slot = slots.setdefault(i, v.new_zeros(each.format().page_bytes, dtype=torch.uint8))
                (piece,) = cache._state.open_step("the check").metadata[-1].sequences()
                assert_near(cache.advance(i, each), each.with_torch(piece, slot))
        arguments = q, k, v[0, 0], 1e-6, 40, False
        assert_near(fused.gated_norm(*arguments), reference.gated_norm(*arguments))


def copies_and_sums() -> None:
    """Checks a few random layouts, and the copy and sum kernels that only large inputs reach."""
    for seed in range(40 if GPU else 4):
        check_random_layout(seed)
    for summed in (randn(2, 40001), randn(9000, 48), randn(999, 17)):  # partial tiles, and two-pass sums
        for dim in (0, 1):
            torch.testing.assert_close(kvops.sum(summed, dim), summed.double().sum(dim).bfloat16())
    x = randn(3, 67, 72)
    assert_equal(kvops.copy(x.new_empty(3, 72, 67), x.mT), x.mT)
    x = randn(2, 1100, 6, 40).transpose(1, 2)  # large enough for the vectorized path
    assert_equal(kvops.copy(x.new_empty(x.shape), x), x)


def caches(dtype: torch.dtype | None) -> None:
    """Checks append, attend and reorder on caches that store `dtype`, with and without a sliding window."""
    for window in (None, 70):
        check_paged_forks(window, dtype)
        cache = kvops.KVCache(capacity=1, window=window, dtype=dtype)
        k, v = randn(3, 2, 295, 72), randn(3, 2, 295, 40)
        for start, stop in itertools.pairwise((0, 1, 4, 294, 295)):
            q, starts = randn(3, 4, stop - start, 72), torch.tensor([0, -5, start], device=DEVICE)
            cache.append(k[:, :, start:stop], v[:, :, start:stop])
            result = cache.attend(q, seq_starts=starts)
            check_attention(result, q, k[:, :, :stop], v[:, :, :stop], TOLERANCES[dtype], window, starts)
        for rows in ([2, 0, 1], [1, 1]):
            before: Any = cache.keys
            expected = before[rows]
            cache.reorder(rows)
            assert_equal(cache.keys, expected)


def past_32_bits() -> None:
    """Checks every operation on more than 2**31 elements, where a 32-bit offset would overflow."""
    tokens = 2**20 + 3 if GPU else 67
    x = torch.randint(-8, 8, (2, 8, tokens, 128), dtype=torch.int8, device=DEVICE)
    assert_equal(kvops.copy(x.new_empty(x.mT.shape), x.mT), x.mT)
    assert_equal(kvops.copy(x.new_empty(x.shape, dtype=torch.half), x), x.half())
    assert_equal(kvops.slice_set(x.new_empty(2, 8, tokens, 129), x, 3, 1)[..., 1:], x)
    assert_equal(kvops.copy2d(torch.empty_like(x), x, x.numel(), 1, dst_stride=1, src_stride=1), x)
    column = x.new_empty(x.numel(), 3)  # more than 2**31 rows
    assert_equal(kvops.copy(column[:, :2], x.view(-1, 1))[:, 1], x.view(-1))
    assert_equal(kvops.sum(column[:, :2], 1, dtype=torch.int8), 2 * x.view(-1))
    del column
    assert_equal(kvops.concat([x, x[:, :, :1]], 2), torch.cat([x, x[:, :, :1]], 2))
    assert_equal(kvops.repeat_kv(x, 2), x.repeat_interleave(2, 1))
    assert_equal(kvops.interleave(x, -x), torch.stack([x, -x], -1))
    for dims in (3, 2, 0, (0, 1, 2, 3)):
        assert_equal(kvops.sum(x, dims, dtype=torch.int8), x.sum(dims, dtype=torch.int8))
    v = x.half()
    assert_equal(kvops.attention(v, v, v, window=1), v)


def a_million_tokens() -> None:
    """Grows a KVCache to 2**20 tokens in each of three rows, reorders it, and checks attention over it."""
    length, step = (2**20, 2**16) if GPU else (64, 32)
    for dtype in (torch.float32, FP8):
        cache = kvops.KVCache(dtype=dtype)
        for start in range(0, length, step):
            k, v = position_kv(torch.arange(start, start + step, device=DEVICE).expand(3, -1), 8, 128)
            cache.append(k, v)
        cache.reorder([1, 2, 0])
        starts = torch.tensor([0, length // 2, length - 1], device=DEVICE)
        means = cache.attend(k[:, :, :1], seq_starts=starts)
        expected = ((starts + length - 1) / 2).view(3, 1, 1, 1).expand_as(means)
        torch.testing.assert_close(means, expected, rtol=1e-4, atol=0)
