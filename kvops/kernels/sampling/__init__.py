"""Kernels over rows of logits. `kvops.ops.sampling` plans their launches.

- sample.py: draws a token, with penalties, temperature, top-k, top-p and min-p.
- score.py: the log-probability of a given token.
"""

# ruff: noqa: F401
from kvops.kernels.sampling import sample, score
