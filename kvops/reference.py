"""The operations in plain torch: the back end where Triton cannot run. Nothing here checks an argument."""

import functools
import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from kvops import splitmix
from kvops.codec import CENTER_DTYPE, FP8, FP16_MAX, FP16_OVERSHOOT, LARGEST, MIN_SCALE

_SCORES_AT_ONCE = 2**24
_COLUMNS = 1021  # a prime, so that rows which change places change columns
_SUM_PARTS = 4  # cuBLAS adds a product's terms in turn. In this many parts, the error is about half.


def convert(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`x.to(dtype)`, except that fp8 saturates."""
    if x.dtype == dtype:
        return x
    if dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        largest = torch.finfo(dtype).max
        x = x.float().clamp(-largest, largest)
    return x.to(dtype)


def copy(dst: torch.Tensor, src: torch.Tensor) -> None:
    dst.copy_(convert(src, dst.dtype))


def interleave(dst: torch.Tensor, a: torch.Tensor, b: torch.Tensor, promoted: torch.dtype) -> None:
    copy(dst[..., 0], convert(a, promoted))
    copy(dst[..., 1], convert(b, promoted))


def sum(
    out: torch.Tensor, x: torch.Tensor, dims: Sequence[int], beta: float, accumulator: torch.dtype
) -> None:
    total = x.to(accumulator).sum(tuple(dims)).reshape(out.shape)
    if beta:
        if out.is_floating_point() and not total.is_floating_point():
            total = total.double()
        total = total + beta * out.to(total.dtype)
    out.copy_(total)


def as_center(key: torch.Tensor) -> torch.Tensor:
    return key.float().to(CENTER_DTYPE).nan_to_num(0, 0, 0)


def quantize(
    x: torch.Tensor, dtype: torch.dtype, centers: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """8-bit vectors, and a scale for each that puts its largest finite element at the type's largest."""
    x, limit = x.float(), LARGEST[dtype]
    if centers is not None:
        nearer = (x - centers).square().sum(-1) < x.square().sum(-1)
        data, scale = quantize(torch.where(nearer[..., None], x - centers, x), dtype)
        return data, torch.where(nearer, -scale, scale)
    scale = (x.abs().nan_to_num(0, 0).amax(-1) * (1 / limit)).clamp(min=MIN_SCALE)
    scaled = (x * scale.reciprocal()[..., None]).clamp(-limit, limit)
    if dtype == FP8:
        return scaled.to(FP8), scale
    return scaled.nan_to_num(0).round().to(dtype), scale.masked_fill(x.isnan().any(-1), torch.nan)


def dequantize(data: torch.Tensor, scales: torch.Tensor, centers: torch.Tensor | None) -> torch.Tensor:
    x = data.float() * scales[..., None]
    return x if centers is None else torch.where(scales[..., None] < 0, centers - x, x)


def from_rounded(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`x.to(dtype)`, but what quantizing carried just past fp16's largest is clamped, not infinite."""
    if dtype == torch.float16 != x.dtype:
        x = torch.where(x.abs() < FP16_OVERSHOOT, x.clamp(-FP16_MAX, FP16_MAX), x)
    return x.to(dtype)


def as_latent(k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys and the values that latent attention reads from a stored pair."""
    return torch.cat([k, v], 3), k


def _weighted_sum(weights: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """`weights @ v`, of [batch, heads, rows, keys] and [batch, heads, keys, head_dim]."""
    parts = map(torch.matmul, weights.chunk(_SUM_PARTS, 3), v.chunk(_SUM_PARTS, 2))
    return functools.reduce(torch.add, parts)


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    seq_lens: torch.Tensor | None,
    seq_starts: torch.Tensor | None,
    sinks: torch.Tensor | None,
    window: int | None,
    scale: float | None,
    softcap: float | None,
    mask: torch.Tensor | None = None,  # [batch, width]: False hides a key, and keys past the width are seen
) -> torch.Tensor:
    batch, heads, queries, dim = q.shape
    kv_heads, keys = k.shape[1:3]
    out = q.new_zeros(batch, heads, queries, v.shape[3])
    if not (keys and out.numel()):
        return out
    key = torch.arange(keys, device=q.device)
    lengths = key.new_full((batch,), keys) if seq_lens is None else seq_lens.long().clamp(0, keys)
    window = min(window or keys, keys)
    live = (key < lengths[:, None]) & (key > lengths[:, None] - queries - window)
    if seq_starts is not None:
        live &= key >= seq_starts[:, None]
    if mask is not None:
        live[:, : mask.shape[1]] &= mask
    k, v = k.float().mT, v.float().masked_fill(~live[:, None, :, None], 0)

    at_once = max(_SCORES_AT_ONCE // (batch * heads * keys), 1)
    for first in range(0, queries, at_once):
        chunk = q[:, :, first : first + at_once].float()
        count = chunk.shape[2]
        position = (lengths[:, None] - queries + first + torch.arange(count, device=q.device))[..., None]
        seen = live[:, None] & (key <= position) & (key > position - window)
        with torch.autocast(q.device.type, enabled=False):
            scores = (chunk.reshape(batch, kv_heads, -1, dim) @ k).view(batch, heads, count, keys)
            scores *= dim**-0.5 if scale is None else scale
            if softcap is not None:
                scores = softcap * torch.tanh(scores / softcap)
            scores = scores.masked_fill(~seen[:, None], -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks.float()[:, None, None].expand(batch, heads, count, 1)], -1)
            weights = scores.softmax(-1)[..., :keys].masked_fill(~seen[:, None], 0)
            mixed = _weighted_sum(weights.reshape(batch, kv_heads, -1, keys), v)
            out[:, :, first : first + count] = mixed.view(batch, heads, count, -1)
    return out


def paged_attention(
    q: torch.Tensor,
    k_pages: torch.Tensor,
    v_pages: torch.Tensor,
    page_table: torch.Tensor,
    seq_lens: torch.Tensor,
    cu_seqlens_q: torch.Tensor | None,
    sinks: torch.Tensor | None,
    window: int | None,
    scale: float | None,
    softcap: float | None,
) -> torch.Tensor:
    """Row by row, so it reads the lengths on the host."""
    out = q.new_zeros(*q.shape[:2], v_pages.shape[3])
    pages, page_size = k_pages.shape[:2]
    if q.is_meta or not (pages and out.numel()):
        return out
    firsts = range(len(q) + 1) if cu_seqlens_q is None else cu_seqlens_q.long().clamp(0, len(q)).tolist()
    lengths = seq_lens.long().clamp(0, page_table.shape[1] * page_size).tolist()
    for table, length, (first, last) in zip(page_table, lengths, pairwise(firsts), strict=True):
        start = max(length - (last - first) - (window or length) + 1, 0)
        key = torch.arange(min(start, length), length, device=q.device)
        page, slot = (table[key // page_size].long() % 2**32).clamp(max=pages - 1), key % page_size
        row = [x.transpose(0, 1)[None] for x in (q[first:last], k_pages[page, slot], v_pages[page, slot])]
        result = attention(row[0], row[1], row[2], None, None, sinks, window, scale, softcap)
        out[first:last] = result[0].transpose(0, 1)
    return out


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float, offset: float) -> torch.Tensor:
    """Returns fp32, as do `rope` and `gated`: the caller rounds."""
    x = x.float()
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (weight.float() + offset)


def rope(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """x is [batch, heads, tokens, head_dim], and the angles [batch or 1, tokens, rotary_dim]."""
    half = cos.shape[2] // 2
    a, b, rest = x.float().split([half, half, x.shape[3] - 2 * half], 3)
    rotated = torch.cat([a, b], 3) * cos[:, None] + torch.cat([-b, a], 3) * sin[:, None]
    return torch.cat([rotated, rest], 3)


def gated(gate: torch.Tensor, up: torch.Tensor, gelu: bool) -> torch.Tensor:
    x = gate.float()
    return x * (math.sqrt(8 / math.pi) * (x + 0.044715 * x**3) if gelu else x).sigmoid() * up


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    adapters: Iterable[tuple[torch.Tensor, torch.Tensor, float]],
    dtype: torch.dtype,
) -> torch.Tensor:
    """In fp32, from operands that are rounded to `dtype`."""

    def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return x.to(dtype).float() @ weight.to(dtype).float().T

    y = product(x, weight)
    for a, b, scaling in adapters:
        y += product(product(x, a) * scaling, b)
    return y if bias is None else y + bias


def from_four_bits(
    packed: torch.Tensor,
    shape: tuple[int, int],
    table: Sequence[float],
    block: int,
    scales: torch.Tensor,
    nested: Sequence[torch.Tensor],
    dtype: torch.dtype,
) -> torch.Tensor:
    if nested:
        scales = nested[0][scales.long()] * nested[1].repeat_interleave(256)[: len(scales)] + nested[2]
    pairs = packed.flatten().view(torch.uint8)
    indices = torch.stack([pairs >> 4, pairs & 15], 1).long()
    values = torch.tensor(table, dtype=dtype, device=pairs.device)[indices]
    return (values.view(-1, block) * scales.to(dtype)[:, None]).view(shape)


def gated_norm(
    x: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor, eps: float, group: int, gate_first: bool
) -> torch.Tensor:
    """An RMSNorm of each `group` of the last axis, with `silu(gate)` as a factor before it or after."""
    gate = torch.nn.functional.silu(gate.float())
    groups = (x * gate if gate_first else x).unflatten(-1, (-1, group))
    normed = rms_norm(groups, weight.view(-1, group), eps, 0).flatten(-2)
    return normed if gate_first else normed * gate


def convolve(
    x: torch.Tensor, state: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, silu: bool
) -> torch.Tensor:
    """Of one sequence, [tokens, channels], in fp32. It updates `state`, the `width - 1` inputs before."""
    inputs = torch.cat([state, x])
    state.copy_(inputs[len(x) :])
    y = (inputs.float().unfold(0, weight.shape[1], 1) * weight).sum(2) + (0 if bias is None else bias)
    return torch.nn.functional.silu(y) if silu else y


def selective_scan(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    state: torch.Tensor,
    beta: torch.Tensor | None = None,
) -> torch.Tensor:
    """Of one sequence, [tokens, heads, dim], in fp32. It updates `state`, [heads, value_dim, key_dim].

    With `beta`, a token writes that share of the state's error for its key, in place of its value.
    """
    q, k = (x.repeat_interleave(len(state) // x.shape[1], 1)[:, :, None] for x in (q, k))
    results = []
    for i, decay in enumerate(g.exp()):
        state *= decay[:, None, None]
        u = v[i] if beta is None else beta[i, :, None] * (v[i] - (state * k[i]).sum(2))
        state += u[..., None] * k[i]
        results.append((state * q[i]).sum(2))
    return torch.stack(results)


def gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    state: torch.Tensor,
) -> torch.Tensor:
    q, k = (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    return selective_scan(q * q.shape[2] ** -0.5, k, v, g, state, beta)


def score(logits: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each row's log-probability of its target (-inf past the row's end), log-sum-exp and argmax."""
    wide, vocab = logits.float(), logits.shape[1]
    logprobs = wide.log_softmax(1).gather(1, targets.clamp(max=vocab - 1)[:, None])[:, 0]
    return logprobs.masked_fill(targets >= vocab, -math.inf), wide.logsumexp(1), wide.argmax(1).int()


def exponential(keys: np.ndarray[Any, Any], vocab: int, device: torch.device) -> torch.Tensor:
    """Exp(1) noise, [keys, vocab]. The argmax of `weights / noise` is a draw by those weights."""
    bits = splitmix.nth(keys[:, None], range(vocab)) >> 33
    u = ((torch.from_numpy(bits.astype("float32")).to(device) + 0.5) * 2**-31).clamp(max=1 - 2**-24)
    return -(-u).log1p()  # the winners have a small u, where floats are dense


def penalize(
    scores: torch.Tensor,
    seen: Sequence[int],
    generated: int,
    banned: Sequence[int],
    repetition: float,
    presence: float,
    frequency: float,
) -> torch.Tensor:
    """One row, [vocab]. The last `generated` of the `seen` tokens count for presence and frequency."""

    def counts(tokens: Sequence[int]) -> torch.Tensor:
        found = np.bincount(np.array(tokens, np.int64), minlength=len(scores))[: len(scores)]
        return torch.from_numpy(found).to(scores.device)

    repeated = torch.where(scores < 0, scores * repetition, scores / repetition)
    times = counts(seen[len(seen) - generated :])
    scores = torch.where(counts(seen) > 0, repeated, scores) - presence * (times > 0) - frequency * times
    return scores.masked_fill(counts(banned) > 0, -math.inf)


def sample(
    logits: torch.Tensor,
    keys: np.ndarray[Any, Any],
    greedy: bool,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    scores = logits.float().clamp(max=torch.finfo(torch.float32).max)
    x = (scores - scores.amax(1, keepdim=True)) * min(1 / temperature, 1e38)
    if 0 < top_k < x.shape[1]:
        x = x.masked_fill(scores < scores.topk(top_k).values[:, -1:], -math.inf)
    if top_p < 1:
        ranked = x.sort(descending=True).values
        last = (ranked.softmax(1).cumsum(1)[:, :-1] < top_p).sum(1, keepdim=True)
        x = x.masked_fill(x < ranked.gather(1, last), -math.inf)
    if min_p > 0:
        x = x.masked_fill(x < math.log(min_p), -math.inf)
    tokens = (scores if greedy else x.exp() / exponential(keys, x.shape[1], x.device)).argmax(1)
    return tokens, x.log_softmax(1).gather(1, tokens[:, None])[:, 0]


def column_sums(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    """A checksum of the tensors' bits, as an int64 vector."""
    sums = []
    for x in tensors:
        x = x.reshape(-1).view(torch.uint8)
        words = x if len(x) % 8 or x.storage_offset() % 8 else x.view(torch.int64)
        whole = len(words) // _COLUMNS * _COLUMNS
        sums += [words[:whole].view(-1, _COLUMNS).sum(0), words[whole:].long()]
    return torch.cat([x.to(sums[0].device) for x in sums] or [torch.empty(0, dtype=torch.int64)])


def top_k(logits: torch.Tensor, k: int, normalized: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's largest shares of a softmax, scaled to sum to 1 if `normalized`; and their places."""
    shares, choices = logits.softmax(1).topk(k)
    return shares / shares.sum(1, keepdim=True) if normalized else shares, choices


def route(choices: torch.Tensor, experts: int) -> torch.Tensor:
    chosen, pairs = choices.flatten().clamp(0, experts - 1).sort(stable=True)
    bounds = torch.searchsorted(chosen, torch.arange(experts + 1, device=choices.device))
    return torch.cat([bounds[:-1], bounds[1:], pairs]).int()


def multiply_routed(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, routes: torch.Tensor
) -> torch.Tensor:
    """`weight` is [experts, inputs, outputs]."""
    starts, ends, pairs = routes.long().tensor_split([len(weight), 2 * len(weight)])
    out = x.new_empty(len(pairs), weight.shape[2])
    for expert, own in enumerate(pairs.split((ends - starts).tolist())):
        if len(own):
            product = x[own // (len(pairs) // len(x))].float() @ weight[expert].float()
            out[own] = (product if bias is None else product + bias[expert]).to(x.dtype)
    return out
