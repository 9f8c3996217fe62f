"""`kvops.hf.replayable`: the user's word that their code may be left out of a replayed step."""

import types
from typing import Any, TypeVar

import torch

from kvops.hf.model.marks import mark
from kvops.hf.model.snapshot import Snapshot

T = TypeVar("T")


def replayable(x: T) -> T:
    """Mark a function, an object or a class as trusted. Returns `x`, so it is a decorator too.

    The mark says that the code has no side effect, treats each token alike, and does not change during a
    call. Marking a module, or a list of processors, marks all that is in it at that time.
    """
    for each in _contents(x):
        mark(each)
    return x


def _contents(x: Any) -> list[Any]:
    """What marking `x` marks: a model's foreign code, a Python module's or a list's members, or `x`."""
    if x is None or isinstance(x, str | bytes | int | float):
        raise TypeError(
            f"x is a {type(x).__name__}: expected a function, a class, a module or an object with code"
        )
    if isinstance(x, torch.nn.Module):
        return Snapshot([x]).foreign
    if isinstance(x, types.ModuleType):
        return [y for y in vars(x).values() if getattr(y, "__module__", None) == x.__name__]
    return list(x) if isinstance(x, list | tuple) else [x]
