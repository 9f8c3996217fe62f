"""`enable` and `disable`: the one change that kvops makes to a model, and only when asked."""

from __future__ import annotations

import functools
from typing import Any, TypeVar

import torch

from kvops.hf.adapters.wrappers import inner_model, learns_prompts, reads_prompts
from kvops.hf.batch import method
from kvops.hf.generation import generate
from kvops.hf.patches import check_call, is_ours, owner_of_generate

Model = TypeVar("Model")


def enable(
    model: Model, *, kv_dtype: torch.dtype | None = None, compile: bool = False, fuse: bool = True
) -> Model:
    """Route `model.generate` and `model.generate_batch` to kvops, with these options. Returns `model`."""
    check_call(model, kv_dtype)
    disable(model)
    owner = owner_of_generate(model)
    patches = [(inner_model(owner), "generate", generate), (inner_model(owner), "generate_batch", as_method)]
    if owner is not inner_model(owner) and (learns_prompts(owner) or reads_prompts(owner)):
        # The wrapper would delegate to its inner model, skipping what the wrapper does to a prompt.
        patches.append((owner, "generate_batch", as_method))
    for target, name, function in patches:
        # Unlike a closure, a partial is copied and pickled with its model.
        patch: Any = functools.partial(function, target, kv_dtype=kv_dtype, compile=compile, fuse=fuse)
        patch.replaced = vars(target).get(name)
        setattr(target, name, patch)
    return model


def disable(model: Model) -> Model:
    """Undo `enable`, if it was called. Returns `model`."""
    check_call(model, None)
    owner = owner_of_generate(model)
    for target, name in (
        (inner_model(owner), "generate"),
        (inner_model(owner), "generate_batch"),
        (owner, "generate_batch"),
    ):
        patch = vars(target).get(name)
        if is_ours(patch) or getattr(patch, "func", None) is as_method:
            delattr(target, name)
            if (replaced := getattr(patch, "replaced", None)) is not None:
                setattr(target, name, replaced)
    return model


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
    """`generate_batch` with transformers' signature. Pickles of an enabled model refer to it by name."""
    options |= {
        "continuous_batching_config": continuous_batching_config,
        "record_timestamps": record_timestamps,
    }
    return method.generate_batch(model, inputs, generation_config, progress_bar, **options)
