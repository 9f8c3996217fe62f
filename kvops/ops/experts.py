"""A mixture of experts' matrix products, which never wait for the device. They are private to kvops.

Nothing here raises for an argument: the caller asks `takes` first.
"""

from __future__ import annotations

import math

import torch

from kvops import kernels, reference
from kvops.devices import backend, hardware
from kvops.layout import Layout, Signature, cdiv, power_of_two, signature
from kvops.ops.attention import DTYPES, Maybe
from kvops.ops.attention_tiles import MIN_DOT
from kvops.ops.library import define
from kvops.ops.transfer import cached_plan

ROUTE_BLOCK = 512
MOST_ROWS, COLUMNS, DEPTH_BYTES, STAGES = 64, 64, 256, 4
FP32_ROWS = 4  # without matrix units, an unused row costs as much as a used one


def takes(weight: torch.Tensor, bias: Maybe) -> bool:
    tensors = [weight] if bias is None else [weight, bias]
    plain = all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in tensors)  # so not quantized
    dense = plain and all(x.is_contiguous() and x.dtype == weight.dtype for x in tensors)
    return dense and weight.dtype in DTYPES and weight.ndim == 3 and 0 < math.prod(weight.shape[1:]) < 2**31


def _route(choices: torch.Tensor, experts: int) -> torch.Tensor:
    choices = choices.long().contiguous()
    routes, launch = _plan_route(choices.device, choices.numel(), experts)
    if launch is None:
        return reference.route(choices, experts)
    out = routes.empty()
    launch(out.data_ptr(), choices.data_ptr())
    return out


def _multiply(
    x: torch.Tensor, weight: torch.Tensor, bias: Maybe, routes: torch.Tensor, transposed: bool
) -> torch.Tensor:
    x, pairs = x.contiguous(), len(routes) - 2 * len(weight)
    result, launch = _plan_multiply(signature(x), signature(weight), bias is not None, pairs, transposed)
    if launch is None:
        return reference.multiply_routed(x, weight if transposed else weight.mT, bias, routes)
    out, bias_address = result.empty(), 0 if bias is None else bias.data_ptr()
    launch(out.data_ptr(), x.data_ptr(), weight.data_ptr(), bias_address, routes.data_ptr())
    return out


# Takes [tokens, choices] experts' numbers, and lists those pairs by expert.
route = define(
    "route(Tensor choices, SymInt experts) -> Tensor",
    _route,
    lambda choices, experts: choices.new_empty(2 * experts + choices.numel(), dtype=torch.int32),
)
# Takes [tokens or pairs, inputs] and [experts, outputs, inputs], and gives [pairs, outputs].
multiply = define(
    "multiply_routed(Tensor x, Tensor weight, Tensor? bias, Tensor routes, bool transposed) -> Tensor",
    _multiply,
    lambda x, weight, bias, routes, transposed: x.new_empty(
        routes.shape[0] - 2 * weight.shape[0], weight.shape[2 if transposed else 1]
    ),
)


@cached_plan
def _plan_route(
    device: torch.device, pairs: int, experts: int
) -> tuple[Layout, kernels.launch.Launch | None]:
    routes = Layout.dense((2 * experts + pairs,), torch.int32, device)
    if backend(device) == "torch":
        return routes, None
    gpu = hardware(device)
    return routes, kernels.launch.Launch(
        kernels.experts.route,
        device,
        experts,
        pairs=pairs,
        experts=experts,
        BLOCK=gpu.clip(gpu.tile(ROUTE_BLOCK), max(pairs, 1)),
        CHAINED=gpu.chains_launches,
    )


@cached_plan
def _plan_multiply(
    x_signature: Signature, weight_signature: Signature, biased: bool, pairs: int, transposed: bool
) -> tuple[Layout, kernels.launch.Launch | None]:
    x, weight = Layout(*x_signature), Layout(*weight_signature)
    experts, inputs, outputs = weight.shape[0], x.shape[1], weight.shape[2 if transposed else 1]
    result = Layout.dense((pairs, outputs), x.dtype, x.device)
    if backend(x.device) == "torch" or not pairs:
        return result, None

    gpu, width = hardware(x.device), x.dtype.itemsize
    fewest, most = (FP32_ROWS, MIN_DOT) if width == 4 else (MIN_DOT, MOST_ROWS)
    rows = min(max(power_of_two(cdiv(3 * pairs, 2 * experts)), fewest), most)  # one tile holds most lists
    tiles = min(pairs, pairs // rows + experts)
    # Narrower tiles where a few experts could not keep memory busy.
    columns = COLUMNS if tiles * cdiv(outputs, COLUMNS) >= 2 * gpu.processors else COLUMNS // 2
    depth = DEPTH_BYTES // width // (2 if width == 4 or rows == MOST_ROWS else 1)
    columns = max(gpu.clip(gpu.tile(columns), outputs), MIN_DOT)
    depth = max(gpu.clip(gpu.tile(depth), inputs), MIN_DOT)
    stages = min(STAGES, max(gpu.shared_bytes // ((rows + columns) * depth * width), 1))
    if rows < MIN_DOT and not gpu.capability:
        stages = 1  # on AMD, Triton 3.6 aborts when it pipelines a product that uses no matrix units
    config = kernels.experts.Config(
        dtype=kernels.elements.TYPES[x.dtype],
        grain=math.gcd(x.vector_grain, weight.vector_grain, outputs),
        experts=experts,
        inputs=inputs,
        outputs=outputs,
        transposed=transposed,
        biased=biased,
        expert_tile=power_of_two(experts),
        rows=rows,
        columns=columns,
        depth=depth,
    )
    return result, kernels.launch.Launch(
        kernels.experts.multiply,
        x.device,
        tiles * cdiv(outputs, columns),
        tiles=tiles,
        per_input=pairs // x.shape[0],
        C=config,
        CHAINED=gpu.chains_launches,
        num_stages=stages,
    )
