"""Which objects their user has called `replayable`. A mark is on one object, and no copy has it."""

import types
import weakref
from typing import Any


class IdentitySet:
    """Objects by identity, held weakly if they allow it. A method is known by its function and its object."""

    def __init__(self) -> None:
        self.held: dict[Any, Any] = {}  # each value keeps its key's ids from passing to others unnoticed

    def add(self, x: Any) -> None:
        key, function, forget = _key(x), getattr(x, "__func__", None), self.held.pop
        try:
            owner = x.__self__ if isinstance(x, types.MethodType) else x
            self.held[key] = weakref.ref(owner, lambda _: forget(key, None)), function
        except TypeError:  # it takes no weak reference
            self.held[key] = x

    def __contains__(self, x: Any) -> bool:
        return _key(x) in self.held


_marks = IdentitySet()
mark = _marks.add


def is_marked(x: Any) -> bool:
    """Whether `x` or its class has the mark. A method also has that of its function, or of its object."""
    if not _marks.held:
        return False
    if isinstance(x, types.MethodType):
        of_its_class = getattr(type(x.__self__), getattr(x, "__name__", ""), None) is x.__func__
        return x in _marks or is_marked(x.__func__) or (of_its_class and is_marked(x.__self__))
    return x in _marks or type(x) in _marks


def _key(x: Any) -> Any:
    return (id(x.__func__), id(x.__self__)) if isinstance(x, types.MethodType) else id(x)
