"""Sampling tokens from logits, and scoring given tokens."""

# ruff: noqa: F401
from kvops.kernels.sampling import sample, score
