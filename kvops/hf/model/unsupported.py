"""The exception by which any part of kvops.hf declines a model, so that the call takes a slower route."""


class Unsupported(RuntimeError):
    """The model does something that kvops cannot run.

    The message is the reason in a `FallbackWarning`, so it must complete "kvops is running ..., since".
    """
