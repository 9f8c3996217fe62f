"""Twins: a second module tree over the user's model, with another config and some other methods.

This is how kvops swaps in its attention and fused layers without patching the user's modules, which another
thread may be using. A twin has no state of its own: it reads and writes its original module's. A module that
needs no twin is shared by both trees.
"""

import contextlib
import copy
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.nn import Module, Parameter
from torch.nn.utils.parametrize import is_parametrized

from kvops.hf.layers.forwards import Forward, Methods, rebuilt
from kvops.hf.model import eval_mode, facts
from kvops.hf.model.internals import eval_settings, is_kvops_hook
from kvops.hf.model.types import ModelProxy, UserModel
from kvops.hf.model.unsupported import Unsupported
from kvops.hf.model.wrappers import parametrizes_its_base
from kvops.torch_internals import HOOK_TABLES, MODULE_STATE, hooks_of, uncompiled

PATCH_DEPTH = 12  # how many nested wrappers `rebound` follows
# These forwards are the same in train mode, so eval mode alone is no reason for a twin.
_IGNORE_MODE = {
    x.forward for x in (Module, nn.Linear, nn.Embedding, nn.LayerNorm, nn.Identity, nn.Sequential)
}


class _Twin:
    """Forwards a twin's attributes to its original. A twin's other base is the module's class."""

    kvops_original: Module  # named so that no attribute of a module collides with it
    _delegates: bool  # whether the class passes unknown attributes on to a child, as PEFT's wrappers do

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Make an ordinary module, for code that calls `type(self)(...)`, as slicing a ModuleList does."""
        return cls.__bases__[1](*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Children come from the twin tree, and every other attribute from the original module."""
        modules, original = self.__dict__["_modules"], self.__dict__["kvops_original"]
        if name in modules:
            return modules[name]
        if self._delegates and name not in vars(original):  # the twin's children must answer, not the user's
            return super().__getattr__(name)  # type: ignore[misc]
        return getattr(original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Write through to the original module, and update the twin's own copy if it has one."""
        if isinstance(value, types.MethodType):  # a method that is bound to a twin must not outlive it
            setattr(self.kvops_original, name, types.MethodType(value.__func__, original_of(value.__self__)))
        else:
            setattr(self.kvops_original, name, value)
        if name in self.__dict__ or hasattr(type(self), name):
            self.__dict__[name] = value

    def __delattr__(self, name: str) -> None:
        """Delete from the original module too. A parameter may not be deleted."""
        # Registering a parametrization starts by deleting the parameter, and would go on to give the module
        # a subclass of the twin's class.
        if isinstance(getattr(self.kvops_original, name, None), Parameter):
            raise Unsupported("the model removes a parameter during a pass")
        delattr(self.kvops_original, name)
        self.__dict__.pop(name, None)

    def register_forward_hook(self, *args: Any, **kwargs: Any) -> Any:
        return self.kvops_original.register_forward_hook(*args, **kwargs)

    def register_forward_pre_hook(self, *args: Any, **kwargs: Any) -> Any:
        return self.kvops_original.register_forward_pre_hook(*args, **kwargs)


def _original_hooks(table: str, twin: _Twin) -> Mapping[int, Any]:
    """The original module's hooks in `table`, wrapped so that they receive that module and not the twin."""
    module = twin.kvops_original
    hooks = getattr(module, table)
    return hooks and {
        key: functools.partial(_call_hook_on, module, x) for key, x in hooks.items() if not is_kvops_hook(x)
    }


for _name in HOOK_TABLES:
    setattr(_Twin, _name, property(lambda twin, table=_name: _original_hooks(table, twin)))  # type: ignore[misc]


def _call_hook_on(module: Module, hook: Any, twin: Module, *args: Any) -> Any:
    """Call `hook` with the original `module`, in place of the `twin` that torch passes."""
    return hook(module, *args)


@functools.lru_cache(maxsize=1024)
def _twin_class(cls: Any) -> tuple[Any, frozenset[str]]:
    """The class for twins of `cls` modules, and the attribute names that never reach its `__getattr__`.

    Callers skip this cache for a parametrized module: its class holds the module, which would never be freed.
    """
    # transformers finds what it has registered for a class by these names.
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    names["_delegates"] = cls.__getattr__ is not Module.__getattr__
    made = types.new_class(cls.__name__, (_Twin, cls), exec_body=lambda namespace: namespace.update(names))
    return made, MODULE_STATE.union(dir(made))


class Twins:
    """A model's twin tree. `root` runs as `model` would with `settings` in its config and these `methods`.

    `methods` maps (module, method name) to the function that the module's twin has under that name.
    """

    def __init__(self, model: UserModel, settings: Mapping[str, Any], methods: Methods | None = None) -> None:
        text_config = facts.text_config(model)
        self.config = copy.copy(text_config)
        vars(self.config).update(eval_settings(text_config), **settings)
        self._evaluates = eval_mode.is_on()
        self._replaced: dict[int, Any] = {id(text_config): self.config}
        if model.config is not text_config:
            outer = self._replaced[id(model.config)] = copy.copy(model.config)
            vars(outer).update({name: self.config for name, x in vars(outer).items() if x is text_config})
            vars(outer).update(eval_settings(outer))
        self._methods, self._twins = dict[Module, dict[str, Forward]](), list[Module]()
        self._private: dict[Module, Module] = {}  # copies that take the writes meant for these modules
        for (module, name), method in (methods or {}).items():
            self._methods.setdefault(module, {})[name] = method
        self.root = self._twin(model)
        for twin in self._twins:
            self._rebind_patches(twin)

    def close(self) -> None:
        """Break the twins' reference cycles, which would hold the weights until garbage is collected."""
        for twin in self._twins:
            vars(twin).clear()

    def _twin(self, module: Any) -> Any:
        """Build the twin of `module` and its children. Returns `module` itself if nothing in it differs."""
        if id(module) in self._replaced or module is None:
            return self._replaced.get(id(module))
        state = vars(module)
        # Even a module that is in eval mode now needs a twin for that mode: another thread may call `train`.
        differs = module in self._methods or (self._evaluates and type(module).forward not in _IGNORE_MODE)
        if not (differs or state["_modules"] or "config" in state):
            return module
        if parametrizes_its_base(module):
            self._methods.setdefault(module, {})["get_base_layer"] = _private_base_layer
            self._methods.setdefault(base := module.get_base_layer(), {})
            self._private[base] = _private_copy(base)
        self._replaced[id(module)] = module  # provisional, in case the tree has a cycle
        children = {name: self._twin(child) for name, child in module._modules.items()}
        config = self._replaced.get(id(state.get("config")))
        if config is None and not differs and children == module._modules:
            return module

        if uncompiled(module) is not module and not hooks_of(module):  # its compiled code runs the original
            self._replaced[id(module)] = self._twin(uncompiled(module))
            return self._replaced[id(module)]

        make_class = _twin_class.__wrapped__ if is_parametrized(module) else _twin_class
        cls, names = make_class(module.__class__)
        twin = self._replaced[id(module)] = object.__new__(cls)
        # Copy the attributes that `__getattr__` would never be asked for: those that torch reads from
        # `__dict__`, and those that the class defines too.
        vars(twin).update({name: x for name, x in state.items() if name in names})
        vars(twin).update(
            kvops_original=self._private.get(module, module),
            _compiled_call_impl=None,
            _modules=children,
            **{} if config is None else {"config": config},
            **{"training": False} if self._evaluates else {},
        )
        for name, method in self._methods.get(module, {}).items():
            vars(twin)[name] = types.MethodType(method, twin)
        for child in children.values():
            if isinstance(child, _Twin):
                vars(child)["kvops_parent"] = twin
        self._twins.append(twin)
        return twin

    def _rebind_patches(self, twin: Module) -> None:
        """Give `twin` its own version of each callable set on its original, such as a patched `forward`."""
        for name, x in vars(twin.kvops_original).items():
            if callable(x) and name != "_compiled_call_impl" and (rebound := self.rebound(x)) is not x:
                vars(twin)[name] = rebound

    def rebound(self, x: Any, depth: int = PATCH_DEPTH) -> Any:
        """The callable `x`, with its references to modules replaced by their twins, through nested wrappers.

        A patch that this misses runs the user's own modules, whose attention then refuses the placeholders.
        """
        if not (depth and callable(x)) or isinstance(x, Module | type):
            return x
        inner = functools.partial(self.rebound, depth=depth - 1)
        if isinstance(x, types.MethodType):
            function, owner = inner(x.__func__), self._replaced.get(id(x.__self__), x.__self__)
            return x if function is x.__func__ and owner is x.__self__ else types.MethodType(function, owner)
        if isinstance(x, functools.partial):
            args = [self._replaced.get(id(arg), arg) for arg in x.args]
            return functools.update_wrapper(functools.partial(inner(x.func), *args, **x.keywords), x)
        if isinstance(x, types.FunctionType):
            return rebuilt(x, inner) if uncompiled(x) is x else inner(uncompiled(x))
        if hasattr(x, "__wrapped__") and type(x).__module__.startswith("accelerate."):  # mixed precision
            wrapper = object.__new__(type(x))
            vars(wrapper).update({name: inner(value) for name, value in vars(x).items()})
            return wrapper
        return x


def _private_copy(module: Module) -> Module:
    """A shallow copy of `module` that shares its weights, and can be parametrized without changing it."""
    private = copy.copy(module)
    vars(private).update({name: dict(vars(module)[name]) for name in ("_parameters", "_buffers", "_modules")})
    return private


def _private_base_layer(twin: Any) -> Module:
    """A PEFT `ParamWrapper` twin's `get_base_layer`, which returns the private copy of the base layer.

    PEFT parametrizes that layer. torch cannot parametrize a twin, and another thread may be using the user's
    module.
    """
    return type(twin).get_base_layer(twin).kvops_original


def original_of(x: Any) -> Any:
    """The user's module behind a twin. Anything else is returned as it is."""
    return x.kvops_original if isinstance(x, _Twin) else x


def call_on_twin(model: UserModel, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call one of the model's methods on a temporary twin, which has the model's own attention and forwards.

    The twin has a copy of the config, and follows eval mode, so neither touches the user's model.
    """
    with contextlib.closing(Twins(model, {})) as twins:
        return twins.rebound(method)(*args, **kwargs)


def call_stock(model: UserModel, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call one of the model's methods as transformers would: on a twin only if eval mode makes a difference.

    Code that kvops does not know may rely on its modules' identity, so such code gets no twin without need.
    """
    paged = eval_settings(model.config) or eval_settings(facts.text_config(model))
    if paged or (eval_mode.is_on() and any(module.training for module in model.modules())):
        return call_on_twin(model, method, *args, **kwargs)
    return method(*args, **kwargs)


class StockModel(ModelProxy):
    """Stands for `model` in a loop that runs the model's own code, unchanged except for eval mode."""

    def __call__(self, **inputs: Any) -> Any:
        return call_stock(self.model, self.model.__call__, **inputs)
