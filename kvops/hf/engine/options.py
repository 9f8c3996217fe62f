"""A request's options, checked. Each goes to kvops' sampler or to transformers' processors, or is refused."""

import copy
import functools
import math
import numbers
from array import array
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from kvops.hf.engine.sharing import keeps_no_state
from kvops.hf.model import facts, internals
from kvops.ops.checks import integer
from kvops.ops.sampling.sample import Sampling

MAX_TOP_LOGPROBS = 20
MAX_SEQUENCES = 2**14  # for one prompt

# Options that kvops implements itself.
_NATIVE = """
    max_new_tokens max_length min_new_tokens min_length eos_token_id stop_strings num_return_sequences
    do_sample temperature top_k top_p min_p repetition_penalty suppress_tokens
"""
FOR_THE_ENGINE = {"prefill_chunk_size", "continuous_batching_config"}  # no request can have its own
# Options left to transformers' processors, after which kvops' kernel applies the sampling filters.
_BEFORE_FILTERS = """
    sequence_bias bad_words_ids no_repeat_ngram_size encoder_no_repeat_ngram_size encoder_repetition_penalty
    forced_bos_token_id forced_eos_token_id remove_invalid_values exponential_decay_length_penalty
    begin_suppress_tokens
"""
# Options that act between or after the filters, so transformers' processors must apply the filters too.
_AMONG_FILTERS = "top_h typical_p epsilon_cutoff eta_cutoff watermarking_config renormalize_logits"
_FOR_PROCESSORS = {*_BEFORE_FILTERS.split(), *_AMONG_FILTERS.split()}
_IN_EFFECT = {*_NATIVE.split(), *FOR_THE_ENGINE, *_FOR_PROCESSORS}
# Options that tune how transformers computes the same tokens, or belong to a strategy that is refused anyway.
_IGNORED = """
    pad_token_id bos_token_id decoder_start_token_id transformers_version use_cache cache_implementation
    max_cache_len compile_config disable_compile low_memory length_penalty early_stopping num_assistant_tokens
    num_assistant_tokens_schedule assistant_confidence_threshold assistant_lookbehind target_lookbehind
"""
# Options that a GenerationConfig has no place for.
CALLBACKS = {"logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"}
EXTRA = {"seed", "return_logprobs", "top_logprobs", "record_timestamps", "json_schema"}
EXTRA |= {"presence_penalty", "frequency_penalty", *CALLBACKS}
_FLAGS = ("do_sample", "remove_invalid_values", "renormalize_logits", "record_timestamps")


