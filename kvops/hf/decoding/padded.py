"""For a model that cannot be packed: requests of similar lengths go through `generate` together."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import torch

from kvops.hf.decoding.generate import generate
from kvops.hf.engine.pages import Storage
from kvops.hf.engine.request import Request
from kvops.hf.engine.sampler import Sampler
from kvops.hf.model import facts, internals, ranks
from kvops.hf.model.wrappers import inner_model
from kvops.hf.route import trial
from kvops.hf.route.route import Route

MAX_ROWS, MAX_TOKENS = 64, 2**16  # limits of one batch; the tokens include new ones and padding
EXPECTED_TOKENS = 1024  # a batch is sized for so many new tokens. Rows that outgrow it go on in a later one
SORTED_AT_ONCE = 512  # how many requests of lazy inputs are read and sorted together


class PaddedBatches:
    def __init__(
        self,
        model: Any,
        sampler: Sampler,
        storage: Storage,
        way: Route,
        *,
        compile: bool,
        fuse: bool,
    ) -> None:
        self._owner, self._model, self._sampler = model, inner_model(model), sampler
        self._generate = functools.partial(
            generate, model, kv_dtype=storage.kv_dtype, compile=compile, fuse=fuse
        )
        self._position_limit = facts.position_limit(self._model) or 2**31
        self._max_tokens, self._limited = MAX_TOKENS, storage.max_bytes is not None
        if storage.max_bytes is not None:
            self._max_tokens = min(
                MAX_TOKENS, storage.max_bytes // _token_bytes(self._model, storage.kv_dtype)
            )

        self._sorts, self._may_pad = way.padding
        self.max_rows = MAX_ROWS if self._sorts else 1

    def run(self, groups: Iterator[list[Request]], *, lazy: bool) -> Iterator[Request]:
        unread, waiting = chain.from_iterable(groups), list[Request]()
        while True:
            if not waiting:
                waiting = list(islice(unread, 1 if not self._sorts else SORTED_AT_ONCE if lazy else None))
                for request in waiting if self._limited and self._sampler.options.open_ended else ():
                    request.limit = min(request.limit, max(self._max_tokens, request.length + 1))
            if ranks.all_are_done(self._model, not waiting):
                return
            if not waiting:
                # Other ranks still need this rank's share of the weights, so run a dummy call.
                trial.stock_logits(self._owner, self._generate, [trial.some_tokens(self._model, 1)], 0)
                continue
            waiting.sort(key=lambda request: (len(self._text(request)), request.limit), reverse=True)
            rows = self._take(waiting)  # the shortest
            for request in rows:
                request.note_start()
            try:
                self._complete(rows)
            except torch.OutOfMemoryError:
                on_ranks = internals.is_sharded(self._model) or internals.tensor_parallel_group(self._model)
                fills_memory = self._sampler.options.open_ended and rows[0].length > rows[0].start
                if on_ranks or (len(rows) == 1 and not fills_memory):
                    raise
                rows[0].done |= len(rows) == 1
                self.max_rows = max(len(rows) // 2, 1)
            for request in rows:
                if request.done:
                    yield request
                    continue
                if self._model.config.is_encoder_decoder:
                    request.restart()
                waiting.append(request)

    def _text(self, request: Request) -> Any:
        """What `generate` is given. A request that has begun goes on from its tokens so far."""
        return request.prompt if self._model.config.is_encoder_decoder else request.tokens

    def _take(self, waiting: list[Request]) -> list[Request]:
        rows = [waiting.pop()]
        while waiting and len(rows) < self.max_rows:
            width = len(self._text(waiting[-1]))
            new_tokens = max(request.limit - request.length for request in (*rows, waiting[-1]))
            fits = (len(rows) + 1) * (width + min(new_tokens, EXPECTED_TOKENS)) <= self._max_tokens
            if not fits or (width > len(self._text(rows[0])) and not self._may_pad):
                break
            rows.append(waiting.pop())
        return rows

    def _complete(self, rows: list[Request]) -> None:
        """The sampler draws each token, and greedy `generate` is given scores that force that token."""

        def choose(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            if (draw := self._sampler.draw(scores, list(range(len(rows))), rows)) is not None:
                self._sampler.deliver(draw)
            tokens = input_ids.new_tensor([request.tokens[-1:].tolist() for request in rows])
            return torch.zeros_like(scores).scatter_(1, tokens, 1)

        def are_done(input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
            return torch.tensor([request.done for request in rows], device=input_ids.device)

        config, width = self._sampler.options.config, max(len(self._text(request)) for request in rows)
        new_tokens = max(request.limit - request.length for request in rows)
        if len(rows) > 1 and not self._model.config.is_encoder_decoder:
            new_tokens = min(
                new_tokens, self._max_tokens // len(rows) - width, self._position_limit + 1 - width
            )
        trial.generate_plainly(
            self._owner,
            self._generate,
            [self._text(request)[:] for request in rows],
            max_new_tokens=new_tokens,
            logits_processor=[choose],
            stopping_criteria=[are_done],
            decoder_start_token_id=config.decoder_start_token_id,
            prefill_chunk_size=config.prefill_chunk_size,
        )


def _token_bytes(model: Any, kv_dtype: torch.dtype | None) -> int:
    """An estimate of the cache's bytes per token, which takes every layer for plain attention."""
    config = facts.text_config(model)
    heads = getattr(config, "num_attention_heads", 1)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return 2 * config.num_hidden_layers * kv_heads * head_dim * (kv_dtype or model.dtype).itemsize
