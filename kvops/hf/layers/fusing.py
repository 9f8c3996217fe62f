"""Forwards that put a model's norms, residual adds, RoPE and gated activation on kvops' kernels.

A module gets one only if its code is a library's, nothing hooks or patches it, and a probe shows that it
computes what the kernel does. Inputs that a kernel does not take still go to the module's own code.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from kvops.hf.layers import probes
from kvops.hf.layers.deferred import Activated, Normed, Residual, computed, waiting
from kvops.hf.layers.forwards import Forward, rebuilt
from kvops.hf.model.internals import is_inert
from kvops.hf.model.snapshot import is_stock
from kvops.ops import fused
from kvops.torch_internals import ambient_hooks, hooks_of

ROPE = "apply_rotary_pos_emb"


def fused_forwards(model: Module, all_stock: bool) -> dict[Module, Forward]:
    """`all_stock` is whether the whole model is known to have only the libraries' code."""
    return {} if any(ambient_hooks()) else _Survey(model, all_stock).forwards


class _Survey:
    """Finds the modules of a model that can be fused, and collects their new forwards in `forwards`."""

    def __init__(self, model: Module, all_stock: bool) -> None:
        self._all_stock = all_stock
        self.forwards: dict[Module, Forward] = {}
        self._with_rope = functools.cache(_with_fused_rope)
        self._probed: dict[Any, Any] = {}
        parents = [module for module in model.modules() if module._modules]
        for parent in parents:
            self._fuse_children(parent)
        for parent in parents:
            if isinstance(layers := parent._modules.get("layers"), torch.nn.ModuleList):
                self._fuse_residuals(parent, layers)

    def _untouched(self, module: Any) -> bool:
        hooked = not all(map(is_inert, hooks_of(module)))
        if hooked or "forward" in vars(module):
            return False
        return self._all_stock or is_stock(type(module), *filter(callable, vars(module).values()))

    def _probe(self, probe: Callable[[Module], Any], module: Module) -> Any:
        """`probe(module)`, run once for each class and settings. None if the module is hooked or patched."""
        if not self._untouched(module):
            return None
        if (key := (probe, probes.settings_of(module))) not in self._probed:
            self._probed[key] = probe(module)
        return self._probed[key]

    def _fuse_children(self, parent: Module) -> None:
        if (with_rope := self._with_rope(type(parent).forward)) and self._untouched(parent):
            self.forwards[parent] = with_rope
        gated = not {"up_proj", "gate_up_proj"}.isdisjoint(parent._modules) and self._untouched(parent)
        for name, child in parent._modules.items():
            if child is None or child._modules or child._buffers:
                continue
            if _has_only_a_gain(child) and (settings := self._probe(probes.norm_settings, child)):
                before_rope = parent in self.forwards and name in ("q_norm", "k_norm")
                self.forwards[child] = functools.partial(_norm, *settings, before_rope)
            elif _has_only_a_gain(child) and (settings := self._probe(probes.gated_norm_settings, child)):
                self.forwards[child] = functools.partial(_gated_norm, *settings)
            if gated and not child._parameters and (gelu := self._probe(probes.is_gelu, child)) is not None:
                self.forwards[child] = functools.partial(_activation, gelu)

    def _fuse_residuals(self, decoder: Module, layers: torch.nn.ModuleList) -> None:
        """Make the first layer start a chain of Residuals, unless user code might be handed one."""
        final_norm = decoder._modules.get("norm")
        norms = [final_norm, *(layer._modules.get("input_layernorm") for layer in layers)]
        near = [decoder, *layers, *(child for layer in layers for child in layer.children())]
        if len(layers) and all(norm in self.forwards for norm in norms) and all(map(self._untouched, near)):
            self.forwards.setdefault(layers[0], _first_layer)


def _has_only_a_gain(module: Module) -> bool:
    weight = module._parameters.get("weight")
    return len(module._parameters) == 1 and weight is not None and weight.ndim == 1


