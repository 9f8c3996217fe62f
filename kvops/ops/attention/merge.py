"""`kvops.merge_attention`: one result from results over disjoint keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kvops import kernels
from kvops.devices import backend, hardware
from kvops.formats.layout import Axis, Layout, Signature, cdiv, merge_axes, power_of_two, signature
from kvops.ops import checks
from kvops.ops.attention import reference
from kvops.ops.attention.attention import DTYPES, empty_lse
from kvops.ops.checks import Shaped
from kvops.ops.copy.transfer import cached_plan
from kvops.ops.forward_only import forward_only
from kvops.ops.library import check_inputs, define, direct

MAX_PARTS = 8  # in one launch; each adds its own code to the kernel
TILE = 2048


def merge_attention(
    outs: Sequence[torch.Tensor], lses: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attention over all the keys, from results over disjoint parts of them. Forward only.

        >>> q, (k, v) = torch.randn(1, 4, 1, 64), torch.randn(2, 1, 2, 20, 64)
        >>> halves = zip(k.chunk(2, 2), v.chunk(2, 2))
        >>> outs, lses = zip(*(kvops.attention(q, *half, return_lse=True) for half in halves))
        >>> torch.allclose(kvops.merge_attention(outs, lses)[0], kvops.attention(q, k, v), atol=1e-6)
        True

    Args:
        outs: the parts' results, each `[..., head_dim]`, of one shape and of one of fp16, bf16 and fp32.
        lses: their natural log-sum-exps, each fp32 `[...]`. Where one is -inf, its part is not read.

    Returns:
        The result, and its log-sum-exp. Where every part's is -inf, they are 0 and -inf.
    """
    for name, parts in (("outs", outs), ("lses", lses)):
        if not isinstance(parts, list | tuple):
            raise TypeError(
                f"{name} is a {type(parts).__name__}: expected a list with a tensor for each part"
            )
    if not outs or len(outs) != len(lses):
        raise ValueError(
            f"outs has {len(outs)} parts and lses {len(lses)}: expected as many, and at least one"
        )
    if direct(*outs, *lses):
        return _run(outs, lses)
    check_inputs(
        **{f"outs[{i}]": x for i, x in enumerate(outs)}, **{f"lses[{i}]": x for i, x in enumerate(lses)}
    )
    _check(outs, lses)
    out, lse = _operator([x.detach() for x in outs], [x.detach() for x in lses])
    return forward_only(out, *outs, *lses), forward_only(lse, *lses)


def _check(outs: Sequence[Shaped], lses: Sequence[Shaped]) -> None:
    first = outs[0]
    checks.check_dtype("outs[0]", first.dtype, DTYPES)
    if not first.shape or first.shape[-1] < 1:
        raise ValueError(f"outs[0] has shape {list(first.shape)}: expected [..., head_dim], from 1")
    for i, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        for name, x, shape, dtype in (
            (f"outs[{i}]", out, first.shape, first.dtype),
            (f"lses[{i}]", lse, first.shape[:-1], torch.float32),
        ):
            checks.check_device(name, x, first.device)
            checks.check_dtype(name, x.dtype, [dtype])
            checks.check_shape(name, x, shape)


@cached_plan
def _check_signatures(outs: tuple[Signature, ...], lses: tuple[Signature, ...]) -> None:
    _check([Layout(*x) for x in outs], [Layout(*x) for x in lses])


def _run(outs: Sequence[torch.Tensor], lses: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """The eager `merge_attention`, which is also the body of its torch.compile operator."""
    _check_signatures(tuple(map(signature, outs)), tuple(map(signature, lses)))
    dtype = outs[0].dtype
    if backend(outs[0].device) == "torch" or not outs[0].numel():
        return reference.merge_attention(outs, lses)
    while len(outs) > MAX_PARTS:  # in fp32, so that the result is still rounded once
        out, lse = _launch(outs[:MAX_PARTS], lses[:MAX_PARTS], torch.float32)
        outs, lses = [out, *outs[MAX_PARTS:]], [lse, *lses[MAX_PARTS:]]
    return _launch(outs, lses, dtype)


def _launch(
    outs: Sequence[torch.Tensor], lses: Sequence[torch.Tensor], dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    result, launch = _plan(tuple(map(signature, outs)), tuple(map(signature, lses)), dtype)
    out, lse = result.empty(), empty_lse(result)
    launch(out.data_ptr(), lse.data_ptr(), *(tuple([x.data_ptr() for x in side]) for side in (outs, lses)))
    return out, lse


@cached_plan
def _plan(
    out_signatures: tuple[Signature, ...], lse_signatures: tuple[Signature, ...], dtype: torch.dtype
) -> tuple[Layout, kernels.launch.Launch]:
    outs, lses = [Layout(*x) for x in out_signatures], [Layout(*x) for x in lse_signatures]
    result = Layout.dense(outs[0].shape, dtype, outs[0].device)
    gpu, dim, count, types = hardware(result.device), result.shape[-1], lses[0].numel, kernels.elements.TYPES
    # The dense result's strides come first, so that the axes are in its order.
    strides: list[Any] = [x.strides[:-1] for x in (result, *outs)] + [x.strides for x in lses]
    axes = [Axis(x.size, x.strides[1:]) for x in merge_axes(lses[0].shape, *strides)]
    columns = min(power_of_two(dim), gpu.tile(TILE))
    rows = gpu.clip(max(gpu.tile(TILE) // columns, 1), count)
    parts = tuple(
        kernels.tiles.Access(types[x.dtype], 0 if x.strides[-1] == 1 else -1, x.vector_grain) for x in outs
    )
    return result, kernels.launch.Launch(
        kernels.attention.merge.merge_results,
        result.device,
        cdiv(count, rows) * cdiv(dim, columns),
        axes=tuple(axes or [Axis(1, (0,) * 2 * len(outs))]),
        dim_strides=tuple(x.strides[-1] for x in outs),
        count=count,
        C=kernels.attention.merge.Config(types[dtype], parts, dim, rows, columns, count >= 2**31),
        CHAINED=gpu.chains_launches,
    )


_operator = define(
    "merge_attention(Tensor[] outs, Tensor[] lses) -> (Tensor, Tensor)",
    _run,
    lambda outs, lses: (outs[0].new_empty(outs[0].shape), lses[0].new_empty(lses[0].shape)),
)
