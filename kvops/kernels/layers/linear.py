"""The matmul kernel for several linear layers of one input, such as q, k and v, in one launch.

Weights are read where the model keeps them, and fp32 or 4-bit weights are converted in registers, so no
merged or converted copy can go stale. The epilogue adds LoRA and the bias, and applies a gated activation.

The kernel computes `weight @ x.T`, because a tensor-core instruction's right operand may be as narrow as 8
tokens. So a tile's *rows* are output features, and its *depth* runs along the input features.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvops.kernels.elements import convert, load_float, multiple, pointer
from kvops.kernels.interpreter import dot, inline, int64, loop
from kvops.kernels.launch import let_next_launch, prefetch, wait_for_previous
from kvops.kernels.layers import four_bits
from kvops.kernels.layers.fused import activate

GRAIN = tl.constexpr(16)  # divides the number of input features, and every address in bytes
TOKEN_TILES = tl.constexpr(8)  # token tiles with neighbouring program ids, which share a weight tile in L2


@dataclass(frozen=True)
class Config:
    dtype: Any  # of the matmul's operands
    x_dtype: Any
    weight_dtype: Any
    bias_dtype: Any  # None if no layer has a bias
    out_dtype: Any
    out_grain: int  # divides each layer's outputs
    four_bits: four_bits.Format | None
    gated: bool  # whether the result is `activation(first layer) * second layer`
    gelu: bool
    rows: int  # a program multiplies [rows, depth] by [depth, tokens] at a time
    depth: int
    tokens: int
    prefetched: int  # bytes of each weight row to prefetch into L2 while the previous kernel still runs


@dataclass(frozen=True)
class Adapters:
    """The constexpr config of the LoRA adapters, whose B matrices (the "expand" step) the epilogue applies.

    The previous launch computes each `x @ A.T` (the "shrink" step), and may overlap this launch's main loop.
    """

    layers: tuple[int, ...]  # the layer that each adapter adds to
    ranks: tuple[int, ...]
    dtype: Any
    splits: int  # split-K partial sums in each `x @ A.T`
    depth: int


class Layers(NamedTuple):
    """The layers' addresses: each field is a tuple with one address for each layer. A missing bias is 0."""

    out: Any
    weight: Any
    bias: Any
    scales: Any  # for 4-bit weights, one such tuple for each tensor that `four_bits.load_scales` reads


class Problem(NamedTuple):
    """The matmul's run-time sizes. `inputs` and `outputs` count features, and `outputs` has each layer's."""

    tokens: int
    inputs: int
    outputs: tuple[int, ...]
    row_tiles: int  # of all the layers together
    splits: int  # split-K: programs that share a tile's input features
    split_inputs: int  # input features in each split


@inline
def pick(values, layer):
    """`values[layer]`, for a tuple and a run-time index, which Triton cannot write as a subscript."""
    x = values[0]
    for i in tl.static_range(1, len(values)):
        x = tl.where(layer == i, values[i], x)
    return x


@inline
def address_per_row(addresses, layer, C: tl.constexpr):
    """The address for each row's layer, [rows, 1]. `layer` is a scalar, or has one for each row."""
    return (int64(pick(addresses, layer)) + tl.full([C.rows], 0, tl.int64))[:, None]


@inline
def find_tile(p, C: tl.constexpr):
    """This program's row tile, token tile and split-K index, in an order that reuses weight tiles in L2."""
    tile, split = tl.program_id(0) // p.splits, tl.program_id(0) % p.splits
    first = tile // (TOKEN_TILES * p.row_tiles) * TOKEN_TILES
    group_size, place = (
        tl.minimum(tl.cdiv(p.tokens, C.tokens) - first, TOKEN_TILES),
        tile - first * p.row_tiles,
    )
    return place // group_size, first + place % group_size, split


