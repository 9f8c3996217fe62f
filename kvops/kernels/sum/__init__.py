"""The reduction kernels. `kvops.ops.sum` plans their launches.

- sum.py: the strided sum behind `kvops.sum`.
- digest.py: a checksum of many tensors' bytes, which detects changed weights.
"""

# ruff: noqa: F401
from kvops.kernels.sum import digest, sum
