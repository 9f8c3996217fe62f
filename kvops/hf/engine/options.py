"""A call's generation options. Each goes to the sampler or to transformers' processors, or is refused."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable
from typing import Any

import torch
from transformers import (
    ContinuousBatchingConfig,
    GenerationConfig,
    LogitsProcessorList,
    StoppingCriteriaList,
    StopStringCriteria,
)

from kvops.hf.engine.request import Request
from kvops.hf.engine.sharing import keeps_no_state
from kvops.hf.model import internals, ranks
from kvops.ops.checks import integer
from kvops.ops.sample import Sampling

# Options that kvops implements itself.
_NATIVE = """
    max_new_tokens max_length min_new_tokens min_length eos_token_id stop_strings num_return_sequences
    do_sample temperature top_k top_p min_p repetition_penalty prefill_chunk_size continuous_batching_config
"""
# Options left to transformers' processors, after which kvops' kernel applies the sampling filters.
_BEFORE_FILTERS = """
    sequence_bias bad_words_ids no_repeat_ngram_size encoder_no_repeat_ngram_size encoder_repetition_penalty
    forced_bos_token_id forced_eos_token_id remove_invalid_values exponential_decay_length_penalty
    suppress_tokens begin_suppress_tokens
"""
# Options that act between or after the filters, so transformers' processors must apply the filters too.
_AMONG_FILTERS = "top_h typical_p epsilon_cutoff eta_cutoff watermarking_config renormalize_logits"
# These tune how transformers computes the same tokens, or belong to a strategy that is refused anyway.
_IGNORED = """
    pad_token_id bos_token_id decoder_start_token_id transformers_version use_cache cache_implementation
    max_cache_len compile_config disable_compile low_memory length_penalty early_stopping num_assistant_tokens
    num_assistant_tokens_schedule assistant_confidence_threshold assistant_lookbehind target_lookbehind
"""
_KNOWN = {*f"{_NATIVE} {_BEFORE_FILTERS} {_AMONG_FILTERS} {_IGNORED}".split()}


class Options:
    def __init__(
        self,
        model: Any,
        generation_config: Any,
        given: dict[str, Any],
        defaults: Any,
        *,
        seed: int | None,
        return_logprobs: bool,
        tokenizer: Any,
    ) -> None:
        self._model, given = model, dict(given)
        self._processors = LogitsProcessorList(given.pop("logits_processor", None) or ())
        self._allowed_tokens = given.pop("prefix_allowed_tokens_fn", None)
        self.criteria = StoppingCriteriaList(given.pop("stopping_criteria", None) or ())
        self.calls_users_code = bool(self._processors or self._allowed_tokens or self.criteria)
        self.stateful = [x for x in (*self._processors, *self.criteria) if not keeps_no_state(x)]
        self.record_timestamps = bool(given.pop("record_timestamps", False))
        lengths: Any = given.get("max_new_tokens")
        lengths = lengths.tolist() if hasattr(lengths, "tolist") else lengths
        self.new_tokens: list[Any] | None = list(lengths) if isinstance(lengths, Iterable) else None
        if lengths is not None:
            given["max_new_tokens"] = (
                1 if self.new_tokens is not None else integer("max_new_tokens", lengths, 1)
            )
        config = self.config = _resolve(model, generation_config, given, defaults)
        stated = [getattr(each, "max_length", None) for each in (generation_config, defaults)]
        if given.get("max_length", stated[0] or stated[1]) is None:
            config.max_length = None  # not transformers' default of 20
        self.open_ended = config.max_new_tokens is None and config.max_length is None

        batching = config.continuous_batching_config
        batching = ContinuousBatchingConfig(**batching) if isinstance(batching, dict) else batching
        self.return_logprobs = return_logprobs or getattr(batching, "return_logprobs", False)
        seed = getattr(batching, "seed", None) if seed is None else seed
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu")) if config.do_sample else 0
        self.seed = ranks.least_of(model, integer("seed", seed) % 2**63)

        ends = config.eos_token_id
        self.end_tokens = set() if ends is None else set(torch.as_tensor(ends).view(-1).tolist())
        self.ends_late = bool(self.end_tokens and (config.min_new_tokens or config.min_length))
        if config.stop_strings and tokenizer is None:
            raise ValueError("stop_strings needs the model's tokenizer: pass tokenizer=")
        self.stop_strings = (
            StopStringCriteria(tokenizer, config.stop_strings) if config.stop_strings else None
        )
        self.num_sequences = integer("num_return_sequences", config.num_return_sequences, 1)
        if config.prefill_chunk_size is not None:
            integer("prefill_chunk_size", config.prefill_chunk_size, 1)

        changed = _non_default(model, config)
        self._filters_are_theirs = not changed.isdisjoint(_AMONG_FILTERS.split())
        self.by_processors = bool(
            self._filters_are_theirs
            or changed & {*_BEFORE_FILTERS.split()}
            or self._processors
            or self._allowed_tokens
        )
        self.penalty = 1 if config.repetition_penalty is None else config.repetition_penalty
        # transformers checks the values as it builds its processors.
        internals.logits_processors(
            model, copy.copy(config), 1, torch.zeros(1, 1, dtype=torch.int64, device="cpu")
        )
        self.sampling = Sampling(greedy=not config.do_sample)
        if config.do_sample and not self._filters_are_theirs:
            top_p = 1.0 if config.top_p is None else min(config.top_p, 1.0)
            self.sampling = Sampling(
                False, config.temperature or 1.0, config.top_k or 0, top_p, config.min_p or 0.0
            )
        if not math.isfinite(self.sampling.temperature) or math.isnan(self.sampling.top_p):
            raise ValueError(
                f"temperature is {config.temperature}, and top_p {config.top_p}: expected finite numbers"
            )

    def in_effect(self) -> dict[str, Any]:
        """The options that affect the tokens, as JSON values."""
        names = _non_default(self._model, self.config) & (_KNOWN - {*_IGNORED.split()})
        values = self.config.to_dict()
        return {name: values[name] for name in sorted(names)}

    def least_length(self, request: Request) -> int:
        """The length before which the request may not draw an end token."""
        config = self.config
        if config.min_new_tokens is None:
            return config.min_length or 0
        return request.start + config.min_new_tokens

    def processors_for(self, request: Request, device: torch.device) -> Any:
        """The logits processors that `generate` would build for this request's prompt alone."""
        config, allowed = copy.copy(self.config), self._allowed_tokens
        config.max_length, config.min_length = request.limit, self.least_length(request)
        config.do_sample, config.num_return_sequences = config.do_sample and self._filters_are_theirs, 1
        index = request.prompt_index
        return internals.logits_processors(
            self._model,
            config,
            request.start,
            torch.tensor([request.prompt.tolist()], device=device),
            logits_processor=self._processors,
            prefix_allowed_tokens_fn=allowed and (lambda _, ids: allowed(index, ids)),
        )


