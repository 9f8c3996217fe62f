"""All the methods that a twin has in place of its modules' own."""

from torch.nn import Module

from kvops.hf.adapters.experts import routed_forwards
from kvops.hf.adapters.fusing import fused_forwards
from kvops.hf.adapters.latent import folded_expansions
from kvops.hf.adapters.wrappers import real_base_layers
from kvops.hf.snapshot import Snapshot
from kvops.hf.twin import Methods


def adapted_methods(model: Module, seen: Snapshot, *, fuse: bool, for_steps: bool) -> Methods:
    forwards = fused_forwards(model, seen.stock) if fuse else {}
    forwards |= routed_forwards(model) if for_steps else {}
    methods = {(module, "forward"): forward for module, forward in forwards.items()}
    return methods | folded_expansions(model) | real_base_layers(model)
