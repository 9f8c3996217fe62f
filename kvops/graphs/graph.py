"""`kvops.graphed` and `GraphCache`: running a step over KV caches as a CUDA graph.

The first call with an input shape runs eagerly, as a warm-up. The second captures a graph and replays it, and
later calls only replay. A cache's *uses* are the notes that it takes while the function runs, such as how
many tokens were appended, from which it updates its host state at each replay (see replay.py).
"""

from __future__ import annotations

import contextvars
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from kvops.graphs import capture
from kvops.graphs.replay import Recording, Replayable, Uses, recording
from kvops.interrupts import holding
from kvops.ops.checks import check_device, check_tensor
from kvops.ops.forward_only import forward_only
from kvops.ops.library import wants_gradient
from kvops.torch_internals import current_stream, non_owning_alias, version

Result = torch.Tensor | tuple[torch.Tensor, ...]
UsesByCache = dict[int, Uses]  # keyed by the cache's index in the list of caches

MAX_GRAPHS = 32  # in one GraphCache, by default; the least recently used is dropped


class CaptureError(RuntimeError):
    """A step works eagerly but could not be captured. None of its launches ran."""


def graphed(fn: Callable[..., Result], caches: Any) -> Callable[..., Any]:
    """Wraps `fn` so that it is replayed as a CUDA graph, from its second call with each input shape.

    Every call is one real step, and the caches grow as they need to. Python side effects of `fn` are not
    replayed. If `fn` raises, its appends are rolled back. With no GPU, `fn` is simply called.

    Args:
        fn: takes tensors of any shapes on the caches' device, and returns a tensor or a tuple of tensors. It
            may use the caches' `append` and `attend`, a KVCache's `seq_lens` and a PagedCache's `positions`.
            For each input shape it must append a fixed number of tokens to a KVCache.
        caches: every `KVCache` or `PagedCache` that `fn` uses: one cache, or an iterable of them.

    Returns:
        A function with the arguments and results of `fn`. With a PagedCache, call it inside `cache.step`.
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}: expected a function")
    user_caches = [caches] if hasattr(caches, "__replayable__") else list(caches)
    for i, cache in enumerate(user_caches):
        if not hasattr(cache, "__replayable__"):
            raise TypeError(f"caches[{i}] is a {type(cache).__name__}: expected a KVCache or a PagedCache")
    return functools.partial(GraphCache(), fn, user_caches)


def _as_tuple(result: Any) -> tuple[torch.Tensor, ...]:
    """A graphed function's result as a tuple of tensors. Raises a TypeError for any other kind of result."""
    results = result if isinstance(result, tuple) else (result,)
    if not all(isinstance(x, torch.Tensor) for x in results):
        raise TypeError(f"fn returned a {type(result).__name__}: expected a tensor or a tuple of tensors")
    return results


def _stream_and_modes(device: torch.device) -> tuple[Any, ...]:
    """The current stream, and the grad, inference and autocast modes: part of a graph's key."""
    return (
        current_stream(device.index) if device.type == "cuda" else None,
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
    )


class GraphCache:
    """An LRU cache of CUDA graphs, keyed by input shapes and dtypes, the caches' state and torch's modes.

    A graph keeps neither the function nor the KV caches alive. It can be replayed for any caches that have
    the same anchors, the objects that own the addresses in the graph.
    """

    def __init__(self, max_graphs: int | None = None) -> None:
        self._graphs: dict[Any, _Graph] = {}
        self._max_graphs = max_graphs or MAX_GRAPHS

    def knows(self, key: Hashable) -> bool:
        """Whether a call with this `key` has been warmed up or captured, for any input shape."""
        return any(each[0] == key for each in self._graphs)

    def captured_shapes(self, key: Hashable) -> set[torch.Size]:
        """The shapes of the first input for which calls with this `key` have a graph."""
        return {each[1][0] for each, graph in self._graphs.items() if each[0] == key and graph.is_captured}

    def __call__(
        self,
        fn: Callable[..., Result],
        user_caches: Sequence[Any],
        /,
        *inputs: torch.Tensor,
        key: Hashable = None,
    ) -> Any:
        """Runs `fn(*inputs)`, as a graph replay where possible, and rolls the caches back if it raises.

        All functions that are given the same `key` must launch the same work.
        """
        for i, x in enumerate(inputs):
            check_tensor(f"inputs[{i}]", x)
        caches: list[Replayable] = [cache.__replayable__() for cache in user_caches]
        if recording.get() is not None or any(cache.capturing() for cache in caches[:1]):
            return fn(*inputs)  # already inside another graphed function or capture
        rollback_points = [cache.checkpoint() for cache in caches]
        try:
            return self._step(fn, caches, inputs, key)
        except BaseException:
            for cache, rollback_point in zip(caches, rollback_points, strict=True):
                cache.roll_back(rollback_point)
            raise

    def _step(
        self,
        fn: Callable[..., Result],
        caches: list[Replayable],
        inputs: Sequence[torch.Tensor],
        key: Hashable,
    ) -> Result:
        """Finds or makes the `_Graph` for these inputs and calls it, or else runs `fn` eagerly."""
        run = functools.partial(_run_and_record, fn, caches)
        devices = {cache.device for cache in caches if cache.device} or {x.device for x in inputs}
        if len(devices) != 1 or not capture.supported(device := devices.pop()):
            return run(inputs)[0]
        for i, x in enumerate(inputs):
            check_device(f"inputs[{i}]", x, device)

        if wants_gradient(inputs):  # a replay could not link its results to the inputs in autograd
            return run(inputs)[0]

        variants = [cache.variant() for cache in caches]
        key = (key, *((x.shape, x.dtype) for x in inputs), *variants, _stream_and_modes(device))
        graph = self._graphs.pop(key, None)
        if graph is None or not graph.is_valid_for(caches):
            graph = _Graph(inputs, caches, device)
        result = graph(run, caches, inputs)
        self._graphs[key] = graph
        if len(self._graphs) > self._max_graphs:
            del self._graphs[next(iter(self._graphs))]
        return result


