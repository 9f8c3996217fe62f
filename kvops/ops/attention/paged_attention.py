"""paged_attention: attention over pages and a page table that the caller manages."""

from typing import Any, NamedTuple

import torch

from kvops.devices import backend
from kvops.formats.codec import callers_codecs
from kvops.formats.descriptor import MAX_LENGTH
from kvops.formats.layout import Layout, Signature, signature
from kvops.ops import checks
from kvops.ops.attention import reference
from kvops.ops.attention.attention import (
    DTYPES,
    INDICES,
    MAX_HEAD_DIM,
    OPTIONS_SCHEMA,
    OptionalTensor,
    Options,
    check_options,
    check_vector,
    empty_lse,
    fake_results,
    given,
)
from kvops.ops.attention.paged_call import Bounds, Call, Reading, Table
from kvops.ops.attention.paged_plan import LONG_KEYS, PagedLaunch
from kvops.ops.attention.rows_plan import RowsLaunch, needs_no_schedule
from kvops.ops.checks import Shaped
from kvops.ops.copy.transfer import cached_plan, copy_into, overlaps
from kvops.ops.forward_only import forward_only
from kvops.ops.library import check_in_place, check_inputs, define, direct
from kvops.ops.pages.scales import SCALED, Numbers, check_scales, either, split_scales
from kvops.torch_internals import bump_versions


class Tensors(NamedTuple):
    """A call's tensors, or their layouts, or their addresses. The last four may be absent."""

    q: Any
    k: Any
    v: Any
    page_table: Any
    seq_lens: Any
    cu_seqlens_q: Any
    sinks: Any
    k_scale: Any
    v_scale: Any


def paged_attention(
    q: torch.Tensor,
    k_pages: torch.Tensor,
    v_pages: torch.Tensor,
    page_table: torch.Tensor,
    seq_lens: torch.Tensor,
    *,
    cu_seqlens_q: OptionalTensor = None,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: OptionalTensor = None,
    causal: bool = True,
    return_lse: bool = False,
    k_scale: float | torch.Tensor | None = None,
    v_scale: float | torch.Tensor | None = None,
    out: OptionalTensor = None,
) -> Any:
    """`attention` over pages that the caller manages, in vLLM's convention. Forward only.

    Row `b` has `seq_lens[b]` keys, in the pages `page_table[b]`. Its last tokens are the queries
    `q[cu_seqlens_q[b]:cu_seqlens_q[b + 1]]`.

    Args:
        q: `[tokens, q_heads, head_dim]`, in fp16, bf16 or fp32. `q_heads` is a multiple of `kv_heads`.
        k_pages: `[pages, page_size, kv_heads, head_dim]`, in the dtype of `q` or in fp8.
        v_pages: `[pages, page_size, kv_heads, v_head_dim]`, in the dtype of `k_pages`.
        page_table: integer `[rows, pages of a row]`.
        seq_lens: integer `[rows]`, each row's number of keys, its queries' included.
        cu_seqlens_q: integer `[rows + 1]`, never decreasing. By default each row has one query.
        window: the size of the sliding window, which includes the query's own position.
        scale: the factor on scores, by default `head_dim ** -0.5`.
        softcap: maps a scaled score `s` to `softcap * tanh(s / softcap)`.
        sinks: `[q_heads]`, an extra logit for each head, which joins the softmax and has no value.
        causal: if False, each query sees all its row's keys.
        return_lse: also return the natural log-sum-exp of each query's scores, for `merge_attention`.
        k_scale, v_scale: what fp8 pages are multiplied by: a number, or a tensor with one value or one
            for each KV head.
        out: where to write the result, with any strides.

    Returns:
        `[tokens, q_heads, v_head_dim]`, in the dtype of `q`. With `return_lse`, also fp32 `[tokens,
        q_heads]`.
    """
    options = check_options(window, scale, softcap, causal, return_lse)
    scales, numbers = split_scales(k_scale, v_scale)
    tensors = Tensors(q, k_pages, v_pages, page_table, seq_lens, cu_seqlens_q, sinks, scales[0], scales[1])
    inputs = {"q": q, "k_pages": k_pages, "v_pages": v_pages, "page_table": page_table, "seq_lens": seq_lens}
    inputs |= given(cu_seqlens_q=cu_seqlens_q, sinks=sinks, k_scale=scales[0], v_scale=scales[1], out=out)
    if direct(*inputs.values()):
        results = _run(tensors, numbers, options, out)
    else:
        check_inputs(**inputs)
        _check(tensors, numbers)
        results = _operator(*[None if x is None else x.detach() for x in tensors], *numbers, *options)
        results = [forward_only(x, *tensors) for x in results]
        if out is not None:
            check_in_place("paged_attention", **inputs)
            _check_out(out, q, v_pages)
            results[0] = out.copy_(results[0])
    return tuple(results) if return_lse else results[0]


def _check_out(out: Shaped, q: Shaped, v: Shaped) -> None:
    checks.check_out(out, (*q.shape[:2], v.shape[3]), q.device)
    checks.check_dtype("out", out.dtype, [q.dtype])


