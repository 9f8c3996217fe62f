"""From logits to requests' next tokens, and whether those are their last."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch

from kvops import splitmix
from kvops.hf.engine.options import Options
from kvops.hf.engine.passes import InFlight
from kvops.hf.engine.request import Request
from kvops.ops.sample import sample as draw_tokens
from kvops.upload import Download, upload


class Draw(NamedTuple):
    in_flight: InFlight
    results: Download  # the tokens and their log-probabilities


class Sampler:
    """It keeps no state on the device, so a request can leave, join or be preempted at any step."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._state = splitmix.nth(options.seed, 1)

    def draw(self, logits: torch.Tensor, rows: list[int], requests: list[Request]) -> Draw | None:
        """Draw a token for each unfinished request from its row of `logits`, [rows, vocab].

        The previous draw must have been delivered.
        """
        if done := {i for i, request in enumerate(requests) if request.done}:
            rows = [row for i, row in enumerate(rows) if i not in done]
            requests = [request for request in requests if not request.done]
        if not requests:
            return None
        if (adjusted := self._adjusted(logits, rows, requests)) is not None:
            logits, rows = adjusted, list(range(len(requests)))
        streams = splitmix.nth(self._state, [request.index for request in requests])
        keys = splitmix.nth(streams, [request.length for request in requests])
        tokens, logprobs = draw_tokens(logits, rows, keys, [self.options.sampling] * len(rows))
        for request in requests:
            request.length += 1
        return Draw(InFlight(tokens, requests), Download(tokens, logprobs))

    def deliver(self, draw: Draw) -> list[Request]:
        """Waits for the tokens. Returns the requests that end with them."""
        options, requests = self.options, draw.in_flight.requests
        tokens, logprobs = (x.tolist() for x in draw.results.wait())
        for request, token, logprob in zip(requests, tokens, logprobs, strict=True):
            if math.isnan(logprob):
                raise RuntimeError(
                    f"the scores for token {request.length - request.start} of {request.name} "
                    "hold a NaN, or allow no token"
                )
            request.tokens.append(token)
            if options.return_logprobs:
                request.logprobs.append(logprob)
            if options.record_timestamps:
                request.times.append(time.perf_counter())
            request.done = token in options.end_tokens or request.length == request.limit
        if options.stop_strings is not None:
            _stop_at_strings(options.stop_strings, requests)
        for request in requests if options.criteria else ():
            request.done |= bool(options.criteria(_ids(request, draw.in_flight.tokens.device), None))
        return [request for request in requests if request.done]

    def _adjusted(
        self, logits: torch.Tensor, rows: list[int], requests: list[Request]
    ) -> torch.Tensor | None:
        """[requests, vocab] after processors, penalty and minimum length, or None if none of them applies."""
        options, device = self.options, logits.device
        short = (
            [i for i, x in enumerate(requests) if x.length < options.least_length(x)]
            if options.ends_late
            else []
        )
        if not (options.by_processors or options.penalty != 1 or short):
            return None
        scores = logits[upload(rows, device)]
        if options.by_processors:
            pairs = zip(requests, scores.float(), strict=True)
            return torch.cat([self._processed(request, row[None]) for request, row in pairs])
        if options.penalty != 1:
            scores = _penalized(scores.float(), requests, options.penalty)
        if short and (ends := [token for token in options.end_tokens if 0 <= token < scores.shape[1]]):
            banned = np.add.outer(np.array(short) * scores.shape[1], ends)  # flat indices, [short, ends]
            scores.view(-1).index_fill_(0, upload(banned.ravel(), device), -math.inf)
        return scores

    def _processed(self, request: Request, scores: torch.Tensor) -> torch.Tensor:
        if request.processors is None:
            request.processors = self.options.processors_for(request, scores.device)
        return request.processors(_ids(request, scores.device), scores)


def _ids(request: Request, device: torch.device) -> torch.Tensor:
    return upload(request.tokens, device)[None]


def _penalized(scores: torch.Tensor, requests: list[Request], penalty: float) -> torch.Tensor:
    """Apply the repetition penalty to [requests, vocab]. A repeated token is rewritten with the same value."""
    device, vocab = scores.device, scores.shape[1]
    seen = upload(np.frombuffer(b"".join(request.tokens for request in requests), np.int64), device)
    row = torch.repeat_interleave(
        upload([request.length for request in requests], device), output_size=len(seen)
    )
    # Input ids can lie beyond the output vocabulary. One spare score at the end absorbs those.
    flat = torch.nn.functional.pad(scores.view(-1), (0, 1))
    places = torch.where(seen < vocab, row * vocab + seen, len(flat) - 1)
    x = flat[places]
    flat[places] = torch.where(x < 0, x * penalty, x / penalty)
    return flat[:-1].view(scores.shape)


def _stop_at_strings(criterion: Any, requests: list[Request]) -> None:
    """Run transformers' criterion on the host, on batches of requests whose tails have the same length."""
    tails = defaultdict(list)
    for request in requests:
        tails[min(request.length, criterion.maximum_token_len)].append(request)
    for length, alike in tails.items():
        ids = torch.from_numpy(np.array([request.tokens[-length:] for request in alike], np.int64))
        for request, stops in zip(alike, criterion(ids, None).tolist(), strict=True):
            request.done |= stops
