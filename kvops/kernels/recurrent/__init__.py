"""Recurrent layers: the causal convolution, the gated delta rule and Mamba 2's scan."""

# ruff: noqa: F401
from kvops.kernels.recurrent import convolution, pieces, scan
