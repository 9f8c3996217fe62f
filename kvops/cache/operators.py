"""Custom operators that stand for a KVCache's methods under torch.compile.

Each takes the cache's handle, a tensor, and calls the eager method when the compiled graph runs.
"""

import torch

from kvops.ops.handles import TAGS, cache_of
from kvops.ops.library import define


class NeedsHostLength(RuntimeError):
    """A captured or compiled function used a KVCache method that needs the length on the host."""


def needs_host_length(what: str) -> NeedsHostLength:
    """The error to raise for the KVCache method named `what`."""
    return NeedsHostLength(
        f"KVCache.{what} depends on the length as the host knows it, which a captured or compiled step "
        "cannot follow: use append, attend and seq_lens there"
    )


def _refuse(handle: torch.Tensor, what: str) -> None:
    raise needs_host_length(what)


append = define(
    "cache_append(Tensor k, Tensor v, Tensor(a!) handle) -> ()",
    lambda k, v, handle: cache_of(handle)._append(k, v),
    lambda k, v, handle: None,
    tags=TAGS,
)
attend = define(
    "cache_attend(Tensor q, Tensor? seq_starts, Tensor? sinks, float? scale, float? softcap, "
    "SymInt v_dim, Tensor(a!) handle) -> Tensor",
    lambda q, seq_starts, sinks, scale, softcap, v_dim, handle: cache_of(handle)._attend(
        q, seq_starts, sinks, scale, softcap
    ),
    lambda q, seq_starts, sinks, scale, softcap, v_dim, handle: q.new_empty((*q.shape[:3], v_dim)),
    tags=TAGS,
)
attend_latent = define(
    "cache_attend_latent(Tensor q, Tensor? starts, float? scale, SymInt rank, Tensor(a!) handle) -> Tensor",
    lambda q, starts, scale, rank, handle: cache_of(handle)._attend(
        q, starts, None, scale, None, latent=True
    ),
    lambda q, starts, scale, rank, handle: q.new_empty((*q.shape[:3], rank)),
    tags=TAGS,
)
seq_lens = define(
    "cache_seq_lens(Tensor(a!) handle, SymInt batch, Device on) -> Tensor",
    lambda handle, batch, on: cache_of(handle)._seq_lens(),
    lambda handle, batch, on: torch.empty(batch, dtype=torch.int32, device=on),
    tags=TAGS,
)
# A plain `raise` would only make torch.compile run the caller eagerly.
refuse = define("cache_refuse(Tensor(a!) handle, str what) -> ()", _refuse, _refuse)
