"""Sizes, length limits and quirks of a model, read from its config and modules without running it."""

from collections.abc import Mapping
from typing import Any

import torch

from kvops.hf.model.eval_mode import is_training
from kvops.hf.model.types import UserModel


def vocabulary_size(model: UserModel) -> int:
    """The number of valid input ids. It is not read from the embedding's weight, which may be sharded."""
    return getattr(model.get_input_embeddings(), "num_embeddings", None) or text_config(model).vocab_size


def logits_width(model: UserModel) -> int:
    """The size of the logits' last axis, which may differ from `vocabulary_size`."""
    return getattr(model.get_output_embeddings(), "out_features", None) or text_config(model).vocab_size


def hidden_size(model: UserModel) -> int:
    return getattr(text_config(model), "hidden_size", None) or model.get_input_embeddings().embedding_dim


def text_config(model: UserModel) -> Any:
    """The decoder's config: a multimodal model's text part, and otherwise the model's own config."""
    return model.config.get_text_config(decoder=True)


def has_latent_attention(model: UserModel) -> bool:
    """Whether the cache holds latents, from which `kv_b_proj` makes keys and values, as in DeepSeek's MLA."""
    return any("kv_b_proj" in module._modules for module in model.modules())


def routed_share(model: UserModel) -> float:
    """The part of a layer's experts that one token uses. 1 if the config names no experts."""
    config = text_config(model)

    def first(*names: str) -> int:
        return next((x for name in names if isinstance(x := getattr(config, name, None), int) and x > 0), 1)

    chosen = first("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
    return min(chosen / first("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 1)


def position_limit(model: UserModel) -> int | None:
    """The length of the model's table of absolute positions. None if there is no table, as with RoPE."""
    limit = stated_length(model)
    if limit is None or getattr(text_config(model), "rope_parameters", None):
        return None
    tables = [x for x in model.modules() if isinstance(x, torch.nn.Embedding)]
    sizes = [x.num_embeddings for x in tables if x is not model.get_input_embeddings()]
    sizes += [size for x in model.buffers() for size in x.shape]
    return limit if any(limit <= size <= limit + 2 for size in sizes) else None  # BART's has 2 more rows


def stated_length(model: UserModel) -> int | None:
    """The config's `max_position_embeddings`, or None if the config states no limit."""
    length = getattr(text_config(model), "max_position_embeddings", None) or 0
    return length if length > 0 else None


def trained_length(model: UserModel) -> int | None:
    """The longest text that the model can score. None if it has no positions, or a scaled RoPE."""
    rope = getattr(text_config(model), "rope_parameters", None) or {}
    if rope.get("rope_type") == "default":
        return stated_length(model)
    limit = position_limit(model)
    table = next((x for name, x in model.named_modules() if name.endswith("position_embeddings")), None)
    padding = getattr(table, "padding_idx", None)  # RoBERTa's forward pass starts after that row
    return limit if limit is None or padding is None else limit - padding - 1


def rope_follows_longest_row(model: UserModel) -> bool:
    """Whether RoPE's frequencies depend on the longest row in the batch, as in dynamic NTK and LongRoPE.

    This goes by the RoPE type's name. A trial pass would change the model, which keeps the last frequencies.
    """
    kinds = [str(vars(module).get("rope_type")) for module in model.modules()]  # one, or a dict of them
    return any("dynamic" in kind or "longrope" in kind for kind in kinds)


def long_rope_threshold(model: UserModel) -> int | None:
    """The length past which Phi-3 switches to LongRoPE's long factors and recomputes its cache, or None."""
    config = model.config
    rope = config.rope_parameters if config.model_type == "phi3" else {}
    limit = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
    return limit if limit == getattr(config, "original_max_position_embeddings", None) else None


def is_chunked(model: UserModel) -> bool:
    """Whether every windowed layer uses chunked attention, in which a token sees only its own chunk."""
    kinds = getattr(text_config(model), "layer_types", None) or ()
    return "chunked_attention" in kinds and "sliding_attention" not in kinds


def query_scaling_threshold(model: UserModel) -> int | None:
    """The length from which Llama 4 scales a query by its index in the cache, not its position; or None."""
    config = text_config(model)
    return config.floor_scale if getattr(config, "attn_temperature_tuning", False) else None


def has_active_dropout(model: UserModel) -> bool:
    """Whether a pass would apply dropout, so that two passes give different logits."""
    return any(isinstance(x, torch.nn.Dropout) and is_training(x) and x.p for x in model.modules())


def autocast(device: torch.device) -> torch.dtype | None:
    """The dtype that autocast computes in on `device`, or None if autocast is off."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def without_empty_media(model: UserModel, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """`inputs`, less those that only say that a prompt has no media, such as all-zero token types."""
    # Elsewhere a token type of 0 means something: an embedding in GPT-2, and a prefix in PaliGemma.
    marks = ("mm_token_type_ids", *["token_type_ids"] * (model.config.model_type == "gemma3"))
    return {
        name: x
        for name, x in inputs.items()
        if not (name in marks and x is not None and not torch.as_tensor(x).any())
        and not (name == "mm_encoder_outputs" and not x)
    }
