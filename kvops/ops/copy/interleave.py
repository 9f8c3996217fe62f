"""`kvops.interleave`: two tensors as alternating elements of one, or as the parts of a complex tensor."""

from collections.abc import Callable
from typing import Any

import torch

from kvops.devices import backend
from kvops.formats.layout import Layout, Signature, signature
from kvops.ops import checks
from kvops.ops.checks import Shaped
from kvops.ops.copy import reference
from kvops.ops.copy.pairs import plan_pairs
from kvops.ops.copy.transfer import Part, Transfer, cached_plan, stage_if_overlapping
from kvops.ops.library import check_in_place, check_inputs, define, direct
from kvops.torch_internals import bump_versions


def interleave(
    a: torch.Tensor, b: torch.Tensor, *, dtype: torch.dtype | None = None, out: torch.Tensor | None = None
) -> torch.Tensor:
    """`torch.stack((a, b), -1)` converted to `dtype`; with a complex `dtype`, `a + b * 1j`.

    Args:
        a, b: two tensors of one shape `[...]` on one device, with any strides.
        dtype: the result's dtype; by default the promoted dtype of `a` and `b`. Only for real inputs.
        out: optional, in the result's shape with any strides. It sets the result's dtype.

    Returns:
        `out`, or a new contiguous tensor: `[..., 2]`, or `[...]` where real inputs make a complex result.
    """
    if dtype is not None:
        checks.check_dtype("dtype", dtype, checks.COPYABLE)
    if direct(a, b) and (out is None or direct(out)):
        return _run(a, b, dtype, out)
    if out is None:
        check_inputs(a=a, b=b)
        _check(a, b, dtype, None)
        return _operator(a, b, dtype)
    check_in_place("interleave", a=a, b=b, out=out)
    _check(a, b, dtype, out)
    return out.copy_(_operator(a, b, None if a.is_complex() or b.is_complex() else out.dtype))


def _check(
    a: Shaped, b: Shaped, dtype: torch.dtype | None, out: Shaped | None
) -> tuple[list[int], torch.dtype]:
    """Validates an interleave's arguments, and returns the result's shape and dtype."""
    checks.check_device("b", b, a.device)
    checks.check_shape("b", b, a.shape)
    promoted = checks.promote("a and b", [a.dtype, b.dtype])
    if dtype is not None and promoted.is_complex:
        raise TypeError(f"a and b are {promoted}: expected real tensors when dtype is given")
    if out is not None and dtype is not None:
        checks.check_dtype("out", out.dtype, [dtype])
    elif out is not None:
        checks.check_castable(promoted, out.dtype)
    dtype = out.dtype if out is not None else dtype or promoted
    shape = [*a.shape] if dtype.is_complex and not promoted.is_complex else [*a.shape, 2]
    if out is not None:
        checks.check_out(out, shape, a.device)
    return shape, dtype


@cached_plan
def _plan(
    a_signature: Signature, b_signature: Signature, dtype: torch.dtype | None, out: Signature | None
) -> tuple[Layout, Callable[..., None]]:
    """The result's layout, and a function of `(out, a, b)` that fills the result.

    Complex inputs take two strided copies. Real inputs take the interleave kernel, or its torch reference.
    """
    a, b = Layout(*a_signature), Layout(*b_signature)
    result = None if out is None else Layout(*out)
    shape, dtype = _check(a, b, dtype, result)
    result = result or Layout.dense(shape, dtype, a.device)
    promoted = torch.promote_types(a.dtype, b.dtype)
    if promoted.is_complex or not result.numel:
        first = result._replace(shape=a.shape, strides=result.strides[: len(a.shape)])
        return result, Transfer([Part(first, a), Part(first.shift(result.strides[-1]), b)])

    pairs = result.as_real() if dtype.is_complex else result
    launch = None if backend(a.device) == "torch" else plan_pairs(pairs, [a, b], promoted)

    def run(dst: torch.Tensor, first: torch.Tensor, second: torch.Tensor) -> None:
        if launch is None:
            reference.interleave(
                torch.view_as_real(dst) if dst.is_complex() else dst, first, second, promoted
            )
        else:
            launch(dst.data_ptr(), first.data_ptr(), second.data_ptr())

    return result, run


def _run(
    a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype | None, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Interleaves plain tensors by the cached plan. This is also the operator's implementation."""
    if out is not None:
        a, b = stage_if_overlapping(out, a), stage_if_overlapping(out, b)
    result, run = _plan(signature(a), signature(b), dtype, None if out is None else signature(out))
    if out is None:
        out = result.empty()
    else:
        bump_versions((out,))
    run(out, a, b)
    return out


def _fake(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """The operator's result with only a shape and a dtype, for tracing by torch.compile."""
    shape, dtype = _check(a, b, dtype, None)
    return a.new_empty(shape, dtype=dtype)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    """Saves what `_backward` needs: whether each input is complex."""
    ctx.complex_inputs = [x.is_complex() for x in inputs[:2]]


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
    """The gradient of interleave: `grad` split into the parts that came from `a` and from `b`."""
    if grad.is_complex() and not any(ctx.complex_inputs):
        return grad.real, grad.imag, None
    pieces = zip(grad.unbind(-1), ctx.complex_inputs, strict=True)
    return *(piece if is_complex else piece.real for piece, is_complex in pieces), None


_operator = define(
    "interleave(Tensor a, Tensor b, ScalarType? dtype) -> Tensor",
    _run,
    _fake,
    save=_setup_context,
    backward=_backward,
)
