"""How kvops declines a call or a model, and says so."""

import contextvars
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_quiet = contextvars.ContextVar("quiet", default=False)


class FallbackWarning(UserWarning):
    """A call takes a slower path than it might. The message says which, and why."""


STOCK = "is running the model's own code, at stock speed"
STOCK_ASSISTANT = "is running the assistant's own code, at stock speed"
EAGER = "is running each step on pages without a graph"
PADDED = "is running requests in padded batches, not on pages"
ALONE = "is running requests one at a time, not on pages"


def untrusted(name: str) -> str:
    return (
        f"{name} is code that kvops does not know. If it has no side effect and treats each token alike, "
        "mark it, or the model, with kvops.hf.replayable"
    )


def warn_of_fallback(path: str, reason: str) -> None:
    if not _quiet.get():
        warnings.warn(f"kvops {path}, since {reason}", FallbackWarning, stacklevel=2)


def quietly(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Silence `FallbackWarning` for kvops' own call. Unlike a warnings filter, it spares other threads."""
    context = contextvars.copy_context()
    context.run(_quiet.set, True)
    return context.run(function, *args, **kwargs)
