"""RMSNorm with the residual add, gated RMSNorm, RoPE, SwiGLU and GeGLU, each as one launch.

Each `_plan_*` function returns the layouts of the results and the launch, which is None on the torch back
end.

Nothing here is public or validates an argument: the caller asks `can_fuse` first, and otherwise runs the
model's own code.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from kvops import kernels
from kvops.devices import backend, hardware
from kvops.formats.layout import Layout, Signature, cdiv, power_of_two, signature
from kvops.ops.attention.attention import DTYPES
from kvops.ops.copy.transfer import cached_plan
from kvops.ops.layers import reference
from kvops.ops.library import direct

MAX_WIDTH = 32768  # the widest row that a norm takes, since a row stays in registers
TILE = 1024  # elements in a tile, unless a single row has more
PER_THREAD = 8  # elements: one 128-bit load of bf16


class Norm(NamedTuple):
    """An RMSNorm's parameters: `x / sqrt(mean(x ** 2) + eps) * (offset + weight)`, along the last axis."""

    weight: torch.Tensor
    eps: float
    offset: float


def can_fuse(x: torch.Tensor, *others: torch.Tensor) -> bool:
    """Whether `can_fuse_mixed_dtypes` holds, and the tensors all have the same dtype."""
    return can_fuse_mixed_dtypes(x, *others) and all(y.dtype == x.dtype for y in others)


def can_fuse_mixed_dtypes(x: torch.Tensor, *others: torch.Tensor) -> bool:
    """Whether the kernels can take these tensors, whose dtypes may differ.

    They must be plain, non-empty float tensors on one device, with a contiguous last axis and no gradient.
    """
    return direct(x, *others) and all(
        y.dtype in DTYPES and y.device == x.device and y.numel() and y.stride()[-1:] == (1,)
        for y in (x, *others)
    )


