"""The copy kernels. `kvops.ops.copy` and the `KVCache` plan their launches.

- copy.py: the strided copy behind copy, copy2d, slice_set, concat and repeat_kv.
- interleave.py: writes two tensors as alternating elements of one.
- append.py: appends tokens to a `KVCache`, and dequantizes 8-bit tokens.
- reorder.py: moves a `KVCache`'s batch rows, as beam search needs.
"""

# ruff: noqa: F401
from kvops.kernels.copy import append, copy, interleave, reorder
