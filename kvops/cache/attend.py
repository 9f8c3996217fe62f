"""`KVCache.attend` below its checks: planning and launching attention over a dense cache's storage."""

import contextlib
from collections.abc import Callable

import torch

from kvops.cache import tokens
from kvops.cache.storage import Storage
from kvops.formats.codec import pays_to_widen
from kvops.formats.descriptor import LENGTHS, Format
from kvops.formats.layout import Layout, Signature, signature
from kvops.ops.attention import reference
from kvops.ops.attention.attention import (
    OptionalTensor,
    attention,
    check_operands,
    latent_query_part,
    plan_checked,
)
from kvops.ops.attention.attention_plan import AttentionLaunch, Call
from kvops.ops.codec import check_attention_reads
from kvops.ops.copy.transfer import cached_plan


@cached_plan
def _plan(
    format: Format,
    masked: bool,
    q_signature: Signature,
    starts_signature: Signature | None,
    sinks_signature: Signature | None,
    scale: float | None,
    softcap: float | None,
    latent: bool,
) -> tuple[Layout, AttentionLaunch | None]:
    """Check a call. Returns the result's layout, and a launch: None on the torch back end, or for no `q`.

    The plan depends on neither length nor capacity, so a captured launch serves the cache as it grows.
    """
    q = Layout(*q_signature)
    seq_starts = None if starts_signature is None else Layout(*starts_signature)
    sinks = None if sinks_signature is None else Layout(*sinks_signature)
    k, v = format.layout(0), format.layout(1)
    check_operands(latent_query_part(q, k, v) if latent else q, k, v, None, seq_starts, sinks)
    check_attention_reads(format.codecs)
    seq_lens = Layout.dense((format.batch,), torch.int64, format.device)
    call = Call(q, k, v, format.codecs, seq_lens, seq_starts, sinks, format.window, scale, softcap)
    return plan_checked(call._replace(cached=True, masked=masked))


def attend(
    storage: Storage,
    length: int,
    q: torch.Tensor,
    seq_starts: OptionalTensor,
    sinks: OptionalTensor,
    scale: float | None,
    softcap: float | None,
    latent: bool,
    replayed: bool,
) -> torch.Tensor:
    """Attention of `q`, [batch, heads, queries, head_dim], over the storage.

    `length` is the host's copy of the length, which a graph replay does not update. So a call that will be
    `replayed` always takes the kernel that reads the length from the descriptor. Otherwise a long prefill
    over a quantized cache attends over a dequantized copy.
    """
    starts_signature = None if seq_starts is None else signature(seq_starts)
    starts_address = 0 if seq_starts is None else seq_starts.data_ptr()
    sinks_signature, sinks_address = (None, 0) if sinks is None else (signature(sinks), sinks.data_ptr())
    result, launch = _plan(
        storage.format,
        storage.mask is not None,
        signature(q),
        starts_signature,
        sinks_signature,
        scale,
        softcap,
        latent,
    )
    if launch is not None:
        may_widen = not (replayed or latent) and storage.format.quantized and storage.mask is None
        if may_widen and pays_to_widen(storage.format.codecs, q, q.shape[2]):
            with contextlib.suppress(torch.OutOfMemoryError):  # reading in place takes no memory
                k, v, starts, _ = _visible_tokens(storage, length, q, seq_starts, tokens.read)
                return attention(
                    q,
                    k,
                    v,
                    seq_starts=starts,
                    window=storage.format.window,
                    scale=scale,
                    softcap=softcap,
                    sinks=sinks,
                )
        out = result.empty()
        lengths = storage.address + LENGTHS * torch.int64.itemsize
        launch(out.data_ptr(), 0, q.data_ptr(), storage.address, 0, lengths, starts_address, sinks_address)
        return out
    return attend_with_torch(storage, length, q, seq_starts, sinks, scale, softcap, latent)


def attend_with_torch(
    storage: Storage,
    length: int,
    q: torch.Tensor,
    seq_starts: OptionalTensor,
    sinks: OptionalTensor,
    scale: float | None,
    softcap: float | None,
    latent: bool,
) -> torch.Tensor:
    """`attend` on the torch back end. A quantized cache is read in fp32, which avoids a second rounding."""
    read = tokens.dequantize_with_torch if storage.format.quantized else tokens.read
    k, v, starts, mask = _visible_tokens(storage, length, q, seq_starts, read)
    if latent:
        k, v = reference.as_latent(k, v)
    return reference.attention(q, k, v, None, starts, sinks, storage.format.window, scale, softcap, mask)


def _visible_tokens(
    storage: Storage,
    length: int,
    q: torch.Tensor,
    seq_starts: OptionalTensor,
    read: Callable[..., torch.Tensor],
) -> tuple[torch.Tensor, torch.Tensor, OptionalTensor, OptionalTensor]:
    """The keys and values from the first position in the window of `q`, fetched by `read`.

    Also returns `seq_starts` and the cache's mask, both shifted to count from that position.
    """
    window = storage.format.window
    first = 0 if window is None else max(length - q.shape[2] - window + 1, 0)
    k, v = (read(storage, side, min(first, length), length) for side in (0, 1))
    starts = None if seq_starts is None else seq_starts.long().clamp(min=0) - first
    return k, v, starts, None if storage.mask is None else storage.mask[:, first:length]
