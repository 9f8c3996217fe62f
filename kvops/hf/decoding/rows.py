"""What the loop decodes: a batch's rows, with their cache and the model's other inputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer

from kvops.cache.access import dtype_of
from kvops.hf.cache import Cache, Layer, cached_length, kv_caches
from kvops.hf.model import facts, internals
from kvops.hf.model.internals import CACHE_KEY
from kvops.hf.model.weights import call_and_watch
from kvops.hf.runner.runner import Runner

SHORT_PROMPT = 2048  # tokens in the batch


class Rows:
    """As in transformers' own loop: `model` is called as it is, on whichever cache `model_kwargs` hold."""

    def __init__(self, model: PreTrainedModel, config: Any, model_kwargs: dict[str, Any]) -> None:
        self.model, self.config, self.model_kwargs = model, config, model_kwargs
        self._outputs: Any = None

    def prefill(self, ids: torch.Tensor) -> None:
        self._outputs = internals.prefill(self.model, ids, self.config, self.model_kwargs)

    def step(self, ids: torch.Tensor) -> None:
        """A pass on the newest of `ids`, [batch, tokens]."""
        new = 1 if self.model_kwargs["use_cache"] else None
        inputs = self.model.prepare_inputs_for_generation(ids, next_sequence_length=new, **self.model_kwargs)
        self._outputs = self.model(**inputs, return_dict=True)

    def take_logits(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The last pass now counts. Returns its logits, [rows, vocab], and those rows unless they are all."""
        outputs, self._outputs = self._outputs, None
        self.model_kwargs = internals.advance(self.model, outputs, self.model_kwargs)
        return outputs.logits[:, -1], None

    def go_on(self, ids: torch.Tensor, newest: list[int], unfinished: list[int]) -> Rows:
        """Take in each row's `newest` token and whether it is `unfinished`. Returns the next step's rows."""
        return self

    def may_run_ahead(self) -> bool:
        """Whether the next step may be queued before the host has read the last token."""
        return False

    def roll_back(self) -> None:
        """Undo a step that ran ahead."""
        raise NotImplementedError

    def follow_changes(self) -> bool:
        """After user code has run. Returns whether it replaced any part of the model."""
        return False

    def call_and_watch(self, function: Callable[..., Any], *args: Any) -> bool:
        """Call the user's `function`, and return whether it may have written to a weight."""
        raise NotImplementedError


class RunnerRows(Rows):
    """Rows whose passes go through a runner, and so may be replayed."""

    def __init__(self, runner: Runner, config: Any, model_kwargs: dict[str, Any]) -> None:
        super().__init__(runner.model, config, model_kwargs)
        self.runner = runner

    def may_run_ahead(self) -> bool:
        return self.runner.replaying

    def follow_changes(self) -> bool:
        return self.runner.follow_changes()

    def call_and_watch(self, function: Callable[..., Any], *args: Any) -> bool:
        return call_and_watch(self.runner.snapshot, function, *args)


class DenseRows(RunnerRows):
    """Rows on a `kvops.hf.Cache`, which is `shared` if the caller holds it, `watched` if they stream."""

    def __init__(
        self, runner: Runner, config: Any, inputs: dict[str, Any], shared: bool, watched: bool
    ) -> None:
        super().__init__(runner, config, inputs)
        self._cache, self._shared, self._watched = self.model_kwargs[CACHE_KEY], shared, watched
        self._positions = facts.stated_length(self.model)
        self._staging: DynamicCache | None = None

    def prefill(self, ids: torch.Tensor) -> None:
        """A short prompt is bound by the host, so kvops' storage is set up only once its token is out."""
        plain = all(type(layer) is Layer and dtype_of(layer.kv) is None for layer in self._cache.layers)
        own = not (self._shared or self.runner.on_stock() or cached_length(self._cache))
        cache = self._cache
        if plain and own and 0 < ids.numel() <= SHORT_PROMPT:
            cache = DynamicCache()
            cache.layers = [DynamicLayer() for _ in self._cache.layers]
        self._outputs = internals.prefill(
            self.runner, ids, self.config, self.model_kwargs | {CACHE_KEY: cache}
        )
        if cache is not self._cache and self._outputs.get(CACHE_KEY, cache) is cache:  # not the model's own
            self._staging, self._outputs = cache, type(self._outputs)(logits=self._outputs.logits)

    def step(self, ids: torch.Tensor) -> None:
        inputs = step_inputs(self.runner, ids, next_sequence_length=1, **self.model_kwargs)
        self._outputs = self.runner.step(**inputs, return_dict=True)

    def go_on(self, ids: torch.Tensor, newest: list[int], unfinished: list[int]) -> Rows:
        if self._staging is not None:
            _move(self._staging, self._cache)
            self._staging = None
        return self

    def may_run_ahead(self) -> bool:
        # A streamer would see one token too many in the cache, and learned positions may end here.
        at_the_end = self._positions is not None and cached_length(self._cache) == self._positions
        return self.runner.replaying and not (self._shared and self._watched) and not at_the_end

    def roll_back(self) -> None:
        self.runner.roll_back()


def step_inputs(runner: Runner, input_ids: torch.Tensor, **kwargs: Any) -> dict[str, Any]:
    """A step's inputs. Falls back if the model rewrites its mask, since padding is read only once."""
    inputs = runner.model.prepare_inputs_for_generation(input_ids, **kwargs)
    rewritten = inputs.get("attention_mask") is not kwargs.get("attention_mask")
    if rewritten and isinstance(cache := kwargs[CACHE_KEY], Cache) and kv_caches(cache):
        runner.fall_back("the model rewrites its attention mask")
    return inputs


def _move(staging: DynamicCache, cache: Cache) -> None:
    """Move a short prompt's keys and values from the stock cache that it ran on into kvops'."""
    for source, target in zip(staging.layers, cache.layers, strict=True):
        if source.is_initialized:
            target.update(source.keys, source.values)
            source.keys = source.values = None
    for name in vars(staging).keys() - vars(cache).keys():  # whatever the model has set on it
        setattr(cache, name, getattr(staging, name))
