"""The layers' operations in plain torch: the back end where Triton cannot run.

Nothing here checks an argument.
"""

import math
from collections.abc import Iterable, Sequence

import torch


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float, offset: float) -> torch.Tensor:
    """RMSNorm along the last axis, with gain `weight + offset`. Returns fp32, which the caller rounds."""
    x = x.float()
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (weight.float() + offset)


def rope(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """RoPE on `x` [batch, heads, tokens, head_dim] by angles [batch or 1, tokens, rotary_dim], in fp32."""
    half = cos.shape[2] // 2
    a, b, rest = x.float().split([half, half, x.shape[3] - 2 * half], 3)
    rotated = torch.cat([a, b], 3) * cos[:, None] + torch.cat([-b, a], 3) * sin[:, None]
    return torch.cat([rotated, rest], 3)


def gated(gate: torch.Tensor, up: torch.Tensor, gelu: bool) -> torch.Tensor:
    """`activation(gate) * up` in fp32. The activation is SiLU, or if `gelu` GELU in its tanh form."""
    x = gate.float()
    return x * (math.sqrt(8 / math.pi) * (x + 0.044715 * x**3) if gelu else x).sigmoid() * up


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    adapters: Iterable[tuple[torch.Tensor, torch.Tensor, float]],
    dtype: torch.dtype,
) -> torch.Tensor:
    """`x @ weight.T + bias` plus LoRA adapters (a, b, scaling), in fp32 from operands rounded to `dtype`."""

    def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return x.to(dtype).float() @ weight.to(dtype).float().T

    y = product(x, weight)
    for a, b, scaling in adapters:
        y += product(product(x, a) * scaling, b)
    return y if bias is None else y + bias


def dequantize_four_bits(
    packed: torch.Tensor,
    shape: tuple[int, int],
    table: Sequence[float],
    block: int,
    scales: torch.Tensor,
    nested: Sequence[torch.Tensor],
    dtype: torch.dtype,
) -> torch.Tensor:
    """Dequantizes a bitsandbytes 4-bit weight to `dtype`. The other arguments are `FourBits`' fields."""
    if nested:
        scales = nested[0][scales.long()] * nested[1].repeat_interleave(256)[: len(scales)] + nested[2]
    pairs = packed.flatten().view(torch.uint8)
    indices = torch.stack([pairs >> 4, pairs & 15], 1).long()
    values = torch.tensor(table, dtype=dtype, device=pairs.device)[indices]
    return (values.view(-1, block) * scales.to(dtype)[:, None]).view(shape)


def gated_norm(
    x: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor, eps: float, group: int, gate_first: bool
) -> torch.Tensor:
    """RMSNorm over each `group` of channels, times `silu(gate)`: before it if `gate_first`, else after."""
    gate = torch.nn.functional.silu(gate.float())
    groups = (x * gate if gate_first else x).unflatten(-1, (-1, group))
    normed = rms_norm(groups, weight.view(-1, group), eps, 0).flatten(-2)
    return normed if gate_first else normed * gate


def top_k(logits: torch.Tensor, k: int, normalized: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's `k` largest softmax probabilities, summing to 1 if `normalized`, and their experts."""
    routing_weights, choices = logits.softmax(1).topk(k)
    return routing_weights / routing_weights.sum(1, keepdim=True) if normalized else routing_weights, choices


def route(choices: torch.Tensor, experts: int) -> torch.Tensor:
    """Sorts the (token, choice) pairs by expert. `choices` [tokens, top_k] has each token's experts.

    Returns one int32 vector: the start of each expert's list, its end, and the sorted pair numbers.
    """
    chosen, pairs = choices.flatten().clamp(0, experts - 1).sort(stable=True)
    bounds = torch.searchsorted(chosen, torch.arange(experts + 1, device=choices.device))
    return torch.cat([bounds[:-1], bounds[1:], pairs]).int()


def multiply_routed(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, routes: torch.Tensor
) -> torch.Tensor:
    """The grouped matmul: each (token, choice) pair's input times its expert's weight, as [pairs, outputs].

    `x` is [tokens or pairs, inputs], `weight` is [experts, inputs, outputs], and `routes` is from `route`.
    """
    starts, ends, pairs = routes.long().tensor_split([len(weight), 2 * len(weight)])
    out = x.new_empty(len(pairs), weight.shape[2])
    for expert, expert_pairs in enumerate(pairs.split((ends - starts).tolist())):
        if len(expert_pairs):
            product = x[expert_pairs // (len(pairs) // len(x))].float() @ weight[expert].float()
            out[expert_pairs] = (product if bias is None else product + bias[expert]).to(x.dtype)
    return out
