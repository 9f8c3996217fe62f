"""Recording a function's launches as a CUDA graph. It knows nothing of caches."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from kvops.devices import backend
from kvops.memory import virtual_memory
from kvops.torch_internals import abandon_capture, current_stream


class Captured(NamedTuple):
    result: Any  # the function's; each replay writes its tensors again
    replay: Callable[[], None]
    turn: threading.Lock  # to hold from a replay until its results are copied out


def supported(device: torch.device) -> bool:
    return backend(device) == "triton"


def capture(fn: Callable[[], Any], device: torch.device) -> Captured:
    """Calls `fn`, whose launches are recorded and do not run."""
    graph = torch.cuda.CUDAGraph()
    with _capturing(graph, device) as lane:
        result = fn()
    return Captured(result, graph.replay, lane.turn)


class _Lane:
    """A stream to capture on and a memory pool, for the graphs that are replayed on one stream.

    They run one after another and their results are copied out at once, so they can share scratch,
    and a graph that is dropped leaves no memory stranded in a pool of its own.
    """

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.turn = threading.Lock()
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
