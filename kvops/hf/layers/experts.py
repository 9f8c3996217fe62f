"""Mixture-of-experts forwards that can run in a CUDA graph.

transformers' own back ends do not suit: `eager` syncs with the device, `batched_mm` copies an expert's
weights for each token, and `grouped_mm` syncs too, except for bf16 on some GPUs.
"""

import functools
from typing import Any

import torch
from torch.nn import Module
from transformers import PreTrainedModel

from kvops.devices import backend
from kvops.hf.layers import probes
from kvops.hf.layers.deferred import computed, deferred_sum
from kvops.hf.layers.forwards import AnyModule, Forward
from kvops.hf.layers.survey import Survey
from kvops.hf.model import facts, internals
from kvops.hf.model.snapshot import is_stock
from kvops.ops.layers import experts, fused, linear
from kvops.ops.library import wants_gradient


def routed_forwards(model: PreTrainedModel) -> dict[Module, Forward]:
    """Graph-safe forwards for the model's experts modules, which decode steps need even with fusion off.

    A module keeps its own forward if the user has patched it, or has registered its experts back end.
    """
    if backend(model.device) == "torch":
        return {}
    forwards, stock = dict[Module, Forward](), functools.cache(is_stock)
    for module in model.modules():
        if function := internals.experts_function(module):
            forwards |= {module: _routed_experts} if stock(function) else {}
        elif type(module).__name__ == "LongcatFlashExperts" and "has_gate" not in vars(module):
            forwards[module] = _longcat_experts
    return {x: f for x, f in forwards.items() if "forward" not in vars(x) and stock(type(x).forward)}


def fuse_experts(model: Module, survey: Survey, *, for_steps: bool) -> None:
    """Adds fused forwards to `survey` for each MoE block's router and experts, where probes admit them.

    A block then takes five launches, and its weighted sum is left to the next norm. `for_steps` is whether
    the twin is for decode steps; a prefill's twin is fused only where the kernel beats cuBLAS.
    """
    for block in model.modules():
        module: AnyModule = block._modules.get("experts")
        function = None if module is None else internals.experts_function(module)
        if not (function and is_stock(function) and survey.untouched_within(block)):
            continue
        if not (for_steps or all(map(experts.pays, module.parameters()))):
            continue
        plain = not internals.norms_experts(module) and all(not x.state_dict() for x in module.children())
        if plain and module.has_gate and (gelu := survey.probe(probes.experts_are_gelu, module)) is not None:
            survey.forwards[module] = functools.partial(_fused_experts, gelu, block in survey.before_norms)
        for router in filter(_is_router, block.children()):
            if (routing := survey.probe(probes.routing_of, router)) is not None:
                survey.forwards[router] = functools.partial(_fused_router, routing)


def _is_router(module: AnyModule) -> bool:
    """Whether the module looks like a top-k router: one weight matrix, an optional bias, and a `top_k`."""
    parameters = {name for name, x in module._parameters.items() if x is not None}
    plain = parameters - {"bias"} == {"weight"} and not (module._modules or module._buffers)
    return plain and module.weight.ndim == 2 and type(getattr(module, "top_k", None)) is int


def _fused_router(routing: probes.Routing, twin: AnyModule, *args: Any, **kwargs: Any) -> Any:
    """A router's forward as one product and one top-k kernel, or its own code if the kernel does not suit.

    Takes [tokens, hidden]. Returns the logits [tokens, experts], and the routing weights and the expert ids,
    both [tokens, top_k].
    """
    if len(args) == 1 and not kwargs and fused.can_fuse_mixed_dtypes(x := args[0]) and x.ndim == 2:
        layer = linear.Linear(twin.weight, twin._parameters.get("bias"))
        autocast = facts.autocast(x.device)
        dtype = autocast or x.dtype
        # The kernel rounds both operands to `dtype`, which is right only if the router's own code does.
        rounds_alike = routing.follows_autocast if autocast else twin.weight.dtype == dtype
        types = linear.Types(dtype, torch.float32)
        if rounds_alike and linear.takes(x, [layer], types) and linear.pays(x, [layer], types):
            parts = linear.project_split_k(x, layer, types)
            logits = deferred_sum(parts, torch.float32 if routing.fp32_logits else dtype)
            share_dtype = torch.float32 if routing.fp32_shares else dtype
            return logits, *experts.top_k(parts, twin.top_k, routing.normalized, share_dtype)
    return type(twin).forward(twin, *args, **kwargs)


