"""`enable`, `disable`, and the methods that they patch: the one change that kvops makes to a model."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from kvops.hf.api import method
from kvops.hf.api.manager import Manager
from kvops.hf.decoding.generate import generate
from kvops.hf.engine import enabled_cache
from kvops.hf.engine.pages import PagedCache, storage_for
from kvops.hf.model import internals
from kvops.hf.model.patches import check_call, is_ours, owner_of_generate
from kvops.hf.model.wrappers import inner_model, is_wrapper, wrappers_of
from kvops.hf.route import warning

Model = TypeVar("Model")


def enable(
    model: Model,
    *,
    cache: PagedCache | None = None,
    kv_dtype: torch.dtype | None = None,
    compile: bool = False,
    fuse: bool = True,
) -> Model:
    """Route `generate`, `generate_batch` and the manager to kvops, with these options. Returns `model`.

    A `cache` keeps prefixes from call to call, until the model's next forward pass that is not kvops' own.
    """
    check_call(model, kv_dtype)
    inner = inner_model(owner := owner_of_generate(model))
    kv_dtype = kv_dtype if cache is None else storage_for(inner, cache, kv_dtype, None).kv_dtype
    disable(model)
    if cache is not None:
        enabled_cache.attach(inner, cache)
    for name, function in METHODS.items():
        # Unlike a closure, a partial is copied and pickled with its model.
        patch: Any = functools.partial(function, inner, kv_dtype=kv_dtype, compile=compile, fuse=fuse)
        patch.replaced = vars(inner).get(name)
        setattr(inner, name, patch)
    for wrapper in {owner, *wrappers_of(inner)} - {inner}:
        _patch_wrapper(wrapper)
    return model


def disable(model: Model) -> Model:
    """Undo `enable`, if it was called. Returns `model`."""
    check_call(model, None)
    owner = owner_of_generate(model)
    if isinstance(inner := inner_model(owner), torch.nn.Module):
        enabled_cache.detach(inner)
    for target in (owner, inner):
        for name in METHODS:
            if _is_patch(patch := vars(target).get(name)):
                delattr(target, name)
                if (replaced := getattr(patch, "replaced", None)) is not None:
                    setattr(target, name, replaced)
    return model


def _is_patch(x: Any) -> bool:
    return is_ours(x) or getattr(x, "func", None) in (*METHODS.values(), through_wrapper)


def _patch_wrapper(wrapper: Any) -> None:
    """A PEFT wrapper leaves these methods to its inner model, which knows nothing of learned prompts."""
    for name in METHODS.keys() - {"generate"}:
        vars(wrapper)[name] = functools.partial(through_wrapper, wrapper, name)


def through_wrapper(wrapper: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """The inner model's method of that name, for the wrapper if it is kvops'."""
    method = getattr(inner_model(wrapper), name)
    if not _is_patch(method):
        return method(*args, **kwargs)
    return method.func(wrapper, *args, **method.keywords | kwargs)


def _when_wrapped(parent: Any, name: str, child: Any) -> None:
    if name == "base_model" and is_wrapper(parent) and _is_patch(getattr(child, "generate_batch", None)):
        _patch_wrapper(parent)


def as_method(
    model: Any,
    inputs: Any,
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    record_timestamps: bool = False,
    progress_bar: bool = False,
    persistent_manager: bool = False,
    warmup: bool = True,
    **options: Any,
) -> Any:
    options |= {
        "continuous_batching_config": continuous_batching_config,
        "record_timestamps": record_timestamps,
    }
    return method.generate_batch(model, inputs, generation_config, progress_bar, **options)


def init_continuous_batching(
    model: Any,
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    workload_hints: Any = None,
    **options: Any,
) -> Any:
    inner = inner_model(owner_of_generate(model))
    if internals.tensor_parallel_group(inner) is not None or internals.is_sharded(inner):
        warning.warn(warning.STOCK, "the model is spread over several devices", of="manager")
        return type(inner).init_continuous_batching(
            inner, generation_config, continuous_batching_config, workload_hints
        )
    if isinstance(kept := vars(model).get(internals.KEPT_MANAGER), Manager):
        return kept
    options["continuous_batching_config"] = continuous_batching_config
    return Manager(model, generation_config, options)


def destroy_cached_continuous_batching_manager(model: Any, **options: Any) -> None:
    if (kept := vars(model).pop(internals.KEPT_MANAGER, None)) is not None:
        kept.destroy()


@contextlib.contextmanager
def continuous_batching_context_manager(
    model: Any,
    generation_config: Any = None,
    block: bool = True,
    timeout: float | None = None,
    continuous_batching_config: Any = None,
    persistent_manager: bool = False,
    warmup: bool = True,
    workload_hints: Any = None,
    **options: Any,
) -> Iterator[Any]:
    manager = init_continuous_batching(
        model, generation_config, continuous_batching_config, workload_hints, **options
    )
    if warmup:
        manager.warmup()
    manager.start()
    try:
        yield manager
    finally:
        manager.stop(block=block, timeout=timeout, keep_for_next_session=persistent_manager)
        if not persistent_manager:
            manager.destroy()


# They have transformers' signatures. Pickles of an enabled model refer to them by name.
METHODS: dict[str, Callable[..., Any]] = {
    "generate": generate,
    "generate_batch": as_method,
    "init_continuous_batching": init_continuous_batching,
    "continuous_batching_context_manager": continuous_batching_context_manager,
    "destroy_cached_continuous_batching_manager": destroy_cached_continuous_batching_manager,
}
# Nothing else tells a model that it has been wrapped.
torch.nn.modules.module.register_module_module_registration_hook(_when_wrapped)
