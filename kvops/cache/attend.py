"""Attention over a storage, through its descriptor."""

import contextlib
from collections.abc import Callable

import torch

from kvops.cache import tokens
from kvops.cache.storage import Storage
from kvops.formats.codec import LARGEST, WIDEN_PAIRS
from kvops.formats.descriptor import LENGTHS, MAX_LENGTH, Format
from kvops.formats.layout import Layout, Signature, signature
from kvops.ops import checks
from kvops.ops.attention import reference
from kvops.ops.attention.attention import DTYPES, Maybe, attention, check_operands, plan_checked, without_rest
from kvops.ops.attention.attention_plan import AttentionLaunch, Call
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
    """The plan depends on neither length nor capacity, so a captured launch serves all of them."""
    q = Layout(*q_signature)
    seq_starts = None if starts_signature is None else Layout(*starts_signature)
    sinks = None if sinks_signature is None else Layout(*sinks_signature)
    k, v = (
        Layout(
            (format.batch, codec.heads, MAX_LENGTH, codec.dim),
            format.strides(codec),
            codec.stored,
            format.device,
        )
        for codec in format.codecs
    )
    check_operands(without_rest(q, k, v) if latent else q, k, v, None, seq_starts, sinks)
    for x in (k, v):
        checks.check_dtype("the cache", x.dtype, (*DTYPES, *LARGEST))
    seq_lens = Layout.dense((format.batch,), torch.int64, format.device)
    return plan_checked(
        Call(q, k, v, seq_lens, seq_starts, sinks, format.window, scale, softcap, cached=True, masked=masked)
    )


def attend(
    storage: Storage,
    length: int,
    q: torch.Tensor,
    seq_starts: Maybe,
    sinks: Maybe,
    scale: float | None,
    softcap: float | None,
    latent: bool,
    replayed: bool,
) -> torch.Tensor:
    """Attention of `q` over the storage.

    `length` is the host's copy, which a replay does not update. So a call that will be `replayed` always
    takes the kernel that reads the length from the descriptor.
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
        if not (replayed or latent) and _pays_to_widen(storage, q):
            with contextlib.suppress(torch.OutOfMemoryError):  # reading in place takes no memory
                k, v, starts, _ = _seen(storage, length, q, seq_starts, tokens.read)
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
        launch(out.data_ptr(), q.data_ptr(), storage.address, 0, lengths, starts_address, sinks_address)
        return out
    return attend_with_torch(storage, length, q, seq_starts, sinks, scale, softcap, latent)


def attend_with_torch(
    storage: Storage,
    length: int,
    q: torch.Tensor,
    seq_starts: Maybe,
    sinks: Maybe,
    scale: float | None,
    softcap: float | None,
    latent: bool,
) -> torch.Tensor:
    read = tokens.dequantize_with_torch if storage.format.quantized else tokens.read
    k, v, starts, mask = _seen(storage, length, q, seq_starts, read)
    if latent:
        k, v = reference.as_latent(k, v)
    return reference.attention(q, k, v, None, starts, sinks, storage.format.window, scale, softcap, mask)


def _pays_to_widen(storage: Storage, q: torch.Tensor) -> bool:
    """Whether to dequantize a copy first. Otherwise each tile of queries dequantizes the keys again."""
    k, v = storage.format.codecs
    if not k.quantized or storage.mask is not None:
        return False
    return q.shape[1] * q.shape[2] >= WIDEN_PAIRS * k.heads and q.dtype == k.shown == v.shown


def _seen(
    storage: Storage, length: int, q: torch.Tensor, seq_starts: Maybe, read: Callable[..., torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor, Maybe, Maybe]:
    """The keys and values from the first that `q` sees, with the rows' starts and the mask to match."""
    window = storage.format.window
    first = 0 if window is None else max(length - q.shape[2] - window + 1, 0)
    k, v = (read(storage, side, min(first, length), length) for side in (0, 1))
    starts = None if seq_starts is None else seq_starts.long().clamp(min=0) - first
    return k, v, starts, None if storage.mask is None else storage.mask[:, first:length]
