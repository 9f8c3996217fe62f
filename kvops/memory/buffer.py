"""One array of a cache: its keys, its values, their scales, or its pages."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from kvops.formats.layout import Layout, cdiv
from kvops.memory.virtual_memory import AddressRange
from kvops.ops.copy.transfer import copy_into

SMALL_BYTES = 4 << 20  # up to here a copy is cheap, and a mapping's granule would be wasteful
MAPPED_HEADROOM = 1 / 32
COPIED_HEADROOM = 1 / 2


def pieces(start: int, stop: int, *rings: int) -> Iterator[tuple[int, int]]:
    """`range(start, stop)` as (first, count) pieces, cut wherever a ring of one of these sizes wraps."""
    while start < stop:
        count = min(stop - start, *(ring - start % ring for ring in rings))
        yield start, count
        start += count


class Buffer(NamedTuple):
    """`tensor` grows along its first axis, where an entry holds `run` positions."""

    tensor: torch.Tensor
    run: int
    addresses: AddressRange | None = None
    share: float = 1 / 8  # the fraction of the device's memory to reserve addresses for

    @property
    def entry_bytes(self) -> int:
        return math.prod(self.tensor.shape[1:]) * self.tensor.itemsize

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes if self.addresses is None else self.addresses.mapped

    def resized(self, capacity: int, first: int, length: int, *, may_map: bool) -> Buffer:
        """A buffer for `capacity` tokens that holds positions `first` to `length`. This one stays valid."""
        old, entries = self.tensor, cdiv(capacity, self.run)
        shape, nbytes = (entries, *old.shape[1:]), entries * self.entry_bytes
        if entries == len(old):
            return self
        addresses = self.addresses
        if addresses is None or nbytes > addresses.size:
            worth_mapping = may_map and nbytes > SMALL_BYTES
            addresses = AddressRange.reserve(old.device, nbytes, self.share) if worth_mapping else None
        if addresses is None:
            new = Layout.dense(shape, old.dtype, old.device).empty()
        else:
            addresses.extend(nbytes)
            new = addresses.tensor(nbytes).view(old.dtype).view(shape)

        if length > first and (addresses is None or addresses is not self.addresses):
            for entry, count in pieces(first // self.run, cdiv(length, self.run), len(old), entries):
                copy_into(new.narrow(0, entry % entries, count), old.narrow(0, entry % len(old), count))
            self.hold_for_stream()
        return self._replace(tensor=new, addresses=addresses)

    def undo_growth(self) -> None:
        """Give back what `resized` mapped for a successor that was not used."""
        if self.addresses is not None:
            self.addresses.shrink(self.tensor.nbytes)

    def hold_for_stream(self) -> None:
        """Keep torch from reusing the memory while this stream reads it; another may have allocated it."""
        if self.tensor.is_cuda and self.addresses is None:
            self.tensor.record_stream(torch.cuda.current_stream(self.tensor.device))


def resize_all(
    buffers: Sequence[Buffer], capacity: int, first: int, length: int, *, may_map: bool
) -> list[Buffer]:
    """Each buffer `resized`. If one fails, nothing has changed."""
    try:
        with torch.inference_mode(False):  # or the cache could not be used outside it
            return [buffer.resized(capacity, first, length, may_map=may_map) for buffer in buffers]
    except BaseException:
        for buffer in buffers:
            buffer.undo_growth()
        raise