def _check(tensors: Tensors, numbers: Numbers) -> None:
    """Raise unless the arguments of `paged_attention` have valid shapes, dtypes and devices."""
    q, k, v, table, seq_lens, cu_seqlens_q, sinks, *scales = tensors
    pages = ("pages", "page_size", "kv_heads", "head_dim")
    for name, x, axes, dtypes in (
        ("q", q, ("tokens", "heads", "head_dim"), DTYPES),
        ("k_pages", k, pages, (q.dtype, *SCALED)),
        ("v_pages", v, pages, (k.dtype,)),
        ("page_table", table, ("rows", "pages of a row"), INDICES),
    ):
        checks.check_axes(name, x, axes)
        checks.check_dtype(name, x.dtype, dtypes)
        checks.check_device(name, x, q.device)
        if x is not table and not 0 < x.shape[-1] <= MAX_HEAD_DIM:
            raise ValueError(f"{name} has head_dim {x.shape[-1]}: attention expects 1 to {MAX_HEAD_DIM}")
    (tokens, heads, _), (_, page_size, kv_heads, dim), (rows, width) = q.shape, k.shape, table.shape
    checks.check_same_except("v_pages", v, k.shape, 3)
    checks.check_shape("q", q, (tokens, heads, dim))
    if page_size < 1:
        raise ValueError(f"k_pages has page_size {page_size}: expected at least 1")
    check_scales(k, v, scales, numbers)
    if kv_heads == 0 or heads % kv_heads != 0:
        raise ValueError(f"q has {heads} heads: expected a multiple of the keys' {kv_heads}")
    for what, count in (
        ("tokens in q", tokens),
        ("pages", k.shape[0]),
        ("slots in a row of page_table", width * page_size),
    ):
        if count > MAX_LENGTH:
            raise ValueError(f"there are {count} {what}: expected at most {MAX_LENGTH}")
    check_vector("seq_lens", seq_lens, rows, INDICES, q.device)
    check_vector("cu_seqlens_q", cu_seqlens_q, rows + 1, INDICES, q.device)
    check_vector("sinks", sinks, heads, checks.FLOATS, q.device)
    if cu_seqlens_q is None and tokens != rows:
        raise ValueError(f"q has {tokens} tokens for {rows} rows: expected one a row, or cu_seqlens_q")


@cached_plan
def _plan(
    signatures: tuple[Signature | None, ...], numbers: Numbers, options: Options
) -> tuple[Layout, PagedLaunch | RowsLaunch | None, Bounds]:
    """Check a call, and plan its result, launches and bounds. On torch, or if empty, it has no launches."""
    _check(layouts := Tensors(*[each and Layout(*each) for each in signatures]), numbers)
    q, k, v, page_table, seq_lens, cu_seqlens_q, sinks, k_scale, v_scale = layouts
    window, scale, softcap, causal, return_lse = options
    tokens, rows = q.shape[0], seq_lens.shape[0]
    result = Layout.dense((*q.shape[:2], v.shape[3]), q.dtype, q.device)
    bounds = Bounds(spans=rows + 2, queries=tokens if cu_seqlens_q else 1, linked=0)
    if backend(q.device) == "torch" or not q.numel:
        return result, None, bounds
    q = q._replace(shape=(1, *q.shape), strides=(0, *q.strides))
    long_keys = page_table.shape[1] * k.shape[1] >= LONG_KEYS
    scales = k_scale or numbers[0], v_scale or numbers[1]
    table = Table(page_table, seq_lens, cu_seqlens_q, window, causal, return_lse, scales)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    call = Call(q, k, v, callers_codecs(k, v), sinks, scale, softcap, rows, long_keys, table)
    return result, RowsLaunch(call) if needs_no_schedule(call) else PagedLaunch([call]), bounds


@cached_plan
def _is_dense(out: Signature, q: Signature, v: Signature) -> bool:
    """Check `out`, and return whether it is contiguous and aligned, as the kernels write their result."""
    _check_out(layout := Layout(*out), Layout(*q), Layout(*v))
    return layout == Layout.dense(layout.shape, layout.dtype, layout.device)


def _run(tensors: Tensors, numbers: Numbers, options: Options, out: OptionalTensor) -> list[torch.Tensor]:
    """The eager `paged_attention`, which is also the body of its torch.compile operator."""
    signatures = tuple([None if x is None else signature(x) for x in tensors])
    result, launch, bounds = _plan(signatures, numbers, options)
    target, lse = None, empty_lse(result) if options.return_lse else None
    if out is not None and _is_dense(signature(out), signatures[0], signatures[2]):
        target = None if any(x is not None and overlaps(out, x) for x in tensors) else out
    if launch is None:
        scales = list(map(either, tensors[-2:], numbers))
        found = reference.paged_attention(*tensors[:-2], *options[:-1], scales, lse)
    else:
        at = Tensors(*[0 if x is None else x.data_ptr() for x in tensors])
        reading = Reading(
            bounds, at.k, at.v, at.page_table, at.seq_lens, at.cu_seqlens_q, at.k_scale, at.v_scale
        )
        found = launch([reading], at.q, at.sinks, out=target, lse=0 if lse is None else lse.data_ptr())
    if out is not None:
        if found is not out:
            copy_into(out, found)
        bump_versions((out,))
        found = out
    return [found] if lse is None else [found, lse]


_operator = define(
    "paged_attention(Tensor q, Tensor k_pages, Tensor v_pages, Tensor page_table, Tensor seq_lens, "
    "Tensor? cu_seqlens_q, Tensor? sinks, Tensor? k_scales, Tensor? v_scales, "
    f"float? k_scale, float? v_scale, {OPTIONS_SCHEMA}) -> Tensor[]",
    lambda *arguments: _run(Tensors(*arguments[:9]), arguments[9:11], Options(*arguments[11:]), None),
    lambda q, k, v, *rest: fake_results(q, v, rest[-1]),
)
