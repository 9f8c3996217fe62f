"""Attention over dense keys and values, and over pages."""

# ruff: noqa: F401
from kvops.kernels.attention import (
    attention,
    key_ranges,
    merge,
    paged_attention,
    results,
    rows,
    schedule,
    softmax,
)
