"""Continuous batching. Each forward pass is queued before the host reads the previous pass's tokens.

A request that stops before its length limit therefore wastes one row of one pass. No token is drawn from it.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from kvops.hf.engine.pages import Paged
from kvops.hf.engine.passes import Logits, NoPages, Passes
from kvops.hf.engine.request import Request
from kvops.hf.engine.sampler import Draw, Sampler
from kvops.hf.engine.scheduler import Scheduler
from kvops.hf.model import internals, ranks
from kvops.hf.model.weights import Weights


class Loop:
    """`lazy` is whether the caller's code runs between steps, where it might change the model."""

    def __init__(self, paged: Paged, scheduler: Scheduler, sampler: Sampler, *, lazy: bool) -> None:
        self._paged, self._scheduler, self._sampler = paged, scheduler, sampler
        self._passes = Passes(paged, scheduler, sampler.options.config.prefill_chunk_size)
        self._tensor_parallel = internals.tensor_parallel_group(paged.runner.model) is not None
        self._draw: Draw | None = None
        self._runs_users_code = lazy or sampler.options.calls_users_code
        if self._runs_users_code:
            self._look_at_weights()
        self._remember = paged.kept is not None  # keep whole answers as prefixes, for a chat's next turn

    def __iter__(self) -> Iterator[Request]:
        """Requests as they finish. It stops early if untrusted code appears in the model."""
        finished: list[Request] | None = []
        while finished is not None:
            yield from finished
            admitting = self._scheduler.read()
            if self._runs_users_code and (admitting or finished or self._sampler.options.calls_users_code):
                self._follow_changes(admitting)
            if self._paged.runner.snapshot.untrusted:
                for request in [] if self._draw is None else self._sampler.deliver(self._draw):
                    self._scheduler.retire(request)
                    yield request
                return
            finished = self._step()

    @torch.no_grad()
    def _step(self) -> list[Request] | None:
        """Run one pass. Returns the requests that the previous pass finished, or None when all are done."""
        plan, last = self._scheduler.plan(), self._draw
        if not plan.requests and last is None:
            return None
        logits: Logits | None = None
        try:
            if plan.requests:
                logits = self._passes.run(plan, last and last.in_flight)
        except torch.OutOfMemoryError as error:
            no_pages = isinstance(error, NoPages)
            save = self._scheduler.preempt_for_pages if no_pages else self._scheduler.shrink_steps
            # If tokens are in_flight, deliver them and retry before preempting: they may finish some
            # requests, and a preempted request needs all of its tokens on the host.
            if (self._tensor_parallel and not no_pages) or (last is None and not save(plan)):
                raise

        finished = [] if last is None else self._sampler.deliver(last)
        self._draw = None if logits is None else self._sampler.draw(*logits)
        for request in finished:
            self._scheduler.retire(request, remember=self._remember)
        return finished

    def _follow_changes(self, admitting: bool) -> None:
        """If the model has changed, running requests keep their keys, but new requests must not reuse them."""
        runner = self._paged.runner
        changed = runner.follow_changes() or self._weights.glance()() != self._glance
        changed = changed or (admitting and self._weights.fingerprint() != self._fingerprint)
        if not ranks.least_of(runner.model, not changed):
            self._scheduler.forget()
            self._remember = False
            self._look_at_weights()
            if self._paged.kept is not None:
                self._paged.kept._distrust()

    def _look_at_weights(self) -> None:
        self._weights = Weights(self._paged.runner.snapshot, self._paged.runner.model.device)
        self._glance, self._fingerprint = self._weights.glance()(), self._weights.fingerprint()
