"""Running a model as transformers' continuous batching does, and leaving it as it was."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from kvops.hf.model.internals import unpaged_settings
from kvops.interrupts import finishing

T = TypeVar("T")


def in_eval_mode(model: Any, modules: Iterable[Any], function: Callable[..., T], *args: Any) -> T:
    """Without dropout or checkpointing, and with a "paged|..." attention's plain form, which takes a mask."""
    changes = [(vars(x), "training", False) for x in modules if x.training] + unpaged_settings(model)
    if not changes:
        return function(*args)
    before = [(table, name, table[name]) for table, name, _ in changes]
    with finishing(lambda: _assign(before)):
        _assign(changes)
        return function(*args)


def _assign(changes: list[tuple[dict[str, Any], str, Any]]) -> None:
    for table, name, value in changes:
        table[name] = value
