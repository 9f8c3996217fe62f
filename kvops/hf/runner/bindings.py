"""Bindings adapt each kind of cache to the `Runner`: they build a pass's inputs, and can undo the pass."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

import torch
from transformers import DynamicCache, PreTrainedModel

from kvops.cache.access import storage_of
from kvops.cache.storage import Storage
from kvops.graphs.graph import GraphCache
from kvops.hf.cache import Cache, attention_layers, cached_length
from kvops.hf.layers.masks import Padding, padding_of
from kvops.hf.layers.placeholders import KeyCount, PaddingMask
from kvops.hf.model import facts
from kvops.hf.model.internals import CACHE_KEY, forward_takes, per_token
from kvops.hf.model.unsupported import Unsupported
from kvops.hf.runner import kept
from kvops.hf.runner.cache_views import DenseView, PagedView
from kvops.hf.runner.recurrent import RecurrentState, recurrent_layers
from kvops.interrupts import CleanUps
from kvops.paged.engine_cache import EngineCache

Inputs = dict[str, Any]

REPLACES_CACHE = "the model replaces its cache"
SEQ_STARTS = "seq_starts"  # an input of the graph, which the model never sees
# Models with layers that share keys set "shared_layers" anew in every pass.
_CACHE_ATTRIBUTES = {*vars(DynamicCache()), "shared_layers"}


class Binding(Protocol):
    """What a `Runner` needs of a cache. `Dense` and `Pages` implement it, and inherit these defaults."""

    stock_can_read: bool  # whether the user's own model can take over on this cache
    formats: Hashable = None  # the cache's storage formats, for a graph's key, if they can vary
    graphs: GraphCache  # the graphs that are kept after the call
    padding_matters: bool  # whether attention's output at padding can reach later tokens

    def begin(self, inputs: Inputs) -> Callable[[], None]:
        """Called before each pass. Returns a function that undoes the pass, even if only part of it ran."""
        return lambda: None

    def eager_inputs(self, inputs: Inputs) -> Inputs:
        """The model's keyword arguments for a pass that is not replayed."""
        return inputs

    def graph_inputs(self, inputs: Inputs, *, stock_code: bool) -> tuple[list[Any], Inputs]:
        """The caches that a graph uses, and the inputs that do not grow with the history.

        `stock_code` is whether the model contains only library code.
        """

    def model_inputs(self, graph_inputs: Inputs, *, compiled: bool) -> Inputs:
        """The model's keyword arguments inside the graph, built from what `graph_inputs` returned."""

    def check_step(self) -> None:
        """Called after a step ran in Python. Raises `Unsupported` if a replay could not repeat the step."""
        return None


