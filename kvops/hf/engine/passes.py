"""A scheduler's plan as one forward pass: a graph if each sequence has one token, else packed in one row."""

from __future__ import annotations

import contextlib
from array import array
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from kvops import capture
from kvops.hf.engine.pages import Paged
from kvops.hf.engine.request import Request
from kvops.hf.engine.scheduler import Plan, Scheduler
from kvops.hf.model import internals
from kvops.layout import power_of_two, round_up
from kvops.paged.sequence import PagedSequence
from kvops.upload import upload

PREFILL_WITH_ALL_LOGITS = 2048  # tokens per step, for a model that does not take `logits_to_keep`


class Logits(NamedTuple):
    """The logits from which the requests' next tokens are drawn."""

    values: torch.Tensor  # [rows, vocab]
    rows: list[int]  # each request's row of `values`; forks of one prompt share a row
    requests: list[Request]


class InFlight(NamedTuple):
    """Tokens that were drawn, and that the host has not read yet."""

    tokens: torch.Tensor  # [requests], on the device
    requests: list[Request]


class NoPages(torch.OutOfMemoryError):
    """There were too few pages to begin the step, as opposed to too little memory for activations."""


def bucket(rows: int) -> int:
    """1, 2, 4, 8, 16, and from there in steps of 16, or of a sixteenth of the next power of two."""
    most = power_of_two(rows)
    return round_up(rows, max(min(most, 16), most // 16))


class Passes:
    def __init__(self, paged: Paged, scheduler: Scheduler, prefill_chunk_size: int | None) -> None:
        self._runner, self._cache, self._scheduler = paged.runner, paged.cache, scheduler
        model = paged.runner.model
        self._device, self._selects_logits = model.device, internals.keeps_some_logits(model)
        self._graphed = paged.graphed
        self._pads = self._graphed and capture.supported(self._device)
        default = scheduler.max_prefill if self._selects_logits else PREFILL_WITH_ALL_LOGITS
        scheduler.max_prefill = prefill_chunk_size or default

    def run(self, plan: Plan, in_flight: InFlight | None = None) -> Logits:
        """If it raises, every sequence is as before."""
        ids = self._input_ids(plan, in_flight)
        if len(ids) == len(plan.requests):
            values, row_of = self.decode(plan.sequences, ids), None
        else:
            ends = list(accumulate(plan.counts))
            last = [
                i for i, each in enumerate(plan.requests) if plan.starts[i] + plan.counts[i] == each.length
            ]
            values = self._prefill(plan, ids, upload([ends[i] - 1 for i in last] or [0], self._device))
            row_of = {place: row for row, place in enumerate(last)}
        requests, places = self._scheduler.advance(plan)
        return Logits(values, places if row_of is None else [row_of[place] for place in places], requests)

    def decode(self, sequences: list[PagedSequence], ids: torch.Tensor) -> torch.Tensor:
        """From one token per sequence, [sequences], the logits [rows, vocab]. Padding rows come last."""
        rows = bucket(len(ids)) if self._pads else len(ids)
        if rows > len(ids):
            ids = torch.nn.functional.pad(ids, (0, rows - len(ids)))
        with self._step(sequences, 1, rows):
            forward = self._runner.step if self._graphed else self._runner
            return forward(input_ids=ids[None], return_dict=True).logits[0]

    def _prefill(self, plan: Plan, ids: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        """From packed `ids`, [tokens], the logits at the indices `wanted`, [len(wanted), vocab]."""
        with self._step(plan.sequences, plan.counts, None):
            if self._selects_logits:
                logits = self._runner(input_ids=ids[None], logits_to_keep=wanted, return_dict=True).logits[0]
            else:
                logits = self._runner(input_ids=ids[None], return_dict=True).logits[0, wanted]
        self._runner.follow_changes()
        return logits

    @contextlib.contextmanager
    def _step(self, sequences: list[PagedSequence], counts: Any, pad_to: int | None) -> Iterator[None]:
        entered = False
        try:
            with self._cache.step(sequences, counts, pad_to=pad_to):
                entered = True
                yield
        except torch.OutOfMemoryError as error:
            if entered:
                raise
            raise NoPages(*error.args) from None

    def _input_ids(self, plan: Plan, in_flight: InFlight | None) -> torch.Tensor:
        """The plan's packed ids, [tokens].

        The host does not know the tokens in flight, so it uploads a negative index into `in_flight.tokens`
        for each, which the device resolves.
        """
        if in_flight is not None and in_flight.requests == plan.requests:
            return in_flight.tokens
        drawn = in_flight.requests if in_flight else []
        places, ids = dict(zip(drawn, range(-len(drawn), 0), strict=True)), array("q")
        for request, start, count in zip(plan.requests, plan.starts, plan.counts, strict=True):
            if request in places:
                ids.append(places[request])
            else:
                ids += request.tokens[start : start + count]
        known = upload(ids, self._device)
        if in_flight is None:
            return known
        return torch.where(known < 0, in_flight.tokens[known.clamp(max=0)], known)
