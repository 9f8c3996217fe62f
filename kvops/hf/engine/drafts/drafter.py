"""When a decode step becomes a round of drafts, and the round itself: draft, check, and take back.

Drafts follow from a request's last token, and a round's lengths from its draws. So neither a round nor the
pass after it can be queued before the host has the tokens, and the device waits. While drafts do not pay,
steps run ahead as ever, and the drafter only looks now and then whether they would.
"""

from __future__ import annotations

import math
from array import array
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import numpy as np
from transformers import PreTrainedModel

from kvops.hf.engine.drafts.budget import Plan, best_plan, shares_of
from kvops.hf.engine.drafts.costs import ModelCosts, StepCosts, graph_size
from kvops.hf.engine.drafts.lookup import Lookup
from kvops.hf.engine.drafts.ngrams import Array
from kvops.hf.engine.drafts.source import Offer, Source
from kvops.hf.engine.drafts.sparse import SparseSelf
from kvops.hf.engine.pages import Paged
from kvops.hf.engine.passes import Logits, Passes
from kvops.hf.engine.request import Request
from kvops.hf.engine.scheduler import Batch
from kvops.hf.model import facts

Setting = bool | Literal["lookup", "self"]  # the argument `drafts`

MARGIN = 1.03  # a round must promise this many times a plain step's speed
LOOKING_SHARE = 0.007  # of the time, which looking in vain may cost, and as much again for the sources' work
IDLE_SHARE = 0.4  # of the time that the host would wait for the device, which the sources may use instead
STEPS_AFTER_NO_MEMORY = 8


def check_setting(drafts: Any) -> None:
    if not (isinstance(drafts, bool) or (isinstance(drafts, str) and drafts in ("lookup", "self"))):
        raise ValueError(f'drafts is {drafts!r}: expected True, False, "lookup" or "self"')


class Sources(NamedTuple):
    """An engine's sources of drafts. They outlive its backends, with all that they have seen."""

    each: list[Source]
    insists: bool  # whether the user chose one, which then drafts even where that does not pay

    @classmethod
    def of(cls, model: PreTrainedModel, drafts: Setting) -> Sources:
        check_setting(drafts)
        each = list[Source]()
        if drafts in (True, "lookup"):
            each.append(Lookup(facts.vocabulary_size(model)))
        if drafts in (True, "self"):
            each.append(SparseSelf(optional=drafts is True))
        return cls(each, isinstance(drafts, str))


class Choice(NamedTuple):
    source: Source
    offer: Offer
    plan: Plan


class Outlook(NamedTuple):
    """What the budget knows of a batch. It changes so slowly that it can be worked out a round early."""

    requests: list[Request]
    costs: StepCosts
    shares: Array


