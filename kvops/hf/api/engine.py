"""The public class `Engine`, which every other way in drives: the batch calls, the manager and the command.

An engine's requests hold all that matters. Its backend, on pages or in padded batches, holds only memory,
and can be made again from the requests. So a release, Ctrl-C and a change of route all end alike.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import torch
from transformers import GenerationConfig

from kvops.hf.api.outputs import Output, outputs_of
from kvops.hf.api.stats import Stats, totals_of
from kvops.hf.decoding.padded import PaddedBackend, dense_copies
from kvops.hf.decoding.padded_scoring import PaddedScorer
from kvops.hf.engine.backend import PagedBackend
from kvops.hf.engine.drafts.setting import Setting, Sources
from kvops.hf.engine.media import OtherMedia
from kvops.hf.engine.pages import PagedCache, on_pages, settings_for
from kvops.hf.engine.prompts import PromptReader
from kvops.hf.engine.request import Group, Request
from kvops.hf.engine.resolver import OptionsResolver
from kvops.hf.engine.scoring import PagedScorer
from kvops.hf.model import eval_mode
from kvops.hf.model.patches import check_call, owner_of_generate
from kvops.hf.model.types import UserModel
from kvops.hf.model.wrappers import inner_model
from kvops.hf.route.route import Route, route_requests
from kvops.interrupts import CleanUps, complete, holding
from kvops.memory import driver_memory
from kvops.ops.codec import StoredType

Prompt = Sequence[int] | Mapping[str, Any]
Backend = PagedBackend | PaddedBackend
OTHER_MEDIA = "they have audio, video, or images of a kind that pages do not take"


class Mode(NamedTuple):
    """How kvops' own callers set an engine up. They pass it as `_mode`; a user's engine has the defaults."""

    watched: bool = True  # whether the user's code runs between steps, where it might change the model
    caches_answers: bool = True  # whether finished requests stay as prefixes even with no `cache`
    scores: bool = False  # whether all requests are `Scored`
    resumable: bool = False  # see `PromptReader`
    fallback_config: GenerationConfig | None = None  # fills in unset options in place of the model's config
    memory_share: float = driver_memory.DEVICE_SHARE
    seed_offset: int = 0


class Engine:
    """Requests that come and go, each with its own options. It is for one thread at a time.

    The arguments are `generate_batch`'s, and its options are each request's defaults. Weights, adapters and
    hooks may change between steps: running requests keep their keys, and no later request starts from them.
    """

    def __init__(
        self,
        model: UserModel,
        generation_config: GenerationConfig | None = None,
        *,
        seed: int | None = None,
        tokenizer: Any = None,
        cache: PagedCache | None = None,
        max_bytes: int | None = None,
        kv_dtype: StoredType = None,
        compile: bool = False,
        fuse: bool = True,
        drafts: Setting = True,
        **default_options: Any,
    ) -> None:
        kv_dtype = check_call(model, kv_dtype)
        mode = self._mode = default_options.pop("_mode", Mode())
        self._model = owner_of_generate(model)
        inner = self._inner = inner_model(self._model)
        self._drafts, self._sources = drafts, Sources.of(inner, drafts)
        settings = settings_for(inner, cache, kv_dtype, max_bytes, compile, fuse)
        fallback = mode.fallback_config or self._model.generation_config
        options = {"seed": seed, **default_options}
        resolver = OptionsResolver(inner, generation_config, fallback, tokenizer, options)
        self._defaults = resolver.defaults
        self._reader = PromptReader(inner, resolver, mode.seed_offset, mode.resumable)
        self._settings = settings._replace(
            memory_share=mode.memory_share, prefill_chunk_size=self._defaults.config.prefill_chunk_size
        )
        self._watched = mode.watched or self._defaults.calls_users_code

        self._requests: dict[str, Request] = {}  # by id, until they are reported as ended
        self._ended: dict[Request, None] = {}  # those of `_requests` that have ended, or been cancelled
        self._begun: set[Request] = set()  # those that a step has returned, until they join the totals
        self._totals = Counter(steps=0)
        self._backend: Backend | None = None
        self._fallback: PaddedBackend | None = None  # beside pages, for media that pages do not take
        self._num_prompts, self._closed, self._stepping = 0, False, threading.Lock()
        self._cleanup_stack = CleanUps()  # gives the backends' memory back
        weakref.finalize(self, complete, self._cleanup_stack.close).atexit = False

    @property
    def pending(self) -> int:
        """How many requests have not yet been reported as ended."""
        return len(self._requests)

    @property
    def stats(self) -> Stats:
        """How many requests are running and waiting, and the totals since the engine opened."""
        running = sum(backend.running() for backend in (self._backend, self._fallback) if backend)
        totals = totals_of(self._begun)
        totals.update(self._totals)
        return Stats(running, self.pending - running, **totals)

    def add(self, prompt: Prompt, **options: Any) -> list[str]:
        """Check and queue a prompt. Returns its requests' ids, one for each of `num_return_sequences`.

        A prompt is a list of token ids, or a mapping with "input_ids" and any options.
        """
        self._check_open()
        label = f"the prompt (req_{self._reader.next_index(self._num_prompts)})"
        group = self._reader.read(self._num_prompts, prompt, label, options)
        self._current_backend().check(group[0])
        self._num_prompts += 1
        self._enqueue(self._reader.accept(group))
        return [request.name for request in group]

    def step(self) -> list[Output]:
        """Run one pass. Returns an output for each new token, in order, and for each end without one."""
        self._check_open()
        self._check_not_stepping("step")
        requests = holding(self._stepping, self._step)
        if len(self._ended) == self.pending > 0 and all(request.finish_reason for request in self._ended):
            self._wait_for_ranks()
        try:
            return outputs_of(list(map(self._report, requests)))
        except BaseException:  # Ctrl-C came before the caller got them, so the next step reports them again
            ended = [request for request in requests if request.finish_reason]
            self._requests |= {request.id: request for request in ended}
            self._ended |= dict.fromkeys(ended)
            raise

    def cancel(self, request_id: str) -> None:
        """End a request at the start of the next step, which reports it. An id that has ended is ignored."""
        if not isinstance(request_id, str):
            raise TypeError(f"request_id is {request_id!r}: expected one of the ids that `add` returned")
        if request_id in self._requests:
            self._ended[self._requests[request_id]] = None

    def release(self) -> None:
        """Give all memory back. Running requests are computed again, and lose nothing."""
        self._check_not_stepping("release")
        self._drop_backend()
        self._settings.release_if_idle()

    def close(self) -> None:
        """Drop all requests, and give the memory back. A `cache` keeps its prefixes."""
        self._check_not_stepping("close")
        self._closed, self._requests, self._ended = True, {}, {}
        self._add_to_totals(*self._begun)
        self._sources = Sources.of(self._inner, self._drafts)  # with none of the texts that they held
        self._drop_backend()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self.close()

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError("an Engine cannot be pickled or copied")

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("the engine is closed")

    def _check_not_stepping(self, method: str) -> None:
        if self._stepping.locked():
            raise RuntimeError(f"{method} was called from inside a step, by a callback or by another thread")

    def _enqueue(self, group: Group) -> None:
        """Queue requests that have been read and checked."""
        backend, self._backend = self._current_backend(), None  # so that after Ctrl-C here a new one is made
        self._requests |= {request.id: request for request in group}
        self._hand_over(backend, group)
        self._backend = backend

    def _wanted(self) -> int:
        """How many more requests could start now."""
        return self._current_backend().wanted() - (self._fallback.pending() if self._fallback else 0)

    def _step(self) -> list[Request]:
        """Run one pass. Returns a request for each token it got, and ended ones until they are reported."""
        self._totals["steps"] += 1
        for request in (ended := list(self._ended)):
            request.finish_reason = request.finish_reason or "cancelled"
        if self._backend is None and all(request.finish_reason for request in self._requests.values()):
            return ended
        try:
            requests = eval_mode.run(self._step_backends)
            self._ended |= {request: None for request in requests if request.finish_reason}
            self._begun.update(requests)
        except BaseException:
            self._drop_backend()
            raise
        return ended + requests

    @torch.no_grad()
    def _step_backends(self) -> list[Request]:
        if self._backend is None or (self._watched and not self._backend.is_current()):
            self._reroute()
        backends: list[Backend] = [self._current_backend(), *filter(None, [self._fallback])]
        for backend in backends if self._ended else ():
            backend.drop_ended()
        return [request for backend in backends for request in backend.step()]

    def _report(self, request: Request) -> Request:
        """Let go of a request that `_step` returned, if it has ended."""
        if request.finish_reason:
            self._requests.pop(request.id, None)
            self._ended.pop(request, None)
            self._add_to_totals(request)
        return request

    def _add_to_totals(self, *requests: Request) -> None:
        """Count requests that the engine lets go. After Ctrl-C, one may be reported a second time."""
        for request in requests:
            self._begun.discard(request)
            if not request.is_counted:
                request.is_counted = True
                self._totals.update(totals_of([request]))

    def _wait_for_ranks(self) -> None:
        """After the last request: ranks that shard the weights run passes until all are done."""
        if isinstance(self._backend, PaddedBackend):
            eval_mode.run(self._backend.wait_for_ranks)

    def _current_backend(self) -> Backend:
        try:
            return self._backend or eval_mode.run(self._reroute)
        except BaseException:
            self._drop_backend()
            raise

    def _reroute(self) -> Backend:
        """Keep the backend if it can serve the model as it now is, or else move the requests to a new one."""
        driver_memory.make_room(self._inner.device)
        route, backend = route_requests(self._model, self._settings.fuse, self._mode.scores), self._backend
        if backend is not None and backend.follows(route):
            return backend
        if not route.on_pages:
            self._settings.check_without_pages(route.why)
        begun = {}
        if isinstance(backend, PagedBackend) and not route.on_pages:
            begun = dense_copies(self._inner, backend.sequences(), self._settings.kv_dtype)
        self._drop_backend()
        if route.on_pages:
            paged = on_pages(self._inner, route, self._settings, self._cleanup_stack)
            kind = PagedScorer if self._mode.scores else PagedBackend
            backend = kind(
                paged, self._sources, watched=self._watched, caches_answers=self._mode.caches_answers
            )
        else:
            backend = self._padded_backend(route, begun)
        for request in self._requests.values():
            if not request.finish_reason:
                self._hand_over(backend, [request])
        self._backend = backend
        return backend

    def _hand_over(self, backend: Backend, group: Group) -> None:
        """Give the group to `backend`, or to the fallback if pages cannot take its media."""
        if isinstance(backend, PagedBackend) and isinstance(group[0].media, OtherMedia):
            if self._fallback is None:
                route = eval_mode.run(
                    lambda: route_requests(self._model, False, self._mode.scores, OTHER_MEDIA)
                )
                self._fallback = self._padded_backend(route, {})
            backend = self._fallback
        backend.add(group)

    def _padded_backend(self, route: Route, begun: dict[Request, Any]) -> PaddedBackend:
        route.warn_of_batches()
        kind = PaddedScorer if self._mode.scores else PaddedBackend
        backend = kind(self._model, route, self._settings, begun)
        self._cleanup_stack.at_close(backend.close)
        return backend

    def _drop_backend(self) -> None:
        """Give the backends' memory back, and leave each request as it was after its last delivered token."""

        def drop() -> None:
            self._backend = self._fallback = None
            for request in self._requests.values():
                request.num_tokens = len(request.tokens)
                if request.finish_reason:
                    self._ended[request] = None
            self._cleanup_stack.close()

        complete(drop)
