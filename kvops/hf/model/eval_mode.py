"""Running a model as transformers' continuous batching does, and leaving it as it was."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

from kvops.hf.model import facts
from kvops.hf.model.internals import unpaged_settings
from kvops.interrupts import finishing

T = TypeVar("T")


class EvalMode:
    """Without dropout or checkpointing, and with a "paged|..." attention's plain form, which takes a mask.

    It knows the modules and configs that the model had when it was made.
    """

    def __init__(self, model: Any) -> None:
        self._attributes: list[Any] = list(map(vars, model.modules()))
        self._configs = model.config, facts.text_config(model)

    def run(self, function: Callable[[], T]) -> T:
        training = filter(operator.itemgetter("training"), self._attributes)
        changes = [(table, "training", False) for table in training] + unpaged_settings(self._configs)
        if not changes:
            return function()
        before = [(table, name, table[name]) for table, name, _ in changes]
        with finishing(lambda: _assign(before)):
            _assign(changes)
            return function()


def _assign(changes: list[tuple[dict[str, Any], str, Any]]) -> None:
    for table, name, value in changes:
        table[name] = value
