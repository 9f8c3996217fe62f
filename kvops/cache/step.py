"""What caches report to `graphed` while it runs or captures a step."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any


class StepRecord:
    """The size of each append to each of the caches that a step may use."""

    def __init__(self, caches: Sequence[Any]) -> None:
        self.appends: dict[Any, list[int]] = {cache: [] for cache in caches}

    def admit(self, cache: Any) -> None:
        if cache not in self.appends:
            raise RuntimeError(
                "a graphed function used a KVCache that is not in its `caches`: list every one"
            )


active_step: ContextVar[StepRecord | None] = ContextVar("active_step", default=None)
