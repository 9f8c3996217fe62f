"""From logits to requests' next tokens, and whether those are their last.

Nothing is kept on the device, so a request can leave, join or be preempted at any step.

A draw's random numbers depend only on its request and its position. So drafts need no rejection sampling:
each drafted position is drawn as if it had been reached, and drafts are kept while they equal the draws.
"""

from __future__ import annotations

import math
import time
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress, repeat
from typing import Any, NamedTuple

import numpy as np
import torch

from kvops import splitmix
from kvops.hf.engine import schemas
from kvops.hf.engine.passes import Drafts, InFlight
from kvops.hf.engine.request import FinishReason, Request
from kvops.interrupts import complete
from kvops.ops.sampling.sample import NO_EDIT, Edit, sample
from kvops.upload import Download, upload

Result = tuple[Request, int, float, Any]  # a request's new token, its log-probability, and `_raw_logprobs`
NO_TOKENS, NO_RAW = array("q"), (0, (), ())


class Draw(NamedTuple):
    """A step's drawn tokens: on the device for the next pass, and on their way to the host.

    Each request has a draw. Then each request that has drafts has a draw after each of them.
    """

    in_flight: InFlight
    results: Download  # the tokens and their log-probabilities, then `_raw_logprobs` if any request asks
    drafts: Drafts | None


class NoScores(RuntimeError):
    """A request's scores hold a NaN, or allow no token."""


def draw(
    logits: torch.Tensor, rows: list[int], requests: list[Request], drafts: Drafts | None = None
) -> Draw | None:
    """Draw a token for each unfinished request from its row of `logits`, [rows, vocab].

    A request with `drafts` also draws after each of them, from the rows that follow its own. Earlier draws
    must have been delivered. A request whose own processor raises ends here.
    """
    pairs = list(zip(requests, rows, strict=True))
    constrained = {i: x for i, x in enumerate(requests) if x.options.schema and not x.finish_reason}
    after: list[array[int]] = []
    if drafts := drafts and {x: each for x, each in drafts.items() if not x.finish_reason}:
        more, after = _draws_after_drafts(drafts, dict(pairs))
        pairs += more
    scores, rows = logits, [row for _, row in pairs]
    if constrained:
        scores, rows = logits[upload(rows, logits.device)], list(range(len(rows)))
        schemas.forbid(scores, list(constrained), list(constrained.values()))

    # The largest launch comes first, so that a lack of memory stops it before any processor has run.
    places = [i for i, (x, _) in enumerate(pairs) if not (x.finish_reason or x.options.by_processors)]
    drawn = [pairs[i][0] for i in places]
    parts = [launch(scores, [rows[i] for i in places], drawn, after)] if places else []
    by_processors = {x: i for i, x in enumerate(requests) if x.options.by_processors and not x.finish_reason}
    if processed := by_processors and _run_processors(scores, {x: rows[i] for x, i in by_processors.items()}):
        parts.insert(0, launch(torch.stack([*processed.values()]), [*range(len(processed))], [*processed]))
        drawn, places = [*processed, *drawn], [*map(by_processors.__getitem__, processed), *places]
    if not parts:
        return None
    tokens, logprobs = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
    raw = list[torch.Tensor]()
    if asking := [i for i, request in enumerate(drawn) if request.options.reads_raw]:
        most = max(request.options.top_logprobs for request in drawn)
        asked, rows_asked = upload([asking, [pairs[places[i]][1] for i in asking]], logits.device)
        raw += _raw_logprobs(logits[rows_asked], tokens[asked], most)
    for request in drawn[: len(drawn) - len(after)]:
        request.num_tokens += 1
    return Draw(InFlight(tokens, drawn), Download(tokens, logprobs, *raw), drafts)


def _draws_after_drafts(
    drafts: Drafts, row_of: dict[Request, int]
) -> tuple[list[tuple[Request, int]], list[array[int]]]:
    """For the draw after each draft: its request and its row of logits; and the drafts that precede it."""
    places = [(request, i + 1) for request, each in drafts.items() for i in range(len(each))]
    return [(x, row_of[x] + count) for x, count in places], [drafts[x][:count] for x, count in places]


