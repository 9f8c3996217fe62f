"""The kernels that a decoder needs beside attention, checked. None has a backward pass."""

from kvops.nn.layers import linear, rms_norm, rope, swiglu
from kvops.nn.sampling import sample

__all__ = ["linear", "rms_norm", "rope", "sample", "swiglu"]
