"""The Triton kernels, a folder for each family of operations. Nothing here checks an argument.

Kernels take addresses as plain integers, and are compiled for their constexprs alone: what the compiler may
assume about alignment is stated in a constexpr, never inferred from a run-time value. Run-time structures are
NamedTuples. Constexpr structures are frozen dataclasses, which Triton does not flatten.

Words that all kernels use:

- A *program* is Triton's word for a thread block, and a *tile* is the block of elements that it holds.
- `C` is a kernel's constexpr config, and `p` its run-time sizes and strides.
- `live` is the mask of a tile's elements that are in bounds.
- A *grain* is a number of elements that addresses and strides are multiples of: the widest vector load.
- `CHAINED` turns on programmatic dependent launch (see launch.py).
"""

# ruff: noqa: F401
try:
    import triton
except ImportError:
    MODE = "torch"
else:
    from kvops.kernels import (
        attention,
        centers,
        codec,
        copy,
        elements,
        launch,
        layers,
        nibbles,
        pages,
        recurrent,
        sampling,
        sum,
        tiles,
    )
    from kvops.kernels.interpreter import MODE as MODE
