"""Copies: the strided copy, interleave, and a KVCache's appends and reorders."""

# ruff: noqa: F401
from kvops.kernels.copy import append, copy, interleave, reorder
