"""The code that a forward pass can reach, found by following the names in the libraries' functions.

A name that a function uses may be a global, an attribute of a module that it names, or a method of any class
in the model. So a function that was replaced anywhere on the way is found, and one elsewhere does not count.
"""

import contextlib
import functools
import operator
import sys
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.utils import parametrize

from kvops.hf.model.origins import from_library, is_dependency, namespace_of

Source = tuple[types.CodeType, str]  # a function's code, and its module's name

_OPERATORS = ("add", "sub", "mul", "truediv", "matmul", "pow")
# What `generate`, torch and Python call without a library's function naming it.
_ENTRY_POINTS = {
    *("forward", "prepare_inputs_for_generation", "__call__", "__getattr__", "__getattribute__"),
    *("__torch_function__", "__torch_dispatch__", "__iter__", "__getitem__", "__neg__"),
    *(f"__{side}{name}__" for name in _OPERATORS for side in ("", "r", "i")),
}
# The parts of torch that compute. Debuggers and launchers patch the others, and change no result.
_TORCH = {"torch", "torch.nn", "torch.nn.functional", "torch.linalg", "torch.special", "torch.fft"}
_TORCH_PACKAGES = ("torch.nn.modules.", "torch.nn.utils.")
MAX_CACHED = 512


class CallGraph:
    """All that these classes' entry points and these functions reach.

    `foreign` has what is no library's, each with the class that it is a method of, if it is one.
    """

    def __init__(self, classes: Iterable[type], sources: Iterable[Source]) -> None:
        self.foreign: list[tuple[Any, type | None]] = []
        self._slots: dict[tuple[int, str], tuple[Mapping[str, Any], str, Any]] = {}  # by the table's id
        self._bases: dict[type, Mapping[str, Any]] = {}
        self._names, self._visited = set[str](), set[Any]()
        self._pending: list[tuple[Any, type | None]] = [(kind, None) for kind in (torch.Tensor, *classes)]
        self._add_names(_ENTRY_POINTS)
        for code, module in sources:
            self._add_code(code, vars(sys.modules[module]))
        while self._pending:
            self._visit(*self._pending.pop())
        self._sizes = list(map(len, self._bases.values()))
        self._tables, self._keys, self._values = zip(*self._slots.values(), strict=True)
        self.facts = frozenset(zip(self._keys, map(_identity, self._values), strict=True))

    def untouched(self) -> bool:
        try:
            same = all(map(operator.is_, map(operator.getitem, self._tables, self._keys), self._values))
        except KeyError:
            return False
        return same and list(map(len, self._bases.values())) == self._sizes

    def _look_up(
        self, table: Mapping[str, Any], names: Iterable[str], owner: type | None = None
    ) -> list[Any]:
        """The code and the modules that `table` has under those names, which are visited in their turn."""
        found = [(name, x) for name in names if _is_code(x := table.get(name))]
        self._slots |= {(id(table), name): (table, name, x) for name, x in found}
        code = [x for _, x in found if not isinstance(x, types.ModuleType)]
        self._pending += [
            (x, owner) for x in code if owner or is_library_code(x) or not is_dependency(x, table)
        ]
        return [x for _, x in found]

    def _add_names(self, names: set[str]) -> None:
        names, self._names = names - self._names, self._names | names
        for base, table in self._bases.items() if names else ():
            self._look_up(table, names, base)

    def _add_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        names, tables = _names_in(code), [namespace]
        self._add_names(names)
        for table in tables:
            modules = [x for x in self._look_up(table, names) if isinstance(x, types.ModuleType)]
            tables += [vars(x) for x in modules if is_followed(x) and all(vars(x) is not t for t in tables)]

    def _visit(self, x: Any, owner: type | None) -> None:
        if (id(x), owner) in self._visited:
            return
        self._visited.add((id(x), owner))
        if isinstance(x, type):
            for base in x.__mro__:
                if base not in self._bases and not _is_stdlib(base):
                    table = self._bases[base] = vars(base)
                    self._look_up(table, self._names & table.keys(), base)
        elif not is_library_code(x):
            self.foreign.append((x, owner))
        else:
            self._pending += [(inner, owner) for inner in wrapped_by(x)]
            if not isinstance(x, types.FunctionType):
                self._pending.append((type(x), None))
            elif is_followed(x):
                self._add_code(x.__code__, x.__globals__)


_cached_graphs: dict[Any, CallGraph] = {}


def call_graph(classes: frozenset[type], sources: frozenset[Source]) -> CallGraph:
    """A walk takes milliseconds, so its result is kept while it holds."""
    graph = _cached_graphs.get((classes, sources))
    if graph is None or not graph.untouched():
        graph = CallGraph(classes, sources)
        if len(_cached_graphs) >= MAX_CACHED:
            _cached_graphs.clear()
        if not graph.foreign and not any(map(_may_hold_a_model, classes)):
            _cached_graphs[classes, sources] = graph
    return graph


def is_library_code(x: Any) -> bool:
    """`x` is a function or any other callable. What it wraps is not looked at."""
    if isinstance(x, types.BuiltinFunctionType):
        return x.__module__ not in sys.modules or from_library(x)
    return from_library(x if isinstance(x, types.FunctionType) else type(x))


def is_unpatched(x: Any) -> bool:
    """Whether a library wrote this function and all that it wraps, whatever those call."""
    return is_library_code(x) and all(map(is_unpatched, wrapped_by(x)))


def is_followed(x: Any) -> bool:
    """Whether the names in this library function, or the attributes of this module, are looked up."""
    name = namespace_of(x).get("__name__", "")
    package = name.partition(".")[0]
    if package == "torch":
        return name in _TORCH or name.startswith(_TORCH_PACKAGES)
    return package != "kvops" and not _is_stdlib(x) and name in sys.modules and from_library(x)


def wrapped_by(x: Any) -> list[Any]:
    """The callables inside a library's wrapper. A decorator often keeps what it wraps only in a cell."""
    if isinstance(x, types.FunctionType):
        inner = [y for cell in _cells(x) for y in (cell if isinstance(cell, tuple | list) else [cell])]
        inner.append(vars(x).get("__wrapped__"))
    elif isinstance(x, functools.partial):
        inner = [x.func, *x.args, *x.keywords.values()]
    elif isinstance(x, property):
        inner = [x.fget]
    elif isinstance(x, types.MethodType | classmethod | staticmethod):
        inner = [x.__func__]
    else:
        inner = [getattr(x, "__dict__", {}).get("__wrapped__")]
    return [y for y in inner if callable(y) and not isinstance(y, type)]


def _cells(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the cell is empty
            yield cell.cell_contents


def _names_in(code: types.CodeType) -> set[str]:
    inner = [_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    return set(code.co_names).union(*inner)


def _is_code(x: Any) -> bool:
    if isinstance(x, type):
        return from_library(x)  # any other that a library names is its dependency's, such as an exception
    return callable(x) or isinstance(x, types.ModuleType | property | classmethod)


def _is_stdlib(x: Any) -> bool:
    package = namespace_of(x).get("__name__", "").partition(".")[0]
    return package in sys.stdlib_module_names and from_library(x)


def _may_hold_a_model(kind: type) -> bool:
    return not from_library(kind) or kind.__module__ == parametrize.__name__


def _identity(x: Any) -> Any:
    """Equal only for the same object, which it does not keep alive."""
    return weakref.ref(x) if isinstance(x, types.FunctionType | type) else id(x)
