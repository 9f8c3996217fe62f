"""Mixture-of-experts forwards that can run in a CUDA graph.

transformers' own back ends do not suit: `eager` syncs with the device, `batched_mm` copies an expert's
weights for each token, and `grouped_mm` syncs too, except for bf16 on some GPUs.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.nn import Module

from kvops.devices import backend
from kvops.hf.layers.forwards import Forward
from kvops.hf.model import internals
from kvops.hf.model.snapshot import is_stock
from kvops.ops import experts
from kvops.ops.library import wants_gradient


def routed_forwards(model: Any) -> dict[Module, Forward]:
    """Forwards for the experts modules whose config chooses their back end, unless it is the user's own."""
    if backend(model.device) == "torch":
        return {}
    forwards, stock = dict[Module, Forward](), functools.cache(is_stock)
    for module in model.modules():
        if function := internals.experts_function(module):
            forwards |= {module: _forward} if stock(function) else {}
        elif type(module).__name__ == "LongcatFlashExperts" and "has_gate" not in vars(module):
            forwards[module] = _with_identity_experts
    return {x: f for x, f in forwards.items() if "forward" not in vars(x) and stock(type(x).forward)}


def _forward(twin: Any, x: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """`x` and the result are [tokens, hidden]. `choices` (expert ids) and `weights` are [tokens, top_k]."""
    first = "gate_up_proj" if twin.has_gate else "up_proj"
    up, down = (
        (getattr(twin, name), getattr(twin, f"{name}_bias") if twin.has_bias else None)
        for name in (first, "down_proj")
    )
    if not (experts.takes(*up) and experts.takes(*down)) or wants_gradient([up[0], down[0]]):
        return type(twin).forward(twin, x, choices, weights)

    routes = experts.route(choices, len(up[0]))
    y = experts.multiply(x.to(up[0].dtype), *up, routes, twin.is_transposed)
    y = internals.activate_experts(twin, y)  # [tokens * top_k, intermediate]
    y = experts.multiply(y.to(down[0].dtype), *down, routes, twin.is_transposed)
    y = internals.norm_experts(twin, y, choices)
    return _weighted(y.view(len(x), -1, y.shape[1]), weights).to(x.dtype)


def _with_identity_experts(
    twin: Any, x: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """LongCat's forward, which has no back ends in transformers 5.17. Experts with no weights return `x`."""
    up, down = twin.gate_up_proj, twin.down_proj
    if not (experts.takes(up, None) and experts.takes(down, None)) or x.dtype != up.dtype:
        return type(twin).forward(twin, x, choices, weights)
    routes = experts.route(choices, len(down))
    gate, y = experts.multiply(x, up[: len(down)], None, routes, False).chunk(2, 1)
    y = experts.multiply(twin.act_fn(gate) * y, down, None, routes, False).view(*choices.shape, -1)
    return _weighted(torch.where(choices[..., None] < len(down), y, x[:, None]), weights).to(x.dtype)


def _weighted(y: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Sum `y`, [tokens, top_k, hidden], over each token's experts."""
    return (y * weights.reshape(len(y), -1, 1)).sum(1)
