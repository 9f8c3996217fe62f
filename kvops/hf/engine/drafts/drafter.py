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
from kvops.hf.engine.drafts.source import Offer, Source
from kvops.hf.engine.drafts.sparse import SparseSelf
from kvops.hf.engine.pages import Paged
from kvops.hf.engine.passes import Logits, Passes
from kvops.hf.engine.request import Request
from kvops.hf.engine.scheduler import Batch
from kvops.hf.model import facts

Setting = bool | Literal["lookup", "self"]  # the argument `drafts`

MARGIN = 1.02  # a round must promise this many times a plain step's speed
CHEAP_PASS = 0.8  # drafts that take a pass each are weighed only if it costs at most this part of a step
# Looking in vain may take this part of the time, or more where the host would wait for the device anyway.
LOOKING_SHARE, IDLE_LOOKING_SHARE, PLAN_SECONDS = 0.01, 0.04, 60e-6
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
            each.append(Lookup(facts.vocabulary_size(model), is_eager=drafts is not True))
        if drafts in (True, "self"):
            each.append(SparseSelf())
        return cls(each, isinstance(drafts, str))


class Choice(NamedTuple):
    source: Source
    offer: Offer
    plan: Plan


class Drafter:
    """Runs the rounds of one backend on pages."""

    def __init__(self, sources: Sources, paged: Paged, passes: Passes) -> None:
        self._sources, self._passes = sources, passes
        self._costs = ModelCosts(paged, graphed=passes.replays)
        self._long_from = facts.long_rope_threshold(paged.runner.model) or math.inf
        self.needs_tokens = sources.insists  # whether the next pass should wait until the host has the last
        self._steps_to_skip = 0
        self._round: tuple[Source, Batch, list[int]]  # the latest, with each request's number of drafts

    def look_ahead(self, requests: list[Request]) -> None:
        """Beside a plain pass that is running: decide whether the next should wait, and be a round."""
        self.needs_tokens = self._choose(requests, is_early=True) is not None

    def run(self, batch: Batch) -> Logits | None:
        """Run a decode batch as a round, unless drafts do not pay. If this raises, nothing has changed."""
        choice = self._choose(batch.requests, is_early=False)
        self.needs_tokens = self._sources.insists or choice is not None
        if choice is None:
            return None
        drafted = choice.offer.draft(self._passes, batch, choice.plan.counts)
        counts, size = (1 + choice.plan.counts).tolist(), int(graph_size(len(drafted.ids)))
        logits = self._passes.decode_runs(batch.requests, batch.sequences, counts, drafted.ids, size)
        ids, rows = array("q", drafted.on_host()), [0, *accumulate(counts[:-1])]  # while the check runs
        runs = zip(batch.requests, rows, counts, strict=True)
        drafts = {request: ids[row + 1 : row + count] for request, row, count in runs if count > 1}
        self._round = choice.source, batch, choice.plan.counts.tolist()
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
        self._passes.take_back(lengths)
        source.count(np.array(drafted), np.array(accepted))

    def pause(self) -> None:
        """Memory had no room for a round, so decode without drafts for a while."""
        self.needs_tokens, self._steps_to_skip = False, STEPS_AFTER_NO_MEMORY

    def _choose(self, requests: list[Request], *, is_early: bool) -> Choice | None:
        """The best round for these decoding requests, if one pays.

        A look that `is_early` must also pay for stopping the steps that run ahead.
        """
        if self._steps_to_skip:
            self._steps_to_skip -= 1
            return None
        if not any(limits := list(map(self._most_drafts, requests))):
            return None
        lengths, max_lens = np.array([(x.num_tokens, x.max_len) for x in requests]).T
        costs, insists = StepCosts(self._costs, lengths), self._sources.insists
        shares, spent = shares_of(max_lens - lengths, costs), PLAN_SECONDS
        best, best_speed = None, 0 if insists else MARGIN / costs.plain
        for source in self._sources.each:
            offer = source.offer(requests, costs)
            spent += offer.spent_seconds
            if not insists and offer.pass_seconds > CHEAP_PASS * costs.plain:
                continue
            if plan := best_plan(offer, np.array(limits), shares, costs, insists=insists):
                speed = plan.steps / (plan.seconds + is_early * costs.waiting)
                if speed > best_speed:
                    best, best_speed = Choice(source, offer, plan), speed
        if best is None and not insists:
            share = IDLE_LOOKING_SHARE if costs.host_is_idle else LOOKING_SHARE
            self._steps_to_skip = int(spent / (share * costs.plain))
        return best

    def _most_drafts(self, request: Request) -> int:
        """A round may give a request its last token, but cannot take it across long RoPE's threshold."""
        limit = request.max_len - 1 if request.is_long else min(request.max_len - 1, self._long_from)
        return request.may_draft * int(limit - request.num_tokens)