def _run_and_record(
    fn: Callable[..., Result], caches: list[Replayable], inputs: Sequence[torch.Tensor]
) -> tuple[Result, UsesByCache]:
    """Calls `fn(*inputs)` under a new `Recording`. Returns the result, and the uses that each cache noted."""
    record, context = Recording(caches), contextvars.copy_context()  # a copy, so nothing needs resetting
    context.run(recording.set, record)
    result = context.run(fn, *inputs)
    _as_tuple(result)
    return result, {caches.index(cache): uses for cache, uses in record.uses.items() if uses}


class _Graph:
    """The graph for one input shape: warmed up by the first call, captured by the second, then replayed.

    Each call copies its inputs into static buffers. The warm-up reads those buffers too, so whatever compiles
    on first use does so before the capture.
    """

    def __init__(
        self, inputs: Sequence[torch.Tensor], caches: list[Replayable], device: torch.device
    ) -> None:
        with torch.inference_mode(False):  # inference tensors have no version counter, which `_warm_up` reads
            self._static_inputs = [torch.empty_like(x, requires_grad=False) for x in inputs]
        self._anchors = [cache.anchor for cache in caches]
        self._device, self._thread = device, threading.get_ident()
        self._uses: UsesByCache | None = None
        self._graph: capture.Captured | None = None

    @property
    def is_captured(self) -> bool:
        return self._graph is not None

    def is_valid_for(self, caches: list[Replayable]) -> bool:
        """Whether this graph can take the next step on `caches`. If not, the caller warms up a new one."""
        same = all(cache.anchor is anchor for cache, anchor in zip(caches, self._anchors, strict=True))
        # A thread's cuBLAS handle cannot be created during a capture, so the same thread must have warmed up.
        warm = self._graph is not None or self._thread == threading.get_ident()
        return same and warm and all(caches[i].can_replay(uses) for i, uses in (self._uses or {}).items())

    def __call__(
        self, run: Callable[..., Any], caches: list[Replayable], inputs: Sequence[torch.Tensor]
    ) -> Result:
        """Takes one step, by warm-up, capture or replay. Inputs that the step mutates are copied back."""
        for static_input, x in zip(self._static_inputs, inputs, strict=True):
            static_input.copy_(x)
        if self._uses is None:
            result = _clone_result(self._warm_up(run))
        else:
            if self._graph is None:
                self._capture(run)
            result = self._replay(caches)
        for i in self._mutated:
            inputs[i].copy_(self._static_inputs[i].detach())
        return result

    def _warm_up(self, run: Callable[..., Any]) -> Result:
        """Runs the step eagerly, and notes how it uses the caches and which inputs it mutates."""
        versions = [version(x) for x in self._static_inputs]
        result, self._uses = run(self._static_inputs)
        self._mutated = [i for i, x in enumerate(self._static_inputs) if version(x) != versions[i]]
        return result

    def _capture(self, run: Callable[..., Any]) -> None:
        """Captures the step, and checks that it used the caches exactly as the warm-up did."""
        try:
            graph = capture.capture(lambda: run(self._static_inputs), self._device)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise CaptureError(f"the step cannot be captured in a CUDA graph: {error}") from error
        result, uses = graph.result
        if uses != self._uses:
            raise CaptureError(
                "fn appended other numbers of tokens, or used other layers, "
                "than in its first call with these shapes"
            )
        # `forward_only`: each replay overwrites what autograd saved, so a backward pass must raise.
        # `non_owning_alias`: results are cloned right after a replay, so later graphs may reuse their memory.
        static_outputs = tuple(forward_only(non_owning_alias(x.detach()), x) for x in _as_tuple(result))
        self._graph = graph._replace(
            result=static_outputs if isinstance(result, tuple) else static_outputs[0]
        )

    def _replay(self, caches: list[Replayable]) -> Result:
        """Lets the caches make room, replays the graph, and then advances the caches' host state."""
        assert self._graph is not None and self._uses is not None
        for i, uses in self._uses.items():
            caches[i].prepare_replay(uses)
        result = holding(self._graph.replay_lock, _replay_and_clone, self._graph)
        for i, uses in self._uses.items():
            caches[i].commit_replay(uses)
        return result


def _replay_and_clone(graph: capture.Captured) -> Result:
    """Replays the graph, and clones its static outputs before another replay can overwrite them."""
    graph.replay()
    return _clone_result(graph.result)


def _clone_result(result: Result) -> Result:
    return tuple(x.clone() for x in result) if isinstance(result, tuple) else result.clone()
