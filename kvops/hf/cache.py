"""`kvops.hf.Cache`: a drop-in `DynamicCache` whose attention layers are KVCaches, and append in place.

Saved caches name the classes in this file, so none may be renamed or moved.
"""

import functools
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from transformers import PreTrainedConfig
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
    LinearAttentionLayer,
)

from kvops.cache import access
from kvops.cache.kv_cache import KVCache
from kvops.hf import cache_edits, cache_saving
from kvops.ops.codec import StoredType, dense_dtype


class Layer(DynamicLayer):
    """Stands in for a `DynamicLayer`, with its tokens in the KVCache `kv`.

    Users may assign to `keys` and `values`, [batch, kv_heads, tokens, head_dim], or write to them in place.
    Such edits wait until the layer is next used (see cache_edits.py), so go through `settled` to reach `kv`.
    """

    def __init__(self, kv: KVCache) -> None:  # the base class would assign to `keys`
        self.kv = kv
        self.is_initialized = False
        self._edits: cache_edits.Edits = {}  # the user's pending edits of `keys` and `values`

    @property
    def keys(self) -> torch.Tensor | None:
        return self._hand_out(0)

    @keys.setter
    def keys(self, x: torch.Tensor | None) -> None:
        self._edits[0] = cache_edits.checked("keys", x)

    @property
    def values(self) -> torch.Tensor | None:
        return self._hand_out(1)

    @values.setter
    def values(self, x: torch.Tensor | None) -> None:
        self._edits[1] = cache_edits.checked("values", x)

    def settled(self) -> KVCache:
        """Apply pending edits and return `kv`. Later writes to copies that were handed out are ignored."""
        if self._edits:
            self._apply_edits()
            self._edits = {}
        return self.kv

    def restore(self, kv: KVCache, length: int) -> None:
        """Go back to an earlier `kv` and length, dropping the edits since."""
        self.kv, self._edits = kv, {}
        kv.truncate(length)

    def _stored(self, side: int) -> torch.Tensor | None:
        """The keys (side 0) or values (1), without pending edits: [batch, kv_heads, tokens, head_dim]."""
        x = self.kv.values if side else self.kv.keys
        return x if self.is_initialized else None

    def _hand_out(self, side: int) -> torch.Tensor | None:
        """The keys (side 0) or values (1) for the user: a pending edit, a view of the storage, or a copy.

        An 8-bit layer or a wrapped ring can only give a copy. It is tracked as an edit, so writes to it
        count.
        """
        if side in self._edits:
            return self._edits[side]
        x = self._stored(side)
        if x is not None and not access.is_view_of(x, self.kv):
            self._edits[side] = x
        return x

    def _apply_edits(self) -> None:
        """Write the pending edits to `kv`, but keep tracking them: the user may write to them again."""
        if self._edits and (kv := cache_edits.apply(self._edits, self.kv, self._stored)) is not self.kv:
            self.kv, self.is_initialized = kv, False
            if (keys := kv.keys) is not None:
                self.lazy_initialization(keys, keys)

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        self.dtype, self.device, self.is_initialized = key_states.dtype, key_states.device, True

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Append [batch, kv_heads, tokens, head_dim], and return all the keys and values to attend to."""
        if is_dynamo_compiling():
            return _between_graphs(self.update, key_states, value_states)
        keys, values = self.settled().update(key_states, value_states)
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        if keys.dtype is key_states.dtype and values.dtype is value_states.dtype:
            return keys, values
        return keys.to(key_states.dtype), values.to(value_states.dtype)

    def get_seq_length(self) -> int:
        if is_dynamo_compiling():
            return _between_graphs(self.get_seq_length)
        self._apply_edits()
        return self.kv.length

    def crop(self, tokens_to_remove: int) -> None:
        """Drop the last `-tokens_to_remove` tokens. A positive number is a length to keep (deprecated)."""
        count, length = int(tokens_to_remove), self.settled().length
        if count > 0:
            DynamicLayer().crop(count)  # transformers 5.17 warns and takes it as a length; later ones raise
            self.kv.truncate(min(count, length))
        elif count < 0:
            self.kv.truncate(max(length + count, 0))

    def reset(self) -> None:
        self.kv.reset()
        self.is_initialized, self._edits = False, {}

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        """Make row `i` a copy of row `beam_idx[i]`. `beam_idx` is [new batch]."""
        if self.settled().length:
            self.kv.reorder(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(self._rows().repeat_interleave(repeats))

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.settled().length:
            self.reorder_cache(self._rows()[torch.as_tensor(indices, device="cpu")])

    def _rows(self) -> torch.Tensor:
        """The indices of the batch's rows, on the host."""
        lengths = self.settled().seq_lens
        return torch.arange(0 if lengths is None else len(lengths), device="cpu")

    def offload(self) -> None:
        raise RuntimeError("a kvops cache stays on its device: it cannot be offloaded")

    def __getstate__(self) -> cache_saving.State:
        """What is pickled or copied: the attributes, with pending edits applied to `kv`."""
        self._apply_edits()
        return {name: value for name, value in vars(self).items() if name != "_edits"}

    def __setstate__(self, state: cache_saving.State) -> None:
        self.__dict__.update(
            cache_saving.load_layer(state, sliding=isinstance(self, SlidingLayer)), _edits={}
        )


