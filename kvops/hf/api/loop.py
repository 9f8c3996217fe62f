"""The loop over an engine that the batch calls, `score` and the command share."""

import copy
import heapq
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any

from tqdm.auto import tqdm

from kvops.hf.api.engine import Engine
from kvops.hf.api.stats import savings, totals_of
from kvops.hf.engine.options import Options
from kvops.hf.engine.request import Group, Request
from kvops.interrupts import finishing

# A prompt's index among the inputs, the prompt, what errors call it, and its own options.
Numbered = tuple[int, Any, str, Mapping[str, Any]]


def default_options(engine: Engine) -> Options:
    """The options of a request that has none of its own."""
    return engine._defaults


def read(engine: Engine, prompts: Iterable[Numbered]) -> Iterator[Group]:
    """Each prompt's requests, read when they are asked for."""
    return (engine._reader.accept(engine._reader.read(*prompt)) for prompt in prompts)


def check(engine: Engine, prompts: Iterable[Numbered]) -> None:
    """Refuse now what a lazy `run` would refuse only when it comes to it. No request is kept."""
    reader = copy.copy(engine._reader)
    requests = (reader.accept(reader.read(*prompt))[0] for prompt in prompts)
    for request in heapq.nlargest(1, requests, key=Request.length_to_fit):
        engine._current_backend().check(request)


def run(engine: Engine, groups: Iterator[Group], *, lazy: bool) -> Generator[Request, None, None]:
    """Yield the requests as they end, and then close the engine. In each step the failed ones come last.

    If `lazy`, groups are taken as rows become free. Otherwise all are read and checked before any work.
    """
    with finishing(engine.close):
        if not lazy:
            groups = iter(listed := list(groups))
            engine._watched |= any(group[0].options.calls_users_code for group in listed)
        while _feed(engine, groups, lazy):
            ended = {engine._report(request): None for request in engine._step() if request.finish_reason}
            yield from sorted(ended, key=lambda request: request.error is not None)
        engine._wait_for_ranks()


def succeeded(requests: Iterator[Request], total: int | None, progress_bar: bool) -> Iterator[Request]:
    """`run`'s requests, for a call that raises at the first failure."""
    bar, totals = tqdm(requests, total=total, unit="request") if progress_bar else None, Counter[str]()
    for request in requests if bar is None else bar:
        if request.error is not None:
            raise request.error
        if bar is not None:
            totals.update(totals_of([request]))
            bar.set_postfix_str(savings(totals), refresh=False)
        yield request


def _feed(engine: Engine, groups: Iterator[Group], lazy: bool) -> bool:
    """Add as many requests as could start now, or unless `lazy` all. Returns whether any is pending."""
    wanted = engine._wanted()
    while (wanted > 0 or not lazy or not engine.pending) and (group := next(groups, None)):
        engine._current_backend().check(group[0])
        engine._enqueue(group)
        wanted -= len(group)
    return bool(engine.pending)
