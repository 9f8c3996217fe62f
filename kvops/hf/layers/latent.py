"""Multi-head latent attention (MLA) that reads the compressed cache in place, by weight absorption.

The cache holds a latent and a RoPE key for each token, and the model's `expand_kv` would decompress all of
them with `kv_b_proj`. That map is linear, so its key half can act on the query instead, and its value half on
the attention's output.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
from typing import Any

import torch
from torch.nn import Module

from kvops.hf.layers import probes
from kvops.hf.layers.forwards import AnyModule, Forward
from kvops.hf.layers.placeholders import CachedKV
from kvops.hf.layers.survey import is_unpatched
from kvops.hf.model.eval_mode import is_training
from kvops.hf.model.snapshot import is_stock
from kvops.hf.model.unsupported import Unsupported
from kvops.torch_internals import global_hooks

EXPAND = "expand_kv"


def absorbed_expansions(model: Module) -> dict[tuple[Module, str], Forward]:
    """A replacement `expand_kv` for each MLA module whose `kv_b_proj` can be absorbed.

    Other MLA modules keep their `expand_kv`. It reads the cache's placeholder, so the call falls back.
    """
    known = functools.cache(lambda expand: is_stock(expand) and probes.expands_latents(expand))
    return {
        (module, EXPAND): _absorbed_expand_kv
        for module in model.modules()
        if "kv_b_proj" in module._modules
        and EXPAND not in vars(module)
        and known(getattr(type(module), EXPAND, len))
        and _is_linear(module._modules["kv_b_proj"])
    }


def _is_linear(layer: AnyModule) -> bool:
    """Whether `layer` is a pure matrix product: a plain, LoRA or DoRA linear layer with no user code."""
    lora = getattr(sys.modules.get("peft.tuners.lora"), "Linear", None)
    if type(layer) not in (torch.nn.Linear, lora) or any(global_hooks()) or not is_stock(type(layer)):
        return False
    return all(map(_keeps_linear, layer.modules()))


def _keeps_linear(part: Module) -> bool:
    """Whether this submodule adds no bias, active dropout, hook, patch, or LoRA variant but DoRA."""
    biased = part._parameters.get("bias") is not None
    drops = isinstance(part, torch.nn.Dropout) and is_training(part)
    variants = {type(x).__name__ for x in vars(part).get("lora_variant", {}).values()}
    return is_unpatched(part) and not (biased or drops) and variants <= {"DoraLinearVariant"}


def _effective_weight(layer: Module, latent: torch.Tensor) -> torch.Tensor:
    """The matrix by which `layer` multiplies, [outputs, rank].

    With adapters or quantized weights, it is found by running the layer on an identity matrix.
    """
    if isinstance(layer, torch.nn.Linear) and type(layer.weight) is torch.nn.Parameter:
        return layer.weight
    return layer(torch.eye(latent.shape[3], dtype=latent.dtype, device=latent.device)).T


def _absorbed_expand_kv(twin: AnyModule, latent: Any, k_rope: Any) -> tuple[Any, Any]:
    """Replaces `expand_kv`: returns key and value placeholders whose `attend` absorbs `kv_b_proj`.

    If `latent` and `k_rope` are real tensors and not the cache's placeholder, the module's own code runs.
    """
    if not isinstance(latent, CachedKV) or k_rope is not latent:
        return getattr(type(twin), EXPAND)(twin, latent, k_rope)
    cached, rank = latent, latent.last_keys.shape[3]
    nope, v_dim = twin.qk_nope_head_dim, twin.v_head_dim
    matrix = _effective_weight(twin.kv_b_proj, cached.last_keys).unflatten(0, (-1, nope + v_dim))
    to_keys, to_values = matrix.split([nope, v_dim], 1)  # [heads, nope or v_dim, rank]

    def attend(
        q: torch.Tensor, *, scale: float | None, softcap: Any, sinks: Any, **padding: Any
    ) -> torch.Tensor:
        """From `q`, [batch, heads, queries, nope + rope], to [batch, heads, queries, v_dim]."""
        if softcap is not None or sinks is not None:
            raise Unsupported("its latent attention has a softcap or sinks")
        folded = torch.cat([torch.einsum("bhqn,hnr->bhqr", q[..., :nope], to_keys), q[..., nope:]], 3)
        scale = q.shape[3] ** -0.5 if scale is None else scale
        mixed = cached.attend_latent(folded, rank, scale=scale, **padding)  # [batch, heads, queries, rank]
        return torch.einsum("bhqr,hvr->bhqv", mixed, to_values)

    widened = dataclasses.replace(cached, attend=attend)
    return widened, widened
