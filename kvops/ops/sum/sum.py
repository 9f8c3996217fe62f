"""`kvops.sum`: its argument checks, its choice of accumulator, and its operators for autograd and tracing."""

import numbers
import struct
from collections.abc import Sequence
from typing import Any

import torch

from kvops.devices import backend
from kvops.formats.layout import Layout, Signature, signature
from kvops.ops import checks
from kvops.ops.checks import Shaped, integer
from kvops.ops.copy.copy import convert
from kvops.ops.copy.transfer import cached_plan, stage_if_overlapping
from kvops.ops.library import check_in_place, check_inputs, define, direct
from kvops.ops.sum import reference
from kvops.ops.sum.sum_plan import SumLaunch, plan_sum
from kvops.torch_internals import bump_versions

SUMMABLE = (torch.bool, *checks.INTEGERS, *checks.FLOATS)


def sum(
    x: torch.Tensor,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    beta: float = 0,
) -> torch.Tensor:
    """`torch.sum` on any strides, with bitwise the same result on every run.

    Args:
        x: any shape and strides; bool, an integer type, fp16, bf16, fp32 or fp64.
        dim: the axis or axes to sum over; by default all.
        keepdim: whether the summed axes stay, with size 1.
        dtype: the result's dtype, rounded to once at the end. By default that of a float `x`, and else int64.
        out: optional, in the result's shape with any strides. It gets `sum + beta * out`, in its own dtype.
        beta: needs `out` unless it is 0, and then `out` is never read.

    Returns:
        `out`, or a new tensor: the shape of `x` without the summed axes, or with `keepdim` with 1 for each.
    """
    listed = dim if isinstance(dim, list | tuple) else () if dim is None else [dim]
    dims = tuple([integer("dim", d) for d in listed])
    if not isinstance(keepdim, bool):
        raise TypeError(f"keepdim is {keepdim!r}: expected True or False")
    if dtype is not None:
        checks.check_dtype("dtype", dtype, SUMMABLE)
    if not isinstance(beta, int | float | numbers.Real):
        raise TypeError(f"beta is {beta!r}: expected a real number")
    if out is None and beta != 0:
        raise ValueError(f"beta is {beta}, but there is no out to add to: expected out, or a beta of 0")

    if direct(x) and (out is None or direct(out)):
        return _run(x, dims, keepdim, dtype, out, beta)
    if out is None:
        check_inputs(x=x)
        return _operator(x, dims, keepdim, _check(x, dims, keepdim, dtype, None)[2])
    check_in_place("sum", x=x, out=out)
    _check(x, dims, keepdim, dtype, out)
    if beta == 0:
        return out.copy_(_operator(x, dims, keepdim, out.dtype))
    return out.copy_(
        _add_operator(x, dims, keepdim, out, beta if out.is_floating_point() else _beta_as_int64(beta))
    )


def _check(
    x: Shaped, dims: Sequence[int], keepdim: bool, dtype: torch.dtype | None, out: Shaped | None
) -> tuple[list[int], list[int], torch.dtype]:
    """Validates a sum's arguments. Returns the summed axes (from 0), and the result's shape and dtype."""
    checks.check_dtype("x", x.dtype, SUMMABLE)
    ndim = len(x.shape)
    named = [checks.axis(dim, max(ndim, 1)) for dim in dims]
    if len(set(named)) != len(named):
        raise ValueError(f"dim is {list(dims)}: expected each axis at most once")
    summed = [dim for dim in range(ndim) if dim in named or not named]
    shape = [1 if dim in summed else x.shape[dim] for dim in range(ndim) if keepdim or dim not in summed]
    if out is not None:
        checks.check_dtype("out", out.dtype, SUMMABLE if dtype is None else [dtype])
        checks.check_out(out, shape, x.device)
        dtype = out.dtype
    dtype = dtype or (x.dtype if x.dtype.is_floating_point else torch.int64)
    if not checks.can_hold(dtype, x.dtype):
        raise TypeError(
            f"x is {x.dtype} and the result would be {dtype}: expected a type that can hold its sum"
        )
    return summed, shape, dtype


