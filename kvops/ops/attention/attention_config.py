"""The online softmax's constexprs for a chosen tile shape, which dense and paged attention share."""

from __future__ import annotations

import functools
from typing import Any

import torch

from kvops import kernels
from kvops.devices import Hardware
from kvops.formats.codec import NIBBLES
from kvops.formats.layout import Layout
from kvops.ops.attention.attention_tiles import MIN_DOT, Operands, Shape, part_widths, tile_dim

# From 64 rows on, an sm_90 uses wgmma. With it, Triton 3.6 gives wrong products for parts narrower than this
# that were converted in registers. So fp32 parts are padded to this width, and `attention_tiles` gives
# quantized keys no more than 32 rows.
LEAST_CONVERTED_PART = 64


def _operand(x: Layout, gpu: Hardware, least_part: int) -> kernels.vectors.Operand:
    """The constexpr that describes `x` to a kernel. No part of its tiles is narrower than `least_part`."""
    element, parts = kernels.elements.TYPES[x.dtype], part_widths(x, gpu, least_part)
    unit = x.strides[3] == 1
    return kernels.vectors.Operand(element, x.shape[3], tile_dim(x), parts, unit, x.vector_grain)


def softmax_fields(
    operands: Operands, sinks: Layout | None, softcap: float | None, shape: Shape, gpu: Hardware
) -> dict[str, Any]:
    """The fields of `kernels.attention.softmax.Config`, but for those that the kernel decides."""
    q, k, v, codecs = operands
    types, latent, dot_type = kernels.elements.TYPES, operands.latent, operands.dot_dtype
    bf16x6 = dot_type == torch.float32 and gpu.capability == 90 and shape.rows >= 64
    in_pairs = codecs[1].loads_in_pairs and v.shape[3] > MIN_DOT and v.vector_grain > 1
    planes = 2 if in_pairs and not latent else 1
    if operands.four_bits and gpu.capability >= 80 and dot_type.itemsize == 2:  # see `nibbles.load_planes`
        planes = NIBBLES
    least_part = LEAST_CONVERTED_PART if bf16x6 else NIBBLES * MIN_DOT if planes == NIBBLES else MIN_DOT
    operand = functools.partial(_operand, gpu=gpu, least_part=least_part)
    first = q.narrow(3, 0, k.shape[3])
    return {
        "q": operand(first),
        "q_rest": operand(q.narrow(3, k.shape[3], v.shape[3]) if latent else first),
        "k": operand(k),
        "v": operand(v),
        "result": operand(k if latent else v),
        "latent": latent,
        "eight_bits": operands.eight_bits,
        "four_bits": operands.four_bits,
        "kv_heads": k.shape[1],
        "group": q.shape[1] // k.shape[1],
        "rows": shape.rows,
        "keys": shape.keys,
        "dot_type": types[dot_type],
        "bf16x6": bf16x6,
        "planes": planes,
        "capped": softcap is not None,
        "sinks_type": types[sinks.dtype] if sinks else None,
        "native_fp8": gpu.native_fp8,
        "ptx": gpu.capability > 0,
    }
