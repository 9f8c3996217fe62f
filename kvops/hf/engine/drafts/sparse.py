"""The model's own drafts: passes that read only the first page and the latest tenth of each sequence.

On long texts most of a step is reading the cache, so such a pass is cheap (as in MagicDec). It draws with the
random numbers that the check will use, so a draft is accepted whenever the two distributions are close.
"""

from __future__ import annotations

import functools
import weakref
from array import array
from typing import Any

import numpy as np
import torch

from kvops.formats.pages import PAGE_SIZE
from kvops.hf.engine import sampler
from kvops.hf.engine.drafts.costs import StepCosts
from kvops.hf.engine.drafts.ngrams import Array
from kvops.hf.engine.drafts.source import Drafted, Offer, Outcomes
from kvops.hf.engine.passes import Passes
from kvops.hf.engine.request import Request
from kvops.hf.engine.scheduler import Batch
from kvops.interrupts import finishing
from kvops.paged.segments import Recent
from kvops.upload import Download, upload

DEPTH = 7
MIN_READING = 1 / 3  # the part of a step that reading the cache must take, for a pass without it to be cheap
RECENT_SHARE, MIN_RECENT_PAGES = 0.1, 4
# A request whose drafts miss more often than others' reads more pages in proportion, within these factors.
LEAST_FACTOR, MOST_FACTOR = 0.75, 4
# The chance that a draft misses if those before it did not, until an engine has counted some. It weighs as
# much as PRIOR_DRAFTS, and so does the engine's rate beside a request's own counts. The engine's counts keep
# fading, so that drafts that did not pay are tried again in the end.
PRIOR, PRIOR_DRAFTS, FADING = 0.18, 24, 0.98


class SparseSelf:
    """The source of the model's own drafts. If it is `optional`, it offers none where they cannot pay."""

    def __init__(self, *, optional: bool) -> None:
        self._optional, self._missed, self._tried = optional, 0.0, 0.0
        self._by_request = weakref.WeakKeyDictionary[Request, list[int]]()  # each one's [missed, tried]
        self._counts: list[list[int]] = []  # of the requests that were last observed

    def observe(self, requests: list[Request], seconds: float) -> None:
        self._missed, self._tried = FADING * self._missed, FADING * self._tried
        self._counts = [self._by_request.setdefault(request, [0, 0]) for request in requests]

    def offer(self, costs: StepCosts) -> Offer | None:
        if self._optional and costs.reading < MIN_READING * costs.plain:
            return None
        usual = _miss_rate(self._missed, self._tried, PRIOR)
        missed, tried = np.array(self._counts).T
        rates = _miss_rate(missed, tried, usual)
        recent = costs.lengths * RECENT_SHARE * np.clip(rates / usual, LEAST_FACTOR, MOST_FACTOR)
        pages = np.maximum(recent // PAGE_SIZE, MIN_RECENT_PAGES).astype(np.int64)
        seconds = costs.sparse_pass(np.minimum((1 + pages) * PAGE_SIZE, costs.lengths))
        return Offer(
            (1 - rates[:, None]) ** np.arange(1, 1 + DEPTH), functools.partial(_draft, pages), seconds
        )

    def count(self, outcomes: Outcomes) -> None:
        for request, (drafted, accepted) in outcomes.items():
            counts, missed = self._by_request[request], accepted < drafted  # later drafts tell nothing
            counts[:] = counts[0] + missed, counts[1] + accepted + missed
            self._missed, self._tried = self._missed + missed, self._tried + accepted + missed


def _miss_rate(missed: Any, tried: Any, prior: float) -> Any:
    return (missed + prior * PRIOR_DRAFTS) / (tried + PRIOR_DRAFTS)


def _draft(pages: Array, passes: Passes, batch: Batch, counts: Array) -> Drafted:
    """Queue a pass for each depth, on the last pass's draws. Then take back all that those passes wrote.

    `pages` is how many latest pages each request reads, and `counts` how many drafts it gets: [requests].
    """
    runs = torch.empty(len(counts), 1 + counts.max(), dtype=torch.int64, device=passes.device)
    runs[:, 0] = upload([request.tokens[-1] for request in batch.requests], passes.device)
    with finishing(lambda: passes.cache.take_back(dict(zip(batch.sequences, batch.starts, strict=True)))):
        for depth in range(counts.max()):
            drafting = np.flatnonzero(counts > depth).tolist()
            requests = [batch.requests[i] for i in drafting]
            sequences = [batch.sequences[i] for i in drafting]
            rows = slice(None) if len(drafting) == len(counts) else upload(drafting, passes.device)
            logits = passes.decode(requests, sequences, runs[rows, depth], Recent(pages[drafting].tolist()))
            # The host does not know the earlier drafts. An id past the vocabulary holds their places.
            after = [array("q", [logits.shape[1]]) * depth] * len(requests)
            runs[rows, depth + 1] = sampler.launch(logits, [*range(len(requests))], requests, after)[0]
    ids = runs.flatten()[upload(np.flatnonzero(np.arange(runs.shape[1]) <= counts[:, None]), passes.device)]
    download = Download(ids)
    return Drafted(ids, lambda: download.wait()[0].tolist())
