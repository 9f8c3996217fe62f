"""The public copies into an existing tensor: `kvops.copy`, `kvops.slice_set` and `kvops.copy2d`.

Plain tensors go straight to the kernel. Under torch.compile or another tracer, an operator computes the
converted source and torch writes it into `dst` (kvops/ops/library.py says why).
"""

import torch

from kvops.formats.layout import Layout, Signature, signature
from kvops.ops import checks
from kvops.ops.checks import Shaped, integer
from kvops.ops.copy.transfer import Part, Transfer, cached_plan, copy_into
from kvops.ops.library import check_in_place, define, direct
from kvops.ops.overlap import check_no_self_overlap
from kvops.torch_internals import bump_versions


def copy(dst: torch.Tensor, src: torch.Tensor) -> torch.Tensor:
    """`dst.copy_(src)` on one device, with broadcasting and dtype conversion. Conversion to fp8 saturates.

    Args:
        dst: any shape and strides, as long as it does not overlap itself.
        src: any shape that broadcasts to `dst.shape`, with any strides. It may overlap `dst`.

    Returns:
        `dst`.
    """
    if not direct(dst, src):
        check_in_place("copy", dst=dst, src=src)
        _check_copy(dst, src)
        return dst.copy_(convert(src, dst.dtype))
    _plan_copy(signature(dst), signature(src))(dst, src)
    bump_versions((dst,))
    return dst


def slice_set(dst: torch.Tensor, src: torch.Tensor, dim: int, offset: int) -> torch.Tensor:
    """`dst.narrow(dim, offset, n).copy_(src)`, converting as `copy` does.

    Args:
        dst: `[..., length, ...]`, with any strides.
        src: `[..., n, ...]`: the shape of `dst` except along `dim`, with any strides.
        dim: the axis of the slice. It may be negative.
        offset: where the slice starts, from 0 to `length - n`.

    Returns:
        `dst`.
    """
    dim, offset = integer("dim", dim), integer("offset", offset)
    if not direct(dst, src):
        check_in_place("slice_set", dst=dst, src=src)
        dim = _check_slice(dst, src, dim, offset)
        dst.narrow(dim, offset, src.shape[dim]).copy_(convert(src, dst.dtype))
        return dst
    _plan_slice(signature(dst), signature(src), dim, offset)(dst, src)
    bump_versions((dst,))
    return dst


def copy2d(
    dst: torch.Tensor,
    src: torch.Tensor,
    rows: int,
    cols: int,
    *,
    dst_stride: int,
    src_stride: int,
    dst_offset: int = 0,
    src_offset: int = 0,
) -> torch.Tensor:
    """Copies a `[rows, cols]` block between two flat buffers, as `cudaMemcpy2D` does. Units are elements.

    For each `r < rows` and `c < cols`:

        dst[dst_offset + r * dst_stride + c] = src[src_offset + r * src_stride + c]

    Args:
        dst, src: contiguous tensors of any shapes, with one dtype and device. Each is indexed as `[numel]`.
        rows, cols: the block's size.
        dst_stride, src_stride: the distance between the starts of two rows. Rows of `dst` may not overlap.
        dst_offset, src_offset: the index of the block's first element.

    Returns:
        `dst`.
    """
    rows, cols = integer("rows", rows, 0), integer("cols", cols, 0)
    dst_stride, dst_offset = integer("dst_stride", dst_stride, 0), integer("dst_offset", dst_offset, 0)
    src_stride, src_offset = integer("src_stride", src_stride, 0), integer("src_offset", src_offset, 0)
    launchable = direct(dst, src)
    if not launchable:
        check_in_place("copy2d", dst=dst, src=src)
    _check_device_and_dtypes(dst, src)
    checks.check_dtype("src", src.dtype, [dst.dtype])
    _check_block("dst", dst, rows, cols, dst_stride, dst_offset)
    _check_block("src", src, rows, cols, src_stride, src_offset)
    if rows == 0 or cols == 0:
        return dst
    if rows > 1 and dst_stride < cols:
        raise ValueError(f"dst_stride is {dst_stride}, so rows overlap: expected at least cols, {cols}")

    if launchable:
        target = _block_layout(dst, rows, cols, dst_stride, dst_offset)
        _plan_part(target, _block_layout(src, rows, cols, src_stride, src_offset))(dst, src)
        bump_versions((dst,))
    else:
        row, col = torch.arange(rows, device=dst.device), torch.arange(cols, device=dst.device)
        index = dst_offset + row[:, None] * dst_stride + col
        dst.view(-1)[index] = _read_block(src, rows, cols, src_stride, src_offset)
    return dst