@inline
def find_rows(tile, p, C: tl.constexpr):
    """Maps a row tile to its layer, its rows in that layer's weight [rows], and the outputs it stores.

    A gated tile has rows of both layers, so the layer is then a vector [rows], and half as many are stored.
    """
    row = tl.arange(0, C.rows)
    if C.gated:  # gate and up alternate every 8 rows, so that one thread holds both values of an output
        first = tile * (C.rows // 2)
        return row // 8 % 2, first + row // 16 * 8 + row % 8, first + tl.arange(0, C.rows // 2)
    else:
        layer = tl.full([], 0, tl.int32)
        for i in tl.static_range(len(p.outputs) - 1):
            tiles = tl.cdiv(p.outputs[i], C.rows)
            past = (layer == i) & (tile >= tiles)
            layer, tile = layer + past.to(tl.int32), tile - tl.where(past, tiles, 0)
        return layer, tile * C.rows + row, tile * C.rows + row


@inline
def add_adapters(total, lora_addresses, scalings, layer, row, token, p, C: tl.constexpr, A: tl.constexpr):
    """The LoRA epilogue: adds `B @ (scaling * x @ A.T).T` to `total`, for each adapter of the tile's layer.

    `lora_addresses` has two addresses for each adapter: of `x @ A.T`, fp32 [splits, tokens, rank], and of B.
    """
    LAYERS: tl.constexpr = A.layers
    RANKS: tl.constexpr = A.ranks
    SPLITS: tl.constexpr = A.splits
    for i in tl.static_range(len(lora_addresses)):
        if C.gated or layer == LAYERS[i]:
            for part in tl.static_range((RANKS[i] + A.depth - 1) // A.depth):
                rank = part * A.depth + tl.arange(0, A.depth)
                b_mask = ((layer == LAYERS[i]) & (rank < RANKS[i])[:, None] & (row >= 0)).trans()
                b = pointer(lora_addresses[i][1], A.dtype, GRAIN) + row[:, None] * RANKS[i] + rank[None, :]
                b = convert(tl.load(b, b_mask, other=0.0), A.dtype, C.dtype)
                at = (
                    pointer(lora_addresses[i][0], tl.float32, GRAIN)
                    + token[None, :] * RANKS[i]
                    + rank[:, None]
                )
                shrunk = tl.full([A.depth, C.tokens], 0, tl.float32)
                for split in tl.static_range(SPLITS):
                    shrunk += tl.load(at + int64(split * p.tokens) * RANKS[i], rank[:, None] < RANKS[i], 0.0)
                total = dot(b, convert(shrunk * scalings[i], tl.float32, C.dtype), total)
    return total


@triton.jit
def project(
    x, addresses, lora_addresses, scalings, p, C: tl.constexpr, A: tl.constexpr, CHAINED: tl.constexpr
):
    """`x @ weight.T + bias`, with LoRA, for each layer; or if `C.gated`, `activation(gate(x)) * up(x)`.

    A program computes one tile of output features and tokens, over one split of the input features. Each
    result is [splits, tokens, outputs], and its reader sums the splits. Rows and tokens out of bounds are
    clamped to the last one, and not stored.
    """
    F: tl.constexpr = C.four_bits
    PACKED: tl.constexpr = 1 if F is None else 2
    row_tile, token_tile, split = find_tile(p, C)
    layer, row, output = find_rows(row_tile, p, C)
    outputs = multiple(p.outputs[0] if C.gated else pick(p.outputs, layer), C.out_grain)
    row, token = tl.minimum(row, outputs - 1), token_tile * C.tokens + tl.arange(0, C.tokens)
    live, token = token < p.tokens, int64(tl.minimum(token, p.tokens - 1))
    inputs, start = multiple(p.inputs, GRAIN * PACKED), split * multiple(p.split_inputs, C.depth)
    stop = tl.minimum(start + multiple(p.split_inputs, C.depth), inputs)

    ITEM: tl.constexpr = C.weight_dtype.primitive_bitwidth // 8
    rows = address_per_row(addresses.weight, layer, C) + int64(row)[:, None] * (inputs // PACKED * ITEM)
    prefetch(rows + start // PACKED * ITEM, (stop - start) // PACKED * ITEM, C.prefetched, CHAINED)
    # With LoRA the previous launch is the shrink step, whose result only the epilogue has to wait for.
    if A is None:
        wait_for_previous(CHAINED)
    let_next_launch(CHAINED)

    rows = tl.multiple_of(rows.to(tl.pointer_type(C.weight_dtype)), [GRAIN, GRAIN])
    columns = pointer(x, C.x_dtype, GRAIN) + token[None, :] * inputs
    scales_at = [address_per_row(each, layer, C) for each in addresses.scales]
    total = tl.full([C.rows, C.tokens], 0, tl.float32)
    for first in loop(start, stop, C.depth):
        stored = multiple(first // PACKED, C.depth // PACKED) + tl.arange(0, C.depth // PACKED)[None, :]
        weights = tl.load(rows + stored, stored < multiple(inputs // PACKED, GRAIN), other=0)
        if F is None:
            weights = convert(weights, C.weight_dtype, C.dtype)
        else:
            block = first // F.block + tl.arange(0, C.depth // F.block)[None, :]
            first_block = row[:, None] * (inputs // F.block)
            scales = four_bits.load_scales(scales_at, first_block + block, block < inputs // F.block, F)
            weights = four_bits.dequantize(weights, scales, C.dtype, F)
        inner = first + tl.arange(0, C.depth)[:, None]
        values = tl.load(columns + inner, live[None, :] & (inner < inputs), other=0.0, cache_modifier=".cg")
        total = dot(weights, convert(values, C.x_dtype, C.dtype), total)

    if A is not None:
        wait_for_previous(CHAINED)
    if split == 0:
        if A is not None:
            total = add_adapters(total, lora_addresses, scalings, layer, row, token, p, C, A)
        if C.bias_dtype is not None:
            bias = address_per_row(addresses.bias, layer, C)
            total += load_float(bias.to(tl.pointer_type(C.bias_dtype)) + row[:, None], bias != 0)
    if C.gated:
        gate, up = total.reshape(C.rows // 16, 2, 8, C.tokens).permute(0, 2, 3, 1).split()
        total = (activate(gate, C.gelu) * up).reshape(C.rows // 2, C.tokens)
    out = pointer(addresses.out[0] if C.gated else pick(addresses.out, layer), C.out_dtype, C.out_grain)
    out += (int64(split) * p.tokens + token[None, :]) * outputs + output[:, None]
    tl.store(out, convert(total, tl.float32, C.out_dtype), live[None, :] & (output[:, None] < outputs))
