"""Recording a function's launches as a CUDA graph. It knows nothing of caches."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kvops.devices import backend
from kvops.interrupts import finishing, holding
from kvops.memory import driver, virtual_memory
from kvops.torch_internals import abandon_capture, current_stream

DRIVER_BYTES = 512 << 20  # free memory below which `make_room` empties torch's cache


class Captured(NamedTuple):
    result: Any  # the function's; each replay writes its tensors again
    replay: Callable[[], None]
    replay_lock: threading.Lock  # hold it from a replay until the results are copied out: graphs share memory


def supported(device: torch.device) -> bool:
    return backend(device) == "triton"


def make_room(device: torch.device) -> None:
    """The driver needs memory to load a kernel or build a graph, and cannot take torch's idle blocks."""
    if device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < DRIVER_BYTES:
        holding(virtual_memory.capture_lock, torch.cuda.empty_cache)


def capture(fn: Callable[[], Any], device: torch.device) -> Captured:
    """Calls `fn`, whose launches are recorded and do not run."""
    captured = holding(virtual_memory.capture_lock, _capture, fn, device)
    virtual_memory.release_abandoned()
    return captured


def _capture(fn: Callable[[], Any], device: torch.device) -> Captured:
    with torch.cuda.device(device):
        key = device.index, current_stream(device.index)
        if key not in _recorders:
            _recorders[key] = _Recorder(device)
        make_room(device)
        try:
            captured = _recorders[key].capture(fn)
        except torch.OutOfMemoryError:
            captured = None  # leaving this block frees what `fn` had allocated
        if captured is None:
            torch.cuda.empty_cache()  # during a capture the allocator keeps its idle blocks
            captured = _recorders[key].capture(fn)
    return captured


class _Recorder:
    """A stream to capture on and a memory pool, for the graphs that are replayed on one stream.

    Those graphs run one after another and their results are copied out at once, so they can share scratch,
    and a graph that is dropped leaves no memory stranded in a pool of its own.
    """

    def __init__(self, device: torch.device) -> None:
        # cuBLAS keeps a workspace for each stream. On a stream that others use, it would lie outside the
        # pool, and could be freed under the graphs that point to it.
        self._device, self._stream = device, _unshared_stream(device)
        self._replay_lock = threading.Lock()
        self._latest_graph: torch.cuda.CUDAGraph | None = (
            None  # keeps the pool alive; never replayed from here
        )

    def capture(self, fn: Callable[[], Any]) -> Captured:
        """`torch.cuda.graph`, without its wait for the device and its emptying of the allocator's cache."""
        graph = torch.cuda.CUDAGraph()
        pool = torch.cuda.graph_pool_handle() if self._latest_graph is None else self._latest_graph.pool()
        stream, gc_was_enabled = torch.cuda.current_stream(), gc.isenabled()
        with finishing(lambda: _restore_stream_and_gc(stream, gc_was_enabled)):
            gc.disable()  # it might destroy another graph, which spoils a capture
            torch.cuda.set_stream(self._stream)
            try:
                graph.capture_begin(pool, capture_error_mode="thread_local")
                result = no_cached_casts(self._device)(fn)()
                graph.capture_end()
            except BaseException:
                abandon_capture(graph, self._device.index, pool)
                self._latest_graph = None  # torch may still take that pool to be recording
                raise
        self._latest_graph = graph
        return Captured(result, graph.replay, self._replay_lock)


_recorders: dict[tuple[int, int], _Recorder] = {}  # by device and replaying stream


def _unshared_stream(device: torch.device) -> torch.cuda.Stream:
    """A new stream that is never destroyed. `torch.cuda.Stream` would hand out the same 32 in turn."""
    if virtual_memory.granule(device) is None:  # the driver's bindings may be missing
        return torch.cuda.Stream(device)
    with torch.cuda.device(device):
        stream = driver.call("cuStreamCreate", int(driver.bindings().CUstream_flags.CU_STREAM_NON_BLOCKING))
    return torch.cuda.ExternalStream(int(stream), device)


def no_cached_casts(device: torch.device) -> torch.autocast:
    """Turns off autocast's cache, whose weights would be freed while a graph has their addresses."""
    return torch.autocast(device.type, enabled=torch.is_autocast_enabled(device.type), cache_enabled=False)


def _restore_stream_and_gc(stream: torch.cuda.Stream, gc_was_enabled: bool) -> None:
    torch.cuda.set_stream(stream)
    if gc_was_enabled:
        gc.enable()
