"""What a caller is told of a request."""

from __future__ import annotations

import dataclasses
import time

from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from kvops.hf.engine.request import FinishReason, Request

_STATUS = {None: RequestStatus.DECODING, "error": RequestStatus.FAILED}


@dataclasses.dataclass
class Output(GenerationOutput):
    """A request as it was at one step. Later steps leave it alone."""

    finish_reason: FinishReason | None = None
    top_logprobs: list[dict[int, float]] = dataclasses.field(default_factory=list)


def output_of(request: Request) -> Output:
    reason, error = request.finish_reason, request.error
    return Output(
        request_id=request.name,
        prompt_ids=request.prompt_ids,
        generated_tokens=request.answer[:],
        logprobs=request.logprobs[:],
        error=None if error is None else f"{type(error).__name__}: {error}",
        status=_STATUS.get(reason, RequestStatus.FINISHED),
        created_time=request.created,
        lifespan=(request.started or request.created, time.perf_counter() if reason else -1),
        timestamps=request.times[:] if request.options.record_timestamps else None,
        finish_reason=reason,
        top_logprobs=request.top_logprobs[:],
    )
