"""A request's options. Each goes to the sampler or to transformers' processors, or is refused."""

from __future__ import annotations

import copy
import functools
import math
import numbers
from array import array
from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList, StopStringCriteria

from kvops.hf.engine.schemas import Schemas
from kvops.hf.engine.sharing import keeps_no_state
from kvops.hf.model import facts, internals
from kvops.ops.checks import integer
from kvops.ops.sampling.sample import Sampling

MAX_TOP_LOGPROBS = 20
MAX_SEQUENCES = 2**14  # for one prompt
MAX_STOP_CHARACTERS = 4096  # in all of a request's stop strings. Each is matched against the whole vocabulary
MAX_STOP_CRITERIA = 16  # that an engine keeps. Making one reads the whole vocabulary

# Options that kvops implements itself.
_NATIVE = """
    max_new_tokens max_length min_new_tokens min_length eos_token_id stop_strings num_return_sequences
    do_sample temperature top_k top_p min_p repetition_penalty suppress_tokens
"""
_FILTERS = {"temperature", "top_k", "top_p", "min_p"}
_ENGINES = "prefill_chunk_size continuous_batching_config"  # those that no request can have for itself
# Options left to transformers' processors, after which kvops' kernel applies the sampling filters.
_BEFORE_FILTERS = """
    sequence_bias bad_words_ids no_repeat_ngram_size encoder_no_repeat_ngram_size encoder_repetition_penalty
    forced_bos_token_id forced_eos_token_id remove_invalid_values exponential_decay_length_penalty
    begin_suppress_tokens
"""
# Options that act between or after the filters, so transformers' processors must apply the filters too.
_AMONG_FILTERS = "top_h typical_p epsilon_cutoff eta_cutoff watermarking_config renormalize_logits"
# These tune how transformers computes the same tokens, or belong to a strategy that is refused anyway.
_IGNORED = """
    pad_token_id bos_token_id decoder_start_token_id transformers_version use_cache cache_implementation
    max_cache_len compile_config disable_compile low_memory length_penalty early_stopping num_assistant_tokens
    num_assistant_tokens_schedule assistant_confidence_threshold assistant_lookbehind target_lookbehind
"""
_KNOWN = {*f"{_NATIVE} {_ENGINES} {_BEFORE_FILTERS} {_AMONG_FILTERS} {_IGNORED}".split()}
_IN_CONFIG = vars(GenerationConfig()).keys()
# Options that a GenerationConfig has no place for.
_EXTRA = """
    seed return_logprobs top_logprobs record_timestamps presence_penalty frequency_penalty logits_processor
    stopping_criteria prefix_allowed_tokens_fn json_schema
"""
_FLAGS = ("do_sample", "remove_invalid_values", "renormalize_logits", "record_timestamps")
_CALLBACKS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")


