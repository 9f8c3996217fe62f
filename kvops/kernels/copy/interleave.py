"""The kernel behind `kvops.interleave`. Two strided copies would write every memory sector twice."""

import triton
import triton.language as tl

from kvops.kernels.elements import convert
from kvops.kernels.interpreter import int64
from kvops.kernels.launch import chain
from kvops.kernels.tiles import locate, pointers, row_pointers


@triton.jit
def interleave(
    dst,
    first,
    second,
    walk,
    pair_stride,
    TILE: tl.constexpr,
    PROMOTED: tl.constexpr,
    PACKED: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Writes `first` to `dst[..., 0]` and `second` to `dst[..., 1]`. A program handles one tile of each.

    Values are converted to PROMOTED, the sources' common dtype, and then to the destination's. PACKED says
    that the pairs are contiguous, so they are stored as whole vectors. With only one source in TILE the
    second element of each pair is 0, which copies a real tensor into a complex one.
    """
    TYPE: tl.constexpr = TILE.tensors[0].dtype
    row, col, mask = locate(tl.program_id(0), walk, TILE)
    chain(CHAINED)
    a = tl.load(pointers(first, row, col, walk, TILE, 1), mask)
    a = convert(convert(a, TILE.tensors[1].dtype, PROMOTED, NATIVE_FP8), PROMOTED, TYPE, NATIVE_FP8)
    if len(TILE.tensors) == 3:
        b = tl.load(pointers(second, row, col, walk, TILE, 2), mask)
        b = convert(convert(b, TILE.tensors[2].dtype, PROMOTED, NATIVE_FP8), PROMOTED, TYPE, NATIVE_FP8)
    else:
        b = tl.zeros_like(a)

    if PACKED:
        slot = int64(tl.program_id(0) % walk.col_tiles) * (2 * TILE.cols) + tl.arange(0, 2 * TILE.cols)
        slots = int64(walk.col_axis.size) // TILE.col_grain * (2 * TILE.col_grain)
        target = row_pointers(dst, row, walk, TILE, 0)[:, None] + slot[None, :]
        tl.store(target, tl.interleave(a, b), (row < walk.rows)[:, None] & (slot < slots)[None, :])
    else:
        target = pointers(dst, row, col, walk, TILE, 0)
        tl.store(target, a, mask)
        tl.store(target + pair_stride, b, mask)
