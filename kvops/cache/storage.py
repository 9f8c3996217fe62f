"""A KVCache's memory and its descriptor. It does not track which positions are live: callers say."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from kvops.formats.codec import CENTER_RUN, SCALE_RUN, arrays_of, runs_of
from kvops.formats.descriptor import CAPACITY, CENTERS, DROPPED, KEY_SCALES, LENGTHS, MASK, MASK_WIDTH, Format
from kvops.formats.layout import cdiv
from kvops.interrupts import complete
from kvops.memory.buffer import Buffer, pieces, resize_all
from kvops.ops.copy.move_rows import move_rows
from kvops.torch_internals import bump_versions


class Storage:
    """The arrays of one KVCache, and the descriptor through which kernels find them.

    `buffers` are in the descriptor's order: the keys, the values, and any scales and centers.
    """

    def __init__(self, format: Format, capacity: int) -> None:
        self.format = format
        self.on_gpu = format.device.type == "cuda"
        with torch.inference_mode(False):
            self.descriptor = torch.zeros(LENGTHS + format.batch, dtype=torch.int64, device=format.device)
            self.buffers = [
                Buffer(torch.empty((0, format.batch, heads, width), dtype=dtype, device=format.device), run)
                for heads, width, dtype, run in filter(None, arrays_of(format.codecs))
            ]
        self.address = self.descriptor.data_ptr()
        self.mask: torch.Tensor | None = None
        k, v = format.codecs
        self._geometry = (format.batch, k.heads, k.dim, format.strides(0), v.heads, v.dim, format.strides(1))
        self.resize(capacity, 0, 0)

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers)

    def resize(self, capacity: int, first: int, length: int) -> None:
        """Change the capacity, keeping positions `first` to `length`. If it fails, nothing has changed."""
        buffers = resize_all(self.buffers, capacity, first, length, may_map=self.format.window is None)
        if any(old.addresses is not None for old in self.buffers):
            self.invalidate_views()  # old views share the new tensors' memory, but not their version counters
        complete(self._move_to, buffers, capacity)

    def _move_to(self, buffers: list[Buffer], capacity: int) -> None:
        """Switch to `buffers`, and write their addresses and the capacity into the descriptor."""
        addresses = [buffer.tensor.data_ptr() for buffer in buffers]
        header = addresses + [0] * (CAPACITY - len(buffers)) + [capacity]
        self.descriptor[: len(header)].copy_(torch.tensor(header, device="cpu"), non_blocking=self.on_gpu)
        self.buffers, self.capacity = buffers, capacity
        self._keys, self._values = buffers[0].tensor, buffers[1].tensor
        self._bounds = [
            edge for x in (self._keys, self._values) for edge in (x.data_ptr(), x.data_ptr() + x.nbytes)
        ]

    def holds(self, k_address: int, v_address: int) -> bool:
        """Whether either address lies in the keys or the values, as a view from `views` does."""
        a, b, c, d = self._bounds
        return a <= k_address < b or c <= v_address < d or c <= k_address < d or a <= v_address < b

    def set_length(self, length: int) -> None:
        """Set every row's length on the device, and clear the flag of a dropped append."""
        self.descriptor[DROPPED] = 0
        self.descriptor[LENGTHS:] = length

    def fetch_length(self) -> tuple[int, bool]:
        """The device's length, and whether an append was dropped. It waits for the device."""
        dropped, length = self.descriptor[DROPPED : LENGTHS + 1].tolist()
        return length, bool(dropped)

    def use_descriptor(self, descriptor: torch.Tensor) -> None:
        """Move the descriptor into the given tensor, so that graphs captured on it use this storage."""
        self.descriptor, self.address = descriptor.copy_(self.descriptor), descriptor.data_ptr()

    def set_mask(self, mask: torch.Tensor | None) -> None:
        """Attention skips the positions where `mask`, bool [batch, any width], is False."""
        self.mask = None
        if mask is not None:
            mask = mask.to(self.format.device).expand(self.format.batch, -1).contiguous()
            self.descriptor[MASK] = mask.data_ptr()
            self.descriptor[MASK_WIDTH] = mask.shape[1]
            self.mask = mask

    def retire(self) -> torch.Tensor:
        """Zero the descriptor and return it. A graph that still has its address then touches no memory."""
        return self.descriptor.zero_()

    def invalidate_views(self) -> None:
        """Make autograd's backward pass refuse any view that it saved, since the slots may be overwritten."""
        bump_versions((self._keys, self._values))

    def views(self, slot: int, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Views of `count` slots from `slot` on, of the keys and values: [batch, heads, count, dim]."""
        batch, k_heads, k_dim, k_strides, v_heads, v_dim, v_strides = self._geometry
        return (
            self._keys.as_strided((batch, k_heads, count, k_dim), k_strides, slot * k_strides[2]),
            self._values.as_strided((batch, v_heads, count, v_dim), v_strides, slot * v_strides[2]),
        )

    def slices(self, side: int, start: int, stop: int) -> list[torch.Tensor]:
        """Views of the positions `start <= p < stop` of the keys (side 0) or the values (1), in order.

        There is one view, or two where a ring wraps.
        """
        found = pieces(start, stop, self.capacity)
        views = [self.views(first % self.capacity, count)[side] for first, count in found]
        return views or [self.views(0, 0)[side]]

    def scales(self, side: int, start: int, stop: int) -> torch.Tensor:
        """A copy of the scales of the positions `start <= p < stop`, as [batch, heads, tokens]."""
        return self.buffers[KEY_SCALES + side].tensor[self._scale_index(start, stop)].permute(1, 2, 0)

    def set_scales(self, side: int, start: int, scales: torch.Tensor) -> None:
        """Write `scales`, [batch, heads, tokens], from position `start` on."""
        index = self._scale_index(start, start + scales.shape[2])
        self.buffers[KEY_SCALES + side].tensor[index] = scales.permute(2, 0, 1)

    def _scale_index(self, start: int, stop: int) -> tuple[torch.Tensor | slice, ...]:
        """The index of the positions `start <= p < stop` in scales [runs, batch, heads, SCALE_RUN]."""
        slot = torch.arange(start, stop, device=self.format.device) % max(self.capacity, 1)
        return slot // SCALE_RUN, slice(None), slice(None), slot % SCALE_RUN

    def centers(self, start: int, stop: int) -> torch.Tensor:
        """A copy of the centers of `runs_of(start, stop)`, as [batch, heads, runs, head_dim]."""
        runs = runs_of(start, stop)
        return self.buffers[CENTERS].tensor[self._center_index(runs.start, len(runs))].permute(1, 2, 0, 3)

    def set_centers(self, start: int, centers: torch.Tensor) -> None:
        """Write `centers`, [batch, heads, runs, head_dim], from the run of position `start` on."""
        index = self._center_index(start // CENTER_RUN, centers.shape[2])
        self.buffers[CENTERS].tensor[index] = centers.permute(2, 0, 1, 3)

    def _center_index(self, first_run: int, runs: int) -> torch.Tensor:
        """The entries of the centers' array that hold these runs, wrapping around in a ring."""
        held = self.buffers[CENTERS].tensor
        return torch.arange(first_run, first_run + runs, device=held.device) % max(len(held), 1)

    def reordered(self, rows: Sequence[int], length: int) -> Storage:
        """Gather the first `length` tokens of `rows`, so that row `i` is the old row `rows[i]`.

        Returns this storage, changed in place, if the batch keeps its size, and otherwise a new one.
        """
        if len(rows) == self.format.batch:
            target, moves = self, [(to, source) for to, source in enumerate(rows) if to != source]
        else:
            target = Storage(self.format._replace(batch=len(rows)), self.capacity)
            moves = list(enumerate(rows))
            target.set_length(length)
        slots = min(length, self.capacity)
        if moves and slots:
            pairs = zip(target.buffers, self.buffers, strict=True)
            arrays = [(new.tensor, old.tensor, cdiv(slots, old.run)) for new, old in pairs]
            move_rows(arrays, tuple(moves), self.format.device)
            target.invalidate_views()
        if target is not self:
            for buffer in self.buffers:
                buffer.hold_for_stream()
        return target
