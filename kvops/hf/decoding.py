"""The greedy and sampling loop, as a `custom_generate` callable."""

from __future__ import annotations

import math
from typing import Any

import torch
from transformers.generation import GenerateDecoderOnlyOutput

from kvops.hf import internals
from kvops.hf.internals import CACHE_KEY
from kvops.hf.stepper import Stepper
from kvops.memory.virtual_memory import capture_lock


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


def decode(
    model: Any,
    input_ids: torch.Tensor,
    processors: Any,
    criteria: Any,
    config: Any,
    model_kwargs: dict[str, Any],
    *,
    streamer: Any,
    compile: bool,
) -> Any:
    scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    raw_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    unfinished = torch.ones(len(input_ids), dtype=torch.bool, device=input_ids.device)
    positions = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
    cache = model_kwargs[CACHE_KEY]

    with Stepper(model, cache, compile) as stepper:
        outputs = stepper.prefill(input_ids, config, model_kwargs)
        with internals.decoding(model):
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
                unfinished &= ~criteria(input_ids, scores)
                report = _Report(tokens, unfinished)

                # The GPU starts on the next step while the host learns whether it is wanted. Only
                # the forward pass runs ahead, so processors and the random generator never see it.
                ahead = (
                    stepper.replaying
                    and input_ids.shape[1] < (criteria.max_length or math.inf)
                    and cache.get_seq_length() != positions  # a table of positions may end here
                )
                outputs = stepper.step(input_ids, model_kwargs) if ahead else None
                going = False
                try:
                    going = report.goes_on(streamer)
                finally:
                    if ahead and not going:
                        stepper.take_back()
                stepper.settle()
                if not going:
                    break
                if not ahead:
                    outputs = stepper.step(input_ids, model_kwargs)

    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return input_ids
    returned = {CACHE_KEY: model_kwargs[CACHE_KEY]}
    return GenerateDecoderOnlyOutput(sequences=input_ids, scores=scores, logits=raw_logits, **returned)