class SlidingLayer(Layer):
    """Stands in for a `DynamicSlidingWindowLayer`, with its tokens in a ring buffer."""

    is_sliding = True

    def __init__(self, kv: KVCache, sliding_window: int) -> None:
        super().__init__(kv)
        self.sliding_window = sliding_window
        self.record_past = False
        self._last_crop = 0

    @property
    def cumulative_length(self) -> int:
        return self.get_seq_length()

    @property
    def _sliding_window_tensor(self) -> torch.Tensor:  # iterating over the cache yields it
        return torch.tensor(self.sliding_window)

    def _stored(self, side: int) -> torch.Tensor | None:
        x = super()._stored(side)
        # A DynamicSlidingWindowLayer exposes only the last `sliding_window - 1` tokens.
        return x[:, :, 1:] if x is not None and x.shape[2] == self.sliding_window else x

    def activate_past_recording(self, **kwargs: Any) -> None:
        """From now on, keep enough of the ring for a crop to go back as far as the previous crop."""
        if not self.record_past:
            self._last_crop, self.record_past = self.settled().length, True

    def settled(self) -> KVCache:
        """As `Layer.settled`, and while the past is recorded, pin the ring at the last crop."""
        access.pin(kv := super().settled(), self._last_crop if self.record_past else None)
        return kv

    def crop(self, tokens_to_remove: int) -> None:
        super().crop(tokens_to_remove)
        self._last_crop = self.kv.length

    def reset(self) -> None:
        super().reset()
        self._last_crop = 0

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """The number of keys that the next `update` returns, and the position of the first."""
        length = self.get_seq_length()
        kept = min(length, self.sliding_window - 1)
        return kept + query_length, length - kept

    def get_max_length(self) -> int:
        return self.sliding_window


class _WithRecurrentState(Layer):
    """The mixin for a layer that has transformers' recurrent state beside its keys and values.

    Each method acts on both parts: on the keys through `Layer`, and on the state through
    `LinearAttentionLayer`.
    """

    def __init__(self, states: int, *args: Any) -> None:
        LinearAttentionLayer.__init__(self, number_of_states=states)
        super().__init__(*args)

    def lazy_initialization(self, *keys_and_values: torch.Tensor, **states: Any) -> None:  # type: ignore[override]
        """transformers passes keys and values by position, and recurrent states by keyword."""
        if keys_and_values:
            super().lazy_initialization(*keys_and_values)
        else:
            LinearAttentionLayer.lazy_initialization(self, **states)

    def activate_past_recording(self, **kwargs: Any) -> None:
        super().activate_past_recording(**kwargs)
        LinearAttentionLayer.activate_past_recording(self, **kwargs)

    def crop(self, tokens_to_remove: int) -> None:
        LinearAttentionLayer.crop(self, tokens_to_remove)
        super().crop(tokens_to_remove)

    def reset(self) -> None:
        LinearAttentionLayer.reset(self)
        super().reset()

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        super().reorder_cache(beam_idx)
        LinearAttentionLayer.reorder_cache(self, beam_idx)


