"""What kvops says when a call takes a slower path."""

import contextvars
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
Fallback = tuple[str, str | None]  # a path, and why
_collector = contextvars.ContextVar[list[Fallback] | None]("collector", default=None)


class FallbackWarning(UserWarning):
    """A call takes a slower path than it might. The message says which, and why."""


STOCK, EAGER, PADDED, ALONE = "stock", "pages without a graph", "padded batches", "one at a time"
_WORDS = {
    STOCK: "the {}'s own code, at stock speed",
    EAGER: "each step on pages without a graph",
    PADDED: "requests in padded batches, not on pages",
    ALONE: "requests one at a time, not on pages",
}


def warn(path: str, why: str | None, of: str = "model") -> None:
    if (collector := _collector.get()) is None:
        warnings.warn(
            f"kvops is running {_WORDS[path].format(of)}, since {why}", FallbackWarning, stacklevel=2
        )
    else:
        collector.append((path, why))


def of_runner(on_stock: bool, why: str) -> None:
    warn(STOCK if on_stock else EAGER, why)


def collected(function: Callable[[], T]) -> tuple[T, list[Fallback]]:
    """Its result, and its fallbacks in place of their warnings. A filter would affect other threads."""
    context, fallbacks = contextvars.copy_context(), list[Fallback]()
    context.run(_collector.set, fallbacks)
    return context.run(function), fallbacks


def quietly(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """For kvops' own calls."""
    return collected(lambda: function(*args, **kwargs))[0]
