"""Which parts of requests' texts are remembered for others, and which requests wait for them."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import takewhile

import numpy as np

from kvops.formats.pages import PAGE_SIZE
from kvops.hf.engine.request import Request
from kvops.paged.engine_cache import EngineCache
from kvops.paged.sequence import PagedSequence

MAX_CHECKPOINTS = 4  # of recurrent state, in one prompt. Each costs a step, and a thousand tokens' memory


def remember_chunk(
    cache: EngineCache, request: Request, sequence: PagedSequence, start: int, checkpoints: Collection[int]
) -> None:
    """After a chunk of its prompt. Prompts with one image seldom agree up to the end of its last page."""
    keys, length = request.keys(), sequence.length
    sequence.remember(keys[:length])
    if length in checkpoints:
        cache.remember_exactly(sequence, keys[:length])
    if request.images and not cache.is_recurrent:
        for _, stop in request.images.within(start, length):
            cache.remember_exactly(sequence, keys[:stop])


def remember_answer(cache: EngineCache, request: Request, sequence: PagedSequence) -> None:
    """A pass that ran ahead has computed its last token too. A recurrent state cannot leave that out."""
    if cache.is_recurrent:
        cache.remember_exactly(sequence, request.keys()[: sequence.length])
    else:
        sequence.remember(request.keys()[: min(sequence.length, len(request.tokens) - 1)])


def checkpoint_lengths(
    cache: EngineCache, request: Request, computed: int, queue: Iterable[Request]
) -> set[int]:
    """The last edges of pages or images before its prompt parts from earlier ones, and from the `queue`'s."""
    if not cache.is_recurrent:
        return set()
    keys = request.keys()

    def edge(shared: int) -> int:
        length = min(shared, request.num_tokens - 1) // PAGE_SIZE * PAGE_SIZE
        image = request.images and request.images.around(length)
        return image[image[1] < request.num_tokens] if image else length

    # The queue is sorted, so each prompt in it has no more in common than the one before.
    later = (edge(_common_length(keys, other.keys())) for other in queue)
    lengths = Counter(takewhile(lambda length: length > computed, later))
    lengths[edge(cache.remembered_length(keys))] += 1
    return {length for length, _ in lengths.most_common(MAX_CHECKPOINTS) if length > computed}


def _common_length(a: array[int], b: array[int]) -> int:
    length = min(len(a), len(b))
    differing = np.flatnonzero(np.asarray(a)[:length] != np.asarray(b)[:length])
    return int(differing[0]) if len(differing) else length


class PendingPrefixes:
    """The prefixes that running prefills will have computed once their next page is full.

    A prompt that starts with one of them waits, so that it can reuse the page instead of computing it too.
    """

    def __init__(self) -> None:
        self._prefixes: dict[int, set[bytes]] = {}  # by their lengths

    def add(self, request: Request, computed: int) -> None:
        end = (computed // PAGE_SIZE + 1) * PAGE_SIZE
        if end <= len(request.tokens):
            self._prefixes.setdefault(end, set()).add(request.keys()[:end].tobytes())

    def cover(self, request: Request) -> bool:
        keys = request.keys()
        return any(keys[:end].tobytes() in prefixes for end, prefixes in self._prefixes.items())
