"""The cache given to `enable`. It is not among the model's attributes, so no copy of the model has it."""

import weakref
from typing import Any

import torch
from transformers import PreTrainedModel

from kvops.hf.model.internals import is_kvops_hook
from kvops.torch_internals import remove_pre_hooks

# By the model's decoder, which every forward pass calls, even one that skips the model's own `__call__`.
_caches: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def of(model: PreTrainedModel) -> Any:
    """The `PagedCache` that was given to `enable` for this model, or None."""
    cache = _caches.get(model.get_decoder()) if _caches and hasattr(model, "get_decoder") else None
    return cache if cache is not None and cache._model() is model else None


def attach(model: PreTrainedModel, cache: Any) -> None:
    """Make `cache` the model's, with a hook that frees its memory when the user next runs the model."""
    _caches[decoder := model.get_decoder()] = cache
    decoder.register_forward_pre_hook(give_memory_back)


def detach(model: PreTrainedModel) -> None:
    """Undo `attach`. A copy of an enabled model has the hook too, though not the cache."""
    for module in model.modules():
        _caches.pop(module, None)
        remove_pre_hooks(module, is_kvops_hook)


@torch.compiler.disable
def give_memory_back(decoder: torch.nn.Module, args: Any) -> None:
    """A pre-hook that releases the enabled cache before a forward pass of the user's, such as a trainer's.

    kvops' own passes run on a twin, which lacks the hook. Pickles of the model refer to it by name.
    """
    if (cache := _caches.get(decoder)) is not None:
        cache._release_if_idle(keeps_prefixes=True)
