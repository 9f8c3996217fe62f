"""Choosing the tiles of a linear layer."""

from __future__ import annotations

from typing import NamedTuple

from kvops.devices import Hardware
from kvops.layout import cdiv, power_of_two


class Product(NamedTuple):
    tokens: int
    inputs: int
    outputs: tuple[int, ...]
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
    prefetched: int = 1024
    early: bool = False


def choose_tile(product: Product, gpu: Hardware) -> Tile:
    tokens = min(max(power_of_two(product.tokens), 16), 128)
    count = sum(product.outputs) * cdiv(product.tokens, tokens)
    rows = 128 if tokens == 128 and count >= 128 * gpu.processors else 64 if count >= 64 * gpu.processors or product.may_split else 32
    rows = min(rows, max(power_of_two(max(product.outputs)), 16))
    splits = min(max(gpu.processors // cdiv(count, rows), 1), 8) if product.may_split else 1
    depth = max((256 if tokens <= 32 else 128 if tokens == 64 else 64) * 16 // max(product.weight_bits, 16), product.block)
    stages = min(4, max(gpu.shared_bytes * 8 // (depth * (rows * product.weight_bits + tokens * product.x_bits)) - 1, 1))
    return Tile(rows, depth, tokens, splits, 4, stages)