class Options:
    """They never change, so requests share them. `extra` has those that `config` has no place for."""

    def __init__(
        self, model: Any, config: Any, extra: dict[str, Any], stops: Callable[..., Any], schemas: Schemas
    ) -> None:
        self._model, self.config, self._stops, self._schemas = model, config, stops, schemas
        self.tokenizer = schemas.tokenizer
        self.seed = None if extra.get("seed") is None else integer("seed", extra["seed"]) % 2**63
        self.num_sequences = integer("num_return_sequences", config.num_return_sequences, 1)
        _check_at_most("num_return_sequences", self.num_sequences, MAX_SEQUENCES)
        for name in _FLAGS:
            if (flag := extra.get(name, getattr(config, name, None))) not in (None, False, True):
                raise TypeError(f"{name} is {flag!r}: expected True or False")
        self._read_callbacks(extra)
        self._read_stops(config)
        self._read_results(extra)
        schema = extra.get("json_schema")
        self.schema = None if schema is None else schemas.get(schema, self.end_tokens)
        self._extra = extra | {"json_schema": self.schema}  # compiled, so the caller's dict is not read again

        changed = _non_default(model, config)
        self._filters_are_theirs = not changed.isdisjoint(_AMONG_FILTERS.split())
        self.by_processors = bool(
            self._filters_are_theirs
            or not changed.isdisjoint(_BEFORE_FILTERS.split())
            or self._processors
            or self._allowed_tokens
        )
        self._read_sampling(config, extra)
        if self.by_processors:
            self._check_processors(changed & {*_BEFORE_FILTERS.split(), *_AMONG_FILTERS.split()})

    @classmethod
    def of_call(
        cls, model: Any, generation_config: Any, given: Mapping[str, Any], defaults: Any, tokenizer: Any
    ) -> Options:
        """From `given`, then `generation_config`, then the `defaults`, which are a config too."""

        @functools.lru_cache(MAX_STOP_CRITERIA)
        def stops(*strings: str) -> Any:
            if tokenizer is None:
                raise ValueError("stop_strings needs the model's tokenizer: pass tokenizer=")
            return StopStringCriteria(tokenizer, list(strings))

        (in_config, extra), schemas = _split(given), Schemas(tokenizer, facts.vocabulary_size(model))
        return cls(model, _resolve(model, generation_config, in_config, defaults), extra, stops, schemas)

    def with_own(self, given: Mapping[str, Any]) -> Options:
        """These, with a request's own in their place."""
        in_config, extra = _split(given)
        if refused := sorted(in_config.keys() & _ENGINES.split()):
            raise ValueError(f"{', '.join(refused)} is for all requests: one cannot have its own")
        config = copy.copy(self.config)
        for own, shared in (("max_length", "max_new_tokens"), ("min_length", "min_new_tokens")):
            if in_config.get(own) is not None:  # `shared` would overrule it
                setattr(config, shared, None)
        vars(config).update(in_config)
        if in_config.keys() - _NATIVE.split():
            _refuse(config, unsupported(self._model, config) & in_config.keys())
        filters = {name: x for name, x in in_config.items() if name in _FILTERS}
        if filters and not config.do_sample:
            GenerationConfig(**filters)  # which warns that they have no effect
        return Options(self._model, config, self._extra | extra, self._stops, self._schemas)

    def in_effect(self) -> dict[str, Any]:
        """The config's options that affect the tokens, as JSON values."""
        names = _non_default(self._model, self.config) & (_KNOWN - {*_IGNORED.split()})
        values = self.config.to_dict()
        return {name: values[name] for name in sorted(names)}

    def least_length(self, start: int) -> int:
        """The length before which a request that starts at that length may not draw an end token."""
        new = self.config.min_new_tokens
        return (self.config.min_length or 0) if new is None else start + new

    def processors_for(self, prompt: list[int], start: int, limit: int, place: int, device: Any) -> Any:
        """The logits processors that `generate` would build for that prompt alone."""
        config, allowed, name = copy.copy(self.config), self._allowed_tokens, "prefix_allowed_tokens_fn"
        config.max_length, config.min_length = limit, self.least_length(start)
        if self.schema is not None:  # the schema's mask holds the end tokens back
            config.min_length = config.min_new_tokens = None
        config.do_sample, config.num_return_sequences = config.do_sample and self._filters_are_theirs, 1
        penalties = [functools.partial(_penalize, start, *self._penalties)] if any(self._penalties) else []
        return internals.logits_processors(
            self._model,
            config,
            start,
            torch.tensor([prompt], device=device),
            logits_processor=LogitsProcessorList([*penalties, *self._processors]),
            prefix_allowed_tokens_fn=allowed
            and (lambda _, ids: self._checked_ids(name, allowed(place, ids))),
        )

    def _check_processors(self, names: set[str]) -> None:
        """transformers checks values as it builds its processors, but token ids only in mid-request."""
        config = self.config
        try:
            self.processors_for([0], 1, 2, 0, torch.device("cpu"))
        except (TypeError, ValueError, AttributeError, LookupError, RuntimeError) as error:
            raise ValueError(f"{' or '.join(sorted(names)) or 'an option'} is not valid: {error}") from None
        bias = config.sequence_bias or []
        for name, sequences in {
            "bad_words_ids": config.bad_words_ids or [],
            "sequence_bias": list(bias) if isinstance(bias, dict) else [ids for ids, _ in bias],
            "forced_bos_token_id": [config.forced_bos_token_id or []],
            "forced_eos_token_id": [config.forced_eos_token_id or []],
            "eos_token_id": [config.eos_token_id] if config.exponential_decay_length_penalty else [],
        }.items():
            self._checked_ids(name, [token for ids in sequences for token in np.ravel(ids).tolist()])

    def _checked_ids(self, name: str, ids: Any) -> Any:
        """`ids`, if all index the scores. On a GPU, a bad index would end every request and the context."""
        tokens, width = torch.as_tensor(ids).flatten(), facts.logits_width(self._model)
        if len(outside := tokens[(tokens < 0) | (tokens >= width) | tokens.is_floating_point()]):
            raise ValueError(f"{name} has the token id {outside[0].item()}: expected 0 to {width - 1}")
        return ids

    def _read_callbacks(self, extra: dict[str, Any]) -> None:
        self._processors = _callbacks("logits_processor", extra.get("logits_processor"))
        self.criteria = StoppingCriteriaList(_callbacks("stopping_criteria", extra.get("stopping_criteria")))
        self._allowed_tokens = extra.get("prefix_allowed_tokens_fn")
        _callbacks("prefix_allowed_tokens_fn", self._allowed_tokens and [self._allowed_tokens])
        self.calls_users_code = bool(self._processors or self._allowed_tokens or self.criteria)
        self.stateful = [x for x in (*self._processors, *self.criteria) if not keeps_no_state(x)]

    def _read_stops(self, config: Any) -> None:
        for name in ("max_new_tokens", "max_length", "min_new_tokens", "min_length"):
            if getattr(config, name) is not None:
                setattr(config, name, integer(name, getattr(config, name), int(name.startswith("max"))))
        self.open_ended = config.max_new_tokens is None and config.max_length is None
        self.end_tokens = _token_set("eos_token_id", config.eos_token_id)
        strings = [config.stop_strings] if isinstance(config.stop_strings, str) else config.stop_strings or []
        if not (isinstance(strings, list | tuple) and all(isinstance(x, str) and x for x in strings)):
            raise TypeError(f"stop_strings is {config.stop_strings!r}: expected strings, and none empty")
        _check_at_most("the length of all stop_strings", sum(map(len, strings)), MAX_STOP_CHARACTERS)
        self.stop_strings = self._stops(*strings) if strings else None
        self.has_criteria = bool(strings or self.criteria)

    def _read_results(self, extra: dict[str, Any]) -> None:
        if (logprobs := extra.get("return_logprobs") or False) not in (False, True, "raw"):
            raise ValueError(f'return_logprobs is {logprobs!r}: expected False, True or "raw"')
        self.return_logprobs = "raw" if logprobs == "raw" else bool(logprobs)
        self.record_timestamps = bool(extra.get("record_timestamps"))
        self.top_logprobs = integer("top_logprobs", extra.get("top_logprobs") or 0, 0)
        _check_at_most("top_logprobs", self.top_logprobs, MAX_TOP_LOGPROBS)
        self.reads_raw = logprobs == "raw" or self.top_logprobs > 0

    def _read_sampling(self, config: Any, extra: dict[str, Any]) -> None:
        """What the kernel does: everything, or for a request with processors only what follows them."""
        self.sampling = Sampling(not config.do_sample, needs_logprob=self.return_logprobs is True)
        if config.do_sample and not self._filters_are_theirs:
            self.sampling = self.sampling._replace(
                temperature=_number("temperature", config.temperature, 1, "above 0", lambda x: x > 0),
                top_k=integer("top_k", config.top_k or 0, 0),
                top_p=min(_number("top_p", config.top_p, 1, "from 0 to 1", lambda x: x >= 0), 1),
                min_p=_number("min_p", config.min_p, 0, "from 0 to 1", lambda x: 0 <= x <= 1),
            )
        repetition = _number("repetition_penalty", config.repetition_penalty, 1, "above 0", lambda x: x > 0)
        presence = _number("presence_penalty", extra.get("presence_penalty"), 0, "that is finite")
        frequency = _number("frequency_penalty", extra.get("frequency_penalty"), 0, "that is finite")
        self._penalties: tuple[float, float] = presence, frequency
        suppressed = _token_set("suppress_tokens", config.suppress_tokens)
        # The tokens that it may not draw, and those that it may not draw before its least length.
        self.banned = self.banned_early = array("q")
        if not self.by_processors:
            self.sampling = self.sampling._replace(
                repetition_penalty=repetition, presence_penalty=presence, frequency_penalty=frequency
            )
            self.banned = array("q", suppressed)
            self.banned_early = self.banned if self.schema else array("q", suppressed | self.end_tokens)
        self.penalizes_prompt = self.sampling.repetition_penalty != 1
        self.penalizes = self.penalizes_prompt or (any(self._penalties) and not self.by_processors)
        self.edits = bool(self.penalizes or self.banned or (self.banned_early and self.least_length(0)))


