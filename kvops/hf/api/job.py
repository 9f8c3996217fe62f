"""One call over many prompts: it checks the arguments, and chooses between pages and padded."""

from __future__ import annotations

import heapq
import math
import operator
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import chain
from typing import Any

import torch

from kvops import capture
from kvops.hf.decoding.padded import PaddedBatches
from kvops.hf.engine.loop import Loop
from kvops.hf.engine.options import Options
from kvops.hf.engine.pages import DEVICE_SHARE, Paged, on_pages, storage_for
from kvops.hf.engine.prompts import Numbered, Reader
from kvops.hf.engine.request import Request
from kvops.hf.engine.sampler import Sampler
from kvops.hf.engine.scheduler import Group, Scheduler
from kvops.hf.model.eval_mode import in_eval_mode
from kvops.hf.model.patches import check_call, owner_of_generate
from kvops.hf.model.wrappers import inner_model
from kvops.hf.route import route
from kvops.interrupts import cleaning_up, finishing
from kvops.paged import access


class NeverFits(ValueError, torch.OutOfMemoryError):
    """A request needs more pages than the memory limit allows, even when it runs alone."""


class Job:
    """`defaults` is the config that fills in what the call leaves unset: by default, the model's."""

    ARGUMENTS = ("return_logprobs", "tokenizer", "cache", "max_bytes", "kv_dtype", "compile", "fuse")

    def __init__(
        self,
        model: Any,
        generation_config: Any,
        generation_options: dict[str, Any],
        *,
        seed: int | None = None,
        return_logprobs: bool = False,
        tokenizer: Any = None,
        cache: Any = None,
        max_bytes: int | None = None,
        kv_dtype: torch.dtype | None = None,
        compile: bool = False,
        fuse: bool = True,
        defaults: Any = None,
        memory_share: float = DEVICE_SHARE,
    ) -> None:
        check_call(model, kv_dtype)
        self._model = owner_of_generate(model)
        self._inner, self._runner_options = inner_model(self._model), {"compile": compile, "fuse": fuse}
        self._storage = storage_for(self._inner, cache, kv_dtype, max_bytes)._replace(share=memory_share)
        self._longest: list[Group] = []
        self.options = Options(
            self._inner,
            generation_config,
            generation_options,
            defaults or self._model.generation_config,
            seed=seed,
            return_logprobs=return_logprobs,
            tokenizer=tokenizer,
        )

    def check(self, prompts: Numbered, name: Callable[[int], str]) -> None:
        """Refuse now what a lazy `run` would refuse only when it comes to it."""
        groups = Reader(self._inner, self.options, name).read(prompts)
        need = operator.attrgetter("start" if self.options.open_ended else "limit")
        self._longest = heapq.nlargest(1, groups, key=lambda group: need(group[0]))

    def run(
        self, prompts: Numbered, *, lazy: bool, name: Callable[[int], str] | None = None
    ) -> Generator[Request, None, None]:
        """Requests as they finish. Unless `lazy`, every prompt is read and checked before any work."""
        requests = self._run(prompts, lazy, name)
        modules = None if lazy else list(self._model.modules())
        with finishing(requests.close):
            while request := in_eval_mode(
                self._model, modules or self._model.modules(), next, requests, None
            ):
                yield request

    def _run(
        self, prompts: Numbered, lazy: bool, name: Callable[[int], str] | None
    ) -> Generator[Request, None, None]:
        reader, sampler = Reader(self._inner, self.options, name), Sampler(self.options)
        groups: Iterable[Group] = reader.read(prompts) if lazy else list(reader.read(prompts))
        capture.make_room(self._inner.device)
        unread = iter(groups)
        way = route.of_requests(self._model, fuse=self._runner_options["fuse"])
        if way.cache == "pages":
            with cleaning_up() as until:
                paged = on_pages(self._inner, way, self._storage, until, **self._runner_options)
                list(self._fitting(self._longest, paged, reader))
                fitting = self._fitting(unread, paged, reader)
                scheduler = Scheduler(
                    paged.cache,
                    fitting if lazy else iter(list(fitting)),
                    paged.max_bytes,
                    0 if lazy else math.inf,
                )
                yield from Loop(paged, scheduler, sampler, lazy=lazy)
                if not paged.runner.snapshot.untrusted:
                    return
                unread, way = chain([scheduler.unfinished()], unread), route.of_dense(paged.runner.snapshot)
        way.warn_of_batches()
        yield from PaddedBatches(self._model, sampler, self._storage, way, **self._runner_options).run(
            unread, lazy=lazy
        )

    def _fitting(self, groups: Iterable[Group], paged: Paged, reader: Reader) -> Iterator[Group]:
        """Passes the groups on, raising `NeverFits` at one that is too long for the memory limit."""
        longest = access.length_within(paged.cache, paged.max_bytes)
        for group in groups:
            request = group[0]
            for each in group if self.options.open_ended else ():
                each.limit = min(each.limit, max(longest + 1, each.start + 1))
            if (needed := access.bytes_for(paged.cache, request.limit - 1)) > paged.max_bytes:
                users_limit = paged.max_bytes == self._storage.max_bytes
                limit = "max_bytes is" if users_limit else "the device has room for"
                raise NeverFits(
                    f"{reader.name(request.prompt_index)} has {request.start} tokens and may get "
                    f"{request.limit - request.start} more. "
                    f"They need {needed} bytes, but {limit} {paged.max_bytes}"
                )
            yield group
