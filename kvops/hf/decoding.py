"""The greedy and sampling loop, as a `custom_generate` callable."""

from __future__ import annotations

import math
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.generation import GenerateDecoderOnlyOutput, PrefixConstrainedLogitsProcessor
from transformers.modeling_outputs import CausalLMOutputWithPast

from kvops.cache.access import dtype_of
from kvops.hf import internals
from kvops.hf.cache import Cache, Layer
from kvops.hf.internals import CACHE_KEY
from kvops.hf.origins import from_library
from kvops.hf.runner import Runner
from kvops.memory.virtual_memory import capture_lock

SHORT_PROMPT = 2048  # tokens in the batch


class _Report:
    """One step's tokens and whether any row goes on, sent to the host without waiting for later work."""

    def __init__(self, tokens: torch.Tensor, unfinished: torch.Tensor) -> None:
        self._values = torch.cat([tokens, unfinished.any()[None]]).to("cpu", non_blocking=tokens.is_cuda)
        self._arrived = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None

    def goes_on(self, streamer: Any) -> bool:
        if self._arrived is not None:
            self._arrived.synchronize()
        if streamer is not None:
            streamer.put(self._values[:-1].clone())
        return bool(self._values[-1])


def _sample(scores: torch.Tensor) -> torch.Tensor:
    with capture_lock:  # torch refuses to draw on the GPU while another thread captures
        return torch.multinomial(scores.softmax(-1), 1)[:, 0]


def _is_users(callback: Any) -> bool:
    """Whether it runs code that might change the model."""
    if callback is None or isinstance(callback, PrefixConstrainedLogitsProcessor):
        return callback is not None
    return not type(callback).__module__.startswith("transformers.") or not from_library(type(callback))


def _staging_cache(cache: Cache, input_ids: torch.Tensor) -> DynamicCache | None:
    """A short prefill is bound by the host, so its first token does not wait for storage to be set up."""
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


def decode(
    runner: Runner,
    input_ids: torch.Tensor,
    processors: Any,
    criteria: Any,
    config: Any,
    model_kwargs: dict[str, Any],
    *,
    streamer: Any,
    users_cache: bool,
) -> Any:
    model, cache = runner.model, model_kwargs[CACHE_KEY]
    scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    raw_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    unfinished = torch.ones(len(input_ids), dtype=torch.bool, device=input_ids.device)
    positions = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
    users_scoring, users_streamer = any(map(_is_users, [*processors, *criteria])), _is_users(streamer)
    if model_kwargs.get("attention_mask") is not None:
        model_kwargs["attention_mask"] = model_kwargs["attention_mask"].to(model.device)

    def step() -> Any:
        inputs = model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **model_kwargs)
        if inputs.get("attention_mask") is not model_kwargs.get("attention_mask"):
            runner.fall_back("the model rewrites its attention mask")
        return runner.step(**inputs, return_dict=True)

    staging = None if users_cache else _staging_cache(cache, input_ids)
    outputs = internals.prefill(
        runner, input_ids, config, model_kwargs | {CACHE_KEY: cache if staging is None else staging}
    )
    if staging is not None and outputs.get(CACHE_KEY, staging) is staging:
        outputs = CausalLMOutputWithPast(logits=outputs.logits)
    else:  # the model has made a cache of its own, which goes on as in the stock loop
        staging = None
    while True:
        model_kwargs = internals.advance(model, outputs, model_kwargs)
        logits = outputs.logits[:, -1].to(input_ids.device, torch.float32, copy=True)
        del outputs
        processed = processors(input_ids, logits)
        scores = scores if scores is None else (*scores, processed)
        raw_logits = raw_logits if raw_logits is None else (*raw_logits, logits)
        tokens = _sample(processed) if config.do_sample else processed.argmax(-1)
        if pads:
            tokens = torch.where(unfinished, tokens, internals.pad_token(config).to(tokens.device))
        input_ids = torch.cat([input_ids, tokens[:, None]], -1)
        unfinished &= ~criteria(input_ids, scores).bool()
        report = _Report(tokens, unfinished)
        if users_scoring:
            runner.follow_changes()

        # The GPU starts on the next step while the host learns whether it is wanted. Only
        # the forward pass runs ahead, so processors and the random generator never see it.
        ahead = (
            runner.replaying
            and not (users_streamer and users_cache)  # it would find the cache a token too long
            and input_ids.shape[1] < (criteria.max_length or math.inf)
            and cache.get_seq_length() != positions  # a table of positions may end here
        )
        outputs, stands = step() if ahead else None, False
        try:
            going = report.goes_on(streamer)
            stands = going and not (users_streamer and runner.follow_changes())
        finally:
            if ahead and not stands:
                runner.take_back()
        if staging is not None:
            _move(staging, cache)
            staging = None
        if not going:
            break
        if not (ahead and stands):
            outputs = step()

    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return input_ids
    returned = {CACHE_KEY: model_kwargs[CACHE_KEY]}
    return GenerateDecoderOnlyOutput(sequences=input_ids, scores=scores, logits=raw_logits, **returned)