def _check_device_and_dtypes(dst: Shaped, src: Shaped) -> None:
    checks.check_device("src", src, dst.device)
    checks.check_dtype("dst", dst.dtype, checks.COPYABLE)
    checks.check_conversion("src", src.dtype, dst.dtype)


def _check_copy(dst: Shaped, src: Shaped) -> None:
    """Validates the arguments of `copy`: devices, dtypes, and that `src` broadcasts to `dst`."""
    _check_device_and_dtypes(dst, src)
    extra = len(dst.shape) - len(src.shape)
    if extra < 0 or any(size != 1 and size != dst.shape[extra + i] for i, size in enumerate(src.shape)):
        raise ValueError(
            f"src has shape {list(src.shape)}: expected one that broadcasts to {list(dst.shape)}"
        )


def _check_slice(dst: Shaped, src: Shaped, dim: int, offset: int) -> int:
    """Validates the arguments of `slice_set`, and returns `dim` as a non-negative axis."""
    _check_device_and_dtypes(dst, src)
    dim = checks.axis(dim, len(dst.shape))
    checks.check_same_except("src", src, dst.shape, dim)
    if offset < 0 or offset + src.shape[dim] > dst.shape[dim]:
        raise IndexError(
            f"offset is {offset} for {src.shape[dim]} elements along dim {dim}: "
            f"expected them to lie within dst's {dst.shape[dim]}"
        )
    return dim


def _check_block(name: str, x: torch.Tensor, rows: int, cols: int, stride: int, offset: int) -> None:
    """Raises unless `x` is contiguous and `copy2d`'s block lies within it."""
    if not x.is_contiguous():
        raise ValueError(f"{name} has strides {list(x.stride())}: expected a contiguous tensor")
    end = offset + (rows - 1) * stride + cols
    if rows > 0 and cols > 0 and end > x.numel():
        raise IndexError(
            f"{name}_offset {offset} and {name}_stride {stride} put the block's end at {end}: "
            f"expected it within {name}'s {x.numel()} elements"
        )


def _block_layout(x: torch.Tensor, rows: int, cols: int, stride: int, offset: int) -> Layout:
    """The layout of `copy2d`'s `[rows, cols]` block within the flat tensor `x`."""
    return Layout((rows, cols), (stride, 1), *signature(x)[2:]).shift(offset)


@cached_plan
def _plan_part(dst: Layout, src: Layout) -> Transfer:
    """The `Transfer` that broadcasts `src` into `dst`, which may be a part of its tensor."""
    check_no_self_overlap("dst", dst)
    return Transfer([Part(dst, src.expand(dst.shape))])


@cached_plan
def _plan_copy(dst_signature: Signature, src_signature: Signature) -> Transfer:
    dst, src = Layout(*dst_signature), Layout(*src_signature)
    _check_copy(dst, src)
    return _plan_part(dst, src)


@cached_plan
def _plan_slice(dst_signature: Signature, src_signature: Signature, dim: int, offset: int) -> Transfer:
    dst, src = Layout(*dst_signature), Layout(*src_signature)
    dim = _check_slice(dst, src, dim, offset)
    return _plan_part(dst.narrow(dim, offset, src.shape[dim]), src)


def _run_convert(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The `convert` operator: a new contiguous copy of `x` in `dtype`, by kvops' conversion rules."""
    checks.check_conversion("x", x.dtype, dtype)
    result = Layout.dense(x.shape, dtype, x.device).empty()
    copy_into(result, x)
    return result


def _run_read_block(x: torch.Tensor, rows: int, cols: int, stride: int, offset: int) -> torch.Tensor:
    """The `read_block` operator: `copy2d`'s source block as a new `[rows, cols]` tensor."""
    _check_block("src", x, rows, cols, stride, offset)
    return _run_convert(_block_layout(x, rows, cols, stride, offset).view(x), x.dtype)


convert = define(
    "convert(Tensor x, ScalarType dtype) -> Tensor",
    _run_convert,
    lambda x, dtype: x.new_empty(x.shape, dtype=dtype),
)
_read_block = define(
    "read_block(Tensor x, SymInt rows, SymInt cols, SymInt stride, SymInt offset) -> Tensor",
    _run_read_block,
    lambda x, rows, cols, stride, offset: x.new_empty((rows, cols)),
    tags=(torch.Tag.needs_exact_strides,),
)
