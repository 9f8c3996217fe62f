"""Attention in plain torch: the back end where Triton cannot run. Nothing here checks an argument."""

import functools
from collections.abc import Sequence
from itertools import pairwise

import torch

_SCORES_AT_ONCE = 2**24
_SUM_PARTS = 4  # cuBLAS adds a product's terms in turn. In this many parts, the error is about half.


def as_latent(k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys and the values that latent attention reads from a stored pair."""
    return torch.cat([k, v], 3), k


def _weighted_sum(weights: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """`weights @ v`, of [batch, heads, rows, keys] and [batch, heads, keys, head_dim]."""
    parts = map(torch.matmul, weights.chunk(_SUM_PARTS, 3), v.chunk(_SUM_PARTS, 2))
    return functools.reduce(torch.add, parts)


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    seq_lens: torch.Tensor | None,
    seq_starts: torch.Tensor | None,
    sinks: torch.Tensor | None,
    window: int | None,
    scale: float | None,
    softcap: float | None,
    mask: torch.Tensor | None = None,  # [batch, width]: False hides a key, and keys past the width are seen
    causal: bool = True,
    lse: torch.Tensor | None = None,  # [batch, heads, queries], to be filled
) -> torch.Tensor:
    """`kvops.attention` in plain torch, with the same shapes. It computes in fp32, in chunks of queries."""
    batch, heads, queries, dim = q.shape
    kv_heads, keys = k.shape[1:3]
    out = q.new_zeros(batch, heads, queries, v.shape[3])
    if lse is not None:
        lse[:] = -torch.inf if sinks is None else sinks[:, None]
    if not (keys and out.numel()):
        return out
    key = torch.arange(keys, device=q.device)
    lengths = key.new_full((batch,), keys) if seq_lens is None else seq_lens.long().clamp(0, keys)
    window = min(window or keys, keys)
    live = (key < lengths[:, None]) & (key > lengths[:, None] - queries - window)
    if seq_starts is not None:
        live &= key >= seq_starts[:, None]
    if mask is not None:
        live[:, : mask.shape[1]] &= mask
    k, v = k.float().mT, v.float().masked_fill(~live[:, None, :, None], 0)

    at_once = max(_SCORES_AT_ONCE // (batch * heads * keys), 1)
    for first in range(0, queries, at_once):
        chunk = q[:, :, first : first + at_once].float()
        count = chunk.shape[2]
        position = (lengths[:, None] - queries + first + torch.arange(count, device=q.device))[..., None]
        seen = live[:, None] & ((key <= position) | (not causal)) & (key > position - window)
        with torch.autocast(q.device.type, enabled=False):
            scores = (chunk.reshape(batch, kv_heads, -1, dim) @ k).view(batch, heads, count, keys)
            scores *= dim**-0.5 if scale is None else scale
            if softcap is not None:
                scores = softcap * torch.tanh(scores / softcap)
            scores = scores.masked_fill(~seen[:, None], -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks.float()[:, None, None].expand(batch, heads, count, 1)], -1)
            if lse is not None:
                lse[:, :, first : first + count] = scores.logsumexp(-1)
            weights = scores.softmax(-1)[..., :keys].masked_fill(~seen[:, None], 0)
            mixed = _weighted_sum(weights.reshape(batch, kv_heads, -1, keys), v)
            out[:, :, first : first + count] = mixed.view(batch, heads, count, -1)
    return out


def by_head(scale: float | torch.Tensor | None, device: torch.device) -> torch.Tensor:
    """The scale of fp8 pages, as fp32 that broadcasts over [tokens, kv_heads, head_dim].

    It is a tensor even for a number, since torch would divide by a number as a product with its inverse.
    """
    if isinstance(scale, torch.Tensor):
        return scale.float().reshape(-1, 1)
    return torch.full((1, 1), 1.0 if scale is None else scale, dtype=torch.float32, device=device)


def paged_attention(
    q: torch.Tensor,
    k_pages: torch.Tensor,
    v_pages: torch.Tensor,
    page_table: torch.Tensor,
    seq_lens: torch.Tensor,
    cu_seqlens_q: torch.Tensor | None,
    sinks: torch.Tensor | None,
    window: int | None,
    scale: float | None,
    softcap: float | None,
    causal: bool,
    scales: Sequence[float | torch.Tensor | None],  # of fp8 keys and values
    lse: torch.Tensor | None,  # [tokens, heads], to be filled
) -> torch.Tensor:
    """`kvops.paged_attention` in plain torch, with the same shapes.

    It gathers one row's keys at a time, so it reads the lengths on the host.
    """
    out = q.new_zeros(*q.shape[:2], v_pages.shape[3])
    pages, page_size = k_pages.shape[:2]
    if lse is not None:
        lse[:] = -torch.inf if sinks is None else sinks
    if q.is_meta or not (pages and out.numel()):
        return out
    firsts = range(len(q) + 1) if cu_seqlens_q is None else cu_seqlens_q.long().clamp(0, len(q)).tolist()
    lengths = seq_lens.long().clamp(0, page_table.shape[1] * page_size).tolist()
    for table, length, (first, last) in zip(page_table, lengths, pairwise(firsts), strict=True):
        start = max(length - (last - first) - (window or length) + 1, 0)
        key = torch.arange(min(start, length), length, device=q.device)
        page, slot = (table[key // page_size].long() % 2**32).clamp(max=pages - 1), key % page_size
        k, v = (
            x[page, slot].float() * by_head(s, q.device)
            for x, s in zip((k_pages, v_pages), scales, strict=True)
        )
        queries, k, v = (x.transpose(0, 1)[None] for x in (q[first:last], k, v))
        own_lse = None if lse is None else lse[first:last].T[None]
        result = attention(queries, k, v, None, None, sinks, window, scale, softcap, None, causal, own_lse)
        out[first:last] = result[0].transpose(0, 1)
    return out


def merge_attention(
    outs: Sequence[torch.Tensor], lses: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """`kvops.merge_attention` in plain torch."""
    parts = torch.stack(list(lses))[..., None]
    unread = parts == -torch.inf
    weights = parts.softmax(0).masked_fill(unread, 0)
    out = (torch.stack([x.float() for x in outs]).masked_fill(unread, 0) * weights).sum(0)
    return out.to(outs[0].dtype).contiguous(), parts[..., 0].logsumexp(0).contiguous()
