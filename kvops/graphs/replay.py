"""The protocol between `graphed` and a KV cache: all that each knows of the other.

A replay repeats a function's launches without its Python, so it skips the cache's host bookkeeping. While the
function runs, a cache therefore notes each *use*, such as an append of n tokens, in the current `Recording`.
It is handed those uses before and after every replay, to make room and to advance its lengths.
"""

from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import torch

Uses = list[Any]  # opaque to all but the cache that noted them


class Replayable(Protocol):
    """A cache as `graphed` sees it. A cache's `__replayable__()` returns one."""

    @property
    def device(self) -> torch.device | None:
        """The cache's device, or None if that is not known before the first append."""

    @property
    def anchor(self) -> object:
        """The object that owns the addresses in a graph. Replacing it invalidates the graph."""

    def variant(self) -> Hashable:
        """The part of the cache's state that decides which kernels launch. Each value gets its own graph."""

    def capturing(self) -> bool:
        """Whether a CUDA graph is being captured on the current stream of the cache's device."""

    def checkpoint(self) -> Any:
        """A record of the cache's present lengths, to pass to `roll_back`. No tensor is copied."""

    def roll_back(self, checkpoint: Any) -> None:
        """Undoes the appends since `checkpoint`, however far they got on the host and on the device."""

    def can_replay(self, uses: Uses) -> bool:
        """False if the function's Python has to run instead, to set something up or to raise an error."""

    def prepare_replay(self, uses: Uses) -> None:
        """Makes room for the tokens that a replay will append. If this raises, nothing is replayed."""

    def commit_replay(self, uses: Uses) -> None:
        """Updates the host's state to match the replay that was just queued."""


class Recording:
    """Collects the uses of each listed cache during one Python run of a graphed function."""

    def __init__(self, caches: Sequence[Replayable]) -> None:
        self.uses: dict[Replayable, Uses] = {cache: [] for cache in caches}
        self.scratch: dict[Any, Any] = {}


recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


def recorded_uses(cache: Replayable, kind: str) -> Uses | None:
    """The list in which `cache` notes its uses, or None outside a graphed function.

    Raises if the function's caches do not include this one. `kind` is the class name for that error.
    """
    current = recording.get()
    if current is not None and cache not in current.uses:
        raise RuntimeError(f"a graphed function used a {kind} that is not in its `caches`: list every one")
    return None if current is None else current.uses[cache]


def scratch() -> dict[Any, Any]:
    """A dict that lasts for one run of the current graphed function, so that layers can share a schedule."""
    current = recording.get()
    assert current is not None
    return current.scratch