def rms_norm(
    x: torch.Tensor, norm: Norm, branch: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Fused residual add and RMSNorm. Returns `x + branch` in the dtype of `x`, and its norm in the weight's.

    `x` is [..., width]. `branch` has the same shape, or is [parts, ..., width]: split-K partial sums, which
    are all added. With no `branch`, the first result is `x`.
    """
    x, other = x.contiguous(), x if branch is None else branch.contiguous()
    results, launch = _plan_norm(
        signature(x), branch is not None and signature(other), signature(norm.weight), *norm[1:]
    )
    if launch is None:
        total = x if branch is None else (x + other.view(-1, *x.shape).float().sum(0)).to(x.dtype)
        return total, reference.rms_norm(total, *norm).to(norm.weight.dtype)
    out, total = results[0].empty(), x if branch is None else results[1].empty()
    launch(out.data_ptr(), total.data_ptr(), x.data_ptr(), other.data_ptr(), norm.weight.data_ptr())
    return total, out


def gated_norm(
    x: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor, eps: float, group: int, gate_first: bool
) -> torch.Tensor:
    """RMSNorm over each `group` of channels, times `silu(gate)`: before it if `gate_first`, else after.

    `x`, `gate` and the result are [..., channels]. `weight` is [channels], and may have another dtype.
    """
    shape = x.shape
    x, gate = x.reshape(-1, shape[-1]), gate.reshape(-1, shape[-1])
    result, launch = _plan_gated_norm(signature(x), signature(gate), weight.dtype, eps, group, gate_first)
    if launch is None:
        return reference.gated_norm(x, gate, weight, eps, group, gate_first).to(x.dtype).view(shape)
    out = result.empty()
    launch(out.data_ptr(), x.data_ptr(), gate.data_ptr(), weight.data_ptr())
    return out.view(shape)


def rope(
    q: torch.Tensor,
    k: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    norms: tuple[Norm, Norm] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Applies RoPE to `q` and `k`, [batch, heads, tokens, head_dim], whose numbers of heads may differ.

    `cos` and `sin` are [batch or 1, tokens, rotary_dim], with equal strides. `norms` are RMSNorms of the
    heads of q and of k, applied first; they must have the same offset, and need `rotary_dim == head_dim`. q
    and k share a dtype, as do cos and sin, and the two norms' weights.
    """
    tensors = (q, k, *((norms[0].weight, norms[1].weight) if norms else (q, k)), cos, sin)
    settings = norms and (norms[0].eps, norms[1].eps, norms[0].offset)
    results, launch = _plan_rope(tuple(map(signature, tensors)), settings)
    if launch is None:
        dtype = q.dtype
        if norms:
            q, k = reference.rms_norm(q, *norms[0]), reference.rms_norm(k, *norms[1])
        return reference.rope(q, cos, sin).to(dtype), reference.rope(k, cos, sin).to(dtype)
    q_out, k_out = results[0].empty(), results[1].empty()
    launch(q_out.data_ptr(), k_out.data_ptr(), *[x.data_ptr() for x in tensors])
    return q_out.transpose(1, 2), k_out.transpose(1, 2)


def gated(gate: torch.Tensor, up: torch.Tensor, gelu: bool) -> torch.Tensor:
    """`activation(gate) * up`, all [..., width]. The activation is SiLU, or if `gelu` tanh GELU."""
    shape = gate.shape
    gate, up = gate.reshape(-1, shape[-1]), up.reshape(-1, shape[-1])
    result, launch = _plan_gated(signature(gate), signature(up), gelu)
    if launch is None:
        return reference.gated(gate, up, gelu).to(gate.dtype).view(shape)
    out = result.empty()
    launch(out.data_ptr(), gate.data_ptr(), up.data_ptr())
    return out.view(shape)


def _tile(layouts: list[Layout], count: int, per_row: int) -> kernels.layers.fused.Tile:
    """The tile for `count` rows, of which a program holds `per_row` elements each.

    `layouts[0]` gives the dtype and the rows' width. The vector width is one that all `layouts` allow.
    """
    x, columns = layouts[0], power_of_two(per_row)
    gpu = hardware(x.device)
    grain = math.gcd(per_row, *(each.vector_grain for each in layouts))
    rows = gpu.clip(max(gpu.tile(TILE) // columns, 1), count)
    return kernels.layers.fused.Tile(kernels.elements.TYPES[x.dtype], grain, rows, x.shape[-1], columns)


def _launch(
    kernel: Any, device: torch.device, programs: int, tile: Any, **bound: Any
) -> kernels.launch.Launch:
    """A `Launch` of one of these kernels, with a thread for every PER_THREAD elements of the tile."""
    gpu = hardware(device)
    warps = min(max(tile.rows * tile.columns // (PER_THREAD * gpu.warp_size), 1), 16)
    chained = gpu.chains_launches
    return kernels.launch.Launch(kernel, device, programs, T=tile, CHAINED=chained, num_warps=warps, **bound)


@cached_plan
def _plan_norm(
    x_signature: Signature, branch: Signature | bool, weight: Signature, eps: float, offset: float
) -> tuple[list[Layout], kernels.launch.Launch | None]:
    """Plans `rms_norm`: the layouts of the norm and the sum, and the launch. `branch` is False if absent."""
    x, gain, *added = (Layout(*each) for each in (x_signature, weight, branch) if isinstance(each, tuple))
    results = [Layout.dense(x.shape, each.dtype, x.device) for each in (gain, x)]
    count = math.prod(x.shape[:-1])
    if backend(x.device) == "torch":
        return results, None
    tile, types = _tile([gain, x, *added], count, x.shape[-1]), kernels.elements.TYPES
    bound = {"count": count, "eps": eps, "OFFSET": offset, "X": types[x.dtype]}
    bound |= {"BRANCH": types[(added or [x])[0].dtype], "PARTS": sum(each.numel for each in added) // x.numel}
    return results, _launch(kernels.layers.fused.rms_norm, x.device, cdiv(count, tile.rows), tile, **bound)


@cached_plan
def _plan_gated_norm(
    x_signature: Signature,
    gate_signature: Signature,
    weight: torch.dtype,
    eps: float,
    group: int,
    gate_first: bool,
) -> tuple[Layout, kernels.launch.Launch | None]:
    """Plans `gated_norm` on [tokens, channels]. Each group of channels is one row of the kernel's tile."""
    x, gate = Layout(*x_signature), Layout(*gate_signature)
    result, count = Layout.dense(x.shape, x.dtype, x.device), x.numel // group
    if backend(x.device) == "torch":
        return result, None
    tile = _tile([x.narrow(1, 0, group), gate], count, group)
    bound = {"x_stride": x.strides[0], "gate_stride": gate.strides[0], "count": count, "eps": eps}
    fixed = {
        "GROUPS": x.shape[1] // group,
        "WEIGHT": kernels.elements.TYPES[weight],
        "GATE_FIRST": gate_first,
    }
    return result, _launch(
        kernels.layers.fused.gated_norm, x.device, cdiv(count, tile.rows), tile, **bound, **fixed
    )


@cached_plan
def _plan_rope(
    signatures: tuple[Signature, ...], settings: tuple[float, float, float] | None
) -> tuple[list[Layout], kernels.launch.Launch | None]:
    """Plans `rope`. The results are contiguous as [batch, tokens, heads, head_dim].

    `signatures` are those of q, k, their norms' weights, cos and sin. `settings` are the norms' (q eps, k
    eps, offset), or None without norms.
    """
    layouts = [Layout(*each) for each in signatures]
    q, k, cos = layouts[0].transpose(1, 2), layouts[1].transpose(1, 2), layouts[-1]
    results = [Layout.dense(x.shape, x.dtype, x.device) for x in (q, k)]
    if backend(q.device) == "torch":
        return results, None
    (batch, tokens, heads, dim), half = q.shape, cos.shape[2] // 2
    q_eps, k_eps, offset = settings or (0.0, 0.0, 0.0)
    tile = _tile(layouts, batch * tokens * heads, half)
    q_tiles, k_tiles = (cdiv(batch * tokens * x.shape[2], tile.rows) for x in (q, k))
    rest_columns = power_of_two(dim - 2 * half) if dim > 2 * half else 0
    return results, _launch(
        kernels.layers.fused.rope,
        q.device,
        q_tiles + k_tiles,
        tile,
        angle_strides=cos.expand(cos.shape).strides[:2],
        batch=batch,
        tokens=tokens,
        q_tiles=q_tiles,
        queries=kernels.layers.fused.Heads(heads, q.strides[:3], q_eps),
        keys=kernels.layers.fused.Heads(k.shape[2], k.strides[:3], k_eps),
        R=kernels.layers.fused.Rotation(
            half,
            rest_columns,
            settings is not None,
            offset,
            *(kernels.elements.TYPES[x.dtype] for x in (layouts[2], cos)),
        ),
    )


@cached_plan
def _plan_gated(
    gate_signature: Signature, up_signature: Signature, gelu: bool
) -> tuple[Layout, kernels.launch.Launch | None]:
    """Plans `gated` on [count, width]."""
    gate, up = Layout(*gate_signature), Layout(*up_signature)
    result, (count, width) = Layout.dense(gate.shape, gate.dtype, gate.device), gate.shape
    if backend(gate.device) == "torch":
        return result, None
    tile = _tile([gate, up], count, min(width, hardware(gate.device).tile(TILE)))
    programs = cdiv(count, tile.rows) * cdiv(width, tile.columns)
    bound = {"gate_stride": gate.strides[0], "up_stride": up.strides[0], "count": count, "GELU": gelu}
    return result, _launch(kernels.layers.fused.gated, gate.device, programs, tile, **bound)
