"""Capture and replay of a decode step."""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from kvops.cache.history import History
from kvops.cache.kv_cache import KVCache
from kvops.cache.step import StepRecord, active_step
from kvops.devices import backend
from kvops.memory import virtual_memory
from kvops.ops.checks import check_device, check_tensor
from kvops.ops.forward_only import forward_only
from kvops.ops.library import wants_gradient
from kvops.torch_internals import abandon_capture, current_stream, version

Result = torch.Tensor | tuple[torch.Tensor, ...]
Appends = dict[int, list[int]]  # their sizes, by a cache's place in the list

MAX_GRAPHS = 32  # for one function; the least recently used is dropped


class CaptureError(RuntimeError):
    """A step that runs eagerly could not be captured. Nothing ran."""


def graphed(fn: Callable[..., Result], caches: KVCache | Iterable[KVCache]) -> Callable[..., Any]:
    """`fn(*tensors)`, replayed as a CUDA graph from its second call with each input shape.

    Every call is one real step, and the caches grow as they need to. `fn` may use `append`, `attend`
    and `seq_lens` of the listed caches, and must append a fixed number of tokens for each input
    shape. Its Python side effects are not replayed. With no GPU it is simply called.
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}: expected a function")
    listed = [caches] if isinstance(caches, KVCache) else list(caches)
    for i, cache in enumerate(listed):
        if not isinstance(cache, KVCache):
            raise TypeError(f"caches[{i}] is a {type(cache).__name__}: expected a kvops.KVCache")
    return functools.partial(Graphed(), fn, listed)


def _as_tuple(result: Any) -> tuple[torch.Tensor, ...]:
    results = result if isinstance(result, tuple) else (result,)
    if not all(isinstance(x, torch.Tensor) for x in results):
        raise TypeError(f"fn returned a {type(result).__name__}: expected a tensor or a tuple of tensors")
    return results


def circumstances(device: torch.device) -> tuple[Any, ...]:
    """What a graph is made for, beside its inputs' shapes."""
    return (
        current_stream(device.index) if device.type == "cuda" else None,
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
    )


class Graphed:
    """One function's graphs. They hold neither it nor the caches, and serve any with the same descriptors."""

    def __init__(self) -> None:
        self._steps: dict[Any, _Step] = {}

    def __call__(self, fn: Callable[..., Result], caches: list[KVCache], /, *inputs: torch.Tensor) -> Any:
        for i, x in enumerate(inputs):
            check_tensor(f"inputs[{i}]", x)
        if active_step.get() is not None or any(cache._history.capturing() for cache in caches[:1]):
            return fn(*inputs)  # part of a larger step
        run = functools.partial(_run, fn, caches)
        histories = [cache._history for cache in caches]
        devices = {each.storage.format.device for each in histories if each.storage}
        devices = devices or {x.device for x in inputs}
        if len(devices) != 1 or backend(device := devices.pop()) != "triton":
            return run(inputs)[0]
        for i, x in enumerate(inputs):
            check_device(f"inputs[{i}]", x, device)

        if wants_gradient(inputs):  # a replay could not tie its results to them
            return run(inputs)[0]

        key = (*((x.shape, x.dtype) for x in inputs), circumstances(device))
        step = self._steps.pop(key, None)
        if step is None or not step.serves(histories):
            step = _Step(inputs, histories, device)
        result = step(run, histories, inputs)
        self._steps[key] = step
        if len(self._steps) > MAX_GRAPHS:
            del self._steps[next(iter(self._steps))]
        return result


def _run(
    fn: Callable[..., Result], caches: list[KVCache], inputs: Sequence[torch.Tensor]
) -> tuple[Result, Appends]:
    record = StepRecord(caches)
    token = active_step.set(record)
    try:
        result = fn(*inputs)
    finally:
        active_step.reset(token)
    _as_tuple(result)
    return result, {caches.index(cache): sizes for cache, sizes in record.appends.items() if sizes}


def _descriptors(histories: list[History]) -> list[torch.Tensor | None]:
    return [each.storage.descriptor if each.storage else None for each in histories]


