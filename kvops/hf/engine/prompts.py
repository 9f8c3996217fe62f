"""Reading prompts: each is checked, and becomes its requests."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import numpy as np

from kvops.hf.engine.options import Options
from kvops.hf.engine.request import Request
from kvops.hf.engine.sharing import refusal
from kvops.hf.model import facts
from kvops.ops.checks import integer
from kvops.paged.sequence import token_ids

MOST_NEW_TOKENS = 32768  # when neither the call nor the model has a limit
Numbered = Iterable[tuple[int, Any]]  # prompts, each with its place in the inputs


def numbered(inputs: Any, options: Options) -> Numbered:
    if isinstance(inputs, str | bytes | dict | set) or not isinstance(inputs, Iterable):
        raise TypeError(f"inputs is a {type(inputs).__name__}: expected lists of token ids")
    lengths = options.new_tokens
    if lengths is not None and isinstance(inputs, Sized) and len(lengths) != len(inputs):
        raise ValueError(
            f"max_new_tokens has {len(lengths)} entries: expected one for each of {len(inputs)} prompts"
        )
    return enumerate(inputs)


class Reader:
    """`name` gives the words that error messages use for the prompt at an index of the inputs."""

    def __init__(self, model: Any, options: Options, name: Callable[[int], str] | None = None) -> None:
        self._options, self._vocab = options, facts.vocabulary_size(model)
        self._position_limit = facts.position_limit(model)
        self._stated_length = facts.stated_length(model) or 0
        self.name = name or (lambda place: f"inputs[{place}] (req_{place * options.num_sequences})")
        start = options.config.decoder_start_token_id
        start = options.config.bos_token_id if start is None else start
        self._decoder_start = array("q", [start]) if model.config.is_encoder_decoder else None

    def read(self, prompts: Numbered) -> Iterator[list[Request]]:
        count, lengths, read = self._options.num_sequences, self._options.new_tokens, 0
        for read, (place, prompt) in enumerate(prompts, 1):
            if read * count > 1 and self._options.stateful:
                raise refusal(self._options.stateful[0])
            ids = self._ids(place, prompt)
            start = self._decoder_start or ids
            limit = self._limit(place, len(start))
            if max(limit - 1, len(ids)) > (self._position_limit or 2**31 - 1):
                raise ValueError(
                    f"{self.name(place)} has {len(ids)} tokens and may get {limit - len(start)} more, "
                    f"but the model has {self._position_limit or 2**31 - 1} positions"
                )
            yield [Request(place * count + i, place, ids, start, limit) for i in range(count)]
        if lengths is not None and read < len(lengths):
            raise ValueError(f"max_new_tokens has {len(lengths)} entries, but there were {read} prompts")

    def _ids(self, place: int, prompt: Any) -> array[int]:
        try:
            ids = token_ids(prompt)[:]
        except TypeError as error:
            raise TypeError(f"{self.name(place)}: {error}") from None
        if not ids:
            raise ValueError(f"{self.name(place)} is empty: expected at least one token")
        for token in (np.min(ids), np.max(ids)):
            if not 0 <= token < self._vocab:
                raise ValueError(
                    f"{self.name(place)} has the token id {token}: expected 0 to {self._vocab - 1}"
                )
        return ids

    def _limit(self, place: int, start: int) -> int:
        """The length at which the prompt's requests stop, including their first `start` tokens."""
        config, lengths = self._options.config, self._options.new_tokens
        if lengths is not None:
            if place >= len(lengths):
                raise ValueError(
                    f"max_new_tokens has {len(lengths)} entries, and none for {self.name(place)}"
                )
            return start + integer(f"max_new_tokens[{place}]", lengths[place], 1)
        if config.max_new_tokens is not None:
            return start + config.max_new_tokens
        if self._options.open_ended:
            past_the_limit = start + (1 if self._position_limit else MOST_NEW_TOKENS)
            return self._stated_length if self._stated_length > start else past_the_limit
        limit = config.max_length
        if limit <= start:
            raise ValueError(
                f"{self.name(place)} has {start} tokens, and max_length is {limit}: set max_new_tokens"
            )
        return limit
