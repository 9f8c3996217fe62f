"""Kernels for the recurrent layers of hybrid models. `kvops.ops.recurrent` plans their launches.

- convolution.py: the causal depthwise convolution.
- scan.py: the gated delta rule and Mamba 2's selective scan, and their prefill.
- run.py: their decode step.
- state.py: a scan's state in its slot, which lags behind a log.
- pieces.py: how all find a step's sequences and their state slots.
"""

# ruff: noqa: F401
from kvops.kernels.recurrent import convolution, pieces, run, scan, state
