"""Checksums of tensors' bytes, by which `kvops.hf` detects that a model's weights have changed.

Unlike a tensor's version counter, a checksum also sees writes through `.data` or by another library's kernel.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from kvops import kernels
from kvops.devices import backend, hardware
from kvops.formats.layout import Layout, cdiv
from kvops.ops.sum import reference

SECTOR_BYTES, CHUNK_BYTES, TILE = 32, 1 << 20, 512


class Digest:
    """A checksum of fixed tensors on `device`. Each call reads their memory again, in one launch.

    Equal results mean that the bytes read are unchanged. With `sample_bytes`, only about that many bytes of
    each tensor are read, evenly spread.
    """

    def __init__(
        self, tensors: Sequence[torch.Tensor], device: torch.device, sample_bytes: int | None = None
    ) -> None:
        self._byte_views = [_storage_bytes(x) for x in tensors if x.numel()]
        self._steps = [cdiv(len(x), sample_bytes) | 1 if sample_bytes else 1 for x in self._byte_views]
        self._launch = None
        if backend(device) != "torch" and self._byte_views:
            chunks = [
                chunk for each in zip(self._byte_views, self._steps, strict=True) for chunk in _chunks(*each)
            ]
            self._chunks = torch.tensor(chunks, device=device)
            self._result = Layout.dense((len(chunks),), torch.int64, device)
            tile = min(hardware(device).tile(TILE), TILE)
            self._launch = kernels.launch.Launch(kernels.sum.digest.digest, device, len(chunks), TILE=tile)

    def __call__(self) -> torch.Tensor:
        """The checksum now, as an int64 vector on the device. The host does not wait for it."""
        if self._launch is None:
            return reference.column_sums(map(_sampled_sectors, self._byte_views, self._steps))
        out = self._result.empty()
        self._launch(out.data_ptr(), self._chunks.data_ptr())
        return out


def _storage_bytes(x: torch.Tensor) -> torch.Tensor:
    """A flat uint8 view of the memory from the first element of `x` to its last, gaps included."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    start, nbytes = x.storage_offset() * x.itemsize, span * x.itemsize
    return x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage(), start, (nbytes,), (1,))


def _chunks(x: torch.Tensor, step: int) -> Iterator[tuple[int, int, int]]:
    """Cuts the bytes `x` into the kernel's work items, one for each program: (address, bytes, step)."""
    size = CHUNK_BYTES * step
    return ((x.data_ptr() + start, min(size, len(x) - start), step) for start in range(0, len(x), size))


def _sampled_sectors(x: torch.Tensor, step: int) -> torch.Tensor:
    """A view of every `step`th sector of the bytes `x`, for the torch back end."""
    return x if step == 1 else x.unfold(0, SECTOR_BYTES, SECTOR_BYTES * step)