def _accumulator_dtype(source: torch.dtype, result: torch.dtype) -> torch.dtype:
    """The dtype to sum in. As a rule: fp32 for 16-bit floats, fp64 for wider floats, int64 for integers."""
    if source.is_floating_point:
        return torch.float32 if source.itemsize == 2 and result != torch.float64 else torch.float64
    # Only 64-bit integers can overflow an int64 sum, and a float result must not wrap around.
    return torch.float64 if result.is_floating_point and source.itemsize == 8 else torch.int64


def _beta_as_int64(beta: float) -> int:
    """`beta` for an integer `out`, wrapped into int64, which gives the same products modulo 2**64."""
    if beta % 1 != 0:
        raise ValueError(f"beta is {beta}: expected a whole number, since out holds integers")
    return (int(beta) + 2**63) % 2**64 - 2**63


@cached_plan
def _plan(
    x_signature: Signature,
    dims: tuple[int, ...],
    keepdim: bool,
    dtype: torch.dtype | None,
    out: Signature | None,
    add: bool,
) -> tuple[Layout, list[int], SumLaunch | None]:
    """The result's layout, the summed axes, and the launch (None for torch, or for an empty result).

    `add` says that `beta` is not 0.
    """
    x = Layout(*x_signature)
    result = None if out is None else Layout(*out)
    summed, shape, dtype = _check(x, dims, keepdim, dtype, result)
    result = result or Layout.dense(shape, dtype, x.device)
    if backend(x.device) == "torch" or not result.numel:
        return result, summed, None
    kept = [dim for dim in range(len(shape)) if not (keepdim and dim in summed)]
    target = result._replace(
        shape=tuple(shape[i] for i in kept), strides=tuple(result.strides[i] for i in kept)
    )
    return result, summed, plan_sum(target, x, summed, _accumulator_dtype(x.dtype, dtype), add)


def _run(
    x: torch.Tensor,
    dims: Sequence[int],
    keepdim: bool,
    dtype: torch.dtype | None,
    out: torch.Tensor | None = None,
    beta: float = 0,
) -> torch.Tensor:
    """Sums a plain tensor by the cached plan. This is also the implementation of both operators."""
    if out is None:
        result, summed, launch = _plan(signature(x), tuple(dims), keepdim, dtype, None, False)
        out = result.empty()
    else:
        x = stage_if_overlapping(out, x)
        _, summed, launch = _plan(signature(x), tuple(dims), keepdim, dtype, signature(out), bool(beta))
        beta = float(beta) if out.is_floating_point() else _beta_as_int64(beta)
        bump_versions((out,))
    if launch is not None:
        bits = beta if isinstance(beta, int) else struct.unpack("q", struct.pack("d", beta))[0]
        launch(out.data_ptr(), x.data_ptr(), bits)
    elif out.numel():
        reference.sum(out, x, summed, beta, _accumulator_dtype(x.dtype, out.dtype))
    return out


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    """Saves what `_backward` needs: the input's shape and dtype, and the result's shape under `keepdim`."""
    x, dims, _, dtype = inputs
    ctx.shape, ctx.dtype, ctx.kept_shape = x.shape, x.dtype, _check(x, dims, True, dtype, None)[1]


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
    """The gradient of sum: `grad` broadcast back to the input's shape."""
    return grad.to(ctx.dtype).reshape(ctx.kept_shape).expand(ctx.shape), None, None, None


_operator = define(
    "sum(Tensor x, int[] dims, bool keepdim, ScalarType dtype) -> Tensor",
    _run,
    lambda x, dims, keepdim, dtype: x.new_empty(_check(x, dims, keepdim, dtype, None)[1], dtype=dtype),
    save=_setup_context,
    backward=_backward,
)
# `sum + beta * addend` as a new tensor, since an operator may not mutate the user's `out`.
_add_operator = define(
    "sum_add(Tensor x, int[] dims, bool keepdim, Tensor addend, Scalar beta) -> Tensor",
    lambda x, dims, keepdim, addend, beta: _run(x, dims, keepdim, None, convert(addend, addend.dtype), beta),
    lambda x, dims, keepdim, addend, beta: addend.new_empty(addend.shape),
)
