"""When a decode step becomes a round of drafts, and the round itself: draft, check, and take back.

Drafts follow from a request's last token, and a round's lengths from its draws. So neither a round nor the
pass after it can be queued before the host has the tokens, and the device waits. While drafts do not pay,
steps run ahead as ever, and the drafter only looks now and then whether they would.
"""

from __future__ import annotations

import functools
import math
from array import array
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from kvops.formats.recurrent import MAX_RUN
from kvops.hf.engine.drafts.allowance import IDLE_SHARE, Allowance
from kvops.hf.engine.drafts.budget import Plan, best_plan, shares_of
from kvops.hf.engine.drafts.costs import MAX_TOKENS, ModelCosts, StepCosts, graph_size
from kvops.hf.engine.drafts.ngrams import Array
from kvops.hf.engine.drafts.setting import Sources
from kvops.hf.engine.drafts.source import Offer, Source
from kvops.hf.engine.pages import Paged
from kvops.hf.engine.passes import Logits, Passes
from kvops.hf.engine.request import Request
from kvops.hf.engine.scheduler import Batch
from kvops.hf.model import facts

MARGIN = 1.02  # a round must promise this many times a plain step's speed
STREAK = 3  # rounds that are expected in a row, which share the cost of leaving the steps that run ahead
STEPS_AFTER_NO_MEMORY = 8


class Choice(NamedTuple):
    source: Source
    offer: Offer
    plan: Plan


class Outlook(NamedTuple):
    """What the budget knows of a batch. It changes so slowly that it can be worked out a round early."""

    indices: list[int]  # of its requests, which it must not keep alive
    costs: StepCosts
    shares: Array


class Drafter:
    """Runs the rounds of one backend on pages."""

    def __init__(self, sources: Sources, paged: Paged, passes: Passes, *, watched: bool) -> None:
        self._sources, self._paged, self._passes, self._watched = sources, paged, passes, watched
        self._long_from = facts.long_rope_threshold(paged.runner.model) or math.inf
        self._max_drafts = MAX_RUN - 1 if paged.cache.is_recurrent else MAX_TOKENS  # for one request
        self.needs_tokens = sources.insists  # whether the next pass should wait until the host has the last
        self._outlook: Outlook | None = None  # if the last step looked for drafts, and found that they pay
        self._allowance, self._paused_steps = Allowance(), 0
        self._unsettled: tuple[Source, Batch, list[int]] | None = None  # a round, with each request's drafts

    @functools.cached_property
    def _costs(self) -> ModelCosts:
        return ModelCosts(self._paged, graphed=self._passes.replays, watched=self._watched)

    def warm_up(self) -> None:
        """Work out the model's costs while a pass runs. The first has prompts, and leaves the host time."""
        _ = self._costs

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
        self._unsettled = choice.source, batch, choice.plan.counts.tolist()
        self._outlook = self._outlook_of(batch.requests)
        self._observe(batch.requests, IDLE_SHARE * self._outlook.costs.idle)
        self._passes.cache.make_room(batch.sequences, max(counts))
        return Logits(logits, rows, batch.requests, drafts)

    def settle(self, drawn: list[Request]) -> None:
        """Once a round's tokens are delivered to the requests `drawn`, take back the rejected drafts."""
        assert self._unsettled is not None
        (source, batch, counts), self._unsettled = self._unsettled, None
        lengths, outcomes, delivered = {}, {}, set(drawn)
        for request, sequence, start, count in zip(*batch[:3], counts, strict=True):
            if request in delivered:
                lengths[sequence] = request.num_computed = request.num_tokens - 1
                request.num_drafted += count
                outcomes[request] = count, max(request.num_computed - start - 1, 0)
        self._passes.cache.take_back(lengths)
        source.count(outcomes)

    def pause(self) -> None:
        """Memory had no room for a round, so decode without drafts for a while."""
        self.needs_tokens, self._outlook, self._paused_steps = False, None, STEPS_AFTER_NO_MEMORY

    def _choose(self, requests: list[Request], *, is_early: bool) -> Choice | None:
        """The best round for these decoding requests, if a look is due and one pays.

        A look that `is_early` must also pay for stopping the steps that run ahead.
        """
        paying, self._outlook, insists = self._outlook, None, self._sources.insists
        self._allowance.earn()
        if self._paused_steps:
            self._paused_steps -= 1
            return None
        self.needs_tokens, is_due = insists, insists or paying is not None
        if not (is_due or self._allowance.covers_a_look()):
            return None
        if not any(limits := list(map(self._most_drafts, requests))):
            return None
        if paying is not None and paying.indices == [request.index for request in requests]:
            outlook = paying
        else:
            outlook = self._outlook_of(requests)
            seconds = self._allowance.set_price(outlook.costs, device_is_busy=is_early)
            if not (is_due or self._allowance.covers_a_look()):
                return None
            self._allowance.pay()
            self._observe(requests, seconds)

        if (best := self._best_choice(outlook, limits, is_early)) is not None:
            self.needs_tokens, self._outlook = True, outlook
            self._allowance.earn(best.plan.steps * outlook.costs.plain - best.plan.seconds)
        return best

    def _best_choice(self, outlook: Outlook, limits: list[int], is_early: bool) -> Choice | None:
        """The source and plan that promise the most speed, if that beats plain steps."""
        costs, insists, best = outlook.costs, self._sources.insists, None
        best_speed = 0 if insists else MARGIN / costs.plain
        for source in self._sources.each:
            offer = source.offer(costs)
            if offer and (plan := best_plan(offer, np.array(limits), outlook.shares, costs, insists=insists)):
                speed = plan.steps / (plan.seconds + is_early * costs.waiting / STREAK)
                if speed > best_speed:
                    best, best_speed = Choice(source, offer, plan), speed
        return best

    def _outlook_of(self, requests: list[Request]) -> Outlook:
        lengths, max_lens = np.array([(x.num_tokens, x.max_len) for x in requests]).T
        costs = StepCosts(self._costs, lengths)
        return Outlook([x.index for x in requests], costs, shares_of(max_lens - lengths, costs))

    def _observe(self, requests: list[Request], seconds: float) -> None:
        for source in self._sources.each:
            source.observe(requests, math.inf if self._sources.insists else seconds)

    def _most_drafts(self, request: Request) -> int:
        """A round may give a request its last token, but cannot take it across long RoPE's threshold."""
        limit = request.max_len - 1 if request.is_long else min(request.max_len - 1, self._long_from)
        return request.may_draft * min(int(limit - request.num_tokens), self._max_drafts)
