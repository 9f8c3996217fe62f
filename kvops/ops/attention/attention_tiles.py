"""Choosing the online softmax's tile shapes, so that they fit in registers and shared memory."""

from __future__ import annotations

from typing import NamedTuple

import torch

from kvops.devices import Hardware
from kvops.formats.codec import SCALE_RUN, Codecs, EightBitCodec, FourBitCodec
from kvops.formats.descriptor import RING_GRANULE
from kvops.formats.layout import Layout, cdiv, power_of_two
from kvops.formats.pages import PAGE_SIZE

MIN_DOT = 16  # a matrix instruction's rows, and its depth
LEAST_PART = 32  # elements in a vector's second part: read as pairs, they still fill a matrix instruction


class Shape(NamedTuple):
    """The launch configuration of an attention kernel. A tile of scores is [rows, keys].

    A row is one (query, head) pair. `warps` and `stages` are Triton's `num_warps` and `num_stages`.
    """

    rows: int
    keys: int
    warps: int
    stages: int
    per_processor: int  # programs that run at once on a multiprocessor


DECODE_ROWS = 16  # with this many rows or fewer, memory is the bound
# Elements in a tile of keys and a tile of values. One such program uses a processor's share of bandwidth.
DECODE_TILE = 16384
CROWDED = 1.2  # from this many such tiles a processor, the heads alone fill the GPU

# For 16-bit latent attention on sm_90, by rows.
# One program fills a processor's registers or its shared memory.
LATENT_SHAPES = {16: Shape(16, 32, 4, 3, 1), 32: Shape(32, 64, 8, 3, 1), 64: Shape(64, 64, 8, 2, 1)}


class Operands(NamedTuple):
    """A checked call's queries, keys and values, each [batch or pages, heads, tokens, head_dim]."""

    q: Layout
    k: Layout
    v: Layout
    codecs: Codecs  # how `k` and `v` are stored

    @property
    def latent(self) -> bool:
        """In checked calls, only latent attention has queries wider than `k`."""
        return self.q.shape[3] != self.k.shape[3]

    @property
    def eight_bits(self) -> bool:
        return isinstance(self.codecs[0], EightBitCodec)

    @property
    def four_bits(self) -> bool:
        return isinstance(self.codecs[0], FourBitCodec)

    @property
    def result_dim(self) -> int:
        return (self.k if self.latent else self.v).shape[3]

    @property
    def dot_dtype(self) -> torch.dtype:
        """The dtype of the operands of both products, `q @ k.T` and `weights @ v`."""
        for_keys, for_values = (codec.dot_dtype(self.q.dtype) for codec in self.codecs)
        return for_keys if for_keys == for_values else torch.float32


def tile_dim(x: Layout) -> int:
    """The head_dim of `x`, padded to a power of two that a matrix instruction takes."""
    return max(power_of_two(x.shape[3]), MIN_DOT)


def part_widths(x: Layout, gpu: Hardware, least: int = MIN_DOT) -> tuple[int, ...]:
    """The widths of the one or two tiles that hold a vector.

    There are two if together they are narrower than one, as 64 and 32 are for 96. A tile of 256 is also
    halved, because ptxas serializes products that wide.
    """
    half = max(tile_dim(x), least) // 2
    rest = max(power_of_two(x.shape[3] - half), LEAST_PART, least)
    # From sm_100 on, Triton has got two products into one accumulator wrong (triton#10821).
    return (half, rest) if (rest < half or half == 128) and gpu.capability < 100 else (2 * half,)


def _width(operands: Operands, gpu: Hardware) -> int:
    """Bytes in one element of a product's operand. Without matrix units, products are in fp32."""
    return operands.dot_dtype.itemsize if gpu.matrix_units else 4


def is_decoding(operands: Operands, pairs: int, gpu: Hardware) -> bool:
    """Whether the call is memory-bound, as in decoding: only a few (query, head) `pairs` share each key."""
    narrow = max(tile_dim(operands.k), tile_dim(operands.v)) <= 256 and not operands.latent
    return pairs <= DECODE_ROWS and narrow and _width(operands, gpu) == 2


