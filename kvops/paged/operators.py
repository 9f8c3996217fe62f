"""Custom operators that stand for a PagedCache's methods under torch.compile.

Each takes the cache's handle, a tensor, and calls the eager method when the compiled graph runs.
"""

import torch

from kvops.ops.handles import TAGS, cache_of
from kvops.ops.library import define


def outside_graphs_only(what: str) -> RuntimeError:
    """The error to raise when `what`, a method that works on the host, is called in a graph."""
    return RuntimeError(
        f"{what} works on the host, which a captured or compiled function cannot follow: "
        "use a PagedCache's positions, append and attend there, and the rest around it"
    )


def _refuse(handle: torch.Tensor, what: str) -> None:
    raise outside_graphs_only(what)


append = define(
    "paged_append(SymInt layer, Tensor k, Tensor v, Tensor(a!) handle) -> ()",
    lambda layer, k, v, handle: cache_of(handle).append(layer, k, v),
    lambda layer, k, v, handle: None,
    tags=TAGS,
)
attend = define(
    "paged_attend(SymInt layer, Tensor q, Tensor? sinks, float? scale, float? softcap, SymInt v_dim, "
    "Tensor(a!) handle) -> Tensor",
    lambda layer, q, sinks, scale, softcap, v_dim, handle: cache_of(handle).attend(
        layer, q, sinks, scale, softcap
    ),
    lambda layer, q, sinks, scale, softcap, v_dim, handle: q.new_empty((q.shape[2], q.shape[1], v_dim)),
    tags=TAGS,
)
attend_latent = define(
    "paged_attend_latent(SymInt layer, Tensor q, float? scale, SymInt rank, Tensor(a!) handle) -> Tensor",
    lambda layer, q, scale, rank, handle: cache_of(handle).attend(layer, q, None, scale, None, latent=True),
    lambda layer, q, scale, rank, handle: q.new_empty((q.shape[2], q.shape[1], rank)),
    tags=TAGS,
)
positions = define(
    "paged_positions(Tensor(a!) handle, SymInt tokens, Device on) -> Tensor",
    lambda handle, tokens, on: cache_of(handle).positions(),
    lambda handle, tokens, on: torch.empty(tokens, dtype=torch.int64, device=on),
    tags=TAGS,
)
# A plain `raise` would only make torch.compile run the caller eagerly.
refuse = define("paged_refuse(Tensor(a!) handle, str what) -> ()", _refuse, _refuse)
