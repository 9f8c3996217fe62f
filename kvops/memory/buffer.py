"""`Buffer`: one growable array of a cache, such as its keys, its values, their scales, or its pages.

A large buffer on an NVIDIA GPU is *mapped*: it grows in place, as memory is mapped into a reserved address
range. Any other buffer grows by copying.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from kvops.formats.layout import Layout, cdiv
from kvops.memory.virtual_memory import AddressRange

SMALL_BYTES = 4 << 20  # up to this size a copy is cheap, and mapping in whole granules would waste memory
# Spare capacity, as a fraction of the size, for a buffer that grows by mapping and one that grows by copying.
MAPPED_HEADROOM = 1 / 32
COPIED_HEADROOM = 1 / 2


def pieces(start: int, stop: int, *rings: int) -> Iterator[tuple[int, int]]:
    """Cuts `range(start, stop)` into (first, count) pieces, none of which wraps around in any of the rings.

    `rings` has the sizes of ring buffers in which position `p` is at index `p % size`.
    """
    while start < stop:
        count = min(stop - start, *(ring - start % ring for ring in rings))
        yield start, count
        start += count


class Buffer(NamedTuple):
    """A tensor that grows along its first axis, as a ring: position `p` is in entry `p // run % entries`."""

    tensor: torch.Tensor
    run: int  # token positions that share one entry of the first axis
    # The range that the tensor is mapped in; None if torch allocated it.
    addresses: AddressRange | None = None
    share: float = 1 / 8  # the fraction of the device's memory to reserve addresses for

    @property
    def entry_bytes(self) -> int:
        return math.prod(self.tensor.shape[1:]) * self.tensor.itemsize

    @property
    def nbytes(self) -> int:
        """Bytes of memory held. For a mapped buffer that is whole granules, so it may exceed the tensor."""
        return self.tensor.nbytes if self.addresses is None else self.addresses.mapped

    def grows_in_place(self, capacity: int) -> bool:
        """Whether growing to `capacity` positions would leave the buffer where it is."""
        return (
            self.addresses is not None and cdiv(capacity, self.run) * self.entry_bytes <= self.addresses.size
        )

    def resized(self, capacity: int, first: int, length: int, *, may_map: bool) -> Buffer:
        """A buffer with room for `capacity` positions, holding this one's positions from `first` to `length`.

        If the reserved range is large enough, more memory is mapped and nothing moves. Otherwise the
        positions are copied to a new range (only if `may_map`) or a new tensor. This buffer stays valid
        either way.
        """
        old, entries = self.tensor, cdiv(capacity, self.run)
        shape, nbytes = (entries, *old.shape[1:]), entries * self.entry_bytes
        if entries == len(old):
            return self
        addresses = self.addresses
        if not self.grows_in_place(capacity):
            worth_mapping = may_map and nbytes > SMALL_BYTES
            addresses = AddressRange.reserve(old.device, nbytes, self.share) if worth_mapping else None
        if addresses is None:
            new = Layout.dense(shape, old.dtype, old.device).empty()
        else:
            addresses.extend(nbytes)
            new = addresses.tensor(nbytes).view(old.dtype).view(shape)

        if length > first and (addresses is None or addresses is not self.addresses):
            for entry, count in pieces(first // self.run, cdiv(length, self.run), len(old), entries):
                # By torch, since a first move may come in the middle of a job, and must not compile.
                new.narrow(0, entry % entries, count).copy_(old.narrow(0, entry % len(old), count))
            self.hold_for_stream()
        return self._replace(tensor=new, addresses=addresses)

    def undo_growth(self) -> None:
        """Unmaps the memory that `resized` mapped for a larger buffer, which is then not going to be used."""
        if self.addresses is not None:
            self.addresses.shrink(self.tensor.nbytes)

    def hold_for_stream(self) -> None:
        """Keeps torch's allocator from reusing the memory until the current stream's queued work has run.

        The tensor may have been allocated on another stream.
        """
        if self.tensor.is_cuda and self.addresses is None:
            self.tensor.record_stream(torch.cuda.current_stream(self.tensor.device))


def resize_all(
    buffers: Sequence[Buffer], capacity: int, first: int, length: int, *, may_map: bool
) -> list[Buffer]:
    """Calls `resized` on every buffer, all or nothing: if one fails, the growth of the others is undone."""
    try:
        with torch.inference_mode(False):  # an inference tensor could not be written outside inference mode
            return [buffer.resized(capacity, first, length, may_map=may_map) for buffer in buffers]
    except BaseException:
        for buffer in buffers:
            buffer.undo_growth()
        raise
