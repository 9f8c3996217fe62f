"""What a caller is told of a request."""

from __future__ import annotations

import dataclasses
import time
from typing import Any

from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from kvops.hf.engine.request import FinishReason, Request

_GROWING = "generated_tokens", "logprobs", "top_logprobs"
_STATUS = {None: RequestStatus.DECODING, "error": RequestStatus.FAILED}


@dataclasses.dataclass
class Output(GenerationOutput):
    """A request as it was at one step. Later steps leave it alone."""

    finish_reason: FinishReason | None = None
    top_logprobs: list[dict[int, float]] = dataclasses.field(default_factory=list)

    def __getattr__(self, name: str) -> Any:
        """A running request's lists are copied when first read, or each step would cost their lengths."""
        if name not in _GROWING or "_growing" not in self.__dict__:
            raise AttributeError(f"'Output' object has no attribute {name!r}")
        *lists, tokens = self._growing
        return self.__dict__.setdefault(name, lists[_GROWING.index(name)][:tokens])


def output_of(request: Request) -> Output:
    reason, error = request.finish_reason, request.error
    output = Output(
        request_id=request.name,
        prompt_ids=request.prompt_ids,
        error=None if error is None else f"{type(error).__name__}: {error}",
        status=_STATUS.get(reason, RequestStatus.FINISHED),
        created_time=request.created,
        lifespan=(request.started or request.created, time.perf_counter() if reason else -1),
        timestamps=request.times[:] if request.options.record_timestamps else None,
        finish_reason=reason,
    )
    if reason:
        output.generated_tokens, output.logprobs = request.answer[:], request.logprobs[:]
        output.top_logprobs = request.top_logprobs[:]
    else:
        del output.generated_tokens, output.logprobs, output.top_logprobs
        output._growing = request.answer, request.logprobs, request.top_logprobs, len(request.answer)
    return output
