"""Triton kernels and their launches. Nothing here checks an argument.

Kernels take addresses as plain integers, and are compiled for their constexprs alone: what the
compiler may assume about alignment is spelled out in them, never guessed from a value.
Run-time structures are NamedTuples; constexpr ones are frozen dataclasses, which Triton leaves whole.

Throughout, `C` is a kernel's constexpr config and `p` its run-time sizes and strides. `live` masks the
part of a tile that exists. A grain is a number of elements that addresses and strides are multiples of.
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
        pages,
        recurrent,
        sampling,
        sum,
        tiles,
    )
    from kvops.kernels.interpreter import MODE as MODE