class Dense(Binding):
    """The binding of a `kvops.hf.Cache`, whose rows all have the same length.

    From the first step to the call's end, the cache's layers use descriptors that are kept for the model. A
    graph knows a cache only by its descriptors, so graphs from earlier calls work on this cache too.
    """

    stock_can_read = True

    def __init__(
        self, model: PreTrainedModel, cache: Cache, cleanup_stack: CleanUps, *, always_padded: bool
    ) -> None:
        self._kept, self._cleanup_stack = kept.borrow(model, cleanup_stack), cleanup_stack
        self.graphs = self._kept.graphs
        self._model, self._cache, self._always_padded = model, cache, always_padded
        self._layers = attention_layers(cache)
        self._recurrent = RecurrentState(recurrent_layers(cache))
        self.padding_matters = bool(recurrent_layers(cache))
        # The first input shapes seen for each number of query tokens.
        self._input_shapes: dict[int, list[Any]] = {}
        # Read from the first step's mask. Later steps only append ones to that mask.
        self._padding: Padding | None = None
        self._masked, self._with_holes = False, list[Storage]()
        cleanup_stack.at_close(self.forget_padding)

    def begin(self, inputs: Inputs) -> Callable[[], None]:
        """Note the cache's lengths and recurrent state, and return a function that restores them."""
        before = [(layer, kv := layer.settled(), kv.length) for layer in self._layers]
        # A short prompt runs on a staging DynamicCache (see decoding/rows.py). Its layers replace their
        # tensors instead of writing to them, so restoring their attributes undoes the pass.
        given: Any = inputs.get(CACHE_KEY)
        staged = [(layer, dict(vars(layer))) for layer in given.layers] if type(given) is DynamicCache else []

        restore_recurrent = self._recurrent.checkpoint()

        def roll_back() -> None:
            restore_recurrent()
            for layer, kv, length in before:
                layer.restore(kv, length)
            for layer, state in staged:
                vars(layer).update(state)

        return roll_back

    def graph_inputs(self, inputs: Inputs, *, stock_code: bool) -> tuple[list[Any], Inputs]:
        """Check that a step can be replayed, and swap its growing mask for each row's count of padding.

        The call's first step also moves the cache to the addresses that kept graphs read.
        """
        inputs, queries, length = dict(inputs), _token_input(inputs).shape[1], cached_length(self._cache)
        if inputs.pop(CACHE_KEY, None) is not self._cache:
            raise Unsupported(REPLACES_CACHE)
        if stock_code:  # transformers 5.17 passes M-RoPE's token types at full length; no step reads them
            inputs |= {
                name: x[..., -queries:] for name, x in per_token(inputs).items() if x.shape[-1] > queries
            }
        elif any(not name.startswith("_") for name in vars(self._cache).keys() - _CACHE_ATTRIBUTES):
            raise Unsupported("the model keeps state of its own on its cache")  # a CacheView would lack it
        mask = inputs.pop("attention_mask", None)
        if mask is not None and length is not None and mask.shape[1:] != (length + queries,):
            raise Unsupported("the attention mask does not match the cached tokens")
        if not self._input_shapes:
            self._move_to_kept_addresses()
            # Given no mask, BART and similar models build one as long as the history.
            takes_mask = stock_code and bool(self._layers) and forward_takes(self._model, "attention_mask")
            self._masked = self._always_padded or takes_mask
        if self._padding is None:
            self._padding = self._read_padding(mask, _token_input(inputs))
            self._masked |= mask is not None
        shapes = [(name, x.shape) for name, x in inputs.items() if isinstance(x, torch.Tensor)]
        if shapes != self._input_shapes.setdefault(queries, shapes):
            raise Unsupported("the model's inputs change shape from step to step")
        self._recurrent.check_in_place()
        kvs = [layer.kv for layer in self._layers]
        if self._padding.holes is not None and any(x and x.mask is None for x in map(storage_of, kvs)):
            raise Unsupported("a layer of the cache was replaced")
        # Whether there is a mask is one more constant of the graph.
        inputs |= {"attention_mask": self._masked, SEQ_STARTS: self._padding.seq_starts}
        return kvs, inputs

    def model_inputs(self, graph_inputs: Inputs, *, compiled: bool) -> Inputs:
        """Give the model a view of the cache, and a placeholder for the mask that `graph_inputs` took out."""
        inputs = dict(graph_inputs)
        inputs[CACHE_KEY] = DenseView(self._cache.layers, KeyCount(inputs.pop(SEQ_STARTS), compiled))
        if inputs.pop("attention_mask"):
            tokens = _token_input(inputs)
            mask = tokens.new_empty((len(tokens), 1), dtype=torch.int64)  # nothing reads it
            inputs["attention_mask"] = mask if compiled else mask.as_subclass(PaddingMask)
        return inputs

    def check_step(self) -> None:
        self._recurrent.check_in_place()

    def forget_padding(self) -> None:
        """Make the next step read its padding again, because its mask may be unrelated to the last one."""
        for storage in self._with_holes:
            storage.set_mask(None)
        self._padding, self._with_holes = None, []

    def _move_to_kept_addresses(self) -> None:
        """Move the cache's descriptors and recurrent state to the addresses that kept graphs read."""
        if recurrent_layers(self._cache):
            self.graphs = self._recurrent.move_to_buffers(self._kept, self._cleanup_stack)
        storages = [storage_of(layer.kv) for layer in self._layers]
        self.formats = tuple(storage and storage.format for storage in storages)
        for i, storage in enumerate(storages):
            if storage is None:
                continue
            key = i, storage.format
            if (descriptor := self._kept.descriptors.get(key)) is None:
                with torch.inference_mode(False):
                    descriptor = self._kept.descriptors[key] = torch.empty_like(storage.descriptor)
            self._cleanup_stack.at_close(storage.use_descriptor, storage.descriptor)
            storage.use_descriptor(descriptor)

    def _read_padding(self, mask: torch.Tensor | None, tokens: torch.Tensor) -> Padding:
        """Find the left padding in `mask`, [batch, keys], and give the layers any holes in the mask."""
        starts, holes = Padding() if mask is None else padding_of(mask)
        if starts is None and self._always_padded:
            starts = tokens.new_zeros(len(tokens), dtype=torch.int64)
        for storage in (storage_of(layer.kv) for layer in self._layers):
            if storage is not None and holes is not None:
                self._with_holes.append(storage)
                storage.set_mask(holes)
        return Padding(starts, holes)


def _token_input(inputs: Inputs) -> torch.Tensor:
    """A pass's `input_ids`, [batch, tokens], or else its `inputs_embeds`, [batch, tokens, hidden]."""
    return inputs["inputs_embeds" if inputs.get("input_ids") is None else "input_ids"]


class Pages(Binding):
    """The binding of a `PagedCache`, for passes that run inside `cache.step`.

    All sequences' tokens are packed into one row, [1, tokens], and the cache supplies their positions.
    `cache.step` checks each pass, and undoes one that raises, so this binding does neither.
    """

    stock_can_read = padding_matters = False

    def __init__(self, model: PreTrainedModel, cache: EngineCache, graphs: GraphCache) -> None:
        self._cache, self._layers, self.graphs = cache, DynamicCache(config=model.config).layers, graphs
        self._chunked = facts.is_chunked(model)
        self._with_offsets = facts.query_scaling_threshold(model) is not None

    def eager_inputs(self, inputs: Inputs) -> Inputs:
        return self.model_inputs(inputs, compiled=False)

    def graph_inputs(self, inputs: Inputs, *, stock_code: bool) -> tuple[list[Any], Inputs]:
        return [self._cache], inputs

    def model_inputs(self, graph_inputs: Inputs, *, compiled: bool) -> Inputs:
        """Add a view of the paged cache, and the packed tokens' positions, to the model's inputs."""
        positions, offsets = self._cache.positions, None
        if self._with_offsets:  # Llama 4 adds the cache's length to arange(tokens): make that the positions
            offsets = positions - torch.arange(len(positions), device=positions.device)
        view = PagedView(self._layers, KeyCount(None, compiled, self._chunked), self._cache, offsets)
        return {CACHE_KEY: view, "position_ids": positions[None], "use_cache": True} | graph_inputs
