"""Records all that a model's Python could branch on, so that a graph is replayed only while it is valid.

A graph fixes which tensors are read, and every setting and branch. Only the tensors' values may change.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import logging
import operator
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from transformers import PreTrainedModel

from kvops.hf.adapters.wrappers import with_adapters_listed
from kvops.hf.internals import NOT_FOR_FORWARD, is_inert
from kvops.hf.origins import from_library
from kvops.torch_internals import (
    HOOK_TABLES,
    MODULE_STATE,
    MODULE_TABLES,
    ambient_hooks,
    observed,
    uncompiled,
    version,
)

_PLAIN = {type(None), bool, int, float, str, bytes, torch.dtype, torch.device, types.BuiltinFunctionType}
_TABLES = {dict, OrderedDict}
_TENSORS = (torch.Tensor, torch.nn.Parameter)
_NOT_OWN = MODULE_STATE | NOT_FOR_FORWARD | {"dynamo_ctx"}
_ROOTS = (torch.nn.Module, PreTrainedModel)
_WRAPPERS = (staticmethod, type(functools.cache(len)))
# People change a model by patching these files' functions, as well as its layers' methods.
_PATCHED_FILES = ("transformers.models.", "transformers.integrations.sdpa_attention")
MAX_FACTS = 400_000  # a hundred times Llama 8B's


class Snapshot:
    """A description of `roots` and all that they reach. It keeps their tensors' memory alive.

    `facts` is the hashable description. `stock` is False if the objects reach code or data from outside the
    known libraries, which might read anything. `complete` is the same, except that `of_model` also clears it
    while one of torch's tracers is active.
    """

    def __init__(self, roots: list[Any], device: torch.device | None = None) -> None:
        self.complete, self._device = True, device
        # Where things were found, so that `untouched` can check them without walking the objects again.
        self._tables: list[dict[Any, Any]] = []
        self._slots: tuple[list[dict[Any, Any]], list[Any]] = [], []  # a table and a key for each
        self._views: list[Iterable[Any]] = []
        self._tensors: list[torch.Tensor] = []
        self.facts = tuple(self._describe(roots))
        self.stock = self.complete
        self._numbers, self._contents = self._current_state()
        self._memory = list(map(torch.Tensor.untyped_storage, self._tensors))

    def untouched(self) -> bool:
        """Whether nothing was added, removed or replaced since. It takes a tenth of a new snapshot's time."""
        numbers, contents = self._current_state()
        return numbers == self._numbers and all(map(operator.is_, contents, self._contents))

    def _current_state(self) -> tuple[list[int], list[Any]]:
        contents = [*map(dict.get, *self._slots), *chain.from_iterable(self._views)]
        return [len(contents), *map(len, self._tables), *map(torch.Tensor.data_ptr, self._tensors)], contents

    def _watch(self, table: dict[Any, Any], keys: Collection[Any]) -> None:
        self._tables.append(table)
        self._slots[0].extend([table] * len(keys))
        self._slots[1].extend(keys)

    def _describe(self, pending: list[Any]) -> list[Any]:
        """Walk the objects in `pending`. Returns hashable facts that keep none of them alive."""
        facts: list[Any] = []
        places: dict[int, int] = {}  # by id, the index in `facts` of each object seen
        seen = []  # holding them keeps their ids from being used again
        while pending and len(facts) < MAX_FACTS:
            x = pending.pop()
            kind = type(x)
            if kind in _PLAIN:
                facts.append(x)
            elif kind is tuple:
                facts.append(len(x))
                pending += x
            elif id(x) in places:
                facts.append(places[id(x)])
            else:
                places[id(x)] = len(facts)
                seen.append(x)
                if kind in _TABLES:
                    facts.append(self._table(x, pending))
                elif isinstance(x, torch.nn.Module):
                    facts.append(self._module(x, pending))
                elif kind in _TENSORS and x.device == self._device and x.layout == torch.strided:
                    facts.append((x.data_ptr(), x.dtype, x.shape, x.stride()))
                    self._tensors.append(x)
                else:
                    facts.append(weakref.ref(x if isinstance(x, (types.FunctionType, type)) else kind))
                    pending += self._parts(x)
        self.complete &= not pending
        return facts

    def _table(self, table: dict[Any, Any], pending: list[Any]) -> tuple[Any, ...]:
        self._watch(table, table)
        pending += table.values()
        return tuple(key if type(key) in _PLAIN else id(key) for key in table)

    def _module(self, module: torch.nn.Module, pending: list[Any]) -> tuple[str, ...]:
        """A fast path: a model has thousands of modules, and most of torch's tables in each are empty."""
        state = with_adapters_listed(vars(module))
        names = [name for name in state if name not in _NOT_OWN]
        self._watch(vars(module), names)
        pending.append(type(module))
        pending += map(state.get, names)
        for name in MODULE_TABLES:
            if not (table := state[name]):
                self._tables.append(table)
                continue
            self._watch(table, table)
            if name in HOOK_TABLES:  # a hook's key comes from a global counter, so leave it out
                pending += [(name, hook) for hook in table.values() if not is_inert(hook)]
            else:
                names += table
                pending += table.values()
        return tuple(names)

    def _parts(self, x: Any) -> list[Any]:
        if isinstance(x, (list, set, frozenset, deque, tuple)):
            self._views.append(x)
            return [len(x), *x]
        if isinstance(x, dict):
            self._watch(x, x)
            return [type(x), tuple(x.items())]
        if isinstance(x, types.FunctionType):
            return self._function_parts(x)
        if isinstance(x, _WRAPPERS):
            return [x.__wrapped__]
        if isinstance(x, types.MethodType):
            return [x.__func__, x.__self__]
        if isinstance(x, functools.partial):
            return [x.func, x.args, x.keywords]
        if isinstance(x, type):
            self.complete &= from_library(x)
            bases = [base for base in x.__mro__ if base not in _ROOTS]
            followed = [base for base in bases if issubclass(base, torch.nn.Module) or not from_library(base)]
            return [_code(vars(base).values()) for base in followed]
        if isinstance(x, torch.autocast):  # as a decorator it also notes the state that it last found
            return [value for name, value in vars(x).items() if not name.startswith("prev")]
        if isinstance(x, enum.Enum):
            return [x.name]
        if isinstance(x, weakref.ref):
            return [x()]
        if isinstance(x, logging.Logger | types.UnionType | types.GenericAlias) or _is_annotation(x):
            return []
        if hasattr(x, "__dict__") and not isinstance(x, (torch.Tensor, types.ModuleType)):
            return [type(x), vars(x)]
        self.complete = False
        return _signs_of_use(x)

    def _function_parts(self, function: types.FunctionType) -> list[Any]:
        if (inner := uncompiled(function)) is not function:
            self.complete = False  # its kernels may be unloaded between calls
            return [inner]
        namespace, names = function.__globals__, function.__code__.co_names
        if from_library(function):
            patched = namespace["__name__"].startswith(_PATCHED_FILES)
            # A decorator often keeps what it wraps only in a cell, and a combinator a tuple of functions.
            cells = (y for x in _enclosed(function) for y in (x if isinstance(x, (tuple, list)) else [x]))
            named = map(namespace.get, names if patched else ())
            return [_code([getattr(function, "__wrapped__", None), *cells, *named])]

        def reads() -> Iterator[Any]:
            yield from chain(_enclosed(function), [function.__defaults__])
            for x in map(namespace.get, names):
                if not isinstance(x, types.ModuleType):
                    yield x
                elif not from_library(x):  # as in `settings.strength`
                    yield from (y for y in map(vars(x).get, names) if not callable(y))

        self.complete = False
        self._views.append(_View(reads))
        return list(reads())


