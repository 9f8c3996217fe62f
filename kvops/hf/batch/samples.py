"""One answer to one prompt, from when it is read until it is handed out."""

from __future__ import annotations

import time
from array import array
from typing import Any


class Sample:
    """Lengths count the prompt too. With an encoder, they count the decoder's first token in its place."""

    def __init__(
        self, index: int, prompt_index: int, prompt: array[int], start: array[int], limit: int
    ) -> None:
        self.index, self.prompt_index, self.prompt = index, prompt_index, prompt
        self.start, self.limit = len(start), limit  # lengths before its first token, and after its last
        self.tokens = start
        self.created = time.perf_counter()
        self.restart()

    def restart(self) -> None:
        self.tokens = self.tokens[: self.start]  # those that the host knows
        self.length = self.start  # with one that is still on its way from the device
        self.logprobs: list[float] = []
        self.times: list[float] = []
        self.processors: Any = None
        self.done = False

    @property
    def name(self) -> str:
        return f"req_{self.index}"
