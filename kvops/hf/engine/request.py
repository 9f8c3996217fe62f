"""A request: one answer to one prompt, from when the prompt is read until the answer is reported."""

from __future__ import annotations

import enum
import time
from array import array
from typing import Literal

import torch
from transformers import LogitsProcessorList

from kvops.hf.engine.media import OtherMedia, PromptImages
from kvops.hf.engine.options import Options

FinishReason = Literal["stop", "length", "cancelled", "error"]
# Long RoPE gives a long text other keys from its first token on, so its prefixes are cached apart.
LONG_ROPE_SALT = 1 << 62


class Status(enum.Enum):
    """Where a request stands in the scheduler. `Request.finish_reason` says whether and why it has ended."""

    WAITING = enum.auto()  # it holds no pages: it is new, or was preempted
    PREFILLING = enum.auto()  # its tokens are computed in chunks
    DECODING = enum.auto()  # each step computes its last token


class Request:
    """Lengths include the prompt. For an encoder-decoder, they include the decoder's start token instead.

    Args:
        index, prompt_index: its place among all requests, and its prompt's among all prompts.
        tokens: what the decoder starts from: the prompt, or for an encoder-decoder the start token.
        max_len: the length at which it stops.
    """

    def __init__(
        self,
        index: int,
        prompt_index: int,
        prompt: array[int],
        tokens: array[int],
        max_len: int,
        options: Options,
    ) -> None:
        self.index, self.prompt_index, self.options = index, prompt_index, options
        self.id = f"req_{index}"  # the engine's key for it
        self.name = self.label = self.id  # what the caller knows it by, and what errors call its prompt
        self.prompt, self.prompt_len, self.max_len = prompt, len(tokens), max_len
        self.media: PromptImages | OtherMedia | None = None
        self.isolated = False  # whether its media must not share a pass with another request's
        self.tokens = tokens[:]  # those that have reached the host
        self.num_tokens = self.prompt_len  # also counts a token that is drawn but not yet delivered

        # The scheduler's state.
        self.status = Status.WAITING
        self.num_computed = 0  # tokens whose keys and values are in the cache
        self.prefilled_from = 0  # the length of the cached prefix from which it last started
        self.forks: Group = []  # requests with the same prompt, which fork from this one after its prefill
        self.checkpoints: set[int] = set()  # lengths at which to cache its recurrent state
        self.is_stale = False  # whether it has keys from before a change to the model, which nobody may reuse
        self.is_long = False  # whether its keys have long RoPE's frequencies for a long text
        self.restarts = 0  # of its prefill, for changes to the model

        # The sampler's state.
        self.rng_key = 0  # with the position, it decides each draw's random numbers
        self.min_len = options.min_len(self.prompt_len)  # before which it draws no end token
        self.padding = array("q")  # the ids that padded its row in `generate`, if those are penalized
        self.may_end = True  # False while its JSON is incomplete: an end token is then ordinary text
        self.processors: LogitsProcessorList | None = None  # transformers', built for its first token

        # Python code and a schema's matcher would have to see each token before the next is drawn.
        self.may_draft = not (options.by_processors or options.criteria or options.schema)

        # What it adds to `engine.stats`.
        self.num_cached = 0  # its prompt's tokens that were not computed for it
        self.num_drafted = self.num_accepted = self.preemptions = 0
        self.is_counted = False

        self.output_ids: list[int] = []
        self.logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.times: list[float] = []
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None
        self.created = time.perf_counter()
        self.started: float | None = None  # when it first left the queue

    @property
    def images(self) -> PromptImages | None:
        return self.media if isinstance(self.media, PromptImages) else None

    @property
    def mrope_shift(self) -> int:
        """What M-RoPE adds to the positions of tokens after the prompt."""
        return self.images.shift if self.images else 0

    def prefix_key(self) -> array[int]:
        """Its tokens as the prefix cache knows them: with images' digests in place of their placeholders."""
        key = self.tokens if self.images is None else self.images.keys + self.tokens[self.prompt_len :]
        return array("q", [key[0] ^ LONG_ROPE_SALT]) + key[1:] if self.is_long else key

    def first_logits_position(self) -> int:
        """The position from which on it needs logits. To draw a token, only its last token's are needed."""
        return self.num_tokens - 1

    def length_to_fit(self) -> int:
        """The tokens that memory must be able to hold for it. With no length given, only its prompt."""
        return self.prompt_len if self.options.open_ended else self.max_len - 1

    def rope_length(self) -> int:
        """The length by which stock would choose long RoPE's frequencies for its next pass."""
        return self.num_tokens

    def may_resume_at(self, length: int) -> bool:
        """Whether it can start from a cached prefix of that length, which must not end inside an image."""
        outside_images = self.images is None or self.images.around(length) is None
        return outside_images and length <= self.first_logits_position()

    def note_start(self) -> None:
        self.started = self.started or time.perf_counter()

    def fail(self, error: Exception) -> None:
        self.error, self.finish_reason = error, "error"

    def end_after_pass(self, error: Exception) -> None:
        """End a request whose pass failed even alone. With no length given, memory is its length limit."""
        if isinstance(error, torch.OutOfMemoryError) and self.options.open_ended and self.output_ids:
            self.finish_reason = "length"
        else:
            # The frames of this error, and of those that led to it, hold the pass's tensors and the pages.
            error.__cause__ = error.__context__ = None
            self.fail(error.with_traceback(None))


Group = list[Request]  # requests with equal tokens: the first is prefilled, and the others fork from it
