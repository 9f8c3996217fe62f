"""Several linear layers of one input in one launch, with LoRA adapters and bitsandbytes' 4-bit weights.

Nothing here is public or validates an argument: the caller asks `takes` and `pays` first, and otherwise runs
the model's own layers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from kvops import kernels
from kvops.devices import backend, hardware
from kvops.formats.layout import VECTOR_BYTES, Layout, cdiv, power_of_two, round_up
from kvops.ops.attention.attention import DTYPES
from kvops.ops.attention.attention_tiles import MIN_DOT
from kvops.ops.copy.transfer import cached_plan
from kvops.ops.layers import reference
from kvops.ops.layers.linear_tiles import Matmul, beats_cublas, choose_tile
from kvops.ops.library import direct

OPERANDS = (torch.bfloat16, torch.float16)
GRAIN = 32  # the number of input features must be a multiple of this
MAX_RANK, MAX_BLOCK = 256, 256  # of a LoRA adapter, and of a 4-bit weight's quantization block


class FourBits(NamedTuple):
    """A bitsandbytes 4-bit weight, whose elements are `table[index] * scale`.

    Each byte of `packed` holds two indices, the first in its high four bits.
    """

    packed: torch.Tensor
    shape: tuple[int, int]
    table: tuple[float, ...]
    block: int  # weights that share a scale
    scales: torch.Tensor  # fp32, or else bytes that stand for `table[byte] * outer[its block] + offset`
    # Under double quantization, that table, `outer` and `offset`; else empty.
    nested: tuple[torch.Tensor, ...]


class Adapter(NamedTuple):
    """A LoRA adapter: adds `x @ a.T @ b.T * scaling`. `a` is [rank, inputs], and `b` [outputs, rank]."""

    a: torch.Tensor
    b: torch.Tensor
    scaling: float


class Linear(NamedTuple):
    """The tensors of one linear layer."""

    weight: torch.Tensor | FourBits  # [outputs, inputs]
    bias: torch.Tensor | None = None
    adapters: tuple[Adapter, ...] = ()

    def format(self) -> Any:
        """How the weight is stored: a dtype, or a 4-bit (table, block, nested). One launch has one format."""
        x = self.weight
        return (x.table, x.block, bool(x.nested)) if isinstance(x, FourBits) else x.dtype


class Types(NamedTuple):
    """The dtypes of a matmul. It accumulates in fp32."""

    operands: torch.dtype  # the input and the weights are rounded to this
    result: torch.dtype


def takes(x: torch.Tensor, layers: Sequence[Linear], types: Types) -> bool:
    """Whether the kernel supports these layers on `x` in one launch: their dtypes, sizes and alignment."""
    biases = [layer.bias for layer in layers if layer.bias is not None]
    adapters = [adapter for layer in layers for adapter in layer.adapters]
    lora_weights = [matrix for adapter in adapters for matrix in adapter[:2]]
    weights = [tensor for layer in layers for tensor in _tensors_of(layer.weight)]
    if not (
        types.operands in OPERANDS and direct(x, *weights, *biases, *lora_weights) and x.numel() and x.ndim
    ):
        return False
    format, inputs = layers[0].format(), x.shape[-1]
    block = format[1] if isinstance(format, tuple) else GRAIN
    return (
        x.dtype in DTYPES
        and (isinstance(format, tuple) or format in DTYPES)
        and block <= MAX_BLOCK
        and inputs % block == 0
        and all(layer.format() == format and layer.weight.shape[1] == inputs for layer in layers)
        and all(
            each.dtype == tensors[0].dtype in DTYPES for tensors in (biases, lora_weights) for each in tensors
        )
        and all(len(adapter.a) <= MAX_RANK for adapter in adapters)
        and all(
            each.device == x.device and each.is_contiguous() for each in (*weights, *biases, *lora_weights)
        )
        and not any(each.data_ptr() % VECTOR_BYTES for each in (*weights, *lora_weights))
    )


def pays(x: torch.Tensor, layers: Sequence[Linear], types: Types) -> bool:
    """Whether one launch of the kernel is expected to be faster than the layers' own cuBLAS calls.

    With LoRA it always is, since PEFT makes several passes over the activations for each adapter.
    """
    if backend(x.device) == "torch" or not hardware(x.device).matrix_units:
        return False
    weights, tokens = [math.prod(layer.weight.shape) for layer in layers], x.numel() // x.shape[-1]
    converted = layers[0].format() != types.operands
    return any(layer.adapters for layer in layers) or beats_cublas(tokens, weights, converted)


def project(x: torch.Tensor, layers: Sequence[Linear], types: Types) -> list[torch.Tensor]:
    """Applies every layer to `x` [..., inputs] in one launch. Returns each layer's [..., outputs]."""
    return [each[0] for each in _run(x, layers, types, None, False)]


