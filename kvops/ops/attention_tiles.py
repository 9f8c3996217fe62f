"""The online softmax's tiles: shapes that fit in registers and shared memory, and its constexprs."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from kvops import kernels
from kvops.codec import CENTERED, LARGEST
from kvops.descriptor import RING_GRANULE, SCALE_RUN
from kvops.devices import Hardware
from kvops.layout import Layout, power_of_two

MIN_DOT = 16  # a matrix instruction's rows, and its depth
LEAST_PART = 32  # of a vector: its pairs still fill a matrix instruction


class Shape(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    per_processor: int  # programs


# By their rows, for 16 bits on sm_90. One program fills a processor's registers or its shared memory.
LATENT_SHAPES = {16: Shape(16, 32, 4, 3, 1), 32: Shape(32, 64, 8, 3, 1), 64: Shape(64, 64, 8, 2, 1)}


def is_latent(q: Layout, k: Layout) -> bool:
    """Only then are checked queries wider than `k`."""
    return q.shape[3] != k.shape[3]


def result_dim(q: Layout, k: Layout, v: Layout) -> int:
    return (k if is_latent(q, k) else v).shape[3]


def _tile_dim(x: Layout) -> int:
    return max(power_of_two(x.shape[3]), MIN_DOT)


def _parts(x: Layout) -> tuple[int, ...]:
    """Two tiles, where together they are narrower than one."""
    half = _tile_dim(x) // 2
    rest = max(power_of_two(x.shape[3] - half), LEAST_PART)
    return (half, rest) if rest < half else (2 * half,)


def _operand(x: Layout) -> kernels.softmax.Operand:
    element, unit = kernels.elements.TYPES[x.dtype], x.strides[3] == 1
    return kernels.softmax.Operand(element, x.shape[3], _tile_dim(x), _parts(x), unit, x.vector_grain)


def _dot_type(q: Layout, k: Layout, v: Layout) -> torch.dtype:
    if k.dtype in LARGEST:
        return torch.float32 if q.dtype == torch.float32 else torch.float16
    return q.dtype if q.dtype == k.dtype == v.dtype else torch.float32


def choose_shape(
    q: Layout, k: Layout, v: Layout, pairs: int, gpu: Hardware, *, few_heads: bool = False
) -> Shape:
    """For `pairs` (query, head) pairs that read the same keys."""
    k_dim, v_dim = _tile_dim(k), _tile_dim(v)
    width = _dot_type(q, k, v).itemsize if gpu.matrix_units else 4
    quantized, loaded = k.dtype in LARGEST, k_dim + v_dim
    if is_latent(q, k):
        if gpu.capability == 90 and width == 2 and not quantized and loaded <= 512 + 64:
            return LATENT_SHAPES[min(max(power_of_two(pairs), 16), 64)]
        v_dim = k_dim
    # The accumulator bounds the rows. Without matrix units, fp32 unrolls every product.
    tallest = 128 if gpu.capability == 90 and v_dim == 128 else 64  # halves a prefill's reads of L2
    most_rows = MIN_DOT if width == 4 else min(tallest, 16384 // max(k_dim, v_dim))
    if quantized:  # 64 rows take sm_90's wgmma, where Triton 3.6 gets paired values of head_dim 64 wrong
        most_rows = min(most_rows, 32)
    rows = max(min(power_of_two(pairs), gpu.tile(most_rows), 256), MIN_DOT)
    keys, warps, per_processor = 32 if width == 4 else 64, 8 if rows * v_dim >= 16384 else 4, 2
    if rows == 128:  # its registers leave no room for a second program
        per_processor = 1
    elif width == 2 and rows * v_dim <= 2048:  # decoding
        least_rows = 8 if pairs <= 8 else rows
        if quantized:
            rows, warps = least_rows, 2
        elif few_heads:  # fewer splits to merge
            rows, per_processor = 4 if pairs <= 4 else least_rows, 1
        else:  # narrow programs keep the most reads in flight
            keys, warps = 32, 2
    keys = max(min(gpu.tile(keys), SCALE_RUN if quantized else RING_GRANULE), MIN_DOT)
    stages = 3
    # Half of shared memory leaves room for a second program; more is taken only by the widest heads.
    while (stages * keys * loaded + rows * k_dim) * width > gpu.shared_bytes * 0.6:
        if keys > 32 or (keys > MIN_DOT and stages < 3):
            keys //= 2
        elif stages > 1:
            stages -= 1
        else:
            break
    q_dim = loaded if is_latent(q, k) else k_dim
    if (keys + rows) * q_dim * width > gpu.shared_bytes:  # the operands of one product, with nothing queued
        rows //= 2
    return Shape(rows, keys, warps, stages, per_processor)


def softmax_fields(
    q: Layout, k: Layout, v: Layout, sinks: Layout | None, softcap: float | None, shape: Shape, gpu: Hardware
) -> dict[str, Any]:
    """`kernels.softmax.Config`'s fields, but for three. The layouts are [any, heads, tokens, head_dim]."""
    types, latent = kernels.elements.TYPES, is_latent(q, k)
    first = q.narrow(3, 0, k.shape[3])
    return {
        "q": _operand(first),
        "q_rest": _operand(q.narrow(3, k.shape[3], v.shape[3]) if latent else first),
        "k": _operand(k),
        "v": _operand(v),
        "result": _operand(k if latent else v),
        "latent": latent,
        "quantized": k.dtype in LARGEST,
        "centered": k.dtype in CENTERED,
        "kv_heads": k.shape[1],
        "group": q.shape[1] // k.shape[1],
        "rows": shape.rows,
        "keys": shape.keys,
        "dot_type": types[_dot_type(q, k, v)],
        "bf16x6": False,
        "paired": not latent and v.dtype in LARGEST and v.shape[3] % 2 == 0 and v.shape[3] > MIN_DOT,
        "capped": softcap is not None,
        "sinks_type": types[sinks.dtype] if sinks else None,
        "native_fp8": gpu.native_fp8,
        "ptx": gpu.capability > 0,
    }
