"""Reads a linear module's current weights as operands for kvops' linear kernel.

The module is torch's `Linear`, bitsandbytes' 4-bit layer, or PEFT's LoRA layer around either.
"""

import functools
import sys
from typing import Any

import torch
from torch.nn import Module

from kvops.hf.layers.forwards import AnyModule
from kvops.hf.model import facts
from kvops.hf.model.eval_mode import is_training
from kvops.ops.layers.linear import Adapter, FourBits, Linear, Types

# Classes go by module and name, since their packages may not be installed.
_FOUR_BITS = {("bitsandbytes.nn.modules", name) for name in ("Linear4bit", "LinearNF4", "LinearFP4")}
_LORA = {("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lora.bnb", "Linear4bit")}


def _class_of(module: object) -> tuple[str, str]:
    """The (Python module, name) of the object's exact class. A subclass does not match its base."""
    return type(module).__module__, type(module).__name__


def is_lora(module: Module) -> bool:
    """Whether the module is PEFT's LoRA wrapper of a plain or 4-bit linear layer."""
    return _class_of(module) in _LORA


def is_linear(module: Module) -> bool:
    """Whether the module is a plain or 4-bit linear layer, with or without LoRA."""
    base: AnyModule = module.base_layer if is_lora(module) else module
    return type(base) is torch.nn.Linear or _class_of(base) in _FOUR_BITS


def operands_of(module: AnyModule, x: torch.Tensor) -> tuple[Linear, Types] | None:
    """The weights and dtypes with which a module that `is_linear` would multiply `x`, [..., inputs].

    None if the kernel could not reproduce the module's own result.
    """
    if is_lora(module):
        base, adapters = operands_of(module.base_layer, x), adapters_of(module)
        return None if base is None or adapters is None else (base[0]._replace(adapters=adapters), base[1])
    autocast = facts.autocast(x.device)
    if type(module) is torch.nn.Linear:
        dtype = autocast or x.dtype
        if not autocast and module.weight.dtype != dtype:
            return None
        return Linear(module.weight, module.bias), Types(dtype, dtype)
    if _class_of(module) not in _FOUR_BITS:  # parametrized for this pass, after it was admitted
        return None
    state, dtype = module.weight.quant_state, module.compute_dtype or x.dtype
    weight = four_bits_of(module.weight, state) if module.compute_type_is_set and state is not None else None
    return None if weight is None else (Linear(weight, module.bias), Types(dtype, x.dtype))


def adapters_of(module: AnyModule) -> tuple[Adapter, ...] | None:
    """The adapters that a LoRA layer would add to its base layer's output now.

    None if the layer does more than add them: a variant such as DoRA, active dropout, an adapter's bias, or
    merged weights that it would first unmerge.
    """
    if module.merged or module.disable_adapters:
        return None if module.merged and module.disable_adapters else ()
    adapters = []
    for name in filter(module.lora_A.__contains__, module.active_adapters):
        a, b, dropout = module.lora_A[name], module.lora_B[name], module.lora_dropout[name]
        plain = all(type(half) is torch.nn.Linear and half.bias is None for half in (a, b))
        idle_dropout = type(dropout) is torch.nn.Dropout and not (is_training(dropout) and dropout.p)
        keeps_all = idle_dropout or type(dropout) is torch.nn.Identity
        scaling = module.scaling[name]
        if name in module.lora_variant or not (plain and keeps_all and isinstance(scaling, int | float)):
            return None
        adapters.append(Adapter(a.weight, b.weight, scaling))
    return tuple(adapters)


def four_bits_of(packed: torch.Tensor, state: Any) -> FourBits | None:
    """The kernel's view of a bitsandbytes weight, from its `packed` bytes and its `QuantState`.

    `packed` holds [outputs, inputs] values, two to a byte. None for a layout that the kernel does not read,
    such as bitsandbytes' repacking for CPUs.
    """
    nested = (state.state2.code, state.state2.absmax, state.offset) if state.nested else ()
    floats = nested or (state.absmax,)
    usual = all(x.dtype == torch.float32 for x in floats) and (not nested or state.state2.blocksize == 256)
    repacked = getattr(state, "packing_format_for_cpu", False)
    if not usual or repacked or 2 * packed.nbytes != state.shape[0] * state.shape[1]:
        return None
    table = _codebook(state.quant_type)
    return FourBits(packed.data, tuple(state.shape), table, state.blocksize, state.absmax, nested)


@functools.cache
def _codebook(kind: str) -> tuple[float, ...]:
    """The 16 values that bitsandbytes' 4-bit codes stand for, for "nf4" or "fp4"."""
    return tuple(sys.modules["bitsandbytes.functional"].get_4bit_type(kind, device="cpu").tolist())
