"""A snapshot records all that the libraries' code in a model could branch on, and finds any other code.

A CUDA graph fixes which tensors are read, and every setting and branch: only the tensors' values may change.
So graphs, trial verdicts and prefixes are kept under a snapshot's `facts`, and a model with code that no
known library wrote runs in a graph only if the user has marked that code `replayable`.
"""

import enum
import functools
import logging
import operator
import os
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable
from itertools import chain
from typing import Any

import torch
from transformers import PreTrainedModel

from kvops import torch_internals
from kvops.hf.model import eval_mode
from kvops.hf.model.call_graph import Source, call_graph, is_followed, is_library_code, wrapped_by
from kvops.hf.model.internals import NOT_FOR_FORWARD, experts_back_end, is_inert, is_wrapped_function
from kvops.hf.model.marks import is_marked
from kvops.hf.model.origins import from_library
from kvops.hf.model.wrappers import is_untested_adapter, with_adapters_listed

_PLAIN = {type(None), bool, int, float, str, bytes, torch.dtype, torch.device}
_TABLES = {dict, OrderedDict}
_TENSORS = (torch.Tensor, torch.nn.Parameter)
_SKIPPED_ATTRIBUTES = torch_internals.MODULE_STATE | NOT_FOR_FORWARD | {"dynamo_ctx", "training"}
_INERT = (logging.Logger, types.UnionType, types.GenericAlias)
UNTRUSTED = (
    "{} is code that kvops does not know. If it has no side effect and treats each token alike, "
    "mark it, or the model, with kvops.hf.replayable"
)
MAX_FACTS = 400_000  # a hundred times Llama 8B's


