"""Records the objects that the user has marked with `kvops.hf.replayable`, as safe to replay in a graph.

A mark is on one object, and no copy of the object has it.
"""

import types
import weakref
from typing import Any


class IdentitySet:
    """A set by identity, which holds objects weakly if they allow it.

    A bound method is a new object at each access, so it is identified by its function and its `__self__`.
    """

    def __init__(self) -> None:
        # A key is made of ids. Its value holds the objects, or drops the key when they die and free the ids.
        self.held: dict[Any, Any] = {}

    def add(self, x: Any) -> None:
        key, function, forget = _key(x), getattr(x, "__func__", None), self.held.pop
        try:
            owner = x.__self__ if isinstance(x, types.MethodType) else x
            self.held[key] = weakref.ref(owner, lambda _: forget(key, None)), function
        except TypeError:  # the object takes no weak reference
            self.held[key] = x

    def __contains__(self, x: Any) -> bool:
        return _key(x) in self.held


_marks = IdentitySet()
mark = _marks.add


def is_marked(x: Any) -> bool:
    """Whether `x` or its class is marked. A bound method also has its function's mark, or its object's."""
    if not _marks.held:
        return False
    if isinstance(x, types.MethodType):
        of_its_class = getattr(type(x.__self__), getattr(x, "__name__", ""), None) is x.__func__
        return x in _marks or is_marked(x.__func__) or (of_its_class and is_marked(x.__self__))
    return x in _marks or type(x) in _marks


def _key(x: Any) -> Any:
    """The identity under which `IdentitySet` stores `x`."""
    return (id(x.__func__), id(x.__self__)) if isinstance(x, types.MethodType) else id(x)
