"""A model's graphed decode step, which outlives the generate call that captured it."""

from __future__ import annotations

import contextlib
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kvops.cache.access import storage_of
from kvops.graph import Graphed, circumstances
from kvops.hf.cache import Cache
from kvops.hf.fingerprint import fingerprint
from kvops.hf.internals import CACHE_KEY
from kvops.hf.step_cache import StepCache, Unsupported
from kvops.torch_internals import has_compiled

MAX_KEPT = 8  # steps of one model; the least recently used is dropped

Inputs = dict[str, Any]
Forward = Callable[[Any, StepCache, Inputs], torch.Tensor]

_kept: weakref.WeakKeyDictionary[Any, dict[Any, ModelStep]] = weakref.WeakKeyDictionary()
_kept_lock = threading.Lock()
_compiled: weakref.WeakKeyDictionary[Any, tuple[types.CodeType, Forward]] = weakref.WeakKeyDictionary()


def _logits(model: Any, cache: StepCache, inputs: Inputs) -> torch.Tensor:
    return model(**inputs, **{CACHE_KEY: cache}, return_dict=True).logits


def _compiled_logits(model: Any) -> Forward:
    """A new function after `torch.compiler.reset`, so that no graph of the old one's kernels is used."""
    if model not in _compiled or not has_compiled(_compiled[model][0]):
        # torch.compile allows a code object only a few variants, so each model gets its own.
        own = types.FunctionType(_logits.__code__.replace(), _logits.__globals__)
        _compiled[model] = own.__code__, torch.compile(own, fullgraph=True)
    return _compiled[model][1]


def _split(inputs: Inputs) -> tuple[Inputs, Inputs]:
    tensors = {name: x for name, x in inputs.items() if isinstance(x, torch.Tensor)}
    return tensors, {name: x for name, x in inputs.items() if name not in tensors}


def _outline(tensors: Inputs) -> tuple[Any, ...]:
    return tuple((name, x.shape, x.dtype) for name, x in tensors.items())


@contextlib.contextmanager
def model_step(
    model: Any, cache: Cache, padding: torch.Tensor | None, inputs: Inputs, compile: bool
) -> Iterator[ModelStep]:
    """The step for inputs like these: an earlier call's, if it would be captured just so again."""
    tensors, constants = _split(inputs)
    storages = [storage_of(kv) for kv in cache._kvs()]
    forward = _compiled_logits(model) if compile else _logits
    formats = tuple(storage and storage.format for storage in storages)
    key = (forward, _outline(tensors), formats, padding is None, circumstances(model.device))
    with _kept_lock:
        step = _kept.setdefault(model, {}).pop(key, None)
    if step is None or step.fingerprint != fingerprint(model, constants, model.device):
        step = ModelStep(forward, _outline(tensors), storages, padding)
    try:
        with step.serving(model, cache, padding, constants):
            yield step
    finally:
        if step.fingerprint is not None:
            with _kept_lock:
                kept = _kept[model]
                kept[key] = step
                if len(kept) > MAX_KEPT:
                    del kept[next(iter(kept))]


class ModelStep:
    """It owns all that its graph points to but the model: descriptors, and the padding.

    Each call's cache is described through those, so between calls it holds neither cache nor model.
    """

    def __init__(
        self, forward: Forward, outline: tuple[Any, ...], storages: list[Any], padding: torch.Tensor | None
    ) -> None:
        self._forward, self._outline = forward, outline
        with torch.inference_mode(False):
            self._descriptors = [storage and torch.empty_like(storage.descriptor) for storage in storages]
            self._padding = None if padding is None else torch.empty_like(padding)
        self._graphed = Graphed()
        # The first call checks the model, which a compiled one cannot. Then come a warm-up and the capture.
        self._calls, self._calls_to_capture = 0, 2 if forward is _logits else 3
        self.fingerprint: list[Any] | None = None  # of the model as it was captured

    @property
    def captured(self) -> bool:
        return self._calls >= self._calls_to_capture

    @contextlib.contextmanager
    def serving(
        self, model: Any, cache: Cache, padding: torch.Tensor | None, constants: Inputs
    ) -> Iterator[None]:
        with contextlib.ExitStack() as loans:
            for kv, descriptor in zip(cache._kvs(), self._descriptors, strict=True):
                if (storage := storage_of(kv)) is not None:
                    loans.enter_context(storage.described_through(descriptor))
            if self._padding is not None and padding is not None:
                self._padding.copy_(padding)
            self._served = model, cache, constants
            try:
                yield
            finally:
                del self._served

    def __call__(self, inputs: Inputs) -> torch.Tensor:
        model, cache, first_constants = self._served
        tensors, constants = _split(inputs)
        if _outline(tensors) != self._outline or constants != first_constants:
            raise Unsupported("the model's inputs change shape from step to step")
        forward = self._forward if self._calls else _logits

        def step(*values: torch.Tensor) -> torch.Tensor:
            step_cache = StepCache(cache, self._padding, checked=self._calls > 0)
            return forward(model, step_cache, constants | dict(zip(tensors, values, strict=True)))

        graphed = self._graphed if forward is self._forward else Graphed()
        logits = graphed(step, cache._kvs(), *tensors.values())
        self._calls += 1
        if self._calls == self._calls_to_capture:
            self.fingerprint = fingerprint(model, constants, model.device)
        return logits