class Snapshot:
    """A description of the objects in `roots` and all that they reach. It keeps their tensors' memory alive.

    Attributes:
        facts: the hashable description. Equal facts mean the same code, settings and tensor addresses.
        structure, modes, settings: the parts of `facts`. `modes` says which modules are in train mode.
        foreign: the functions and objects whose code is no known library's. The walk does not enter them.
        stock: whether there is no foreign code.
        untrusted: a fallback reason that names the first foreign code not marked `replayable`, or None.
        complete: whether `facts` cover everything, so that a graph kept under them can serve a later call.
        tensors: the tensors that were found on `device`.
    """

    def __init__(
        self, roots: list[Any], device: torch.device | None = None, settings: tuple[str, ...] = ()
    ) -> None:
        self.complete, self._device = True, device
        self._follows_mode = not eval_mode.is_on()
        self.foreign: list[Any] = []
        self.untrusted: str | None = None
        self.tensors: list[torch.Tensor] = []
        self._instances: dict[type, list[Any]] = defaultdict(list)
        self._sources: set[Source] = set()
        self._modes: list[bool] = []
        # Where things were found, so that `untouched` can check them without walking the objects again.
        self._tables: list[dict[Any, Any]] = []
        self._empty_tables: list[dict[Any, Any]] = []
        self._slots: tuple[list[dict[Any, Any]], list[Any]] = [], []  # a table and a key for each
        self._sequences: list[Iterable[Any]] = []

        facts = self._describe(roots)
        self._code = call_graph(frozenset(self._instances), frozenset(self._sources))
        self._record_foreign_code()
        self.structure, self.modes, self.settings = (*facts, self._code.facts), tuple(self._modes), settings
        self.facts = self.structure, self.modes, settings
        self._numbers, self._contents = self._current_state()
        self._storages = set(map(torch.Tensor.untyped_storage, self.tensors))
        self.stock = not self.foreign

    def holds(self, x: torch.Tensor) -> bool:
        """Whether `x` may share memory with one of the snapshot's tensors."""
        return type(x) not in _TENSORS or x.layout != torch.strided or x.untyped_storage() in self._storages

    def untouched(self) -> bool:
        """Whether nothing was added, removed or replaced since. Ten times quicker than a new snapshot."""
        numbers, contents = self._current_state()
        same = numbers == self._numbers and all(map(operator.is_, contents, self._contents))
        return same and not any(self._empty_tables) and self._code.untouched()

    def _current_state(self) -> tuple[list[int], list[Any]]:
        """What `untouched` compares: sizes and addresses by value, and the watched objects by identity."""
        contents = [*map(dict.get, *self._slots), *chain.from_iterable(self._sequences)]
        return [len(contents), *map(len, self._tables), *map(torch.Tensor.data_ptr, self.tensors)], contents

    def _watch(self, table: dict[Any, Any], keys: Collection[Any]) -> None:
        """Make `untouched` check the size of `table`, and the values under `keys`."""
        self._tables.append(table)
        self._slots[0].extend([table] * len(keys))
        self._slots[1].extend(keys)

    def _describe(self, pending: list[Any]) -> list[Any]:
        """Walk the objects in `pending`. Returns hashable facts that keep none of the objects alive."""
        facts: list[Any] = []
        places: dict[int, int] = {}  # by id, the index in `facts` of each object seen
        visited = []  # holding the objects keeps their ids from being used again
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
                visited.append(x)
                if kind in _TABLES:
                    facts.append(self._describe_table(x, pending))
                elif isinstance(x, torch.nn.Module):
                    facts.append(self._describe_module(x, pending))
                elif kind in _TENSORS:
                    facts.append(self._describe_tensor(x))
                else:
                    facts.append(weakref.ref(x if isinstance(x, types.FunctionType | type) else kind))
                    pending += self._parts(x)
        if pending:
            self._add_foreign(pending[-1], trusted=False)  # what was not reached may hold anything
        return facts

    def _describe_table(self, table: dict[Any, Any], pending: list[Any]) -> tuple[Any, ...]:
        """Return a dict's keys as its fact, and queue its values in `pending`."""
        self._watch(table, table)
        pending += table.values()
        return tuple(key if type(key) in _PLAIN else id(key) for key in table)

    def _describe_module(self, module: torch.nn.Module, pending: list[Any]) -> tuple[Any, ...]:
        """Return a module's attribute names and plain values, note its mode, and queue its other parts.

        Modules have this fast path since a model has thousands, and most of torch's tables in each are empty.
        """
        state = with_adapters_listed(vars(module))
        names = [name for name in state if name not in _SKIPPED_ATTRIBUTES]
        self._watch(vars(module), [*names, "training"] if self._follows_mode else names)
        self._instances[type(module)].append(module)
        pending.append(type(module))
        values = tuple(map(state.get, names))
        pending += () if (plain := are_plain(values)) else values
        for name in torch_internals.MODULE_TABLES:
            if not (table := state[name]):
                self._empty_tables.append(table)
                continue
            self._watch(table, table)
            # A hook's key comes from a global counter, so it is left out.
            if name in torch_internals.HOOK_TABLES:
                pending += [(name, hook) for hook in table.values() if not is_inert(hook)]
            else:
                names += table
                pending += table.values()
        self._modes.append(
            self._follows_mode and bool(state.get("training")) and not is_wrapped_function(module)
        )
        return tuple(names), plain and values

    def _describe_tensor(self, x: torch.Tensor) -> Any:
        """Return a tensor's address and layout, which a graph fixes. Its values are no part of the fact."""
        if x.device != self._device or x.layout != torch.strided:  # a graph would freeze its values
            self.complete = False
            return id(x)
        self.tensors.append(x)
        return x.data_ptr(), x.dtype, x.shape, x.stride()

    def _parts(self, x: Any) -> list[Any]:
        """The objects to walk next for `x`, which is no module, plain dict or plain tensor.

        Foreign code is recorded here, and not entered.
        """
        if isinstance(x, type):
            self._instances[x] += []
            return []
        if isinstance(x, _INERT) or type(x).__module__ == "typing":
            return []
        if (marked := is_marked(x)) or (callable(x) and not is_library_code(x)):
            return self._add_foreign(x, trusted=marked)
        self._instances[type(x)].append(x)
        if isinstance(x, list | set | frozenset | deque | tuple):
            self._sequences.append(x)
            return [len(x), *x]
        if isinstance(x, dict):
            self._watch(x, x)
            return [tuple(x.items())]
        if isinstance(x, types.FunctionType):
            return self._function_parts(x)
        if isinstance(x, types.BuiltinFunctionType):
            return [x.__name__, None if isinstance(x.__self__, types.ModuleType | type) else x.__self__]
        if isinstance(x, types.MethodType):
            return [x.__func__, x.__self__]
        if isinstance(x, functools.partial):
            return [x.func, x.args, x.keywords]
        if isinstance(x, torch.Tensor):
            return self._subclass_parts(x)
        if isinstance(x, torch.autocast):  # as a decorator it also notes the state that it last found
            return [value for name, value in vars(x).items() if not name.startswith("prev")]
        if isinstance(x, enum.Enum):
            return [x.name]
        if isinstance(x, weakref.ref):
            return [x()]
        if hasattr(x, "__dict__") and not isinstance(x, types.ModuleType) and _has_library_base(type(x)):
            return [vars(x)]
        self.complete = False  # data that only a library reads, if anything does
        return []

    def _function_parts(self, function: types.FunctionType) -> list[Any]:
        """The callables that a library's function wraps. The function's own code goes to the call graph."""
        if (inner := torch_internals.uncompiled(function)) is not function:
            self.complete = False  # torch.compile's kernels may be unloaded between calls
            return [inner]
        if is_followed(function):
            self._sources.add((function.__code__, function.__globals__["__name__"]))
        return wrapped_by(function)

    def _subclass_parts(self, x: torch.Tensor) -> list[Any]:
        """The parts of a tensor subclass, such as a quantized weight: its layout, or the tensors inside."""
        if inner := torch_internals.wrapped_tensors(x):
            return [vars(x), *inner]
        with torch_internals.as_plain_tensors():
            return [vars(x), self._describe_tensor(x.as_subclass(torch.Tensor))]

    def _record_foreign_code(self) -> None:
        """Record untested PEFT adapters, and the foreign code that the call graph found.

        A method of a user's class is recorded as that class's instances, since a mark may be on each.
        """
        for kind, instances in self._instances.items():
            self.complete &= from_library(kind) and not torch_internals.is_compiled_module(kind)
            for x in instances if is_untested_adapter(kind) else ():
                self._add_foreign(x, is_marked(x))
        for code, owner in self._code.foreign:
            if is_marked(code) or owner is None or from_library(owner):
                self._add_foreign(code, is_marked(code))
                continue
            kinds = [kind for kind in self._instances if owner in kind.__mro__]
            for x in [x for kind in kinds for x in self._instances[kind]] or [owner]:
                self._add_foreign(x, is_marked(x) or is_marked(owner))

    def _add_foreign(self, x: Any, trusted: bool) -> list[Any]:
        """Record `x` as foreign code. Returns its parts for the walk: only its identity."""
        self.foreign.append(x)
        self.complete = False
        self.untrusted = self.untrusted or (None if trusted else UNTRUSTED.format(name_of(x)))
        return [id(x.__self__ if isinstance(x, types.MethodType) else x)]


