"""`enable` and `disable`: the one change that kvops makes to a model."""

import functools
from typing import Any, TypeVar

import torch

from kvops.hf.engine import enabled_cache
from kvops.hf.engine.drafts.setting import Setting, check_setting
from kvops.hf.engine.pages import PagedCache, settings_for
from kvops.hf.model.internals import PATCHED_METHODS
from kvops.hf.model.patches import check_call, is_patch, owner_of_generate
from kvops.hf.model.wrappers import inner_model, wrappers_of
from kvops.ops.codec import StoredType

Model = TypeVar("Model")


def enable(
    model: Model,
    *,
    cache: PagedCache | None = None,
    kv_dtype: StoredType = None,
    compile: bool = False,
    fuse: bool = True,
    drafts: Setting | None = None,
) -> Model:
    """Route `generate`, `generate_batch` and the manager to kvops, with these options. Returns `model`.

    A `cache` keeps prefixes from call to call, until the model's next forward pass that is not kvops' own.
    With `drafts=None` each method keeps its default: none for `generate`, and True for the others.
    """
    from kvops.hf import enabling  # not before a model is enabled, since it installs a hook

    kv_dtype = check_call(model, kv_dtype)
    options: dict[str, Any] = {"compile": compile, "fuse": fuse}
    if drafts is not None:
        check_setting(drafts)
        options["drafts"] = drafts
    inner = inner_model(owner := owner_of_generate(model))
    kv_dtype = (
        kv_dtype if cache is None else settings_for(inner, cache, kv_dtype, None, compile, fuse).kv_dtype
    )
    disable(model)
    if cache is not None:
        enabled_cache.attach(inner, cache)
    for name, function in enabling.METHODS.items():
        # Unlike a closure, a partial is copied and pickled with its model.
        patch: Any = functools.partial(function, inner, kv_dtype=kv_dtype, **options)
        patch.replaced = vars(inner).get(name)
        setattr(inner, name, patch)
    for wrapper in {owner, *wrappers_of(inner)} - {inner}:
        enabling.patch_wrapper(wrapper)
    return model


def disable(model: Model) -> Model:
    """Undo `enable`, if it was called. Returns `model`."""
    check_call(model, None)
    owner = owner_of_generate(model)
    if isinstance(inner := inner_model(owner), torch.nn.Module):
        enabled_cache.detach(inner)
    for target in (owner, inner):
        for name in PATCHED_METHODS:
            if is_patch(patch := vars(target).get(name)):
                delattr(target, name)
                if (replaced := getattr(patch, "replaced", None)) is not None:
                    setattr(target, name, replaced)
    return model
