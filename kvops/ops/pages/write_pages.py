"""`kvops.write_pages`, and the launch that it shares with a `PagedCache`'s append."""

from __future__ import annotations

from typing import Any

import torch

from kvops import kernels
from kvops.devices import backend, hardware
from kvops.formats.codec import MAX_DIM, Codec, Codecs
from kvops.formats.layout import Layout, Signature, cdiv, signature
from kvops.ops import checks
from kvops.ops.attention.attention import INDICES, check_vector, given
from kvops.ops.codec import kernel_codec, vectors_per_tile
from kvops.ops.copy.transfer import cached_plan, overlaps, staged
from kvops.ops.library import check_in_place, direct
from kvops.ops.overlap import check_no_self_overlap
from kvops.ops.pages import reference
from kvops.ops.pages.scales import Numbers, check_scales, either, scale_argument, scale_type, split_scales
from kvops.torch_internals import bump_versions


def write_pages(
    k_pages: torch.Tensor,
    v_pages: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    slots: torch.Tensor,
    *,
    k_scale: float | torch.Tensor | None = None,
    v_scale: float | torch.Tensor | None = None,
) -> None:
    """Write token `i`'s key and value to slot `slots[i]`, which is `page * page_size + offset`.

    A slot outside the pages, such as -1, is skipped. Elements are converted as by `copy`.

        >>> k_pages, v_pages = torch.zeros(2, 4, 16, 2, 64)
        >>> k, v = torch.randn(2, 3, 2, 64)
        >>> kvops.write_pages(k_pages, v_pages, k, v, torch.tensor([17, 18, -1]))
        >>> torch.equal(k_pages[1, 1:3], k[:2])
        True

    Args:
        k_pages: `[pages, page_size, kv_heads, head_dim]`, of a float type or fp8, with any strides.
        v_pages: `[pages, page_size, kv_heads, v_head_dim]`, likewise.
        k: `[tokens, kv_heads, head_dim]`, of any float type.
        v: `[tokens, kv_heads, v_head_dim]`.
        slots: integer `[tokens]`, on the pages' device. One that is listed twice gets a mix of both.
        k_scale, v_scale: what fp8 pages' elements are first divided by: a number, or a tensor with one
            value or one for each KV head.
    """
    scales, numbers = split_scales(k_scale, v_scale)
    inputs = {"k_pages": k_pages, "v_pages": v_pages, "k": k, "v": v, "slots": slots}
    inputs |= given(k_scale=scales[0], v_scale=scales[1])
    tensors: list[Any] = [k_pages, v_pages, k, v, slots, *scales]
    if not direct(*inputs.values()):
        check_in_place("write_pages", **inputs)
        _check(tensors, numbers)
        return _write_with_torch(tensors, numbers)
    launch = _plan(tuple([None if x is None else signature(x) for x in tensors]), numbers)
    if overlaps(k_pages, v_pages):
        raise ValueError("k_pages and v_pages share memory: expected a separate place for each element")
    if aliased := [
        i for i, x in enumerate(tensors[2:], 2) if x is not None and _in_pages(x, k_pages, v_pages)
    ]:
        tensors = [staged(x) if i in aliased else x for i, x in enumerate(tensors)]
        launch = _plan(tuple([None if x is None else signature(x) for x in tensors]), numbers)
    if launch is None:
        return _write_with_torch(tensors, numbers)
    at = [0 if x is None else x.data_ptr() for x in tensors]
    slot_count = k_pages.shape[0] * k_pages.shape[1]
    targets = kernels.pages.Targets((at[0], at[1]), (at[5], at[6]), at[4], tensors[4].stride(0), slot_count)
    launch(targets, at[2], at[3])
    bump_versions((k_pages, v_pages))


