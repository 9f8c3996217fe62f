"""The copy operations.

- copy.py: `copy`, `copy2d` and `slice_set`.
- concat.py, repeat_kv.py, interleave.py: the public function of that name.
- move_rows.py: moving a `KVCache`'s batch rows.
- transfer.py: `Transfer`, the planned strided copy that the public functions share.
- tiling.py: choosing a copy's tile and grid.
- pairs.py: planning the interleave kernel.
- reference.py: the copies in plain torch.
"""
