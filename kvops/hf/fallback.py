"""How kvops declines a call or a model, and says so."""

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

_quiet = ContextVar("quiet", default=False)


class FallbackWarning(UserWarning):
    """A call runs the model's own code, at stock speed. The message says why."""


class Unsupported(RuntimeError):
    """The model does something that kvops cannot. The message completes "..., since"."""


def warn_of_fallback(reason: str) -> None:
    if not _quiet.get():
        warnings.warn(
            f"kvops.hf.generate is decoding at stock speed, since {reason}", FallbackWarning, stacklevel=2
        )


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silence `FallbackWarning` for kvops' own calls. Unlike a warnings filter, it spares other threads."""
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)
