"""A cache inside torch.compile: operators that call its ordinary methods when the graph runs.

A cache is named by a handle, a number in a CPU tensor, so one compiled graph serves any cache at
any length and the cache may grow. Every operator claims to mutate the handle, which keeps them in order.
"""

import itertools
import weakref
from typing import Any

import torch

from kvops.ops.library import define

_caches: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()

# The compiler's own graphs would replay these without the host's part.
_TAGS = (torch.Tag.cudagraph_unsafe,)


def new_handle(cache: Any) -> torch.Tensor:
    number = next(_numbers)
    _caches[number] = cache
    with torch.inference_mode(False):
        return torch.tensor([number], device="cpu")


def _cache(handle: torch.Tensor) -> Any:
    return _caches[int(handle)]


def needs_host_length(what: str) -> RuntimeError:
    return RuntimeError(
        f"KVCache.{what} depends on the length as the host knows it, which a captured or compiled step "
        "cannot follow: use append, attend and seq_lens there"
    )


def _refuse(handle: torch.Tensor, what: str) -> None:
    raise needs_host_length(what)


append = define(
    "cache_append(Tensor k, Tensor v, Tensor(a!) handle) -> ()",
    lambda k, v, handle: _cache(handle)._append(k, v),
    lambda k, v, handle: None,
    tags=_TAGS,
)
attend = define(
    "cache_attend(Tensor q, Tensor? seq_starts, Tensor? sinks, float? scale, float? softcap, "
    "SymInt v_dim, Tensor(a!) handle) -> Tensor",
    lambda q, seq_starts, sinks, scale, softcap, v_dim, handle: _cache(handle)._attend(
        q, seq_starts, sinks, scale, softcap
    ),
    lambda q, seq_starts, sinks, scale, softcap, v_dim, handle: q.new_empty((*q.shape[:3], v_dim)),
    tags=_TAGS,
)
seq_lens = define(
    "cache_seq_lens(Tensor(a!) handle, SymInt batch, Device on) -> Tensor",
    lambda handle, batch, on: _cache(handle)._seq_lens(),
    lambda handle, batch, on: torch.empty(batch, dtype=torch.int32, device=on),
    tags=_TAGS,
)
# A plain `raise` would only make torch.compile run the caller eagerly.
refuse = define("cache_refuse(Tensor(a!) handle, str what) -> ()", _refuse, _refuse)
