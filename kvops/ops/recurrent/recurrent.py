"""The launches that take a step's tokens through recurrent state. They are private to kvops."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from kvops import kernels
from kvops.devices import Hardware, hardware
from kvops.formats.layout import Layout, Signature, cdiv, power_of_two, signature
from kvops.formats.recurrent import PIECE_TOKENS, Pieces, StateFormat
from kvops.ops.copy.transfer import cached_plan
from kvops.ops.recurrent import reference

MAX_WIDTH = 16  # of a convolution
MAX_KEY_DIM = 256  # of a scan, whose keys are one tile
DECODE_CHANNELS, PROMPT_CHANNELS = 512, 64  # in a convolution's tile
DECODE_STATE = 1024  # elements in a scan's tile: one warp's, which sums along a key with no barrier
PROMPT_STATE = 8192  # the same for a prompt's 16-bit operands. fp32 ones take half

Launches = Callable[..., None]


class Convolution(NamedTuple):
    """Of `x`, [tokens, channels]: causal, and each channel by itself."""

    x: torch.Tensor
    weight: torch.Tensor  # [channels, width], dense
    bias: torch.Tensor | None
    silu: bool

    def format(self) -> StateFormat:
        return StateFormat((self.weight.shape[1] - 1, len(self.weight)), self.x.dtype, self.x.device)

    def result(self) -> Layout:
        return Layout.dense(self.x.shape, self.x.dtype, self.x.device)

    def launch(self, out: torch.Tensor, descriptor: int, pieces: Pieces) -> None:
        x, weight, bias = self.x, self.weight, self.weight if self.bias is None else self.bias
        settings = weight.shape[1], weight.dtype, self.bias is not None, self.silu
        for launch in _plan_convolution(signature(x), *settings, *pieces[1:]):
            launch(out.data_ptr(), x.data_ptr(), weight.data_ptr(), bias.data_ptr(), descriptor)

    def with_torch(self, tokens: slice, state: torch.Tensor) -> torch.Tensor:
        """One sequence's result. It updates `state`."""
        return reference.convolve(self.x[tokens], state, *self[1:])


class Rule(NamedTuple):
    """The gated delta rule, or else Mamba 2's."""

    delta: bool
    beta_scale: float = 1.0
    dt_limit: tuple[float, float] = (0.0, math.inf)  # of every token. transformers' decode step omits it


class Scan(NamedTuple):
    """As `kernels.recurrent.scan` defines it, with `dt = softplus(dt + dt_bias)` and `g = -exp(a_log) * dt`.

    The five inputs have one type, and each token's part of one is dense.
    """

    q: torch.Tensor  # [tokens, key_heads, key_dim]: Mamba's C
    k: torch.Tensor  # the same: Mamba's B
    v: torch.Tensor  # [tokens, heads, value_dim]
    dt: torch.Tensor  # [tokens, heads]
    beta: torch.Tensor  # the same, before its sigmoid. Only the delta rule reads it
    a_log: torch.Tensor  # [heads]
    dt_bias: torch.Tensor  # [heads]
    skip: torch.Tensor  # [heads]: Mamba's D, the share of `v` in the result. Only Mamba reads it
    rule: Rule

    def format(self) -> StateFormat:
        return StateFormat((*self.v.shape[1:], self.k.shape[2]), torch.float32, self.v.device)

    def result(self) -> Layout:
        return Layout.dense(self.v.shape, self.v.dtype, self.v.device)

    def launch(self, out: torch.Tensor, descriptor: int, pieces: Pieces) -> None:
        tensors: tuple[torch.Tensor, ...] = self[:-1]
        run = _plan_scan(tuple(map(signature, tensors)), self.rule, *pieces[1:])
        run(out.data_ptr(), *[x.data_ptr() for x in tensors], descriptor)

    def with_torch(self, tokens: slice, state: torch.Tensor) -> torch.Tensor:
        """One sequence's result. It updates `state`."""
        q, k, v, dt, beta = (x[tokens].float() for x in self[:5])
        dt = torch.nn.functional.softplus(dt + self.dt_bias.float()).clamp(*self.rule.dt_limit)
        g = -self.a_log.float().exp() * dt
        if self.rule.delta:
            return reference.gated_delta_rule(q, k, v, g, self.rule.beta_scale * beta.sigmoid(), state)
        return reference.selective_scan(q, k, v * dt[..., None], g, state) + self.skip[:, None] * v


@cached_plan
def _plan_convolution(
    x_signature: Signature,
    width: int,
    weight_dtype: torch.dtype,
    has_bias: bool,
    silu: bool,
    decodes: int,
    prompts: int,
    later_pieces: int,
) -> list[kernels.launch.Launch]:
    x = Layout(*x_signature)
    gpu, channels, types = hardware(x.device), x.shape[1], kernels.elements.TYPES

    def launch(first: int, count: int, tokens: int, tile: int) -> kernels.launch.Launch:
        tile = min(gpu.tile(tile), power_of_two(channels))
        shape = channels, width, has_bias, silu, tokens, tile, power_of_two(width - 1)
        config = kernels.recurrent.convolution.Config(types[x.dtype], types[weight_dtype], _grain(x), *shape)
        bound = {"first_piece": first, "x_stride": x.strides[0], "C": config, "CHAINED": gpu.chains_launches}
        return kernels.launch.Launch(
            kernels.recurrent.convolution.convolve, x.device, count * cdiv(channels, tile), **bound
        )

    parts = (0, decodes, 1, DECODE_CHANNELS), (decodes, prompts + later_pieces, PIECE_TOKENS, PROMPT_CHANNELS)
    return [launch(*part) for part in parts if part[1]]


