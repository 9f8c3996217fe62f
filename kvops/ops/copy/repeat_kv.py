"""`kvops.repeat_kv`: repeating KV heads for grouped-query attention, as one broadcasting copy."""

from typing import Any

import torch

from kvops.formats.layout import Layout, Signature, signature
from kvops.ops import checks
from kvops.ops.checks import Shaped, integer
from kvops.ops.copy.transfer import Part, Transfer, cached_plan
from kvops.ops.library import check_in_place, check_inputs, define, direct
from kvops.ops.sum.sum import sum
from kvops.torch_internals import bump_versions


def repeat_kv(x: torch.Tensor, n_rep: int, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Repeats each KV head `n_rep` times: `x.repeat_interleave(n_rep, dim=1)`, reading `x` only once.

    Args:
        x: `[batch, kv_heads, tokens, head_dim]`, with any strides.
        n_rep: query heads for each KV head, at least 1.
        out: optional, `[batch, kv_heads * n_rep, tokens, head_dim]` in the dtype of `x`, with any strides.

    Returns:
        `out`, or a new contiguous tensor of that shape. With `n_rep == 1` and no `out`, `x` itself.
    """
    n_rep = integer("n_rep", n_rep, 1)
    if out is not None:
        if direct(x, out):
            return _run(x, n_rep, out)
        check_in_place("repeat_kv", x=x, out=out)
        _check(x, n_rep, out)
        return out.copy_(_operator(x, n_rep))
    if n_rep != 1 and direct(x):
        return _run(x, n_rep)
    check_inputs(x=x)
    _check(x, n_rep, None)
    return x if n_rep == 1 else _operator(x, n_rep)


def _check(x: Shaped, n_rep: int, out: Shaped | None) -> tuple[int, ...]:
    """Validates the arguments of `repeat_kv`, and returns the result's shape."""
    checks.check_four_axes("x", x)
    checks.check_dtype("x", x.dtype, checks.COPYABLE)
    shape = (x.shape[0], x.shape[1] * n_rep, x.shape[2], x.shape[3])
    if out is not None:
        checks.check_out(out, shape, x.device)
        checks.check_dtype("out", out.dtype, [x.dtype])
    return shape


@cached_plan
def _plan(x_signature: Signature, n_rep: int, out: Signature | None) -> tuple[Layout, Transfer]:
    """The result's layout, and the `Transfer` that fills it.

    Both sides are viewed as `[batch, kv_heads, n_rep, tokens, head_dim]`, where the source has stride 0 along
    `n_rep`.
    """
    x = Layout(*x_signature)
    result = None if out is None else Layout(*out)
    shape = _check(x, n_rep, result)
    result = result or Layout.dense(shape, x.dtype, x.device)
    grouped = (*x.shape[:2], n_rep, *x.shape[2:])
    batch, head, *inner = result.strides
    dst = result._replace(shape=grouped, strides=(batch, head * n_rep, head, *inner))
    src = x._replace(shape=grouped, strides=(*x.strides[:2], 0, *x.strides[2:]))
    return result, Transfer([Part(dst, src)])


def _run(x: torch.Tensor, n_rep: int, out: torch.Tensor | None = None) -> torch.Tensor:
    """Repeats a plain tensor's heads by the cached plan. This is also the operator's implementation."""
    result, transfer = _plan(signature(x), n_rep, None if out is None else signature(out))
    if out is None:
        out = result.empty()
    else:
        bump_versions((out,))
    transfer(out, x)
    return out


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    """Saves what `_backward` needs: `(kv_heads, n_rep)`."""
    ctx.groups = (inputs[0].shape[1], inputs[1])


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
    """The gradient of repeat_kv: `grad` summed over the repeats of each KV head."""
    groups = grad.unflatten(1, ctx.groups)
    if grad.is_complex():
        return torch.view_as_complex(sum(torch.view_as_real(groups.resolve_conj()), 2)), None
    return sum(groups, 2), None


_operator = define(
    "repeat_kv(Tensor x, SymInt n_rep) -> Tensor",
    _run,
    lambda x, n_rep: x.new_empty(_check(x, n_rep, None)),
    save=_setup_context,
    backward=_backward,
)
