"""The outputs that callers get: copies of a request's results at one step."""

import dataclasses
import time
from typing import Any

from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from kvops.hf.engine.request import FinishReason, Request

_LISTS = "prompt_ids", "generated_tokens", "logprobs", "top_logprobs"
_STATUS = {None: RequestStatus.DECODING, "error": RequestStatus.FAILED}


@dataclasses.dataclass
class Output(GenerationOutput):
    """A request as it was at one step. It shares no list with the request or with another output."""

    finish_reason: FinishReason | None = None
    top_logprobs: list[dict[int, float]] = dataclasses.field(default_factory=list)

    def __getattr__(self, name: str) -> Any:
        """A running request's lists are copied when first read, or each step would cost their lengths."""
        if name not in _LISTS or "_uncopied" not in self.__dict__:
            raise AttributeError(f"'Output' object has no attribute {name!r}")
        return self.__dict__.setdefault(name, _copied(name, *self._uncopied))


def _copied(name: str, lists: tuple[Any, ...], num_tokens: int) -> list[Any]:
    """The list of that name among a request's `lists`, as it was after `num_tokens` new tokens."""
    source = lists[_LISTS.index(name)]
    if name == "prompt_ids":
        return source.tolist()
    return list(map(dict, source[:num_tokens])) if name == "top_logprobs" else source[:num_tokens]


def output_of(request: Request) -> Output:
    """The request's results so far. A running request's lists are copied only when they are read."""
    reason, error = request.finish_reason, request.error
    output = Output(
        request_id=request.name,
        error=None if error is None else f"{type(error).__name__}: {error}",
        status=_STATUS.get(reason, RequestStatus.FINISHED),
        created_time=request.created,
        lifespan=(request.started or request.created, time.perf_counter() if reason else -1),
        timestamps=request.times[:] if request.options.record_timestamps else None,
        finish_reason=reason,
    )
    source = (
        (request.prompt, request.output_ids, request.logprobs, request.top_logprobs),
        len(request.output_ids),
    )
    if reason:
        output.__dict__.update({name: _copied(name, *source) for name in _LISTS})
    else:
        del output.prompt_ids, output.generated_tokens, output.logprobs, output.top_logprobs
        output._uncopied = source
    return output
