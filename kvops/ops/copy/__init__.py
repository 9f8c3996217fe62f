"""Copies: copy, copy2d, slice_set, concat, repeat_kv, interleave, and moving a cache's batch rows."""
