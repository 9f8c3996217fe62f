"""The layers' operations in plain torch: the back end where Triton cannot run.

Nothing here checks an argument.
"""

import math
from collections.abc import Iterable, Sequence

import torch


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


def top_k(logits: torch.Tensor, k: int, normalized: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's largest shares of a softmax, scaled to sum to 1 if `normalized`; and their places."""
    routing_weights, choices = logits.softmax(1).topk(k)
    return routing_weights / routing_weights.sum(1, keepdim=True) if normalized else routing_weights, choices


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
    for expert, expert_pairs in enumerate(pairs.split((ends - starts).tolist())):
        if len(expert_pairs):
            product = x[expert_pairs // (len(pairs) // len(x))].float() @ weight[expert].float()
            out[expert_pairs] = (product if bias is None else product + bias[expert]).to(x.dtype)
    return out
