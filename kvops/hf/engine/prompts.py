"""Reading prompts: each is checked, copied, and turned into its requests."""

from __future__ import annotations

import inspect
import warnings
from array import array
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from kvops import splitmix
from kvops.hf.engine.media import ImageReader, OtherMedia, PromptImages, is_media
from kvops.hf.engine.options import Options
from kvops.hf.engine.request import Group, Request
from kvops.hf.engine.resolver import OptionsResolver
from kvops.hf.engine.sharing import refusal
from kvops.hf.model import facts, internals, ranks
from kvops.hf.model.marks import IdentitySet
from kvops.paged.sequence import token_ids

MAX_NEW_TOKENS = 32768  # when neither the call nor the model has a limit
NOT_MEDIA = {"labels", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep", internals.CACHE_KEY}
TEXT_INPUTS = {"input_ids", "attention_mask"}


class PromptReader:
    """Turns an engine's prompts into numbered requests, each with its options and its random key.

    Args:
        seed_offset: is added to the seed that requests share, whether that was given or is drawn.
        resumable: if so, prompts may be skipped, and no prompt's number of sequences changes another's draws.
    """

    def __init__(
        self, model: PreTrainedModel, resolver: OptionsResolver, seed_offset: int, resumable: bool
    ) -> None:
        self._model, self._resolver, self._defaults = model, resolver, resolver.defaults
        self._seed_offset, self._resumable = seed_offset, resumable
        self._root_key = self._draw_root_key() if self._defaults.config.do_sample else None
        self._vocab, self._position_limit = facts.vocabulary_size(model), facts.position_limit(model)
        self._stated_length, self._has_warned = facts.stated_length(model) or 0, False
        self._has_encoder, self._images = model.config.is_encoder_decoder, ImageReader(model)
        parameters = {} if self._has_encoder else inspect.signature(model.forward).parameters
        self.media_names = parameters.keys() - NOT_MEDIA  # the model's inputs that a prompt may bring
        self._surplus = 0  # requests so far beyond the default number for each prompt
        self._used = IdentitySet()  # the callbacks that may keep state, and already serve a request

    def next_index(self, prompt_index: int) -> int:
        """The index of that prompt's first request, if the prompt is read next."""
        return prompt_index * self._defaults.num_sequences + self._surplus

    def prompts_of(self, inputs: Any) -> Iterable[Any]:
        """The prompts in `inputs`: a collection of them, or a tokenizer's batch, with its rows' masks."""
        if not (isinstance(inputs, Mapping) and "input_ids" in inputs):
            if isinstance(inputs, str | bytes | set | Mapping) or not isinstance(inputs, Iterable):
                raise TypeError(f"inputs is a {type(inputs).__name__}: expected a list of prompts")
            self._refuse_padding(inputs if getattr(inputs, "ndim", None) == 2 else [])
            return inputs
        batch = facts.without_empty_media(self._model, inputs)
        if others := ", ".join(sorted(batch.keys() - TEXT_INPUTS)):
            raise TypeError(f"inputs is one batch with {others}: expected a mapping for each prompt")
        ids, mask = batch["input_ids"], batch.get("attention_mask")
        if mask is None:
            self._refuse_padding(ids)
            return [{"input_ids": row} for row in ids]
        if len(mask) != len(ids):
            raise ValueError(f"attention_mask has {len(mask)} rows: expected {len(ids)}, as input_ids")
        return [{"input_ids": row, "attention_mask": real} for row, real in zip(ids, mask, strict=True)]

    def read(self, prompt_index: int, prompt: Any, label: str, own: Mapping[str, Any]) -> Group:
        """The prompt's requests, with its `own` options. Errors call the prompt `label`.

        Nothing changes for later prompts until the group is passed to `accept`.
        """
        try:
            ids, media, own = self._unpack(prompt, own)
            options = self._resolver.for_request(own)
        except (TypeError, ValueError) as error:
            raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{label}: {error}") from None
        self._check_ids(ids, label, has_media=media is not None)
        for callback in options.stateful:
            if options.num_sequences > 1 or callback in self._used:
                raise refusal(callback)
        tokens = self._decoder_start(options, label) if self._has_encoder else ids
        max_len = self._max_len(options, len(tokens), label)
        self._check_positions(
            max(max_len - 1, len(ids)),
            f"{label} has {len(ids)} tokens and may get {max_len - len(tokens)} more",
        )

        keys = self._rng_keys(prompt_index, options, has_own_seed=own.get("seed") is not None)
        first = self.next_index(prompt_index)
        group = [Request(first + i, prompt_index, ids, tokens, max_len, options) for i in range(len(keys))]
        for request, key in zip(group, keys, strict=True):
            request.label, request.rng_key, request.media = label, key, media
            request.isolated = isinstance(media, PromptImages) and media.family.encodes_jointly
        return group

    def accept(self, group: Group) -> Group:
        """Record that the group which was read last will run."""
        self._surplus += len(group) - self._defaults.num_sequences
        for callback in group[0].options.stateful:
            self._used.add(callback)
        return group

    def _refuse_padding(self, ids: Any) -> None:
        """Raise if a batch of `ids` with no mask looks padded. With no pad token, end tokens count as one."""
        owners = self._resolver.tokenizer, self._defaults.config, facts.text_config(self._model)
        known: set[Any] = {getattr(x, "pad_token_id", None) for x in owners} - {None}
        pads = known or self._defaults.end_tokens
        for i, row in enumerate(_as_list(ids)):
            if isinstance(row, list) and (found := pads.intersection(row[:1] + row[-1:])):
                raise ValueError(
                    f"inputs[{i}] begins or ends with the padding token {min(found)}. Pass the "
                    "tokenizer's whole batch with its mask, or if that token is text, a list of lists"
                )

    def _check_ids(self, ids: array[int], label: str, *, has_media: bool) -> None:
        if not ids:
            raise ValueError(f"{label} is empty: expected at least one token")
        embedded = np.asarray(ids)
        if has_media:  # an image's placeholder needs no embedding
            embedded = np.where(embedded == getattr(self._model.config, "image_token_id", 0), 0, embedded)
        for token in (embedded.min(), embedded.max()):
            if not 0 <= token < self._vocab:
                raise ValueError(f"{label} has the token id {token}: expected 0 to {self._vocab - 1}")

    def _check_positions(self, needed: int, description: str) -> None:
        """Refuse a text that overruns a table of positions. With RoPE it runs, and gets stock's warning."""
        if needed > (limit := self._position_limit or 2**31 - 1):
            raise ValueError(f"{description}, but the model has {limit} positions")
        if 0 < self._stated_length < needed and not self._has_warned:
            self._has_warned = True
            message = f"a text may grow past the {self._stated_length} positions that the model has"
            warnings.warn(message, stacklevel=2)

    def _rng_keys(self, prompt_index: int, options: Options, *, has_own_seed: bool) -> list[int]:
        """The sampler's random key for each of the prompt's sequences."""
        count, usual = options.num_sequences, self._defaults.num_sequences
        if not options.config.do_sample:
            return [0] * count
        if has_own_seed:
            return splitmix.nth(splitmix.nth(options.seed, 1), range(count)).tolist()
        root = self._root_key = self._draw_root_key() if self._root_key is None else self._root_key
        first = prompt_index * usual if self._resumable else self.next_index(prompt_index)
        if self._resumable and count > usual:  # its keys would run into the next prompt's
            root, first = splitmix.nth(root, 2**63 + prompt_index), 0
        return splitmix.nth(root, range(first, first + count)).tolist()

    def _draw_root_key(self) -> Any:
        """The key from which requests' keys follow. A greedy job draws none from torch's generator."""
        seed = self._defaults.seed
        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        return splitmix.nth(ranks.min_over_ranks(self._model, (seed + self._seed_offset) % 2**63), 1)

    def _unpack(self, prompt: Any, own: Mapping[str, Any]) -> tuple[array[int], Any, Mapping[str, Any]]:
        """A prompt's tokens less padding, its media, and its options, of which a mapping's override `own`."""
        if not isinstance(prompt, Mapping):
            return token_ids(prompt)[:], None, own
        if "input_ids" not in (own := {**own, **facts.without_empty_media(self._model, prompt)}):
            raise ValueError('it is a mapping with no "input_ids"')
        ids, mask = token_ids(_one_row(own.pop("input_ids"))), own.pop("attention_mask", None)
        inputs = self._pop_media(own)
        by_token: dict[str, Any] = {name: x.flatten() for name, x in internals.per_token(inputs).items()}
        real = np.ones(len(ids), bool) if mask is None else np.array(token_ids(_one_row(mask)), bool)
        for name, x in {"attention_mask": real, **by_token}.items():
            if len(x) != len(ids):
                raise ValueError(f"{name} has {len(x)} entries: expected {len(ids)}, as input_ids")
        ids = array("q", np.array(ids)[real].tobytes())
        inputs |= {name: x[real][None] for name, x in by_token.items()}
        return ids, self._media(ids, inputs) if inputs and ids else None, own

    def _pop_media(self, entries: dict[str, Any]) -> dict[str, torch.Tensor]:
        """Take the model's inputs out of a prompt's `entries`, if any is an image, a video or audio."""
        names = entries.keys() & self.media_names
        has_media = any(is_media(name) and entries[name] is not None for name in names)
        inputs: dict[str, torch.Tensor] = {}
        for name in [name for name in names if has_media or entries[name] is None]:
            try:
                inputs |= {} if (x := entries.pop(name)) is None else {name: torch.as_tensor(x)}
            except (TypeError, ValueError, RuntimeError) as error:
                raise TypeError(f"{name} is not a tensor, as a processor returns it: {error}") from None
        return inputs

    def _media(self, ids: array[int], inputs: dict[str, torch.Tensor]) -> PromptImages | OtherMedia:
        """A private copy of a prompt's media: images that run on pages, or else inputs for stock's code."""
        if (rows := self._images.read(torch.from_numpy(np.array(ids))[None], inputs)) and rows[0]:
            return PromptImages(self._model, ids, rows[0])
        return OtherMedia({name: x.detach().clone() for name, x in inputs.items()})

    def _decoder_start(self, options: Options, label: str) -> array[int]:
        """The token with which an encoder-decoder's answer begins."""
        start, width = options.config.decoder_start_token_id, facts.logits_width(self._model)
        if (start := options.config.bos_token_id if start is None else start) not in range(width):
            raise ValueError(f"{label}: decoder_start_token_id is {start!r}: expected 0 to {width - 1}")
        return array("q", [int(start)])

    def _max_len(self, options: Options, prompt_len: int, label: str) -> int:
        """The length, prompt included, at which the prompt's requests stop."""
        if options.config.max_new_tokens is not None:
            return prompt_len + options.config.max_new_tokens
        if options.open_ended:
            past_the_limit = prompt_len + (1 if self._position_limit else MAX_NEW_TOKENS)
            return self._stated_length if self._stated_length > prompt_len else past_the_limit
        if (max_length := options.config.max_length) <= prompt_len:
            raise ValueError(
                f"{label} has {prompt_len} tokens, and max_length is {max_length}: set max_new_tokens"
            )
        return max_length


def _as_list(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def _one_row(values: Any) -> Any:
    """One prompt's values, without the batch axis that a tokenizer may give them."""
    match _as_list(values):
        case [list() as row]:
            return row
        case listed:
            return listed
