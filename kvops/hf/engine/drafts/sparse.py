"""The model's own drafts: passes that read only the first page and the latest tenth of each sequence.

On long texts most of a step is reading the cache, so such a pass is cheap (as in MagicDec). It draws with the
random numbers that the check will use, so a draft is accepted whenever the two distributions are close.
"""

from __future__ import annotations

import functools
import operator
from array import array

import numpy as np
import torch

from kvops.formats.pages import PAGE_SIZE
from kvops.hf.engine import sampler
from kvops.hf.engine.drafts.costs import StepCosts
from kvops.hf.engine.drafts.ngrams import Array
from kvops.hf.engine.drafts.source import Drafted, Offer
from kvops.hf.engine.passes import Passes
from kvops.hf.engine.request import Request
from kvops.hf.engine.scheduler import Batch
from kvops.interrupts import finishing
from kvops.paged.segments import Recent
from kvops.upload import Download, upload

DEPTH = 7
MIN_READING = 1 / 3  # the part of a step that reading the cache must take, for a pass without it to be cheap
RECENT_SHARE, MIN_RECENT_PAGES = 0.1, 4
# How often a draft is accepted if those before it were, until an engine has counted some. It weighs as much
# as PRIOR_DRAFTS. Counts keep fading, so that a source that did not pay is tried again in the end.
PRIOR, PRIOR_DRAFTS, FADING = 0.8, 32, 0.98


class SparseSelf:
    """The source of the model's own drafts. If it is `optional`, it offers none where they cannot pay."""

    def __init__(self, *, optional: bool) -> None:
        self._optional, self._accepted, self._tried = optional, 0.0, 0.0

    def observe(self, requests: list[Request], seconds: float) -> None:
        self._accepted, self._tried = FADING * self._accepted, FADING * self._tried

    def offer(self, costs: StepCosts) -> Offer | None:
        if self._optional and costs.reading < MIN_READING * costs.plain:
            return None
        rate = (self._accepted + PRIOR * PRIOR_DRAFTS) / (self._tried + PRIOR_DRAFTS)
        chances = np.full((len(costs.lengths), DEPTH), rate).cumprod(1)
        pages = np.maximum(costs.lengths * RECENT_SHARE // PAGE_SIZE, MIN_RECENT_PAGES).astype(np.int64)
        seconds = costs.sparse_pass(np.minimum((1 + pages) * PAGE_SIZE, costs.lengths))
        return Offer(chances, functools.partial(_draft, pages), seconds)

    def count(self, drafted: list[int], accepted: list[int]) -> None:
        self._accepted += sum(accepted)
        self._tried += sum(accepted) + sum(map(operator.lt, accepted, drafted))  # later drafts tell nothing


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
            rows, recent = upload(drafting, passes.device), Recent(pages[drafting].tolist())
            logits = passes.decode(requests, sequences, runs[rows, depth], recent)
            # The host does not know the earlier drafts. An id past the vocabulary holds their places.
            after = [array("q", [logits.shape[1]]) * depth] * len(requests)
            runs[rows, depth + 1] = sampler.launch(logits, [*range(len(requests))], requests, after)[0]
    ids = runs.flatten()[upload(np.flatnonzero(np.arange(runs.shape[1]) <= counts[:, None]), passes.device)]
    download = Download(ids)
    return Drafted(ids, lambda: download.wait()[0].tolist())
