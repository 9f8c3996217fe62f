"""Planning the interleave kernel, for `kvops.interleave` and for copies from real to complex."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from kvops import kernels
from kvops.devices import hardware
from kvops.formats.layout import Layout, grain, merge_axes
from kvops.ops.copy import tiling


def plan_pairs(dst: Layout, sources: Sequence[Layout], promoted: torch.dtype) -> kernels.launch.Launch:
    """Plans the launch that fills `dst[..., i]` from `sources[i]`, where `dst` is `[..., 2]`.

    Values are converted to `promoted`, and then to the dtype of `dst`. With one source, `dst[..., 1]` is 0.
    The launch takes the addresses of `dst` and of the two sources.
    """
    gpu = hardware(dst.device)
    pair_stride = dst.strides[-1]
    layouts = [dst._replace(shape=dst.shape[:-1], strides=dst.strides[:-1]), *sources]
    if all(layout.dtype == promoted for layout in layouts):
        # Nothing is converted, so move raw bits: NaN payloads survive, and dtypes share a kernel.
        promoted = tiling.WORDS[promoted.itemsize]
        layouts = [layout._replace(dtype=promoted) for layout in layouts]

    axes = merge_axes(layouts[0].shape, *(layout.strides for layout in layouts))
    walk, tile, programs = tiling.tile_axes(axes, layouts, gpu)
    packed = pair_stride == 1 and walk.col_axis.strides[0] == 2
    row_strides = (axis.strides[0] for axis in walk.row_axes)
    store_grain = grain(dst.dtype, dst.alignment, 2 * tile.col_grain, *row_strides) if packed else 1
    target = replace(tile.tensors[0], unit_axis=-1, grain=store_grain)
    return kernels.launch.Launch(
        kernels.copy.interleave.interleave,
        dst.device,
        programs,
        walk=walk,
        pair_stride=pair_stride,
        TILE=replace(tile, tensors=(target, *tile.tensors[1:])),
        PROMOTED=kernels.elements.TYPES[promoted],
        PACKED=packed,
        NATIVE_FP8=gpu.native_fp8,
        CHAINED=gpu.chains_launches,
        num_warps=tiling.THREADS // gpu.warp_size,
    )
