"""Forwards that put a model's norms, residual adds, RoPE and gated activation on kvops' kernels.

A module gets one only if its code is a library's, nothing hooks or patches it, and a probe shows that it
computes what the kernel does. Inputs that a kernel does not take still go to the module's own code.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from kvops.hf.layers import probes
from kvops.hf.layers.deferred import Activated, Normed, Residual, Summed, computed, is_pending
from kvops.hf.layers.forwards import AnyModule, Forward, rebuilt
from kvops.hf.layers.survey import Survey
from kvops.hf.model import facts
from kvops.hf.model.snapshot import is_stock
from kvops.ops.layers import fused

ROPE = "apply_rotary_pos_emb"


def fuse_small_layers(model: Module, survey: Survey) -> None:
    """Adds forwards to `survey` for the model's RoPE, norms, activations and residual adds."""
    parents, with_fused_rope = [x for x in model.modules() if x._modules], functools.cache(_with_fused_rope)
    for parent in parents:
        if (forward := with_fused_rope(type(parent).forward)) and survey.untouched(parent):
            survey.forwards[parent] = forward
        _fuse_children(parent, survey)
    for parent in parents:
        if isinstance(layers := parent._modules.get("layers"), torch.nn.ModuleList):
            _fuse_residuals(parent, layers, survey)


def _fuse_children(parent: Module, survey: Survey) -> None:
    """Adds forwards for those children of `parent` that probe as a norm or as a gated MLP's activation."""
    gated = not {"up_proj", "gate_up_proj"}.isdisjoint(parent._modules) and survey.untouched(parent)
    for name, child in parent._modules.items():
        if child is None or child._modules or child._buffers:
            continue
        if _may_be_norm(child) and (settings := survey.probe(probes.norm_settings, child)):
            before_rope = parent in survey.forwards and name in ("q_norm", "k_norm")
            survey.forwards[child] = functools.partial(_fused_norm, *settings, before_rope)
        elif _may_be_norm(child) and (settings := survey.probe(probes.gated_norm_settings, child)):
            survey.forwards[child] = functools.partial(_fused_gated_norm, *settings)
        if gated and not child._parameters and (gelu := survey.probe(probes.is_gelu, child)) is not None:
            survey.forwards[child] = functools.partial(_deferred_activation, gelu)


def _fuse_residuals(decoder: Module, layers: torch.nn.ModuleList, survey: Survey) -> None:
    """Makes the first decoder layer start a chain of `Residual`s, so that each add runs in the next norm.

    That needs every layer's input norm to be fused, and no hook or patch that could be handed a lazy tensor.
    """
    norms = [decoder._modules.get("norm"), *(layer._modules.get("input_layernorm") for layer in layers)]
    branches = [child for layer in layers for child in layer.children()]
    near = [decoder, *layers, *branches]
    if len(layers) and all(norm in survey.forwards for norm in norms) and all(map(survey.untouched, near)):
        survey.forwards.setdefault(layers[0], _first_layer)
        survey.before_norms.update(x for x in branches if all(map(survey.untouched, x.children())))


def _may_be_norm(module: Module) -> bool:
    """Whether the module's only parameter is a 1-D `weight`, as an RMSNorm's is."""
    weight = module._parameters.get("weight")
    return len(module._parameters) == 1 and weight is not None and weight.ndim == 1


