"""A mixture of experts with no host sync, so it runs in CUDA graphs: `top_k`, `route` and `multiply`.

A *pair* is a token with one of its top-k experts, numbered `token * top_k + choice`. `route` sorts the pairs
by expert, and `multiply` is the grouped matmul over them.

Nothing here is public or validates an argument: the caller asks `takes` first.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from kvops import kernels
from kvops.devices import Hardware, backend, hardware
from kvops.formats.layout import Layout, Signature, cdiv, power_of_two, signature
from kvops.ops.attention.attention import DTYPES, OptionalTensor
from kvops.ops.attention.attention_tiles import MIN_DOT
from kvops.ops.copy.transfer import cached_plan
from kvops.ops.layers import reference
from kvops.ops.library import define

ROUTE_BLOCK = 512  # pairs that a program of `route` reads at a time
MAX_ROWS, COLUMNS, DEPTH_BYTES, STAGES = 64, 64, 256, 4
# Pairs in a tile where experts have more than this many each, and the matmul is compute-bound.
PROMPT_ROWS = 128
FP32_ROWS = 4  # fp32 does not use tensor cores, so a padding row costs as much as a real one


class Tile(NamedTuple):
    """A program multiplies [rows, depth] by [depth, columns] at a time. Its rows are pairs."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def takes(weight: torch.Tensor, bias: OptionalTensor) -> bool:
    """Whether the grouped matmul supports this stacked expert weight, [experts, *, *], and bias."""
    tensors = [weight] if bias is None else [weight, bias]
    plain = all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in tensors)  # so not quantized
    dense = plain and all(x.is_contiguous() and x.dtype == weight.dtype for x in tensors)
    return dense and weight.dtype in DTYPES and weight.ndim == 3 and 0 < math.prod(weight.shape[1:]) < 2**31


def pays(weight: torch.Tensor) -> bool:
    """Whether the grouped matmul is faster for a prefill than a cuBLAS call for each expert.

    That needs 16-bit weights and tensor cores.
    """
    return weight.itemsize == 2 and backend(weight.device) != "torch" and hardware(weight.device).matrix_units


def _route(choices: torch.Tensor, experts: int) -> torch.Tensor:
    """Sorts the pairs by expert. `choices` [tokens, top_k] has each token's experts.

    Returns the *routes*, one int32 vector of three parts: the start of each expert's list [experts], its end
    [experts], and the sorted pair numbers [pairs].
    """
    choices = choices.long().contiguous()
    routes, launch = _plan_route(choices.device, choices.numel(), experts)
    if launch is None:
        return reference.route(choices, experts)
    out = routes.empty()
    launch(out.data_ptr(), choices.data_ptr())
    return out


