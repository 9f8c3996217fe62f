"""Eval mode for the engine's own passes, without calling `model.eval()` on the user's modules.

The engine runs a model as transformers' continuous batching does: with no dropout or checkpointing, and with
the plain form of a "paged|..." attention. The mode is a context variable, so another thread may train the
model meanwhile. Twins (runner/twin.py) that are made in this mode have `training=False`, and snapshots
describe the model as such a twin would see it.
"""

import contextvars
from collections.abc import Callable
from typing import TypeVar

from torch.nn import Module

T = TypeVar("T")
_active = contextvars.ContextVar("eval_mode", default=False)
is_on = _active.get


def run(function: Callable[[], T]) -> T:
    """Call `function` with eval mode on, and return its result."""
    context = contextvars.copy_context()  # a copy, so that nothing has to be reset after Ctrl-C
    context.run(_active.set, True)
    return context.run(function)


def is_training(module: Module) -> bool:
    """Whether `module` runs in train mode in kvops' passes: never, while eval mode is on."""
    return module.training and not is_on()
