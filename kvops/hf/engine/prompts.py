"""Reading prompts: each is checked, and becomes its requests."""

from __future__ import annotations

import functools
import inspect
import warnings
from array import array
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from kvops import splitmix
from kvops.hf.engine.media import ImageReader, OtherMedia, PromptImages, is_media
from kvops.hf.engine.options import Options
from kvops.hf.engine.request import Group, Request
from kvops.hf.engine.sharing import refusal
from kvops.hf.model import facts, internals, ranks
from kvops.hf.model.marks import IdentitySet
from kvops.paged.sequence import token_ids

MAX_NEW_TOKENS = 32768  # when neither the call nor the model has a limit
NOT_MEDIA = {"labels", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep", internals.CACHE_KEY}


class PromptReader:
    """`seed_offset` is added to the seed that requests share, whether it was given or is drawn."""

    def __init__(self, model: Any, options: Options, seed_offset: int) -> None:
        self.draws_by_place = False  # if so, no prompt's number of sequences changes another's draws
        self._model, self._options, self._vocab = model, options, facts.vocabulary_size(model)
        self._seed_offset = seed_offset
        self._state: Any = None  # from which each request's stream follows, by its index
        if options.config.do_sample:
            self._shared_state()
        self._position_limit = facts.position_limit(model)
        self._stated_length = facts.stated_length(model) or 0
        self._warns_past = self._stated_length  # 0 once it has warned
        self._has_encoder = model.config.is_encoder_decoder
        self._of_length = functools.lru_cache(4096)(lambda n: options.with_own({"max_new_tokens": n}))
        self._images = ImageReader(model)
        self._input_names = (
            set() if self._has_encoder else inspect.signature(model.forward).parameters.keys() - NOT_MEDIA
        )
        self._surplus = 0  # requests beyond the default number for each prompt
        self._used = IdentitySet()  # the callbacks that may keep state

    def index(self, place: int) -> int:
        """That of the first request of the prompt at this place, if it is read next."""
        return place * self._options.num_sequences + self._surplus

    def prompts_of(self, inputs: Any) -> Iterable[Any]:
        """`inputs` is a collection of prompts, or a tokenizer's batch, whose rows keep their masks."""
        if isinstance(inputs, Mapping) and "input_ids" in inputs:
            return self._rows_of(facts.without_empty_media(self._model, inputs))
        if isinstance(inputs, str | bytes | set | Mapping) or not isinstance(inputs, Iterable):
            raise TypeError(f"inputs is a {type(inputs).__name__}: expected a list of prompts")
        if getattr(inputs, "ndim", None) == 2:
            self._refuse_padding(inputs)
        return inputs

    def _rows_of(self, batch: Mapping[str, Any]) -> list[dict[str, Any]]:
        ids, mask = batch["input_ids"], batch.get("attention_mask")
        if others := sorted(batch.keys() - {"input_ids", "attention_mask"}):
            raise TypeError(
                f"inputs is one batch with {', '.join(others)}: expected a mapping for each prompt"
            )
        if mask is None:
            self._refuse_padding(ids)
        elif len(mask) != len(ids):
            raise ValueError(f"attention_mask has {len(mask)} rows: expected {len(ids)}, as input_ids")
        return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]

    def _refuse_padding(self, ids: Any) -> None:
        """For a batch with no mask. Where no pad token is known, people pad with an end token."""
        owners = self._options.tokenizer, self._options.config, facts.text_config(self._model)
        known: set[Any] = {getattr(x, "pad_token_id", None) for x in owners} - {None}
        pads = known or self._options.end_tokens
        for place, row in enumerate(ids.tolist() if hasattr(ids, "tolist") else ids):
            if isinstance(row, list) and (found := pads.intersection(row[:1] + row[-1:])):
                raise ValueError(
                    f"inputs[{place}] begins or ends with the padding token {min(found)}. Pass the "
                    "tokenizer's whole batch with its mask, or if that token is text, a list of lists"
                )

    def read(self, place: int, prompt: Any, name: str, own: Mapping[str, Any]) -> Group:
        """It has no effect on other requests until `accept`. Errors call the prompt `name`."""
        try:
            ids, media, own = self._unpack(prompt, own)
            options = self._options_with(own)
        except (TypeError, ValueError) as error:
            raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{name}: {error}") from None
        if not ids:
            raise ValueError(f"{name} is empty: expected at least one token")
        words = np.asarray(ids)
        if media is not None:  # a placeholder needs no embedding
            words = np.where(words == getattr(self._model.config, "image_token_id", 0), 0, words)
        for token in (words.min(), words.max()):
            if not 0 <= token < self._vocab:
                raise ValueError(f"{name} has the token id {token}: expected 0 to {self._vocab - 1}")
        for callback in options.stateful:
            if options.num_sequences > 1 or callback in self._used:
                raise refusal(callback)

        start = self._decoder_start(options, name) if self._has_encoder else ids
        limit, most = self._limit(options, len(start), name), self._position_limit or 2**31 - 1
        if max(limit - 1, len(ids)) > most:
            raise ValueError(
                f"{name} has {len(ids)} tokens and may get {limit - len(start)} more, "
                f"but the model has {most} positions"
            )
        if self._warns_past and max(limit - 1, len(ids)) > self._warns_past:
            stated, self._warns_past = self._warns_past, 0
            warnings.warn(f"a text may grow past the {stated} positions that the model has", stacklevel=2)
        first, count = self.index(place), options.num_sequences
        streams = [0] * count
        if options.config.do_sample and own.get("seed") is None:
            streams = self._streams(place, count)
        elif options.config.do_sample:
            streams = splitmix.nth(splitmix.nth(options.seed, 1), range(count)).tolist()
        group = [Request(first + i, place, ids, start, limit) for i in range(count)]
        for request, stream in zip(group, streams, strict=True):
            request.options, request.rng_key, request.media = options, stream, media
            request.isolated = isinstance(media, PromptImages) and media.family.encodes_jointly
            request.min_len = options.least_length(request.prompt_len)
        return group

    def read_context(self, place: int, prompt: Any, name: str) -> Request:
        """A prompt that draws nothing, and so has no options of its own."""
        if isinstance(prompt, Mapping) and (
            unknown := prompt.keys() - self._input_names - {"input_ids", "attention_mask"}
        ):
            raise ValueError(
                f"{name} has {', '.join(sorted(map(str, unknown)))}: expected only the model's inputs"
            )
        return self.read(place, prompt, name, {"max_new_tokens": 1})[0]

    def accept(self, group: Group) -> Group:
        """The group that was read last will run."""
        self._surplus += len(group) - self._options.num_sequences
        for callback in group[0].options.stateful:
            self._used.add(callback)
        return group

    def _options_with(self, own: Mapping[str, Any]) -> Options:
        """Requests that differ only in their lengths may be millions, so they share their options."""
        if len(own) == 1 and type(length := own.get("max_new_tokens")) is int:
            return self._of_length(length)
        return self._options.with_own(own) if own else self._options

    def _streams(self, place: int, count: int) -> list[int]:
        state, usual = self._shared_state(), self._options.num_sequences
        first = place * usual if self.draws_by_place else self.index(place)
        if self.draws_by_place and count > usual:  # it would run into the next prompt's
            state, first = splitmix.nth(state, 2**63 + place), 0
        return splitmix.nth(state, range(first, first + count)).tolist()

    def _shared_state(self) -> Any:
        """It is made on demand, so that a greedy job leaves torch's generator as it is."""
        if self._state is None:
            seed = (
                int(torch.randint(2**62, (), device="cpu"))
                if self._options.seed is None
                else self._options.seed
            )
            self._state = splitmix.nth(ranks.least_of(self._model, (seed + self._seed_offset) % 2**63), 1)
        return self._state

    def _unpack(self, prompt: Any, own: Mapping[str, Any]) -> tuple[array[int], Any, Mapping[str, Any]]:
        """Its tokens, its media and its options. A mapping's come before `own`."""
        if not isinstance(prompt, Mapping):
            return token_ids(prompt)[:], None, own
        if "input_ids" not in (own := {**own, **facts.without_empty_media(self._model, prompt)}):
            raise ValueError('it is a mapping with no "input_ids"')
        ids, mask = token_ids(_one_row(own.pop("input_ids")))[:], own.pop("attention_mask", None)
        inputs = self._take_media(own)
        by_token: dict[str, Any] = {name: x.flatten() for name, x in internals.per_token(inputs).items()}
        real = np.ones(len(ids), bool) if mask is None else np.array(token_ids(_one_row(mask)), bool)
        for name, x in {"attention_mask": real, **by_token}.items():
            if len(x) != len(ids):
                raise ValueError(f"{name} has {len(x)} entries: expected {len(ids)}, as input_ids")
        ids = array("q", np.array(ids)[real].tobytes())
        inputs |= {name: x[real][None] for name, x in by_token.items()}
        return ids, self._media(ids, inputs) if inputs and ids else None, own

    def _take_media(self, own: dict[str, Any]) -> dict[str, torch.Tensor]:
        """Moves out all that the model's forward takes, if any of it is an image, a video or audio."""
        given = {name: own[name] for name in own.keys() & self._input_names}
        if not any(is_media(name) and x is not None for name, x in given.items()):
            given = {name: x for name, x in given.items() if x is None}
        inputs: dict[str, torch.Tensor] = {}
        for name, x in given.items():
            del own[name]
            try:
                inputs |= {} if x is None else {name: torch.as_tensor(x)}
            except (TypeError, ValueError, RuntimeError) as error:
                raise TypeError(f"{name} is not a tensor, as a processor returns it: {error}") from None
        return inputs

    def _media(self, ids: array[int], inputs: dict[str, torch.Tensor]) -> PromptImages | OtherMedia:
        if (rows := self._images.read(torch.from_numpy(np.array(ids))[None], inputs)) and rows[0]:
            assert self._images.family is not None
            return PromptImages(self._model, self._images.family, ids, rows[0])
        return OtherMedia({name: x.detach().clone() for name, x in inputs.items()})

    def _decoder_start(self, options: Options, name: str) -> array[int]:
        start, width = options.config.decoder_start_token_id, facts.logits_width(self._model)
        if (start := options.config.bos_token_id if start is None else start) not in range(width):
            raise ValueError(f"{name}: decoder_start_token_id is {start!r}: expected 0 to {width - 1}")
        return array("q", [int(start)])

    def _limit(self, options: Options, start: int, name: str) -> int:
        """The length at which the prompt's requests stop, including their first `start` tokens."""
        if options.config.max_new_tokens is not None:
            return start + options.config.max_new_tokens
        if options.open_ended:
            past_the_limit = start + (1 if self._position_limit else MAX_NEW_TOKENS)
            return self._stated_length if self._stated_length > start else past_the_limit
        if (limit := options.config.max_length) <= start:
            raise ValueError(f"{name} has {start} tokens, and max_length is {limit}: set max_new_tokens")
        return limit


def _one_row(values: Any) -> Any:
    """A tokenizer may give one prompt a batch axis."""
    listed = values.tolist() if hasattr(values, "tolist") else values
    return (
        listed[0] if isinstance(listed, list) and len(listed) == 1 and isinstance(listed[0], list) else listed
    )
