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
    cached_tokens: int = 0  # how many of the prompt's tokens were not computed for this request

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


def outputs_of(requests: list[Request]) -> list[Output]:
    """An output for each of a step's `requests`, among which a request stands once for each of its tokens."""
    later, outputs = dict.fromkeys(requests, 0), []
    if len(later) == len(requests):
        return list(map(output_of, requests))
    for request in reversed(requests):
        outputs.append(output_of(request, later[request]))
        later[request] += 1
    return outputs[::-1]


def output_of(request: Request, later: int = 0) -> Output:
    """The request's results before its `later` last tokens. A running one's lists are copied when read."""
    reason, error = (None, None) if later else (request.finish_reason, request.error)
    num_tokens = len(request.output_ids) - later
    output = Output(
        request_id=request.name,
        error=None if error is None else f"{type(error).__name__}: {error}",
        status=_STATUS.get(reason, RequestStatus.FINISHED),
        created_time=request.created,
        lifespan=(request.started or request.created, time.perf_counter() if reason else -1),
        timestamps=request.times[:num_tokens] if request.options.record_timestamps else None,
        finish_reason=reason,
        cached_tokens=request.num_cached,
    )
    source = (request.prompt, request.output_ids, request.logprobs, request.top_logprobs), num_tokens
    if reason:
        output.__dict__.update({name: _copied(name, *source) for name in _LISTS})
    else:
        del output.prompt_ids, output.generated_tokens, output.logprobs, output.top_logprobs
        output._uncopied = source
    return output
