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
from itertools import compress, count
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

    Each request has a draw, in the order of `in_flight`. The draws at drafted positions follow, by request.
    """

    in_flight: InFlight
    results: Download  # the tokens and their log-probabilities, then `_raw_logprobs` for the draws `asking`
    asking: list[int]
    drafts: Drafts


class NoScores(RuntimeError):
    """A request's scores hold a NaN, or allow no token."""


def draw(
    logits: torch.Tensor, rows: list[int], requests: list[Request], drafts: Drafts | None = None
) -> Draw | None:
    """Draw a token for each unfinished request from its row of `logits`, [rows, vocab].

    A request with `drafts` also draws after each of them, from the rows that follow its own. Earlier draws
    must have been delivered. A request whose own processor raises ends here.
    """
    drafts = {x: each for x, each in drafts.items() if not x.finish_reason} if drafts else {}
    row_of = dict(zip(requests, rows, strict=True))
    drafted = [x for x, each in drafts.items() for _ in each]
    drafted_rows = [row_of[x] + 1 + i for x, each in drafts.items() for i in range(len(each))]
    scores, scored, scored_drafts = logits, row_of, drafted_rows
    if constrained := {i: x for i, x in enumerate(requests) if x.options.schema and not x.finish_reason}:
        scores = logits[upload(rows + drafted_rows, logits.device)]
        scored, scored_drafts = {x: i for i, x in enumerate(requests)}, [*range(len(rows), len(scores))]
        schemas.forbid(scores, list(constrained), list(constrained.values()))
    parts = []
    # The largest launch comes first, so that a lack of memory stops it before any processor has run.
    if plain := {x: row for x, row in scored.items() if not (x.finish_reason or x.options.by_processors)}:
        after = [NO_TOKENS] * len(plain) + [x[: i + 1] for x in drafts.values() for i in range(len(x))]
        parts.append(launch(scores, [*plain.values(), *scored_drafts], [*plain, *drafted], after))
    processed = _run_processors(
        scores, {x: row for x, row in scored.items() if x.options.by_processors and not x.finish_reason}
    )
    if processed:
        parts.insert(0, launch(torch.stack([*processed.values()]), [*range(len(processed))], [*processed]))
    if not parts:
        return None
    tokens, logprobs = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
    drawn, raw = [*processed, *plain], list[torch.Tensor]()
    if asking := [i for i, request in enumerate(drawn + drafted) if request.options.reads_raw]:
        all_rows, most = [row_of[x] for x in drawn] + drafted_rows, max(x.options.top_logprobs for x in drawn)
        places, rows_asked = upload([asking, [all_rows[i] for i in asking]], logits.device)
        raw += _raw_logprobs(logits[rows_asked], tokens[places], most)
    for request in drawn:
        request.num_tokens += 1
    return Draw(InFlight(tokens, drawn), Download(tokens, logprobs, *raw), asking, drafts)


def deliver(draw: Draw) -> list[Request]:
    """Wait for the drawn tokens, append them to their requests, and end those requests that are finished.

    Returns a request for each token, in order: one more for each of its drafts that was accepted.
    """
    requests, device = draw.in_flight.requests, draw.in_flight.tokens.device
    tokens, logprobs, *raw = (x.tolist() for x in draw.results.wait())
    raw_rows = dict(zip(draw.asking, zip(*raw, strict=True), strict=True))

    def append(draws: dict[Request, int]) -> None:
        """Give each request the token of the draw with that index."""
        results = [(x, tokens[i], logprobs[i], raw_rows.get(i, NO_RAW)) for x, i in draws.items()]
        complete(_record, results, _finish_reasons(results, device))

    first = dict(zip(requests, range(len(requests)), strict=True))
    following, start = dict[Request, int](), len(requests)  # the index of each request's next drafted draw
    for request, drafts in draw.drafts.items():
        # A NaN in a draft's keys or values reaches the earlier tokens of its tile too, so none of the
        # request's draws counts. It goes on without drafts, and fails only if it meets the NaN itself.
        if math.isnan(sum(logprobs[start : start + len(drafts)], logprobs[first[request]])):
            request.may_draft, request.num_tokens = False, request.num_tokens - 1
            del first[request]
        else:
            following[request] = start
        start += len(drafts)
    append(first)

    delivered = list(first)
    for depth in count():
        following = {
            x: i
            for x, i in following.items()
            if not x.finish_reason and draw.drafts[x][depth : depth + 1] == x.tokens[-1:]
        }
        if not following:
            break
        for request in following:
            request.num_tokens, request.num_accepted = request.num_tokens + 1, request.num_accepted + 1
        append({request: i + depth for request, i in following.items()})
        delivered += following
    return delivered


def launch(
    logits: torch.Tensor, rows: list[int], requests: list[Request], after: list[array[int]] | None = None
) -> tuple[torch.Tensor, ...]:
    """Launch the sampling kernel on `rows` of `logits`. Returns the tokens and their log-probabilities.

    Each draw is made as if its request's tokens were followed by the drafts in `after`.
    """
    draws = list(zip(requests, after or [NO_TOKENS] * len(requests), strict=True))
    keys = splitmix.nth([x.rng_key for x in requests], [x.num_tokens + len(drafts) for x, drafts in draws])
    edits = [_edit(x, drafts) if x.options.edits else NO_EDIT for x, drafts in draws]
    edited = edits.count(NO_EDIT) < len(edits)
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
