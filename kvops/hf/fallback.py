"""How kvops declines a call or a model, and says so."""

import warnings


class FallbackWarning(UserWarning):
    """A call runs the model's own code, at stock speed. The message says why."""


class Unsupported(RuntimeError):
    """The model does something that kvops cannot. The message completes "..., since"."""


def warn_of_fallback(reason: str) -> None:
    warnings.warn(
        f"kvops.hf.generate is decoding at stock speed, since {reason}", FallbackWarning, stacklevel=2
    )