def deliver(draw: Draw) -> list[Request]:
    """Wait for the drawn tokens, append them to their requests, and end those requests that are finished.

    Returns a request for each token, in order: one more for each of its drafts that was accepted.
    """
    requests, device = draw.in_flight.requests, draw.in_flight.tokens.device
    tokens, logprobs, *raw = (x.tolist() for x in draw.results.wait())
    raw_rows = zip(*raw, strict=True)
    raws = [next(raw_rows) if x.options.reads_raw else NO_RAW for x in requests] if raw else repeat(NO_RAW)
    results = list(zip(requests, tokens, logprobs, raws, strict=False))
    if not draw.drafts:
        complete(_record, results, _finish_reasons(results, device))
        return requests
    delivered = list[Request]()
    for each in _accepted(results, draw.drafts):
        complete(_record, each, _finish_reasons(each, device))
        delivered += [request for request, *_ in each]
    return delivered


def _accepted(results: list[Result], drafts: Drafts) -> Iterator[list[Result]]:
    """The draws of a round that count: each request's first, then the seconds, and so on.

    The caller must record each list before it asks for the next, since a request may end at any token.
    """
    start = len(results) - sum(map(len, drafts.values()))
    firsts, later = {result[0]: result for result in results[:start]}, defaultdict[Request, Any](zip)
    for request, guessed in drafts.items():
        own, start = results[start : start + len(guessed)], start + len(guessed)
        # A NaN in a draft's keys or values reaches the earlier tokens of its tile too, so none of the
        # request's draws counts. It goes on without drafts, and fails only if it meets the NaN itself.
        if math.isnan(sum(logprob for _, _, logprob, _ in (firsts[request], *own))):
            request.may_draft, request.num_tokens = False, request.num_tokens - 1
            del firsts[request]
        else:
            later[request] = zip(guessed, own, strict=True)
    accepted = list(firsts.values())
    while accepted:
        yield accepted
        previous, accepted = accepted, []
        for request, token, _, _ in previous:
            guess, result = next(later[request], (None, None))
            if result and guess == token and not request.finish_reason:
                request.num_tokens, request.num_accepted = request.num_tokens + 1, request.num_accepted + 1
                accepted.append(result)


def launch(
    logits: torch.Tensor, rows: list[int], requests: list[Request], after: Sequence[array[int]] = ()
) -> tuple[torch.Tensor, ...]:
    """Launch the sampling kernel on `rows` of `logits`. Returns the tokens and their log-probabilities.

    The last draws are made as if their requests' tokens were followed by the drafts in `after`.
    """
    lengths, first = [x.num_tokens for x in requests], len(requests) - len(after)
    edits = [_edit(x, NO_TOKENS) if x.options.edits else NO_EDIT for x in requests[:first]]
    for i, drafts in enumerate(after, first):
        lengths[i] += len(drafts)
        edits.append(_edit(requests[i], drafts) if requests[i].options.edits else NO_EDIT)
    keys, edited = splitmix.nth([x.rng_key for x in requests], lengths), edits.count(NO_EDIT) < len(edits)
    return sample(logits, rows, keys, [x.options.sampling for x in requests], edits if edited else None)


def _edit(request: Request, drafts: array[int]) -> Edit:
    """The tokens that are penalized or banned in the request's draw after `drafts`."""
    options, length = request.options, request.num_tokens + len(drafts)
    banned = options.banned_early if length < request.min_len else options.banned
    if options.penalizes:
        seen = request.tokens if options.penalizes_prompt else request.tokens[request.prompt_len :]
        seen = request.padding + seen + drafts if drafts or request.padding else seen
        return Edit(seen, length - request.prompt_len, banned)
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


def _finish_reasons(results: list[Result], device: torch.device) -> dict[Request, FinishReason | Exception]:
    """For each request that ends with its new token, the reason or the error."""
    ends: dict[Request, FinishReason | Exception] = {}
    tails: dict[tuple[Any, int], dict[Request, list[int]]] = defaultdict(dict)  # by criterion and length
    for request, token, logprob, _ in results:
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


def _record(results: list[Result], ends: dict[Request, Any]) -> None:
    """Append a step's results to its requests. It writes by position, so it can run again after Ctrl-C."""
    now = time.perf_counter()
    for request, token, logprob, (raw_logprob, top, top_ids) in results:
        options, end, place = request.options, ends.get(request), request.num_tokens - request.prompt_len - 1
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
