"""A model's forward passes during one generate call: graphed where they can be, else stock."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
from transformers import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from kvops.cache.access import dtype_of
from kvops.hf import attention, internals
from kvops.hf.cache import Cache
from kvops.hf.internals import CACHE_KEY
from kvops.hf.masks import left_padding
from kvops.hf.model_step import ModelStep, model_step
from kvops.hf.step_cache import Unsupported

SHORT_PROMPT = 2048  # tokens in the batch


def warn_of_fallback(reason: str) -> None:
    warnings.warn(f"kvops.hf.generate is decoding at stock speed, since {reason}", stacklevel=2)


class Stepper(contextlib.ExitStack):
    """While it is open the model uses kvops attention, until a pass fails and it closes itself."""

    def __init__(self, model: Any, cache: Cache, compile: bool) -> None:
        super().__init__()
        self._model, self._cache, self._compile = model, cache, compile
        self._kvs = cache._kvs()
        self._fallen_back = False
        self._step: ModelStep | None = None
        self._before: list[int] = []
        self._pending: list[Any] = []

    @property
    def replaying(self) -> bool:
        """Whether the next step costs the host little and can be taken back."""
        return not self._fallen_back and self._step is not None and self._step.captured

    def prefill(self, input_ids: torch.Tensor, generation_config: Any, model_kwargs: dict[str, Any]) -> Any:
        def run(cache: Any) -> Any:
            return internals.prefill(
                self._model, input_ids, generation_config, model_kwargs | {CACHE_KEY: cache}
            )

        def run_with_kvops() -> Any:
            mask = model_kwargs.get("attention_mask")
            padding = None if mask is None else left_padding(mask.to(self._model.device))
            if padding is None and self._compile:  # one compiled step for padded batches and others
                padding = torch.zeros(len(input_ids), dtype=torch.int64, device=self._model.device)
            self._padding = padding
            self.enter_context(internals.using_attention(self._model, attention.NAME))
            # A short prefill is bound by the host, so its first token does not wait for storage to be set up.
            short = 0 < input_ids.numel() <= SHORT_PROMPT and not any(self._before)
            cache = DynamicCache() if short and dtype_of(self._kvs[0]) is None else self._cache
            outputs = run(cache)
            if mask is not None and mask.shape[1] != cache.get_seq_length():
                raise Unsupported("the attention mask does not match the cached tokens")
            self._pending = [] if cache is self._cache else cache.layers
            return CausalLMOutputWithPast(logits=outputs.logits)

        return self._attempt(run_with_kvops, lambda: run(self._cache))

    def settle(self) -> None:
        """Move a short prompt's keys and values into the cache."""
        while self._pending:
            layer = self._pending.pop()
            if layer.is_initialized:
                self._cache.update(layer.keys, layer.values, len(self._pending))

    def step(self, input_ids: torch.Tensor, model_kwargs: dict[str, Any]) -> Any:
        inputs = self._model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **model_kwargs)
        return self._attempt(
            lambda: self._graphed_step(dict(inputs)), lambda: self._model(**inputs, return_dict=True)
        )

    def take_back(self) -> None:
        """Undo the last pass, or as much of it as ran."""
        for kv, length in zip(self._kvs, self._before, strict=True):
            kv.truncate(length)

    def _attempt(self, fast: Callable[[], Any], stock: Callable[[], Any]) -> Any:
        if not self._fallen_back:
            self._before = [kv.length for kv in self._kvs]
            try:
                return fast()
            except BaseException as error:
                self.take_back()
                if not isinstance(error, Exception) or isinstance(error, torch.OutOfMemoryError):
                    raise
                reason = _explain(error)
            self._fallen_back = True
            self.close()
            result = stock()  # if the fault is the call's own, this raises it and no warning is due
            warn_of_fallback(reason)
            return result
        return stock()

    def _graphed_step(self, inputs: dict[str, Any]) -> Any:
        inputs.pop("attention_mask", None)  # all that it says is in the step cache
        if inputs.pop(CACHE_KEY, None) is not self._cache:
            raise Unsupported("the model replaces its cache")
        if self._step is None:
            self._step = self.enter_context(
                model_step(self._model, self._cache, self._padding, inputs, self._compile)
            )
        return CausalLMOutputWithPast(logits=self._step(inputs))


def _explain(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, Unsupported):
        return first_line
    if "Resident" in first_line:
        return "the model works on its cached keys and values before attention"
    return f"the model's step cannot run as a graph ({type(error).__name__}: {first_line})"
