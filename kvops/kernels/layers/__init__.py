"""A decoder layer's other operations: norms, RoPE, activations, linear layers and experts."""

# ruff: noqa: F401
from kvops.kernels.layers import experts, four_bits, fused, linear
