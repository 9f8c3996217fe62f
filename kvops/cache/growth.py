"""The growth policy of a KVCache: which capacity to allocate for a given length.

With a sliding window the storage is a ring. `longest` is the most tokens that the ring must hold on top of
its window: the tokens of one append, or all the tokens since the length that `access.pin` pinned.
"""

from kvops.formats.descriptor import MAX_LENGTH, RING_GRANULE, Format, ring_slots
from kvops.formats.layout import round_up
from kvops.memory import virtual_memory
from kvops.memory.buffer import COPIED_HEADROOM, MAPPED_HEADROOM, SMALL_BYTES

FIRST_CAPACITY = 256
TIGHT_HEADROOM = 1 / 8  # of a copied buffer that may get no more tokens


def with_headroom(format: Format, tokens: int, copied_headroom: float = TIGHT_HEADROOM) -> int:
    """A capacity for `tokens`, with enough spare to amortize the next growth.

    A large buffer grows in place by mapping memory, which is cheap, so it gets little spare. Any other buffer
    grows by copying, and gets the fraction `copied_headroom`.
    """
    token_bytes = format.token_bytes
    large = format.window is None and tokens * token_bytes > SMALL_BYTES
    if large and (granule := virtual_memory.granule(format.device)):
        spare = max(tokens * MAPPED_HEADROOM, granule // token_bytes)
    else:
        spare = max(tokens * copied_headroom, min(FIRST_CAPACITY, SMALL_BYTES // token_bytes) - tokens)
    return min(tokens + int(spare), MAX_LENGTH)


def fitted(capacity: int, window: int | None, longest: int = 1) -> int:
    """`capacity` adjusted for a sliding window: rounded up to whole granules, and capped at the full ring."""
    if window is None:
        return capacity
    return min(round_up(capacity, RING_GRANULE), ring_slots(window, longest))


def grown(format: Format, length: int, longest: int, expected_length: int) -> int:
    """The capacity to grow to when `length` tokens no longer fit.

    Each copy costs host time in every layer, so up to `expected_length` the cache grows in larger steps.
    """
    ring = ring_slots(format.window)
    if length > ring:  # the next short append shrinks the ring again, so no headroom
        return fitted(length, format.window, longest)
    # A ring wraps only at its full size, so until then its capacity need not be whole granules.
    tight = min(max(with_headroom(format, length), fitted(1, format.window)), ring)
    generous = fitted(with_headroom(format, length, COPIED_HEADROOM), format.window)
    return max(tight, min(generous, expected_length))
