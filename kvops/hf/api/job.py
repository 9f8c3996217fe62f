"""One run of an engine over some prompts."""

from __future__ import annotations

import copy
import heapq
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from typing import Any

from kvops.hf.api.core import EngineCore
from kvops.hf.engine.prompts import PromptReader
from kvops.hf.engine.request import Group, Request
from kvops.interrupts import finishing
from kvops.ops.checks import integer

Numbered = Iterable[tuple[int, Any]]  # prompts, each with its place in the inputs


class Job:
    """`max_new_tokens` may be a list, with one for each prompt. `name` says which prompt is at a place.

    A job that is `resumable` may skip places, and still draws the same at the others.
    """

    def __init__(
        self,
        model: Any,
        generation_config: Any,
        arguments: dict[str, Any],
        *,
        name: Callable[[int], str] | None = None,
        resumable: bool = False,
        **settings: Any,
    ) -> None:
        lengths: Any = arguments.get("max_new_tokens")
        lengths = lengths.tolist() if hasattr(lengths, "tolist") else lengths
        self._lengths = list(lengths) if isinstance(lengths, Iterable) else None
        if lengths is not None:
            arguments = arguments | {"max_new_tokens": lengths if self._lengths is None else 1}
        core = self._core = EngineCore(model, generation_config, arguments, remembers=False, **settings)
        core.reader.draws_by_place = resumable
        self._name = name or (lambda place: f"inputs[{place}] (req_{core.reader.index(place)})")
        self.options, core.watched = core.options, core.options.calls_users_code

    def numbered(self, inputs: Any) -> Numbered:
        inputs = self._core.reader.prompts_of(inputs)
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
            return request.prompt_len if request.options.open_ended else request.max_len

        for each in heapq.nlargest(1, self._read(prompts, copy.copy(self._core.reader)), key=need):
            self._core.check(*each)

    def run(self, prompts: Numbered, *, lazy: bool, watched: bool) -> Generator[Request, None, None]:
        """Requests as they end. A step's failed requests come last, with their `error` set.

        Unless `lazy`, every prompt is read and checked before any work.
        `watched` is whether `prompts` or the caller might change the model meanwhile.
        """
        core, unread = self._core, self._read(prompts, self._core.reader)
        with finishing(core.clear):
            if not lazy:
                unread = iter(groups := list(unread))
                watched |= any(group[0].options.calls_users_code for group, _ in groups)
            core.watched |= watched
            while self._feed(unread, lazy):
                ended = [core.report(request) for request in core.step() if request.finish_reason]
                yield from sorted(ended, key=lambda request: request.error is not None)
            core.wait_for_ranks()

    def _feed(self, unread: Iterator[tuple[Group, str]], lazy: bool) -> bool:
        """Add as many requests as could start now, or all. Returns whether any is pending."""
        core, wanted = self._core, self._core.wanted()
        while (wanted > 0 or not lazy or not core.requests) and (read := next(unread, None)):
            core.check(*read)
            core.add(read[0])
            wanted -= len(read[0])
        return bool(core.requests)

    def _read(self, prompts: Numbered, reader: PromptReader) -> Iterator[tuple[Group, str]]:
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
