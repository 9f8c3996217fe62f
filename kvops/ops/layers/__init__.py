"""The parts of a decoder layer besides attention, which `kvops.hf` puts in place of a model's own.

- fused.py: RMSNorm with the residual add, gated RMSNorm, RoPE, and SwiGLU or GeGLU.
- linear.py: several linear layers of one input in one launch, with LoRA and 4-bit weights.
- linear_tiles.py: when that launch beats cuBLAS, and its tile sizes.
- experts.py: a mixture of experts' routing and grouped matmul.
- reference.py: the same operations in plain torch.
"""
