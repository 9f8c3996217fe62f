"""One answer to one prompt, from when it is read until it is handed out."""

from __future__ import annotations

import time
from array import array
from typing import Any


class Request:
    """Lengths include the prompt. For an encoder-decoder, they include the decoder's start token instead."""

    def __init__(
        self, index: int, prompt_index: int, prompt: array[int], start: array[int], limit: int
    ) -> None:
        self.index, self.prompt_index, self.prompt = index, prompt_index, prompt
        self.start, self.limit = len(start), limit  # lengths before its first token, and after its last
        self.tokens = start
        self.created = time.perf_counter()
        self.started: float | None = None  # when it first left the queue
        self.restart()

    def restart(self) -> None:
        self.tokens = self.tokens[: self.start]  # the tokens that have reached the host
        self.length = self.start  # also counts a token that is drawn but not yet delivered
        self.logprobs: list[float] = []
        self.times: list[float] = []
        self.processors: Any = None
        self.done = False

    def note_start(self) -> None:
        self.started = self.started or time.perf_counter()

    @property
    def name(self) -> str:
        return f"req_{self.index}"
