"""The evidence on which a module's forward may be replaced."""

from collections.abc import Callable
from typing import Any

from torch.nn import Module

from kvops.hf.layers import probes
from kvops.hf.layers.forwards import Forward
from kvops.hf.model.internals import is_inert
from kvops.hf.model.snapshot import is_stock
from kvops.torch_internals import hooks_of


class Survey:
    """Collects new `forwards`. `all_stock` is whether the model is known to have only the libraries' code."""

    def __init__(self, all_stock: bool) -> None:
        self.forwards: dict[Module, Forward] = {}
        self.before_norms: set[Module] = set()  # a layer's branches, whose results only a fused norm gets
        self._all_stock = all_stock
        self._probed: dict[Any, Any] = {}

    def untouched(self, module: Any) -> bool:
        """Whether its code is a library's, and nothing hooks or patches it."""
        hooked = not all(map(is_inert, hooks_of(module)))
        if hooked or "forward" in vars(module):
            return False
        return self._all_stock or is_stock(type(module), *filter(callable, vars(module).values()))

    def untouched_within(self, module: Module) -> bool:
        return all(map(self.untouched, module.modules()))

    def probe(self, probe: Callable[[Any], Any], module: Module) -> Any:
        """`probe(module)`, run once for each class and settings. None if the module is hooked or patched."""
        if not self.untouched(module):
            return None
        if (key := (probe, probes.settings_of(module))) not in self._probed:
            self._probed[key] = probe(module)
        return self._probed[key]
