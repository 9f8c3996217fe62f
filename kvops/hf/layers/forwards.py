"""The types of a twin's replacement forwards, and ways to derive one from a module's own function."""

import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

from torch.nn import Module

# A `torch.nn.Module`, or its twin, whose children and settings are read by name. torch annotates every such
# attribute as `Tensor | Module`, so a type checker would reject most uses of one.
AnyModule = Any
Forward = Callable[..., Any]  # takes the twin first, as a method does
Methods = Mapping[tuple[Module, str], Forward]  # replacements, keyed by (module, method name)


def rebuilt(
    function: types.FunctionType, swap: Callable[[Any], Any], namespace: dict[str, Any] | None = None
) -> types.FunctionType:
    """A copy of `function` with `swap` applied to each value in its closure, and `namespace` as globals.

    Cells that `swap` leaves alone stay shared. If nothing would differ, `function` itself is returned.
    """
    cells = list(function.__closure__ or ())
    for i, cell in enumerate(cells):
        is_empty = cell == types.CellType()
        if not is_empty and (swapped := swap(cell.cell_contents)) is not cell.cell_contents:
            cells[i] = types.CellType(swapped)
    if namespace is None and all(a is b for a, b in zip(cells, function.__closure__ or (), strict=True)):
        return function
    globals_ = namespace or function.__globals__
    result = types.FunctionType(function.__code__, globals_, None, function.__defaults__, tuple(cells))
    result.__kwdefaults__ = function.__kwdefaults__
    vars(result).update(vars(function))
    return result


def in_plain_torch(forward: Any) -> Forward:
    """A copy of `forward` that calls the plain torch versions of the functions in its source file.

    transformers decorates those functions to swap in the GPU kernels of optional packages, which a probe on
    the CPU cannot run. The copy's globals have the functions without their decorators.
    """
    inner = inspect.unwrap(forward)
    namespace = dict(inner.__globals__)
    for name, x in inner.__globals__.items():
        plain = inspect.unwrap(x) if inspect.isfunction(x) else None
        if inspect.isfunction(plain) and plain.__globals__ is inner.__globals__:
            namespace[name] = rebuilt(plain, lambda x: x, namespace)
    return rebuilt(inner, lambda x: x, namespace)
