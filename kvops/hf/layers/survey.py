"""The state that is shared while a model's modules are checked for forwards that kvops can replace."""

from collections.abc import Callable
from typing import Any

from torch.nn import Module

from kvops.hf.layers import probes
from kvops.hf.layers.forwards import Forward
from kvops.hf.model.internals import is_inert
from kvops.hf.model.snapshot import is_stock
from kvops.torch_internals import hooks_of


def is_unpatched(module: Module) -> bool:
    """Whether the module has no `forward` set on the instance, and no hook that could change a result."""
    return "forward" not in vars(module) and all(map(is_inert, hooks_of(module)))


class Survey:
    """One pass over a model, which collects replacement `forwards` and caches the probes' verdicts.

    `all_stock` is whether the whole model is already known to run only library code.
    """

    def __init__(self, all_stock: bool) -> None:
        self.forwards: dict[Module, Forward] = {}
        # The attention and MLP branches whose outputs only a fused norm reads, so they may be deferred.
        self.before_norms: set[Module] = set()
        self.all_stock = all_stock
        self._probed: dict[Any, Any] = {}

    def untouched(self, module: Module) -> bool:
        """Whether the module's code is a library's, and nothing hooks or patches it."""
        if not is_unpatched(module):
            return False
        return self.all_stock or is_stock(type(module), *filter(callable, vars(module).values()))

    def untouched_within(self, module: Module) -> bool:
        """Whether the module and all its descendants are `untouched`."""
        return all(map(self.untouched, module.modules()))

    def probe(self, probe: Callable[[Any], Any], module: Module) -> Any:
        """The cached verdict of `probe(module)`, or None if the module is not `untouched`."""
        return self.cached(probe, module) if self.untouched(module) else None

    def cached(self, probe: Callable[..., Any], module: Module, *args: Any) -> Any:
        """`probe(module, *args)`, run only once for all modules of the same class and settings."""
        if (key := (probe, probes.settings_of(module), *args)) not in self._probed:
            self._probed[key] = probe(module, *args)
        return self._probed[key]
