"""A hybrid model's convolution and recurrent state on the dense cache, which its layers write in place.

A CUDA graph can hold such state if the state never moves. Unlike keys it cannot be truncated, so undoing a
pass needs a checkpoint from before the pass. `bindings.Dense` uses this file.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import Cache, LinearAttentionLayer

from kvops.graphs.graph import GraphCache
from kvops.hf.model.internals import RECURRENT_FLAGS, RECURRENT_TENSORS
from kvops.hf.model.unsupported import Unsupported
from kvops.hf.runner.kept import Kept
from kvops.interrupts import CleanUps
from kvops.torch_internals import copy_all

MAX_KEPT_BYTES = 256 << 20  # a larger state, and its graphs, are not kept after the call


class StateBuffers(NamedTuple):
    """Buffers that hold the state at fixed addresses, and the graphs that were captured on them."""

    tensors: list[torch.Tensor]
    graphs: GraphCache


def recurrent_layers(cache: Cache) -> list[LinearAttentionLayer]:
    """The layers of a transformers cache that hold convolution or recurrent state."""
    return [layer for layer in cache.layers if isinstance(layer, LinearAttentionLayer)]


class RecurrentState:
    """The state tensors of a cache's recurrent layers: checkpoints them, and pins them for graphs."""

    def __init__(self, layers: list[LinearAttentionLayer]) -> None:
        self._layers = layers
        self._state_buffers: list[torch.Tensor] = []
        self._flags: list[Any] = []  # the layers' flags when the state moved to the buffers

    def checkpoint(self) -> Callable[[], None]:
        """Copy the state, and return a function that puts it back as it is now."""
        if self._state_buffers:
            self._copy_to_buffers()
        names = (*RECURRENT_TENSORS, *RECURRENT_FLAGS)
        attributes = [
            {name: _unshared(x) for name, x in vars(layer).items() if name in names} for layer in self._layers
        ]
        tensors = self._tensors()
        copies = list(map(torch.empty_like, tensors))
        copy_all(copies, tensors)

        def restore() -> None:
            for layer, before in zip(self._layers, attributes, strict=True):
                vars(layer).update(before)
            copy_all(tensors, copies)

        return restore

    def move_to_buffers(self, kept: Kept, cleanup_stack: CleanUps) -> GraphCache:
        """Move the state into the buffers that earlier calls' graphs use, and return those graphs."""
        tensors, buffers = self._tensors(), kept.recurrent
        if any(layer.record_past for layer in self._layers):
            raise Unsupported("its recurrent layers record their past")
        if not any(any(layer.has_previous_state.values()) for layer in self._layers):
            raise Unsupported("the model keeps state in its layers")  # the prefill left none in the cache
        if buffers is None or _tensor_specs(buffers.tensors) != _tensor_specs(tensors):
            with torch.inference_mode(False):
                buffers = StateBuffers(list(map(torch.empty_like, tensors)), GraphCache())
            if sum(x.nbytes for x in tensors) <= MAX_KEPT_BYTES:
                kept.recurrent = buffers
        self._state_buffers, self._flags = buffers.tensors, self._current_flags()
        if buffers is kept.recurrent:
            cleanup_stack.at_close(self._leave_buffers)
        self._copy_to_buffers()
        return buffers.graphs

    def _leave_buffers(self) -> None:
        """Give the cache its own copy of the state, since the next call will overwrite the kept buffers."""
        for table, key in self._locations():
            table[key] = table[key].clone()

    def check_in_place(self) -> None:
        """Raises if the state's tensors or flags were replaced: a replay repeats only in-place writes."""
        moved = list(map(id, self._tensors())) != list(map(id, self._state_buffers))
        if moved or self._current_flags() != self._flags:
            raise Unsupported("the model replaces its recurrent state")

    def _copy_to_buffers(self) -> None:
        """Copy any replaced tensor back into its buffer. Beam search replaces them between steps."""
        locations = self._locations()
        if len(locations) != len(self._state_buffers):
            return
        for (table, key), buffer in zip(locations, self._state_buffers, strict=True):
            if table[key] is not buffer and _tensor_specs([table[key]]) == _tensor_specs([buffer]):
                table[key] = buffer.copy_(table[key])

    def _locations(self) -> list[tuple[dict[Any, Any], Any]]:
        """The dict and key under which each state tensor is stored."""
        locations: list[Any] = []
        for layer in self._layers:
            for name in RECURRENT_TENSORS:
                x = vars(layer).get(name)
                locations += [(x, i) for i in x] if isinstance(x, dict) else [(vars(layer), name)]
        return [(table, key) for table, key in locations if table.get(key) is not None]

    def _tensors(self) -> list[torch.Tensor]:
        """Every state tensor of every layer, in a fixed order."""
        return [table[key] for table, key in self._locations()]

    def _current_flags(self) -> list[Any]:
        """A copy of the Python values that the layers branch on, such as `has_previous_state`."""
        return [_unshared(vars(layer).get(name)) for layer in self._layers for name in RECURRENT_FLAGS]


def _unshared(x: Any) -> Any:
    """A layer's attribute, copied if it is a dict, so that later writes to the layer do not reach it."""
    return x.copy() if isinstance(x, dict) else x


def _tensor_specs(tensors: list[torch.Tensor]) -> list[Any]:
    """What a buffer must share with each tensor to take its place."""
    return [(x.shape, x.dtype, x.device) for x in tensors]
