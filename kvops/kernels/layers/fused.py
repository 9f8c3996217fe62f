"""Fused kernels for a decoder layer: RMSNorm with the residual add, gated RMSNorm, RoPE, SwiGLU and GeGLU.

Each computes in fp32, and rounds only what it stores. `kvops.ops.layers.fused` plans the launches.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvops.kernels.elements import convert, load_float, multiple, pointer
from kvops.kernels.interpreter import inline, int64
from kvops.kernels.launch import chain


@dataclass(frozen=True)
class Tile:
    """The constexpr tile: a program holds [rows, columns] elements of vectors that are `width` long."""

    dtype: Any
    grain: int  # elements in the widest load that every tensor allows
    rows: int
    width: int
    columns: int


@dataclass(frozen=True)
class Rotation:
    """RoPE's constexpr config. Channel `i` rotates with `i + half`; any from `2 * half` on are copied."""

    half: int
    rest_columns: int  # the tile's width for the channels that do not rotate; 0 if all do
    normed: bool  # whether each head goes through an RMSNorm first (QK-norm)
    offset: float  # added to the norms' weights, as Gemma adds 1
    weight_dtype: Any
    angle_dtype: Any


class Heads(NamedTuple):
    """The run-time arguments of the queries or of the keys, which are [batch, tokens, heads, head_dim]."""

    heads: int
    strides: tuple[int, ...]
    eps: float


@inline
def rows_at(address, first, TYPE: tl.constexpr, T: tl.constexpr):
    """Pointers [rows, 1] to the vectors that start at the element offsets `first` [rows]."""
    return (pointer(address, TYPE, T.grain) + multiple(first, T.grain))[:, None]


@inline
def store(at, x, mask, T: tl.constexpr):
    """Rounds fp32 `x` to the tile's dtype, and stores it."""
    tl.store(at, convert(x, tl.float32, T.dtype), mask)


@inline
def tile_rows(tile, count, T: tl.constexpr):
    """The row numbers [rows] of tile number `tile`, and the mask [rows, 1] of those below `count`."""
    row = int64(tile) * T.rows + tl.arange(0, T.rows)
    return row, (row < count)[:, None]


@inline
def activate(x, GELU: tl.constexpr):
    """SiLU, or GELU in its tanh form."""
    z = x
    if GELU:  # (1 + tanh(u)) / 2 is sigmoid(2u), and the constant is 2 * sqrt(2 / pi)
        z = 1.5957691216057308 * (x + 0.044715 * x * x * x)
    return x / (1 + tl.exp(-z))


