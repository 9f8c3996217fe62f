"""The evidence on which a module's forward may be replaced."""

from collections.abc import Callable
from typing import Any

from torch.nn import Module

from kvops.hf.layers import probes
from kvops.hf.layers.forwards import Forward
from kvops.hf.model.internals import is_inert
from kvops.hf.model.snapshot import is_stock
from kvops.torch_internals import hooks_of


def is_unpatched(module: Module) -> bool:
    return "forward" not in vars(module) and all(map(is_inert, hooks_of(module)))


class Survey:
    """Collects new `forwards`. `all_stock` is whether the model is known to have only the libraries' code."""

    def __init__(self, all_stock: bool) -> None:
        self.forwards: dict[Module, Forward] = {}
        self.before_norms: set[Module] = set()  # a layer's branches, whose results only a fused norm gets
        self.all_stock = all_stock
        self._probed: dict[Any, Any] = {}

    def untouched(self, module: Module) -> bool:
        """Whether its code is a library's, and nothing hooks or patches it."""
        if not is_unpatched(module):
            return False
        return self.all_stock or is_stock(type(module), *filter(callable, vars(module).values()))

    def untouched_within(self, module: Module) -> bool:
        return all(map(self.untouched, module.modules()))

    def probe(self, probe: Callable[[Any], Any], module: Module) -> Any:
        """`probe(module)`, run once for each class and settings. None if the module is hooked or patched."""
        return self.cached(probe, module) if self.untouched(module) else None

    def cached(self, probe: Callable[..., Any], module: Module, *args: Any) -> Any:
        if (key := (probe, probes.settings_of(module), *args)) not in self._probed:
            self._probed[key] = probe(module, *args)
        return self._probed[key]
