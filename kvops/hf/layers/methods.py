"""Collects the methods that a model's twin runs in place of its modules' own. The runner calls this."""

import weakref
from typing import Any

from torch.nn import Module

from kvops.hf.layers.experts import fuse_experts, routed_forwards
from kvops.hf.layers.forwards import Forward, Methods
from kvops.hf.layers.fusing import fuse_small_layers
from kvops.hf.layers.head import decoder_calls
from kvops.hf.layers.latent import absorbed_expansions
from kvops.hf.layers.long_rope import long_rope_forwards
from kvops.hf.layers.mixers import mixer_forwards
from kvops.hf.layers.products import fuse_products
from kvops.hf.layers.survey import Survey
from kvops.hf.model.snapshot import Snapshot
from kvops.torch_internals import global_hooks

_ByIndex = dict[tuple[int, str], Forward]  # as `Methods`, with a module's index in `model.modules()`
# For each model: its snapshot's facts when it was last surveyed, and the methods for each kind of twin. No
# value refers to a module, so the model can still be garbage collected.
_surveys = weakref.WeakKeyDictionary[Module, tuple[Any, dict[Any, _ByIndex]]]()


def adapted_methods(
    model: Module, model_snapshot: Snapshot, *, fuse: bool, for_steps: bool, on_pages: bool
) -> Methods:
    """The replacement methods for one kind of twin, keyed by (module, method name).

    `fuse` asks for the fused kernels, `for_steps` for a twin that runs decode steps rather than an eager
    prefill, and `on_pages` for one that runs packed tokens on the paged cache. Probing is slow, so its
    results are reused for as long as `model_snapshot` shows that the model has not changed.
    """
    modules, kind = list(model.modules()), (fuse, for_steps, on_pages)
    facts, by_kind = _surveys.get(model, (None, {}))
    if facts != model_snapshot.facts or not model_snapshot.complete:
        _surveys[model] = model_snapshot.facts if model_snapshot.complete else None, (by_kind := {})
    if kind not in by_kind:
        indices = {module: i for i, module in enumerate(modules)}
        found = _survey(model, model_snapshot, *kind)
        by_kind[kind] = {(indices[module], name): x for (module, name), x in found.items()}
    methods = {(modules[i], name): x for (i, name), x in by_kind[kind].items()}
    if for_steps:
        return _as_methods(routed_forwards(model)) | methods
    return {**methods, **decoder_calls(model)} if on_pages else methods


def _survey(model: Module, model_snapshot: Snapshot, fuse: bool, for_steps: bool, on_pages: bool) -> Methods:
    """Probes the model's modules, and returns the replacements that they admit. Nothing here is cached."""
    survey = Survey(model_snapshot.stock)
    if fuse and not any(global_hooks()):
        fuse_small_layers(model, survey)
        fuse_products(model, survey, for_steps=for_steps)
        fuse_experts(model, survey, for_steps=for_steps)
    packed = mixer_forwards(model, survey) | long_rope_forwards(model) if on_pages else {}
    return _as_methods(survey.forwards | packed) | absorbed_expansions(model)


def _as_methods(forwards: dict[Module, Forward]) -> dict[tuple[Module, str], Forward]:
    """Keys each replacement as its module's `forward`."""
    return {(module, "forward"): forward for module, forward in forwards.items()}
