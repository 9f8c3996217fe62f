"""What kvops says when a call takes a slower path."""

import contextvars
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_quiet = contextvars.ContextVar("quiet", default=False)


class FallbackWarning(UserWarning):
    """A call takes a slower path than it might. The message says which, and why."""


STOCK = "is running the {}'s own code, at stock speed"
EAGER = "is running each step on pages without a graph"
PADDED = "is running requests in padded batches, not on pages"
ALONE = "is running requests one at a time, not on pages"


def warn(path: str, why: str | None) -> None:
    if not _quiet.get():
        warnings.warn(f"kvops {path}, since {why}", FallbackWarning, stacklevel=2)


def of_runner(on_stock: bool, why: str) -> None:
    warn(STOCK.format("model") if on_stock else EAGER, why)


def quietly(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Silence `FallbackWarning` for kvops' own call. Unlike a warnings filter, it spares other threads."""
    context = contextvars.copy_context()
    context.run(_quiet.set, True)
    return context.run(function, *args, **kwargs)
