"""Gives a `generate` call its cache, and chooses between kvops' loop and the stock one."""

import contextlib
import copy
import dataclasses
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers import DynamicCache, EncoderDecoderCache, GenerationMixin, generation

from kvops.cache.access import dtype_of
from kvops.hf.cache import Cache, kv_caches
from kvops.hf.decoding.call import WITHHELD, Call, Drafting, NotOnPages
from kvops.hf.engine.media import Image, ImageReader, comes_with_media
from kvops.hf.engine.options import CALLBACKS
from kvops.hf.engine.pages import PagedCache, Settings, settings_for
from kvops.hf.model import internals
from kvops.hf.model.internals import CACHE_KEY
from kvops.hf.model.patches import check_call, is_kvops_generate, next_generate, owner_of_generate
from kvops.hf.model.types import UserModel
from kvops.hf.model.vision import PIXELS
from kvops.hf.model.wrappers import inner_model, uses_prompt_learning
from kvops.hf.route import warning
from kvops.hf.route.route import why_own_generate, why_stock_loop
from kvops.hf.runner.twin import Twins, call_stock, original_of
from kvops.memory import driver_memory
from kvops.ops.codec import StoredType
from kvops.paged import cache as paged

_ARGUMENTS = [
    name
    for name, parameter in inspect.signature(GenerationMixin.generate).parameters.items()
    if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and name != "self"
]


def generate(
    model: UserModel,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    kv_dtype: StoredType,
    compile: bool,
    fuse: bool,
    drafting: Drafting | None = None,
) -> Any:
    """Run `model.generate(*args, **kwargs)`. `kvops.hf.generate` describes the other arguments."""
    kv_dtype = check_call(model, kv_dtype)
    method = next_generate(owner := owner_of_generate(model))
    model = original_of(owner)  # in eval mode a PEFT wrapper's twin may be calling
    inner, stock = inner_model(model), functools.partial(call_stock, model, method)
    # A wrapper whose inner model is enabled will call this function again.
    if inner is not model and is_kvops_generate(vars(inner).get("generate")):
        drafts = False if drafting is None else drafting.setting
        return stock(*args, **kwargs, kv_dtype=kv_dtype, compile=compile, fuse=fuse, drafts=drafts)

    passed = [cache for key in ("past_key_values", "cache") if (cache := kwargs.pop(key, None)) is not None]
    if len(passed) > 1:
        raise ValueError("both past_key_values and cache were given: expected one")
    pages = passed.pop() if passed and isinstance(passed[0], PagedCache | paged.PagedCache) else None
    settings = settings_for(inner, pages, kv_dtype, None, compile, fuse)
    kv_dtype = None if settings.needs_pages else settings.kv_dtype  # the dense cache's
    if passed:
        settings.check_without_pages("it was given a cache that has none")
        _check_kv_dtype(passed[0], kv_dtype)
        kwargs[CACHE_KEY] = passed[0]
    if why := why_own_generate(model, dict(zip(_ARGUMENTS, args, strict=False)) | kwargs):
        settings.check_without_pages(why)
        with _twin_for_kv_dtype(inner, None if passed else kv_dtype, possible=inner is model) as twin:
            warning.warn(warning.STOCK, why)
            return (stock if twin is None else twin.rebound(method))(*args, **kwargs)

    # Only the inputs stay positional: a wrapper may look for them there.
    args, kwargs = args[:1], dict(**dict(zip(_ARGUMENTS[1 : len(args)], args[1:], strict=True)), **kwargs)
    config = _resolve_config(model, kwargs)
    cache = _give_cache(model, config, kwargs, kv_dtype)
    if why := why_stock_loop(inner, config, kwargs, cache):
        settings.check_without_pages(why)
        warning.warn(warning.STOCK, why)
        return stock(*args, **kwargs)

    has_callbacks = any(map(kwargs.get, CALLBACKS))
    # `generate` does not pass the tokenizer on when it has a custom loop, so build the criterion here.
    if config.stop_strings is not None and kwargs.get("tokenizer") is not None:
        stop = generation.StopStringCriteria(kwargs["tokenizer"], config.stop_strings)
        criteria = generation.StoppingCriteriaList([*(kwargs.get("stopping_criteria") or ()), stop])
        kwargs |= {"stop_strings": None, "stopping_criteria": criteria}
    withheld = {name: kwargs[name] for name in WITHHELD if kwargs.get(name) is not None}
    loop = Call(inner, cache, bool(passed), withheld, settings, drafting, has_callbacks)
    driver_memory.make_room(inner.device)  # before generate's first kernel has to be loaded
    if settings.needs_pages or not (passed or withheld or compile or config.return_dict_in_generate):
        # Stock would repeat and encode an image for each of its samples, so it is first given only the text.
        # Whether pages can take the call depends on the inputs that stock prepares, so it is known only
        # inside. If they cannot, nothing has run, and the call starts again with its images.
        text, images = _without_images(inner, args[0] if args else None, kwargs)
        with contextlib.suppress(NotOnPages):
            if images is not None:
                return stock(*args, **text | {"custom_generate": dataclasses.replace(loop, images=images)})
    return stock(*args, **kwargs | {"custom_generate": loop})


