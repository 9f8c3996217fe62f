"""Prefix caching: which parts of requests' texts are cached for others, and which requests wait for them."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import takewhile

import numpy as np

from kvops.formats.pages import PAGE_SIZE
from kvops.hf.engine.request import Request
from kvops.paged.engine_cache import EngineCache
from kvops.paged.sequence import PagedSequence

MAX_CHECKPOINTS = 4  # of recurrent state, in one prompt. Each costs a step, and a thousand tokens' memory


def remember_chunk(cache: EngineCache, request: Request, sequence: PagedSequence, start: int) -> None:
    """Cache a prompt's whole pages after the chunk from `start` has run, with any checkpoint that is due.

    A prefix is also cached to the exact end of each image, since prompts with the same image seldom agree
    up to the end of its last page.
    """
    key, length = request.prefix_key(), sequence.length
    sequence.remember(key[:length])
    if length in request.checkpoints:
        cache.remember_exactly(sequence, key[:length])
    if request.images and not cache.is_recurrent:
        for _, stop in request.images.within(start, length):
            cache.remember_exactly(sequence, key[:stop])


def remember_answer(cache: EngineCache, request: Request, sequence: PagedSequence) -> None:
    """Cache a finished request's prompt and answer, for a chat's next turn.

    The last token is left out, with any drafts after it, even if a pass that ran ahead has computed them.
    """
    length = min(sequence.length, len(request.tokens) - 1)
    if cache.is_recurrent:
        cache.remember_exactly(sequence, request.prefix_key()[: max(length, cache.settled(sequence))])
    else:
        sequence.remember(request.prefix_key()[:length])


def remember_computed(cache: EngineCache, request: Request, sequence: PagedSequence) -> None:
    """Cache all that a request has computed, to its last token, for it to go on from."""
    length = min(sequence.length, len(request.tokens))
    if cache.settled(sequence) <= length:
        cache.remember_exactly(sequence, request.prefix_key()[:length])


def checkpoint_lengths(cache: EngineCache, request: Request, queue: Iterable[Request]) -> set[int]:
    """Lengths at which to checkpoint recurrent state: the last boundary before two prompts diverge.

    The other prompts are those in the prefix cache, and those in the `queue`.
    """
    if not cache.is_recurrent:
        return set()
    key, computed = request.prefix_key(), request.num_computed

    def boundary(shared: int) -> int:
        """The last end of a page, or edge of an image, within the first `shared` tokens."""
        length = min(shared, request.num_tokens - 1) // PAGE_SIZE * PAGE_SIZE
        image = request.images and request.images.around(length)
        return image[image[1] < request.num_tokens] if image else length

    # The queue is sorted, so each prompt in it has no more in common than the one before.
    later = (boundary(common_length(key, other.prefix_key())) for other in queue)
    lengths = Counter(takewhile(lambda length: length > computed, later))
    lengths[boundary(cache.remembered_length(key))] += 1
    return {length for length, _ in lengths.most_common(MAX_CHECKPOINTS) if length > computed}


def common_length(a: array[int], b: array[int]) -> int:
    """How many tokens the two texts have in common at their start."""
    length = min(len(a), len(b))
    differing = np.flatnonzero(np.asarray(a)[:length] != np.asarray(b)[:length])
    return int(differing[0]) if len(differing) else length


class PendingPrefixes:
    """The prefixes that running prefills will have computed once their next page is full.

    A prompt that starts with one of them waits, so that it can reuse the page instead of computing it too.
    A request whose prefix is on its way from the host counts only the tokens that it `found_on_device`.
    """

    def __init__(self, found_on_device: Mapping[Request, int]) -> None:
        self._prefixes: dict[int, set[bytes]] = {}  # by their lengths
        self._found_on_device = found_on_device

    def add(self, request: Request) -> None:
        end = (self._found_on_device.get(request, request.num_computed) // PAGE_SIZE + 1) * PAGE_SIZE
        if end <= len(request.tokens):
            self._prefixes.setdefault(end, set()).add(request.prefix_key()[:end].tobytes())

    def cover(self, request: Request) -> bool:
        """Whether the request's prompt begins with one of the pending prefixes."""
        key = request.prefix_key()
        return any(key[:end].tobytes() in prefixes for end, prefixes in self._prefixes.items())
