"""Computes logits a chunk of positions at a time, so that scoring never holds [tokens, vocab] at once.

The model's own forward is called for each chunk, so its LM head, softcap and logit scale all apply. The
decoder runs only in the first call, and later calls reuse its output.
"""

import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.nn import Module
from transformers import PreTrainedModel

from kvops.hf.layers.forwards import Methods
from kvops.hf.model import facts, internals
from kvops.torch_internals import CALL_WITH_HOOKS

CHUNK_LOGITS = 2**26  # a softcap in fp32 holds three times as many at once

# The output of each decoder twin that has run within the current `in_chunks`. None outside of one.
_decoder_outputs = contextvars.ContextVar[dict[Module, Any] | None]("decoder_outputs", default=None)


def logit_rows_per_chunk(model: PreTrainedModel) -> int:
    """How many positions' logits to compute at once."""
    return max(CHUNK_LOGITS // facts.vocabulary_size(model), 1)


def decoder_calls(model: PreTrainedModel) -> Methods:
    """Twin methods that let `in_chunks` run the decoder, and the modules that wrap it, only once.

    Empty if the model takes no `logits_to_keep`, or has no decoder that is separate from its head.
    """
    decoder = model.get_decoder() if internals.takes_logits_to_keep(model) else model
    name = next((name for name, module in model.named_modules() if module is decoder), "")
    path = [name.rsplit(".", depth)[0] for depth in range(name.count(".") + 1)] if name else []
    return {(model.get_submodule(each), CALL_WITH_HOOKS): _call_once for each in path}


def in_chunks(forward: Callable[..., Any], chunks: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Yields the logits, [batch, positions, vocab], for each 1-D tensor of positions in `chunks`.

    `forward` is a twin that has the `decoder_calls`, with its inputs bound.
    """
    context = contextvars.copy_context()
    context.run(_decoder_outputs.set, {})
    return (context.run(forward, logits_to_keep=positions).logits for positions in chunks)


def _call_once(twin: Module, *args: Any, **kwargs: Any) -> Any:
    """Calls a decoder's twin, hooks included. Within `in_chunks`, later calls return the first output."""
    if (results := _decoder_outputs.get()) is not None and twin in results:
        return results[twin]
    result = getattr(type(twin), CALL_WITH_HOOKS)(twin, *args, **kwargs)
    return result if results is None else results.setdefault(twin, result)
