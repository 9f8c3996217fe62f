"""The scheduler: which requests take part in the next step, and with how many tokens. It sees no tensor.

Nothing here depends on timing, so tensor-parallel ranks decide alike.
"""

import math
from collections import deque
from itertools import accumulate, islice
from typing import NamedTuple

from kvops.formats.pages import PAGE_SIZE
from kvops.hf.engine import prefixes
from kvops.hf.engine.arrivals import Arrivals
from kvops.hf.engine.media import Image
from kvops.hf.engine.request import Group, Request, Status
from kvops.paged.engine_cache import EngineCache
from kvops.paged.sequence import PagedSequence

MAX_ROWS, MAX_PREFILL = 512, 16384  # the most sequences, and prompt tokens, in one step
GROWTH = 128  # a request is admitted only if every running one has room for this many more tokens
# A step with a prompt in it is padded or not replayed, and costs as much as several decode steps. So once
# rows or memory have run out, waiting requests are admitted together, when only this share is still running.
RESUME_SHARE = 7 / 8
# A change to the model restarts a prefill, but only so often, or a change at every step would stall it.
MAX_RESTARTS = 3


class Batch(NamedTuple):
    """One step: a chunk of tokens for each of some requests. The chunks are packed into one row."""

    requests: list[Request]
    sequences: list[PagedSequence]
    starts: list[int]  # each sequence's length before the step
    counts: list[int]  # the number of tokens that the step adds to each

    def images(self) -> list[dict[tuple[int, int], Image]]:
        """For each chunk, the images that begin in it, by their spans in the request's tokens."""
        chunks = zip(self.requests, self.starts, self.counts, strict=True)
        return [x.images.within(start, start + count) if x.images else {} for x, start, count in chunks]

    def logit_indices(self) -> list[range]:
        """For each chunk, the packed tokens whose logits its request needs: none, one or several."""
        chunks = zip(self.requests, self.starts, self.counts, accumulate(self.counts), strict=True)
        return [range(end - (start + n - x.first_logits_position()), end) for x, start, n, end in chunks]


