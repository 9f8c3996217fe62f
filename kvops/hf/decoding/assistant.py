"""Runs the draft model of assisted decoding on kvops, with one cache and one runner for a whole call."""

from typing import Any

import torch

from kvops.formats.descriptor import MAX_LENGTH
from kvops.hf.cache import Cache, attention_layers, expect_length
from kvops.hf.decoding.loop import decode
from kvops.hf.decoding.progress import Progress
from kvops.hf.decoding.rows import Rows
from kvops.hf.decoding.stock_loops import OnDense
from kvops.hf.engine.pages import Settings
from kvops.hf.model import snapshot
from kvops.hf.model.internals import CACHE_KEY, LoopModel
from kvops.hf.model.patches import next_generate, owner_of_generate
from kvops.hf.model.types import UserModel
from kvops.hf.model.wrappers import inner_model
from kvops.hf.route import obstacles, warning
from kvops.hf.runner.bindings import Dense
from kvops.interrupts import CleanUps


def assisting(
    assistant: UserModel | None, settings: Settings, cleanup_stack: CleanUps, users_code: bool
) -> Any:
    """The object that transformers' assisted loop should use in place of `assistant`."""
    if assistant is None:
        return None
    model = inner_model(owner := owner_of_generate(assistant))
    model_snapshot = snapshot.of_model(model, model.device)
    if why := next(obstacles.in_assistant(owner), model_snapshot.untrusted):
        warning.warn(warning.STOCK, why, "assistant")
        return assistant
    cache = Cache(model.config)
    expect_length(cache, MAX_LENGTH)  # each round knows only its own length
    binding = Dense(model, cache, cleanup_stack, always_padded=False)
    runner = settings._replace(compile=False).open_runner(model, binding, model_snapshot, cleanup_stack)
    return _Assistant(OnDense(runner, cache, users_code=users_code), binding, cache)


class _Assistant(LoopModel):
    """Stands for the draft model: its `generate` runs each round of drafts on the same cache and runner."""

    def __init__(self, forward: OnDense, binding: Dense, cache: Cache) -> None:
        super().__init__(forward.model)
        self._forward, self._binding, self._cache = forward, binding, cache
        self._generate = next_generate(forward.model)

    def generate(self, **kwargs: Any) -> Any:
        """Draft one round of tokens. transformers passes no cache when the drafts start from scratch."""
        if kwargs.get(CACHE_KEY) is None:
            for layer in attention_layers(self._cache):
                layer.reset()
            self._cache.activate_past_recording()
            kwargs[CACHE_KEY] = self._cache
        self._binding.forget_padding()  # given no mask, generate takes any pad token for padding
        return self._generate(**kwargs, custom_generate=self._draft)

    def _draft(
        self,
        model: UserModel,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        """The `custom_generate` of a round. A round is often one token long, so no step runs ahead."""
        progress = Progress(input_ids, logits_processor, stopping_criteria, generation_config, None)
        rows = _DraftRows(self._forward, generation_config, model_kwargs)
        for _ in decode(rows, progress):
            pass
        return progress.result(rows.model_kwargs[CACHE_KEY])  # the model may have replaced its cache


class _DraftRows(Rows):
    """The draft model's rows, whose prefill is the few tokens that the last round accepted."""

    def prefill(self, ids: torch.Tensor) -> None:
        self._outputs = self.model.prefill(ids, self.config, self.model_kwargs)  # replayed, after the first