def generate_in_steps(model: UserModel, settings: Settings, **kwargs: Any) -> Iterator[None]:
    """Greedy decoding that pauses after each token. Only its processors and criteria see the tokens."""
    passed = CACHE_KEY in kwargs
    cache = _give_cache(model, _resolve_config(model, kwargs), kwargs, settings.kv_dtype)
    call = Call(model, cache, passed, {}, settings)
    return call_stock(model, next_generate(model), **kwargs, custom_generate=call.in_steps)


def _without_images(
    model: UserModel, ids: Any, kwargs: dict[str, Any]
) -> tuple[dict[str, Any], list[list[Image]] | None]:
    """Split `kwargs` into the text's arguments and each row's images, which are None unless pages take them.

    Bad images are left to stock, which has its own error for them.
    """
    ids = next((x for x in (ids, kwargs.get("inputs"), kwargs.get("input_ids")) if x is not None), None)
    media = {name: x for name, x in kwargs.items() if x is not None and comes_with_media(name)}
    if PIXELS in media and all(isinstance(x, torch.Tensor) for x in (ids, *media.values())) and ids.ndim == 2:
        with contextlib.suppress(ValueError):
            images = ImageReader(model).read(ids, media)
            return {name: x for name, x in kwargs.items() if name not in media}, images
    return kwargs, None


def _give_cache(model: UserModel, config: Any, kwargs: dict[str, Any], kv_dtype: torch.dtype | None) -> Any:
    """Returns the caller's cache or a new one, and sets it in `kwargs`. None if the model makes its own."""
    if (cache := kwargs.get(CACHE_KEY)) is None:
        _check_kv_dtype(cache := _new_cache(inner_model(model), config, kv_dtype), kv_dtype)
    if cache is not None:
        kwargs[CACHE_KEY] = cache
        if model.generation_config.cache_implementation is not None and config.cache_implementation is None:
            kwargs["cache_implementation"] = None
    return cache


def _resolve_config(model: UserModel, kwargs: dict[str, Any]) -> Any:
    """The config that `generate` will make for this call, less the model's `cache_implementation`."""
    defaults, options = copy.copy(model.generation_config), dict(kwargs)
    defaults.cache_implementation = None
    return internals.full_config(model.config, options.pop("generation_config", None), defaults, **options)


def _new_cache(model: UserModel, config: Any, kv_dtype: torch.dtype | None) -> Any:
    """A kvops cache for the model, or None if the call uses no cache or another kind."""
    if config.use_cache is False or config.cache_implementation or not internals.takes_dynamic_cache(model):
        return None
    cache = Cache(model.config, kv_dtype=kv_dtype)
    if model.config.is_encoder_decoder:
        return EncoderDecoderCache(cache, DynamicCache(config=model.config))
    return cache


def _check_kv_dtype(cache: Any, kv_dtype: torch.dtype | None) -> None:
    """Refuse a `kv_dtype` that this call's cache would not honour."""
    cache = getattr(cache, "self_attention_cache", cache)
    stores = isinstance(cache, Cache) and all(dtype_of(kv) == kv_dtype for kv in kv_caches(cache))
    if kv_dtype is not None and not stores:
        raise ValueError(
            f"kv_dtype is {kv_dtype}, but this call's cache is not a kvops.hf.Cache of that kv_dtype"
        )


@contextlib.contextmanager
def _twin_for_kv_dtype(
    model: UserModel, kv_dtype: torch.dtype | None, *, possible: bool
) -> Iterator[Twins | None]:
    """Yields a twin whose new caches are kvops ones, so `kv_dtype` holds under a model's own `generate`.

    Yields None if there is no `kv_dtype`.
    """
    if kv_dtype is None:
        yield None
        return
    if not (possible and isinstance(model, GenerationMixin)) or uses_prompt_learning(model):
        _check_kv_dtype(None, kv_dtype)  # always raises

    def prepare_cache(config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if model_kwargs.get(CACHE_KEY) is None:
            model_kwargs[CACHE_KEY] = _new_cache(model, config, kv_dtype)
        _check_kv_dtype(model_kwargs[CACHE_KEY], kv_dtype)
        return getattr(model, internals.PREPARE_CACHE)(config, model_kwargs, *args, **kwargs)

    with contextlib.closing(Twins(model, {})) as twins:
        vars(twins.root)[internals.PREPARE_CACHE] = prepare_cache
        yield twins