def _penalize(start: int, presence: float, frequency: float, ids: Any, scores: torch.Tensor) -> torch.Tensor:
    counts = torch.zeros_like(scores).scatter_(1, ids[:, start:], 1.0, reduce="add")
    return scores - presence * (counts > 0) - frequency * counts


def _check_at_most(name: str, value: int, limit: int) -> None:
    if value > limit:
        raise ValueError(f"{name} is {value}: expected at most {limit}")


def _number(
    name: str, x: Any, default: float, expected: str, holds: Callable[[Any], bool] = math.isfinite
) -> float:
    if x is None:
        return default
    if isinstance(x, bool) or not isinstance(x, numbers.Real):
        raise TypeError(f"{name} is {x!r}: expected a number")
    if not (math.isfinite(x) and holds(x)):
        raise ValueError(f"{name} is {x}: expected a number {expected}")
    return float(x)


def _token_set(name: str, tokens: Any) -> set[int]:
    """Less those that no vocabulary has, such as the -1 that stands for no end token."""
    if tokens is None:
        return set()
    tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    listed = np.array(list(tokens) if isinstance(tokens, Iterable) else tokens, object).ravel()
    return {token for x in listed if 0 <= (token := integer(f"a token of {name}", x)) < 2**31}


def _callbacks(name: str, given: Any) -> list[Any]:
    if not (isinstance(given or [], list | tuple) and all(map(callable, given or ()))):
        raise TypeError(f"{name} is {given!r}: expected a list of callables")
    return list(given or ())