def of_model(model: PreTrainedModel, device: torch.device) -> Snapshot:
    """A snapshot of the model, and of the global hooks, functions and settings that affect its forward."""
    roots = [model, experts_back_end(model), torch_internals.global_hooks()]
    snapshot = Snapshot(roots, device, tuple(map(str, _torch_settings())))
    snapshot.complete &= not torch_internals.observed()
    return snapshot


def are_plain(values: Iterable[Any]) -> bool:
    """Whether all are immutable scalars, such as numbers and strings, which `==` compares in full."""
    return _PLAIN.issuperset(map(type, values))


def is_stock(*code: Any) -> bool:
    """Whether these functions or classes, and all that they call, are the known libraries' own."""
    return Snapshot(list(code)).stock


def name_of(x: Any) -> str:
    """How a message names a function (with its file and line), or an object with code of its own."""
    x = getattr(x, "__func__", x)
    if isinstance(x, types.FunctionType):
        code = x.__code__
        return f"{code.co_qualname} ({os.path.basename(code.co_filename)}:{code.co_firstlineno})"
    return (x if isinstance(x, type | types.BuiltinFunctionType) else type(x)).__qualname__


def _has_library_base(kind: type) -> bool:
    """Whether the class or one of its bases, other than `object`, comes from a known library."""
    return any(map(from_library, kind.__mro__[:-1]))


def _torch_settings() -> tuple[Any, ...]:
    """torch's global settings that decide which kernels a pass launches, and which a graph thus fixes."""
    matmul = torch.backends.cuda.matmul
    return (
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        matmul.fp32_precision.replace("none", "ieee"),  # the default, which has two names
        matmul.allow_fp16_accumulation,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction,
    )
