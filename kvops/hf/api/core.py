"""What every caller drives: it holds the requests, and runs them on pages or in padded batches."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from transformers import ContinuousBatchingConfig

from kvops.graphs import capture
from kvops.hf.decoding.padded import PaddedEngine, dense_copies
from kvops.hf.decoding.padded_scoring import PaddedScorer
from kvops.hf.engine.engine import PagedEngine
from kvops.hf.engine.media import OtherMedia
from kvops.hf.engine.options import Options
from kvops.hf.engine.pages import DEVICE_SHARE, on_pages, storage_for
from kvops.hf.engine.prompts import PromptReader
from kvops.hf.engine.request import Group, Request
from kvops.hf.engine.scoring import PagedScorer
from kvops.hf.model import eval_mode
from kvops.hf.model.patches import check_call, owner_of_generate
from kvops.hf.model.wrappers import inner_model
from kvops.hf.route import route
from kvops.interrupts import CleanUps, complete

Backend = PagedEngine | PaddedEngine


class EngineCore:
    """The requests hold all that matters. The back end holds the memory, and can be made again from them.

    Args:
        arguments: `Engine`'s keywords.
        defaults: the config that fills in what they leave unset, if not the model's.
        remembers: whether finished requests' tokens are kept as prefixes even with no `cache`.
        scores: whether its requests are all `Scored`.
    """

    def __init__(
        self,
        model: Any,
        generation_config: Any,
        arguments: Mapping[str, Any],
        *,
        defaults: Any = None,
        memory_share: float = DEVICE_SHARE,
        seed_offset: int = 0,
        remembers: bool = True,
        scores: bool = False,
    ) -> None:
        given = dict(arguments)
        cache, max_bytes, kv_dtype = (given.pop(name, None) for name in ("cache", "max_bytes", "kv_dtype"))
        check_call(model, kv_dtype)
        self._model, self._remembers = owner_of_generate(model), remembers
        self._inner = inner_model(self._model)
        self._scores = scores
        self._on_pages = PagedScorer if scores else PagedEngine
        self._in_batches = PaddedScorer if scores else PaddedEngine
        self._runner_options = {"compile": given.pop("compile", False), "fuse": given.pop("fuse", True)}
        self._storage = storage_for(self._inner, cache, kv_dtype, max_bytes, memory_share)
        tokenizer, defaults = given.pop("tokenizer", None), defaults or self._model.generation_config
        options = Options.of_call(self._inner, generation_config, given, defaults, tokenizer)
        self.options = _with_batching(options)
        self.reader = PromptReader(self._inner, self.options, seed_offset)
        self.watched = True  # whether a user's code may run while it has requests. Set it before the first

        self.requests: dict[str, Request] = {}  # by "req_" and their index, until `report` has them as ended
        self._ended: dict[Request, None] = {}  # those of them that have ended, or been cancelled
        self._backend: Backend | None = None
        self._fallback_engine: PaddedEngine | None = (
            None  # beside pages, for requests with media that they do not take
        )
        self._cleanup_stack = CleanUps()
        weakref.finalize(self, complete, self._cleanup_stack.close).atexit = False

    def backend(self) -> Backend:
        if self._backend is None:
            self._route()
        assert self._backend is not None
        return self._backend

    def check(self, group: Group, name: str) -> None:
        """Raises `ValueError` if it can never fit."""
        self.backend().check(group[0], name)

    def add(self, group: Group) -> None:
        backend, self._backend = self.backend(), None  # so that after Ctrl-C here a new one is made
        self.requests |= {f"req_{request.index}": request for request in group}
        self._give(backend, group)
        self._backend = backend

    def wanted(self) -> int:
        """How many more requests could start now."""
        return self.backend().wanted() - (self._fallback_engine.pending() if self._fallback_engine else 0)

    def cancel(self, request: Request) -> None:
        """It takes effect as the next step begins, so a callback may cancel in the middle of one."""
        self._ended[request] = None

    def step(self) -> list[Request]:
        """The requests that a pass gave a token, and those that have ended."""
        for request in (ended := list(self._ended)):
            request.finish_reason = request.finish_reason or "cancelled"
        if self._backend is None and all(request.finish_reason for request in self.requests.values()):
            return ended
        try:
            if (requests := eval_mode.run(self._step_if_current)) is None:
                self._route()
                requests = eval_mode.run(self._step_backend)
            self._ended |= {request: None for request in requests if request.finish_reason}
        except BaseException:
            self._drop_backend()
            raise
        return ended + requests

    def report(self, request: Request) -> Request:
        """Lets go of one that `step` returned, if it has ended. Until then each step returns it again."""
        if request.finish_reason:
            self.requests.pop(f"req_{request.index}", None)
            self._ended.pop(request, None)
        return request

    def take_back(self, requests: list[Request]) -> None:
        """Undo `report`, since Ctrl-C came before the caller got them."""
        ended = [request for request in requests if request.finish_reason]
        self.requests |= {f"req_{request.index}": request for request in ended}
        self._ended |= dict.fromkeys(ended)

    def wait_for_ranks(self) -> None:
        if isinstance(self._backend, PaddedEngine):
            eval_mode.run(self._backend.wait_for_ranks)

    def release(self) -> int:
        """Returns the bytes of pages that went back."""
        nbytes = self._backend.nbytes if isinstance(self._backend, PagedEngine) else 0
        self._drop_backend()
        self._storage.release_if_idle()
        return nbytes

    def clear(self) -> None:
        self.requests, self._ended = {}, {}
        self._drop_backend()

    def _step_if_current(self) -> list[Request] | None:
        current = self._backend is not None and (not self.watched or self._backend.is_current())
        return self._step_backend() if current else None

    @torch.no_grad()
    def _step_backend(self) -> list[Request]:
        backends: list[Backend] = [self.backend(), *filter(None, [self._fallback_engine])]
        for backend in backends if self._ended else ():
            backend.drop_ended()
        return [request for backend in backends for request in backend.step()]

    def _give(self, backend: Backend, group: Group) -> None:
        if isinstance(backend, PagedEngine) and isinstance(group[0].media, OtherMedia):
            if self._fallback_engine is None:
                self._fallback_engine = self._padded(
                    eval_mode.run(lambda: route.of_other_media(self._model)), {}
                )
            backend = self._fallback_engine
        backend.add(group)

    def _padded(self, way: route.Route, begun: dict[Request, Any]) -> PaddedEngine:
        way.warn_of_batches()
        chunk = self.options.config.prefill_chunk_size
        backend = self._in_batches(self._model, way, self._storage, chunk, begun, **self._runner_options)
        self._cleanup_stack.at_close(backend.close)
        return backend

    def _route(self) -> None:
        try:
            eval_mode.run(self._follow_route)
        except BaseException:
            self._drop_backend()
            raise

    def _follow_route(self) -> None:
        """Keep the back end if it can serve the model as it is now, or move the requests to a new one."""
        capture.make_room(self._inner.device)
        way = route.of_requests(self._model, fuse=self._runner_options["fuse"], scores=self._scores)
        backend = self._backend
        if backend is not None and backend.follows(way):
            return
        chunk, begun = self.options.config.prefill_chunk_size, {}
        if isinstance(backend, PagedEngine) and way.cache != "pages":
            begun = dense_copies(self._inner, backend.sequences(), self._storage.kv_dtype)
        self._drop_backend()
        if way.cache == "pages":
            paged = on_pages(self._inner, way, self._storage, self._cleanup_stack, **self._runner_options)
            backend = self._on_pages(paged, way, chunk, watched=self.watched, remembers=self._remembers)
        else:
            backend = self._padded(way, begun)
        for request in self.requests.values():
            if not request.finish_reason:
                self._give(backend, [request])
        self._backend = backend

    def _drop_backend(self) -> None:
        complete(self._keep_only_requests)

    def _keep_only_requests(self) -> None:
        self._backend = self._fallback_engine = None
        for request in self.requests.values():
            request.num_tokens = len(request.tokens)
            if request.finish_reason:
                self._ended[request] = None
        self._cleanup_stack.close()


def _with_batching(options: Options) -> Options:
    """A `continuous_batching_config` has a seed, and may ask for log-probabilities."""
    if (batching := options.config.continuous_batching_config) is None:
        return options
    batching = ContinuousBatchingConfig(**batching) if isinstance(batching, dict) else batching
    seed = batching.seed if options.seed is None else options.seed
    logprobs = options.return_logprobs or batching.return_logprobs
    return options.with_own({"seed": seed, "return_logprobs": logprobs})