def _private_copy(name: str, value: Any) -> Any:
    """A copy that the caller cannot change. Callbacks stay shared, and a schema is compiled at once."""
    if name in _CALLBACKS or name == "json_schema":
        return list(value) if isinstance(value, list) else value
    if isinstance(value, Iterator | KeysView | ValuesView):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else copy.deepcopy(value)


def _split(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Private copies of the options that a GenerationConfig holds, and of the others."""
    given = {name: _private_copy(name, x) for name, x in given.items()}
    if isinstance(given.get("watermarking_config"), Mapping):
        raise TypeError("watermarking_config is a dict: expected a WatermarkingConfig")
    extra = {name: x for name, x in given.items() if name not in _IN_CONFIG}
    if unknown := sorted(map(str, extra.keys() - _EXTRA.split())):
        raise ValueError(f"a request has no option called {', '.join(unknown)}")
    return {name: x for name, x in given.items() if name not in extra}, extra


def _resolve(model: Any, generation_config: Any, given: dict[str, Any], defaults: Any) -> Any:
    if not isinstance(generation_config, GenerationConfig | None):
        raise TypeError(
            f"generation_config is a {type(generation_config).__name__}: expected a GenerationConfig"
        )
    stated = [getattr(each, "max_length", None) for each in (generation_config, defaults)]
    # transformers refuses several greedy sequences, so their count goes around it.
    config, defaults = copy.copy(generation_config), copy.copy(defaults)
    counts = [given.pop("num_return_sequences", None)]
    for each in filter(None, (config, defaults)):
        counts.append(each.num_return_sequences)
        each.num_return_sequences = None
    # transformers would warn of a default top_k in a greedy config, though a request may sample.
    default_top_k, defaults.top_k = defaults.top_k, None
    has_top_k = "top_k" in given or getattr(config, "top_k", None) is not None
    config = internals.full_config(model.config, config, defaults)
    config.max_length = stated[0] or stated[1]  # not transformers' default of 20
    if given.get("max_new_tokens") is not None:
        given["max_new_tokens"] = integer("max_new_tokens", given["max_new_tokens"], 1)
    config.update(**given)
    if default_top_k is not None and not has_top_k:
        config.top_k = default_top_k
    config.num_return_sequences = next((count for count in counts if count is not None), 1)
    if config.prefill_chunk_size is not None:
        integer("prefill_chunk_size", config.prefill_chunk_size, 1)
    # `generate` does not read what a checkpoint has added to its own config either.
    _refuse(config, unsupported(model, config) - (vars(defaults).keys() - _IN_CONFIG))
    return config


def _refuse(config: Any, names: set[str]) -> None:
    if names:
        listed = ", ".join(f"{name}={getattr(config, name)!r}" for name in sorted(names))
        raise ValueError(f"a request cannot have {listed}: unset that, or use kvops.hf.generate")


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