@cached_plan
def _plan_scan(
    signatures: tuple[Signature, ...], rule: Rule, decodes: int, prompts: int, later_pieces: int
) -> Launches:
    """It takes the addresses of the result, of a `Scan`'s tensors and of the descriptor."""
    q, k, v, dt, beta, *parameters = (Layout(*each) for each in signatures)
    (tokens, heads, value_dim), (_, key_heads, key_dim), device = v.shape, k.shape, v.device
    gpu, types, tile_keys = hardware(device), kernels.elements.TYPES, max(power_of_two(key_dim), 16)
    # A state may outgrow fp16.
    operand = v.dtype if v.dtype == torch.bfloat16 and gpu.matrix_units else torch.float32
    # With beta near 2 a token reflects the state's error rather than shrinking it, so roundings persist.
    split = operand == torch.bfloat16 and rule.beta_scale > 1
    intermediate = torch.float32 if split else operand
    chunk, stages = _chunk_and_stages(gpu, operand, split, tile_keys)

    a_log, dt_bias, skip = (types[x.dtype] for x in parameters)
    config = functools.partial(
        kernels.recurrent.scan.Config,
        dtype=types[v.dtype],
        operand=types[operand],
        split=split,
        intermediate=types[intermediate],
        a_log_dtype=a_log,
        dt_bias_dtype=dt_bias,
        skip_dtype=skip,
        grain=math.gcd(*map(_grain, (q, k, v))),
        heads=heads,
        key_heads=key_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        delta=rule.delta,
        beta_scale=rule.beta_scale,
        dt_min=rule.dt_limit[0],
        dt_max=rule.dt_limit[1],
        tile_keys=tile_keys,
        chunk=chunk,
    )
    strides = kernels.recurrent.scan.Strides(*(x.strides[0] for x in (q, k, v, dt, beta)))

    def launch(kernel: object, programs: int, tile_values: int, **more: int) -> kernels.launch.Launch:
        bound = {"p": strides, "C": config(tile_values=tile_values), "CHAINED": gpu.chains_launches}
        return kernels.launch.Launch(kernel, device, programs, **bound, **more)

    tile = max(min(gpu.tile(DECODE_STATE) // tile_keys, power_of_two(value_dim)), 1)
    scan_token = launch(
        kernels.recurrent.scan.scan_token, decodes * heads * cdiv(value_dim, tile), tile, num_warps=1
    )
    if not prompts:
        return scan_token
    chunks = (prompts + later_pieces) * (PIECE_TOKENS // chunk)
    tile, warps = _prompt_tile(gpu, operand, tile_keys, value_dim)
    mix_chunk = launch(kernels.recurrent.scan.mix_chunk, chunks * heads, tile, first_piece=decodes)
    options = {"first_piece": decodes, "num_stages": stages, "num_warps": warps}
    scan_chunks = launch(
        kernels.recurrent.scan.scan_chunks, prompts * heads * cdiv(value_dim, tile), tile, **options
    )
    matrices = Layout.dense((tokens, heads, 1 + rule.delta, chunk), intermediate, device)
    scales = Layout.dense((tokens, heads, kernels.recurrent.scan.NUM_SCALES.value), torch.float32, device)

    def run(
        out: int,
        q: int,
        k: int,
        v: int,
        dt: int,
        beta: int,
        a_log: int,
        dt_bias: int,
        skip: int,
        descriptor: int,
    ) -> None:
        scratch = matrices.empty(), scales.empty()
        addresses = [x.data_ptr() for x in scratch]
        if decodes:
            scan_token(out, q, k, v, dt, beta, a_log, dt_bias, skip, descriptor)
        mix = mix_chunk, *addresses, q, k, dt, beta, a_log, dt_bias, descriptor
        kernels.launch.in_order([mix, (scan_chunks, out, *addresses, q, k, v, skip, descriptor)])

    return run


def _chunk_and_stages(gpu: Hardware, operand: torch.dtype, split: bool, tile_keys: int) -> tuple[int, int]:
    """A whole piece, loaded a stage ahead, where the products are quick and shared memory allows."""
    if operand == torch.float32 and gpu.tile_scale == 1:
        return 16, 1
    vector_bytes = 2 * PIECE_TOKENS * (tile_keys + PIECE_TOKENS) * torch.bfloat16.itemsize
    stage_bytes = vector_bytes + 2 * PIECE_TOKENS**2 * (4 if split else 2)  # and the two matrices
    if gpu.shared_bytes < stage_bytes * 1.5 or gpu.tile_scale < 1:
        return PIECE_TOKENS // 2, 1
    return PIECE_TOKENS, 2 if gpu.shared_bytes > stage_bytes * 2.5 else 1


def _prompt_tile(gpu: Hardware, operand: torch.dtype, tile_keys: int, value_dim: int) -> tuple[int, int]:
    """The state's rows in a tile of `scan_chunks`, and its warps."""
    if operand == torch.bfloat16 and gpu.capability >= 90:
        # On an H100, Triton 3.6 gives wrong results for 32 rows of 256 keys. 64 is tested for every width.
        return 64, 8 if tile_keys > 128 else 4
    elements = gpu.tile(PROMPT_STATE * torch.bfloat16.itemsize // operand.itemsize)
    return max(min(elements // tile_keys, power_of_two(value_dim)), 16), 4


def _grain(x: Layout) -> int:
    """It counts the tokens' stride even for one token, so that no number of them compiles anew."""
    return math.gcd(x.vector_grain, x.strides[0])
