"""All the methods that a twin has in place of its modules' own."""

from torch.nn import Module

from kvops.hf.adapters.fusing import fused_forwards
from kvops.hf.adapters.latent import folded_expansions
from kvops.hf.twin import Methods


def adapted_methods(model: Module, *, fuse: bool) -> Methods:
    forwards = fused_forwards(model) if fuse else {}
    return {(module, "forward"): forward for module, forward in forwards.items()} | folded_expansions(model)
