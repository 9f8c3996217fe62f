"""How many drafts each request gets: as many as give the batch the most progress for the time they take."""

from typing import NamedTuple

import numpy as np

from kvops.hf.engine.drafts.costs import StepCosts
from kvops.hf.engine.drafts.ngrams import Array
from kvops.hf.engine.drafts.source import Offer

LIKELY = 0.5  # a source that the user insists on makes each first draft, and any other with this chance


class Plan(NamedTuple):
    counts: Array  # [requests]: how many drafts each gets
    steps: float  # the plain steps that the round is expected to be worth
    seconds: float


def shares_of(to_go: Array, costs: StepCosts) -> Array:
    """The part of a plain step that one more token for each request saves, [requests]. They sum to 1.

    A request that ends sooner saves its own row's work. But the weights are read until the last request has
    ended, so that part goes by how many tokens each may have `to_go`.
    """
    return costs.shared * to_go / to_go.sum() + (1 - costs.shared) / len(to_go)


def best_plan(offer: Offer, limits: Array, shares: Array, costs: StepCosts, *, insists: bool) -> Plan | None:
    """The quickest round with some of the offered drafts, and at most `limits` for each request.

    None if there is no draft. With `insists` the round has the likely drafts, even if they do not pay.
    """
    rows, depths = (offer.chances * (np.arange(offer.chances.shape[1]) < limits[:, None])).nonzero()
    if not len(rows):
        return None
    # Drafts are added in order of their worth, or if each depth takes a pass, a depth at a time. The sort
    # is stable and chances only fall, so no draft comes before the one that it follows.
    chances = offer.chances[rows, depths]
    worth = chances * shares[rows]
    order = np.lexsort((-worth, depths) if offer.pass_seconds else (-worth,))[: len(costs.rounds)]
    steps = 1 + worth[order].cumsum()
    seconds = costs.rounds[: len(order)] + offer.pass_seconds * (depths[order] + 1)
    last = (steps / seconds).argmax()
    if insists:
        last = np.flatnonzero(((depths == 0) | (chances >= LIKELY))[order]).max(initial=last)
    return Plan(np.bincount(rows[order[: last + 1]], minlength=len(limits)), steps[last], seconds[last])
