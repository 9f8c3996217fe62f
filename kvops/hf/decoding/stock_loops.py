"""What transformers' own beam search and assisted decoding get in place of a model."""

from typing import Any

import torch
from transformers import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from kvops.formats.layout import power_of_two
from kvops.hf.cache import Cache, attention_layers, cached_length
from kvops.hf.decoding.paged_rows import PagedRows
from kvops.hf.decoding.rows import step_inputs
from kvops.hf.model import facts, internals
from kvops.hf.model.internals import CACHE_KEY, LoopModel
from kvops.hf.runner.bindings import REPLACES_CACHE
from kvops.hf.runner.runner import Runner

MAX_QUERIES = 64  # tokens per row in a replayed pass; a sliding window can always undo this many


class OnDense(LoopModel):
    """Stands for the model in transformers' beam search and assisted decoding, on the dense cache.

    A call's first pass is eager. Later ones are replayed, with their tokens padded to a power of two.
    `users_code` is whether user code runs between passes, where it might change the model.
    """

    def __init__(self, runner: Runner, cache: Cache, *, users_code: bool) -> None:
        super().__init__(runner.model)
        self._runner, self._cache, self._users_code = runner, cache, users_code
        self._cache_in_use: DynamicCache | Cache = cache
        self._position_limit = facts.position_limit(runner.model)
        self._started, self._verified = False, cached_length(cache) or 0

    def prefill(self, input_ids: torch.Tensor, config: Any, model_kwargs: dict[str, Any]) -> Any:
        started, self._started = self._started, True
        outputs = internals.prefill(self if started else self._runner, input_ids, config, model_kwargs)
        return self._following_cache(outputs)

    def prepare_inputs_for_generation(self, input_ids: torch.Tensor, **kwargs: Any) -> dict[str, Any]:
        if self._started:
            return step_inputs(self._runner, input_ids, **kwargs)
        if length := cached_length(self._cache):  # the assisted loop would feed the cached tokens again
            kwargs["next_sequence_length"] = input_ids.shape[1] - length
        return self.model.prepare_inputs_for_generation(input_ids, **kwargs)

    def drop_drafts(self) -> None:
        """After an error, keep only the passes before the last, whose drafts may be wrong or half cropped."""
        for layer in attention_layers(self._cache):
            layer.settled().truncate(min(self._verified, layer.kv.length))

    def reorder(self, sources: torch.Tensor) -> None:
        self._cache_in_use.reorder_cache(sources)

    def _following_cache(self, outputs: Any) -> Any:
        """The loop goes on with the cache that a pass returns, which may be a new one of the model's."""
        self._cache_in_use = outputs.get(CACHE_KEY, self._cache_in_use)
        return outputs

    def __call__(self, **inputs: Any) -> Any:
        started, self._started, self._verified = self._started, True, cached_length(self._cache) or 0
        if self._users_code:
            self._runner.follow_changes()
        if started and inputs.get(CACHE_KEY) is not self._cache:  # as Phi-3 does when its RoPE turns long
            self._runner.fall_back(REPLACES_CACHE)
        queries = inputs["input_ids"].shape[1] if started else None
        if queries is None or queries > MAX_QUERIES or self._runner.on_stock():
            return self._following_cache(self._runner(**inputs))

        length, extra = self._verified, power_of_two(queries) - queries
        # A hook of the user's would see the padding, and a table of positions may end before it does.
        if (
            extra
            and self._runner.snapshot.stock
            and length + queries + extra <= (self._position_limit or 2**31)
        ):
            inputs = _padded(inputs, extra)
        if "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = 0  # keep all, so that this constant of the graph never changes
        logits = self._runner.step(**inputs | {"return_dict": True}).logits
        for layer in attention_layers(self._cache) if extra else ():
            layer.settled().truncate(length + queries)
        return CausalLMOutputWithPast(logits=logits[:, :queries], **{CACHE_KEY: self._cache})


def _padded(inputs: dict[str, Any], extra: int) -> dict[str, Any]:
    """Pad with `extra` copies of the last token and its position. No earlier token attends to them."""
    grown = internals.per_token(inputs)
    if inputs.get("attention_mask") is not None:
        grown["attention_mask"] = inputs["attention_mask"]
    return inputs | {
        name: torch.cat([x, x[..., -1:].expand(*x.shape[:-1], extra)], -1) for name, x in grown.items()
    }


class BeamsOnPages(LoopModel):
    """Each beam is a fork of a paged sequence, so beams share the pages of their common prefix."""

    def __init__(self, rows: PagedRows) -> None:
        super().__init__(rows.runner.model)
        self._rows = rows

    def prefill(self, input_ids: torch.Tensor, config: Any, model_kwargs: dict[str, Any]) -> Any:
        self._rows.prefill(input_ids)
        return CausalLMOutputWithPast(logits=self._rows.take_logits()[0][:, None])

    def prepare_inputs_for_generation(self, input_ids: torch.Tensor, **kwargs: Any) -> dict[str, Any]:
        return {"input_ids": input_ids}

    def reorder(self, sources: torch.Tensor) -> None:
        self._rows.reorder(sources.tolist())

    def __call__(self, input_ids: torch.Tensor, **kwargs: Any) -> Any:
        self._rows.step(input_ids)
        return CausalLMOutputWithPast(logits=self._rows.take_logits()[0][:, None])
