"""What a model is handed where a graph cannot give it the real thing: its history, its mask, their length.

A model that only passes these on to attention cannot tell. Any other use raises `Unsupported`.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from kvops.hf.fallback import Unsupported
from kvops.torch_internals import as_plain_tensors

_OPERATORS = "add sub mul truediv floordiv mod matmul and or xor"
_USES = [
    *_OPERATORS.split(),
    *(f"r{name}" for name in _OPERATORS.split()),
    *["neg", "invert", "eq", "ne", "lt", "le", "gt", "ge", "bool", "index", "len", "getitem", "setitem"],
]


class _NoSuchAttribute(Unsupported, AttributeError):
    """`hasattr` still answers no."""


class StandIn:
    reason: str

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoSuchAttribute(self.reason)

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise Unsupported(cls.reason)

    def refuse(self, *args: Any) -> NoReturn:
        raise Unsupported(self.reason)


for _use in _USES:
    setattr(StandIn, f"__{_use}__", StandIn.refuse)


@dataclasses.dataclass(eq=False)
class CachedKV(StandIn):
    """A layer's keys and values alike, which stay in the cache."""

    attend: Callable[..., torch.Tensor]
    attend_latent: Callable[..., torch.Tensor]
    window: int | None
    last_keys: torch.Tensor  # as they were appended
    last_values: torch.Tensor
    reason = "the model works on its cached keys and values before attention"

    def to(self, *args: Any, **kwargs: Any) -> CachedKV:  # layers that share keys pass them on through this
        return self


@dataclasses.dataclass(eq=False)
class KeyCount(StandIn):
    """The number of keys, which changes from replay to replay. It carries what the mask function needs."""

    seq_starts: torch.Tensor | None = None
    compiled: bool = False  # then an earlier pass has shown that the masks are plain
    reason = "the model computes with the number of its keys"


@dataclasses.dataclass(eq=False)
class Bounds(StandIn):
    """A causal mask, as `kvops.attention` takes it."""

    window: int | None
    keys: int | None = None  # how many it was made for; None where they stay in the cache
    seq_lens: torch.Tensor | None = None
    seq_starts: torch.Tensor | None = None
    ndim = 4  # with a StaticCache it goes through mask creation again, which leaves alone what is not 2-D
    reason = "the model works on its causal mask before attention"

    def __getitem__(self, index: Any) -> Bounds:
        """Its last queries' rows, which Gemma 4 takes for the layers that share keys."""
        match index:
            case (rows, heads, slice(start=int(start), stop=None, step=None), keys) if start <= 0:
                if all(isinstance(x, slice) and x == slice(None) for x in (rows, heads, keys)):
                    return self
        self.refuse()

    def dense(self, q: torch.Tensor, keys: int) -> torch.Tensor:
        """As eager attention adds it to the scores."""
        key, queries = torch.arange(keys, device=q.device), q.shape[2]
        length = keys if self.seq_lens is None else self.seq_lens.to(q.device).view(-1, 1, 1, 1)
        position = length - queries + torch.arange(queries, device=q.device).view(1, 1, -1, 1)
        seen = (key <= position) & (key > position - (self.window or keys))
        if self.seq_starts is not None:
            seen = seen & (key >= self.seq_starts.to(q.device).view(-1, 1, 1, 1))
        return q.new_zeros(seen.shape).masked_fill(~seen, torch.finfo(q.dtype).min).expand(len(q), -1, -1, -1)


class PaddingMask(torch.Tensor):
    """`attention_mask`, [batch, keys]. It is a tensor, since code that reads a mask often asks that first."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        mask = args[0] if args and isinstance(args[0], cls) else None
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if mask is not None:
            with as_plain_tensors():
                if name in ("ndim", "dim", "device", "dtype"):
                    return func(*args)
                if name == "shape":
                    return len(mask), KeyCount()
                if name in ("to", "bool", "contiguous") or (name == "view" and args[1:] == (len(mask), -1)):
                    return mask
        raise Unsupported("the model reads its attention mask")


def misused(error: BaseException) -> str | None:
    """The reason, if a function written in C refused a stand-in, which it does without calling it."""
    kinds = (CachedKV, KeyCount, Bounds) if isinstance(error, TypeError) else ()
    return next((kind.reason for kind in kinds if re.search(rf"\b{kind.__name__}\b", str(error))), None)