class Options:
    """vLLM's SamplingParams. An instance never changes, so requests share it. `OptionsResolver` makes them.

    Args:
        config: a private generation config, with every default filled in.
        extra: the options in `EXTRA`, with the schema compiled; and "stop_criterion", for the stop strings.
    """

    def __init__(self, model: PreTrainedModel, config: GenerationConfig, extra: dict[str, Any]) -> None:
        self._model, self.config, self.extra = model, config, extra
        self.seed = None if extra.get("seed") is None else integer("seed", extra["seed"]) % 2**63
        count = 1 if config.num_return_sequences is None else config.num_return_sequences
        self.num_sequences = at_most("num_return_sequences", count, MAX_SEQUENCES, least=1)
        for name in _FLAGS:
            if (flag := extra.get(name, getattr(config, name, None))) not in (None, False, True):
                raise TypeError(f"{name} is {flag!r}: expected True or False")
        self._read_callbacks(extra)
        self._read_stops(config, extra)
        self._read_results(extra)

        theirs = _non_default(model, config) & _FOR_PROCESSORS
        self._filters_are_theirs = not theirs.isdisjoint(_AMONG_FILTERS.split())
        self.by_processors = bool(theirs or self._processors or self._allowed_tokens)  # which run in Python
        self._read_sampling(config, extra)
        if self.by_processors:
            self._check_processors(theirs)

    def in_effect(self) -> dict[str, Any]:
        """The config's options that affect the tokens, as JSON values."""
        values = self.config.to_dict()
        return {name: values[name] for name in sorted(_non_default(self._model, self.config) & _IN_EFFECT)}

    def min_len(self, prompt_len: int) -> int:
        """The length before which a request with such a prompt may not draw an end token."""
        new = self.config.min_new_tokens
        return (self.config.min_length or 0) if new is None else prompt_len + new

    def processors_for(self, prompt: torch.Tensor, prompt_len: int, max_len: int, prompt_index: int) -> Any:
        """The logits processors that `generate` would build for `prompt`, [1, tokens], alone."""

        def allowed(row: int, ids: torch.Tensor) -> Any:
            return self._checked_ids("prefix_allowed_tokens_fn", self._allowed_tokens(prompt_index, ids))

        config = copy.copy(self.config)
        config.max_length, config.min_length = max_len, self.min_len(prompt_len)
        if self.schema is not None:  # the schema's mask holds the end tokens back
            config.min_length = config.min_new_tokens = None
        config.do_sample, config.num_return_sequences = config.do_sample and self._filters_are_theirs, 1
        penalties = [functools.partial(_penalize, prompt_len, *self._penalties)] * any(self._penalties)
        users = {"logits_processor": LogitsProcessorList([*penalties, *self._processors])}
        users |= {"prefix_allowed_tokens_fn": self._allowed_tokens and allowed}
        return internals.logits_processors(self._model, config, prompt_len, prompt, **users)

    def _check_processors(self, names: set[str]) -> None:
        """transformers checks values as it builds its processors, but token ids only in mid-request."""
        try:
            self.processors_for(torch.zeros(1, 1, dtype=torch.int64, device="cpu"), 1, 2, 0)
        except (TypeError, ValueError, AttributeError, LookupError, RuntimeError) as error:
            raise ValueError(f"{' or '.join(sorted(names)) or 'an option'} is not valid: {error}") from None
        config, bias = self.config, self.config.sequence_bias or []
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
        self._allowed_tokens: Any = extra.get("prefix_allowed_tokens_fn")
        _callbacks("prefix_allowed_tokens_fn", self._allowed_tokens and [self._allowed_tokens])
        self.calls_users_code = bool(self._processors or self._allowed_tokens or self.criteria)
        self.stateful = [x for x in (*self._processors, *self.criteria) if not keeps_no_state(x)]

    def _read_stops(self, config: GenerationConfig, extra: dict[str, Any]) -> None:
        """The lengths, and all else that ends a request."""
        for name in ("max_new_tokens", "max_length", "min_new_tokens", "min_length", "prefill_chunk_size"):
            if getattr(config, name) is not None:
                setattr(config, name, integer(name, getattr(config, name), int(not name.startswith("min"))))
        self.open_ended = config.max_new_tokens is None and config.max_length is None
        self.end_tokens = _token_set("eos_token_id", config.eos_token_id)
        self.stop_strings, self.schema = extra.get("stop_criterion"), extra.get("json_schema")
        self.has_criteria = bool(self.stop_strings or self.criteria)
        if self.schema and not self.end_tokens:
            raise ValueError("json_schema needs an end token")

    def _read_results(self, extra: dict[str, Any]) -> None:
        """What an output holds beside its tokens."""
        if (logprobs := extra.get("return_logprobs") or False) not in (False, True, "raw"):
            raise ValueError(f'return_logprobs is {logprobs!r}: expected False, True or "raw"')
        self.return_logprobs = "raw" if logprobs == "raw" else bool(logprobs)
        self.record_timestamps = bool(extra.get("record_timestamps"))
        self.top_logprobs = at_most("top_logprobs", extra.get("top_logprobs") or 0, MAX_TOP_LOGPROBS)
        self.reads_raw = logprobs == "raw" or self.top_logprobs > 0  # the model's own log-probabilities

    def _read_sampling(self, config: GenerationConfig, extra: dict[str, Any]) -> None:
        """The sampling kernel's share: everything, or with processors only what follows them."""
        self.sampling = Sampling(not config.do_sample, needs_logprob=self.return_logprobs is True)
        if config.do_sample and not self._filters_are_theirs:
            if config.top_k == -1:  # vLLM's value
                raise ValueError("top_k is -1: expected at least 1, or 0 for no limit")
            above_0 = "above 0, or do_sample=False for greedy decoding"
            self.sampling = self.sampling._replace(
                temperature=_number("temperature", config.temperature, 1, above_0, lambda x: x > 0),
                top_k=integer("top_k", config.top_k or 0, 0),
                top_p=min(_number("top_p", config.top_p, 1, "from 0 to 1", lambda x: x >= 0), 1),
                min_p=_number("min_p", config.min_p, 0, "from 0 to 1", lambda x: 0 <= x <= 1),
            )
        repetition = _number("repetition_penalty", config.repetition_penalty, 1, "above 0", lambda x: x > 0)
        presence = _number("presence_penalty", extra.get("presence_penalty"), 0, "that is finite")
        frequency = _number("frequency_penalty", extra.get("frequency_penalty"), 0, "that is finite")
        self._penalties: tuple[float, float] = presence, frequency
        suppressed = _token_set("suppress_tokens", config.suppress_tokens)
        # The tokens that a request may never draw, and those that it may not draw before its `min_len`.
        self.banned = self.banned_early = array("q")
        if not self.by_processors:
            self.sampling = self.sampling._replace(
                repetition_penalty=repetition, presence_penalty=presence, frequency_penalty=frequency
            )
            self.banned = array("q", suppressed)
            self.banned_early = self.banned if self.schema else array("q", suppressed | self.end_tokens)
        self.penalizes_prompt = self.sampling.repetition_penalty != 1
        self.penalizes = self.penalizes_prompt or (any(self._penalties) and not self.by_processors)
        self.edits = bool(self.penalizes or self.banned or (self.banned_early and self.min_len(0)))


