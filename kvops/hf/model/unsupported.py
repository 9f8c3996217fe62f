"""How any part of kvops declines a model."""


class Unsupported(RuntimeError):
    """The model does something that kvops cannot. The message completes "..., since"."""