class HybridLayer(_WithRecurrentState, LinearAttentionAndFullAttentionLayer):
    """A layer with recurrent state and full attention."""


class HybridSlidingLayer(_WithRecurrentState, SlidingLayer, LinearAttentionAndSlidingWindowAttentionLayer):
    """A layer with recurrent state and sliding-window attention."""


@torch.compiler.disable(reason="stock attention needs the cache's length on the host: use kvops.hf.generate")
def _between_graphs(method: Any, *args: Any) -> Any:
    """Call `method` outside torch.compile's graph, which breaks here."""
    return method(*args)


class Cache(DynamicCache):
    """A `DynamicCache` that appends in place. Layers without keys and values stay transformers' own.

    Args:
        config: the model's config.
        capacity: tokens to make room for at first; it grows past that.
        kv_dtype: the stored type, such as `torch.int8`.
    """

    def __init__(
        self, config: PreTrainedConfig, *, capacity: int | None = None, kv_dtype: StoredType = None
    ) -> None:
        if not hasattr(config, "get_text_config"):
            raise TypeError(
                f"config is a {type(config).__name__}: expected a model's config, as in model.config"
            )
        kv_dtype = dense_dtype(kv_dtype, "kv_dtype")
        super().__init__(config=config)
        for i, layer in enumerate(self.layers):
            kind, window = type(layer), getattr(layer, "sliding_window", None)
            new_kv = functools.partial(KVCache, capacity=capacity, window=window, dtype=kv_dtype)
            if kind is DynamicLayer:
                self.layers[i] = Layer(new_kv())
            elif kind is DynamicSlidingWindowLayer:
                self.layers[i] = SlidingLayer(new_kv(), layer.sliding_window)
            elif kind is LinearAttentionAndFullAttentionLayer:
                self.layers[i] = HybridLayer(layer.number_of_states, new_kv())
            elif kind is LinearAttentionAndSlidingWindowAttentionLayer:
                self.layers[i] = HybridSlidingLayer(layer.number_of_states, new_kv(), window)

    @property
    def nbytes(self) -> int:
        """Bytes that the kvops layers hold."""
        return sum(kv.nbytes for kv in kv_caches(self))

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        """Make row `i` of every layer a copy of row `beam_idx[i]`, as beam search does at each step."""
        on_host = beam_idx.cpu()  # one wait for the device, not one for each layer
        for layer in self.layers:
            layer.reorder_cache(on_host if isinstance(layer, Layer) else beam_idx)

    def __setstate__(self, state: cache_saving.State) -> None:
        self.__dict__.update(cache_saving.load_cache(state))


def attention_layers(cache: Cache) -> list[Layer]:
    """The cache's layers that hold keys and values in a KVCache."""
    return [layer for layer in cache.layers if isinstance(layer, Layer)]


def kv_caches(cache: Cache) -> list[KVCache]:
    """The attention layers' KVCaches, without applying pending edits."""
    return [layer.kv for layer in attention_layers(cache)]


def cached_length(cache: Cache) -> int | None:
    """The attention layers' length, or None if there are none.

    Recurrent layers are not asked, because their `get_seq_length` may return a tensor on the device.
    """
    return next((layer.get_seq_length() for layer in cache.layers if isinstance(layer, Layer)), None)


def expect_length(cache: Cache, length: int) -> None:
    """Hint that the cache will reach `length` tokens, so that its layers grow in fewer, larger steps."""
    for kv in kv_caches(cache):
        access.expect_length(kv, length)


torch.serialization.add_safe_globals([Cache, Layer, SlidingLayer, HybridLayer, HybridSlidingLayer])
