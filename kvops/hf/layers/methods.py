"""All the methods that a twin has in place of its modules' own."""

import weakref
from typing import Any

from torch.nn import Module

from kvops.hf.layers.experts import routed_forwards
from kvops.hf.layers.forwards import Forward, Methods
from kvops.hf.layers.fusing import fused_forwards
from kvops.hf.layers.head import decoder_calls
from kvops.hf.layers.latent import folded_expansions
from kvops.hf.layers.long_rope import long_rope_forwards
from kvops.hf.layers.mixers import mixer_forwards
from kvops.hf.model.snapshot import Snapshot
from kvops.hf.model.wrappers import real_base_layers

# A model's latest survey: what it was made under, and the methods by their modules' places. None of them
# holds a module, so the model can still be collected.
_surveys: weakref.WeakKeyDictionary[Module, tuple[Any, dict[tuple[int, str], Forward]]] = (
    weakref.WeakKeyDictionary()
)


def adapted_methods(model: Module, seen: Snapshot, *, fuse: bool, for_steps: bool, on_pages: bool) -> Methods:
    modules, (key, by_place) = list(model.modules()), _surveys.get(model, (None, {}))
    if key != (seen.facts, fuse, on_pages) or not seen.complete:
        places = {module: i for i, module in enumerate(modules)}
        by_place = {
            (places[module], name): x for (module, name), x in _survey(model, seen, fuse, on_pages).items()
        }
        _surveys[model] = (seen.facts, fuse, on_pages) if seen.complete else None, by_place
    methods = {(modules[place], name): x for (place, name), x in by_place.items()}
    if for_steps:
        return methods | _as_methods(routed_forwards(model))
    return {**methods, **decoder_calls(model)} if on_pages else methods


def _survey(model: Module, seen: Snapshot, fuse: bool, on_pages: bool) -> Methods:
    fused = _as_methods(fused_forwards(model, seen.stock) if fuse else {})
    packed = _as_methods(mixer_forwards(model, seen.stock) | long_rope_forwards(model) if on_pages else {})
    return fused | packed | folded_expansions(model) | real_base_layers(model)


def _as_methods(forwards: dict[Module, Forward]) -> dict[tuple[Module, str], Forward]:
    return {(module, "forward"): forward for module, forward in forwards.items()}
