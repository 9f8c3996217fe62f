"""Capture and replay of a decode step."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from kvops.cache import virtual_memory
from kvops.cache.kv_cache import KVCache
from kvops.cache.step import StepRecord, active_step
from kvops.devices import backend
from kvops.ops.checks import check_device, check_tensor
from kvops.ops.forward_only import forward_only
from kvops.torch_internals import abandon_capture, current_stream, version

Result = torch.Tensor | tuple[torch.Tensor, ...]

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
    return _Graphed(fn, listed)


def _as_tuple(result: Any) -> tuple[torch.Tensor, ...]:
    results = result if isinstance(result, tuple) else (result,)
    if not all(isinstance(x, torch.Tensor) for x in results):
        raise TypeError(f"fn returned a {type(result).__name__}: expected a tensor or a tuple of tensors")
    return results


class _Graphed:
    def __init__(self, fn: Callable[..., Result], caches: list[KVCache]) -> None:
        self._fn, self._caches = fn, caches
        self._steps: dict[Any, _Step] = {}

    def __call__(self, *inputs: torch.Tensor) -> Result:
        for i, x in enumerate(inputs):
            check_tensor(f"inputs[{i}]", x)
        if active_step.get() is not None or any(cache._history.capturing() for cache in self._caches[:1]):
            return self._fn(*inputs)  # part of a larger step
        storages = self._storages()
        devices = {storage.format.device for storage in storages if storage} or {x.device for x in inputs}
        if len(devices) != 1 or backend(device := devices.pop()) != "triton":
            return self._run(inputs)[0]
        for i, x in enumerate(inputs):
            check_device(f"inputs[{i}]", x, device)

        key = (
            *((x.shape, x.dtype, x.requires_grad) for x in inputs),
            (threading.get_ident(), device, current_stream(device.index), torch.is_grad_enabled()),
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        )
        step = self._steps.pop(key, None)
        if step is None or not step.serves(storages):
            result, record = self._run(inputs)
            step = _Step(self._storages(), record, _as_tuple(result))
        else:
            if step.graph is None:
                step.capture(self._run, inputs, device)
            result = step.replay(inputs)
        self._steps[key] = step
        if len(self._steps) > MAX_GRAPHS:
            del self._steps[next(iter(self._steps))]
        return result

    def _storages(self) -> list[Any]:
        return [cache._history.storage for cache in self._caches]

    def _run(self, inputs: Sequence[torch.Tensor]) -> tuple[Result, StepRecord]:
        record = StepRecord(self._caches)
        token = active_step.set(record)
        try:
            result = self._fn(*inputs)
        finally:
            active_step.reset(token)
        _as_tuple(result)
        return result, record


class _Step:
    """One input shape: warmed up by a real call, then captured."""

    def __init__(self, storages: list[Any], warm_up: StepRecord, results: Sequence[torch.Tensor]) -> None:
        # The graph holds descriptors' addresses. Holding the descriptors keeps those from being reused.
        self._descriptors = [storage and storage.descriptor for storage in storages]
        self._appends = _appends(warm_up)
        self._tracked = [x.requires_grad for x in results]
        self.graph: torch.cuda.CUDAGraph | None = None

    def serves(self, storages: list[Any]) -> bool:
        same = all(
            (now and now.descriptor) is then for now, then in zip(storages, self._descriptors, strict=True)
        )
        return same and not any(history.fresh for history, _ in self._appends)

    def capture(self, run: Callable[..., Any], inputs: Sequence[torch.Tensor], device: torch.device) -> None:
        with torch.inference_mode(False), torch.no_grad():
            self._inputs = [x.clone() for x in inputs]
        versions = [version(x) for x in self._inputs]
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.no_grad(), _capturing(graph, device):
                self._result, record = run(self._inputs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise CaptureError(f"the step cannot be captured in a CUDA graph: {error}") from error
        if _appends(record) != self._appends:
            raise CaptureError(
                "fn appended other numbers of tokens than in its first call with these input shapes"
            )
        self._mutated = [i for i, x in enumerate(self._inputs) if version(x) != versions[i]]
        self.graph = graph

    def replay(self, inputs: Sequence[torch.Tensor]) -> Result:
        assert self.graph is not None
        for history, appends in self._appends:
            if history.device_leads:
                history.catch_up()
            history.make_room(appends)
        with torch.no_grad():
            for static, x in zip(self._inputs, inputs, strict=True):
                static.copy_(x)
            self.graph.replay()
            for history, appends in self._appends:
                history.length += sum(appends)
            for i in self._mutated:
                inputs[i].copy_(self._inputs[i])
            results = [x.clone() for x in _as_tuple(self._result)]
        for i, tracked in enumerate(self._tracked):
            if tracked:  # the stand-in leaf is for whatever parameters fn uses
                results[i] = forward_only(results[i], results[i].new_empty(0).requires_grad_(), *inputs)
        return tuple(results) if isinstance(self._result, tuple) else results[0]


def _appends(record: StepRecord) -> list[tuple[Any, list[int]]]:
    return [(cache._history, appends) for cache, appends in record.appends.items() if appends]


class _Lane:
    """A stream to capture on and a memory pool, for the graphs that one thread replays on one stream.

    They run one after another and their results are copied out at once, so they can share scratch,
    and a graph that is dropped leaves no memory stranded in a pool of its own.
    """

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.latest: torch.cuda.CUDAGraph | None = None  # keeps the pool alive; never replayed from here


_local = threading.local()


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, device: torch.device) -> Iterator[None]:
    """`torch.cuda.graph`, without its wait for the device and its emptying of the allocator's cache."""
    with torch.cuda.device(device), virtual_memory.capture_lock, _no_collection():
        lanes, key = _local.__dict__, f"{device.index}:{current_stream(device.index)}"
        lane = lanes.pop(key, None) or _Lane()
        pool = torch.cuda.graph_pool_handle() if lane.latest is None else lane.latest.pool()
        # Weights that autocast cached are freed when its block ends, and a graph would keep their addresses.
        autocast = torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False)
        with torch.cuda.stream(lane.stream), autocast:
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                yield
                graph.capture_end()
            except BaseException:
                abandon_capture(graph, device.index, pool)
                raise
        lane.latest, lanes[key] = graph, lane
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
