"""What is kept for a model between calls, so that a later call need not capture or compile again.

Nothing here keeps the model, its weights or any cached tokens alive.
"""

import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel

from kvops.graphs.graph import GraphCache
from kvops.interrupts import CleanUps
from kvops.torch_internals import has_compiled


class Kept:
    """A model's CUDA graphs, and the descriptors and buffers that they read. One call uses them at a time."""

    def __init__(self) -> None:
        self.graphs = GraphCache()
        self.descriptors: weakref.WeakValueDictionary[Any, torch.Tensor] = weakref.WeakValueDictionary()
        self.pages: dict[torch.dtype | None, Any] = {}  # by kv_dtype, an empty paged cache with its graphs
        self.recurrent: Any = None  # a hybrid's latest `StateBuffers`


_idle: weakref.WeakKeyDictionary[PreTrainedModel, list[Kept]] = weakref.WeakKeyDictionary()
# The models whose captures need `ScalarsAsFills`.
copies_scalars: weakref.WeakSet[PreTrainedModel] = weakref.WeakSet()
_compiled = weakref.WeakKeyDictionary[PreTrainedModel, tuple[types.CodeType, Any]]()


def borrow(model: PreTrainedModel, cleanup_stack: CleanUps) -> Kept:
    """Lend a `Kept` of the model's until `cleanup_stack` closes. A concurrent or nested call gets another."""
    idle, lent = _idle.setdefault(model, []), list[Kept]()
    cleanup_stack.at_close(lambda: idle.append(lent.pop()) if lent else None)
    try:
        lent.append(idle.pop())
    except IndexError:
        lent.append(Kept())
    return lent[0]


def logits_of(model: PreTrainedModel, inputs: dict[str, Any]) -> torch.Tensor:
    """One forward pass, as a plain function that torch.compile can be given."""
    return model(**inputs).logits


def compiled_logits_of(model: PreTrainedModel) -> Callable[..., torch.Tensor]:
    """`logits_of` under torch.compile, with compiled variants that belong to this model alone.

    After `torch.compiler.reset` the result is a new function, so no graph replays the old function's kernels.
    """
    if model not in _compiled or not has_compiled(_compiled[model][0]):
        # torch.compile allows a code object only a few variants, so each model gets its own.
        own = types.FunctionType(logits_of.__code__.replace(), logits_of.__globals__)
        _compiled[model] = own.__code__, torch.compile(own, fullgraph=True)
    return _compiled[model][1]
