"""When kvops' matmul kernel beats cuBLAS, and its tile sizes. The rules come from a sweep on an H100.

A tile's *rows* are output features, and its *depth* runs along the input features. *Splits* are split-K:
several programs share a tile's inputs, and each writes a partial sum.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kvops.devices import Hardware
from kvops.formats.layout import cdiv, power_of_two
from kvops.ops.attention.attention_tiles import MIN_DOT

# Up to FEW_TOKENS, a matmul is bound by reading its weights. With more tokens cuBLAS is a quarter faster,
# which outweighs its extra launches above FEW_MULTIPLY_ADDS. The token limit doubles where one launch
# replaces three, and quadruples where cuBLAS would need the weights converted first.
FEW_TOKENS, FEW_MULTIPLY_ADDS = 128, 2**31
MIN_BUSY_FRACTION = 0.7  # the fraction of the multiprocessors that it takes to saturate memory bandwidth
MIN_SPLIT_INPUTS = 256  # input features in one split-K part
# Splits are limited because the next kernel has to add them up; layers with at most FEW_OUTPUTS may have
# twice as many.
MAX_SPLITS, FEW_OUTPUTS = 4, 256
STAGES, MAX_STAGES = 4, 6
PREFETCH_BYTES = 1024  # bytes of each weight row. More would delay the main loop's first loads


class Matmul(NamedTuple):
    """The sizes of one launch, from which its tile is chosen."""

    tokens: int
    inputs: int
    outputs: int  # of all the launch's layers together
    weight_bits: int
    x_bits: int
    block: int  # the tile's depth must be a multiple of this, such as a 4-bit weight's block
    may_split: bool


class Tile(NamedTuple):
    """A program multiplies [rows, depth] by [depth, tokens] at a time. `prefetched` is bytes a row."""

    rows: int
    depth: int
    tokens: int
    splits: int
    warps: int
    stages: int
    prefetched: int


def beats_cublas(tokens: int, weights: Sequence[int], converted: bool) -> bool:
    """Whether one launch of kvops' kernel is faster than a cuBLAS call for each layer.

    `weights` has each layer's number of weights. `converted` says that they are not stored in the operands'
    dtype.
    """
    max_tokens = FEW_TOKENS * (4 if converted else 2 if len(weights) >= 3 else 1)
    return tokens <= max_tokens or tokens * sum(weights) <= FEW_MULTIPLY_ADDS


def choose_tile(matmul: Matmul, gpu: Hardware) -> Tile:
    """The largest tile that keeps the GPU busy, with as many stages as let all programs be resident."""
    if not gpu.matrix_units:  # without tensor cores a dot is fully unrolled, so keep it small
        return Tile(MIN_DOT, max(2 * MIN_DOT, matmul.block), MIN_DOT, 1, 4, 1, 0)
    if matmul.weight_bits == 4:
        return _four_bit_tile(matmul, gpu)
    for rows, tokens in _candidate_shapes(matmul, gpu):
        tiles = cdiv(matmul.outputs, rows) * cdiv(matmul.tokens, tokens)
        splits = _splits(matmul, gpu.processors // tiles, gpu)
        if tiles * (splits if tokens <= 64 else 1) >= MIN_BUSY_FRACTION * gpu.processors:
            break
    if (
        matmul.may_split
        and FEW_TOKENS // 4 < matmul.tokens <= FEW_TOKENS
        and 1 < tiles / gpu.processors < 1.5
    ):
        # A second wave would have few programs, as at a width of 5120. Larger tiles, split, fill just one.
        rows, tokens = 128, power_of_two(matmul.tokens)
        tiles = cdiv(matmul.outputs, rows)
        splits = _splits(matmul, gpu.processors // tiles, gpu)
    waves = cdiv(tiles * splits, gpu.processors)
    shared_bytes_per_program = gpu.shared_bytes // min(waves, 3, 256 // tokens)
    bits = rows * matmul.weight_bits + tokens * matmul.x_bits
    depth = 128 if STAGES * 128 * bits // 8 <= shared_bytes_per_program else 64
    stages = min(
        max(shared_bytes_per_program * 8 // (depth * bits), STAGES - 1),
        MAX_STAGES,
        gpu.shared_bytes * 8 // (depth * bits),
    )
    # With a processor to itself, a program can start while the kernel before it still runs.
    prefetched = PREFETCH_BYTES if waves == 1 and matmul.outputs > FEW_OUTPUTS else 0
    return Tile(rows, depth, tokens, splits, 8 if tokens == 256 else 4, stages, prefetched)


def _candidate_shapes(matmul: Matmul, gpu: Hardware) -> list[tuple[int, int]]:
    """The tiles (rows, tokens) to try, largest first. Hopper's wgmma reads 64 rows from shared memory."""
    tokens = power_of_two(matmul.tokens)
    if tokens <= MIN_DOT:  # a weight that is converted passes through registers in any case
        return [(64 if matmul.weight_bits == 16 else 32, MIN_DOT)]
    shapes = [(128, 256)] * (gpu.capability == 90) + [(128, 128), (64, 128), (64, 64), (64, 32)]
    return [shape for shape in shapes if min(tokens // 4, 64) <= shape[1] <= tokens]


def _four_bit_tile(matmul: Matmul, gpu: Hardware) -> Tile:
    """The tile for 4-bit weights. Dequantizing is the bottleneck, and needs 8 warps on each SM."""
    tokens = min(max(power_of_two(matmul.tokens), MIN_DOT // 2), 128 if matmul.block <= 128 else 64)
    rows = min(2 * tokens, 64)
    warps, depth = rows // MIN_DOT, max(8192 // rows, matmul.block)
    tiles = cdiv(matmul.outputs, rows) * cdiv(matmul.tokens, tokens)
    splits = _splits(matmul, gpu.processors * 8 // (warps * tiles), gpu)
    fitting = gpu.shared_bytes * 8 // (depth * (rows * 16 + tokens * matmul.x_bits))
    return Tile(rows, depth, tokens, splits, warps, max(min(2 if rows < 64 else 3, fitting), 1), 0)


def _splits(matmul: Matmul, wanted: int, gpu: Hardware) -> int:
    """The number of split-K parts: `wanted`, within the limits on their number and size."""
    max_splits = MAX_SPLITS * (2 if matmul.outputs <= FEW_OUTPUTS else 1) if matmul.may_split else 1
    return max(min(wanted, max_splits, matmul.inputs // gpu.tile(MIN_SPLIT_INPUTS)), 1)
