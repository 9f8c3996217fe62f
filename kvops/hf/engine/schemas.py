"""Answers held to a JSON schema. llguidance lists the tokens that may follow; the device masks the rest."""

from __future__ import annotations

import functools
import json
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from kvops.formats.layout import cdiv
from kvops.hf.engine import schema_limits
from kvops.upload import upload

MAX_SCHEMAS = 256  # compiled ones that an engine caches
# With free whitespace, a small model may write nothing else.
SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def _llguidance() -> Any:
    """The optional package llguidance, imported on first use."""
    try:
        import llguidance.hf
        import llguidance.numpy
    except ImportError:
        raise ValueError("json_schema needs llguidance: install kvops with its `schemas` extra") from None
    return llguidance


@functools.cache
def _executor() -> Any:
    """llguidance's thread pool, which advances matchers and computes their masks in parallel."""
    return _llguidance().LLExecutor()


class Schemas:
    """Compiles JSON schemas for one tokenizer, and for a model with `vocab` logits."""

    def __init__(self, tokenizer: Any, vocab: int) -> None:
        @functools.cache  # converting a vocabulary takes a second
        def vocabulary() -> Any:
            if tokenizer is None:
                raise ValueError("json_schema needs the model's tokenizer: pass tokenizer=")
            return _llguidance().hf.from_tokenizer(tokenizer, max(vocab, len(tokenizer)))

        @functools.lru_cache(MAX_SCHEMAS)
        def compiled(text: str) -> Schema:
            schema_limits.check_size(text)
            matchers, tokens = _llguidance().LLMatcher, vocabulary()
            grammar = matchers.grammar_from_json_schema(text, SPACING)
            if any(token in text for token in tokenizer.get_added_vocab()):
                grammar = _without_forcing(grammar)
            start = functools.partial(matchers, tokens, grammar, log_level=0)
            if (matcher := start()).is_error():
                raise ValueError(f"json_schema cannot be used: {matcher.get_error().splitlines()[0]}")
            return Schema(start, tokens.vocab_size, tokens.eos_token)

        self._compiled = compiled

    def get(self, schema: Any) -> Schema:
        """The compiled form of the option `json_schema`. Raises `ValueError` if it cannot be used."""
        if not isinstance(schema, dict):
            raise TypeError(f"json_schema is a {type(schema).__name__}: expected an object, as a dict")
        try:
            return self._compiled(json.dumps(schema, ensure_ascii=False))
        except RecursionError:
            raise ValueError(schema_limits.TOO_DEEP) from None


def _without_forcing(grammar: str) -> str:
    """The grammar, with its fixed text spelled in any tokens.

    llguidance would otherwise force the tokenizer's spelling, and then reject any added token in it.
    """
    (inner,) = json.loads(grammar)["grammars"]
    outer = {"lark_grammar": '%llguidance {"no_forcing": true}\nstart: @answer'}
    return json.dumps({"grammars": [outer, inner | {"name": "answer"}]})


class Schema:
    """A compiled schema, with a matcher for each request: llguidance's state after its answer so far.

    `start` makes a new matcher. Copies of one would share a lock, and take turns on one core.
    """

    def __init__(self, start: Callable[[], Any], vocab: int, eos_token: int) -> None:
        self.start, self.vocab = start, vocab
        self.eos_token = eos_token  # llguidance's, whatever a request's end tokens are
        self.matchers = weakref.WeakKeyDictionary[Any, Any]()  # by request, with the tokens that each has had


def _matchers(requests: Sequence[Any]) -> list[Any]:
    """Each request's matcher, advanced over its answer so far. One that Ctrl-C has lost is made again."""
    matchers, latest = [], []
    for request in requests:
        schema = request.options.schema
        matcher, consumed = schema.matchers.pop(request, None) or (schema.start(), 0)
        matchers.append(matcher)
        if len(tokens := request.output_ids[consumed:]) == 1:
            latest.append((matcher, tokens[0]))
        else:
            matcher.consume_tokens(tokens)
    if latest:
        _executor().consume_token_par(latest)
    for request, matcher in zip(requests, matchers, strict=True):
        request.options.schema.matchers[request] = matcher, len(request.output_ids)
    return matchers


def _allow_end(request: Any, mask: np.ndarray[Any, Any]) -> None:
    """For a request whose JSON is complete: put its own end tokens in place of llguidance's in `mask`.

    `mask` has a bit for each token.
    """
    allowed = np.unpackbits(mask, bitorder="little")
    allowed[request.options.schema.eos_token] = 0
    # A minimum length cannot hold where the schema allows nothing more.
    request.may_end = request.num_tokens >= request.min_len or not allowed.any()
    if request.may_end:
        allowed[[token for token in request.options.end_tokens if token < len(allowed)]] = 1
    mask[:] = np.packbits(allowed, bitorder="little")


def forbid(scores: torch.Tensor, rows: Sequence[int], requests: Sequence[Any]) -> None:
    """Sets the tokens that each request's schema rules out to -inf, in its row of `scores`.

    A request whose schema has failed, as by growing past llguidance's limits, ends here.
    """
    matchers, shape = _matchers(requests), (len(rows), cdiv(requests[0].options.schema.vocab, 32))
    words = torch.empty(shape, dtype=torch.int32, device="cpu", pin_memory=scores.is_cuda)
    _llguidance().numpy.fill_next_token_bitmask_par(
        _executor(), [*zip(matchers, range(len(rows)), strict=True)], words.numpy()
    )
    eos_byte, eos_bit = divmod(requests[0].options.schema.eos_token, 8)
    for request, matcher, mask in zip(requests, matchers, words.numpy().view(np.uint8), strict=True):
        request.may_end = False
        if matcher.is_error():
            cause = matcher.get_error().splitlines()[0]
            request.fail(ValueError(f"{request.name} cannot follow its schema: {cause}"))
        elif mask[eos_byte] >> eos_bit & 1:
            _allow_end(request, mask)

    device, vocab = scores.device, scores.shape[1]
    masks = torch.full((len(scores), cdiv(vocab, 8)), 255, dtype=torch.uint8, device=device)
    allowed = words.to(device, non_blocking=scores.is_cuda).view(torch.uint8)[:, : masks.shape[1]]
    masks[upload(rows, device)] = torch.nn.functional.pad(allowed, (0, masks.shape[1] - allowed.shape[1]))
    bits = masks[:, :, None] & upload([1 << i for i in range(8)], device, torch.uint8)
    scores.masked_fill_(bits.flatten(1)[:, :vocab] == 0, -math.inf)