@triton.jit
def rms_norm(
    out,
    total,
    x,
    branch,
    weight,
    count,
    eps,
    T: tl.constexpr,
    OFFSET: tl.constexpr,
    X: tl.constexpr,
    BRANCH: tl.constexpr,
    PARTS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Fused residual add and RMSNorm: `total = x + branch`, and `out = norm(total) * (weight + OFFSET)`.

    `x` is [count, width], and `branch` is [PARTS, count, width]: the split-K partial sums of an attention or
    MLP output. With no PARTS, `x` is normalized and `total` is not written. X and BRANCH are dtypes.
    """
    row, live = tile_rows(tl.program_id(0), count, T)
    column = tl.arange(0, T.columns)[None, :]
    first, mask = row * T.width, live & (column < T.width)
    chain(CHAINED)

    gain = load_float(pointer(weight, T.dtype, T.grain) + column, column < T.width) + OFFSET
    y = load_float(rows_at(x, first, X, T) + column, mask)
    for part in tl.static_range(PARTS):
        y += load_float(rows_at(branch, first + int64(count) * (part * T.width), BRANCH, T) + column, mask)
    if PARTS > 0:
        y = convert(y, tl.float32, X)
        tl.store(rows_at(total, first, X, T) + column, y, mask)
        y = convert(y, X, tl.float32)
    scale = tl.rsqrt(tl.sum(y * y, 1) / T.width + eps)[:, None]
    store(rows_at(out, first, T.dtype, T) + column, y * scale * gain, mask, T)


@triton.jit
def gated_norm(
    out,
    x,
    gate,
    weight,
    x_stride,
    gate_stride,
    count,
    eps,
    T: tl.constexpr,
    GROUPS: tl.constexpr,
    WEIGHT: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """The gated RMSNorm of recurrent layers: `norm(x) * silu(gate)`, or if GATE_FIRST `norm(x * silu(gate))`.

    A token's channels form GROUPS groups that are normalized separately. A row of the tile is one group.
    """
    row, live = tile_rows(tl.program_id(0), count, T)
    column = tl.arange(0, T.columns)[None, :]
    token, first, mask = row // GROUPS, row % GROUPS * T.width, live & (column < T.width)
    chain(CHAINED)

    gain = load_float(pointer(weight, WEIGHT) + first[:, None] + column, mask)
    y = load_float(rows_at(x, token * x_stride + first, T.dtype, T) + column, mask)
    z = load_float(rows_at(gate, token * gate_stride + first, T.dtype, T) + column, mask)
    if GATE_FIRST:
        y *= z / (1 + tl.exp(-z))
    else:
        gain *= z / (1 + tl.exp(-z))
    scale = tl.rsqrt(tl.sum(y * y, 1) / T.width + eps)[:, None]
    store(rows_at(out, row * T.width, T.dtype, T) + column, y * scale * gain, mask, T)


@inline
def rotate(out, x, weight, cos, sin, angle_strides, tile, batch, tokens, p, T: tl.constexpr, R: tl.constexpr):
    """Applies RoPE, after the RMSNorm if `R.normed`, to one tile of the queries' or keys' heads."""
    vector, live = tile_rows(tile, int64(batch) * tokens * p.heads, T)
    head, token, row = vector % p.heads, vector // p.heads % tokens, vector // p.heads // tokens
    x = rows_at(x, row * p.strides[0] + token * p.strides[1] + head * p.strides[2], T.dtype, T)
    angle = row * angle_strides[0] + token * angle_strides[1]
    out, cos, sin = (
        rows_at(out, vector * T.width, T.dtype, T),
        rows_at(cos, angle, R.angle_dtype, T),
        rows_at(sin, angle, R.angle_dtype, T),
    )
    low = tl.arange(0, T.columns)[None, :]
    high, mask = low + R.half, live & (low < R.half)

    a, b = load_float(x + low, mask), load_float(x + high, mask)
    if R.normed:
        weight = pointer(weight, R.weight_dtype, T.grain)
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1) / T.width + p.eps)[:, None]
        a *= scale * (load_float(weight + low, low < R.half) + R.offset)
        b *= scale * (load_float(weight + high, low < R.half) + R.offset)
    # Compute both halves before storing either: a load that follows a store would wait for it.
    new_a = a * load_float(cos + low, mask) - b * load_float(sin + low, mask)
    new_b = b * load_float(cos + high, mask) + a * load_float(sin + high, mask)
    store(out + low, new_a, mask, T)
    store(out + high, new_b, mask, T)
    if R.rest_columns > 0:
        rest = 2 * R.half + tl.arange(0, R.rest_columns)[None, :]
        tl.store(out + rest, tl.load(x + rest, live & (rest < T.width)), live & (rest < T.width))


@triton.jit
def rope(
    q_out,
    k_out,
    q,
    k,
    q_weight,
    k_weight,
    cos,
    sin,
    angle_strides,
    batch,
    tokens,
    q_tiles,
    queries,
    keys,
    T: tl.constexpr,
    R: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Applies RoPE to q and k in one launch. The first `q_tiles` programs take q, and the rest take k."""
    tile = tl.program_id(0)
    chain(CHAINED)
    if tile < q_tiles:
        rotate(q_out, q, q_weight, cos, sin, angle_strides, tile, batch, tokens, queries, T, R)
    else:
        rotate(k_out, k, k_weight, cos, sin, angle_strides, tile - q_tiles, batch, tokens, keys, T, R)


@triton.jit
def gated(
    out, gate, up, gate_stride, up_stride, count, T: tl.constexpr, GELU: tl.constexpr, CHAINED: tl.constexpr
):
    """SwiGLU or GeGLU: `out = activation(gate) * up`, all [count, width]. A program computes one tile."""
    COLUMN_TILES: tl.constexpr = (T.width + T.columns - 1) // T.columns
    row, live = tile_rows(tl.program_id(0) // COLUMN_TILES, count, T)
    column = (tl.program_id(0) % COLUMN_TILES * T.columns + tl.arange(0, T.columns))[None, :]
    mask = live & (column < T.width)
    chain(CHAINED)

    x = load_float(rows_at(gate, row * gate_stride, T.dtype, T) + column, mask)
    y = load_float(rows_at(up, row * up_stride, T.dtype, T) + column, mask)
    store(rows_at(out, row * T.width, T.dtype, T) + column, activate(x, GELU) * y, mask, T)
