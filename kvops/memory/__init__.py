"""The growable arrays that hold the data of `KVCache` and `PagedCache`.

- buffer.py: `Buffer`, an array that grows in place where it can, and by copying elsewhere.
- virtual_memory.py: growth in place, by CUDA's virtual memory management.
- driver.py: calls into the CUDA driver API.
- driver_memory.py: how much memory the driver has left, for pages and for itself.
"""
