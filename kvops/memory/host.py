"""Host memory for a cache's second level: one range of addresses, which a thread pins a piece at a time.

torch's pinned allocator would round each piece up to a power of two, and never give it back.
"""

from __future__ import annotations

import contextlib
import mmap
import re
import threading
import warnings
import weakref
from pathlib import Path

import torch

from kvops.memory import driver, virtual_memory

PIECE_BYTES = 64 << 20  # small, since the driver holds up other threads' calls while it pins one
SPARED = 1 / 8  # of the memory that the host has to give, for everything else
PORTABLE_AND_MAPPED = 3  # cudaHostRegister's flags: kernels on every GPU can reach the memory
# For cgroups v2 and v1: the folder, the file with the limit, and the statistics that cannot be reclaimed.
CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "anon|shmem"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss|total_shmem"),
)


def available_bytes() -> int:
    """What the host could still give this process. Taking more would get it killed, and not an error."""

    def total(path: str, names: str) -> int:
        return sum(map(int, re.findall(rf"^(?:{names}):? +(\d+)", Path(path).read_text(), re.MULTILINE)))

    limits = [2**63]
    with contextlib.suppress(OSError):
        limits.append(total("/proc/meminfo", "MemAvailable") << 10)
    for folder, limit, taken in CGROUPS:
        with contextlib.suppress(OSError, ValueError):  # no such cgroup, or the limit "max"
            limits.append(int(Path(folder, limit).read_text()) - total(f"{folder}/memory.stat", taken))
    return max(min(limits), 0)


class HostMemory:
    """Up to `nbytes` of host memory, as the uint8 `tensor`. It is pinned only for a GPU."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self._asked, self._has_warned, available = nbytes, False, available_bytes()
        self._range = _Range(min(nbytes, int(available * (1 - SPARED))), int(available * SPARED))
        self.tensor = self._range.tensor
        weakref.finalize(self, self._range.close).atexit = False
        self.pin_for(device)
        self._warn_if_short()

    def pin_for(self, device: torch.device) -> None:
        """Start pinning in the background, if `device` is a GPU and that has not begun."""
        if device.type == "cuda":
            self._range.start_pinning(device)

    def usable(self, wanted: int) -> int:
        """How many of the first `wanted` bytes can be used. It waits until those are pinned."""
        usable = self._range.wait_for(wanted)
        self._warn_if_short()
        return usable

    def _warn_if_short(self) -> None:
        if self._range.size < self._asked and not self._has_warned:
            self._has_warned = True
            message = (
                f"host_bytes is {self._asked}, but the host can give only {self._range.size}: using those"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)


class _Range:
    """The part of a `HostMemory` that its threads hold. Pinning stops once only `spared` bytes are left."""

    def __init__(self, size: int, spared: int) -> None:
        self._pages = mmap.mmap(-1, max(size, 1), access=mmap.ACCESS_COPY)  # backed only once touched
        self.tensor = torch.frombuffer(self._pages, dtype=torch.uint8)
        self.size, self._spared = size, spared  # `size` falls to what was pinned, if pinning stops early
        self._pinned, self._progress = 0, threading.Condition()
        self._device = torch.device("cpu")
        self._pinner: threading.Thread | None = None

    def start_pinning(self, device: torch.device) -> None:
        if self._device.type == "cpu":
            self._pinner = threading.Thread(target=self._pin, args=(device,), name="kvops pinning")
            self._pinner.start()
            self._device = device

    def wait_for(self, wanted: int) -> int:
        if self._pinner is not None and self._pinned < min(wanted, self.size):
            with self._progress:
                self._progress.wait_for(lambda: self._pinned >= min(wanted, self.size))
        return min(wanted, self.size)

    def close(self) -> None:
        """Unpin in a thread: the garbage collector calls this, perhaps during a capture."""
        self.size = 0
        if self._pinner is not None and threading.main_thread().is_alive():
            threading.Thread(target=self._unpin, name="kvops unpinning").start()

    def _pin(self, device: torch.device) -> None:
        try:
            _enter_thread(device)
            self._pages.madvise(mmap.MADV_DONTFORK)  # or a data loader's fork would copy all that is pinned
            while self._pinned < self.size and threading.main_thread().is_alive():
                piece = self.tensor[self._pinned : min(self._pinned + PIECE_BYTES, self.size)]
                if available_bytes() < self._spared or not _register(piece):
                    break
                with self._progress:
                    self._pinned += len(piece)
                    self._progress.notify_all()
        finally:
            with self._progress:
                self.size = min(self.size, self._pinned)
                self._progress.notify_all()

    def _unpin(self) -> None:
        assert self._pinner is not None
        self._pinner.join()
        _enter_thread(self._device)
        for start in range(0, self._pinned, PIECE_BYTES):
            with virtual_memory.capture_lock:  # unpinning waits for the device, and so for copies in flight
                torch.cuda.cudart().cudaHostUnregister(self.tensor.data_ptr() + start)


def _enter_thread(device: torch.device) -> None:
    """Set a new thread's GPU, and keep its calls from spoiling a capture in another thread."""
    torch.cuda.set_device(device)
    if virtual_memory.granule(device) is not None:  # the driver's bindings may be missing
        relaxed = driver.bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        driver.call("cuThreadExchangeStreamCaptureMode", relaxed)


def _register(piece: torch.Tensor) -> bool:
    """Pin a piece, and return whether that worked."""
    piece.numpy()[:: mmap.PAGESIZE] = 0  # the page faults take longest, and here they hold up no other thread
    return int(torch.cuda.cudart().cudaHostRegister(piece.data_ptr(), len(piece), PORTABLE_AND_MAPPED)) == 0
