"""Telling whether tensors' values have changed, by any route. It is private to kvops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from kvops import kernels
from kvops.devices import backend, hardware
from kvops.formats.layout import Layout, cdiv
from kvops.ops.sum import reference

SECTOR_BYTES, CHUNK_BYTES, TILE = 32, 1 << 20, 512


class Digest:
    """Each call reads the tensors where they lie now. Equal results mean equal bytes, among those it reads.

    With `sample_bytes`, it reads about so many of each tensor, evenly spread. The tensors are on `device`.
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
        """An int64 vector on the device."""
        if self._launch is None:
            return reference.column_sums(map(_sampled_sectors, self._byte_views, self._steps))
        out = self._result.empty()
        self._launch(out.data_ptr(), self._chunks.data_ptr())
        return out


def _storage_bytes(x: torch.Tensor) -> torch.Tensor:
    """From its first element to its last."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    start, nbytes = x.storage_offset() * x.itemsize, span * x.itemsize
    return x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage(), start, (nbytes,), (1,))


def _chunks(x: torch.Tensor, step: int) -> Iterator[tuple[int, int, int]]:
    size = CHUNK_BYTES * step
    return ((x.data_ptr() + start, min(size, len(x) - start), step) for start in range(0, len(x), size))


def _sampled_sectors(x: torch.Tensor, step: int) -> torch.Tensor:
    return x if step == 1 else x.unfold(0, SECTOR_BYTES, SECTOR_BYTES * step)