class _View:
    def __init__(self, items: Callable[[], Iterator[Any]]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        return self._items()


def of_model(model: torch.nn.Module, device: torch.device) -> Snapshot:
    """A snapshot of the model and of the global functions, hooks and settings that affect its forward."""
    functional = _code(vars(torch.nn.functional).values())
    snapshot = Snapshot([model, functional, ambient_hooks(), _settings()], device)
    snapshot.complete &= not observed()
    return snapshot


def is_stock(*code: Any) -> bool:
    """Whether these functions or classes, and those that they call, are the libraries' own."""
    return Snapshot(list(code)).complete


def _settings() -> tuple[Any, ...]:
    matmul = torch.backends.cuda.matmul
    return (
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        matmul.fp32_precision,
        matmul.allow_fp16_accumulation,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction,
    )


def _enclosed(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the cell is empty
            yield cell.cell_contents


def _is_annotation(x: Any) -> bool:
    return type(x).__module__ == "typing"


def _code(values: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(x for x in values if callable(x) and not isinstance(x, type) and not _is_annotation(x))


def _signs_of_use(x: Any) -> list[Any]:
    """For an opaque object, values that change when a forward pass writes to it or consumes it."""
    if type(x) in _TENSORS and not x.is_inference():  # on another device, where a replay would not write
        return [id(x), version(x)]
    return [repr(x), operator.length_hint(x)] if isinstance(x, Iterator) else []
