"""Whether strided views share memory, so that a copy or a sum can protect its input from its output.

numpy's `may_share_memory` decides this from addresses, shapes and strides, without reading any memory.
"""

import functools
import types

import numpy as np

from kvops.formats.layout import Layout, merge_axes

_MAX_WORK = 10_000  # bounds numpy's search: the problem is NP-complete, but real views take a few steps


def _address_only_array(layout: Layout, address: int) -> np.ndarray:
    """A numpy array with the layout's strides at a made-up address. Reading its elements would crash."""
    axes = merge_axes(layout.shape, layout.strides)
    interface = {
        "version": 3,
        "data": (2**62 + address + layout.offset, True),
        "typestr": f"|V{layout.dtype.itemsize}",
        "shape": tuple(axis.size for axis in axes),
        "strides": tuple(axis.strides[0] * layout.dtype.itemsize for axis in axes),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


@functools.lru_cache(maxsize=1024)
def may_overlap(a: Layout, b: Layout, distance: int) -> bool:
    """Whether `a` may share a byte with `b`, whose tensor starts `distance` bytes after a's."""
    return np.may_share_memory(
        _address_only_array(a, 0),
        _address_only_array(b, distance),
        max_work=_MAX_WORK,  # type: ignore[arg-type]
    )


def overlap_distances(a: Layout, b: Layout) -> range:
    """The distances in bytes, from a's tensor to b's, at which the two layouts' address ranges intersect.

    This is the cheap first test: only at such a distance does a caller need `may_overlap`.
    """
    if not (a.numel and b.numel):
        return range(0)
    return range(a.offset - b.offset - b.span + 1, a.offset - b.offset + a.span)


def check_no_self_overlap(name: str, layout: Layout) -> None:
    """Raises if two elements of a destination share an address, as in an expanded tensor."""
    if not layout.numel:
        return
    reach = 1
    axes = merge_axes(layout.shape, layout.strides)
    for count, (size, (stride,)) in enumerate(axes):
        if stride < reach:
            # This axis' stride lands inside the block that the faster axes span. The elements may still fall
            # into that block's gaps, so test exactly.
            shape, strides = tuple(a.size for a in axes[:count]), tuple(a.strides[0] for a in axes[:count])
            block = layout._replace(shape=shape, strides=strides)
            rest = layout._replace(shape=(*shape, size - 1), strides=(*strides, stride)).shift(stride)
            if may_overlap(block, rest, 0):
                raise ValueError(
                    f"{name} overlaps itself (shape {list(layout.shape)}, strides {list(layout.strides)}): "
                    "expected a separate place for each element"
                )
        reach += (size - 1) * stride
