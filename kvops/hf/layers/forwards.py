"""What a replacement forward is, and how one is made from a module's own."""

import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

from torch.nn import Module

# A `torch.nn.Module`, or its twin, whose children and settings are read by name. torch annotates every such
# attribute as `Tensor | Module`, so a type checker would reject most uses of one.
AnyModule = Any
Forward = Callable[..., Any]  # takes the twin first, as a method does
Methods = Mapping[tuple[Module, str], Forward]  # by a module and a method's name


def rebuilt(
    function: types.FunctionType, swap: Callable[[Any], Any], namespace: dict[str, Any] | None = None
) -> types.FunctionType:
    """`function` with `swap` applied to its closure, and `namespace` as globals. Other cells stay shared."""
    cells = list(function.__closure__ or ())
    for i, cell in enumerate(cells):
        if cell != types.CellType() and (swapped := swap(cell.cell_contents)) is not cell.cell_contents:
            cells[i] = types.CellType(swapped)
    if namespace is None and all(a is b for a, b in zip(cells, function.__closure__ or (), strict=True)):
        return function
    globals_ = namespace or function.__globals__
    result = types.FunctionType(function.__code__, globals_, None, function.__defaults__, tuple(cells))
    result.__kwdefaults__ = function.__kwdefaults__
    vars(result).update(vars(function))
    return result


def in_plain_torch(forward: Any) -> Forward:
    """`forward`, with its module's functions out of the decorators that would swap in a package's kernels."""
    inner = inspect.unwrap(forward)
    namespace = dict(inner.__globals__)
    for name, x in inner.__globals__.items():
        plain = inspect.unwrap(x) if inspect.isfunction(x) else None
        if inspect.isfunction(plain) and plain.__globals__ is inner.__globals__:
            namespace[name] = rebuilt(plain, lambda x: x, namespace)
    return rebuilt(inner, lambda x: x, namespace)
