"""Which logits processors and stopping criteria may serve several requests."""

import functools
from typing import Any

from transformers import generation

from kvops.hf.model.marks import is_marked
from kvops.hf.model.snapshot import name_of

# transformers' classes whose result depends on the tokens and scores of a call alone.
_STATELESS = """
    TemperatureLogitsWarper TopKLogitsWarper TopPLogitsWarper TopHLogitsWarper MinPLogitsWarper
    TypicalLogitsWarper EpsilonLogitsWarper EtaLogitsWarper LogitNormalization InfNanRemoveLogitsProcessor
    MinLengthLogitsProcessor MinNewTokensLengthLogitsProcessor ExponentialDecayLengthPenalty
    RepetitionPenaltyLogitsProcessor NoRepeatNGramLogitsProcessor SequenceBiasLogitsProcessor
    NoBadWordsLogitsProcessor SuppressTokensLogitsProcessor SuppressTokensAtBeginLogitsProcessor
    ForcedBOSTokenLogitsProcessor ForcedEOSTokenLogitsProcessor WatermarkLogitsProcessor
    MaxLengthCriteria MaxTimeCriteria EosTokenCriteria StopStringCriteria
"""
STATELESS = {getattr(generation, name) for name in _STATELESS.split()}


def keeps_no_state(callback: Any) -> bool:
    """Whether the processor or criterion is a stateless one of transformers', or marked `replayable`."""
    if isinstance(callback, functools.partial) and not is_marked(callback):
        return keeps_no_state(callback.func)
    return type(callback) in STATELESS or is_marked(callback)


def refusal(callback: Any) -> ValueError:
    """The error for a callback that may keep state and would serve a second request."""
    return ValueError(
        f"{name_of(getattr(callback, 'func', callback))} would serve more than one request, and any state "
        "that it keeps would mix them up. Give each prompt an object of its own, or if it keeps none, "
        "mark it with kvops.hf.replayable"
    )
