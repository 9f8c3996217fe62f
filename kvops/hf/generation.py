"""`kvops.hf.generate`: gives a call its cache, and chooses between the graphed loop and the stock one."""

from __future__ import annotations

import copy
import inspect
from typing import Any

import torch
from transformers import (
    DynamicCache,
    EncoderDecoderCache,
    GenerationMixin,
    StoppingCriteriaList,
    StopStringCriteria,
)
from transformers.generation.configuration_utils import GenerationMode

from kvops.cache.access import dtype_of
from kvops.hf import internals
from kvops.hf.cache import Cache, Layer
from kvops.hf.decoding import decode
from kvops.hf.internals import CACHE_KEY
from kvops.hf.stepper import warn_of_fallback

_ARGUMENTS = [
    name
    for name, parameter in inspect.signature(GenerationMixin.generate).parameters.items()
    if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and name != "self"
]


def generate(
    model: Any, *args: Any, kv_dtype: torch.dtype | None = None, compile: bool = False, **kwargs: Any
) -> Any:
    """`model.generate(*args, **kwargs)`, with the decode step replayed as a CUDA graph on a kvops cache.

    What cannot be captured runs at stock speed, with one warning that says why.

    Args:
        kv_dtype: the cache's stored type, such as `torch.float8_e4m3fn`.
        compile: also compile the model's step, once for all lengths.
    """
    if not hasattr(model, "generate"):
        raise TypeError(f"model is a {type(model).__name__}: expected a transformers model that can generate")
    kwargs = dict(**dict(zip(_ARGUMENTS[: len(args)], args, strict=True)), **kwargs)
    passed = [cache for key in ("past_key_values", "cache") if (cache := kwargs.pop(key, None)) is not None]
    if len(passed) > 1:
        raise ValueError("both past_key_values and cache were given: expected one")
    config = _resolve_config(model, kwargs)

    cache = passed[0] if passed else _new_cache(model, config, kwargs, kv_dtype)
    if kv_dtype is not None and not _stores(cache, kv_dtype):
        raise ValueError(
            f"kv_dtype is {kv_dtype}, but this call's cache is not a kvops.hf.Cache of that kv_dtype"
        )
    if cache is not None:
        kwargs[CACHE_KEY] = cache
        if config.cache_implementation is not None:
            kwargs.setdefault("cache_implementation", None)  # the model's default gives way

    reason = _obstacle(model, config, kwargs, cache)
    if reason is not None:
        warn_of_fallback(reason)
        return model.generate(**kwargs)

    # generate hands a custom loop neither the tokenizer nor the streamer.
    if config.stop_strings is not None and kwargs.get("tokenizer") is not None:
        stop = StopStringCriteria(kwargs["tokenizer"], config.stop_strings)
        kwargs |= {
            "stop_strings": None,
            "stopping_criteria": StoppingCriteriaList([*(kwargs.get("stopping_criteria") or ()), stop]),
        }
    streamer = kwargs.get("streamer")

    def loop(
        model: Any,
        input_ids: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        prepared = (logits_processor, stopping_criteria, generation_config, model_kwargs)
        return decode(model, input_ids, *prepared, streamer=streamer, compile=compile)

    return model.generate(**kwargs | {"custom_generate": loop})


def _resolve_config(model: Any, kwargs: dict[str, Any]) -> Any:
    """The call's settings over the model's; None is unset. generate's own merging takes milliseconds."""
    config = copy.copy(model.generation_config)
    if (given := kwargs.get("generation_config")) is not None:
        vars(config).update({name: value for name, value in vars(given).items() if value is not None})
    vars(config).update(kwargs)
    return config


def _new_cache(model: Any, config: Any, kwargs: dict[str, Any], kv_dtype: torch.dtype | None) -> Any:
    if (
        config.use_cache is False
        or kwargs.get("cache_implementation")
        or not internals.takes_dynamic_cache(model)
    ):
        return None
    cache = Cache(model.config, kv_dtype=kv_dtype)
    if model.config.is_encoder_decoder:
        return EncoderDecoderCache(cache, DynamicCache(config=model.config))
    return cache


def _stores(cache: Any, kv_dtype: torch.dtype) -> bool:
    cache = getattr(cache, "self_attention_cache", cache)
    return isinstance(cache, Cache) and all(dtype_of(kv) == kv_dtype for kv in cache._kvs())


def _obstacle(model: Any, config: Any, kwargs: dict[str, Any], cache: Any) -> str | None:
    """Why this call needs the stock loop, as far as can be told before running it."""
    mode = config.get_generation_mode(kwargs.get("assistant_model"))
    if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        return f"it uses {mode.value.replace('_', ' ')}"
    for name in ("custom_generate", "synced_gpus"):
        if kwargs.get(name):
            return f"{name} is set"
    for name in ("token_healing", "penalty_alpha", "output_attentions", "output_hidden_states"):
        if getattr(config, name):
            return f"{name} is set"
    if model.config.is_encoder_decoder:
        return "the model has an encoder"
    if not isinstance(cache, Cache) or config.use_cache is False:
        return "this call does not use a kvops.hf.Cache"
    if foreign := [x for x in cache.layers if not isinstance(x, Layer) and type(x).__name__ != "DummyLayer"]:
        return f"the model keeps state in a {type(foreign[0]).__name__}"
    if getattr(model.generate, "__func__", None) is not GenerationMixin.generate:
        return "the model has a generate method of its own"
    if not internals.takes_attention_function(model):
        return "the model's attention cannot be replaced"
    if not internals.advances_as_usual(model):
        return "the model passes inputs of its own from step to step"
    if (
        len(set(getattr(model, "hf_device_map", {}).values())) > 1
        or (getattr(model, "tp_size", None) or 1) > 1
    ):
        return "the model is spread over several devices"
    return None
