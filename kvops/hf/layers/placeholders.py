"""Placeholders for what a CUDA graph cannot give a model: its cached keys and values, mask and key count.

A model that only passes them on to attention works as usual. Any other use raises `Unsupported`, and the call
falls back to transformers' own code.
"""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch

from kvops.hf.model.unsupported import Unsupported
from kvops.torch_internals import as_plain_tensors

_OPERATORS = "add sub mul truediv floordiv mod matmul and or xor"
_USES = [
    *_OPERATORS.split(),
    *(f"r{name}" for name in _OPERATORS.split()),
    *["neg", "invert", "eq", "ne", "lt", "le", "gt", "ge", "bool", "index", "len", "getitem", "setitem"],
]


class _NoSuchAttribute(Unsupported, AttributeError):
    """Also an AttributeError, so that `hasattr` returns False instead of raising."""


class Placeholder:
    """An object whose attributes, operators and torch functions all raise `Unsupported(reason)`."""

    reason: str

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoSuchAttribute(self.reason)

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise Unsupported(cls.reason)

    def refuse(self, *args: Any) -> NoReturn:
        """Stands in for every operator in `_USES`."""
        raise Unsupported(self.reason)


for _use in _USES:
    setattr(Placeholder, f"__{_use}__", Placeholder.refuse)


@dataclasses.dataclass(eq=False)
class CachedKV(Placeholder):
    """Stands for both the keys and the values of a layer, which stay in the cache."""

    attend: Callable[..., torch.Tensor]
    attend_latent: Callable[..., torch.Tensor]
    window: int | None
    last_keys: torch.Tensor  # the keys that this pass appended, [batch, kv_heads, tokens, head_dim]
    last_values: torch.Tensor
    reason = "the model works on its cached keys and values before attention"

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Does nothing. Layers that share another layer's keys call `to` on them before attention."""
        return self


@dataclasses.dataclass(eq=False)
class KeyCount(Placeholder):
    """Stands for the number of keys, which changes from replay to replay.

    transformers hands it to the mask function as `kv_length`, so it also carries what that function needs.
    """

    seq_starts: torch.Tensor | None = None
    compiled: bool = False  # under torch.compile, where an earlier eager pass has checked the masks
    chunked: bool = False  # whether the cache's windows are chunks
    reason = "the model computes with the number of its keys"


@dataclasses.dataclass(eq=False)
class Bounds(Placeholder):
    """Stands for a causal mask, in the terms that `kvops.attention` takes.

    `seq_lens` and `seq_starts` are [batch]: each row attends to its keys from `seq_starts` up to `seq_lens`.
    """

    window: int | None
    keys: int | None = None  # how many keys the mask was made for; None if the keys stay in the cache
    seq_lens: torch.Tensor | None = None
    seq_starts: torch.Tensor | None = None
    # With a StaticCache, transformers passes the mask through mask creation again, which leaves it alone
    # unless it is 2-D.
    ndim = 4
    reason = "the model works on its causal mask before attention"

    def __getitem__(self, index: Any) -> Self:
        """Allows only a slice of the last queries, which Gemma 4 takes for the layers that share keys."""
        match index:
            case (rows, heads, slice(start=int(start), stop=None, step=None), keys) if start <= 0:
                if all(isinstance(x, slice) and x == slice(None) for x in (rows, heads, keys)):
                    return self
        self.refuse()

    def dense(self, q: torch.Tensor, keys: int) -> torch.Tensor:
        """The additive mask, [batch, 1, queries, keys], for `q` of [batch, heads, queries, head_dim]."""
        key, queries = torch.arange(keys, device=q.device), q.shape[2]
        length = keys if self.seq_lens is None else self.seq_lens.to(q.device).view(-1, 1, 1, 1)
        position = length - queries + torch.arange(queries, device=q.device).view(1, 1, -1, 1)
        visible = (key <= position) & (key > position - (self.window or keys))
        if self.seq_starts is not None:
            visible = visible & (key >= self.seq_starts.to(q.device).view(-1, 1, 1, 1))
        mask = q.new_zeros(visible.shape).masked_fill(~visible, torch.finfo(q.dtype).min)
        return mask.expand(len(q), -1, -1, -1)


class PaddingMask(torch.Tensor):
    """Stands for `attention_mask`, [batch, keys]. It is a Tensor, since models often check a mask's type."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Allows reading the mask's metadata, and casts and views that change nothing. Refuses all else."""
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


def placeholder_misuse(error: BaseException) -> str | None:
    """If `error` came from passing a placeholder to a C function, that placeholder's reason; else None.

    A C function raises a TypeError that names the class, without calling any method that could refuse.
    """
    kinds = (CachedKV, KeyCount, Bounds) if isinstance(error, TypeError) else ()
    return next((kind.reason for kind in kinds if re.search(rf"\b{kind.__name__}\b", str(error))), None)
