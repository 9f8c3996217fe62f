"""Which requests take part in the next step, and with how many tokens. No tensor is in it.

Nothing here depends on timing, so tensor-parallel ranks decide alike.
"""

from __future__ import annotations

import math
from collections import deque
from itertools import islice
from typing import NamedTuple

from kvops.formats.pages import PAGE_SIZE
from kvops.hf.engine import prefixes
from kvops.hf.engine.request import Group, Request
from kvops.paged.engine_cache import EngineCache
from kvops.paged.sequence import PagedSequence

MAX_ROWS, MAX_PREFILL = 512, 16384  # the most sequences, and prompt tokens, in one step
GROWTH = 128  # a request is admitted only if every running one has room for this many more tokens
# A step with a prompt in it is padded or not replayed, and costs as much as several decode steps. So once
# rows or memory have run out, waiting requests are admitted together, when only this share is still running.
RESUME_SHARE = 7 / 8
# A change to the model restarts a prompt, but only so often, or a change at every step would stall it.
MAX_RESTARTS = 3


class Batch(NamedTuple):
    requests: list[Request]
    sequences: list[PagedSequence]
    starts: list[int]  # each sequence's length before the step
    counts: list[int]  # the number of tokens that the step adds to each

    def has_images(self) -> bool:
        chunks = zip(self.requests, self.starts, self.counts, strict=True)
        return any(x.images and x.images.within(start, start + count) for x, start, count in chunks)


