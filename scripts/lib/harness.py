"""The device, its speed limits, and the timers and checks that every benchmark uses.

Without a GPU the scripts run on tiny sizes, only to show that they work: hence the many `if GPU`.
"""

import gc
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from kvops.formats.codec import codecs_for
from kvops.formats.layout import Layout
from kvops.formats.pages import PAGE_SIZE, PageFormat

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
FP8 = torch.float8_e4m3fn
# What an H100 reaches in practice. A "floor" is the least time that some work could take at these rates.
FLOPS, BYTES_PER_SECOND = 750e12, 3.0e12
COLD_BYTES = 200 << 20  # four times an H100's L2
REPLAYS = 11
HOST_CYCLES = 2_000_000  # of the GPU's clock: more than the host takes to queue any one call

T = TypeVar("T")


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def token_bytes(heads: int, head_dim: int, dtype: torch.dtype) -> float:
    """Bytes of a token's keys and values, with any scales, in one layer of a cache that is given bf16."""
    given = Layout.dense((1, heads, 1, head_dim), torch.bfloat16, DEVICE)
    return PageFormat(codecs_for(given, given, dtype), DEVICE).page_bytes / PAGE_SIZE


def check_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float, what: str = "kvops") -> None:
    """Fails unless the relative error, by the L2 norm, is under `tolerance`. `what` computed `actual`."""
    error = (actual - expected).norm() / expected.norm()
    if not error < tolerance:  # NaN fails too
        raise AssertionError(f"{what} has a relative error of {error} in a result of {list(actual.shape)}")


def synchronize() -> None:
    if GPU:
        torch.cuda.synchronize()


def free_memory() -> None:
    """Returns what earlier cases left behind to the driver."""
    gc.collect()
    torch.cuda.empty_cache()


def cold_inputs(make_inputs: Callable[[], T], nbytes: int) -> list[T]:
    """Enough sets of inputs, of `nbytes` each, that a set has left L2 before its turn comes again."""
    return [make_inputs() for _ in range(max(COLD_BYTES // nbytes, 4) if GPU else 1)]


def device_time(call: Callable[..., Any], input_sets: Sequence[Sequence[Any]]) -> float:
    """Microseconds for a call: the median over replays of a CUDA graph that calls once on each input set."""
    call(*input_sets[0])
    if not GPU:
        return timed(lambda: call(*input_sets[0]))[0] * 1e6
    graph, stream, times = torch.cuda.CUDAGraph(), torch.cuda.Stream(), []
    synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        results = [call(*inputs) for inputs in input_sets]  # kept, so that the outputs are cold too
        graph.capture_end()
    for _ in range(REPLAYS + 1):  # queued back to back, so that the host's part is never timed
        start = _record_event()
        graph.replay()
        times.append((start, _record_event()))
    return _median_microseconds(times) / len(results)


def eager_device_time(call: Callable[..., Any], input_sets: Sequence[Sequence[Any]]) -> float:
    """`device_time` with no CUDA graph, for a call that would take another path under capture.

    The GPU sleeps while the host queues the calls, so that launch overhead is not timed.
    """
    if not GPU:
        return device_time(call, input_sets)
    return statistics.median([once_device_time(call, input_sets) for _ in range(REPLAYS // 2 + 1)][1:])


def once_device_time(call: Callable[..., Any], input_sets: Sequence[Sequence[Any]]) -> float:
    """Microseconds for a call that cannot be repeated: it runs just once on each input set."""
    if not GPU:
        return timed(lambda: [call(*inputs) for inputs in input_sets])[0] * 1e6 / len(input_sets)
    synchronize()
    torch.cuda._sleep(HOST_CYCLES * len(input_sets))
    start = _record_event()
    results = [call(*inputs) for inputs in input_sets]
    end = _record_event()
    synchronize()
    return start.elapsed_time(end) * 1000 / len(results)


def _record_event() -> Any:
    return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))


def _median_microseconds(event_pairs: list[tuple[Any, Any]]) -> float:
    """The median time between (start, end) CUDA events. The first pair is a warm-up, and is left out."""
    synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in event_pairs[1:]) * 1000


def timed(call: Callable[[], T]) -> tuple[float, T]:
    """A call's wall-clock seconds, with the device drained before and after, and its result."""
    synchronize()
    start = time.perf_counter()
    result = call()
    synchronize()
    return time.perf_counter() - start, result


def median_if_short(measure: Callable[[], float]) -> float:
    """A job's seconds, or under 8 the median of three: a full garbage collection would be 5% or more."""
    first = measure()
    return statistics.median([first, measure(), measure()]) if GPU and first < 8 else first


def medians_in_turns(
    peers: Mapping[str, Callable[[], float]],
    seconds: float = 0,
    *,
    rounds: int = 4,
    after_round: Callable[[], Any] = lambda: None,
) -> dict[str, float]:
    """Each peer's median over `rounds` in which each is measured in turn. The first round is a warm-up.

    More rounds follow until the first peer has taken `seconds` in all. One run of a job can be 5% off, which
    would hide a difference of 2 or 3% between peers.
    """
    times: list[list[float]] = []
    while len(times) < (rounds if GPU else 2) or (GPU and sum(each[0] for each in times[1:]) < seconds):
        times.append([measure() for measure in peers.values()])
        after_round()
    return dict(zip(peers, map(statistics.median, zip(*times[1:], strict=True)), strict=True))


def wall_times(
    peers: Mapping[str, Callable[[], Any]],
    calls: int,
    *,
    rounds: int = 41,
    after_round: Callable[[], Any] = lambda: None,
) -> dict[str, float]:
    """Each peer's median wall-clock microseconds for a call. In a round, each in turn makes `calls` calls."""

    def repeat(call: Callable[[], Any]) -> None:
        for _ in range(calls):
            call()

    def microseconds(call: Callable[[], Any]) -> float:
        return timed(partial(repeat, call))[0] * 1e6 / calls

    measures = {name: partial(microseconds, call) for name, call in peers.items()}
    return medians_in_turns(measures, rounds=rounds, after_round=after_round)


def copy_ceiling() -> float:
    """TB/s, reads plus writes, of a plain device copy of 128 MiB."""
    nbytes = 128 << 20 if GPU else 1 << 20
    pairs = cold_inputs(lambda: (randn(nbytes // 2), randn(nbytes // 2)), nbytes)
    return 2 * nbytes / device_time(torch.Tensor.copy_, pairs) / 1e6
