"""The `FallbackWarning` that kvops gives when a call takes a slower route, and ways to collect or mute it."""

import contextvars
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
Fallback = tuple[str, str | None]  # a path, and why
_collector = contextvars.ContextVar[list[Fallback] | None]("collector", default=None)


class FallbackWarning(UserWarning):
    """A call takes a slower route than it might. The message says which, and why."""


STOCK, EAGER, PADDED, ALONE = "stock", "pages without a graph", "padded batches", "one at a time"
NO_DRAFTS = "without drafts"
_WORDS = {
    STOCK: "the {}'s own code, at stock speed",
    EAGER: "each step on pages without a graph",
    PADDED: "requests in padded batches, not on pages",
    ALONE: "requests one at a time, not on pages",
    NO_DRAFTS: "this call without drafts",
}


def warn(path: str, why: str | None, of: str = "model") -> None:
    """Warn that a call takes the slower route `path`, such as `STOCK`. Under `collected`, only record that.

    `of` names whose code runs: the "model", or its assistant.
    """
    if (collector := _collector.get()) is None:
        warnings.warn(
            f"kvops is running {_WORDS[path].format(of)}, since {why}", FallbackWarning, stacklevel=2
        )
    else:
        collector.append((path, why))


def of_runner(on_stock: bool, why: str) -> None:
    """Warn that a `Runner` has fallen back: to the user's own model, or else to eager passes on pages."""
    warn(STOCK if on_stock else EAGER, why)


def collected(function: Callable[[], T]) -> tuple[T, list[Fallback]]:
    """Call `function`, and return its result and its fallbacks, which give no warning.

    This uses a context variable, since a warnings filter would affect other threads too.
    """
    context, fallbacks = contextvars.copy_context(), list[Fallback]()
    context.run(_collector.set, fallbacks)
    return context.run(function), fallbacks


def quietly(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call `function` with no `FallbackWarning`, for calls that kvops makes on its own behalf."""
    return collected(lambda: function(*args, **kwargs))[0]