class Drafter:
    """Runs the rounds of one backend on pages."""

    def __init__(self, sources: Sources, paged: Paged, passes: Passes, *, watched: bool) -> None:
        self._sources, self._passes = sources, passes
        self._costs = ModelCosts(paged, graphed=passes.replays, watched=watched)
        self._long_from = facts.long_rope_threshold(paged.runner.model) or math.inf
        self.needs_tokens = sources.insists  # whether the next pass should wait until the host has the last
        self._outlook: Outlook | None = None  # if the last step looked for drafts, and found that they pay
        self._steps, self._interval = 0, 0  # since the last look, and until the next
        self._round: tuple[Source, Batch, list[int]]  # the latest, with each request's number of drafts

    def look_ahead(self, requests: list[Request]) -> None:
        """Beside a plain pass that is running: decide whether the next should wait, and be a round."""
        self._choose(requests, is_early=True)

    def run(self, batch: Batch) -> Logits | None:
        """Run a decode batch as a round, if drafts pay. If its passes raise, no sequence has changed."""
        if (choice := self._choose(batch.requests, is_early=False)) is None:
            return None
        drafted = choice.offer.draft(self._passes, batch, choice.plan.counts)
        counts, size = (1 + choice.plan.counts).tolist(), int(graph_size(len(drafted.ids)))
        logits = self._passes.decode_runs(batch.requests, batch.sequences, counts, drafted.ids, size)

        # The rest is done while the check runs.
        ids, rows = array("q", drafted.on_host()), [0, *accumulate(counts[:-1])]
        runs = zip(batch.requests, rows, counts, strict=True)
        drafts = {request: ids[row + 1 : row + count] for request, row, count in runs if count > 1}
        self._round = choice.source, batch, choice.plan.counts.tolist()
        self._outlook = self._outlook_of(batch.requests)
        self._observe(self._outlook, device_is_busy=True)
        self._passes.cache.make_room(batch.sequences, max(counts))
        return Logits(logits, rows, batch.requests, drafts)

    def settle(self, drawn: list[Request]) -> None:
        """Once a round's tokens are delivered to the requests `drawn`, take back the rejected drafts."""
        source, batch, counts = self._round
        lengths, drafted, accepted, delivered = {}, [], [], set(drawn)
        for request, sequence, start, count in zip(*batch[:3], counts, strict=True):
            if request in delivered:
                lengths[sequence] = request.num_computed = request.num_tokens - 1
                request.num_drafted += count
                drafted.append(count)
                accepted.append(max(request.num_computed - start - 1, 0))
        self._passes.cache.take_back(lengths)
        source.count(drafted, accepted)

    def pause(self) -> None:
        """Memory had no room for a round, so decode without drafts for a while."""
        self.needs_tokens, self._outlook, self._steps, self._interval = False, None, 0, STEPS_AFTER_NO_MEMORY

    def _choose(self, requests: list[Request], *, is_early: bool) -> Choice | None:
        """The best round for these decoding requests, if a look is due and one pays.

        A look that `is_early` must also pay for stopping the steps that run ahead.
        """
        outlook, self._outlook, self._steps = self._outlook, None, self._steps + 1
        insists = self._sources.insists
        if outlook is None and self._steps < self._interval:
            return None
        self.needs_tokens = insists
        if not any(limits := list(map(self._most_drafts, requests))):
            return None
        if outlook is None or outlook.requests != requests:
            was_paying, outlook = outlook is not None, self._outlook_of(requests)
            # The device waits for the part of a look that the host has no idle time for.
            lost = max(outlook.costs.look - is_early * outlook.costs.idle, 0)
            self._interval = 0 if insists else int(lost / (LOOKING_SHARE * outlook.costs.plain))
            if self._steps < self._interval and not was_paying:
                return None
            self._observe(outlook, device_is_busy=is_early)
        self._steps, (_, costs, shares) = 0, outlook

        best, best_speed = None, 0 if insists else MARGIN / costs.plain
        for source in self._sources.each:
            offer = source.offer(costs)
            if offer and (plan := best_plan(offer, np.array(limits), shares, costs, insists=insists)):
                speed = plan.steps / (plan.seconds + is_early * costs.waiting)
                if speed > best_speed:
                    best, best_speed = Choice(source, offer, plan), speed
        if best is not None:
            self.needs_tokens, self._outlook = True, outlook
        return best

    def _outlook_of(self, requests: list[Request]) -> Outlook:
        lengths, max_lens = np.array([(x.num_tokens, x.max_len) for x in requests]).T
        costs = StepCosts(self._costs, lengths)
        return Outlook(requests, costs, shares_of(max_lens - lengths, costs))

    def _observe(self, outlook: Outlook, *, device_is_busy: bool) -> None:
        """Show the sources the requests' texts, in the time that can be spared."""
        requests, costs, _ = outlook
        seconds = LOOKING_SHARE * costs.plain * max(self._steps, 1) + device_is_busy * IDLE_SHARE * costs.idle
        for source in self._sources.each:
            source.observe(requests, math.inf if self._sources.insists else seconds)

    def _most_drafts(self, request: Request) -> int:
        """A round may give a request its last token, but cannot take it across long RoPE's threshold."""
        limit = request.max_len - 1 if request.is_long else min(request.max_len - 1, self._long_from)
        return request.may_draft * int(limit - request.num_tokens)
