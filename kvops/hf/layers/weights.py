"""What a linear module multiplies by now: torch's, bitsandbytes' in 4 bits, or PEFT's LoRA on either."""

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
    return type(module).__module__, type(module).__name__


def is_lora(module: Module) -> bool:
    return _class_of(module) in _LORA


def is_linear(module: Module) -> bool:
    base: AnyModule = module.base_layer if is_lora(module) else module
    return type(base) is torch.nn.Linear or _class_of(base) in _FOUR_BITS


def operands_of(module: AnyModule, x: torch.Tensor) -> tuple[Linear, Types] | None:
    """Of a module that `is_linear`, for the input `x`. None where only its own code can say."""
    if is_lora(module):
        base, adapters = operands_of(module.base_layer, x), adapters_of(module)
        return None if base is None or adapters is None else (base[0]._replace(adapters=adapters), base[1])
    autocast = facts.autocast(x.device)
    if type(module) is torch.nn.Linear:
        dtype = autocast or x.dtype
        if not autocast and module.weight.dtype != dtype:
            return None
        return Linear(module.weight, module.bias), Types(dtype, dtype)
    if _class_of(module) not in _FOUR_BITS:  # it has been parametrized since the survey, for this pass
        return None
    state, dtype = module.weight.quant_state, module.compute_dtype or x.dtype
    weight = four_bits_of(module.weight, state) if module.compute_type_is_set and state is not None else None
    return None if weight is None else (Linear(weight, module.bias), Types(dtype, x.dtype))


def adapters_of(module: AnyModule) -> tuple[Adapter, ...] | None:
    """Those that a LoRA layer adds. None for a variant such as DoRA, dropout, a bias, or a merge to undo."""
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
    """From bitsandbytes' `QuantState`. None if it has packed the bytes anew for a CPU."""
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
    return tuple(sys.modules["bitsandbytes.functional"].get_4bit_type(kind, device="cpu").tolist())
