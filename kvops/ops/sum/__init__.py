"""The reductions.

- sum.py: the public `sum`.
- sum_plan.py: choosing a sum's tile and grid.
- digest.py: `Digest`, a checksum that detects changed weights.
- reference.py: both in plain torch.
"""