def _decode_shape(loaded: int, eight_bits: bool, pairs: int, heads: int, gpu: Hardware) -> Shape:
    """The tile shape for memory-bound decoding. `loaded` is a key's padded width plus a value's."""
    rows = max(power_of_two(pairs), 8)
    if eight_bits:  # widening takes instructions, so more programs share a processor
        return Shape(rows, SCALE_RUN, 2 if loaded <= 256 else 4, 3, 4 if loaded <= 128 else 2)
    keys = min(DECODE_TILE // power_of_two(loaded), RING_GRANULE)
    # With heads to spare, smaller programs spread more evenly. Where `loaded` is 256, that pays only
    # while all of them run at once.
    crowded = heads * keys * loaded >= CROWDED * gpu.processors * DECODE_TILE
    if crowded and (loaded < 256 or (loaded == 256 and heads <= 4 * gpu.processors)):
        return Shape(rows, keys // 2, 2, 3, 1)
    return Shape(4 if pairs <= 4 else rows, keys, 4, 3, 1)


def _hopper_shape(k_dim: int, v_dim: int, pairs: int, width: int) -> Shape:
    """The tile shape on sm_90 for 64 rows or more, which wgmma multiplies straight from shared memory.

    `width` is the bytes in an element.
    """
    widest = max(k_dim, v_dim)
    if width == 4:
        return Shape(64, 32, 4, 2, 2) if widest <= 128 else Shape(64, 32, 8, 1, 1)
    stages = 3 if widest < 256 else 2
    if pairs > 64 and v_dim > 64:  # halves the reads of L2, and leaves no room for a second program
        return Shape(128, 64, 8, stages, 1)
    return Shape(64, 64 if widest <= 128 else 32, 4, stages, 2)


def _four_bit_shape(loaded: int, pairs: int) -> Shape:
    """The tile shape for 16-bit products with 4-bit pages. `loaded` is a key's padded width plus a value's.

    A warp dequantizes a whole page straight into a product's registers, and multiplies 16 rows by it. Sharing
    that work between warps, through shared memory and wgmma, is no faster.
    """
    warps = 1 if pairs <= DECODE_ROWS else 2
    return Shape(warps * DECODE_ROWS, PAGE_SIZE, warps, 3, 8 // warps if loaded <= 256 else 6 // warps)


def _general_shape(widest: int, pairs: int, width: int, quantized: bool, gpu: Hardware) -> Shape:
    """The tile shape where no tuned rule applies.

    `widest` is the padded head_dim, and `width` an element's bytes. The accumulator's registers bound the
    rows. fp32 gets few rows, since without matrix units every product is unrolled.
    """
    most_rows = MIN_DOT if width == 4 else min(32 if quantized else 64, 16384 // widest)
    least_rows = 4 if width == 4 and gpu.capability else MIN_DOT  # only matrix units need 16
    rows = max(min(power_of_two(pairs), gpu.tile(most_rows), 256), least_rows)
    return Shape(rows, 32 if width == 4 else 64, 8 if rows * widest >= 16384 else 4, 3, 2)


def choose_shape(operands: Operands, pairs: int, gpu: Hardware, *, heads: int = 1) -> Shape:
    """The tile shape for a call in which `pairs` (query, head) pairs read the same keys.

    `heads` is the number of KV heads in the whole batch, each of which has that many pairs.
    """
    q, k, v, codecs = operands
    width, eight_bits, latent = _width(operands, gpu), codecs[0].bits == 8, operands.latent
    k_dim, v_dim = sum(part_widths(k, gpu)), sum(part_widths(v, gpu))
    if gpu.capability == 90 and all(codec.is_stored_as(q.dtype) for codec in codecs):
        if latent and width == 2 and k_dim + v_dim <= 512 + 64:
            return LATENT_SHAPES[min(max(power_of_two(pairs), 16), 64)]
        if not latent and pairs > 32 and max(k_dim, v_dim) <= 256:
            return _hopper_shape(k_dim, v_dim, pairs, width)
    if operands.four_bits and gpu.capability and is_decoding(operands, DECODE_ROWS, gpu):
        return _four_bit_shape(k_dim + v_dim, pairs)
    is_narrow = k_dim + v_dim <= 128 and gpu.capability and is_decoding(operands, DECODE_ROWS, gpu)
    if eight_bits and is_narrow and pairs > DECODE_ROWS:
        # Warps that shared such small tiles would mostly wait for each other, so each takes its own rows.
        return Shape(DECODE_ROWS, SCALE_RUN, 1, 3, 8)
    if is_decoding(operands, pairs, gpu) and not operands.four_bits:
        shape = _decode_shape(k_dim + v_dim, eight_bits, pairs, heads, gpu)
        width = cdiv(codecs[0].bits, 8)  # tiles are queued as they are stored
    else:
        shape = _general_shape(max(tile_dim(k), tile_dim(v)), pairs, width, codecs[0].bits <= 8, gpu)
    most_keys = SCALE_RUN if eight_bits else PAGE_SIZE if operands.four_bits else RING_GRANULE
    keys = max(min(gpu.tile(shape.keys), most_keys), MIN_DOT)
    q_dim = k_dim + v_dim * latent
    shape = _fitted(shape._replace(keys=keys), k_dim, v_dim, q_dim, width, gpu)
    if eight_bits and not gpu.matrix_units:
        if q.dtype == torch.float32 and 2 * shape.keys * q_dim * width >= gpu.shared_bytes:
            raise ValueError(
                f"q is fp32 and {q.shape[3]} wide: on 8-bit keys, this GPU's shared memory needs fp16 or bf16"
            )
        # The queries lie in shared memory, and so does each bf16 term of them that meets the centers.
        copies = 2 + (q.dtype != torch.bfloat16) + (q.dtype == torch.float32)
        while shape.rows > 1 and (shape.keys + copies * shape.rows) * q_dim * width > gpu.shared_bytes:
            shape = shape._replace(rows=shape.rows // 2)
    return shape


def _fitted(shape: Shape, k_dim: int, v_dim: int, q_dim: int, width: int, gpu: Hardware) -> Shape:
    """Shrink `shape` until its tiles take about half of shared memory, to leave room for a second program.

    `width` is the bytes in an element. The widest heads take more than half even with the smallest tiles.
    """
    rows, keys, _, stages, _ = shape
    while (stages * keys * (k_dim + v_dim) + rows * k_dim) * width > gpu.shared_bytes * 0.6:
        if keys > 32 or (keys > MIN_DOT and stages < 3):
            keys //= 2
        elif stages > 1:
            stages -= 1
        else:
            break
    if (keys + rows) * q_dim * width > gpu.shared_bytes:  # the operands of one product, with nothing queued
        rows //= 2
    return shape._replace(rows=rows, keys=keys, stages=stages)
