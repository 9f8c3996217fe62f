"""`enable` and `disable`: the one change that kvops makes to a model, and only when asked."""

from __future__ import annotations

import functools
from typing import Any, TypeVar

import torch

from kvops.hf.adapters.wrappers import inner_model
from kvops.hf.generation import check_call, generate
from kvops.hf.patches import is_ours, owner_of_generate

Model = TypeVar("Model")


def enable(
    model: Model, *, kv_dtype: torch.dtype | None = None, compile: bool = False, fuse: bool = True
) -> Model:
    """Make `model.generate` be `kvops.hf.generate` with these options, whoever calls it. Returns `model`."""
    check_call(model, kv_dtype)
    disable(model)
    inner = inner_model(owner_of_generate(model))
    # A partial is copied and pickled with its model.
    patch: Any = functools.partial(generate, inner, kv_dtype=kv_dtype, compile=compile, fuse=fuse)
    patch.replaced = vars(inner).get("generate")
    inner.generate = patch
    return model


def disable(model: Model) -> Model:
    """Undo `enable`, if it was called. Returns `model`."""
    check_call(model, None)
    inner = inner_model(owner_of_generate(model))
    if is_ours(patch := vars(inner).get("generate")):
        del inner.generate
        if getattr(patch, "replaced", None) is not None:
            inner.generate = patch.replaced
    return model