def _penalize(start: int, presence: float, frequency: float, ids: Any, scores: torch.Tensor) -> torch.Tensor:
    """A logits processor for the presence and frequency penalties, which count the tokens after `start`."""
    counts = torch.zeros_like(scores).scatter_(1, ids[:, start:], 1.0, reduce="add")
    return scores - presence * (counts > 0) - frequency * counts


def at_most(name: str, value: Any, limit: int, least: int = 0) -> int:
    """`value` as an int, if it is one within the limits."""
    if (value := integer(name, value, least)) > limit:
        raise ValueError(f"{name} is {value}: expected at most {limit}")
    return value


def _number(
    name: str, x: Any, default: float, expected: str, holds: Callable[[Any], bool] = math.isfinite
) -> float:
    """The option `x` as a float, or `default` if it is unset. It must be finite and satisfy `holds`."""
    if x is None:
        return default
    if isinstance(x, bool) or not isinstance(x, numbers.Real):
        raise TypeError(f"{name} is {x!r}: expected a number")
    if not (math.isfinite(x) and holds(x)):
        raise ValueError(f"{name} is {x}: expected a number {expected}")
    return float(x)


def _token_set(name: str, tokens: Any) -> set[int]:
    """An option's token ids, less those that no vocabulary has, such as the -1 for "no end token"."""
    if tokens is None:
        return set()
    listed = np.array(list(tokens) if isinstance(tokens, Iterable) else tokens, object).ravel()
    return {token for x in listed if 0 <= (token := integer(f"a token of {name}", x)) < 2**31}


def _callbacks(name: str, given: Any) -> list[Any]:
    if not (isinstance(given or [], list | tuple) and all(map(callable, given or ()))):
        raise TypeError(f"{name} is {given!r}: expected a list of callables")
    return list(given or ())


def unsupported(model: PreTrainedModel, config: GenerationConfig) -> set[str]:
    """The options set in `config` that the engine cannot honour, such as beams."""
    names = _non_default(model, config) - _IN_EFFECT - {*_IGNORED.split()}
    if config.guidance_scale == 1:
        names.discard("guidance_scale")
    if config.cache_implementation == "quantized":
        names.add("cache_implementation")
    return names


def _non_default(model: PreTrainedModel, config: GenerationConfig) -> set[str]:
    """The options that are neither off nor at their default."""
    defaults = internals.default_options(model)
    given = {name for name, x in vars(config).items() if x is not None and x is not False and name[0] != "_"}
    return {name for name in given if name not in defaults or getattr(config, name) != defaults[name]}
