"""`kvops.concat`: `torch.cat` as strided copies, several inputs to a launch."""

from collections.abc import Sequence
from typing import Any

import torch

from kvops.devices import backend
from kvops.formats.layout import Layout, Signature, signature
from kvops.ops import checks
from kvops.ops.checks import Shaped, integer
from kvops.ops.copy.transfer import MAX_JOBS, Part, Transfer, cached_plan
from kvops.ops.library import check_in_place, check_inputs, define, direct
from kvops.torch_internals import bump_versions

SMALL_BYTES = 1 << 20  # many inputs of at most this mean size go to `torch.cat`


def concat(tensors: Sequence[torch.Tensor], dim: int = 0, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """`torch.cat`, but faster on large or strided inputs.

    Args:
        tensors: a list or tuple of tensors on one device, of one shape except along `dim`: `[..., n_i, ...]`.
            Strides are free, and dtypes are promoted as in torch.
        dim: the axis to join along. It may be negative.
        out: optional, `[..., sum(n_i), ...]` with any strides. It sets the result's dtype, and is never
            resized.

    Returns:
        `out`, or a new contiguous tensor `[..., sum(n_i), ...]`.
    """
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"tensors is a {type(tensors).__name__}: expected a list or tuple of tensors")
    if len(tensors) == 0:
        raise ValueError("tensors is empty: expected at least one")
    dim = integer("dim", dim)
    if len(tensors) > MAX_JOBS and (result := _concat_small(tensors, dim, out)) is not None:
        return result
    if direct(*tensors) and (out is None or direct(out)):
        return _run(tensors, dim, None, out)

    named = {f"tensors[{i}]": x for i, x in enumerate(tensors)}
    if out is None:
        check_inputs(**named)
        return _operator(tensors, dim, _check(tensors, dim, None)[1])
    check_in_place("concat", out=out, **named)
    return out.copy_(_operator(tensors, dim, _check(tensors, dim, out)[1]))


def _concat_small(tensors: Sequence[Any], dim: int, out: Any) -> torch.Tensor | None:
    """The fast path for many small inputs: `torch.cat`, whose loop over the inputs is in C++.

    Python takes longer to inspect a small tensor than a GPU takes to copy it. Returns None, with nothing
    written, if the inputs are not small or torch refuses them; the caller's checks then raise kvops' errors.
    """
    first = tensors[0]
    # Never taken under Triton's interpreter, whose purpose is to exercise the kernels.
    if not (direct(first) and (out is None or direct(out))) or backend(first.device) == "interpreter":
        return None
    try:
        if sum(map(torch.Tensor.numel, tensors)) * first.itemsize > SMALL_BYTES * len(tensors):
            return None
        joined = torch.cat(tuple(tensors), dim)
    except (TypeError, ValueError, IndexError, RuntimeError):
        return None
    if not direct(joined) or joined.dtype not in checks.COPYABLE:
        return None
    return joined if out is None and joined.is_contiguous() else _run([joined], dim, None, out)


def _is_concatenated(shape: Sequence[int]) -> bool:
    """False for the shape of `torch.empty(0)`, which torch.cat skips among tensors of any shape."""
    return len(shape) != 1 or shape[0] != 0


def _check(tensors: Sequence[Shaped], dim: int, out: Shaped | None) -> tuple[list[int], torch.dtype]:
    """Validates a concat's arguments, and returns the result's shape and dtype."""
    dtype = checks.promote("tensors", [x.dtype for x in tensors])
    included = [x for x in tensors if _is_concatenated(x.shape)] or [tensors[0]]
    shape = list(included[0].shape)
    dim = checks.axis(dim, len(shape)) if _is_concatenated(shape) else 0
    for i, x in enumerate(tensors):
        checks.check_device(f"tensors[{i}]", x, tensors[0].device)
        if _is_concatenated(x.shape):
            checks.check_same_except(f"tensors[{i}]", x, shape, dim)
    shape[dim] = sum(x.shape[dim] for x in included)
    if out is None:
        return shape, dtype
    checks.check_out(out, shape, tensors[0].device)
    checks.check_castable(dtype, out.dtype)
    return shape, out.dtype


@cached_plan
def _plan(
    signatures: tuple[Signature, ...], dim: int, dtype: torch.dtype | None, out: Signature | None
) -> tuple[Layout, Transfer]:
    """The result's layout, and the `Transfer` that copies each input into its slice of the result."""
    sources = [Layout(*each) for each in signatures]
    result = None if out is None else Layout(*out)
    shape, promoted = _check(sources, dim, result)
    result = result or Layout.dense(shape, dtype or promoted, sources[0].device)
    dim %= len(shape)
    parts, start = [], 0
    for source in sources:
        length = source.shape[dim] if _is_concatenated(source.shape) else 0
        parts.append(Part(result.narrow(dim, start, length), source))
        start += length
    return result, Transfer(parts)


def _run(
    tensors: Sequence[torch.Tensor], dim: int, dtype: torch.dtype | None, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Concatenates plain tensors by the cached plan. This is also the operator's implementation."""
    result, transfer = _plan(
        tuple(map(signature, tensors)), dim, dtype, None if out is None else signature(out)
    )
    if out is None:
        out = result.empty()
    else:
        bump_versions((out,))
    transfer(out, *tensors)
    return out


def _fake(tensors: Sequence[torch.Tensor], dim: int, dtype: torch.dtype) -> torch.Tensor:
    """The operator's result with only a shape and a dtype, for tracing by torch.compile."""
    return tensors[0].new_empty(_check(tensors, dim, None)[0], dtype=dtype)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    """Saves what `_backward` needs: `dim`, and each input's shape and whether it is complex."""
    tensors, ctx.dim, _ = inputs
    ctx.inputs = [(x.shape, x.is_complex()) for x in tensors]


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
    """The gradient of concat: each input gets its own slice of `grad`."""
    grads, start = [], 0
    for shape, is_complex in ctx.inputs:
        piece = grad.new_empty(0)
        if _is_concatenated(shape):
            piece = grad.narrow(ctx.dim, start, shape[ctx.dim])
            start += shape[ctx.dim]
        grads.append(piece if is_complex else piece.real)
    return grads, None, None


_operator = define(
    "concat(Tensor[] tensors, int dim, ScalarType dtype) -> Tensor",
    _run,
    _fake,
    save=_setup_context,
    backward=_backward,
)
