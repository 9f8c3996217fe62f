"""Whether a `generate` call's inputs can run on a paged cache, and whether paging would gain anything."""

import math
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel

from kvops.formats.pages import PAGE_SIZE
from kvops.hf.layers.mixers import reads_padding
from kvops.hf.model import facts, internals
from kvops.hf.model.internals import CACHE_KEY

_PLAIN_INPUTS = {CACHE_KEY, "attention_mask", "position_ids", "use_cache", "logits_to_keep"}


def real_tokens(ids: torch.Tensor, model_kwargs: dict[str, Any]) -> torch.Tensor:
    """Which of `ids`, [batch, tokens], are not padding: the attention mask as bools."""
    mask = model_kwargs.get("attention_mask")
    return torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.to(ids.device).bool()


def suit_pages(
    model: PreTrainedModel,
    ids: torch.Tensor,
    config: GenerationConfig,
    model_kwargs: dict[str, Any],
    *,
    gains: bool,
) -> bool:
    """Whether a `generate` call on `ids`, [batch, tokens], should run on pages.

    Pages must give stock's result, so the prompts must be plain text, at most left-padded, and at their
    natural positions. Pages must also save something: padding, or a shared first page. `gains` says that the
    caller already knows of another benefit.
    """
    given = {name: x for name, x in facts.without_empty_media(model, model_kwargs).items() if x is not None}
    if config.return_dict_in_generate or given.keys() - _PLAIN_INPUTS or not ids.numel():
        return False
    if len(ids) == 1 and not gains:
        return False
    real, max_length = real_tokens(ids, given), config.max_length or math.inf
    if real.shape != ids.shape or max_length > (facts.position_limit(model) or math.inf):
        return False
    if not gains and real.all() and len(set(map(tuple, ids[:, :PAGE_SIZE].tolist()))) == len(ids):
        return False
    if max_length > (facts.long_rope_threshold(model) or math.inf):  # stock switches all rows at once
        return False
    scaled = max_length >= (facts.query_scaling_threshold(model) or 2**63)
    if (scaled or (internals.is_recurrent(model) and reads_padding(model))) and not real.all():
        return False  # in stock, these models' results depend on the padding
    # A model that generate gives no positions may count the padding.
    columns = torch.arange(ids.shape[1], device=ids.device)[None]
    positions = given.get("position_ids", columns).to(ids.device)
    shaped = positions.shape[-2:] in (ids.shape, columns.shape)  # M-RoPE has several for each token
    if not shaped or ((positions != real.cumsum(1) - 1) & real).any():
        return False
    in_vocabulary = (ids >= 0) & (ids < facts.vocabulary_size(model))
    return bool(real[:, -1].all() & (real[:, 1:] >= real[:, :-1]).all() & in_vocabulary.all())