def _first_layer(twin: Module, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
    """The first decoder layer's own forward, on hidden states that are marked as the residual stream."""
    if fused.can_fuse_mixed_dtypes(hidden_states):
        hidden_states = Residual(hidden_states)
    return type(twin).forward(twin, hidden_states, *args, **kwargs)


def _fused_norm(
    eps: float, offset: float, before_rope: bool, twin: AnyModule, *args: Any, **kwargs: Any
) -> Any:
    """An RMSNorm's forward on [..., hidden], fused with any pending residual add or split-K sum.

    `offset` is added to the weight (1 in Gemma). A q or k norm is `before_rope`, and is itself deferred to
    the RoPE kernel.
    """
    module = twin.kvops_original
    norm, (x,) = fused.Norm(module.weight, eps, offset), (*args, *kwargs.values())
    dtype = norm.weight.dtype
    if is_pending(x, Residual) and _norm_fits(x.x, norm):
        branch = x.branch.parts if is_pending(x.branch, Summed) else computed(x.branch)
        total, result = fused.rms_norm(x.x, norm, branch)
        x.set_result(total)
        return result
    if is_pending(x, Summed) and x.result_dtype == dtype and _norm_fits(x.x, norm, dtype):
        return fused.rms_norm(x.x.float(), norm, x.parts[1:] if len(x.parts) > 1 else None)[1]
    x = computed(x)
    if before_rope and _norm_fits(x, norm, dtype if _has_autocast_dtype(x) else None) and x.ndim == 4:
        return Normed(x, norm)
    return fused.rms_norm(x, norm)[1] if _norm_fits(x, norm) else module.forward(x)


def _fused_gated_norm(
    eps: float, group: int, gate_first: bool, twin: AnyModule, *args: Any, **kwargs: Any
) -> Any:
    """The forward of a recurrent layer's gated RMSNorm, on `x` and `gate`, both [..., width]."""
    module, weight = twin.kvops_original, twin.kvops_original.weight
    if len(args) == 2 and args[1] is not None and fused.can_fuse(*args) and fused.can_fuse(weight):
        x, gate = args
        if x.shape == gate.shape and x.shape[-1] == len(weight) and group <= fused.MAX_WIDTH:
            return fused.gated_norm(x, gate, weight, eps, group, gate_first)
    return module.forward(*args, **kwargs)


def _norm_fits(x: torch.Tensor, norm: fused.Norm, dtype: torch.dtype | None = None) -> bool:
    """Whether the RMSNorm kernel takes `x` with this norm.

    The weight must have `dtype`, by default that of `x`: with mixed dtypes, models' norms differ in which one
    they return.
    """
    alike = fused.can_fuse_mixed_dtypes(x, norm.weight) and norm.weight.dtype == (dtype or x.dtype)
    return alike and x.shape[-1] == len(norm.weight) <= fused.MAX_WIDTH


def _has_autocast_dtype(x: torch.Tensor) -> bool:
    """Whether `x` has autocast's dtype. Attention would then round a wider RoPE result to it anyway."""
    return x.dtype == facts.autocast(x.device)


def _deferred_activation(gelu: bool, twin: AnyModule, x: torch.Tensor) -> torch.Tensor:
    """An activation's forward, deferred so that one kernel also does the MLP's multiplication by `up`."""
    return Activated(x, twin.kvops_original, gelu) if fused.can_fuse(x) else twin.kvops_original.forward(x)


def _with_fused_rope(forward: Any) -> Forward | None:
    """A copy of an attention forward that calls `_fused_rope` in place of `apply_rotary_pos_emb`.

    None unless the forward is a library's, and its RoPE function probes as the `rotate_half` kind.
    """
    inner = inspect.unwrap(forward)
    if not inspect.isfunction(inner) or ROPE not in inner.__code__.co_names:
        return None
    stock_rope = inner.__globals__.get(ROPE)
    if stock_rope is None or not is_stock(forward) or not probes.rotates_halves(stock_rope, partly=False):
        return None
    rope = functools.partial(_fused_rope, stock_rope, probes.rotates_halves(stock_rope, partly=True))

    def swap(function: Any) -> Any:
        """Rebuilds the forward with the fused RoPE, and each decorator's wrapper around the rebuilt one."""
        if function is inner:
            return rebuilt(inner, lambda x: x, inner.__globals__ | {ROPE: rope})
        if inspect.isfunction(function) and inspect.unwrap(function) is inner:  # a decorator's wrapper
            return rebuilt(function, swap)
        return function

    return swap(forward)


def _fused_rope(stock_rope: Callable[..., Any], partly: bool, *args: Any, **kwargs: Any) -> Any:
    """`apply_rotary_pos_emb(q, k, cos, sin)` in one kernel, with the q and k norms if they are pending.

    `partly` is whether `stock_rope` can also rotate just the first channels of a head. Arguments that the
    kernel does not take go to `stock_rope`.
    """
    if len(args) == 4 and not kwargs:
        q, k, cos, sin = args
        normed = is_pending(q, Normed) and is_pending(k, Normed) and _norms_alike(q.head_norm, k.head_norm)
        if normed and _rope_fits(q.x, k.x, cos, sin, partly=False):
            return fused.rope(q.x, k.x, cos, sin, (q.head_norm, k.head_norm))
        if _rope_fits(q := computed(q), k := computed(k), cos, sin, partly=partly):
            return fused.rope(q, k, cos, sin)
    return stock_rope(*args, **kwargs)


def _norms_alike(a: fused.Norm, b: fused.Norm) -> bool:
    """Whether one RoPE launch can apply both norms: it has one weight offset and one weight dtype."""
    return a.offset == b.offset and a.weight.dtype == b.weight.dtype


def _rope_fits(q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, partly: bool) -> bool:
    """Whether the RoPE kernel takes these arguments.

    `q` and `k` are [batch, heads, tokens, dim]. `cos` and `sin` are [batch or 1, tokens, rotary], where
    `rotary` may be less than `dim` only if `partly`.
    """
    if not (fused.can_fuse_mixed_dtypes(q, k, cos, sin) and (q.ndim, k.ndim, cos.ndim) == (4, 4, 3)):
        return False
    (batch, _, tokens, dim), rotary = q.shape, cos.shape[2]
    return (
        (k.shape, k.dtype) == ((batch, k.shape[1], tokens, dim), q.dtype)
        and (cos.dtype == q.dtype or _has_autocast_dtype(q))
        and (cos.shape, cos.stride(), cos.dtype) == (sin.shape, sin.stride(), sin.dtype)
        and cos.shape[:2] in ((batch, tokens), (1, tokens))
        and rotary % 2 == 0
        and (rotary == dim or (partly and rotary < dim))
    )