def project_gated(x: torch.Tensor, gate: Linear, up: Linear, types: Types, gelu: bool) -> torch.Tensor:
    """`activation(gate(x)) * up(x)` in one launch, from `x` [..., inputs] to [..., outputs].

    The activation is SiLU, or if `gelu` GELU in its tanh form.
    """
    return _run(x, (gate, up), types, gelu, False)[0][0]


def project_split_k(x: torch.Tensor, layer: Linear, types: Types) -> torch.Tensor:
    """`layer(x)` as split-K partial sums, [parts, ..., outputs], which the caller or the next kernel adds up.

    Splitting along the inputs keeps a GPU busy where the outputs are few. Several parts are in fp32.
    """
    return _run(x, (layer,), types, None, True)[0]


def _tensors_of(weight: torch.Tensor | FourBits) -> tuple[torch.Tensor, ...]:
    """The tensors that store a weight: itself, or in 4 bits the packed bytes and then the scales."""
    return (weight.packed, weight.scales, *weight.nested) if isinstance(weight, FourBits) else (weight,)


def _run(
    x: torch.Tensor, layers: Sequence[Linear], types: Types, gelu: bool | None, split_k: bool
) -> list[torch.Tensor]:
    """Launches the matmul, after a launch for the LoRA adapters' `x @ a.T` if there are any.

    Returns each layer's result as [splits, ..., outputs], with one split unless `split_k`. If `gelu` is not
    None, the two layers are gate and up, and give a single result.
    """
    if backend(x.device) == "torch":
        return [each[None].to(types.result) for each in _with_torch(x, layers, types.operands, gelu)]
    if not x.is_contiguous() or x.data_ptr() % VECTOR_BYTES:
        x = x.clone(memory_format=torch.contiguous_format)
    adapters = [(i, adapter) for i, layer in enumerate(layers) for adapter in layer.adapters]
    shrunk_inputs, lora_settings = [], None
    if adapters:
        shrunk_inputs = _run(
            x, [Linear(each.a) for _, each in adapters], Types(types.operands, torch.float32), None, True
        )
        lora_settings = (
            adapters[0][1].b.dtype,
            len(shrunk_inputs[0]),
            tuple((i, len(a), s) for i, (a, _, s) in adapters),
        )
    bias = next((layer.bias.dtype for layer in layers if layer.bias is not None), None)
    outputs = tuple(layer.weight.shape[0] for layer in layers)
    results, launch = _plan(
        x.shape, x.dtype, x.device, outputs, layers[0].format(), bias, lora_settings, types, gelu, split_k
    )
    outs = [result.empty() for result in results]
    weights = [[each.data_ptr() for each in _tensors_of(layer.weight)] for layer in layers]
    weight, *scales = zip(*weights, strict=True)
    biases = tuple(0 if layer.bias is None else layer.bias.data_ptr() for layer in layers)
    addresses = kernels.layers.linear.Layers(
        tuple(out.data_ptr() for out in outs), weight, biases, tuple(scales)
    )
    lora_addresses = tuple(
        (shrunk.data_ptr(), each.b.data_ptr())
        for shrunk, (_, each) in zip(shrunk_inputs, adapters, strict=True)
    )
    launch(x.data_ptr(), addresses, lora_addresses)
    return outs


