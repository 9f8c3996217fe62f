"""A decoder layer's norm, RoPE, gated activation and products: the checked ways into `kvops.ops.layers`."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kvops.ops import checks
from kvops.ops.attention.attention import DTYPES, OptionalTensor, given
from kvops.ops.forward_only import forward_only
from kvops.ops.layers import fused
from kvops.ops.layers import linear as products
from kvops.ops.library import check_inputs, define, direct

MAX_LAYERS = 8  # in one launch of `linear`; each adds its own code to the kernel


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6, *, residual: OptionalTensor = None
) -> Any:
    """`x / sqrt(mean(x ** 2) + eps) * weight` along the last axis, computed in fp32.

        >>> x, residual = torch.randn(2, 3, 64)
        >>> normed, total = kvops.nn.rms_norm(x, torch.ones(64), residual=residual)
        >>> torch.equal(total, x + residual)
        True

    Args:
        x: `[..., width]`, in fp16, bf16 or fp32. `width` is at most 32,768.
        weight: `[width]`, in any of those types.
        eps: added to the mean square.
        residual: of the shape and type of `x`, to be added to it first.

    Returns:
        The norm, as `x` is. With `residual`, the norm of the sum, and the sum.
    """
    _check_floats(x=x, weight=weight, **given(residual=residual))
    if not x.shape or x.shape[-1] > fused.MAX_WIDTH:
        raise ValueError(f"x has shape {list(x.shape)}: expected [..., width], up to {fused.MAX_WIDTH}")
    checks.check_shape("weight", weight, x.shape[-1:])
    if isinstance(eps, bool) or not isinstance(eps, float | numbers.Real):
        raise TypeError(f"eps is {eps!r}: expected a number")
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps is {eps}: expected a finite number, at least 0")
    if residual is not None:
        _check_alike("residual", residual, x)
    results = _rms_norm([x, weight, *given(residual=residual).values()], float(eps))
    return results[0] if residual is None else tuple(results)


def rope(
    q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """transformers' `apply_rotary_pos_emb` on as many channels as `cos` has, in one launch for `q` and `k`.

        >>> q, k, angles = torch.randn(1, 8, 5, 64), torch.randn(1, 2, 5, 64), torch.zeros(1, 5, 64)
        >>> torch.equal(kvops.nn.rope(q, k, angles.cos(), angles.sin())[0], q)
        True

    Args:
        q: `[batch, q_heads, tokens, head_dim]`, in fp16, bf16 or fp32.
        k: `[batch, kv_heads, tokens, head_dim]`, in the dtype of `q`.
        cos, sin: `[batch or 1, tokens, rotary_dim]`, both in any one of those types. `rotary_dim` is even.

    Returns:
        `q` and `k` rotated, in their own shapes and type, with tokens outside heads in memory.
    """
    _check_floats(q=q, k=k, cos=cos, sin=sin)
    checks.check_four_axes("q", q)
    checks.check_same_except("k", k, q.shape, 1)
    checks.check_dtype("k", k.dtype, [q.dtype])
    checks.check_axes("cos", cos, ("batch or 1", "tokens", "rotary_dim"))
    checks.check_shape("cos", cos, (1 if cos.shape[0] == 1 else q.shape[0], q.shape[2], cos.shape[2]))
    _check_alike("sin", sin, cos)
    if cos.shape[2] % 2 or not 0 < cos.shape[2] <= q.shape[3] <= fused.MAX_WIDTH:
        raise ValueError(
            f"cos has {cos.shape[2]} channels and q {q.shape[3]}: "
            f"expected an even number from 2, at most q's, which is at most {fused.MAX_WIDTH}"
        )
    rotated_q, rotated_k = _rope([q, k, cos, sin])
    return rotated_q, rotated_k


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """`silu(gate) * up`, computed in fp32.

        >>> kvops.nn.swiglu(*torch.randn(3, 128).chunk(2, 1)).shape
        torch.Size([3, 64])

    Args:
        gate, up: `[..., width]`, of one shape and of one of fp16, bf16 and fp32.
    """
    _check_floats(gate=gate, up=up)
    _check_alike("up", up, gate)
    return _swiglu([gate, up])[0]


def linear(
    x: torch.Tensor, weights: Sequence[torch.Tensor], biases: Sequence[OptionalTensor] | None = None
) -> tuple[torch.Tensor, ...]:
    """`F.linear(x, weight, bias)` for each weight: in one launch where that is quicker, and else by torch.

        >>> q, k = kvops.nn.linear(torch.randn(3, 64), [torch.randn(128, 64), torch.randn(32, 64)])
        >>> q.shape, k.shape
        (torch.Size([3, 128]), torch.Size([3, 32]))

    Args:
        x: `[..., inputs]`, in fp16, bf16 or fp32.
        weights: each `[outputs, inputs]`, in the dtype of `x`, which autocast does not change.
        biases: for each weight, `[outputs]` in that dtype, or None.

    Returns:
        A tuple with `[..., outputs]` for each weight.
    """
    for name, listed in (("weights", weights), ("biases", [] if biases is None else biases)):
        if not isinstance(listed, list | tuple):
            raise TypeError(
                f"{name} is a {type(listed).__name__}: expected a list with a tensor for each layer"
            )
    biases = [None] * len(weights) if biases is None else biases
    if len(biases) != len(weights):
        raise ValueError(f"biases has {len(biases)} entries: expected one for each of {len(weights)} weights")
    named = {f"weights[{i}]": weight for i, weight in enumerate(weights)}
    named |= {f"biases[{i}]": bias for i, bias in enumerate(biases) if bias is not None}
    _check_floats(x=x, **named)
    if not x.shape:
        raise ValueError("x has no axes: expected [..., inputs]")
    for name, each in named.items():
        checks.check_dtype(name, each.dtype, [x.dtype])
    for i, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        checks.check_axes(f"weights[{i}]", weight, ("outputs", "inputs"))
        checks.check_shape(f"weights[{i}]", weight, (weight.shape[0], x.shape[-1]))
        if bias is not None:
            checks.check_shape(f"biases[{i}]", bias, weight.shape[:1])
    return tuple(_linear([x, *named.values()], [bias is not None for bias in biases])) if weights else ()


def _check_floats(**tensors: Any) -> None:
    """Raise unless the arguments are tensors of the kernels' types, all on one device."""
    check_inputs(**tensors)
    for name, x in tensors.items():
        checks.check_dtype(name, x.dtype, DTYPES)
        checks.check_device(name, x, next(iter(tensors.values())).device)


