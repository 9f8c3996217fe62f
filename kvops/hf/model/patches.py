"""Finds the `generate` that `kvops.hf.generate` should delegate to.

`kvops.hf.enable` patches `model.generate`, and so may the user or another library, before or after. A
subclass may override the method too. Whichever of these called kvops must not be called back, or the call
would recurse.
"""

import functools
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from kvops.formats.codec import INT4
from kvops.hf.model import facts
from kvops.hf.model.origins import from_library
from kvops.hf.model.types import UserModel
from kvops.ops.codec import StoredType, stored_dtype


def check_call(model: UserModel, kv_dtype: StoredType) -> torch.dtype | None:
    """Raise if the `model` or `kv_dtype` given to a public entry point is not valid. Returns the dtype."""
    if not hasattr(model, "generate"):
        raise TypeError(f"model is a {type(model).__name__}: expected a transformers model that can generate")
    stored = stored_dtype(kv_dtype, "kv_dtype")
    if stored == INT4 and facts.has_latent_attention(model):
        raise ValueError("kv_dtype is int4, which does not hold this model's latent attention: use int8")
    return stored


def is_kvops_generate(patch: Any) -> bool:
    """Whether `patch` is `kvops.hf.generate`, bound by `enable` or in a similar way by the user."""
    function = patch.func if isinstance(patch, functools.partial) else getattr(patch, "__func__", patch)
    return function is sys.modules["kvops.hf"].generate


def is_patch(x: Any) -> bool:
    """Whether `x` is one of the methods that `kvops.hf.enable` sets on a model, such as `generate_batch`."""
    return is_kvops_generate(x) or (
        isinstance(x, functools.partial) and getattr(x.func, "__module__", "") == "kvops.hf.enabling"
    )


def owner_of_generate(model: UserModel) -> UserModel:
    """The object that `model.generate` is bound to. Wrappers such as `torch.compile`'s only delegate it."""
    if "generate" in vars(model) or hasattr(type(model), "generate"):
        return model
    method = model.generate
    owner = method.args[0] if isinstance(method, functools.partial) and method.args else None
    return getattr(method, "__self__", model) if owner is None else owner


def next_generate(model: UserModel) -> Any:
    """The bound `generate` that kvops delegates to: a patch on the instance, or else a class's method.

    kvops' own patch is skipped, and so is any override that is already running and would recurse.
    """
    patch = vars(model).get("generate")
    if is_kvops_generate(patch):
        patch = getattr(patch, "replaced", None)
    if patch is not None and not _is_running(patch, None):
        return patch
    for base in type(model).__mro__:
        method = vars(base).get("generate")
        if method is not None and not is_kvops_generate(method) and not _is_running(method, model):
            return method.__get__(model, type(model))
    return model.generate


def _is_running(patch: Any, model: UserModel | None) -> bool:
    """Whether this thread is inside a call of `patch`; with a `model`, a call on that model."""
    codes = {function.__code__ for function in _functions(patch) if not from_library(function)}
    frame = inspect.currentframe() if codes else None
    while frame is not None:
        if frame.f_code in codes and (model is None or any(x is model for x in frame.f_locals.values())):
            return True
        frame = frame.f_back
    return False


def _functions(x: Any) -> Iterator[types.FunctionType]:
    """The Python functions that a call of `x` enters, through partials, bound methods and decorators."""
    while x is not None:
        if isinstance(x, functools.partial | types.MethodType):
            x = x.func if isinstance(x, functools.partial) else x.__func__
            continue
        if isinstance(function := x if inspect.isroutine(x) else type(x).__call__, types.FunctionType):
            yield function
        x = getattr(x, "__wrapped__", None)