def append_launch(
    k: Layout, v: Layout, codecs: Codecs, callers: Any = None, scales: Any = 0
) -> kernels.launch.Launch:
    """The launch that appends `k` and `v`, [1, heads, tokens, head_dim], to pages with these `codecs`.

    `callers` and `scales` describe pages that are not a `PagedCache`'s.
    """
    gpu, count = hardware(k.device), k.shape[2] * max(codec.heads for codec in codecs)
    vectors = vectors_per_tile(codecs, count, gpu)
    return kernels.launch.Launch(
        kernels.pages.append_to_pages,
        k.device,
        cdiv(count, vectors),
        k_strides=k.strides,
        v_strides=v.strides,
        tokens=k.shape[2],
        page_scales=scales,
        K=kernel_codec(k, codecs[0]),
        V=kernel_codec(v, codecs[1]),
        CALLERS=callers,
        VECTORS=vectors,
        NATIVE_FP8=gpu.native_fp8,
        CHAINED=gpu.chains_launches,
    )


def _in_pages(x: torch.Tensor, k_pages: torch.Tensor, v_pages: torch.Tensor) -> bool:
    return overlaps(k_pages, x) or overlaps(v_pages, x)


def _check(tensors: list[Any], numbers: Numbers) -> None:
    """Raise unless the arguments, as tensors or as layouts, have valid shapes, dtypes and devices."""
    k_pages, v_pages, k, v, slots, *scales = tensors
    for name, pages, x in (("k", k_pages, k), ("v", v_pages, v)):
        checks.check_axes(f"{name}_pages", pages, ("pages", "page_size", "kv_heads", "head_dim"))
        checks.check_dtype(f"{name}_pages", pages.dtype, (*checks.FLOATS, *checks.FP8))
        checks.check_device(f"{name}_pages", pages, k_pages.device)
        checks.check_axes(name, x, ("tokens", "kv_heads", "head_dim"))
        checks.check_dtype(name, x.dtype, checks.FLOATS)
        checks.check_device(name, x, k_pages.device)
        checks.check_shape(name, x, (k.shape[0], *pages.shape[2:]))
        if x.shape[2] > MAX_DIM:
            raise ValueError(f"{name} has head_dim {x.shape[2]}: expected at most {MAX_DIM}")
    checks.check_same_except("v_pages", v_pages, k_pages.shape, 3)
    check_vector("slots", slots, k.shape[0], INDICES, k_pages.device)
    check_scales(k_pages, v_pages, scales, numbers)


@cached_plan
def _plan(signatures: tuple[Signature | None, ...], numbers: Numbers) -> kernels.launch.Launch | None:
    """Check a call, and plan its launch. It has none on the torch back end, or with nothing to write."""
    layouts: list[Any] = [each and Layout(*each) for each in signatures]
    _check(layouts, numbers)
    pages, inputs, slots = layouts[:2], layouts[2:4], layouts[4]
    check_no_self_overlap("k_pages", pages[0])
    check_no_self_overlap("v_pages", pages[1])
    if backend(slots.device) == "torch" or not (slots.numel and pages[0].numel and pages[1].numel):
        return None
    scales = list(map(either, layouts[5:], numbers))
    k, v = (x._replace(shape=(1, *x.shape), strides=(0, *x.strides)).transpose(1, 2) for x in inputs)
    codecs = (
        Codec.for_input(k, pages[0].dtype, is_keys=True),
        Codec.for_input(v, pages[1].dtype, is_keys=False),
    )
    callers = kernels.pages.Callers(
        page_size=pages[0].shape[1],
        slots_type=kernels.elements.TYPES[slots.dtype],
        strides=tuple(x.strides for x in pages),
        grains=tuple(x.vector_grain for x in pages),
        scale_types=tuple(map(scale_type, scales)),
    )
    return append_launch(k, v, codecs, callers, tuple(map(scale_argument, scales)))


def _write_with_torch(tensors: list[Any], numbers: Numbers) -> None:
    k_pages, v_pages, k, v, slots, *scales = tensors
    reference.write_pages((k_pages, v_pages), (k, v), slots, list(map(either, scales, numbers)))
