"""From logits to requests' next tokens, and whether those are their last.

Nothing is kept on the device, so a request can leave, join or be preempted at any step.
"""

import math
import time
from collections import defaultdict
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch

from kvops import splitmix
from kvops.hf.engine import schemas
from kvops.hf.engine.passes import InFlight
from kvops.hf.engine.request import FinishReason, Request
from kvops.interrupts import complete
from kvops.ops.sampling.sample import NO_EDIT, Edit, sample
from kvops.upload import Download, upload


class Draw(NamedTuple):
    """A step's drawn tokens: on the device for the next pass, and on their way to the host."""

    in_flight: InFlight
    results: Download  # the tokens and their log-probabilities, then `_raw_logprobs` if any request asks


class NoScores(RuntimeError):
    """A request's scores hold a NaN, or allow no token."""


def draw(logits: torch.Tensor, rows: list[int], requests: list[Request]) -> Draw | None:
    """Draw a token for each unfinished request from its row of `logits`, [rows, vocab].

    Their earlier draws must have been delivered. A request whose own processor raises ends here.
    """
    pairs = scored = list(zip(requests, rows, strict=True))
    scores = logits
    if constrained := {i: x for i, x in enumerate(requests) if x.options.schema and not x.finish_reason}:
        scores, scored = logits[upload(rows, logits.device)], [(x, i) for i, x in enumerate(requests)]
        schemas.forbid(scores, list(constrained), list(constrained.values()))
    plain = {x: row for x, row in scored if not (x.finish_reason or x.options.by_processors)}
    processed = _run_processors(
        scores, {x: row for x, row in scored if x.options.by_processors and not x.finish_reason}
    )
    parts = [_sample(scores, list(plain.values()), list(plain))] if plain else []
    if processed:
        parts.append(_sample(torch.stack([*processed.values()]), [*range(len(processed))], list(processed)))
    if not parts:
        return None
    tokens, logprobs = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
    drawn, raw = [*plain, *processed], list[torch.Tensor]()
    if asking := [i for i, request in enumerate(drawn) if request.options.reads_raw]:
        row_of, most = dict(pairs), max(request.options.top_logprobs for request in drawn)
        places, rows_asked = upload([asking, [row_of[drawn[i]] for i in asking]], logits.device)
        raw += _raw_logprobs(logits[rows_asked], tokens[places], most)
    for request in drawn:
        request.num_tokens += 1
    return Draw(InFlight(tokens, drawn), Download(tokens, logprobs, *raw))


def deliver(draw: Draw) -> None:
    """Wait for the drawn tokens, append them to their requests, and end those requests that are finished."""
    requests = draw.in_flight.requests
    tokens, logprobs, *raw = (x.tolist() for x in draw.results.wait())
    ends = _finish_reasons(requests, tokens, logprobs, draw.in_flight.tokens.device)
    complete(_record, requests, tokens, logprobs, ends, raw)


def _sample(logits: torch.Tensor, rows: list[int], requests: list[Request]) -> tuple[torch.Tensor, ...]:
    """Launch the sampling kernel on the requests' `rows`. Returns the tokens and their log-probabilities."""
    keys = splitmix.nth([x.rng_key for x in requests], [x.num_tokens for x in requests])
    edits = [_edit(x) if x.options.edits else NO_EDIT for x in requests]
    edited = edits.count(NO_EDIT) < len(edits)
    return sample(logits, rows, keys, [x.options.sampling for x in requests], edits if edited else None)


def _edit(request: Request) -> Edit:
    """The tokens whose scores the kernel changes for this request: the penalized and the banned."""
    options = request.options
    banned = options.banned_early if request.num_tokens < request.min_len else options.banned
    if options.penalizes:
        seen = request.tokens if options.penalizes_prompt else request.tokens[request.prompt_len :]
        return Edit(seen, request.num_tokens - request.prompt_len, banned)
    return NO_EDIT._replace(banned=banned) if banned else NO_EDIT


