"""All that `graphed` and a cache know of each other.

A replay repeats a function's launches without its Python. So a cache notes each use in the `Recording`
while the function runs, and is handed those notes back around every replay to do the host's part.
"""

from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import torch

Uses = list[Any]  # only the cache that noted them knows what they mean


class Replayable(Protocol):
    """What a cache's `__replayable__()` returns."""

    @property
    def device(self) -> torch.device | None:
        """None while the cache has not chosen one."""

    @property
    def anchor(self) -> object:
        """The object that owns the addresses in a graph. A graph is valid while the cache has this one."""

    def variant(self) -> Hashable:
        """The state that launches depend on: each value has a graph of its own."""

    def capturing(self) -> bool: ...

    def checkpoint(self) -> Any: ...

    def roll_back(self, checkpoint: Any) -> None:
        """Take back the appends since, however much of them has run on the host and on the device."""

    def can_replay(self, uses: Uses) -> bool:
        """False if the function has to run, to set something up or to raise."""

    def prepare_replay(self, uses: Uses) -> None:
        """Make room. If this raises, nothing is replayed."""

    def commit_replay(self, uses: Uses) -> None:
        """Update the host's state to match the replay that was just queued."""


class Recording:
    """The uses of each cache that a graphed function may touch."""

    def __init__(self, caches: Sequence[Replayable]) -> None:
        self.uses: dict[Replayable, Uses] = {cache: [] for cache in caches}
        self.scratch: dict[Any, Any] = {}


recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


def recorded_uses(cache: Replayable, kind: str) -> Uses | None:
    """The list to note a use of `cache` in, or None outside a graphed function."""
    current = recording.get()
    if current is not None and cache not in current.uses:
        raise RuntimeError(f"a graphed function used a {kind} that is not in its `caches`: list every one")
    return None if current is None else current.uses[cache]


def scratch() -> dict[Any, Any]:
    """A dict that lasts for one run of a graphed function, where its uses of a cache can share work."""
    current = recording.get()
    assert current is not None
    return current.scratch
