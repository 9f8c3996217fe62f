"""The cache given to `enable`. It is not among the model's attributes, so no copy of the model has it."""

import weakref
from typing import Any

import torch

from kvops.hf.model.internals import is_kvops_hook
from kvops.torch_internals import remove_pre_hooks

# By the model's decoder, which every forward pass calls, even one that skips the model's own `__call__`.
_caches: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def of(model: Any) -> Any:
    cache = _caches.get(model.get_decoder()) if _caches and hasattr(model, "get_decoder") else None
    return cache if cache is not None and cache._model() is model else None


def attach(model: Any, cache: Any) -> None:
    _caches[decoder := model.get_decoder()] = cache
    decoder.register_forward_pre_hook(give_memory_back)


def detach(model: Any) -> None:
    for module in model.modules():
        _caches.pop(module, None)
        remove_pre_hooks(module, is_kvops_hook)


@torch.compiler.disable
def give_memory_back(decoder: Any, args: Any) -> None:
    """kvops' own passes run on a twin, which lacks this hook. Pickles of the model refer to it by name."""
    if (cache := _caches.get(decoder)) is not None:
        cache._release_if_idle()
