"""Where a tensor's elements lie, as plain hashable values that plans are cached on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from kvops.torch_internals import empty_strided

VECTOR_BYTES = 16  # the widest load of every GPU that Triton targets

# A Layout's first five fields as a bare tuple, which is three times cheaper to build.
Signature = tuple[Any, ...]


def signature(x: torch.Tensor) -> Signature:
    """The cache key for a plan that takes `x`: all that the plan may depend on. `Layout(*key)` expands it."""
    return x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % VECTOR_BYTES


def cdiv(a: int, b: int) -> int:
    """`a / b`, rounded up."""
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return cdiv(a, multiple) * multiple


def power_of_two(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


class Layout(NamedTuple):
    """A strided view that starts `offset` bytes past some tensor's first element."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    misalignment: int = 0  # that tensor's address, modulo VECTOR_BYTES
    offset: int = 0

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Layout:
        """The layout of `torch.empty(shape)`."""
        strides = tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(tuple(shape), strides, dtype, device)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def span(self) -> int:
        """Bytes from the start of the first element to the end of the last."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if self.numel else 0

    @property
    def alignment(self) -> int:
        """The largest power of two, up to VECTOR_BYTES, that divides the view's address."""
        return math.gcd(self.misalignment + self.offset, VECTOR_BYTES)

    @property
    def vector_grain(self) -> int:
        """Elements in the widest load along the last axis."""
        if self.strides[-1] != 1:
            return 1
        strides = (stride for size, stride in zip(self.shape, self.strides[:-1], strict=False) if size != 1)
        return grain(self.dtype, self.alignment, self.shape[-1], *strides)

    def shift(self, elements: int) -> Layout:
        """The same view, starting `elements` later in memory."""
        return self._replace(offset=self.offset + elements * self.dtype.itemsize)

    def narrow(self, dim: int, start: int, length: int) -> Layout:
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        return self._replace(shape=shape).shift(start * self.strides[dim])

    def transpose(self, a: int, b: int) -> Layout:
        order = [{a: b, b: a}.get(axis, axis) for axis in range(len(self.shape))]
        return self._replace(
            shape=tuple(self.shape[i] for i in order), strides=tuple(self.strides[i] for i in order)
        )

    def expand(self, shape: Sequence[int]) -> Layout:
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self._replace(shape=tuple(shape), strides=(0,) * (len(shape) - len(strides)) + tuple(strides))

    def as_real(self) -> Layout:
        """`torch.view_as_real`."""
        strides = (*(2 * stride for stride in self.strides), 1)
        return self._replace(shape=(*self.shape, 2), strides=strides, dtype=self.dtype.to_real())

    def empty(self) -> torch.Tensor:
        """A new tensor for a dense layout."""
        return empty_strided(self.shape, self.strides, self.dtype, self.device)

    def view(self, x: torch.Tensor) -> torch.Tensor:
        """This layout as a real view of `x`, the tensor that it was derived from."""
        return x.as_strided(self.shape, self.strides, x.storage_offset() + self.offset // x.itemsize)


class Axis(NamedTuple):
    """An axis that several tensors of one shape walk together, with its stride in each."""

    size: int
    strides: tuple[int, ...]


def merge_axes(shape: Sequence[int], *strides: Sequence[int]) -> list[Axis]:
    """Coalesce the axes of tensors that have one `shape`, and one set of `strides` each.

    Returns the fewest axes that visit the same elements, ordered from the first tensor's smallest stride up.
    """
    axes = [Axis(size, tuple(steps)) for size, *steps in zip(shape, *strides, strict=True) if size != 1]
    merged: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: (axis.strides[0] == 0, axis.strides)):
        if merged and axis.strides == tuple(merged[-1].size * stride for stride in merged[-1].strides):
            merged[-1] = Axis(merged[-1].size * axis.size, merged[-1].strides)
        else:
            merged.append(axis)
    return merged


def grain(dtype: torch.dtype, alignment: int, *multiples: int) -> int:
    """Elements in the widest vector load that stays aligned.

    `alignment` is the address's, in bytes. `multiples` are sizes and strides in elements, which the result
    must divide.
    """
    return math.gcd(max(alignment // dtype.itemsize, 1), *multiples)
