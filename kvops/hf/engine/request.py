"""One answer to one prompt, from when it is read until it is reported as ended."""

from __future__ import annotations

import time
from array import array
from typing import Any, Literal

import torch

from kvops.hf.engine.media import OtherMedia, PromptImages
from kvops.hf.engine.options import Options

FinishReason = Literal["stop", "length", "cancelled", "error"]


class Request:
    """Lengths include the prompt. For an encoder-decoder, they include the decoder's start token instead."""

    options: Options  # the rows of a `generate` call have none: transformers chooses their tokens

    def __init__(self, index: int, place: int, prompt: array[int], start: array[int], limit: int) -> None:
        self.index, self.prompt_index, self.prompt = (
            index,
            place,
            prompt,
        )  # among all requests, and all prompts
        self.name = f"req_{index}"
        self.prompt_len, self.max_len = (
            len(start),
            limit,
        )  # lengths before its first token, and after its last
        self.tokens = start[:]  # those that have reached the host
        self.num_tokens = self.prompt_len  # also counts a token that is drawn but not yet delivered
        self.rng_key = 0  # the state of its random numbers
        self.min_len = 0  # before which it draws no end token
        self.may_end = True  # False while its JSON is incomplete: an end token is then ordinary text
        self.restarts = 0  # of its prompt, for changes to the model
        self.processors: Any = None
        self.media: PromptImages | OtherMedia | None = None
        self.isolated = False  # whether its media must not share a pass with another request's
        self.is_long = False  # whether its keys have long RoPE's frequencies

        self.output_ids: list[int] = []
        self.logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.times: list[float] = []
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None
        self.created = time.perf_counter()
        self.started: float | None = None  # when it first left the queue

    @property
    def prompt_ids(self) -> list[int]:
        return self.prompt.tolist()

    @property
    def images(self) -> PromptImages | None:
        return self.media if isinstance(self.media, PromptImages) else None

    def keys(self) -> array[int]:
        """Its tokens, as prefixes know them: with all else that their keys and values depend on."""
        keys = self.tokens if self.images is None else self.images.keys + self.tokens[self.prompt_len :]
        return array("q", [~keys[0]]) + keys[1:] if self.is_long else keys

    def rope_length(self) -> int:
        """The length by which stock would choose long RoPE's frequencies for its next pass."""
        return self.num_tokens

    def may_be_cut_at(self, length: int) -> bool:
        """Whether it could start from a prefix of that length."""
        return self.images is None or self.images.around(length) is None

    @property
    def shift(self) -> int:
        """What M-RoPE adds to the positions of tokens after the prompt."""
        return self.images.shift if self.images else 0

    def note_start(self) -> None:
        self.started = self.started or time.perf_counter()

    def fail(self, error: Exception) -> None:
        self.error, self.finish_reason = error, "error"

    def end_after_pass(self, error: Exception) -> None:
        """Its pass failed even alone. With no length given, running out of memory is its limit."""
        if isinstance(error, torch.OutOfMemoryError) and self.options.open_ended and self.output_ids:
            self.finish_reason = "length"
        else:
            self.fail(error.with_traceback(None))  # whose frames hold the pass's tensors


Group = list[Request]  # requests with equal tokens: the first is prefilled, and the others fork from it
