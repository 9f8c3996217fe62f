"""paged_attention: attention over pages and a page table that the caller manages."""

from typing import Any

import torch

from kvops.devices import backend
from kvops.formats.codec import codecs_for
from kvops.formats.descriptor import MAX_LENGTH
from kvops.formats.layout import Layout, Signature, power_of_two, signature
from kvops.ops import checks
from kvops.ops.attention import reference
from kvops.ops.attention.attention import (
    DTYPES,
    INDICES,
    MAX_HEAD_DIM,
    OptionalTensor,
    check_scale_and_softcap,
    check_vector,
    given,
)
from kvops.ops.attention.paged_plan import LONG_KEYS, Bounds, Call, PagedLaunch, Reading, Table
from kvops.ops.checks import Shaped, integer
from kvops.ops.copy.transfer import cached_plan
from kvops.ops.forward_only import forward_only
from kvops.ops.library import check_inputs, define, direct

MIN_PAGE_SIZE = 16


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
) -> torch.Tensor:
    """`attention` over pages that the caller manages, in vLLM's convention. Forward only.

    Row `b` has `seq_lens[b]` keys, in the pages `page_table[b]`. Its last tokens are the queries
    `q[cu_seqlens_q[b]:cu_seqlens_q[b + 1]]`.

    Args:
        q: `[tokens, q_heads, head_dim]`, in fp16, bf16 or fp32. `q_heads` is a multiple of `kv_heads`.
        k_pages: `[pages, page_size, kv_heads, head_dim]`, in the dtype of `q`. `page_size` is a power of two
            from 16.
        v_pages: `[pages, page_size, kv_heads, v_head_dim]`, in the dtype of `q`.
        page_table: integer `[rows, pages of a row]`.
        seq_lens: integer `[rows]`, each row's number of keys, its queries' included.
        cu_seqlens_q: integer `[rows + 1]`, never decreasing. By default each row has one query.
        window: the size of the sliding window, which includes the query's own position.
        scale: the factor on scores, by default `head_dim ** -0.5`.
        softcap: maps a scaled score `s` to `softcap * tanh(s / softcap)`.
        sinks: `[q_heads]`, an extra logit for each head, which joins the softmax and has no value.

    Returns:
        `[tokens, q_heads, v_head_dim]`, in the dtype of `q`.
    """
    window = None if window is None else integer("window", window, 1)
    scale, softcap = check_scale_and_softcap(scale, softcap)
    tensors = {"q": q, "k_pages": k_pages, "v_pages": v_pages, "page_table": page_table, "seq_lens": seq_lens}
    tensors |= given(cu_seqlens_q=cu_seqlens_q, sinks=sinks)
    indices = page_table, seq_lens, cu_seqlens_q
    if direct(*tensors.values()):
        return _run(q, k_pages, v_pages, *indices, sinks, window, scale, softcap)
    check_inputs(**tensors)
    _check(q, k_pages, v_pages, *indices, sinks)
    detached = None if sinks is None else sinks.detach()
    result = _operator(
        q.detach(), k_pages.detach(), v_pages.detach(), *indices, detached, window, scale, softcap
    )
    return forward_only(result, q, k_pages, v_pages, sinks)


def _check(
    q: Shaped,
    k: Shaped,
    v: Shaped,
    table: Shaped,
    seq_lens: Shaped,
    cu_seqlens_q: Shaped | None,
    sinks: Shaped | None,
) -> None:
    """Raise unless the arguments of `paged_attention` have valid shapes, dtypes and devices."""
    pages = ("pages", "page_size", "kv_heads", "head_dim")
    for name, x, axes, dtypes in (
        ("q", q, ("tokens", "heads", "head_dim"), DTYPES),
        ("k_pages", k, pages, (q.dtype,)),
        ("v_pages", v, pages, (q.dtype,)),
        ("page_table", table, ("rows", "pages of a row"), INDICES),
    ):
        if len(x.shape) != len(axes):
            raise ValueError(f"{name} has shape {list(x.shape)}: expected [{', '.join(axes)}]")
        checks.check_dtype(name, x.dtype, dtypes)
        checks.check_device(name, x, q.device)
        if x is not table and not 0 < x.shape[-1] <= MAX_HEAD_DIM:
            raise ValueError(f"{name} has head_dim {x.shape[-1]}: attention expects 1 to {MAX_HEAD_DIM}")
    (tokens, heads, _), (_, page_size, kv_heads, dim), (rows, width) = q.shape, k.shape, table.shape
    checks.check_same_except("v_pages", v, k.shape, 3)
    checks.check_shape("q", q, (tokens, heads, dim))
    if page_size < MIN_PAGE_SIZE or page_size != power_of_two(int(page_size)):
        raise ValueError(f"k_pages has page_size {page_size}: expected a power of two from {MIN_PAGE_SIZE}")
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
    signatures: tuple[Signature | None, ...], window: int | None, scale: float | None, softcap: float | None
) -> tuple[PagedLaunch, Bounds] | None:
    """Check a call, and plan its launches and bounds. None if torch computes the result, or it is empty."""
    layouts: list[Any] = [each and Layout(*each) for each in signatures]
    _check(*layouts)
    q, k, v, page_table, seq_lens, cu_seqlens_q, sinks = layouts
    if backend(q.device) == "torch" or not q.numel:
        return None
    tokens, rows = q.shape[0], seq_lens.shape[0]
    q = q._replace(shape=(1, *q.shape), strides=(0, *q.strides))
    long_keys = page_table.shape[1] * k.shape[1] >= LONG_KEYS
    table = Table(page_table, seq_lens, cu_seqlens_q, window)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    call = Call(q, k, v, codecs_for(k, v), sinks, scale, softcap, rows, long_keys, table)
    return PagedLaunch([call]), Bounds(spans=rows + 2, queries=tokens if cu_seqlens_q else 1, linked=0)


def _run(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    page_table: torch.Tensor,
    seq_lens: torch.Tensor,
    cu_seqlens_q: OptionalTensor,
    sinks: OptionalTensor,
    window: int | None,
    scale: float | None,
    softcap: float | None,
) -> torch.Tensor:
    """The eager `paged_attention`, which is also the body of its torch.compile operator."""
    tensors = (q, k, v, page_table, seq_lens, cu_seqlens_q, sinks)
    plan = _plan(tuple([None if x is None else signature(x) for x in tensors]), window, scale, softcap)
    if plan is None:
        return reference.paged_attention(*tensors, window, scale, softcap)
    launch, bounds = plan
    queries, *pages, sink_logits = [0 if x is None else x.data_ptr() for x in tensors]
    return launch([Reading(bounds, *pages)], queries, sink_logits)


_operator = define(
    "paged_attention(Tensor q, Tensor k_pages, Tensor v_pages, Tensor page_table, Tensor seq_lens, "
    "Tensor? cu_seqlens_q, Tensor? sinks, SymInt? window, float? scale, float? softcap) -> Tensor",
    _run,
    lambda q, k, v, *rest: q.new_empty((*q.shape[:2], v.shape[3])),
)
