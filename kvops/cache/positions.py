"""Which positions a KVCache holds. Pure arithmetic: no tensors."""

from collections.abc import Sequence

from kvops.formats.codec import CENTER_RUN
from kvops.formats.descriptor import ROLLBACK
from kvops.formats.layout import round_up


class Positions:
    """The host's copy of a KVCache's length, and which positions its sliding window has evicted.

    It mirrors the length in the descriptor, so that the host never waits for the device.
    """

    def __init__(self, window: int | None) -> None:
        self.window = window
        self.length = 0
        self.last_tokens = 0  # of the last append
        self.pinned: int | None = None  # a length that a window must stay able to return to
        self.evicted = 0  # a floor for `oldest`, so that truncating or growing brings no evicted token back

    def oldest(self, capacity: int) -> int:
        """The first position that the cache still holds, in a ring of `capacity` slots.

        A ring is rounded up in size, so it may have a few older tokens. Those are reported as evicted too, so
        that no caller comes to rely on them.
        """
        if self.window is None:
            return 0
        back_to = self.length - max(ROLLBACK, self.last_tokens)
        back_to = back_to if self.pinned is None else min(back_to, self.pinned)
        return max(self.evicted, back_to - self.window, self.overwritten(capacity))

    def overwritten(self, capacity: int) -> int:
        """The position before which the ring has overwritten each token, or the center of the token's run."""
        return round_up(self.length - capacity, CENTER_RUN)

    def visible_from(self, queries: int) -> int:
        """The first position that the last `queries` tokens see."""
        return 0 if self.window is None else min(max(self.length - queries - self.window + 1, 0), self.length)

    def advance(self, appends: Sequence[int], capacity: int) -> None:
        """Count `appends`, a list of token counts, as done."""
        self.evicted = self.oldest(capacity)
        self.length += sum(appends)
        self.last_tokens = appends[-1]

    def truncate(self, length: int, capacity: int) -> None:
        """Go back to `length`. Raises if the window at that length needs evicted tokens."""
        if length > self.length:
            raise ValueError(f"length is {length}: expected at most the cache's {self.length}")
        oldest = self.oldest(capacity)
        if length and oldest and length - (self.window or 0) < oldest:
            raise RuntimeError(
                f"truncating to {length} needs tokens that the window has evicted: "
                f"expected 0, or at least {oldest + (self.window or 0)}"
            )
        pinned = None if self.pinned is None else min(self.pinned, length)
        self.length, self.evicted, self.pinned = length, oldest if length else 0, pinned
