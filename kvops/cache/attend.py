"""Attention over a storage, through its descriptor."""

import torch

from kvops import reference
from kvops.cache import tokens
from kvops.cache.storage import Storage
from kvops.codec import LARGEST
from kvops.descriptor import LENGTHS, MAX_LENGTH, Format
from kvops.layout import Layout, Signature, signature
from kvops.ops import checks
from kvops.ops.attention import DTYPES, Maybe, check_operands, plan_checked, without_rest
from kvops.ops.attention_plan import AttentionLaunch, Call
from kvops.ops.transfer import cached_plan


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
    """It depends on neither length nor capacity, so a captured launch serves all of them."""
    q = Layout(*q_signature)
    seq_starts, sinks = (
        None if each is None else Layout(*each) for each in (starts_signature, sinks_signature)
    )
    k, v = (
        Layout(
            (format.batch, side.heads, MAX_LENGTH, side.dim), format.strides(side), side.stored, format.device
        )
        for side in format.sides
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
    latent: bool = False,
) -> torch.Tensor:
    """`length` is the host's, for the torch back end. The kernel reads the descriptor's."""
    starts_signature, starts_address = (
        (None, 0) if seq_starts is None else (signature(seq_starts), seq_starts.data_ptr())
    )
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
        out = result.empty()
        lengths = storage.address + LENGTHS * torch.int64.itemsize
        launch(out.data_ptr(), q.data_ptr(), storage.address, 0, lengths, starts_address, sinks_address)
        return out

    window = storage.format.window
    first = 0 if window is None else max(length - q.shape[2] - window + 1, 0)
    read = tokens.dequantize_with_torch if storage.format.quantized else tokens.read
    k, v = (read(storage, side, min(first, length), length) for side in (0, 1))
    if latent:
        k, v = reference.as_latent(k, v)
    starts = None if seq_starts is None else seq_starts.long().clamp(min=0) - first
    mask = None if storage.mask is None else storage.mask[:, first:length]
    return reference.attention(q, k, v, None, starts, sinks, window, scale, softcap, mask)
