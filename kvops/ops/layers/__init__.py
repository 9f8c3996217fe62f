"""A decoder layer's other operations: norms, RoPE, activations, linear layers and experts."""
