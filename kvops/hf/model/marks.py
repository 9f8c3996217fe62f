"""Which objects their user has called `replayable`. A mark is on one object, and no copy has it."""

import types
import weakref
from typing import Any

_marks: dict[Any, Any] = {}  # by id. Each value keeps that id from passing to another object unnoticed


def mark(x: Any) -> None:
    key, function = _key(x), getattr(x, "__func__", None)
    try:
        owner = x.__self__ if isinstance(x, types.MethodType) else x
        _marks[key] = weakref.ref(owner, lambda _, forget=_marks.pop: forget(key, None)), function  # type: ignore[misc]
    except TypeError:  # it takes no weak reference
        _marks[key] = x


def is_marked(x: Any) -> bool:
    """Whether `x` or its class has the mark. A method also has that of its function, or of its object."""
    if not _marks:
        return False
    if isinstance(x, types.MethodType):
        of_its_class = getattr(type(x.__self__), getattr(x, "__name__", ""), None) is x.__func__
        return _key(x) in _marks or is_marked(x.__func__) or (of_its_class and is_marked(x.__self__))
    return id(x) in _marks or id(type(x)) in _marks


def _key(x: Any) -> Any:
    return (id(x.__func__), id(x.__self__)) if isinstance(x, types.MethodType) else id(x)
