"""Clean-ups and locks that Ctrl-C cannot cut short.

It may land between any two lines, and so inside a `finally` block or just before a `with` block's exit. What
must happen is therefore written so that it can run twice: once inside a `try`, and again if anything raised.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


def complete(change: Callable[..., Any], *args: Any) -> None:
    """Once `change(*args)` has begun, it is carried out to its end."""
    try:
        change(*args)
    except BaseException:
        change(*args)
        raise


@contextlib.contextmanager
def finishing(clean_up: Callable[[], Any]) -> Iterator[None]:
    """`try` and `finally`. If the block's exit is skipped, dropping this generator still cleans up."""
    try:
        yield
        clean_up()
    except BaseException:
        clean_up()
        raise


def holding(context: Any, function: Callable[..., T], *args: Any) -> T:
    """Calls it under a lock or a mode. On one line, so that none lies between the call and the release."""
    with context: return function(*args)  # fmt: skip  # noqa: E701


class CleanUps:
    """An `ExitStack` whose clean-ups can run twice. Add each before making the change that it undoes."""

    def __init__(self) -> None:
        self._clean_ups: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []

    def at_close(self, clean_up: Callable[..., Any], *args: Any) -> None:
        self._clean_ups.append((clean_up, args))

    def close(self) -> None:
        """Each runs in an empty context: the garbage collector may come here in another call's graph."""
        while self._clean_ups:
            clean_up, args = self._clean_ups[-1]
            try:
                contextvars.Context().run(clean_up, *args)
            except Exception:
                self._clean_ups.pop()  # it would only fail again, and keep the others from running
                raise
            self._clean_ups.pop()


@contextlib.contextmanager
def cleaning_up() -> Iterator[CleanUps]:
    with finishing((clean_ups := CleanUps()).close):
        yield clean_ups
