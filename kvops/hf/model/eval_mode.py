"""Eval mode for the engine's own passes, with no write to the user's modules.

The engine runs a model as transformers' continuous batching does: with no dropout or checkpointing, and with
the plain form of a "paged|..." attention. The mode is local to a context, so another thread may train the
model meanwhile. Twins take it on, and snapshots describe the model as a twin would see it.
"""

import contextvars
from collections.abc import Callable
from typing import TypeVar

from torch.nn import Module

T = TypeVar("T")
_active = contextvars.ContextVar("eval_mode", default=False)
is_on = _active.get


def run(function: Callable[[], T]) -> T:
    context = contextvars.copy_context()  # which nothing has to reset after Ctrl-C
    context.run(_active.set, True)
    return context.run(function)


def is_training(module: Module) -> bool:
    """Whether the module's twin is in train mode."""
    return module.training and not is_on()
