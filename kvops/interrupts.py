"""Clean-ups and locks that a KeyboardInterrupt cannot cut short.

Ctrl-C may raise between any two lines, and so inside a `finally` block or just before a `with` block's exit.
A change or a clean-up that must finish is therefore idempotent: it runs once inside a `try`, and again if
anything raised.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


def complete(change: Callable[..., Any], *args: Any) -> None:
    """Runs the idempotent `change(*args)` to its end: if interrupted, runs it again and re-raises."""
    try:
        change(*args)
    except BaseException:
        change(*args)
        raise


@contextlib.contextmanager
def finishing(clean_up: Callable[[], Any]) -> Iterator[None]:
    """A `try`/`finally` whose idempotent `clean_up` runs again if it is itself interrupted.

    If an interrupt skips the `with` block's exit, the clean-up runs when this generator is collected.
    """
    try:
        yield
        clean_up()
    except BaseException:
        clean_up()
        raise


def holding(context: Any, function: Callable[..., T], *args: Any) -> T:
    """Returns `function(*args)`, called inside `context`, which is a lock or a mode.

    The `with` is on one line, so that no line at which Ctrl-C could land lies between the call and the exit.
    """
    with context: return function(*args)  # fmt: skip  # noqa: E701


class CleanUps:
    """An `ExitStack` of idempotent clean-ups. Register each before making the change that it undoes.

    A clean-up is removed only after it has run, so calling `close` again finishes an interrupted `close`.
    """

    def __init__(self) -> None:
        self._clean_ups: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []

    def at_close(self, clean_up: Callable[..., Any], *args: Any) -> None:
        """Registers `clean_up(*args)` for `close` to run."""
        self._clean_ups.append((clean_up, args))

    def close(self) -> None:
        """Runs the clean-ups, the latest first.

        Each runs in an empty `contextvars` context: the garbage collector may call `close` in the middle of
        an unrelated graphed function, whose recording a clean-up must not see.
        """
        while self._clean_ups:
            clean_up, args = self._clean_ups[-1]
            try:
                contextvars.Context().run(clean_up, *args)
            except Exception:
                self._clean_ups.pop()  # a retry would fail again, and block the remaining clean-ups
                raise
            self._clean_ups.pop()


@contextlib.contextmanager
def cleaning_up() -> Iterator[CleanUps]:
    """Yields a new `CleanUps`, and closes it when the block ends, even after Ctrl-C."""
    with finishing((clean_ups := CleanUps()).close):
        yield clean_ups
