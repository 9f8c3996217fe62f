"""Requests whose tokens are given, and which want those tokens' log-probabilities.

Such a request begins as its context, so those with one context compute it once and fork, as samples do. Then
it is given the rest of its tokens at once.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import Any

import torch

from kvops.hf.engine.backend import PagedBackend
from kvops.hf.engine.request import Request, Status
from kvops.hf.engine.sampler import NoScores
from kvops.hf.engine.scheduler import Batch
from kvops.ops.sampling.score import score
from kvops.upload import upload

MAX_TOKENS = 8192  # in a step: an 8B model's activations then take under 1 GiB

# For some tokens: log-probabilities, argmaxes, and any top ones with their ids.
Scores = tuple[torch.Tensor, ...]


class Scored(Request):
    """A request to score `targets` after a context. `output_ids` has the model's argmax at each target."""

    def __init__(self, context: Request, targets: array[int], name: str) -> None:
        vars(self).update(vars(context), targets=targets, name=name, label=name)
        self.targets: array[int]

    def text(self) -> array[int]:
        """The tokens that the model reads: the context, and all targets but the last."""
        return self.tokens[: self.prompt_len] + self.targets[:-1]

    def first_logits_position(self) -> int:
        """The position of the token whose logits score the next unscored target."""
        return self.prompt_len - 1 + len(self.logprobs)

    def rope_length(self) -> int:
        return self.max_len - 1


def scores_of(logits: torch.Tensor, rows: Sequence[int], targets: Sequence[int], top: int) -> Scores:
    """The scores of each target under its row of `logits`, [rows, vocab], with the `top` likeliest tokens."""
    jobs = upload(list(zip(rows, targets, strict=True)), logits.device)
    logprobs, totals, argmaxes = score(logits, jobs)
    if not top:
        return logprobs, argmaxes
    values, ids = (x[jobs[:, 0]] for x in logits.topk(min(top, logits.shape[1])))
    return logprobs, argmaxes, values - totals[:, None], ids


def record(takers: Iterable[Scored], parts: Iterable[Scores]) -> None:
    """Append each scored token in `parts` to its request, which `takers` lists in the same order."""
    columns = (torch.cat(column).tolist() for column in zip(*parts, strict=True))
    for request, logprob, argmax, *top in zip(takers, *columns, strict=True):
        if math.isnan(logprob) and not request.finish_reason:
            request.fail(
                NoScores(f"the logits for token {len(request.logprobs)} of {request.name} hold a NaN")
            )
        request.logprobs.append(logprob)
        request.output_ids.append(argmax)
        request.top_logprobs += [dict(zip(top[1], top[0], strict=True))] if top else []
        if len(request.logprobs) == len(request.targets):
            request.finish_reason = request.finish_reason or "length"


class PagedScorer(PagedBackend):
    """The backend on pages for `Scored` requests: a pass reads logits, and draws nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._scheduler.max_prefill = min(self._scheduler.max_prefill, MAX_TOKENS)
        self._full_steps = self._scheduler.max_rows, self._scheduler.max_prefill

    def _run(self, batch: Batch) -> list[Request]:
        """Score the targets whose logits lie in this batch. Returns the requests that have ended."""
        wanted, targets, takers, offset = list[int](), array("q"), list[Any](), 0
        for leader, start, count in zip(batch.requests, batch.starts, batch.counts, strict=True):
            group: list[Any] = [leader, *leader.forks]
            for request in group:
                positions = range(request.first_logits_position(), start + count)
                wanted += (offset + position - start for position in positions)
                targets += request.targets[len(request.logprobs) :][: len(positions)]
                takers += [request] * len(positions)
            offset += count
        # With nothing to score, the head still gets one token.
        left, top = chain(targets, [0]), batch.requests[0].options.top_logprobs
        parts = self._passes.read_logits(
            batch,
            wanted,
            lambda logits: scores_of(logits, range(len(logits)), [*islice(left, len(logits))], top),
        )
        caught_up: list[Any] = self._scheduler.advance(batch)[0]
        if takers:
            record(takers, parts)
        for request in caught_up:
            if not request.finish_reason:
                request.tokens = request.text()
                request.num_tokens, request.status = len(request.tokens), Status.PREFILLING
        ended = [request for request in dict.fromkeys(takers) if request.finish_reason]
        self._scheduler.drop_ended(remember=False)
        if any(request.error for request in ended):  # a NaN reaches earlier tokens of its tile too
            self._paged.cache.forget()
        return ended
