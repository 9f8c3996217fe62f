"""The memory behind one page table: for each of its layers, an array of pages and a descriptor."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import numpy as np
import torch

from kvops.formats.pages import DESCRIPTOR_FIELDS, PAGE_BYTES, STEP, ZERO, PageFormat
from kvops.formats.recurrent import StateFormat
from kvops.memory import virtual_memory
from kvops.memory.buffer import COPIED_HEADROOM, MAPPED_HEADROOM, SMALL_BYTES, Buffer, resize_all
from kvops.ops.pages.copy_pages import move_pages
from kvops.paged.table import Moves, PageTable
from kvops.upload import upload, upload_into

# Up to here a pool's first memory is torch's. A short call needs no more, and mapping takes 0.4 ms a layer.
FIRST_BYTES = 512 << 20

Format = PageFormat | StateFormat


class Layer:
    """One layer's pages. Its first append sets `format`, and `buffer`: uint8 [pages, page_bytes]."""

    def __init__(self, descriptor: int, window: int | None) -> None:
        self.descriptor, self.window = descriptor, window
        self.format: Any = None  # a `Format`, of the kind that its table has
        self.buffer: Buffer
        self.rounded: Layer | None = None  # in 4 bits: the same layer in the pool of rounded pages


class Pool:
    """The device memory of the layers that share a page table. The table says which pages are in use."""

    def __init__(self, table: PageTable, layers: int, device: torch.device) -> None:
        self.table, self.device = table, device
        with torch.inference_mode(False):
            self.descriptors = torch.zeros(layers, DESCRIPTOR_FIELDS, dtype=torch.int64, device=device)
        self.layers = [Layer(descriptor.data_ptr(), table.window) for descriptor in self.descriptors]
        self.page_bytes = 0  # in all the layers that have a format
        self._formatted: list[Layer] = []
        self._step: Buffer | None = None

    @property
    def nbytes(self) -> int:
        return sum(layer.buffer.nbytes for layer in self._formatted)

    @functools.cached_property
    def has_gaps(self) -> bool:
        """Whether a full page has bytes that are never written. The layers must have their formats."""
        return any(layer.format.has_gaps for layer in self.layers)

    def grows_in_place(self, capacity: int) -> bool:
        return all(layer.buffer.grows_in_place(capacity) for layer in self._formatted)

    def headroom(self, capacity: int) -> int:
        """Pages to add beyond `capacity`, to amortize the next growth. Growing by mapping needs fewer."""
        large = capacity * self.page_bytes > SMALL_BYTES * len(self.layers)
        mapped = large and virtual_memory.granule(self.device)
        return int(capacity * (MAPPED_HEADROOM if mapped else COPIED_HEADROOM))

    def set_format(self, layer: Layer, format: Format) -> None:
        """Give a layer its format, and allocate as many pages for it as the table has."""
        # Addresses for four times an equal share of the device, since layers may differ in size.
        no_pages = torch.empty(0, format.page_bytes, dtype=torch.uint8, device=self.device)
        empty = Buffer(no_pages, 1, share=4 / len(self.layers))
        (layer.buffer,) = resize_all([empty], self.table.capacity, 0, 0, may_map=True)
        layer.format = format
        self._formatted.append(layer)
        self.page_bytes += format.page_bytes
        self.write_descriptors()

    def grow(self, capacity: int) -> None:
        """Grow every layer, and the table, to `capacity` pages. If it fails, nothing has changed."""
        held, buffers = self.table.capacity, [layer.buffer for layer in self._formatted]
        may_map = held > 0 or capacity * self.page_bytes > FIRST_BYTES
        buffers = resize_all(buffers, capacity, 0, held, may_map=may_map)
        for layer, buffer in zip(self._formatted, buffers, strict=True):
            layer.buffer = buffer
        self.write_descriptors()
        self.table.grow(capacity)

    def shrink_to_table(self) -> None:
        """Free the memory beyond the table's capacity.

        A mapping cannot be cut short, so each layer in turn is copied to a smaller allocation.
        """
        self._drop_step()
        capacity = self.table.capacity
        for layer in self._formatted:
            if len(layer.buffer.tensor) > capacity:
                with contextlib.suppress(torch.OutOfMemoryError):  # the larger one still serves
                    unmapped = layer.buffer._replace(addresses=None)
                    (layer.buffer,) = resize_all([unmapped], capacity, 0, capacity, may_map=True)
                    del unmapped
        self.write_descriptors()

    def upload_step(self, metadata: np.ndarray[Any, Any]) -> None:
        """Copy a step's int32 metadata to the device buffer that the descriptors point to."""
        if self._step is None or len(self._step.tensor) < len(metadata):
            with torch.inference_mode(False):
                larger = torch.empty(2 * len(metadata), dtype=torch.int32, device=self.device)
            self._drop_step()
            self._step = Buffer(larger, 1)
            self.write_descriptors()
        upload_into(self._step.tensor[: len(metadata)], metadata)

    def copy_pages(self, moves: Moves) -> None:
        """Copy each (from, to) pair of pages in every layer, in one launch."""
        if moves:
            sources, targets = upload(moves, self.device, torch.int32).T
            pages = [layer.buffer.tensor for layer in self.layers]
            move_pages(pages, pages, targets, sources)

    def _drop_step(self) -> None:
        """Free the metadata's buffer, once the kernels that are queued on this stream have read it."""
        if self._step is not None:
            self._step.hold_for_stream()
        self._step = None

    def write_descriptors(self) -> None:
        """Upload each layer's descriptor: the current addresses of its pages and of the step's metadata."""
        descriptors = np.zeros((len(self.layers), DESCRIPTOR_FIELDS), np.int64)
        for fields, layer in zip(descriptors, self.layers, strict=True):
            no_step = layer.descriptor + ZERO * fields.itemsize
            fields[STEP] = no_step if self._step is None else self._step.tensor.data_ptr()
            if layer.format is not None:
                fill_addresses(fields, layer.format, layer.buffer.tensor)
        upload_into(self.descriptors, descriptors)


def fill_addresses(descriptor: np.ndarray[Any, Any], format: Format, pages: torch.Tensor) -> None:
    """Write the page size, and the address of each array in page 0 of `pages`, into a host descriptor."""
    *offsets, descriptor[PAGE_BYTES] = format.offsets
    descriptor[: len(offsets)] = np.add(offsets, pages.data_ptr())
