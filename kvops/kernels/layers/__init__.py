"""Kernels for the parts of a decoder layer besides attention. `kvops.ops.layers` plans their launches.

- fused.py: RMSNorm with the residual add, gated RMSNorm, RoPE, and SwiGLU or GeGLU.
- linear.py: several linear layers of one input in one matmul, with LoRA.
- four_bits.py: dequantizing bitsandbytes' 4-bit weights inside that matmul.
- experts.py: a mixture of experts' top-k routing and grouped matmul.
"""

# ruff: noqa: F401
from kvops.kernels.layers import experts, four_bits, fused, linear