def top_k(
    logits: torch.Tensor, k: int, normalized: bool, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's `k` likeliest experts: their routing weights in `dtype`, and their int64 numbers.

    `logits` is contiguous [parts, tokens, experts]: the router's split-K partial sums. Both results are
    [tokens, k]. The weights are softmax probabilities, rescaled to sum to 1 if `normalized`.
    """
    results, launch = _plan_top_k(signature(logits), k, normalized, dtype)
    if launch is None:
        routing_weights, choices = reference.top_k(logits.float().sum(0), k, normalized)
        return routing_weights.to(dtype), choices
    routing_weights, choices = (result.empty() for result in results)
    launch(routing_weights.data_ptr(), choices.data_ptr(), logits.data_ptr())
    return routing_weights, choices


def multiply_fused(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: OptionalTensor,
    routes: torch.Tensor,
    transposed: bool,
    gelu: bool | None = None,
    routing_weights: OptionalTensor = None,
) -> torch.Tensor:
    """The grouped matmul: each pair's input times its expert's weight, with an optional fused epilogue.

    Args:
        x: `[tokens, inputs]`, or `[pairs, inputs]`.
        weight: `[experts, outputs, inputs]`, or if `transposed` `[experts, inputs, outputs]`.
        bias: `[experts, outputs]`, or None.
        routes: from `route`.
        gelu: unless None, the result is `activation(first half) * second half` of the outputs, and so half as
            wide. True is GELU, and False is SiLU.
        routing_weights: contiguous `[tokens, top_k]`, by which each pair's result is scaled.

    Returns:
        `[pairs, outputs]`; with `routing_weights`, `[top_k, tokens, outputs]`, for the caller to sum.
    """
    x, pairs = x.contiguous(), len(routes) - 2 * len(weight)
    settings = (
        bias is not None,
        pairs,
        transposed,
        gelu,
        None if routing_weights is None else signature(routing_weights),
    )
    result, launch = _plan_multiply(signature(x), signature(weight), *settings)
    if launch is None:
        y = reference.multiply_routed(x, weight if transposed else weight.mT, bias, routes)
        if gelu is not None:
            gate, up = y.chunk(2, 1)
            y = reference.gated(gate, up, gelu)
        y = (
            y
            if routing_weights is None
            else y.unflatten(0, routing_weights.shape).transpose(0, 1) * routing_weights.T[..., None]
        )
        return y.to(x.dtype).contiguous()
    out = result.empty()
    launch(
        *[0 if each is None else each.data_ptr() for each in (out, x, weight, bias, routes, routing_weights)]
    )
    return out


# `_route` and `multiply_fused` (without its epilogue) as operators, which torch.compile can trace.
route = define(
    "route(Tensor choices, SymInt experts) -> Tensor",
    _route,
    lambda choices, experts: choices.new_empty(2 * experts + choices.numel(), dtype=torch.int32),
)
multiply = define(
    "multiply_routed(Tensor x, Tensor weight, Tensor? bias, Tensor routes, bool transposed) -> Tensor",
    multiply_fused,
    lambda x, weight, bias, routes, transposed: x.new_empty(
        routes.shape[0] - 2 * weight.shape[0], weight.shape[2 if transposed else 1]
    ),
)


@cached_plan
def _plan_top_k(
    logits_signature: Signature, k: int, normalized: bool, dtype: torch.dtype
) -> tuple[list[Layout], kernels.launch.Launch | None]:
    """The layouts of `top_k`'s two results, and its launch: None on the torch back end."""
    logits = Layout(*logits_signature)
    (parts, tokens, experts), device = logits.shape, logits.device
    results = [Layout.dense((tokens, k), each, device) for each in (dtype, torch.int64)]
    if backend(device) == "torch":
        return results, None
    types = kernels.elements.TYPES[logits.dtype], kernels.elements.TYPES[dtype]
    router = kernels.layers.experts.Router(
        *types, parts, experts, power_of_two(experts), k, power_of_two(k), normalized
    )
    bound = {"tokens": tokens, "R": router, "CHAINED": hardware(device).chains_launches}
    return results, kernels.launch.Launch(kernels.layers.experts.top_k, device, tokens, num_warps=1, **bound)


@cached_plan
def _plan_route(
    device: torch.device, pairs: int, experts: int
) -> tuple[Layout, kernels.launch.Launch | None]:
    """The layout of the routes, and the launch that writes them: None on the torch back end."""
    routes = Layout.dense((2 * experts + pairs,), torch.int32, device)
    if backend(device) == "torch":
        return routes, None
    gpu = hardware(device)
    return routes, kernels.launch.Launch(
        kernels.layers.experts.route,
        device,
        experts,
        pairs=pairs,
        experts=experts,
        BLOCK=gpu.clip(gpu.tile(ROUTE_BLOCK), max(pairs, 1)),
        CHAINED=gpu.chains_launches,
    )


@cached_plan
def _plan_multiply(
    x_signature: Signature,
    weight_signature: Signature,
    biased: bool,
    pairs: int,
    transposed: bool,
    gelu: bool | None,
    routing_weights_signature: Signature | None,
) -> tuple[Layout, kernels.launch.Launch | None]:
    """The grouped matmul's result layout, and its launch: None on the torch back end or with no pairs."""
    x, weight = Layout(*x_signature), Layout(*weight_signature)
    experts, inputs, outputs = weight.shape[0], x.shape[1], weight.shape[2 if transposed else 1]
    routing_weights = Layout(*routing_weights_signature) if routing_weights_signature else None
    stored = outputs if gelu is None else outputs // 2
    result = Layout.dense(
        (*(routing_weights.shape[::-1] if routing_weights else [pairs]), stored), x.dtype, x.device
    )
    if backend(x.device) == "torch" or not pairs:
        return result, None

    gpu = hardware(x.device)
    tile = _choose_tile(pairs, experts, inputs, outputs, x.dtype.itemsize, gpu)
    tiles = _max_tiles(pairs, experts, tile.rows)
    config = kernels.layers.experts.Config(
        dtype=kernels.elements.TYPES[x.dtype],
        grain=math.gcd(x.vector_grain, weight.vector_grain, stored),
        experts=experts,
        inputs=inputs,
        outputs=outputs,
        transposed=transposed,
        biased=biased,
        gated=gelu is not None,
        gelu=bool(gelu),
        routing_weight_dtype=kernels.elements.TYPES[routing_weights.dtype] if routing_weights else None,
        expert_tile=power_of_two(experts),
        rows=tile.rows,
        columns=tile.columns,
        depth=tile.depth,
    )
    return result, kernels.launch.Launch(
        kernels.layers.experts.multiply,
        x.device,
        tiles * cdiv(outputs, tile.columns),
        tiles=tiles,
        tokens=routing_weights.shape[0] if routing_weights else 0,
        per_token=routing_weights.shape[1] if routing_weights else 0,
        per_input=pairs // x.shape[0],
        C=config,
        CHAINED=gpu.chains_launches,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def _max_tiles(pairs: int, experts: int, rows: int) -> int:
    """An upper bound on the row tiles under any routing. The host sizes the grid without the routes."""
    return min(pairs, pairs // rows + experts)


def _choose_tile(pairs: int, experts: int, inputs: int, outputs: int, itemsize: int, gpu: Hardware) -> Tile:
    """The grouped matmul's tile, warps and pipeline stages, from the mean number of pairs for each expert."""
    min_rows, max_rows = (FP32_ROWS, MIN_DOT) if itemsize == 4 else (MIN_DOT, MAX_ROWS)
    # 1.5 times the mean: enough for most experts.
    rows_per_expert = power_of_two(cdiv(3 * pairs, 2 * experts))
    rows, warps = min(max(rows_per_expert, min_rows), max_rows), 4
    # Narrower tiles where a few experts could not keep memory busy.
    programs = _max_tiles(pairs, experts, rows) * cdiv(outputs, COLUMNS)
    columns = COLUMNS if programs >= 2 * gpu.processors else COLUMNS // 2
    depth = DEPTH_BYTES // itemsize // (2 if itemsize == 4 or rows == MAX_ROWS else 1)
    if rows_per_expert > PROMPT_ROWS and itemsize == 2 and gpu.matrix_units:
        rows, columns, warps = PROMPT_ROWS, PROMPT_ROWS * (2 if gpu.capability == 90 else 1), 8
    columns = max(gpu.clip(gpu.tile(columns), outputs), MIN_DOT)
    depth = max(gpu.clip(gpu.tile(depth), inputs), MIN_DOT)
    stages = STAGES - (rows == MIN_DOT)  # so that all of a decode step's programs fit at once
    stages = min(stages, max(gpu.shared_bytes // ((rows + columns) * depth * itemsize), 1))
    if rows < MIN_DOT and not gpu.capability:
        stages = 1  # on AMD, Triton 3.6 aborts when it pipelines a product that uses no matrix units
    return Tile(rows, columns, depth, warps, stages)
