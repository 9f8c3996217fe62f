"""Capturing a function's launches as a CUDA graph, for graph.py. Nothing here knows of KV caches."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kvops.devices import backend
from kvops.interrupts import finishing, holding
from kvops.memory import driver, driver_memory, virtual_memory
from kvops.torch_internals import abandon_capture, current_stream


class Captured(NamedTuple):
    """A captured CUDA graph."""

    result: Any  # what the function returned; each replay overwrites its tensors
    replay: Callable[[], None]
    # Held from a replay until its results are copied out, since graphs share a memory pool.
    replay_lock: threading.Lock


def supported(device: torch.device) -> bool:
    """Whether graphs can be captured on `device`: only on a GPU that runs the Triton kernels."""
    return backend(device) == "triton"


def capture(fn: Callable[[], Any], device: torch.device) -> Captured:
    """Captures `fn()` as a CUDA graph. Its Python runs, but its launches are only recorded."""
    captured = holding(virtual_memory.capture_lock, _capture, fn, device)
    virtual_memory.release_abandoned()
    return captured


def _capture(fn: Callable[[], Any], device: torch.device) -> Captured:
    """Captures with the current stream's recorder. If memory runs out, empties torch's cache and retries."""
    with torch.cuda.device(device):
        driver_memory.make_room(device)  # it also gives a new thread the context that a new stream needs
        key = device.index, current_stream(device.index)
        if key not in _recorders:
            _recorders[key] = _Recorder(device)
        try:
            captured = _recorders[key].capture(fn)
        except torch.OutOfMemoryError:
            captured = None  # leaving this block frees what `fn` had allocated
        if captured is None:
            virtual_memory.empty_torch_cache()  # torch could not free its idle blocks during the capture
            captured = _recorders[key].capture(fn)
    return captured


class _Recorder:
    """A capture stream and a memory pool, shared by all the graphs that are replayed on one stream.

    Those graphs run one after another and their results are copied out at once, so they can share scratch
    memory, and a graph that is dropped strands no memory in a pool of its own.
    """

    def __init__(self, device: torch.device) -> None:
        # cuBLAS keeps a workspace for each stream. On a stream that other code uses too, the workspace would
        # lie outside the pool, and could be freed while graphs still point to it.
        self._device, self._stream = device, _unshared_stream(device)
        self._replay_lock = threading.Lock()
        self._latest_graph: torch.cuda.CUDAGraph | None = (
            None  # keeps the pool alive; never replayed from here
        )

    def capture(self, fn: Callable[[], Any]) -> Captured:
        """Captures `fn()` as `torch.cuda.graph` would, but with no device sync and no `empty_cache`."""
        graph = torch.cuda.CUDAGraph()
        pool = torch.cuda.graph_pool_handle() if self._latest_graph is None else self._latest_graph.pool()
        stream, gc_was_enabled = torch.cuda.current_stream(), gc.isenabled()
        with finishing(lambda: _restore_stream_and_gc(stream, gc_was_enabled)):
            gc.disable()  # a collection might destroy another graph, which invalidates this capture
            torch.cuda.set_stream(self._stream)
            try:
                graph.capture_begin(pool, capture_error_mode="thread_local")
                result = without_autocast_cache(self._device)(fn)()
                graph.capture_end()
            except BaseException:
                abandon_capture(graph, self._device.index, pool)
                # Start a new pool next time: torch may think that this one is still recording.
                self._latest_graph = None
                raise
        self._latest_graph = graph
        return Captured(result, graph.replay, self._replay_lock)


_recorders: dict[tuple[int, int], _Recorder] = {}  # by device and replaying stream


def _unshared_stream(device: torch.device) -> torch.cuda.Stream:
    """A private stream that is never destroyed. `torch.cuda.Stream` hands out the same 32 in turn."""
    if virtual_memory.granule(device) is None:  # the driver's bindings may be missing
        return torch.cuda.Stream(device)
    with torch.cuda.device(device):
        stream = driver.call("cuStreamCreate", int(driver.bindings().CUstream_flags.CU_STREAM_NON_BLOCKING))
    return torch.cuda.ExternalStream(int(stream), device)


def without_autocast_cache(device: torch.device) -> torch.autocast:
    """A context that leaves autocast as it is, but turns off its cache of converted weights.

    A graph would keep the addresses of the cached weights, which are freed when autocast exits.
    """
    return torch.autocast(device.type, enabled=torch.is_autocast_enabled(device.type), cache_enabled=False)


def _restore_stream_and_gc(stream: torch.cuda.Stream, gc_was_enabled: bool) -> None:
    torch.cuda.set_stream(stream)
    if gc_was_enabled:
        gc.enable()
