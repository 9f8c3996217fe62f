"""The engine's backend on pages: it schedules a batch, runs it, and draws its tokens, a step at a time.

A step queues the next pass before it reads its own tokens ("runs ahead", as vLLM's async scheduling does), so
the device works while the host and the caller do. A request that stops early thus wastes one row of one pass.
A round of drafts needs the tokens, so it is queued as soon as the host has them.
"""

import torch

from kvops.hf.engine import sampler
from kvops.hf.engine.drafts.drafter import Drafter
from kvops.hf.engine.drafts.setting import Sources
from kvops.hf.engine.media import OtherMedia
from kvops.hf.engine.pages import Paged
from kvops.hf.engine.passes import InFlight, Logits, NoPages, Passes
from kvops.hf.engine.request import Group, Request, Status
from kvops.hf.engine.scheduler import Batch, Scheduler
from kvops.hf.model import facts, internals, ranks
from kvops.hf.model.weights import Watch
from kvops.hf.route.route import Route
from kvops.memory import driver_memory
from kvops.paged.sequence import PagedSequence

# Pages may always grow to so many tokens before a prefix is evicted: with finished answers kept, and without.
MIN_KEPT, MIN_SHARED = 2**14, 2**10


class NeverFits(ValueError, torch.OutOfMemoryError):
    """A request needs more pages than the memory limit allows, even when it runs alone."""


