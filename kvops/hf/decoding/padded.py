"""For a model that cannot be packed: requests of similar lengths go through `generate` together."""

from __future__ import annotations

import bisect
import contextlib
import functools
from collections.abc import Generator, Mapping
from typing import Any

import torch

from kvops.hf.cache import Cache
from kvops.hf.decoding.generate import generate, generate_in_steps
from kvops.hf.decoding.paged_rows import copy_to_dense
from kvops.hf.engine import sampler
from kvops.hf.engine.media import left_padded
from kvops.hf.engine.pages import Storage
from kvops.hf.engine.request import Group, Request
from kvops.hf.model import facts, internals, ranks
from kvops.hf.model.internals import CACHE_KEY
from kvops.hf.model.wrappers import inner_model
from kvops.hf.route import route, trial
from kvops.hf.route.route import Route
from kvops.hf.route.warning import quietly
from kvops.paged.sequence import PagedSequence

MAX_ROWS, MAX_TOKENS = 64, 2**16  # limits of one batch; the tokens include new ones and padding
EXPECTED_TOKENS = 1024  # a batch is sized for so many new tokens. Rows that outgrow it go on in a later one
SORTED_AT_ONCE = 512  # how many requests of lazy inputs are read and sorted together


class PaddedEngine:
    """As `PagedEngine`, with one batch at a time. `begun` has the caches of requests that have left pages."""

    def __init__(
        self,
        model: Any,
        way: Route,
        storage: Storage,
        chunk: int | None,
        begun: dict[Request, Cache],
        *,
        compile: bool,
        fuse: bool,
    ) -> None:
        self._owner, self._model, self._way, self._begun = model, inner_model(model), way, begun
        self._arguments: dict[str, Any] = {"kv_dtype": storage.kv_dtype, "compile": compile, "fuse": fuse}
        self._chunk, self._has_encoder = chunk, self._model.config.is_encoder_decoder
        self._on_ranks = internals.is_sharded(self._model) or internals.tensor_parallel_group(self._model)
        self._position_limit = facts.position_limit(self._model) or 2**31
        self._max_tokens, self._limited = MAX_TOKENS, storage.max_bytes is not None
        if storage.max_bytes is not None:
            self._max_tokens = min(
                MAX_TOKENS, storage.max_bytes // _token_bytes(self._model, storage.kv_dtype)
            )
        self._max_rows = MAX_ROWS if way.padding.keeps_rows_apart else 1
        self._arrived: list[Request] = []
        self._waiting: list[Request] = []  # by rising priority. All are served before any that arrive later
        self._rows: list[Request] = []
        self._steps: Generator[None, None, None] | None = None

    def check(self, request: Request, name: str) -> None:
        """Its size is known only roughly, so none is refused."""

    def add(self, group: Group) -> None:
        for request in group if self._limited and group[0].options.open_ended else ():
            request.max_len = min(request.max_len, max(self._max_tokens, request.num_tokens + 1))
        self._arrived += group

    def pending(self) -> int:
        return len(self._arrived) + len(self._waiting) + len(self._rows)

    def wanted(self) -> int:
        return 0 if self.pending() else SORTED_AT_ONCE if self._max_rows > 1 else 1

    def drop_ended(self) -> None:
        """Waiting requests that have ended stay in the queue, and are skipped when their turn comes."""
        self._begun = {request: x for request, x in self._begun.items() if not request.finish_reason}
        if all(request.finish_reason for request in self._rows):
            self._end_batch()

    def is_current(self) -> bool:
        """A batch follows changes as any `generate` call does. Ranks cannot route again in step."""
        return bool(self._rows or self._begun or self._on_ranks) or self._way.snapshot.untouched()

    def follows(self, way: Route) -> bool:
        before, self._way = self._way, way
        return (way.cache, way.padding) == (before.cache, before.padding)

    def step(self) -> list[Request]:
        if self._steps is None and not self._begin_batch():
            return []
        assert self._steps is not None
        before = {request: len(request.tokens) for request in self._rows if not request.finish_reason}
        try:
            goes_on = quietly(next, self._steps, False) is None
        except Exception as error:
            out_of_memory, goes_on = isinstance(error, torch.OutOfMemoryError), False
            if self._on_ranks or not (out_of_memory or self._rows[0].media):
                raise
            if len(self._rows) == 1:
                self._rows[0].end_after_pass(error)
            elif out_of_memory:
                self._max_rows = len(self._rows) // 2
            else:
                self._retry_alone([request for request in self._rows if not request.finish_reason])
        with_nans = [x for x in before if x.media and isinstance(x.error, sampler.NoScores)]
        if with_nans and len(self._rows) > 1:  # an encoder may spread a NaN over its batch
            self._retry_alone(with_nans)
            goes_on = False
        if not goes_on or all(request.finish_reason for request in self._rows):
            self._end_batch()
        return [x for x, length in before.items() if x.finish_reason or len(x.tokens) > length]

    def wait_for_ranks(self) -> None:
        """Other ranks may still need this one's share of the weights, so it runs calls of no use."""
        while not ranks.all_are_done(self._model, True):
            call = functools.partial(generate, self._owner, **self._arguments)
            trial.stock_logits(self._owner, call, [trial.some_tokens(self._model, 1)], 0)

    def close(self) -> None:
        if self._steps is not None:
            self._steps.close()

    def _retry_alone(self, requests: list[Request]) -> None:
        """Only the model can tell whose media are bad."""
        for request in requests:
            request.isolated, request.error, request.finish_reason = True, None, None

    def _end_batch(self) -> None:
        self.close()
        for request in self._rows:
            request.num_tokens = len(request.tokens)
            if not request.finish_reason:
                bisect.insort(self._waiting, request, key=self._priority)
        self._rows, self._steps = [], None

    def _begin_batch(self) -> bool:
        if self._next_waiting() is None:
            self._waiting, self._arrived = sorted(self._arrived, key=self._priority), []
        if self._next_waiting() is None:
            return False
        ranks.all_are_done(self._model, False)
        self._rows = self._take_batch()
        for request in self._rows:
            request.note_start()
        self._steps = self._generate(self._rows, self._begun.pop(self._rows[0], None))
        return True

    def _priority(self, request: Request) -> tuple[bool, int, int]:
        """Highest for a request that brings its cache from pages, and then for the shortest."""
        return request in self._begun, -len(self._text(request)), -request.max_len

    def _next_waiting(self) -> Request | None:
        while self._waiting and self._waiting[-1].finish_reason:
            self._waiting.pop()
        return self._waiting[-1] if self._waiting else None

    def _text(self, request: Request) -> Any:
        """What `generate` is given. A request that has begun goes on from its tokens so far, if it can."""
        return request.prompt if self._begins_anew(request) else request.tokens

    def _begins_anew(self, request: Request) -> bool:
        """An encoder's inputs belong to the prompt alone, so the request is led through its tokens."""
        return self._has_encoder or request.media is not None

    def _take_batch(self) -> list[Request]:
        rows = [first := self._waiting.pop()]
        while len(rows) < self._max_rows and first not in self._begun and (other := self._next_waiting()):
            width = len(self._text(other))
            new_tokens = max(request.max_len - request.num_tokens for request in (*rows, other))
            fits = (len(rows) + 1) * (width + min(new_tokens, EXPECTED_TOKENS)) <= self._max_tokens
            pads = width == len(self._text(first)) or self._way.padding.ignores_padding
            if not self._media_alike(first, other):
                break
            if not (fits and pads) or (self._has_encoder and other.tokens[0] != first.tokens[0]):
                break
            rows.append(self._waiting.pop())
        return rows

    def _media_alike(self, a: Request, b: Request) -> bool:
        """Only a processor knows how to pad media, so a batch's are those that need none."""
        if a.media is None or b.media is None:
            return a.media is b.media
        return a.media.form == b.media.form and not (a.isolated or b.isolated)

    def _generate(self, rows: list[Request], cache: Cache | None) -> Generator[None, None, None]:
        """The sampler draws each token, and greedy `generate` is given scores that force that token."""

        def choose(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            given = input_ids.shape[1] - (1 if self._has_encoder else width)
            places = [x.prompt_len + given if self._begins_anew(x) else 2**31 for x in rows]
            due = [i for i, request in enumerate(rows) if len(request.tokens) <= places[i]]
            if (draw := sampler.draw(scores, due, [rows[i] for i in due])) is not None:
                sampler.deliver(draw)
            tokens = input_ids.new_tensor(
                [[x.tokens[min(at, len(x.tokens) - 1)]] for x, at in zip(rows, places, strict=True)]
            )
            return torch.zeros_like(scores).scatter_(1, tokens.clamp(max=scores.shape[1] - 1), 1)

        def are_done(input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
            return torch.tensor([bool(request.finish_reason) for request in rows], device=input_ids.device)

        width = max(len(self._text(request)) for request in rows)
        new_tokens = max(x.max_len - (x.prompt_len if self._begins_anew(x) else x.num_tokens) for x in rows)
        if len(rows) > 1 and not self._begins_anew(rows[0]):
            new_tokens = min(
                new_tokens, self._max_tokens // len(rows) - width, self._position_limit + 1 - width
            )
        options: dict[str, Any] = {"prefill_chunk_size": self._chunk} if cache is None else {CACHE_KEY: cache}
        if self._has_encoder:
            options["decoder_start_token_id"] = rows[0].tokens[0]
        if rows[0].media is not None:  # stock cannot cut such a prompt into chunks
            options = left_padded([x.media for x in rows], width, self._model.device)
        in_steps = route.of_steps(self._owner).cache != "stock"
        model = self._model if in_steps else self._owner
        result = trial.generate_plainly(
            model,
            functools.partial(generate_in_steps if in_steps else generate, model, **self._arguments),
            [self._text(request)[:] for request in rows],
            max_new_tokens=new_tokens,
            logits_processor=[choose],
            stopping_criteria=[are_done],
            **options,
        )
        if in_steps:
            yield from result


def dense_copies(
    model: Any, sequences: Mapping[Request, PagedSequence], kv_dtype: torch.dtype | None
) -> dict[Request, Cache]:
    """A cache for each request. One that memory has no room for is left out, and so computed again."""
    caches = {}
    with contextlib.suppress(torch.OutOfMemoryError):
        for request, sequence in [(x, each) for x, each in sequences.items() if x.media is None]:
            copy_to_dense(
                model, {0: sequence}, 1, sequence.length, cache := Cache(model.config, kv_dtype=kv_dtype)
            )
            caches[request] = cache
    return caches


def _token_bytes(model: Any, kv_dtype: torch.dtype | None) -> int:
    """An estimate of the cache's bytes per token, which takes every layer for plain attention."""
    config = facts.text_config(model)
    heads = getattr(config, "num_attention_heads", 1)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return 2 * config.num_hidden_layers * kv_heads * head_dim * (kv_dtype or model.dtype).itemsize
