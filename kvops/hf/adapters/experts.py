"""Mixtures of experts in a graph.

Of transformers' own back ends, `eager` waits for the device, `batched_mm` copies an expert's weights for each
token, and `grouped_mm` waits too, but for bf16 on some GPUs.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import Module

from kvops.devices import backend
from kvops.hf import internals
from kvops.hf.snapshot import is_stock
from kvops.hf.twin import Forward
from kvops.ops import experts
from kvops.ops.library import wants_gradient


def routed_forwards(model: Any) -> dict[Module, Forward]:
    """For modules that leave their back end to the config, unless that names one of the user's."""
    if backend(model.device) == "torch":
        return {}
    return {
        module: _forward
        for module in model.modules()
        if (function := internals.experts_function(module))
        and "forward" not in vars(module)
        and is_stock(function, type(module).forward)
    }


def _forward(twin: Any, x: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """[tokens, hidden], and twice [tokens, choices]."""
    first = "gate_up_proj" if twin.has_gate else "up_proj"
    up, down = (
        (getattr(twin, name), getattr(twin, f"{name}_bias") if twin.has_bias else None)
        for name in (first, "down_proj")
    )
    if not (experts.takes(*up) and experts.takes(*down)) or wants_gradient([up[0], down[0]]):
        return type(twin).forward(twin, x, choices, weights)

    routes = experts.route(choices, len(up[0]))
    y = experts.multiply(x.to(up[0].dtype), *up, routes, twin.is_transposed)
    y = internals.activate_experts(twin, y)
    y = experts.multiply(y.to(down[0].dtype), *down, routes, twin.is_transposed)
    y = internals.norm_experts(twin, y, choices)
    return (y.view(len(x), -1, y.shape[1]) * weights.reshape(len(x), -1, 1)).sum(1).to(x.dtype)