class _Step:
    """One input shape: warmed up by a real call, then captured and replayed.

    The warm-up already reads the graph's own inputs, so whatever compiles on first use does so then.
    """

    def __init__(
        self, inputs: Sequence[torch.Tensor], histories: list[History], device: torch.device
    ) -> None:
        with torch.inference_mode(False):  # inference tensors do not count their writes
            self._inputs = [torch.empty_like(x, requires_grad=False) for x in inputs]
        # The graph holds descriptors' addresses. Holding the descriptors keeps those from being reused.
        self._descriptors = _descriptors(histories)
        self._device, self._thread = device, threading.get_ident()
        self._appends: Appends | None = None
        self._graph: torch.cuda.CUDAGraph | None = None

    def serves(self, histories: list[History]) -> bool:
        same = all(now is then for now, then in zip(_descriptors(histories), self._descriptors, strict=True))
        # A capture cannot set up a thread's cuBLAS, so it needs that thread's own warm-up.
        warm = self._graph is not None or self._thread == threading.get_ident()
        return same and warm and not any(histories[i].fresh for i in self._appends or ())

    def __call__(
        self, run: Callable[..., Any], histories: list[History], inputs: Sequence[torch.Tensor]
    ) -> Result:
        for own, x in zip(self._inputs, inputs, strict=True):
            own.copy_(x)
        if self._appends is None:
            result = _copied(self._warm_up(run))
        else:
            if self._graph is None:
                self._capture(run)
            result = self._replay(histories)
        for i in self._mutated:
            inputs[i].copy_(self._inputs[i].detach())
        return result

    def _warm_up(self, run: Callable[..., Any]) -> Result:
        versions = [version(x) for x in self._inputs]
        result, self._appends = run(self._inputs)
        self._mutated = [i for i, x in enumerate(self._inputs) if version(x) != versions[i]]
        return result

    def _capture(self, run: Callable[..., Any]) -> None:
        graph = torch.cuda.CUDAGraph()
        try:
            with _capturing(graph, self._device) as self._lane:
                result, appends = run(self._inputs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise CaptureError(f"the step cannot be captured in a CUDA graph: {error}") from error
        if appends != self._appends:
            raise CaptureError("fn appended other numbers of tokens than in its first call with these shapes")
        # What autograd saved is overwritten by each replay, so no gradient may be computed from it.
        sealed = tuple(forward_only(x.detach(), x) for x in _as_tuple(result))
        self._graph, self._result = graph, sealed if isinstance(result, tuple) else sealed[0]

    def _replay(self, histories: list[History]) -> Result:
        assert self._graph is not None and self._appends is not None
        for i, sizes in self._appends.items():
            histories[i].make_room(sizes)
        with self._lane.turn:
            self._graph.replay()
            for i, sizes in self._appends.items():
                histories[i].appended(sizes)
            return _copied(self._result)


def _copied(result: Result) -> Result:
    return tuple(x.clone() for x in result) if isinstance(result, tuple) else result.clone()


class _Lane:
    """A stream to capture on and a memory pool, for the graphs that are replayed on one stream.

    They run one after another and their results are copied out at once, so they can share scratch,
    and a graph that is dropped leaves no memory stranded in a pool of its own.
    """

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.turn = threading.Lock()  # from a replay until its results are copied out
        self.latest: torch.cuda.CUDAGraph | None = None  # keeps the pool alive; never replayed from here


# Lanes last: cuBLAS's workspace lies in a lane's pool, and every graph captured on its stream points to it.
_lanes: dict[tuple[int, int], _Lane] = {}


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, device: torch.device) -> Iterator[_Lane]:
    """`torch.cuda.graph`, without its wait for the device and its emptying of the allocator's cache."""
    with torch.cuda.device(device), virtual_memory.capture_lock, _no_collection():
        key = device.index, current_stream(device.index)
        lane = _lanes.pop(key, None) or _Lane()
        pool = torch.cuda.graph_pool_handle() if lane.latest is None else lane.latest.pool()
        # Weights that autocast cached are freed when its block ends, and a graph would keep their addresses.
        autocast = torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False)
        with torch.cuda.stream(lane.stream), autocast:
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                yield lane
                graph.capture_end()
            except BaseException:
                abandon_capture(graph, device.index, pool)
                raise
        lane.latest, _lanes[key] = graph, lane
    virtual_memory.release_abandoned()


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """The garbage collector might destroy another graph, which spoils a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