class PagedBackend:
    """Continuous batching on a paged cache.

    Args:
        watched: whether the user's code runs between steps or in them, where it might change the model.
        caches_answers: whether finished requests stay in the prefix cache, even if that is not the user's.
    """

    def __init__(self, paged: Paged, sources: Sources, *, watched: bool, caches_answers: bool) -> None:
        self._paged, self._model, self._device = paged, paged.runner.model, paged.runner.model.device
        weight_bytes = (
            sum(x.nbytes for x in paged.runner.snapshot.tensors) if paged.cache.host.capacity else 0
        )
        long_from = facts.long_rope_threshold(self._model)
        self._scheduler = Scheduler(
            paged.cache, paged.memory_limit(), long_from, ranks.min_over_ranks(self._model, weight_bytes)
        )
        self._passes = Passes(paged, self._scheduler)
        self._drafter = Drafter(sources, paged, self._passes, watched=watched) if sources.each else None
        self._remembers = caches_answers or paged.users_cache is not None
        self._tensor_parallel = internals.tensor_parallel_group(self._model) is not None
        self._autocast = facts.autocast(self._device)
        self._watch = Watch(paged.runner.snapshot, self._device) if watched else None
        self._ahead: Logits | None = None  # of the pass that the last step queued
        self._full_steps = self._scheduler.max_rows, self._scheduler.max_prefill  # before any lack of memory
        self._largest_checked = 0  # the bytes of the largest request that the device was seen to hold
        self._set_budget()

    @property
    def nbytes(self) -> int:
        return self._paged.cache.nbytes

    def check(self, request: Request) -> None:
        """Raise `NeverFits` if the request could not finish even with all the memory to itself."""
        if isinstance(request.media, OtherMedia):
            self._paged.settings.check_without_pages(f"{request.label} has media that pages do not take")
        longest = request.length_to_fit()
        needed = self._paged.cache.bytes_for(longest)
        if needed <= min(self._largest_checked, self._scheduler.max_bytes):
            return
        if needed > (limit := self._paged.memory_limit(needed)):
            whose = "max_bytes is" if limit == self._paged.settings.max_bytes else "the device has room for"
            raise NeverFits(
                f"{request.label} has {request.prompt_len} tokens and may get "
                f"{longest + 1 - request.prompt_len} more. They need {needed} bytes, but {whose} {limit}"
            )
        self._largest_checked = needed
        if needed > self._scheduler.max_bytes:  # the device has more room by now
            self._scheduler.max_bytes = limit

    def add(self, group: Group) -> None:
        if self._scheduler.is_idle() and self._scheduler.wanted():  # whatever made steps shrink may be gone
            self._scheduler.max_rows, self._scheduler.max_prefill = self._full_steps
        self._scheduler.add(group)

    def wanted(self) -> int:
        """How many more requests could start now."""
        return self._scheduler.wanted()

    def running(self) -> int:
        return self._scheduler.running()

    def drop_ended(self) -> None:
        """Free the pages of requests that have been cancelled."""
        self._scheduler.drop_ended(remember=self._remembers)

    def is_current(self) -> bool:
        """Whether the model's structure is as at the last step. `step` itself watches the weights' values."""
        same_autocast = facts.autocast(self._device) == self._autocast
        return not self._on_any_rank(not (same_autocast and self._paged.runner.snapshot.untouched()))

    def follows(self, route: Route) -> bool:
        """Take in a change to the model, and return whether these pages still serve its new `route`."""
        autocast, self._autocast = self._autocast, facts.autocast(self._device)
        changed = self._paged.runner.follow_changes(expected=True) or autocast != self._autocast
        if self._on_any_rank(changed):
            self._invalidate_keys()
        return route.shapes == self._paged.shapes

    def sequences(self) -> dict[Request, PagedSequence]:
        """The decoding requests' sequences, each with all its request's tokens but the last."""
        self._scheduler.roll_back()
        return self._scheduler.decoding()

    def step(self) -> list[Request]:
        """Draw from the pass that ran ahead, or from a new one.

        Returns a request for each token that it got, and those that ended with none.
        """
        if self._ahead is not None and all(request.finish_reason for request in self._ahead.requests):
            self._ahead = None
        logits, self._ahead = self._ahead, None
        watch, weights_changed = self._watch, None
        if logits is None:
            self._scheduler.restart()
            self._set_budget()
            if watch is not None and self._on_any_rank(watch.changed(in_full=self._scheduler.may_prefill())):
                self._invalidate_keys()
            if not isinstance(result := self._run_next_batch(), Logits):
                return result
            logits = result
        elif watch is not None:
            # Its result is read after the draw: to wait now would idle the device.
            weights_changed = watch.start_sampled_checksum()

        requests = [request for request in logits.requests if not request.finish_reason]
        try:
            draw = sampler.draw(*logits)
        except torch.OutOfMemoryError:
            if not (self._drafter and logits.drafts) or self._tensor_parallel:
                raise
            self._drafter.pause()
            self._scheduler.roll_back()
            return []
        delivered = [request for request in requests if request.finish_reason]
        if draw is not None:
            waits = logits.drafts or self._expects_a_round()
            if not (waits or any(x.options.by_processors for x in requests)):  # one may change the model
                self._run_ahead(draw.in_flight)
            if self._drafter:
                self._drafter.warm_up()
            if weights_changed is not None and self._on_any_rank(weights_changed()):
                self._invalidate_keys()
                return self.step()
            delivered += sampler.deliver(draw)
        if self._drafter and logits.drafts:
            self._drafter.settle(requests)
        for request in [request for request in requests if request.finish_reason]:
            self._scheduler.retire(request, remember=self._remembers and request.error is None)
            if isinstance(request.error, sampler.NoScores):  # a NaN reaches earlier tokens of its tile too
                self._paged.cache.forget()
        if self._drafter:
            self._prepare_next(self._drafter, requests)
        return delivered

    def _expects_a_round(self) -> bool:
        """Whether the next pass should wait for its tokens. One with prompts has no drafts, and need not."""
        return self._drafter is not None and self._drafter.needs_tokens and not self._scheduler.may_prefill()

    def _prepare_next(self, drafter: Drafter, requests: list[Request]) -> None:
        """Once the requests have their tokens: queue the pass that waited for them, or see if one should."""
        if self._ahead is not None:
            drafter.look_ahead([request for request in requests if not request.finish_reason])
        elif not any(x.options.by_processors or x.options.criteria for x in requests):  # as in `step`
            self._run_ahead(None)

    def _run_next_batch(self) -> Logits | list[Request]:
        """Run one pass, made smaller until it succeeds. If a request fails even alone, end and return it."""
        while (batch := self._scheduler.schedule()).requests:
            try:
                return self._run(batch)
            except Exception as error:
                if not self._can_recover(batch, error):
                    raise
                if not self._shrink(batch, error):
                    ended = [batch.requests[0], *batch.requests[0].forks]
                    for request in ended:
                        request.end_after_pass(error)
                    self._scheduler.drop_ended(remember=False)
                    return ended
                self._scheduler.restart()
            driver_memory.make_room(self._device)  # only here has the error let go of the pass's activations
        return []

    def _run(self, batch: Batch) -> Logits | list[Request]:
        return self._queue(batch, None)

    def _queue(self, batch: Batch, in_flight: InFlight | None) -> Logits:
        """One pass: a round of drafts if the batch only decodes, its tokens are known, and a round pays."""
        if self._drafter and in_flight is None and batch.requests[-1].status is Status.DECODING:
            try:
                if logits := self._drafter.run(batch):
                    return logits
            except Exception as error:
                if not self._can_recover(batch, error):
                    raise
                self._drafter.pause()
        return self._passes.run(batch, in_flight)

    def _can_recover(self, batch: Batch, error: Exception) -> bool:
        """Whether requests, and not the model, may be why the pass failed. Ranks cannot agree on that."""
        if self._tensor_parallel:
            return isinstance(error, NoPages)
        return isinstance(error, torch.OutOfMemoryError) or any(batch.images())

    def _shrink(self, batch: Batch, error: Exception) -> bool:
        """Make the next batch smaller than this one, which failed. False if nothing can."""
        if isinstance(error, NoPages):
            return self._scheduler.preempt_for_pages(batch)
        if isinstance(error, torch.OutOfMemoryError):
            return self._scheduler.shrink_steps(batch)
        for request in batch.requests:  # only the model can tell whose image is bad
            request.isolated = True
        return len(batch.requests) > 1

    def _run_ahead(self, in_flight: InFlight | None) -> None:
        """Queue the next step's pass, on tokens that are still `in_flight` or else on those delivered.

        A pass on prompts is never undone, so it runs ahead only where the model cannot change.
        """
        if self._scheduler.grown_long() or (self._watch is not None and self._scheduler.may_prefill()):
            return
        if (batch := self._scheduler.schedule()).requests:
            try:
                self._ahead = self._queue(batch, in_flight)
            except Exception as error:  # the next step recovers, once it knows who has ended
                if not self._can_recover(batch, error):
                    raise

    def _on_any_rank(self, changed: bool) -> bool:
        """Whether `changed` holds on any tensor-parallel rank, since all must act alike."""
        return not ranks.min_over_ranks(self._model, not changed)

    def _invalidate_keys(self) -> None:
        """The model has changed. Running requests keep their keys, and no other will start from them."""
        self._ahead = None
        self._scheduler.roll_back()
        self._scheduler.forget()
        self._watch = Watch(self._paged.runner.snapshot, self._device)
        self._paged.note_weights(self._watch.fingerprint)

    def _set_budget(self) -> None:
        """Set how much the pages may take, and how much of that before cached prefixes are evicted.

        With no limit from the user, prefixes may take twice what running requests ever have.
        """
        if self._scheduler.is_idle():
            self._scheduler.max_bytes = self._paged.memory_limit()
        cache, limit = self._paged.cache, self._scheduler.max_bytes
        if not self._remembers:
            prefix_bytes = cache.bytes_for(MIN_SHARED)
        elif self._paged.users_cache is None and self._paged.settings.max_bytes is None:
            prefix_bytes = max(cache.bytes_for(MIN_KEPT), 2 * self._scheduler.peak_bytes)
        else:
            prefix_bytes = limit
        cache.set_budget(limit, prefix_bytes=prefix_bytes + cache.bytes_in_step(self._scheduler.max_prefill))
