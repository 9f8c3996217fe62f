"""The code that a forward pass can reach, found by following the names in the libraries' functions.

A CUDA graph replays no Python, so `Snapshot` uses this walk to find monkey patches: code that no known
library (see origins.py) wrote. A name that a function uses may be a global, an attribute of a module that the
function names, or a method of any class in the model. So a function that was replaced anywhere on the way is
found, and a patch that no pass can reach does not count.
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
# The parts of torch that compute. Debuggers and launchers patch torch's other parts, and change no result.
_TORCH = {"torch", "torch.nn", "torch.nn.functional", "torch.linalg", "torch.special", "torch.fft"}
_TORCH_PACKAGES = ("torch.nn.modules.", "torch.nn.utils.")
MAX_CACHED = 512


class CallGraph:
    """All the code that the entry points of `classes`, and the functions in `sources`, may call.

    Attributes:
        foreign: the callables that no library wrote, each with the class whose method it is, or None.
        facts: a hashable record of what each followed name referred to.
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
        """Whether every followed name still refers to the same object, and no class gained an attribute."""
        try:
            same = all(map(operator.is_, map(operator.getitem, self._tables, self._keys), self._values))
        except KeyError:
            return False
        return same and list(map(len, self._bases.values())) == self._sizes

    def _look_up(
        self, table: Mapping[str, Any], names: Iterable[str], owner: type | None = None
    ) -> list[Any]:
        """Find the callables and modules that a namespace has under `names`, and return them.

        Each is recorded for `untouched`. The callables are queued for a visit, except a library's own
        third-party imports. `owner` is the class whose `__dict__` `table` is, if any.
        """
        found = [(name, x) for name in names if _is_code(x := table.get(name))]
        self._slots |= {(id(table), name): (table, name, x) for name, x in found}
        code = [x for _, x in found if not isinstance(x, types.ModuleType)]
        self._pending += [
            (x, owner) for x in code if owner or is_library_code(x) or not is_dependency(x, table)
        ]
        return [x for _, x in found]

    def _add_names(self, names: set[str]) -> None:
        """Treat `names` as possible method names, and look the new ones up in every class found so far."""
        names, self._names = names - self._names, self._names | names
        for base, table in self._bases.items() if names else ():
            self._look_up(table, names, base)

    def _add_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Follow the names that a function uses: as methods, as globals, and in the modules that it names."""
        names, tables = _names_in(code), [namespace]
        self._add_names(names)
        for table in tables:
            modules = [x for x in self._look_up(table, names) if isinstance(x, types.ModuleType)]
            tables += [vars(x) for x in modules if is_followed(x) and all(vars(x) is not t for t in tables)]

    def _visit(self, x: Any, owner: type | None) -> None:
        """Take one step of the walk: look inside a class or a library's callable, or record foreign code."""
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
    """A `CallGraph`, cached for as long as its code is unchanged, since a walk takes milliseconds."""
    graph = _cached_graphs.get((classes, sources))
    if graph is None or not graph.untouched():
        graph = CallGraph(classes, sources)
        if len(_cached_graphs) >= MAX_CACHED:
            _cached_graphs.clear()
        if not graph.foreign and not any(map(_may_hold_a_model, classes)):
            _cached_graphs[classes, sources] = graph
    return graph


def is_library_code(x: Any) -> bool:
    """Whether a known library wrote this function, or this object's class. What it wraps is not checked."""
    if isinstance(x, types.BuiltinFunctionType):
        return x.__module__ not in sys.modules or from_library(x)
    return from_library(x if isinstance(x, types.FunctionType) else type(x))


def is_unpatched(x: Any) -> bool:
    """Whether known libraries wrote this callable and all that it wraps. Their callees are not checked."""
    return is_library_code(x) and all(map(is_unpatched, wrapped_by(x)))


def is_followed(x: Any) -> bool:
    """Whether the walk looks inside this function or module. It skips kvops, the stdlib and most of torch."""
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
    """The values in a function's closure."""
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the cell is empty
            yield cell.cell_contents


def _names_in(code: types.CodeType) -> set[str]:
    """The global and attribute names that `code` and its nested functions use."""
    inner = [_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    return set(code.co_names).union(*inner)


def _is_code(x: Any) -> bool:
    """Whether the walk cares about a value in a namespace: a callable, a property or a module."""
    if isinstance(x, type):
        return from_library(x)  # any other class is a dependency's, such as an exception type
    return callable(x) or isinstance(x, types.ModuleType | property | classmethod)


def _is_stdlib(x: Any) -> bool:
    """Whether a function, class or module comes from Python's standard library."""
    package = namespace_of(x).get("__name__", "").partition(".")[0]
    return package in sys.stdlib_module_names and from_library(x)


def _may_hold_a_model(kind: type) -> bool:
    """Whether caching this class could keep a model alive, as a user's or a parametrized class may."""
    return not from_library(kind) or kind.__module__ == parametrize.__name__


def _identity(x: Any) -> Any:
    """A value that is equal only for the same object, and does not keep the object alive."""
    return weakref.ref(x) if isinstance(x, types.FunctionType | type) else id(x)