def _run_processors(logits: torch.Tensor, rows: dict[Request, int]) -> dict[Request, torch.Tensor]:
    """Each request's scores, [vocab], after its own logits processors. A request fails if one raises."""
    scores, device = {}, logits.device
    for x, row in rows.items():
        try:
            if x.processors is None:
                prompt = upload(x.prompt, device)[None]
                x.processors = x.options.processors_for(prompt, x.prompt_len, x.max_len, x.prompt_index)
            ids, raw = upload(x.tokens, device)[None], logits[row, None].to(torch.float32, copy=True)
            scores[x] = x.processors(ids, raw).to(device, torch.float32).reshape(logits.shape[1])
        except Exception as error:
            x.fail(error)
    return scores


def _raw_logprobs(logits: torch.Tensor, tokens: torch.Tensor, most: int) -> tuple[torch.Tensor, ...]:
    """The model's own log-probabilities of `tokens`; and its `most` likeliest tokens', with their ids."""
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    return logprobs.gather(1, tokens[:, None])[:, 0], *logprobs.topk(min(most, logits.shape[1]))


def _finish_reasons(
    requests: list[Request], tokens: list[int], logprobs: list[float], device: torch.device
) -> dict[Request, FinishReason | Exception]:
    """For each request that ends with its new token, the reason or the error."""
    ends: dict[Request, FinishReason | Exception] = {}
    tails: dict[tuple[Any, int], dict[Request, list[int]]] = defaultdict(dict)  # by criterion and length
    for request, token, logprob in zip(requests, tokens, logprobs, strict=True):
        options = request.options
        if math.isnan(logprob):
            which = f"token {request.num_tokens - request.prompt_len} of {request.name}"
            ends[request] = NoScores(f"the scores for {which} hold a NaN, or allow no token")
            continue
        if token in options.end_tokens and request.may_end:
            ends[request] = "stop"
        elif request.num_tokens == request.max_len:
            ends[request] = "length"
        if not options.has_criteria:
            continue
        if (strings := options.stop_strings) is not None:
            tail = [*request.tokens[max(request.num_tokens - strings.maximum_token_len, 0) :], token]
            tails[strings, len(tail)][request] = tail
        try:
            if options.criteria and options.criteria(upload([[*request.tokens, token]], device), None):
                ends[request] = "stop"
        except Exception as error:
            ends[request] = error
    for (strings, _), alike in tails.items():
        stops = strings(torch.from_numpy(np.array(list(alike.values()), np.int64)), None).tolist()
        for request in compress(alike, stops):
            ends[request] = ends[request] if isinstance(ends.get(request), Exception) else "stop"
    return ends


def _record(
    requests: list[Request],
    tokens: list[int],
    logprobs: list[float],
    ends: dict[Request, Any],
    raw: list[Any],
) -> None:
    """Append a step's results to its requests. It writes by position, so it can run again after Ctrl-C."""
    raw_rows, now = zip(*raw, strict=True), time.perf_counter()
    for request, token, logprob in zip(requests, tokens, logprobs, strict=True):
        options, end, place = request.options, ends.get(request), request.num_tokens - request.prompt_len - 1
        raw_logprob, top, top_ids = next(raw_rows) if options.reads_raw else (0, (), ())
        if isinstance(end, Exception):
            request.fail(end)
            continue
        if len(request.tokens) < request.num_tokens:
            request.tokens.append(token)
        if len(request.output_ids) == place:
            request.output_ids.append(token)
        if options.return_logprobs:
            request.logprobs[place:] = (raw_logprob if options.return_logprobs == "raw" else logprob,)
        if options.top_logprobs:
            request.top_logprobs[place:] = (dict(zip(top_ids[: options.top_logprobs], top, strict=False)),)
        if options.record_timestamps:
            request.times[place:] = (now,)
        request.finish_reason = request.finish_reason or end
