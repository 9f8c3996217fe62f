"""A model's forward passes during one generate call: graphed where they can be, else stock."""

from __future__ import annotations

import contextlib
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from transformers import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from kvops.graph import graphed
from kvops.hf import attention, internals
from kvops.hf.cache import Cache, Layer
from kvops.hf.internals import CACHE_KEY
from kvops.hf.masks import left_padding
from kvops.hf.step_cache import StepCache, Unsupported

SHORT_PROMPT = 2048  # tokens in the batch


def warn_of_fallback(reason: str) -> None:
    warnings.warn(f"kvops.hf.generate is decoding at stock speed, since {reason}", stacklevel=2)


def _logits(model: Any, cache: StepCache, inputs: dict[str, Any]) -> torch.Tensor:
    return model(**inputs, **{CACHE_KEY: cache}, return_dict=True).logits


_compiled: weakref.WeakKeyDictionary[Any, Callable[..., torch.Tensor]] = weakref.WeakKeyDictionary()


def _compiled_logits(model: Any) -> Callable[..., torch.Tensor]:
    if model not in _compiled:
        # torch.compile allows a code object only a few variants, so each model gets its own.
        own = types.FunctionType(_logits.__code__.replace(), _logits.__globals__)
        _compiled[model] = torch.compile(own, fullgraph=True)
    return _compiled[model]


def _outline(inputs: dict[str, Any]) -> dict[str, Any]:
    """What must not change from one step to the next."""
    return {name: (x.shape, x.dtype) if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}


class Stepper(contextlib.ExitStack):
    """While it is open the model uses kvops attention, until a pass fails and it closes itself."""

    def __init__(self, model: Any, cache: Cache, compile: bool) -> None:
        super().__init__()
        self._model, self._cache, self._compile = model, cache, compile
        self._kvs = [layer.kv for layer in cache.layers if isinstance(layer, Layer)]
        self._steps: int | None = 0  # None once it has fallen back
        self._before: list[int] = []
        self._pending: list[Any] = []

    @property
    def replaying(self) -> bool:
        """Whether the next step costs the host little and can be taken back."""
        return self._steps is not None and self._steps >= (3 if self._compile else 2)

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
            self._step_cache = StepCache(self._cache, padding)
            self.enter_context(internals.using_attention(self._model, attention.NAME))
            # A short prefill is bound by the host, so its first token does not wait for storage to be set up.
            short = 0 < input_ids.numel() <= SHORT_PROMPT and not any(self._before)
            cache = DynamicCache() if short and self._kvs[0]._history.dtype is None else self._cache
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
        if self._steps is not None:
            self._before = [kv.length for kv in self._kvs]
            try:
                return fast()
            except BaseException as error:
                self.take_back()
                if not isinstance(error, Exception) or isinstance(error, torch.OutOfMemoryError):
                    raise
                reason = _explain(error)
            self._steps = None
            self.close()
            result = stock()  # if the fault is the call's own, this raises it and no warning is due
            warn_of_fallback(reason)
            return result
        return stock()

    def _graphed_step(self, inputs: dict[str, Any]) -> Any:
        assert self._steps is not None
        inputs.pop("attention_mask", None)  # all that it says is in the step cache
        if inputs.pop(CACHE_KEY, None) is not self._cache:
            raise Unsupported("the model replaces its cache")
        if self._steps == 0:
            self._expected = _outline(inputs)
            self._step = self._graph(_logits, inputs)
        elif _outline(inputs) != self._expected:
            raise Unsupported("the model's inputs change shape from step to step")
        elif self._steps == 1 and self._compile:
            self._step = self._graph(_compiled_logits(self._model), inputs)
        logits = self._step(
            *[inputs[name] for name in self._expected if isinstance(inputs[name], torch.Tensor)]
        )
        self._step_cache.checked = True
        self._steps += 1
        return CausalLMOutputWithPast(logits=logits)

    def _graph(
        self, forward: Callable[..., torch.Tensor], inputs: dict[str, Any]
    ) -> Callable[..., torch.Tensor]:
        names = [name for name, x in inputs.items() if isinstance(x, torch.Tensor)]
        model, cache = self._model, self._step_cache  # not `self`: a cycle would keep the cache's memory
        return graphed(
            lambda *tensors: forward(model, cache, inputs | dict(zip(names, tensors, strict=True))), self._kvs
        )


def _explain(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, Unsupported):
        return first_line
    if "Resident" in first_line:
        return "the model works on its cached keys and values before attention"
    return f"the model's step cannot run as a graph ({type(error).__name__}: {first_line})"