def _resolve(model: Any, generation_config: Any, given: dict[str, Any], defaults: Any) -> Any:
    if not isinstance(generation_config, GenerationConfig | None):
        raise TypeError(
            f"generation_config is a {type(generation_config).__name__}: expected a GenerationConfig"
        )
    standard = vars(GenerationConfig())
    if unknown := sorted(name for name in given if name not in standard):
        raise ValueError(f"generate_batch does not take {', '.join(unknown)}")
    # transformers refuses several greedy sequences, so their count goes around it.
    config, defaults = copy.copy(generation_config), copy.copy(defaults)
    counts = [given.pop("num_return_sequences", None)]
    for each in filter(None, (config, defaults)):
        counts.append(each.num_return_sequences)
        each.num_return_sequences = None
    config = internals.full_config(model, config, defaults)
    config.update(**given)
    config.num_return_sequences = next((count for count in counts if count is not None), 1)

    # `generate` does not read what a checkpoint has added to its own config either.
    if refused := unsupported(model, config) - (vars(defaults).keys() - standard.keys()):
        listed = ", ".join(f"{name}={getattr(config, name)!r}" for name in sorted(refused))
        raise ValueError(f"generate_batch does not support {listed}: unset that, or use kvops.hf.generate")
    return config


def unsupported(model: Any, config: Any) -> set[str]:
    names = _non_default(model, config) - _KNOWN
    if config.guidance_scale == 1:
        names.discard("guidance_scale")
    if config.cache_implementation == "quantized":
        names.add("cache_implementation")
    return names


def _non_default(model: Any, config: Any) -> set[str]:
    """The options that are neither off nor at their default."""
    defaults = internals.default_options(model)
    given = {
        name: x for name, x in vars(config).items() if not (x is None or x is False or name.startswith("_"))
    }
    return {name for name, x in given.items() if name not in defaults or x != defaults[name]}