class Scheduler:
    """Continuous batching with chunked prefill, prefix caching, and preemption.

    `long_from` is LongRoPE's threshold: a longer text has other frequencies, in all its positions. With
    the model's `weight_bytes`, other requests run while one's prefix comes from the host; without, they wait.
    """

    def __init__(
        self, cache: EngineCache, max_bytes: int, long_from: int | None = None, weight_bytes: int = 0
    ) -> None:
        self.max_rows, self.max_prefill, self.max_bytes = MAX_ROWS, MAX_PREFILL, max_bytes
        self.peak_bytes = 0  # the most that running requests have taken
        self.most_queued = self._num_arrived = 0  # the most requests that have arrived together; and now
        self._cache, self._long_from = cache, long_from or math.inf
        self._arrived: dict[bytes, Group] = {}  # by their tokens, until they are sorted into the queue
        self._waiting: deque[Group] = deque()
        self._running: dict[Request, PagedSequence] = {}  # oldest first
        self._arriving, self._overlaps_copies = Arrivals(weight_bytes), weight_bytes > 0
        self._resume_at = math.inf  # nothing is admitted while more requests than this are running
        self._prefill_cap = math.inf  # on the next step's prompt tokens, after one that found no pages

    def add(self, group: Group) -> None:
        self._set_waiting(group)
        self._arrived.setdefault(group[0].prefix_key().tobytes(), []).extend(group)
        self._num_arrived += len(group)
        self.most_queued = max(self.most_queued, self._num_arrived)

    def wanted(self) -> int:
        """How many more requests could start now."""
        blocked = self._arrived or self._waiting or len(self._running) > self._resume_at
        return 0 if blocked else self._free_rows()

    def running(self) -> int:
        """How many requests have pages, or will fork from one that has."""
        return self.max_rows - self._free_rows()

    def is_idle(self) -> bool:
        return not self._running

    def may_prefill(self) -> bool:
        """Whether the next batch may have prompt tokens."""
        has_its_prefix = any(request not in self._arriving for request in self._prefilling())
        return self._may_admit() or has_its_prefix or self._only_waits_for_copies()

    def decoding(self) -> dict[Request, PagedSequence]:
        running = self._running.items()
        return {x: sequence for x, sequence in running if x.status is Status.DECODING and not x.finish_reason}

    def grown_long(self) -> list[Request]:
        """The running requests that have crossed the LongRoPE threshold, and must be computed again."""
        running = self._running if self._long_from < math.inf else ()
        return [x for x in running if self._long_from < x.num_tokens < x.max_len and not x.is_long]

    def schedule(self) -> Batch:
        """The next step: decoding requests, then chunks of prompts. Empty if there is nothing to compute."""
        decoding = [x for x in self._running if x.status is Status.DECODING and x.num_tokens < x.max_len]
        sequences = list(map(self._running.__getitem__, decoding))
        batch = Batch(decoding, sequences, [x.num_computed for x in decoding], [1] * len(decoding))
        budget = min(self._cache.prompt_tokens_in_step(self.max_prefill), self._prefill_cap)
        num_decoding = len(decoding)
        if budget == MAX_PREFILL:  # full steps then all have one shape, which fills cuBLAS's tiles
            budget -= num_decoding
        for request in self._prefilling():
            budget = self._add_prefill(batch, request, budget)
        if budget and self._may_admit():
            self._admit(batch, budget)
        if self._only_waits_for_copies():
            self._arriving.wait_for_first()
            return self.schedule()
        if self._arriving:
            self._arriving.pass_step(self._cache.used_bytes, sum(batch.counts))
        return _images_apart(batch) if len(batch.requests) > num_decoding else batch

    def advance(self, batch: Batch) -> tuple[list[Request], list[int]]:
        """Record that the batch has run. Returns the requests that now need a token, and their chunks."""
        self._prefill_cap, ready, chunks = math.inf, list[Request](), list[int]()
        for chunk, (request, sequence, start, count) in enumerate(zip(*batch, strict=True)):
            request.num_computed = start + count
            if request.status is Status.DECODING:
                ready.append(request)
                chunks.append(chunk)
                continue
            if not request.is_stale:
                prefixes.remember_chunk(self._cache, request, sequence, start)
            self._cache.slide_windows(sequence)
            if request.num_computed == request.num_tokens:
                group = self._fork(request)
                ready += group
                chunks += [chunk] * len(group)
        return ready, chunks

    def retire(self, request: Request, *, remember: bool = False) -> None:
        """Free a running request's pages. With `remember`, its tokens stay in the prefix cache."""
        self.peak_bytes = max(self.peak_bytes, self._cache.used_bytes)
        sequence = self._running.pop(request)
        self._arriving.discard(request)
        if remember and not request.is_stale:
            prefixes.remember_answer(self._cache, request, sequence)
        sequence.free()

    def drop_ended(self, *, remember: bool) -> None:
        """Retire the running requests that ended outside a pass. The queue skips its own in their turn."""
        for request in list(self._running):
            request.forks = _unfinished(request.forks)
            if request.finish_reason and request.status is Status.PREFILLING:
                self._requeue(request)  # its forks go on
            elif request.finish_reason:
                self.retire(request, remember=remember)
        if self._next_waiting() is None:  # whichever request did not fit has gone
            self._resume_at = math.inf

    def roll_back(self) -> None:
        """Undo the draws that have not been delivered, and the decode passes that ran ahead."""
        for request, sequence in self.decoding().items():
            request.num_tokens = len(request.tokens)
            past_undoing = self._cache.settled(sequence) >= request.num_tokens  # a prompt's recurrent state
            request.num_computed = 0 if past_undoing else request.num_tokens - 1
            sequence.truncate(request.num_computed)
        self.restart()

    def restart(self) -> None:
        """Recompute the requests that crossed the LongRoPE threshold, or that lost their recurrent state."""
        for request in reversed(self.grown_long()):
            self._requeue(request)
        for request, sequence in self._running.items() if self._cache.is_recurrent else ():
            if not (sequence.length or request.finish_reason):
                request.status, request.num_computed = Status.PREFILLING, 0

    def forget(self) -> None:
        """After a change to the model: no request will start from keys that were computed until now."""
        for request in [x for x in reversed(self._prefilling()) if x.restarts < MAX_RESTARTS]:
            request.restarts += 1
            self._requeue(request)
        for request in self._running:
            request.is_stale = True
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
        """Make later batches smaller than this one, whose activations did not fit. False if nothing can."""
        prefill = sum(count for count in batch.counts if count > 1)
        if len(self._running) < prefill <= self.max_prefill:
            self.max_prefill = prefill // 2
            return True
        if len(self._running) == 1:
            return False
        self.max_rows = len(self._running) // 2
        while len(self._running) > self.max_rows:
            self._preempt(next(reversed(self._running)))
        return True

    def _prefilling(self) -> list[Request]:
        return [request for request in self._running if request.status is Status.PREFILLING]

    def _only_waits_for_copies(self) -> bool:
        return bool(self._arriving) and all(request in self._arriving for request in self._running)

    def _may_admit(self) -> bool:
        return bool(self._arrived or self._waiting) and len(self._running) <= self._resume_at

    def _fork(self, request: Request) -> Group:
        """Start the request decoding, with its forks on the same pages. Returns them all."""
        group, request.forks = [request, *request.forks], []
        self._running |= {fork: self._running[request].fork() for fork in group[1:]}
        for each in group:
            if not each.output_ids:  # a request that was preempted keeps the count of its first start
                each.num_cached = request.prefilled_from if each is request else each.prompt_len
            each.status, each.num_computed, each.is_stale = Status.DECODING, each.num_tokens, request.is_stale
        return group

    def _preempt(self, request: Request) -> None:
        """Requeue a request. If the host can keep its pages, it is not computed again."""
        if self._cache.host.capacity and not request.is_stale:
            prefixes.remember_computed(self._cache, request, self._running[request])
        self._requeue(request)
        request.preemptions += 1
        self._resume_at = len(self._running) * RESUME_SHARE

    def _requeue(self, request: Request) -> None:
        """Put a running request at the front of the queue. It keeps its tokens, and its pages are freed."""
        self._waiting.appendleft([request, *request.forks])
        self.retire(request)
        self._set_waiting(self._waiting[0])

    def _set_waiting(self, group: Group) -> None:
        for request in group:
            request.status, request.num_computed, request.forks = Status.WAITING, 0, []
            request.is_stale, request.is_long = False, request.rope_length() > self._long_from

    def _add_prefill(self, batch: Batch, request: Request, budget: float) -> float:
        """Add a chunk of at most `budget` of the request's tokens to `batch`. Returns the budget left."""
        if request in self._arriving:
            return budget
        start, images = request.num_computed, request.images
        end = int(min(request.num_tokens, start + budget, *(x for x in request.checkpoints if x > start)))
        if images is not None and images.within(start, end):
            end = min(end, request.prompt_len)  # see `_images_apart`
            if image := images.around(end):
                # An image is never split. It waits for the next step, or overruns one with no other prompt.
                leads = not batch.requests or batch.requests[-1].status is Status.DECODING
                end, budget = image[1] if leads and image[0] == start else image[0], 0
        if end > start:
            batch.requests.append(request)
            batch.sequences.append(self._running[request])
            batch.starts.append(start)
            batch.counts.append(end - start)
        return max(budget - (end - start), 0)

    def _admit(self, batch: Batch, budget: float) -> None:
        """Start waiting requests while rows, memory and the `budget` of prompt tokens last."""
        # Similar prompts become adjacent, and each comes before its prefixes.
        arrived = [self._arrived[tokens] for tokens in sorted(self._arrived, reverse=True)]
        # Prefixes on the device go first, or those from the host would push them out before their use.
        if self._cache.host.nbytes:
            arrived.sort(
                key=lambda group: self._cache.is_on_host(group[0].prefix_key(), group[0].may_resume_at)
            )
        self._waiting.extend(arrived)
        self._num_arrived = 0
        self._arrived, self._resume_at, rows = {}, math.inf, self._free_rows()
        promised = self._cache.bytes_in_step(self.max_prefill)
        promised += sum(self._bytes_to_come(*each) for each in self._running.items())
        pending, deferred = prefixes.PendingPrefixes(self._arriving.found_on_device), list[Group]()
        for each in self._prefilling():
            pending.add(each)

        while budget and len(deferred) < rows and (request := self._next_waiting()):
            if pending.cover(request):
                deferred.append(self._waiting.popleft())
                continue
            sequence = self._cache.sequence_from(request.prefix_key(), request.may_resume_at)
            promised += self._bytes_to_come(request, sequence)
            room = self.max_bytes - self._cache.used_bytes - promised
            if room < 0 and self._running:
                sequence.free()
                rows = 0
                break
            if self._cache.host.nbytes:
                promised -= self._bytes_to_come(request, sequence)
                sequence = self._with_hosts_prefix(request, sequence)
                promised += self._bytes_to_come(request, sequence)
            group, each_fork = self._waiting.popleft(), self._bytes_to_come(request, None)
            size = min(len(group), rows, 1 + max(room, 0) // each_fork)
            if size < len(group):
                self._waiting.appendleft(group[size:])
            self._running[request], request.forks = sequence, group[1:size]
            request.status, request.num_computed = Status.PREFILLING, sequence.length
            request.prefilled_from = sequence.length
            queue = (waiting[0] for waiting in islice(self._waiting, MAX_ROWS))
            request.checkpoints = prefixes.checkpoint_lengths(self._cache, request, queue)
            for each in group[:size]:
                each.note_start()
            promised, rows = promised + (size - 1) * each_fork, rows - size
            pending.add(request)
            budget = self._add_prefill(batch, request, budget)

        self._waiting.extendleft(reversed(deferred))
        if rows <= 0:
            self._resume_at = self.running() * RESUME_SHARE

    def _with_hosts_prefix(self, request: Request, sequence: PagedSequence) -> PagedSequence:
        """The request's new `sequence`, or in its place one whose longer prefix is now on its way."""
        key, length = request.prefix_key(), sequence.length
        if not (nbytes := self._cache.bring_in(key, request.may_resume_at)):
            return sequence
        if self._overlaps_copies:
            self._arriving.add(request, nbytes, length)
        sequence.free()
        return self._cache.sequence_from(key, request.may_resume_at)

    def _next_waiting(self) -> Request | None:
        """The first request in the queue, once cancelled requests have been dropped from its group."""
        while self._waiting:
            if group := _unfinished(self._waiting.popleft()):
                self._waiting.appendleft(group)
                return group[0]
        return None

    def _free_rows(self) -> int:
        return self.max_rows - sum(1 + len(request.forks) for request in self._running)

    def _bytes_to_come(self, request: Request, sequence: PagedSequence | None) -> int:
        """Bytes for the rest of the prompt and `GROWTH` tokens. A fork (no `sequence`) also copies a page."""
        length = min(request.num_tokens + GROWTH, request.max_len - 1)
        missing = length - (request.num_tokens - PAGE_SIZE if sequence is None else sequence.length)
        return self._cache.bytes_to_grow(sequence, max(missing, 0))


def _unfinished(group: Group) -> Group:
    return [request for request in group if not request.finish_reason]


def _images_apart(batch: Batch) -> Batch:
    """Only the batch's chunks with images, if it has any.

    A drawn token may be an image's placeholder, which the model would count as part of an image.
    """
    chunks = [chunk for chunk, images in zip(zip(*batch, strict=True), batch.images(), strict=True) if images]
    if any(request.isolated for request, *_ in chunks):
        del chunks[1:]
    return Batch(*map(list, zip(*chunks, strict=True))) if chunks else batch
