"""All the methods that a twin has in place of its modules' own."""

from torch.nn import Module

from kvops.hf.layers.experts import routed_forwards
from kvops.hf.layers.forwards import Methods
from kvops.hf.layers.fusing import fused_forwards
from kvops.hf.layers.latent import folded_expansions
from kvops.hf.model.snapshot import Snapshot
from kvops.hf.model.wrappers import real_base_layers


def adapted_methods(model: Module, seen: Snapshot, *, fuse: bool, for_steps: bool) -> Methods:
    forwards = fused_forwards(model, seen.stock) if fuse else {}
    forwards |= routed_forwards(model) if for_steps else {}
    methods = {(module, "forward"): forward for module, forward in forwards.items()}
    return methods | folded_expansions(model) | real_base_layers(model)
