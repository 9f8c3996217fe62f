"""Workarounds for Triton's CPU interpreter (TRITON_INTERPRET=1), so that each kernel has one source.

Kernels call these helpers in place of the Triton operations that the interpreter gets wrong. When compiled
for a GPU, each helper is just the native operation.
"""

import dataclasses
import threading

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice

from kvops.interrupts import finishing, holding


def _mode() -> str:
    """How kernels can run in this process: "triton" (compiled), "interpreter", or "torch" (not at all)."""
    # triton.jit reads TRITON_INTERPRET as it decorates. If the variable has changed since Triton decorated
    # its built-in functions, kvops' kernels cannot call those functions.
    builtins_interpreted = not isinstance(tl.zeros, triton.JITFunction)
    if builtins_interpreted != triton.knobs.runtime.interpret:
        return "torch"
    return "interpreter" if builtins_interpreted else "triton"


MODE = _mode()
INTERPRETED = tl.constexpr(MODE == "interpreter")

_lock = threading.Lock()


def interpret(launch):
    """Calls `launch`, a function that runs one kernel in the interpreter.

    A lock guards the interpreter's global state, and numpy's warnings are silenced, since a GPU overflows
    silently.
    """
    holding(_lock, np.errstate(all="ignore")(_without_overflow_checks), launch)


def _without_overflow_checks(launch):
    """Calls `launch` with integer overflow checks off: they take a third of the time, and never raise."""
    from triton.runtime.interpreter import interpreter_builder as builder

    options = builder.options
    with finishing(lambda: setattr(builder, "options", options)):
        builder.options = dataclasses.replace(options, sanitize_overflow=False)
        launch()


def inline(fn):
    """`triton.jit` for a device function, that is, a helper that kernels call.

    The interpreter spends a millisecond patching `triton.language` at each call of a jitted function. Inside
    a kernel the language is patched already, so there the plain Python function is enough.
    """
    return fn if INTERPRETED else triton.jit(fn)


def _interpreted_range(start, stop, step=1):
    """The interpreter's `tl.range`. Triton 3.6's own fails on a run-time bound under numpy 2.4."""
    start = start + 0 * stop
    while start < stop:
        yield start
        start = start + step


# For a `for` loop with a run-time bound, and for a `while` condition that takes a compiler hint.
loop = _interpreted_range if INTERPRETED else tl.range
condition = (lambda holds, disable_licm: holds) if INTERPRETED else tl.condition


@inline
def int64(x):
    """Casts to int64, for offsets that may pass 2**31."""
    # The interpreter keeps an argument between 2**31 and 2**32 in a uint32, even through a cast.
    if INTERPRETED:
        return x + tl.full([], 0, tl.int64)
    else:
        return tl.cast(x, tl.int64)


@inline
def only_if(mask, condition):
    """`mask & condition`, for a tile's mask and a scalar condition."""
    # The interpreter broadcasts a scalar condition as integers, which Triton 3.9 refuses as a mask.
    if INTERPRETED:
        return (mask & condition) != 0
    else:
        return mask & condition


@inline
def from_bf16(x):
    """Converts bf16 to fp32."""
    # The interpreter widens subnormals wrongly.
    if INTERPRETED:
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@inline
def to_bf16(x):
    """Converts fp32 to bf16, rounding to nearest even."""
    # The interpreter truncates, where a GPU rounds to nearest even.
    if INTERPRETED:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return tl.where(x != x, 0x7FC0, rounded).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(tl.bfloat16)


@inline
def dot(a, b, accumulator, BF16X6: tl.constexpr = False):
    """`accumulator + a @ b`. fp32 operands keep full precision, never TF32.

    With BF16X6, an fp32 product runs on tensor cores as six bf16 products.
    """
    # The interpreter multiplies bf16 as the integers that it stores them in.
    if INTERPRETED:
        if a.dtype == tl.bfloat16:
            a, b = from_bf16(a), from_bf16(b)
        return tl.dot(a.to(tl.float32), b.to(tl.float32), accumulator)
    elif a.dtype == tl.float32:
        return tl.dot(a, b, accumulator, input_precision="bf16x6" if BF16X6 else "ieee")
    else:
        return tl.dot(a, b, accumulator)


@inline
def tanh(x):
    # The interpreter has no libdevice. fp64 absorbs the cancellation, until tanh(x) rounds to x.
    if INTERPRETED:
        return tl.where(tl.abs(x) < 2**-12, x, (1 - 2 / (tl.exp(2 * x.to(tl.float64)) + 1)).to(tl.float32))
    else:
        return libdevice.tanh(x)
