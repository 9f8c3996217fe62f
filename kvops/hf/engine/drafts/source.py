"""What a source of drafts is. A trained one, such as an assistant or an MTP head, would be one more class."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch

from kvops.hf.engine.drafts.costs import StepCosts
from kvops.hf.engine.drafts.ngrams import Array
from kvops.hf.engine.passes import Passes
from kvops.hf.engine.request import Request
from kvops.hf.engine.scheduler import Batch

Outcomes = dict[Request, tuple[int, int]]  # each request's drafts in a round, and how many were accepted


class Drafted(NamedTuple):
    """A round's input, packed: each request's last token and then its drafts."""

    ids: torch.Tensor  # [tokens], on the device
    on_host: Callable[[], list[int]]  # the same ids. It may wait for the device


class Offer(NamedTuple):
    """The drafts that a source could make for a batch, before the budget has chosen among them."""

    chances: Array  # [requests, depth]: that a draft and all before it are accepted; 0 where there is none
    draft: Callable[[Passes, Batch, Array], Drafted]  # makes so many drafts for each request, [requests]
    pass_seconds: float = 0.0  # what each further depth costs, however few requests draft that deep


class Source(Protocol):
    """Guesses how requests go on. It lives as long as its engine, and its guesses need no probabilities."""

    def observe(self, requests: list[Request], seconds: float) -> None:
        """Take in these decoding requests' texts, in about so many `seconds`. The device is usually busy."""

    def offer(self, costs: StepCosts) -> Offer | None:
        """The drafts for the requests that were last observed, which may have grown. The device waits."""

    def count(self, outcomes: Outcomes) -> None:
        """Learn from a round of this source's drafts."""
