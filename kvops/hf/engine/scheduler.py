"""Which requests take part in the next step, and with how many tokens. No tensor is in it.

Nothing here depends on timing, so tensor-parallel ranks decide alike.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from kvops.hf.engine.request import Request
from kvops.paged import access
from kvops.paged.cache import PagedCache
from kvops.paged.sequence import PagedSequence
from kvops.pages import PAGE_SIZE

MAX_ROWS, MAX_PREFILL = 512, 16384  # the most sequences, and prompt tokens, in one step
GROWTH = 128  # a request is admitted only if every running one has room for this many more tokens
# A step with a prompt in it is not replayed, and costs the host as much as ten decode steps. So once rows or
# memory have run out, waiting requests are admitted together, when only this share is still running.
RESUME_SHARE = 7 / 8

Group = list[Request]  # requests with equal tokens: the first is prefilled, and the others fork from it


class Plan(NamedTuple):
    requests: list[Request]
    sequences: list[PagedSequence]
    starts: list[int]  # each sequence's length before the step
    counts: list[int]  # the number of tokens that the step adds to each


class Scheduler:
    """`groups` are read only when rows are free, and at least `read_ahead` requests at a time."""

    def __init__(
        self, cache: PagedCache, groups: Iterator[Group], max_bytes: int, read_ahead: float = 0
    ) -> None:
        self.max_rows, self.max_prefill = MAX_ROWS, MAX_PREFILL
        self._cache, self._unread, self._max_bytes, self._read_ahead = cache, groups, max_bytes, read_ahead
        self._waiting: deque[Group] = deque()
        self._running: dict[Request, PagedSequence] = {}  # oldest first
        self._forks: dict[Request, Group] = {}  # for each request in prefill, those that will fork from it
        self._resume_at = self._prefill_cap = math.inf

    def read(self) -> bool:
        """Read more prompts if rows are free. Returns whether the following `plan` may admit any."""
        if len(self._running) > self._resume_at:
            return False
        self._resume_at, rows = math.inf, self._free_rows()
        if not self._waiting and rows > 0:
            self._read(max(rows, self._read_ahead))
        return bool(self._waiting)

    def plan(self) -> Plan:
        """The next step: decoding requests, then chunks of prompts. Empty if there is nothing to compute."""
        decoding = [x for x in self._running if x.length < x.limit and x not in self._forks]
        sequences = list(map(self._running.__getitem__, decoding))
        plan = Plan(decoding, sequences, [x.length - 1 for x in decoding], [1] * len(decoding))
        budget = min(self.max_prefill, self._prefill_cap)
        for request in self._forks:
            budget -= self._add_prefill(plan, request, budget)
        if budget and self._waiting and len(self._running) <= self._resume_at:
            self._admit(plan, budget)
        return plan

    def advance(self, plan: Plan) -> tuple[list[Request], list[int]]:
        """After the step: the requests that now need a token, and the places of their logits in the plan."""
        self._prefill_cap, requests = math.inf, [x for x in plan.requests if x not in self._forks]
        places = list(range(len(requests)))  # prefills come last
        for place in range(len(requests), len(plan.requests)):
            request, sequence = plan.requests[place], plan.sequences[place]
            sequence.remember(request.tokens[: sequence.length])
            access.slide_windows(sequence)
            if sequence.length == request.length:
                forks = self._forks.pop(request)
                self._running |= {fork: sequence.fork() for fork in forks}
                requests += [request, *forks]
                places += [place] * (1 + len(forks))
        return requests, places

    def sequence_of(self, request: Request) -> PagedSequence:
        return self._running[request]

    def retire(self, request: Request, *, remember: bool = False) -> None:
        sequence = self._running.pop(request)
        if remember:
            sequence.remember(request.tokens[: sequence.length])
        sequence.free()

    def unfinished(self) -> list[Request]:
        """Every request that it has been given and that has not ended."""
        read_ahead = list(self._unread) if self._read_ahead else []
        return [*self._running, *chain(*self._forks.values(), *self._waiting, *read_ahead)]

    def forget(self) -> None:
        """For when the model has changed: no request will start from keys that were computed until now."""
        for request in list(self._forks):
            self._preempt(request)
        self._cache.forget()

    def preempt_for_pages(self, plan: Plan) -> bool:
        """Make the next plan need fewer pages than this one. False if nothing can."""
        if len(self._running) > 1:
            self._preempt(next(reversed(self._running)))  # the youngest, so that the oldest always finishes
            return True
        self._prefill_cap = plan.counts[0] // 2
        return plan.counts[0] > 1

    def shrink_steps(self, plan: Plan) -> bool:
        """Make all later plans smaller than this one. False if nothing can."""
        if (prefill := sum(count for count in plan.counts if count > 1)) > len(self._running):
            self.max_prefill = prefill // 2
            return True
        self.max_rows = len(self._running) // 2
        while len(self._running) > self.max_rows > 0:
            self._preempt(next(reversed(self._running)))
        return self.max_rows > 0

    def _preempt(self, request: Request) -> None:
        """Put a request back in the queue. It keeps its tokens, and its keys and values are freed."""
        self._waiting.appendleft([request, *self._forks.pop(request, ())])
        self.retire(request)
        self._resume_at = len(self._running) * RESUME_SHARE

    def _add_prefill(self, plan: Plan, request: Request, budget: float) -> int:
        """Add a chunk of at most `budget` of the request's tokens to `plan`. Returns the chunk's length."""
        sequence = self._running[request]
        if count := int(min(request.length - sequence.length, budget)):
            plan.requests.append(request)
            plan.sequences.append(sequence)
            plan.starts.append(sequence.length)
            plan.counts.append(count)
        return count

    def _admit(self, plan: Plan, budget: float) -> None:
        """Start waiting requests while rows, memory and the `budget` of prompt tokens last."""
        rows = self._free_rows()
        promised = sum(self._bytes_to_come(*each) for each in self._running.items())
        pending, later = _PendingPrefixes(), list[Group]()
        for request in self._forks:
            pending.add(request, self._running[request].length)

        while self._waiting and budget and len(later) < rows:
            request = self._waiting[0][0]
            if pending.cover(request):
                later.append(self._waiting.popleft())
                continue
            sequence = self._cache.sequence(request.tokens)
            promised += self._bytes_to_come(request, sequence)
            room = self._max_bytes - self._cache.used_bytes - promised
            if room < 0 and self._running:
                sequence.free()
                rows = 0
                break
            group, each_fork = self._waiting.popleft(), self._bytes_to_come(request, None)
            size = min(len(group), rows, 1 + max(room, 0) // each_fork)
            if size < len(group):
                self._waiting.appendleft(group[size:])
            self._running[request], self._forks[request] = sequence, group[1:size]
            for each in group[:size]:
                each.note_start()
            promised, rows = promised + (size - 1) * each_fork, rows - size
            pending.add(request, sequence.length)
            budget -= self._add_prefill(plan, request, budget)

        self._waiting.extendleft(reversed(later))
        if rows <= 0:
            self._resume_at = (self.max_rows - self._free_rows()) * RESUME_SHARE

    def _free_rows(self) -> int:
        return self.max_rows - len(self._running) - sum(map(len, self._forks.values()))

    def _bytes_to_come(self, request: Request, sequence: PagedSequence | None) -> int:
        """Bytes for the rest of the prompt and `GROWTH` tokens. A fork (no `sequence`) also copies a page."""
        length = min(request.length + GROWTH, request.limit - 1)
        missing = length - (request.length - PAGE_SIZE if sequence is None else sequence.length)
        return access.bytes_for(self._cache, max(missing, 0))

    def _read(self, wanted: float) -> None:
        """Queue about `wanted` requests. Similar prompts are adjacent, and each comes before its prefixes."""
        groups: dict[bytes, Group] = {}
        while wanted > 0 and (group := next(self._unread, None)) is not None:
            groups.setdefault(group[0].tokens.tobytes(), []).extend(group)
            wanted -= len(group)
        self._waiting.extend(groups[tokens] for tokens in sorted(groups, reverse=True))


class _PendingPrefixes:
    """The prefixes that running prefills will have computed once their next page is full.

    A prompt that starts with one of them waits, so that it can reuse the page instead of computing it too.
    """

    def __init__(self) -> None:
        self._prefixes: dict[int, set[bytes]] = {}  # by their lengths

    def add(self, request: Request, computed: int) -> None:
        end = (computed // PAGE_SIZE + 1) * PAGE_SIZE
        if end <= len(request.tokens):
            self._prefixes.setdefault(end, set()).add(request.tokens[:end].tobytes())

    def cover(self, request: Request) -> bool:
        return any(request.tokens[:end].tobytes() in prefixes for end, prefixes in self._prefixes.items())
