"""When a linear layer goes to kvops' kernel, and in which tiles. The rules are from a sweep on an H100."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kvops.devices import Hardware
from kvops.formats.layout import cdiv, power_of_two
from kvops.ops.attention.attention_tiles import MIN_DOT

# Up to so many tokens, reading the weights is the bound. Past that cuBLAS is a quarter quicker, which
# outweighs its further launches from FEW_PRODUCTS on. It outweighs three launches in place of one from twice
# the tokens, and converting the weights from four times.
FEW_TOKENS, FEW_PRODUCTS = 128, 2**31
BUSY = 0.7  # the share of processors that it takes to keep memory busy
LEAST_SPLIT = 256  # inputs
MOST_SPLITS, NARROW = 4, 256  # since their reader adds them up; twice as many for so few outputs
STAGES, MOST_STAGES = 4, 6
PREFETCHED = 1024  # bytes of a row. More would delay the loop's first loads


class Product(NamedTuple):
    tokens: int
    inputs: int
    outputs: int  # of all its layers
    weight_bits: int
    x_bits: int
    block: int  # divides the depth
    may_split: bool


class Tile(NamedTuple):
    rows: int
    depth: int
    tokens: int
    splits: int
    warps: int
    stages: int
    prefetched: int


def beats_cublas(tokens: int, weights: Sequence[int], converted: bool) -> bool:
    """`weights` has the size of each layer that would share the launch."""
    most_tokens = FEW_TOKENS * (4 if converted else 2 if len(weights) >= 3 else 1)
    return tokens <= most_tokens or tokens * sum(weights) <= FEW_PRODUCTS


def choose_tile(product: Product, gpu: Hardware) -> Tile:
    """The largest that keeps the GPU busy, with as many stages as leave room for all programs at once."""
    if not gpu.matrix_units:  # every product is unrolled
        return Tile(MIN_DOT, max(2 * MIN_DOT, product.block), MIN_DOT, 1, 4, 1, 0)
    if product.weight_bits == 4:
        return _in_four_bits(product, gpu)
    for rows, tokens in _areas(product, gpu):
        tiles = cdiv(product.outputs, rows) * cdiv(product.tokens, tokens)
        splits = _splits(product, gpu.processors // tiles, gpu)
        if tiles * (splits if tokens <= 64 else 1) >= BUSY * gpu.processors:
            break
    waves = cdiv(tiles * splits, gpu.processors)
    room = gpu.shared_bytes // min(waves, 3, 256 // tokens)
    bits = rows * product.weight_bits + tokens * product.x_bits
    depth = 128 if STAGES * 128 * bits // 8 <= room else 64
    stages = min(
        max(room * 8 // (depth * bits), STAGES - 1), MOST_STAGES, gpu.shared_bytes * 8 // (depth * bits)
    )
    # With a processor to itself, a program can start while the kernel before it still runs.
    prefetched = PREFETCHED if waves == 1 and product.outputs > NARROW else 0
    return Tile(rows, depth, tokens, splits, 8 if tokens == 256 else 4, stages, prefetched)


def _areas(product: Product, gpu: Hardware) -> list[tuple[int, int]]:
    """The (rows, tokens) to try, the largest first. Hopper's products read 64 rows from shared memory."""
    tokens = power_of_two(product.tokens)
    if tokens <= MIN_DOT:  # a weight that is converted passes through registers in any case
        return [(64 if product.weight_bits == 16 else 32, MIN_DOT)]
    areas = [(128, 256)] * (gpu.capability == 90) + [(128, 128), (64, 128), (64, 64), (64, 32)]
    return [area for area in areas if min(tokens // 4, 64) <= area[1] <= tokens]


def _in_four_bits(product: Product, gpu: Hardware) -> Tile:
    """Dequantizing is the bound, and it takes 8 warps to keep a processor busy with that."""
    tokens = min(max(power_of_two(product.tokens), MIN_DOT // 2), 128 if product.block <= 128 else 64)
    rows = min(2 * tokens, 64)
    warps, depth = rows // MIN_DOT, max(8192 // rows, product.block)
    tiles = cdiv(product.outputs, rows) * cdiv(product.tokens, tokens)
    splits = _splits(product, gpu.processors * 8 // (warps * tiles), gpu)
    fitting = gpu.shared_bytes * 8 // (depth * (rows * 16 + tokens * product.x_bits))
    return Tile(rows, depth, tokens, splits, warps, max(min(2 if rows < 64 else 3, fitting), 1), 0)


def _splits(product: Product, wanted: int, gpu: Hardware) -> int:
    most = MOST_SPLITS * (2 if product.outputs <= NARROW else 1) if product.may_split else 1
    return max(min(wanted, most, product.inputs // gpu.tile(LEAST_SPLIT)), 1)
