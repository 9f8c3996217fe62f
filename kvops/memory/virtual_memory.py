"""GPU memory that grows without moving, by CUDA's virtual memory management (cuMemMap).

An `AddressRange` reserves virtual addresses, and maps physical memory into them as a `Buffer` grows.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import types
import weakref
from typing import Any

import torch

from kvops.formats.layout import round_up
from kvops.interrupts import finishing, holding
from kvops.memory.driver import bindings, call

# Held during a CUDA graph capture and while ranges are freed. Freeing synchronizes the whole device, which
# would invalidate a capture in any thread.
capture_lock = threading.RLock()

# Garbage-collected ranges that are not freed yet: (device, address, size, the end offset of each mapping).
_abandoned: list[tuple[torch.device, int, int, list[int]]] = []


@functools.cache
def _properties(index: int) -> Any:
    """The driver's description of a physical allocation on GPU number `index`."""
    properties = bindings().CUmemAllocationProp()
    properties.type = bindings().CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = bindings().CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = index
    return properties


@functools.cache
def granule(device: torch.device) -> int | None:
    """The device's mapping granularity in bytes, or None if it has no virtual memory management."""
    if device.type != "cuda" or torch.version.hip:
        return None
    try:
        least = bindings().CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        supported = bindings().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
        if call("cuDeviceGetAttribute", supported, call("cuDeviceGet", device.index)):
            return call("cuMemGetAllocationGranularity", _properties(device.index), least)
    except ImportError:
        pass
    return None


def _unmap(address: int, mapping_ends: list[int], keep: int) -> None:
    """Unmaps a range's mappings that end past its first `keep` bytes, and pops them from `mapping_ends`."""
    while mapping_ends and mapping_ends[-1] > keep:
        start = mapping_ends[-2] if len(mapping_ends) > 1 else 0
        call("cuMemUnmap", address + start, mapping_ends.pop() - start)


def empty_torch_cache() -> None:
    """Gives torch's idle blocks to the driver. It waits out any capture, during which torch keeps them."""
    holding(capture_lock, torch.cuda.empty_cache)


def release_abandoned() -> None:
    """Frees the garbage-collected ranges. While any thread captures a graph, they wait for a later call."""
    if not _abandoned or torch.cuda.is_current_stream_capturing():
        return
    locked: list[bool] = []
    with finishing(lambda: capture_lock.release() if locked and locked.pop() else None):
        locked.append(capture_lock.acquire(blocking=False))
        while locked[0] and _abandoned:
            device, address, size, mapping_ends = _abandoned.pop()
            with torch.cuda.device(device):
                torch.cuda.synchronize()  # queued kernels may still use the range
                _unmap(address, mapping_ends, 0)
                call("cuMemAddressFree", address, size)


def _abandon(*address_range: Any) -> None:
    """An `AddressRange`'s finalizer: frees the range, or during a capture queues it to be freed."""
    _abandoned.append(address_range)
    release_abandoned()


class AddressRange:
    """A reserved range of virtual addresses, whose first `mapped` bytes are backed by GPU memory.

    The range and its memory live as long as this object or any tensor from its `tensor` method.
    """

    def __init__(self, device: torch.device, size: int, unit: int) -> None:
        self.device, self.size, self._granule = device, round_up(size, unit), unit
        with torch.cuda.device(device):
            self.address = int(call("cuMemAddressReserve", self.size, 0, 0, 0))
        self._ends: list[int] = []  # the offset at which each mapping ends
        weakref.finalize(self, _abandon, device, self.address, self.size, self._ends).atexit = False

    @classmethod
    def reserve(cls, device: torch.device, nbytes: int, share: float) -> AddressRange | None:
        """Reserves addresses for an array of `nbytes` to grow in, or returns None if the device cannot.

        The range is `share` of the GPU's memory or 16 times `nbytes`, whichever is more, up to the whole GPU.
        """
        unit = granule(device)
        if unit is None:
            return None
        # Reserving the whole GPU's size for each layer of each cache would exhaust the address space.
        total = torch.cuda.get_device_properties(device).total_memory
        try:
            return cls(device, max(min(max(int(total * share), 16 * nbytes), total), nbytes), unit)
        except torch.OutOfMemoryError:
            return None

    @property
    def mapped(self) -> int:
        """Bytes from the start of the range that are backed by memory."""
        return self._ends[-1] if self._ends else 0

    def extend(self, nbytes: int) -> None:
        """Maps more memory, if needed, so that the first `nbytes` are backed."""
        end = round_up(nbytes, self._granule)
        if end <= self.mapped:
            return
        with torch.cuda.device(self.device):
            release_abandoned()
            try:
                self._map(end)
            except torch.OutOfMemoryError:
                empty_torch_cache()  # the driver cannot use the blocks that torch has cached
                release_abandoned()  # a capture may have put that off
                try:
                    self._map(end)
                except torch.OutOfMemoryError:
                    raise torch.OutOfMemoryError(
                        f"CUDA out of memory: a cache needs {(end - self.mapped) >> 20} MiB more on "
                        f"{self.device}, which has {torch.cuda.mem_get_info()[0] >> 20} MiB free"
                    ) from None

    def shrink(self, nbytes: int) -> None:
        """Undoes the calls of `extend` past `nbytes`. No kernel may have used that memory: nothing waits."""
        with torch.cuda.device(self.device):
            _unmap(self.address, self._ends, round_up(nbytes, self._granule))

    def tensor(self, nbytes: int) -> torch.Tensor:
        """The first `nbytes` as uint8. Its storage ends there, so cloning or saving it cannot fault."""
        interface = {"version": 2, "data": (self.address, False), "shape": (nbytes,), "typestr": "|u1"}
        return torch.as_tensor(
            types.SimpleNamespace(__cuda_array_interface__=interface, owner=self), device=self.device
        )

    def _map(self, end: int) -> None:
        """Allocates physical memory and maps it from `mapped` up to `end`. A failure maps nothing."""
        start, properties = self.mapped, _properties(self.device.index)
        access = bindings().CUmemAccessDesc()
        access.location = properties.location
        access.flags = bindings().CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        handles = [call("cuMemCreate", end - start, properties, 0)]
        # The mapping keeps the memory alive, so the allocation's handle is released at once.
        with finishing(lambda: handles and call("cuMemRelease", handles.pop())):
            try:
                call("cuMemMap", self.address + start, end - start, 0, handles[0], 0)
                call("cuMemSetAccess", self.address + start, end - start, [access], 1)
                self._ends.append(end)
            except BaseException:
                if self.mapped == start:
                    with contextlib.suppress(RuntimeError):  # it may not have been mapped
                        call("cuMemUnmap", self.address + start, end - start)
                raise