def _with_torch(
    x: torch.Tensor, layers: Sequence[Linear], dtype: torch.dtype, gelu: bool | None
) -> list[torch.Tensor]:
    """`_run` on the torch back end: each layer's fp32 result, or if `gelu` is given the gated one."""
    weights = (
        reference.dequantize_four_bits(*w, dtype) if isinstance(w, FourBits) else w for w, *_ in layers
    )
    with torch.autocast(x.device.type, enabled=False):
        results = [
            reference.linear(x, w, *layer[1:], dtype) for w, layer in zip(weights, layers, strict=True)
        ]
    return results if gelu is None else [reference.gated(results[0], results[1], gelu)]


@cached_plan
def _plan(
    shape: tuple[int, ...],
    x_dtype: torch.dtype,
    device: torch.device,
    outputs: tuple[int, ...],
    format: Any,
    bias: torch.dtype | None,
    lora_settings: tuple[torch.dtype, int, tuple[tuple[int, int, float], ...]] | None,
    types: Types,
    gelu: bool | None,
    split_k: bool,
) -> tuple[list[Layout], kernels.launch.Launch]:
    """The layouts of the matmul's results, and its launch, for an input of `shape`.

    `format` is from `Linear.format`. `lora_settings` has the adapters' dtype, the number of splits in each `x
    @ a.T`, and each adapter's (layer, rank, scaling).
    """
    gpu, triton_types, gated = hardware(device), kernels.elements.TYPES, gelu is not None
    tokens, inputs, four_bits = math.prod(shape[:-1]), shape[-1], None
    if isinstance(format, tuple):
        table = tuple(torch.tensor(format[0], dtype=types.operands, device="cpu").view(torch.uint16).tolist())
        ptx = kernels.layers.four_bits.look_up_ptx(table, types.operands == torch.bfloat16)
        four_bits = kernels.layers.four_bits.Format(
            table, format[1], format[2], ptx if gpu.capability >= 80 else None
        )
    weight_bits, block = (4, four_bits.block) if four_bits else (8 * format.itemsize, MIN_DOT)
    tile = choose_tile(
        Matmul(tokens, inputs, sum(outputs), weight_bits, 8 * x_dtype.itemsize, block, split_k), gpu
    )
    row_tiles = cdiv(2 * outputs[0], tile.rows) if gated else sum(cdiv(each, tile.rows) for each in outputs)
    split_inputs = round_up(cdiv(inputs, tile.splits), tile.depth)
    splits = cdiv(inputs, split_inputs)
    out_dtype = types.result if splits == 1 else torch.float32
    config = kernels.layers.linear.Config(
        dtype=triton_types[types.operands],
        x_dtype=triton_types[x_dtype],
        weight_dtype=triton_types[torch.uint8 if four_bits else format],
        bias_dtype=bias and triton_types[bias],
        out_dtype=triton_types[out_dtype],
        out_grain=math.gcd(VECTOR_BYTES // out_dtype.itemsize, *outputs),
        four_bits=four_bits,
        gated=gated,
        gelu=bool(gelu),
        rows=tile.rows,
        depth=tile.depth,
        tokens=tile.tokens,
        prefetched=tile.prefetched,
    )
    adapters, scalings = None, ()
    if lora_settings is not None:
        layers, ranks, scalings = zip(*lora_settings[2], strict=True)
        depth = min(max(power_of_two(max(ranks)), MIN_DOT), 4 * MIN_DOT)
        adapters = kernels.layers.linear.Adapters(
            layers, ranks, triton_types[lora_settings[0]], lora_settings[1], depth
        )
    results = [Layout.dense((splits, *shape[:-1], each), out_dtype, device) for each in outputs[gated:]]
    return results, kernels.launch.Launch(
        kernels.layers.linear.project,
        device,
        row_tiles * cdiv(tokens, tile.tokens) * splits,
        scalings=tuple(map(float, scalings)),
        p=kernels.layers.linear.Problem(tokens, inputs, outputs, row_tiles, splits, split_inputs),
        C=config,
        A=adapters,
        CHAINED=gpu.chains_launches,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
