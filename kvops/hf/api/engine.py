"""The public class `Engine`."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self

import torch

from kvops.hf.api.core import EngineCore
from kvops.hf.api.outputs import Output, output_of
from kvops.hf.engine.pages import PagedCache
from kvops.interrupts import holding

Prompt = Sequence[int] | Mapping[str, Any]


class Engine:
    """Requests that come and go, each with its own options. It is for one thread at a time.

    The arguments are `generate_batch`'s, and its options are each request's defaults. Weights, adapters and
    hooks may change between steps: running requests keep their keys, and no later request starts from them.
    """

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
        storage = {"cache": cache, "max_bytes": max_bytes, "kv_dtype": kv_dtype}
        options = {"compile": compile, "fuse": fuse, "seed": seed, "tokenizer": tokenizer, **default_options}
        self._core = EngineCore(model, generation_config, storage | options)
        self._prompts, self._closed, self._stepping = 0, False, threading.Lock()

    @property
    def pending(self) -> int:
        """How many requests have not yet been reported as ended."""
        return len(self._core.requests)

    def add(self, prompt: Prompt, **options: Any) -> list[str]:
        """Checks it. Returns its requests' ids, one for each of `num_return_sequences`.

        A prompt is a list of token ids, or a mapping with "input_ids" and any options.
        """
        core = self._open_core()
        name = f"the prompt (req_{core.reader.index(self._prompts)})"
        group = core.reader.read(self._prompts, prompt, name, options)
        core.check(group, name)
        self._prompts += 1
        core.add(core.reader.accept(group))
        return [request.name for request in group]

    def step(self) -> list[Output]:
        """One pass. Returns an output for each request that got a token or ended."""
        core = self._open_core()
        self._check_not_stepping("step")
        requests = holding(self._stepping, core.step)
        if len(requests) == self.pending > 0 and all(request.finish_reason for request in requests):
            core.wait_for_ranks()
        try:
            return [output_of(core.report(request)) for request in requests]
        except BaseException:
            core.take_back(requests)
            raise

    def cancel(self, request_id: str) -> None:
        """The next step reports it. An id that has ended is ignored."""
        if not isinstance(request_id, str):
            raise TypeError(f"request_id is {request_id!r}: expected one of the ids that `add` returned")
        if request_id in self._core.requests:
            self._core.cancel(self._core.requests[request_id])

    def release(self) -> None:
        """Give all memory back. Running requests are computed again, and lose nothing."""
        self._check_not_stepping("release")
        self._core.release()

    def close(self) -> None:
        """Drop all requests, and give the memory back. A `cache` keeps its prefixes."""
        self._check_not_stepping("close")
        self._closed = True
        self._core.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self.close()

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError("an Engine cannot be pickled or copied")

    def _check_not_stepping(self, method: str) -> None:
        if self._stepping.locked():
            raise RuntimeError(f"{method} was called from inside a step, by a callback or by another thread")

    def _open_core(self) -> EngineCore:
        if self._closed:
            raise RuntimeError("the engine is closed")
        return self._core
