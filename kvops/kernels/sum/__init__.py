"""Sums: the strided sum, and checksums of tensors' bytes."""

# ruff: noqa: F401
from kvops.kernels.sum import digest, sum
