"""`kvops.hf.Engine`: it holds the requests, and runs them on pages or in padded batches."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from transformers import ContinuousBatchingConfig

from kvops import capture
from kvops.hf.api.outputs import Output, output_of
from kvops.hf.decoding.padded import PaddedEngine, dense_copies
from kvops.hf.engine.engine import PagedEngine
from kvops.hf.engine.options import Options
from kvops.hf.engine.pages import DEVICE_SHARE, PagedCache, on_pages, storage_for
from kvops.hf.engine.prompts import Reader
from kvops.hf.engine.request import Group, Request
from kvops.hf.model import ranks
from kvops.hf.model.eval_mode import in_eval_mode
from kvops.hf.model.patches import check_call, owner_of_generate
from kvops.hf.model.wrappers import inner_model
from kvops.hf.route import route
from kvops.interrupts import CleanUps, complete

Prompt = Sequence[int] | Mapping[str, Any]


class Engine:
    """Requests that come and go, each with its own options. It is for one thread at a time.

    The arguments are `generate_batch`'s, and its options are each request's defaults. Weights, adapters and
    hooks may change between steps: running requests keep their keys, and no later request starts from them.
    """

    _defaults: Any = None  # the config that fills in what the call leaves unset, if not the model's
    _memory_share = DEVICE_SHARE
    _watched = True  # whether a user's code may run while it has requests
    _remembers = True  # finished requests' tokens, even with no `cache`

    def __init__(
        self,
        model: Any,
        generation_config: Any = None,
        *,
        seed: int | None = None,
        tokenizer: Any = None,
        cache: PagedCache | None = None,
        max_bytes: int | None = None,
        kv_dtype: torch.dtype | None = None,
        compile: bool = False,
        fuse: bool = True,
        **default_options: Any,
    ) -> None:
        check_call(model, kv_dtype)
        self._model = owner_of_generate(model)
        self._inner, self._runner_options = inner_model(self._model), {"compile": compile, "fuse": fuse}
        self._storage = storage_for(self._inner, cache, kv_dtype, max_bytes, self._memory_share)
        defaults = self._defaults or self._model.generation_config
        given = default_options | ({} if seed is None else {"seed": seed})
        self._options = _with_batching(
            Options.of_call(self._inner, generation_config, given, defaults, tokenizer)
        )
        self._reader, self._prompts = Reader(self._inner, self._options, self._seed()), 0

        self._requests: dict[str, Request] = {}  # until they are reported as ended
        self._ended: dict[Request, None] = {}  # those of them that ended outside a step that returned
        self._backend: PagedEngine | PaddedEngine | None = None  # it can be made again from the requests
        self._modules: list[Any] = []
        self._until, self._closed = CleanUps(), False
        weakref.finalize(self, self._until.close).atexit = False

    @property
    def pending(self) -> int:
        """How many requests have not yet been reported as ended."""
        return len(self._requests)

    def add(self, prompt: Prompt, **options: Any) -> list[str]:
        """Checks it. Returns its requests' ids, one for each of `num_return_sequences`.

        A prompt is a list of token ids, or a mapping with "input_ids" and any options.
        """
        name = f"the prompt (req_{self._reader.index(self._prompts)})"
        group = self._reader.read(self._prompts, prompt, name, options)
        self._ready().check(group[0], name)
        self._prompts += 1
        self._enqueue(self._reader.accept(group))
        return [request.name for request in group]

    def step(self) -> list[Output]:
        """One pass. Returns an output for each request that got a token or ended."""
        outputs = list(map(output_of, requests := self._advance()))
        if requests and self._report(requests) == 0 and self._backend is not None:
            self._wait_for_ranks()
        return outputs

    def cancel(self, request_id: str) -> None:
        """The next step reports it. An id that has ended is ignored."""
        if not isinstance(request_id, str):
            raise TypeError(f"request_id is {request_id!r}: expected one of the ids that `add` returned")
        if (request := self._requests.get(request_id)) is not None and not request.finish_reason:
            self._ended[request], request.finish_reason = None, "cancelled"

    def release(self) -> None:
        """Give all memory back. Running requests are computed again, and lose nothing."""
        self._drop_backend()
        if self._storage.cache is not None:
            self._storage.cache._release_if_idle()

    def close(self) -> None:
        """Drop all requests, and give the memory back. A `cache` keeps its prefixes."""
        self._closed, self._requests, self._ended = True, {}, {}
        self._drop_backend()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self.close()

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError("an Engine cannot be pickled or copied")

    def _seed(self) -> int:
        seed = self._options.seed
        if seed is None:  # a greedy job leaves torch's generator as it is
            generator = (
                None if self._options.config.do_sample else torch.Generator().set_state(torch.get_rng_state())
            )
            seed = int(torch.randint(2**62, (), device="cpu", generator=generator))
        return ranks.least_of(self._inner, seed)

    def _enqueue(self, group: Group) -> None:
        backend, self._backend = self._ready(), None  # so that after Ctrl-C here a new one is made
        self._requests |= {request.name: request for request in group}
        backend.add(group)
        self._backend = backend

    def _advance(self) -> list[Request]:
        """The requests that a pass gave a token, and those that have ended. `_report` lets them go."""
        self._check_open()
        if len(self._ended) == len(self._requests) and self._backend is None:
            return list(self._ended)
        try:
            self._ready()
            while (requests := in_eval_mode(self._model, self._modules, self._step_if_current)) is None:
                self._route()
        except BaseException:
            self._drop_backend()
            raise
        return [*self._ended, *requests]

    @torch.no_grad()
    def _step_if_current(self) -> list[Request] | None:
        assert self._backend is not None
        if not self._backend.is_current():
            return None
        if self._ended:
            self._backend.drop_ended()
        return self._backend.step()

    def _report(self, requests: list[Request]) -> int:
        """Returns how many are still pending."""
        for request in requests:
            if request.finish_reason:
                self._requests.pop(request.name, None)
        self._ended = {}
        return len(self._requests)

    def _wait_for_ranks(self) -> None:
        if isinstance(self._backend, PaddedEngine):
            in_eval_mode(self._model, self._modules, self._backend.wait_for_ranks)

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("the engine is closed")

    def _ready(self) -> PagedEngine | PaddedEngine:
        self._check_open()
        if self._backend is None:
            self._route()
        assert self._backend is not None
        return self._backend

    def _route(self) -> None:
        self._modules = list(self._model.modules())
        try:
            in_eval_mode(self._model, self._modules, self._follow_route)
        except BaseException:
            self._drop_backend()
            raise

    def _follow_route(self) -> None:
        """Keep the back end if it can serve the model as it is now, or move the requests to a new one."""
        capture.make_room(self._inner.device)
        way, backend = route.of_requests(self._model, fuse=self._runner_options["fuse"]), self._backend
        if backend is not None and backend.follows(way):
            return
        chunk, begun = self._options.config.prefill_chunk_size, {}
        if isinstance(backend, PagedEngine) and way.cache != "pages":
            begun = dense_copies(self._inner, backend.sequences(), self._storage.kv_dtype)
        self._drop_backend()
        if way.cache == "pages":
            paged = on_pages(self._inner, way, self._storage, self._until, **self._runner_options)
            backend = PagedEngine(paged, way, chunk, watched=self._watched, remembers=self._remembers)
        else:
            way.warn_of_batches()
            backend = PaddedEngine(self._model, way, self._storage, chunk, begun, **self._runner_options)
            self._until.at_close(backend.close)
        for request in self._requests.values():
            if not request.finish_reason:
                backend.add([request])
        self._backend = backend

    def _drop_backend(self) -> None:
        complete(self._keep_only_requests)

    def _keep_only_requests(self) -> None:
        self._backend = None
        for request in self._requests.values():
            request.length = len(request.tokens)
            if request.finish_reason:
                self._ended[request] = None
        self._until.close()


def _with_batching(options: Options) -> Options:
    """A `continuous_batching_config` has a seed, and may ask for log-probabilities."""
    if (batching := options.config.continuous_batching_config) is None:
        return options
    batching = ContinuousBatchingConfig(**batching) if isinstance(batching, dict) else batching
    seed = batching.seed if options.seed is None else options.seed
    return options.with_own(
        {"seed": seed, "return_logprobs": options.return_logprobs or batching.return_logprobs}
    )