def _first_layer(twin: Module, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
    if fused.can_fuse(hidden_states):
        hidden_states = Residual(hidden_states)
    return type(twin).forward(twin, hidden_states, *args, **kwargs)


def _norm(eps: float, offset: float, before_rope: bool, twin: Any, *args: Any, **kwargs: Any) -> Any:
    module = twin._original
    norm, (x,) = fused.Norm(module.weight, eps, offset), (*args, *kwargs.values())
    if waiting(x, Residual) and _fits(x.x, norm):
        total, result = fused.rms_norm(x.x, norm, x.branch)
        x.settle(total)
        return result
    if not _fits(x := computed(x), norm):
        return module.forward(x)
    return Normed(x, norm) if before_rope and x.ndim == 4 else fused.rms_norm(x, norm)[1]


def _gated_norm(eps: float, group: int, gate_first: bool, twin: Any, *args: Any, **kwargs: Any) -> Any:
    module, weight = twin._original, twin._original.weight
    if len(args) == 2 and args[1] is not None and fused.can_fuse(*args) and fused.can_fuse(weight):
        x, gate = args
        if x.shape == gate.shape and x.shape[-1] == len(weight) and group <= fused.MAX_WIDTH:
            return fused.gated_norm(x, gate, weight, eps, group, gate_first)
    return module.forward(*args, **kwargs)


def _fits(x: torch.Tensor, norm: fused.Norm) -> bool:
    return fused.can_fuse(x, norm.weight) and x.shape[-1] == len(norm.weight) <= fused.MAX_WIDTH


def _activation(gelu: bool, twin: Any, x: torch.Tensor) -> torch.Tensor:
    return Activated(x, twin._original, gelu) if fused.can_fuse(x) else twin._original.forward(x)


def _with_fused_rope(forward: Any) -> Forward | None:
    """A copy of an attention forward whose `apply_rotary_pos_emb` is fused, or None if it cannot be."""
    inner = inspect.unwrap(forward)
    if not inspect.isfunction(inner) or ROPE not in inner.__code__.co_names:
        return None
    own = inner.__globals__.get(ROPE)
    if own is None or not is_stock(forward) or not probes.rotates_halves(own, partly=False):
        return None
    rope = functools.partial(_rope, own, probes.rotates_halves(own, partly=True))

    def swap(function: Any) -> Any:
        if function is inner:
            return rebuilt(inner, lambda x: x, inner.__globals__ | {ROPE: rope})
        if inspect.isfunction(function) and inspect.unwrap(function) is inner:  # a decorator's wrapper
            return rebuilt(function, swap)
        return function

    return swap(forward)


def _rope(own: Callable[..., Any], partly: bool, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 4 and not kwargs:
        q, k, cos, sin = args
        normed = waiting(q, Normed) and waiting(k, Normed) and q.head_norm.offset == k.head_norm.offset
        if normed and _rotatable(q.x, k.x, cos, sin, partly=False):
            return fused.rope(q.x, k.x, cos, sin, (q.head_norm, k.head_norm))
        if _rotatable(q := computed(q), k := computed(k), cos, sin, partly=partly):
            return fused.rope(q, k, cos, sin)
    return own(*args, **kwargs)


def _rotatable(q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, partly: bool) -> bool:
    """Whether the kernel takes `q` and `k`, [batch, heads, tokens, dim], and [batch or 1, tokens, rotary]."""
    if not (fused.can_fuse(q, k, cos, sin) and (q.ndim, k.ndim, cos.ndim) == (4, 4, 3)):
        return False
    (batch, _, tokens, dim), rotary = q.shape, cos.shape[2]
    return (
        k.shape == (batch, k.shape[1], tokens, dim)
        and (cos.shape, cos.stride()) == (sin.shape, sin.stride())
        and cos.shape[:2] in ((batch, tokens), (1, tokens))
        and rotary % 2 == 0
        and (rotary == dim or (partly and rotary < dim))
    )
