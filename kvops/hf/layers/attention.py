"""The attention function that transformers calls for `attn_implementation="kvops"`.

A call runs on kvops' kernel if the kernel can express it, and otherwise on SDPA or the model's eager
attention.
"""

import sys
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from kvops.hf.layers.deferred import computed
from kvops.hf.layers.masks import make_mask
from kvops.hf.layers.placeholders import Bounds, CachedKV
from kvops.hf.model.unsupported import Unsupported
from kvops.ops.attention.attention import DTYPES, MAX_HEAD_DIM, attention
from kvops.ops.library import wants_gradient

NAME = "kvops"

# Tensor keyword arguments that the kernel handles or may ignore. Any other tensor might change the result.
_SAFE_KWARGS = {
    "s_aux",
    "position_ids",
    "cache_position",
    "token_type_ids",
    "mm_token_type_ids",
    "input_ids",
    "labels",
}


def register() -> None:
    """Adds kvops' attention and mask functions to transformers' registries, under `NAME`."""
    AttentionInterface.register(NAME, kvops_attention)
    AttentionMaskInterface.register(NAME, make_mask)


def kvops_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: Any,
    value: Any,
    attention_mask: Bounds | torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Attention with the signature of transformers' `AttentionInterface`. Returns (output, weights or None).

    `query` is [batch, heads, queries, head_dim], and the output is [batch, queries, heads, v_dim]. `key` and
    `value` are [batch, kv_heads, keys, head_dim or v_dim], or both the same `CachedKV`, which stands for keys
    and values that stay in kvops' cache. `attention_mask` is what `make_mask` returned: `Bounds`, or an
    additive [batch, 1, queries, keys] mask. Raises `Unsupported` if no back end can serve the call.
    """
    # In a layer with no RoPE, the q and k norms are still pending.
    query, key = computed(query), computed(key)
    kwargs |= {"dropout": dropout, "scaling": scaling}
    options: Any = {"scale": scaling, "softcap": kwargs.get("softcap"), "sinks": kwargs.get("s_aux")}
    extras = [name for name, x in kwargs.items() if isinstance(x, torch.Tensor) and name not in _SAFE_KWARGS]
    bounds = attention_mask if isinstance(attention_mask, Bounds) else None
    expressible = not (extras or dropout or kwargs.get("output_attentions"))
    if torch.is_autocast_enabled(query.device.type) and query.dtype != torch.float64:
        query = query.to(torch.get_autocast_dtype(query.device.type))

    if isinstance(key, CachedKV):
        if bounds is None or not expressible or value is not key or bounds.window != key.window:
            raise Unsupported("its attention takes more than a causal mask, a window, a softcap and sinks")
        if not _kernel_takes(query, key.last_keys, key.last_values):
            raise Unsupported("its heads are wider, or of another type, than kvops' attention takes")
        padding = {} if bounds.seq_starts is None else {"seq_starts": bounds.seq_starts}
        return key.attend(query, **padding, **options).transpose(1, 2).contiguous(), None

    if bounds is not None and bounds.keys != key.shape[2]:
        raise Unsupported(
            f'{type(module).__name__} adds keys that its mask lacks: use attn_implementation="eager"'
        )
    plain = options["softcap"] is None and options["sinks"] is None
    if bounds is not None and expressible and _kernel_takes(query, key, value):
        if plain and _is_unpadded_prefill(bounds, query, key):
            return sdpa_attention_forward(module, query, key, value, None, **{**kwargs, "is_causal": True})
        lens, starts = (x if x is None else x.to(query.device) for x in (bounds.seq_lens, bounds.seq_starts))
        key, value = key.to(query.dtype), value.to(query.dtype)
        result = attention(
            query, key, value, seq_lens=lens, seq_starts=starts, window=bounds.window, **options
        )
        return result.transpose(1, 2).contiguous(), None

    mask = attention_mask if bounds is None else bounds.dense(query, key.shape[2])
    if plain and set(extras) <= {"position_bias"} and not kwargs.get("output_attentions"):
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    if eager is None or (mask is None and getattr(module, "is_causal", False) and query.shape[2] > 1):
        raise Unsupported(
            f'kvops attention cannot serve {type(module).__name__}: use attn_implementation="eager"'
        )
    return eager(module, query, key, value, mask, **kwargs)


def _kernel_takes(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> bool:
    """Whether kvops' attention kernel supports these heads and this dtype. It has no backward pass."""
    heads_fit = max(key.shape[3], value.shape[3]) <= MAX_HEAD_DIM and key.shape[1] == value.shape[1]
    return heads_fit and query.dtype in DTYPES and not wants_gradient((query, key, value))


def _is_unpadded_prefill(bounds: Bounds, query: torch.Tensor, key: torch.Tensor) -> bool:
    """Whether this is an unpadded prefill with no history, at which SDPA is hard to beat."""
    unbounded = bounds.seq_lens is None and bounds.seq_starts is None
    return unbounded and 1 < query.shape[2] == key.shape[2] <= (bounds.window or key.shape[2])
