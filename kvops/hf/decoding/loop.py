"""The greedy and sampling loop of `generate`, on a `kvops.hf.Cache`."""

from __future__ import annotations

from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from kvops.cache.access import dtype_of
from kvops.hf.cache import Cache, Layer
from kvops.hf.decoding.progress import Progress
from kvops.hf.model import internals
from kvops.hf.model.internals import CACHE_KEY
from kvops.hf.runner.runner import Runner

SHORT_PROMPT = 2048  # tokens in the batch


def _staging_cache(cache: Cache, input_ids: torch.Tensor) -> DynamicCache | None:
    """A temporary cache for a short prompt, or None if the prompt should go straight into `cache`.

    A short prefill is bound by the host, so setting up kvops' storage would delay the first token. The keys
    and values move into `cache` once that token is out.
    """
    plain = all(type(layer) is Layer and dtype_of(layer.kv) is None for layer in cache.layers)
    if not (plain and 0 < input_ids.numel() <= SHORT_PROMPT):
        return None
    staging = DynamicCache()
    staging.layers = [DynamicLayer() for _ in cache.layers]
    return staging


def _move(staging: DynamicCache, cache: Cache) -> None:
    for source, target in zip(staging.layers, cache.layers, strict=True):
        if source.is_initialized:
            target.update(source.keys, source.values)
            source.keys = source.values = None
    for name in vars(staging).keys() - vars(cache).keys():  # whatever the model has set on it
        setattr(cache, name, getattr(staging, name))


def step_inputs(runner: Runner, input_ids: torch.Tensor, **kwargs: Any) -> dict[str, Any]:
    """A step's inputs. Falls back if the model rewrites its mask, since padding is read only once."""
    inputs = runner.model.prepare_inputs_for_generation(input_ids, **kwargs)
    if inputs.get("attention_mask") is not kwargs.get("attention_mask") and kwargs[CACHE_KEY]._kvs():
        runner.fall_back("the model rewrites its attention mask")
    return inputs


def decode(runner: Runner, progress: Progress, model_kwargs: dict[str, Any], *, users_cache: bool) -> Any:
    model, cache = runner.model, model_kwargs[CACHE_KEY]
    positions = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)

    def step() -> Any:
        inputs = step_inputs(runner, progress.input_ids, next_sequence_length=1, **model_kwargs)
        return runner.step(**inputs, return_dict=True)

    staging = (
        None
        if users_cache or runner.on_stock() or cache._length()
        else _staging_cache(cache, progress.input_ids)
    )
    outputs = internals.prefill(
        runner,
        progress.input_ids,
        progress.config,
        model_kwargs | {CACHE_KEY: cache if staging is None else staging},
    )
    if staging is not None and outputs.get(CACHE_KEY, staging) is staging:
        outputs = CausalLMOutputWithPast(logits=outputs.logits)
    else:  # no staging, or the model returned a cache of its own, which is then used as in the stock loop
        staging = None
    while True:
        model_kwargs = internals.advance(model, outputs, model_kwargs)
        progress.extend(outputs.logits[:, -1])
        del outputs
        if progress.users_scoring:
            runner.follow_changes()

        # The GPU starts on the next step while the host learns whether it is wanted. Only
        # the forward pass runs ahead, so processors and the random generator never see it.
        ahead = (
            runner.replaying
            and not (progress.users_streamer and users_cache)  # it would see one token too many
            and progress.input_ids.shape[1] < progress.max_length
            and (positions is None or cache._length() != positions)  # learned positions may end here
        )
        outputs = step() if ahead else None
        keep_step = False
        try:
            going = any(progress.unfinished())
            keep_step = not progress.stream(runner) and going
        finally:
            if ahead and not keep_step:
                runner.roll_back()
        if staging is not None:
            _move(staging, cache)
            staging = None
        if not going:
            break
        if not (ahead and keep_step):
            outputs = step()

    return progress.result(model_kwargs[CACHE_KEY])
