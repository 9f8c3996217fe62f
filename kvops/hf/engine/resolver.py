"""Where a request's options come from: itself, then the call, then the generation configs."""

import copy
import functools
from collections.abc import Iterator, KeysView, Mapping, ValuesView
from typing import Any

from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel, StopStringCriteria

from kvops.hf.engine.options import CALLBACKS, EXTRA, FOR_THE_ENGINE, Options, at_most, unsupported
from kvops.hf.engine.other_names import with_ours
from kvops.hf.engine.schemas import Schemas
from kvops.hf.model import facts, internals

MAX_STOP_CHARACTERS = 4096  # in a request's stop strings. Each is matched against the whole vocabulary
MAX_STOP_CRITERIA, MAX_LENGTHS = 16, 4096  # how many stop criteria, and options by length, an engine caches

_IN_CONFIG = vars(GenerationConfig()).keys()
_FILTERS = {"temperature", "top_k", "top_p", "min_p"}


class OptionsResolver:
    """Makes an engine's `defaults`, and each request's `Options` from those.

    Args:
        generation_config: the call's, if it has one.
        fallback: fills in what that leaves unset. It is usually the model's generation config.
        options: the call's keywords, which override both.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        generation_config: GenerationConfig | None,
        fallback: GenerationConfig,
        tokenizer: Any,
        options: Mapping[str, Any],
    ) -> None:
        self._model, self.tokenizer = model, tokenizer
        self._schemas = Schemas(tokenizer, facts.vocabulary_size(model))
        self._stop_criterion = functools.lru_cache(MAX_STOP_CRITERIA)(StopStringCriteria)
        self._ignored = vars(fallback).keys() - _IN_CONFIG  # a checkpoint's own entries, as in `generate`
        self._by_length: dict[int, Options] = {}
        config = _filled_in(model, generation_config, fallback)
        options = {name: x for name, x in options.items() if x is not None or name != "num_return_sequences"}
        if batching := batching_config(options, config):
            options["seed"] = batching.seed if options.get("seed") is None else options["seed"]
            options["return_logprobs"] = options.get("return_logprobs") or batching.return_logprobs
        self.defaults = self._resolve(config, {}, options)

    def for_request(self, own: Mapping[str, Any]) -> Options:
        """The defaults, with a request's `own` options in their place."""
        length = own.get("max_new_tokens") if len(own) == 1 else None
        if not own or (type(length) is int and length in self._by_length):
            return self._by_length[length] if length else self.defaults
        if refused := sorted(own.keys() & FOR_THE_ENGINE):
            raise ValueError(f"{', '.join(refused)} is for all requests: one cannot have its own")
        config = copy.copy(self.defaults.config)
        for name, overruling in (("max_length", "max_new_tokens"), ("min_length", "min_new_tokens")):
            if own.get(name) is not None:
                setattr(config, overruling, None)
        options = self._resolve(config, self.defaults.extra, own)
        if type(length) is int and len(self._by_length) < MAX_LENGTHS:  # such requests may be millions
            self._by_length[length] = options
        return options

    def _resolve(self, config: GenerationConfig, extra: dict[str, Any], given: Mapping[str, Any]) -> Options:
        """Checked options from private copies of `given`, over `config`, which it changes, and `extra`."""
        if unknown := sorted(map(str, given.keys() - _IN_CONFIG - EXTRA)):
            raise ValueError(f"a request has no option called {with_ours(unknown)}")
        if isinstance(given.get("watermarking_config"), Mapping):
            raise TypeError("watermarking_config is a dict: expected a WatermarkingConfig")
        given = {name: self._private_copy(name, x) for name, x in given.items()}
        vars(config).update({name: x for name, x in given.items() if name in _IN_CONFIG})
        if names := sorted(unsupported(self._model, config) - self._ignored):
            listed = ", ".join(f"{name}={getattr(config, name)!r}" for name in names)
            raise ValueError(f"a request cannot have {listed}: unset that, or use kvops.hf.generate")
        if not config.do_sample and (filters := {name: given[name] for name in given.keys() & _FILTERS}):
            GenerationConfig(**filters)  # which warns that they have no effect
        extra = extra | {name: given[name] for name in given.keys() & EXTRA}
        extra["stop_criterion"] = self._criterion_for(config.stop_strings)
        return Options(self._model, config, extra)

    def _private_copy(self, name: str, value: Any) -> Any:
        """A copy that the caller cannot change. Callbacks stay shared, and a schema is compiled."""
        if name == "json_schema" and value is not None:
            return self._schemas.get(value)
        if name in CALLBACKS:
            return list(value) if isinstance(value, list) else value
        if isinstance(value, Iterator | KeysView | ValuesView):
            return list(value)
        return value.tolist() if hasattr(value, "tolist") else copy.deepcopy(value)

    def _criterion_for(self, stop_strings: Any) -> StopStringCriteria | None:
        strings = [stop_strings] if isinstance(stop_strings, str) else stop_strings or []
        if not (isinstance(strings, list | tuple) and all(isinstance(x, str) and x for x in strings)):
            raise TypeError(f"stop_strings is {stop_strings!r}: expected strings, and none empty")
        at_most("the length of all stop_strings", sum(map(len, strings)), MAX_STOP_CHARACTERS)
        if strings and self.tokenizer is None:
            raise ValueError("stop_strings needs the model's tokenizer: pass tokenizer=")
        return self._stop_criterion(self.tokenizer, tuple(strings)) if strings else None


def batching_config(options: Mapping[str, Any], config: GenerationConfig) -> ContinuousBatchingConfig | None:
    """The call's `continuous_batching_config`, of which kvops reads a few fields."""
    batching = options.get("continuous_batching_config") or config.continuous_batching_config
    return ContinuousBatchingConfig(**batching) if isinstance(batching, dict) else batching


def only_token_ids(config: GenerationConfig) -> GenerationConfig:
    """A config with the start and padding tokens of `config`, and none of its options."""
    names = "bos_token_id", "pad_token_id", "decoder_start_token_id"
    return GenerationConfig(**{name: getattr(config, name) for name in names})


def _filled_in(model: PreTrainedModel, config: Any, fallback: GenerationConfig) -> GenerationConfig:
    """A copy of `config`, filled in from `fallback` and then from `generate`'s own defaults."""
    if not isinstance(config, GenerationConfig | None):
        raise TypeError(f"generation_config is a {type(config).__name__}: expected a GenerationConfig")
    config, fallback, stated = copy.copy(config), copy.copy(fallback), {"max_length": None}
    # Three options go around transformers. It would default to a max_length of 20, refuse several greedy
    # sequences, and warn of a top_k in a greedy config although a request may sample.
    for source in filter(None, (fallback, config)):
        for name in ("max_length", "num_return_sequences", "top_k"):
            if (value := getattr(source, name)) is not None:
                stated[name], vars(source)[name] = value, None
    config = internals.full_config(model.config, config, fallback)
    vars(config).update(stated)
    return config
