"""An engine that lives for one run over some prompts."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from typing import Any

from kvops.hf.api.engine import Engine
from kvops.hf.engine.options import Options
from kvops.hf.engine.pages import DEVICE_SHARE
from kvops.hf.engine.prompts import Reader
from kvops.hf.engine.request import Group, Request
from kvops.interrupts import finishing
from kvops.ops.checks import integer

Numbered = Iterable[tuple[int, Any]]  # prompts, each with its place in the inputs


class Job(Engine):
    """`max_new_tokens` may be a list, with one for each prompt. `name` says which prompt is at a place."""

    _remembers = False

    def __init__(
        self,
        model: Any,
        generation_config: Any,
        arguments: dict[str, Any],
        *,
        defaults: Any = None,
        memory_share: float = DEVICE_SHARE,
        name: Callable[[int], str] | None = None,
    ) -> None:
        self._defaults, self._memory_share = defaults, memory_share
        self._name = name or (lambda place: f"inputs[{place}] (req_{self._reader.index(place)})")
        lengths: Any = arguments.get("max_new_tokens")
        lengths = lengths.tolist() if hasattr(lengths, "tolist") else lengths
        self._lengths = list(lengths) if isinstance(lengths, Iterable) else None
        if lengths is not None:
            arguments = arguments | {"max_new_tokens": lengths if self._lengths is None else 1}
        super().__init__(model, generation_config, **arguments)

    @property
    def options(self) -> Options:
        return self._options

    def numbered(self, inputs: Any) -> Numbered:
        if (
            isinstance(inputs, str | bytes | set)
            or hasattr(inputs, "keys")
            or not isinstance(inputs, Iterable)
        ):
            raise TypeError(f"inputs is a {type(inputs).__name__}: expected a list of prompts")
        if self._lengths is not None and isinstance(inputs, Sized) and len(self._lengths) != len(inputs):
            raise ValueError(
                f"max_new_tokens has {len(self._lengths)} entries: "
                f"expected one for each of {len(inputs)} prompts"
            )
        return enumerate(inputs)

    def check(self, prompts: Numbered) -> None:
        """Refuse now what a lazy `run` would refuse only when it comes to it."""

        def need(read: tuple[Group, str]) -> int:
            request = read[0][0]
            return request.start if request.options.open_ended else request.limit

        self._watched, reader = self._options.calls_users_code, Reader(self._inner, self._options, 0)
        for group, name in heapq.nlargest(1, self._read(prompts, reader), key=need):
            self._ready().check(group[0], name)

    def run(self, prompts: Numbered, *, lazy: bool, watched: bool) -> Generator[Request, None, None]:
        """Requests as they finish. Unless `lazy`, every prompt is read and checked before any work.

        `watched` is whether `prompts` or the caller might change the model meanwhile.
        """
        with finishing(self.close):
            unread = self._read(prompts, self._reader)
            if not lazy:
                groups = list(unread)
                unread, watched = (
                    iter(groups),
                    watched or any(x[0].options.calls_users_code for x, _ in groups),
                )
            self._watched = watched or self._options.calls_users_code
            while self._feed(unread, lazy):
                self._report(requests := self._advance())
                for request in [request for request in requests if request.finish_reason]:
                    if request.error is not None:
                        raise request.error
                    yield request
            self._wait_for_ranks()

    def _feed(self, unread: Iterator[tuple[Group, str]], lazy: bool) -> int:
        """Add as many requests as could start now, or all. Returns how many are pending."""
        wanted = self._ready().wanted()
        while (wanted > 0 or not lazy or not self.pending) and (read := next(unread, None)):
            group, name = read
            self._ready().check(group[0], name)
            self._enqueue(group)
            wanted -= len(group)
        return self.pending

    def _read(self, prompts: Numbered, reader: Reader) -> Iterator[tuple[Group, str]]:
        lengths, count = self._lengths, 0
        for place, prompt in prompts:
            name, own, count = self._name(place), {}, count + 1
            if lengths is not None:
                if place >= len(lengths):
                    raise ValueError(f"max_new_tokens has {len(lengths)} entries, and none for {name}")
                own["max_new_tokens"] = integer(f"max_new_tokens[{place}]", lengths[place], 1)
            yield reader.accept(reader.read(place, prompt, name, own)), name
        if lengths is not None and count < len(lengths):
            raise ValueError(f"max_new_tokens has {len(lengths)} entries, but there were {count} prompts")
