"""The cache object that a model's forward is given when kvops' attention reads the keys in place.

A view looks like a `DynamicCache`, but never needs a length on the host, so a pass over it can be captured.
"""

import functools
from itertools import accumulate
from typing import Any, NoReturn

import torch
from transformers import DynamicCache
from transformers.cache_utils import Cache as BaseCache
from transformers.cache_utils import DynamicLayer

from kvops.cache import access as dense_access
from kvops.hf.cache import Layer
from kvops.hf.layers.deferred import computed
from kvops.hf.layers.placeholders import CachedKV, KeyCount
from kvops.hf.model.unsupported import Unsupported
from kvops.ops.recurrent.recurrent import Convolution, Scan
from kvops.paged.engine_cache import EngineCache


class CacheView(DynamicCache):
    """A `DynamicCache` whose `update` appends, and returns placeholders for the keys and values."""

    def __init__(self, layers: list[Any], key_count: KeyCount) -> None:
        BaseCache.__init__(self, layers=layers)
        self.key_count = key_count

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[CachedKV, CachedKV]:
        """Append a layer's keys and values, [batch, kv_heads, tokens, head_dim], and return placeholders.

        The model passes the `CachedKV` placeholders on to kvops' attention, which reads the cache through
        them.
        """
        layer, k, v = self.layers[layer_idx], computed(key_states), computed(value_states)
        attend, attend_latent = self._append(layer_idx, k, v)
        cached = CachedKV(attend, attend_latent, layer.sliding_window if layer.is_sliding else None, k, v)
        return cached, cached

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[KeyCount, int]:
        """A placeholder for the number of keys, which only kvops' mask function can read, and no offset."""
        return self.key_count, 0

    def _append(self, layer: int, k: torch.Tensor, v: torch.Tensor) -> Any:
        """Append [batch, kv_heads, tokens, head_dim]. Returns the layer's `attend` and `attend_latent`."""
        raise NotImplementedError


class DenseView(CacheView):
    """A view of the layers of a `kvops.hf.Cache`."""

    def get_seq_length(self, layer_idx: int = 0) -> torch.Tensor:
        """The cached length as a 0-d tensor on the device, so that each replay reads the current one."""
        layer = next((x for x in (self.layers[layer_idx], *self.layers) if isinstance(x, Layer)), None)
        if layer is None:
            return super().get_seq_length(layer_idx)
        if (lengths := layer.kv.seq_lens) is None:
            raise Unsupported("the model leaves a layer of its cache empty")
        return lengths[0].long()

    def _append(self, layer: int, k: torch.Tensor, v: torch.Tensor) -> Any:
        kv = self.layers[layer].kv
        kv.append(k, v)
        return kv.attend, functools.partial(dense_access.attend_latent, kv)


class PagedView(CacheView):
    """A view of a paged cache. The tokens are in `cache`: `layers` only say what kind each layer is.

    `offsets`, [tokens], are for a model that finds its positions by adding the cache's length to 0, 1, 2...
    """

    def __init__(
        self, layers: list[Any], key_count: KeyCount, cache: EngineCache, offsets: torch.Tensor | None
    ) -> None:
        super().__init__(layers, key_count)
        self.cache, self._offsets = cache, offsets
        # Each attending layer's index in `cache`. A layer that reads another layer's keys has no pages.
        self._cache_indices = list(accumulate((isinstance(x, DynamicLayer) for x in layers), initial=0))

    def get_seq_length(self, layer_idx: int = 0) -> KeyCount | torch.Tensor:
        """A placeholder, or the offsets: packed sequences have no one length."""
        return self.key_count if self._offsets is None else self._offsets

    def advance(self, place: int, operation: Convolution | Scan) -> torch.Tensor:
        """Run a convolution or scan on the paged recurrent state number `place`, and return its output."""
        return self.cache.advance(place, operation)

    def update_conv_state(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuse: only a recurrent layer whose forward kvops has not replaced comes here."""
        raise Unsupported("the model has recurrent state that kvops' kernels do not compute")

    update_recurrent_state = update_conv_state

    def _append(self, layer: int, k: torch.Tensor, v: torch.Tensor) -> Any:
        cache, index = self.cache, self._cache_indices[layer]
        if torch.is_autocast_enabled(k.device.type):  # attention would round them anyway
            k, v = (x.to(torch.get_autocast_dtype(k.device.type)) for x in (k, v))
        cache.append(index, k, v)
        return functools.partial(cache.attend, index), functools.partial(cache.attend_latent, index)