class Scheduler:
    """A text of more than `long_from` tokens has other frequencies of RoPE, in all its positions."""

    def __init__(self, cache: EngineCache, max_bytes: int, long_from: int | None = None) -> None:
        self.max_rows, self.max_prefill, self.max_bytes = MAX_ROWS, MAX_PREFILL, max_bytes
        self.peak_bytes = 0  # the most that running requests have taken
        self._cache, self._recurrent = cache, cache.is_recurrent
        self._long_from = long_from
        self._arrived: dict[bytes, Group] = {}  # by their tokens, until they are sorted into the queue
        self._waiting: deque[Group] = deque()
        self._running: dict[Request, PagedSequence] = {}  # oldest first
        self._forks: dict[Request, Group] = {}  # for each request in prefill, those that will fork from it
        self._stale: set[Request] = set()  # running requests with keys from before a change to the model
        self._checkpoints: dict[Request, set[int]] = {}  # the lengths at which to take them
        self._resume_at = self._prefill_cap = math.inf

    def add(self, group: Group) -> None:
        self._note_length(group)
        self._arrived.setdefault(group[0].keys().tobytes(), []).extend(group)

    def wanted(self) -> int:
        """How many more requests could start now."""
        blocked = self._arrived or self._waiting or len(self._running) > self._resume_at
        return 0 if blocked else self._free_rows()

    def is_idle(self) -> bool:
        return not self._running

    def may_admit(self) -> bool:
        return bool(self._arrived or self._waiting) and len(self._running) <= self._resume_at

    def may_prefill(self) -> bool:
        """Whether the next batch may have more than a token for each sequence."""
        return bool(self._forks) or self.may_admit()

    def grown_long(self) -> list[Request]:
        """Those that must start again, with long RoPE's other frequencies."""
        if self._long_from is None:
            return []
        return [x for x in self._running if self._long_from < x.num_tokens < x.max_len and not x.is_long]

    def schedule(self) -> Batch:
        """The next step: decoding requests, then chunks of prompts. Empty if there is nothing to compute."""
        decoding = [x for x in self._running if x.num_tokens < x.max_len and x not in self._forks]
        sequences = list(map(self._running.__getitem__, decoding))
        batch = Batch(decoding, sequences, [x.num_tokens - 1 for x in decoding], [1] * len(decoding))
        budget = min(self.max_prefill, self._prefill_cap)
        for request in self._forks:
            budget = self._add_prefill(batch, request, budget)
        if budget and self.may_admit():
            self._admit(batch, budget)
        return _images_apart(batch) if self._forks else batch

    def advance(self, batch: Batch) -> tuple[list[Request], list[int]]:
        """After the step: the requests that now need a token, and the places of their logits in the batch."""
        self._prefill_cap, requests = math.inf, [x for x in batch.requests if x not in self._forks]
        places = list(range(len(requests)))  # prefills come last
        for place in range(len(requests), len(batch.requests)):
            request, sequence = batch.requests[place], batch.sequences[place]
            if request not in self._stale:
                checkpoints = self._checkpoints.get(request, ())
                prefixes.remember_chunk(self._cache, request, sequence, batch.starts[place], checkpoints)
            self._cache.slide_windows(sequence)
            if sequence.length == request.num_tokens:
                forks = self._forks.pop(request)
                self._running |= {fork: sequence.fork() for fork in forks}
                self._stale.update(forks if request in self._stale else ())
                requests += [request, *forks]
                places += [place] * (1 + len(forks))
        return requests, places

    def decoding(self) -> dict[Request, PagedSequence]:
        return {x: each for x, each in self._running.items() if x not in self._forks and not x.finish_reason}

    def go_on(self, request: Request) -> None:
        """It has been given more tokens at once, which are computed as a prompt's are."""
        self._forks[request] = []

    def with_forks(self, request: Request) -> Group:
        return [request, *self._forks.get(request, ())]

    def retire(self, request: Request, *, remember: bool = False) -> None:
        self.peak_bytes = max(self.peak_bytes, self._cache.used_bytes)
        sequence = self._running.pop(request)
        if remember and request not in self._stale:
            prefixes.remember_answer(self._cache, request, sequence)
        self._stale.discard(request)
        self._checkpoints.pop(request, None)
        sequence.free()

    def drop_ended(self, *, remember: bool) -> None:
        """Let go of the running requests that have ended outside a pass. The queue skips its own in turn."""
        for request in [x for x in self._running if x.finish_reason]:
            if request in self._forks:
                self._requeue(request)
            else:
                self.retire(request, remember=remember)
        self._forks = {request: _unfinished(forks) for request, forks in self._forks.items()}
        if self._next_waiting() is None:  # whichever did not fit has gone
            self._resume_at = math.inf

    def roll_back(self) -> None:
        """Undo the draws that have not been delivered, and the passes that ran ahead."""
        for request, sequence in self.decoding().items():
            request.num_tokens = len(request.tokens)
            sequence.truncate(
                0 if self._recurrent and sequence.length >= request.num_tokens else request.num_tokens - 1
            )
        self.restart()

    def restart(self) -> None:
        """Have those computed again whose text has grown long, and those whose recurrent step was undone."""
        for request in reversed(self.grown_long()):
            self._requeue(request)
        if self._recurrent:
            self._forks |= {request: [] for request, each in self.decoding().items() if not each.length}

    def forget(self) -> None:
        """For when the model has changed: no request will start from keys that were computed until now."""
        for request in [x for x in reversed(self._forks) if x.restarts < MAX_RESTARTS]:
            request.restarts += 1
            self._requeue(request)
        self._stale = set(self._running)
        self._cache.forget()

    def preempt_for_pages(self, batch: Batch) -> bool:
        """Make the next batch need fewer pages than this one. False if nothing can."""
        if len(self._running) > 1:
            self._preempt(next(reversed(self._running)))  # the youngest, so that the oldest always finishes
            return True
        can_shrink = 1 < batch.counts[0] <= self._prefill_cap  # an image cannot
        self._prefill_cap = batch.counts[0] // 2 if can_shrink else math.inf
        return can_shrink

    def shrink_steps(self, batch: Batch) -> bool:
        """Make all later batches smaller than this one. False if nothing can."""
        if (
            len(self._running)
            < (prefill := sum(count for count in batch.counts if count > 1))
            <= self.max_prefill
        ):
            self.max_prefill = prefill // 2
            return True
        if len(self._running) == 1:
            return False
        self.max_rows = len(self._running) // 2
        while len(self._running) > self.max_rows:
            self._preempt(next(reversed(self._running)))
        return True

    def _preempt(self, request: Request) -> None:
        self._requeue(request)
        self._resume_at = len(self._running) * RESUME_SHARE

    def _requeue(self, request: Request) -> None:
        """Put a request back in the queue. It keeps its tokens, and its keys and values are freed."""
        self._waiting.appendleft([request, *self._forks.pop(request, ())])
        self.retire(request)
        self._note_length(self._waiting[0])

    def _note_length(self, group: Group) -> None:
        for request in group if self._long_from else ():
            request.is_long = request.rope_length() > (self._long_from or 0)

    def _add_prefill(self, batch: Batch, request: Request, budget: float) -> float:
        """Add a chunk of at most `budget` of the request's tokens to `batch`. Returns what is left of it."""
        sequence, images = self._running[request], request.images
        start = sequence.length
        end = int(
            min(
                request.num_tokens,
                start + budget,
                *(x for x in self._checkpoints.get(request, ()) if x > start),
            )
        )
        if images is not None and images.within(start, end):
            end = min(end, request.prompt_len)  # see `_images_apart`
            if image := images.around(end):  # it waits for the next step, or overruns one that has no prompt
                is_first = image[0] == start and not (batch.requests and batch.requests[-1] in self._forks)
                end, budget = image[is_first], 0
        if end > start:
            batch.requests.append(request)
            batch.sequences.append(sequence)
            batch.starts.append(start)
            batch.counts.append(end - start)
        return max(budget - (end - start), 0)

    def _admit(self, batch: Batch, budget: float) -> None:
        """Start waiting requests while rows, memory and the `budget` of prompt tokens last."""
        # Similar prompts become adjacent, and each comes before its prefixes.
        self._waiting.extend(self._arrived[tokens] for tokens in sorted(self._arrived, reverse=True))
        self._arrived, self._resume_at, rows = {}, math.inf, self._free_rows()
        promised = sum(self._bytes_to_come(*each) for each in self._running.items())
        pending, later = prefixes.PendingPrefixes(), list[Group]()
        for prefilling in self._forks:
            pending.add(prefilling, self._running[prefilling].length)

        while budget and len(later) < rows and (request := self._next_waiting()):
            if pending.cover(request):
                later.append(self._waiting.popleft())
                continue
            sequence = self._cache.sequence_from(request.keys(), request.may_be_cut_at)
            promised += self._bytes_to_come(request, sequence)
            room = self.max_bytes - self._cache.used_bytes - promised
            if room < 0 and self._running:
                sequence.free()
                rows = 0
                break
            group, each_fork = self._waiting.popleft(), self._bytes_to_come(request, None)
            size = min(len(group), rows, 1 + max(room, 0) // each_fork)
            if size < len(group):
                self._waiting.appendleft(group[size:])
            self._running[request], self._forks[request] = sequence, group[1:size]
            queue = (waiting[0] for waiting in islice(self._waiting, MAX_ROWS))
            self._checkpoints[request] = prefixes.checkpoint_lengths(
                self._cache, request, sequence.length, queue
            )
            for each in group[:size]:
                each.note_start()
            promised, rows = promised + (size - 1) * each_fork, rows - size
            pending.add(request, sequence.length)
            budget = self._add_prefill(batch, request, budget)

        self._waiting.extendleft(reversed(later))
        if rows <= 0:
            self._resume_at = (self.max_rows - self._free_rows()) * RESUME_SHARE

    def _next_waiting(self) -> Request | None:
        """The first request in the queue, whose group has been rid of cancelled requests."""
        while self._waiting:
            if group := _unfinished(self._waiting.popleft()):
                self._waiting.appendleft(group)
                return group[0]
        return None

    def _free_rows(self) -> int:
        return self.max_rows - len(self._running) - sum(map(len, self._forks.values()))

    def _bytes_to_come(self, request: Request, sequence: PagedSequence | None) -> int:
        """Bytes for the rest of the prompt and `GROWTH` tokens. A fork (no `sequence`) also copies a page."""
        length = min(request.num_tokens + GROWTH, request.max_len - 1)
        missing = length - (request.num_tokens - PAGE_SIZE if sequence is None else sequence.length)
        return self._cache.bytes_to_grow(sequence, max(missing, 0))


def _unfinished(group: Group) -> Group:
    return [request for request in group if not request.finish_reason]


def _images_apart(batch: Batch) -> Batch:
    """If it has images, only those chunks. The model would take a drawn placeholder for part of an image."""
    entries = zip(*batch, strict=True)
    chunks = [
        (x, s, start, n) for x, s, start, n in entries if x.images and x.images.within(start, start + n)
    ]
    if any(request.isolated for request, *_ in chunks):
        del chunks[1:]
    return Batch(*map(list, zip(*chunks, strict=True))) if chunks else batch
