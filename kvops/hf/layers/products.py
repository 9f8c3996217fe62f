"""Forwards that put linear layers on kvops' kernel: layers of one input in one launch, and an MLP in two.

Each forward reads the module's weights at every call, so nothing goes stale in training. A call that the
kernel does not take goes to the module's own code.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import Module

from kvops.hf.layers import probes, weights
from kvops.hf.layers.deferred import computed, deferred_sum
from kvops.hf.layers.forwards import AnyModule
from kvops.hf.layers.survey import Survey
from kvops.ops.layers import linear
from kvops.ops.layers.linear import Linear, Types
from kvops.torch_internals import version

# Layers that take the same input. A model calls each group's first layer before the others.
_SIBLINGS = ("q_proj k_proj v_proj", "in_proj_qkv in_proj_z in_proj_b in_proj_a", "in_proj_qkvz in_proj_ba")
_LAST_IN_BRANCH = ("o_proj", "out_proj", "down_proj")  # of an attention, recurrent or MLP branch
_MLP = {"gate_proj", "up_proj", "down_proj"}
_STASH = "_kvops_products"  # an attribute of an input tensor: outputs, by (twin, input's version)


def fuse_products(parent: Module, survey: Survey, *, for_steps: bool) -> None:
    """Adds forwards to `survey` for the linear layers and gated MLPs under `parent`, recursively.

    Unless the twin is `for_steps`, a module with only plain `nn.Linear`s is skipped: those gain only in a
    decode step, and building their twins would delay a prefill.
    """
    linears = {name: x for name, x in parent.named_children() if _is_fusable(x, survey)}
    for child in parent.children():
        if child not in linears.values():
            fuse_products(child, survey, for_steps=for_steps)
    if not for_steps and all(type(x) is torch.nn.Linear for x in linears.values()):
        return
    for name, child in linears.items():
        split_k = name in _LAST_IN_BRANCH and parent in survey.before_norms
        survey.forwards[child] = _split_k_linear if split_k else _single_linear
    for names in map(str.split, _SIBLINGS):
        if names[0] in linears and survey.untouched(parent):
            siblings = [x for x in names if x in linears]
            survey.forwards[linears[names[0]]] = functools.partial(_merged_linear, siblings)
    is_mlp = linears.keys() == _MLP and all(map(survey.untouched, parent.children()))
    if is_mlp and (gelu := survey.probe(probes.mlp_is_gelu, parent)) is not None:
        survey.forwards[parent] = functools.partial(_fused_mlp, gelu)


def _is_fusable(module: Module, survey: Survey) -> bool:
    """Whether the module is an unpatched linear layer (plain, 4-bit or LoRA) that the kernel can replace."""
    known = weights.is_linear(module) and survey.untouched_within(module)
    return known and (not weights.is_lora(module) or survey.probe(probes.adds_adapters, module))


def _operands(
    twins: Sequence[AnyModule], *args: Any, **kwargs: Any
) -> tuple[torch.Tensor, list[Linear], Types] | None:
    """The kernel's arguments for calling all these linear layers on `args[0]` in one launch.

    None if the kernel cannot take them, or would be slower than cuBLAS.
    """
    if len(args) != 1 or kwargs or not isinstance(x := computed(args[0]), torch.Tensor):
        return None
    found = [each for twin in twins if (each := weights.operands_of(twin.kvops_original, x))]
    layers, types = [layer for layer, _ in found], {types for _, types in found}
    if len(found) < len(twins) or len(types) > 1:
        return None
    operands = x, layers, types.pop()
    return operands if linear.takes(*operands) and linear.pays(*operands) else None


def _tensor_version(x: torch.Tensor) -> int:
    """A count of the in-place writes to `x`, to detect a stale stash. Inference tensors have no counter."""
    return 0 if x.is_inference() else version(x)


def _single_linear(twin: Module, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A linear layer's forward. It returns the output that `_merged_linear` stashed, if there is one."""
    if len(args) == 1 and not kwargs and type(x := args[0]) is torch.Tensor:
        ready = vars(x).get(_STASH, {}).pop((twin, _tensor_version(x)), None)
        if ready is not None:
            return ready
    operands = _operands([twin], *args, **kwargs)
    return linear.project(*operands)[0] if operands else type(twin).forward(twin, *args, **kwargs)


def _merged_linear(names: list[str], twin: AnyModule, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The forward of the first of several layers with one input, such as `q_proj`.

    One launch computes all the layers in `names`. The other layers' outputs are stashed on the input tensor,
    where `_single_linear` finds them when the model calls those layers.
    """
    twins = [twin.kvops_parent._modules.get(name) for name in names]
    if twins[0] is not twin or not (operands := _operands(twins, *args, **kwargs)):
        return _single_linear(twin, *args, **kwargs)
    x, (first, *others) = operands[0], linear.project(*operands)
    vars(x)[_STASH] = {(each, _tensor_version(x)): y for each, y in zip(twins[1:], others, strict=True)}
    return first


def _split_k_linear(twin: Module, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The forward of an `o_proj` or `down_proj`, as a split-K product whose sum is left to the next norm."""
    if not (operands := _operands([twin], *args, **kwargs)):
        return type(twin).forward(twin, *args, **kwargs)
    x, (layer,), types = operands
    return deferred_sum(linear.project_split_k(x, layer, types), types.result)


def _fused_mlp(gelu: bool, twin: AnyModule, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A gated MLP's forward, with `gate_proj`, `up_proj` and the activation (GELU or SiLU) in one launch."""
    if operands := _operands([twin.gate_proj, twin.up_proj], *args, **kwargs):
        x, (gate, up), types = operands
        if gate.weight.shape == up.weight.shape:
            return twin.down_proj(linear.project_gated(x, gate, up, types, gelu))
    return type(twin).forward(twin, *args, **kwargs)
