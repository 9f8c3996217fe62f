"""Replaying a step on its caches: when to warm up, to capture and to replay."""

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
UsesByCache = dict[int, Uses]  # by a cache's place in the list

MAX_GRAPHS = 32  # in one GraphCache, by default; the least recently used is dropped


class CaptureError(RuntimeError):
    """A step that runs eagerly could not be captured. Nothing ran."""


def graphed(fn: Callable[..., Result], caches: Any) -> Callable[..., Any]:
    """`fn(*tensors)`, replayed as a CUDA graph from its second call with each input shape.

    Every call is one real step, and the caches grow as they need to. `fn` may use `append` and `attend`
    of the listed caches, a KVCache's `seq_lens` and a PagedCache's `positions`. It must append a fixed
    number of tokens to a KVCache for each input shape, and is called inside a PagedCache's step.
    Its Python side effects are not replayed. With no GPU it is simply called. If it raises, its appends are
    taken back.
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}: expected a function")
    user_caches = [caches] if hasattr(caches, "__replayable__") else list(caches)
    for i, cache in enumerate(user_caches):
        if not hasattr(cache, "__replayable__"):
            raise TypeError(f"caches[{i}] is a {type(cache).__name__}: expected a KVCache or a PagedCache")
    return functools.partial(GraphCache(), fn, user_caches)


def _as_tuple(result: Any) -> tuple[torch.Tensor, ...]:
    results = result if isinstance(result, tuple) else (result,)
    if not all(isinstance(x, torch.Tensor) for x in results):
        raise TypeError(f"fn returned a {type(result).__name__}: expected a tensor or a tuple of tensors")
    return results


def _stream_and_modes(device: torch.device) -> tuple[Any, ...]:
    """The stream and the torch modes in effect. A graph is valid only for those it was made under."""
    return (
        current_stream(device.index) if device.type == "cuda" else None,
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
    )


class GraphCache:
    """The most recently used graphs.

    A graph keeps neither the function nor the caches alive, and serves any caches that have the same anchors.
    """

    def __init__(self, max_graphs: int | None = None) -> None:
        self._graphs: dict[Any, _Graph] = {}
        self._max_graphs = max_graphs or MAX_GRAPHS

    def knows(self, key: Hashable) -> bool:
        return any(each[0] == key for each in self._graphs)

    def __call__(
        self,
        fn: Callable[..., Result],
        user_caches: Sequence[Any],
        /,
        *inputs: torch.Tensor,
        key: Hashable = None,
    ) -> Any:
        """`fn(*inputs)`, replayed if it can be. All functions given one `key` must launch the same work."""
        for i, x in enumerate(inputs):
            check_tensor(f"inputs[{i}]", x)
        caches: list[Replayable] = [cache.__replayable__() for cache in user_caches]
        if recording.get() is not None or any(cache.capturing() for cache in caches[:1]):
            return fn(*inputs)  # part of a larger graph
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
    record, context = Recording(caches), contextvars.copy_context()  # which nothing has to reset afterwards
    context.run(recording.set, record)
    result = context.run(fn, *inputs)
    _as_tuple(result)
    return result, {caches.index(cache): uses for cache, uses in record.uses.items() if uses}


class _Graph:
    """One input shape: warmed up by a real call, then captured and replayed.

    The warm-up already reads the graph's own inputs, so whatever compiles on first use does so then.
    """

    def __init__(
        self, inputs: Sequence[torch.Tensor], caches: list[Replayable], device: torch.device
    ) -> None:
        with torch.inference_mode(False):  # inference tensors do not count their writes
            self._static_inputs = [torch.empty_like(x, requires_grad=False) for x in inputs]
        self._anchors = [cache.anchor for cache in caches]
        self._device, self._thread = device, threading.get_ident()
        self._uses: UsesByCache | None = None
        self._graph: capture.Captured | None = None

    def is_valid_for(self, caches: list[Replayable]) -> bool:
        same = all(cache.anchor is anchor for cache, anchor in zip(caches, self._anchors, strict=True))
        # A capture cannot set up a thread's cuBLAS, so it needs that thread's own warm-up.
        warm = self._graph is not None or self._thread == threading.get_ident()
        return same and warm and all(caches[i].can_replay(uses) for i, uses in (self._uses or {}).items())

    def __call__(
        self, run: Callable[..., Any], caches: list[Replayable], inputs: Sequence[torch.Tensor]
    ) -> Result:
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
        versions = [version(x) for x in self._static_inputs]
        result, self._uses = run(self._static_inputs)
        self._mutated = [i for i, x in enumerate(self._static_inputs) if version(x) != versions[i]]
        return result

    def _capture(self, run: Callable[..., Any]) -> None:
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
        # What autograd saved is overwritten by each replay, so no gradient may be computed from it.
        # Results are copied out at once, so later graphs may use their memory too.
        static_outputs = tuple(forward_only(non_owning_alias(x.detach()), x) for x in _as_tuple(result))
        self._graph = graph._replace(
            result=static_outputs if isinstance(result, tuple) else static_outputs[0]
        )

    def _replay(self, caches: list[Replayable]) -> Result:
        assert self._graph is not None and self._uses is not None
        for i, uses in self._uses.items():
            caches[i].prepare_replay(uses)
        result = holding(self._graph.replay_lock, _replay_and_clone, self._graph)
        for i, uses in self._uses.items():
            caches[i].commit_replay(uses)
        return result


def _replay_and_clone(graph: capture.Captured) -> Result:
    graph.replay()
    return _clone_result(graph.result)


def _clone_result(result: Result) -> Result:
    return tuple(x.clone() for x in result) if isinstance(result, tuple) else result.clone()