def _expert_weights(twin: Module) -> list[tuple[torch.Tensor, torch.Tensor | None]] | None:
    """(weight, bias) of the experts' up and down projections, or None if the kernel cannot take them."""
    names = "gate_up_proj" if twin.has_gate else "up_proj", "down_proj"
    both = [(getattr(twin, name), getattr(twin, f"{name}_bias") if twin.has_bias else None) for name in names]
    return both if all(experts.takes(*x) and not wants_gradient(x[:1]) for x in both) else None


def _routed_experts(
    twin: Module, x: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """An experts module's forward as two grouped products with no host sync, around its own activation.

    `x` and the result are [tokens, hidden]. `choices` (expert ids) and `weights` are [tokens, top_k].
    """
    if (both := _expert_weights(twin)) is None:
        return type(twin).forward(twin, x, choices, weights)
    up, down = both
    routes = experts.route(choices, len(up[0]))
    y = experts.multiply(x.to(up[0].dtype), *up, routes, twin.is_transposed)
    y = internals.activate_experts(twin, y)  # [tokens * top_k, intermediate]
    y = experts.multiply(y.to(down[0].dtype), *down, routes, twin.is_transposed)
    y = internals.norm_experts(twin, y, choices)
    return _weighted_sum(y.view(len(x), -1, y.shape[1]), weights).to(x.dtype)


def _fused_experts(
    gelu: bool,
    before_norm: bool,
    twin: AnyModule,
    x: torch.Tensor,
    choices: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    """As `_routed_experts`, but the products also apply the gated activation and the routing weights.

    The activation is GELU if `gelu`, else SiLU. If `before_norm`, only a fused norm reads the result, so the
    sum over each token's experts is deferred to that norm.
    """
    if backend(x.device) == "torch" or (both := _expert_weights(twin)) is None:
        return type(twin).forward(twin, x, choices, weights)
    up, down = both
    if not (
        fused.can_fuse(x, up[0], down[0])
        and fused.can_fuse_mixed_dtypes(weights)
        and weights.shape == choices.shape
    ):
        return _routed_experts(twin, x, choices, weights)
    routes = experts.route(choices, len(up[0]))
    y = experts.multiply_fused(x, *up, routes, twin.is_transposed, gelu)
    parts = experts.multiply_fused(y, *down, routes, twin.is_transposed, None, weights.contiguous())
    y = deferred_sum(parts, x.dtype)
    return y if before_norm else computed(y)


def _longcat_experts(
    twin: AnyModule, x: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """`_routed_experts` for LongCat-Flash, whose experts have no back ends in transformers 5.17.

    An expert id past the last weight is a zero-computation expert, which returns its input.
    """
    up, down = twin.gate_up_proj, twin.down_proj
    if not (experts.takes(up, None) and experts.takes(down, None)) or x.dtype != up.dtype:
        return type(twin).forward(twin, x, choices, weights)
    routes = experts.route(choices, len(down))
    gate, y = experts.multiply(x, up[: len(down)], None, routes, False).chunk(2, 1)
    y = experts.multiply(twin.act_fn(gate) * y, down, None, routes, False).view(*choices.shape, -1)
    return _weighted_sum(torch.where(choices[..., None] < len(down), y, x[:, None]), weights).to(x.dtype)


def _weighted_sum(y: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Sums `y`, [tokens, top_k, hidden], over each token's experts, with `weights` [tokens, top_k]."""
    return (y * weights.reshape(len(y), -1, 1)).sum(1)
