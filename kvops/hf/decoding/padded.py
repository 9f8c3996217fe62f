"""The engine's backend for a model that cannot be packed: left-padded batches of similar lengths.

Only such a model's own `generate` knows how to prepare its inputs, masks, positions and cache from step to
step. So each batch runs through a greedy `generate`, whose one logits processor draws the requests' tokens
with the engine's sampler and forces them. Requests thus get the same options and random numbers as on pages.
"""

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
from kvops.hf.engine.pages import Settings
from kvops.hf.engine.request import Group, Request
from kvops.hf.model import facts, internals, ranks
from kvops.hf.model.internals import CACHE_KEY
from kvops.hf.model.types import UserModel
from kvops.hf.model.wrappers import inner_model, uses_activated_lora
from kvops.hf.route import trial
from kvops.hf.route.route import Route, why_own_generate
from kvops.hf.route.warning import quietly
from kvops.paged.sequence import PagedSequence

MAX_ROWS, MAX_TOKENS = 64, 2**16  # limits of one batch; the tokens include new ones and padding
EXPECTED_TOKENS = 1024  # a batch is sized for so many new tokens. Rows that outgrow it go on in a later one
SORTED_AT_ONCE = 512  # how many requests of lazy inputs are read and sorted together


class PaddedBackend:
    """It has `PagedBackend`'s methods, and runs one batch at a time.

    `begun` has a dense cache for each running request that has just left pages.
    """

    def __init__(
        self, model: UserModel, route: Route, settings: Settings, begun: dict[Request, Cache]
    ) -> None:
        self._owner, self._route, self._settings, self._begun = model, route, settings, begun
        inner = self._model = inner_model(model)
        self._has_encoder, self._position_limit = inner.config.is_encoder_decoder, facts.position_limit(inner)
        self._on_ranks = internals.is_sharded(inner) or internals.tensor_parallel_group(inner)
        self._max_rows, self._max_tokens = MAX_ROWS if route.padding.keeps_rows_apart else 1, MAX_TOKENS
        if settings.max_bytes is not None:
            self._max_tokens = min(MAX_TOKENS, settings.max_bytes // _token_bytes(inner, settings.kv_dtype))
        self._arrived: list[Request] = []
        self._waiting: list[Request] = []  # by rising priority. All are served before any that arrive later
        self._rows: list[Request] = []  # the running batch
        self._steps: Generator[None, None, None] | None = None  # which this advances by a token

    def check(self, request: Request) -> None:
        """No admission check: a padded batch's memory is only estimated."""

    def add(self, group: Group) -> None:
        """Queue the requests. With `max_bytes`, one that has no length stops at what a batch may hold."""
        for request in group if self._settings.max_bytes is not None and group[0].options.open_ended else ():
            request.max_len = min(request.max_len, max(self._max_tokens, request.num_tokens + 1))
        self._arrived += group

    def pending(self) -> int:
        return len(self._arrived) + len(self._waiting) + len(self._rows)

    def running(self) -> int:
        return sum(not request.finish_reason for request in self._rows)

    def wanted(self) -> int:
        return 0 if self.pending() else SORTED_AT_ONCE if self._max_rows > 1 else 1

    def drop_ended(self) -> None:
        """Waiting requests that have ended stay in the queue, and are skipped when their turn comes."""
        self._begun = {request: x for request, x in self._begun.items() if not request.finish_reason}
        if all(request.finish_reason for request in self._rows):
            self._end_batch()

    def is_current(self) -> bool:
        """Whether the route may stand. A running batch follows changes itself, and ranks cannot reroute."""
        return bool(self._rows or self._begun or self._on_ranks) or self._route.snapshot.untouched()

    def follows(self, route: Route) -> bool:
        """Take in a change to the model, and return whether these batches still serve its new `route`."""
        before, self._route = self._route, route
        return not route.on_pages and route.padding == before.padding

    def step(self) -> list[Request]:
        """Advance the running batch by a token, or begin one. Returns who got a token or ended."""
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
        """Run dummy calls while other ranks still need this rank's shard of the weights."""
        while not ranks.all_are_done(self._model, True):
            trial.stock_logits(self._owner, self._generate_whole, [trial.some_tokens(self._model, 1)], 0)

    def close(self) -> None:
        if self._steps is not None:
            self._steps.close()

    def _retry_alone(self, requests: list[Request]) -> None:
        """Mark each to run again in a batch of its own, since only the model can tell whose media are bad."""
        for request in requests:
            request.isolated, request.error, request.finish_reason = True, None, None

    def _end_batch(self) -> None:
        """Stop the running batch, and put its unfinished requests back in the queue."""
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
        """Whether an interrupted request restarts from its prompt, and is forced through its tokens so far.

        That is so with an encoder or media, whose inputs belong to the prompt alone.
        """
        return self._has_encoder or request.media is not None

    def _take_batch(self) -> list[Request]:
        """Pop the next request, and as many more as can share a padded batch with it."""
        rows = [first := self._waiting.pop()]
        while len(rows) < self._max_rows and first not in self._begun and (other := self._next_waiting()):
            width = len(self._text(other))
            new_tokens = max(request.max_len - request.num_tokens for request in (*rows, other))
            fits = (len(rows) + 1) * (width + min(new_tokens, EXPECTED_TOKENS)) <= self._max_tokens
            pads = width == len(self._text(first)) or self._route.padding.ignores_padding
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
        """Run the batch through greedy `generate`, forcing the sampler's tokens.

        It yields after each token, if `_can_pause`.
        """

        def choose(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            """A logits processor that allows only each row's next token: one that it has, or a new draw."""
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
            longest = min(self._max_tokens // len(rows), (self._position_limit or 2**31) + 1)
            new_tokens = min(new_tokens, longest - width)
        chunk = self._settings.prefill_chunk_size
        options: dict[str, Any] = {"prefill_chunk_size": chunk} if cache is None else {CACHE_KEY: cache}
        if self._has_encoder:
            options["decoder_start_token_id"] = rows[0].tokens[0]
        if rows[0].media is not None:  # stock cannot cut such a prompt into chunks
            options = left_padded([x.media for x in rows], width, self._model.device)
        options |= {
            "max_new_tokens": new_tokens,
            "logits_processor": [choose],
            "stopping_criteria": [are_done],
        }
        texts = [self._text(request)[:] for request in rows]
        if self._can_pause():
            call = functools.partial(generate_in_steps, self._model, self._settings)
            yield from trial.generate_plainly(self._model, call, texts, **options)
        else:
            trial.generate_plainly(self._owner, self._generate_whole, texts, **options)

    def _can_pause(self) -> bool:
        """Whether a batch can run a token at a time. If not, the model's own loop runs it whole."""
        usual = internals.samples_as_usual(self._model) and not internals.is_sharded(self._model)
        return usual and not (uses_activated_lora(self._owner) or why_own_generate(self._owner, {}))

    def _generate_whole(self, **kwargs: Any) -> Any:
        settings = self._settings
        return generate(self._owner, (), kwargs, settings.kv_dtype, settings.compile, settings.fuse)


def dense_copies(
    model: UserModel, sequences: Mapping[Request, PagedSequence], kv_dtype: torch.dtype | None
) -> dict[Request, Cache]:
    """Copy each request's pages to a dense cache. A request that does not fit is left out, and recomputed."""
    caches = {}
    with contextlib.suppress(torch.OutOfMemoryError):
        for request, sequence in [(x, each) for x, each in sequences.items() if x.media is None]:
            cache = Cache(model.config, kv_dtype=kv_dtype)
            copy_to_dense(model, {0: sequence}, 1, sequence.length, cache)
            caches[request] = cache
    return caches


def _token_bytes(model: UserModel, kv_dtype: torch.dtype | None) -> int:
    """An estimate of the cache's bytes per token, which takes every layer for plain attention."""
    config = facts.text_config(model)
    heads = getattr(config, "num_attention_heads", 1)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return 2 * config.num_hidden_layers * kv_heads * head_dim * (kv_dtype or model.dtype).itemsize