def _check_alike(name: str, x: torch.Tensor, other: torch.Tensor) -> None:
    checks.check_dtype(name, x.dtype, [other.dtype])
    checks.check_shape(name, x, other.shape)


def _routed(
    schema: str, run: Callable[..., list[torch.Tensor]], empty: Callable[..., list[torch.Tensor]]
) -> Any:
    """A function of (tensors, *settings) that calls `run`: directly, or as the operator of this `schema`.

    `empty` takes the same arguments, and gives results of the right layouts.
    """
    operator = define(f"{schema} -> Tensor[]", run, empty)

    def call(tensors: list[torch.Tensor], *settings: Any) -> list[torch.Tensor]:
        if direct(*tensors):
            return run(tensors, *settings)
        return [forward_only(x, *tensors) for x in operator([x.detach() for x in tensors], *settings)]

    return call


def _dense_rows(x: torch.Tensor) -> torch.Tensor:
    """`x`, or a copy of it if its last axis is strided."""
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def _empty_norm(tensors: list[torch.Tensor], eps: float) -> list[torch.Tensor]:
    return [tensors[0].new_empty(tensors[0].shape) for _ in tensors[1:]]


def _run_norm(tensors: list[torch.Tensor], eps: float) -> list[torch.Tensor]:
    x, weight, *residual = tensors
    if not x.numel():
        return _empty_norm(tensors, eps)
    weight = weight if weight.dtype == x.dtype else weight.float()  # the kernel rounds to the weight's type
    total, normed = fused.rms_norm(x, fused.Norm(_dense_rows(weight), eps, 0.0), *residual)
    return [normed.to(x.dtype), total][: len(tensors) - 1]


def _empty_rope(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [x.new_empty(x.transpose(1, 2).shape).transpose(1, 2) for x in tensors[:2]]


def _run_rope(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    q, k, cos, sin = map(_dense_rows, tensors)
    if not (q.numel() or k.numel()):
        return _empty_rope(tensors)
    if cos.stride() != sin.stride():
        cos, sin = cos.contiguous(), sin.contiguous()
    return [x.transpose(1, 2).contiguous().transpose(1, 2) for x in fused.rope(q, k, cos, sin)]


def _empty_swiglu(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensors[0].new_empty(tensors[0].shape)]


def _run_swiglu(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    if not (shape := tensors[0].shape).numel():
        return _empty_swiglu(tensors)
    gate, up = (_dense_rows(x.reshape(-1, *shape[-1:] or (1,))) for x in tensors)
    return [fused.gated(gate, up, gelu=False).contiguous().view(shape)]


def _empty_linear(tensors: list[torch.Tensor], has_bias: list[bool]) -> list[torch.Tensor]:
    x, weights = tensors[0], tensors[1 : 1 + len(has_bias)]
    return [x.new_empty((*x.shape[:-1], len(weight))) for weight in weights]


def _run_linear(tensors: list[torch.Tensor], has_bias: list[bool]) -> list[torch.Tensor]:
    x, weights, biases = tensors[0], tensors[1 : 1 + len(has_bias)], iter(tensors[1 + len(has_bias) :])
    pairs = [(weight, next(biases) if has else None) for weight, has in zip(weights, has_bias, strict=True)]
    layers, types = [products.Linear(*pair) for pair in pairs], products.Types(x.dtype, x.dtype)
    fits = len(layers) <= MAX_LAYERS and all(map(len, weights)) and products.takes(x, layers, types)
    if fits and products.pays(x, layers, types):
        return products.project(x, layers, types)
    # Given a strided `x` of more than two axes, torch would round the product before it adds the bias.
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    with torch.autocast(x.device.type, enabled=False):
        results = [torch.nn.functional.linear(rows, *pair).contiguous() for pair in pairs]
    return [each.view(*x.shape[:-1], each.shape[1]) for each in results]


_rms_norm = _routed("rms_norm(Tensor[] tensors, float eps)", _run_norm, _empty_norm)
_rope = _routed("rope(Tensor[] tensors)", _run_rope, _empty_rope)
_swiglu = _routed("swiglu(Tensor[] tensors)", _run_swiglu, _empty_swiglu)
_linear = _routed("linear(Tensor[] tensors, bool[] has_bias)", _run_linear, _empty_linear)
