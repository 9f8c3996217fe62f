"""One step of a recurrent layer: `Convolution` and `Scan` hold the layer's inputs, and launch its kernels.

The paged cache owns the state, a slot for each sequence, and calls the four methods that both classes have.
The plans take the three counts of a step's `Pieces`. Nothing here is public.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from kvops import kernels
from kvops.devices import Hardware, hardware
from kvops.formats.layout import Layout, Signature, cdiv, power_of_two, signature
from kvops.formats.recurrent import (
    LOG_TOKENS,
    MAX_LAG,
    MAX_RUN,
    NO_SLOT,
    PIECE_TOKENS,
    ConvolutionFormat,
    Piece,
    Pieces,
    ScanFormat,
    StateFormat,
    places,
)
from kvops.ops.copy.transfer import cached_plan
from kvops.ops.recurrent import reference

MAX_WIDTH = 16  # taps of the widest convolution that the kernel takes
MAX_KEY_DIM = 256  # a scan holds a whole key in one tile
DECODE_CHANNELS, PROMPT_CHANNELS = 512, 64  # channels in a convolution's tile
DECODE_VALUES, BLOCK_KEYS = 64, 32  # a decode program's rows of the state, and its columns at a time
PROMPT_STATE = 8192  # state elements in a prefill tile with 16-bit operands; half as many with fp32

Launches = Callable[..., None]


class Convolution(NamedTuple):
    """The inputs of a causal depthwise conv1d over a step's packed tokens, with SiLU after it if `silu`."""

    x: torch.Tensor  # [tokens, channels]
    weight: torch.Tensor  # [channels, width], contiguous
    bias: torch.Tensor | None  # [channels]
    silu: bool

    def format(self) -> ConvolutionFormat:
        return ConvolutionFormat(self.weight.shape[1], len(self.weight), self.x.dtype, self.x.device)

    def result(self) -> Layout:
        """The layout of the output, [tokens, channels]."""
        return Layout.dense(self.x.shape, self.x.dtype, self.x.device)

    def launch(self, out: torch.Tensor, descriptor: int, pieces: Pieces) -> None:
        """Writes the step's output to `out`, and updates the state slots at the address `descriptor`."""
        x, weight, bias = self.x, self.weight, self.weight if self.bias is None else self.bias
        settings = weight.shape[1], weight.dtype, self.bias is not None, self.silu
        for launch in _plan_convolution(signature(x), *settings, *pieces[1:]):
            launch(out.data_ptr(), x.data_ptr(), weight.data_ptr(), bias.data_ptr(), descriptor)

    def with_torch(self, piece: Piece, slot: torch.Tensor) -> torch.Tensor:
        """The torch back end: the output for the sequence with this first `piece`. Updates its raw `slot`."""
        x, ring = self.x[piece.first :][: piece.left], self.format().view(slot)
        before = reference.last_inputs(ring, piece.position, self.weight.shape[1] - 1)
        end, kept = piece.position + len(x), x[-len(ring) :]
        ring[places(end - len(kept), end, len(ring))] = kept
        return reference.convolve(x, before, *self[1:])


class Rule(NamedTuple):
    """Which recurrence a `Scan` computes: the gated delta rule if `delta`, else Mamba 2's."""

    delta: bool
    beta_scale: float = 1.0  # the delta rule's beta is `beta_scale * sigmoid(beta)`
    # Clamps dt for every token, although transformers' decode step does not.
    dt_limit: tuple[float, float] = (0.0, math.inf)


class Scan(NamedTuple):
    """The inputs of the gated delta rule or Mamba 2's scan, over a step's packed tokens.

    For each head and token, `S = exp(g) * S + u k^T` and `y = S q`, with `dt = softplus(dt + dt_bias)` and `g
    = -exp(a_log) * dt`. `kvops.kernels.recurrent.scan` defines the update u.

    q, k, v, dt and beta have one dtype, and in each of them a token's elements are contiguous.
    """

    q: torch.Tensor  # [tokens, key_heads, key_dim]: Mamba's C
    k: torch.Tensor  # [tokens, key_heads, key_dim]: Mamba's B
    v: torch.Tensor  # [tokens, heads, value_dim]
    dt: torch.Tensor  # [tokens, heads]
    beta: torch.Tensor  # [tokens, heads], before the sigmoid. Only the delta rule reads it
    a_log: torch.Tensor  # [heads]
    dt_bias: torch.Tensor  # [heads]
    skip: torch.Tensor  # [heads]: Mamba's D, which adds `skip * v` to the output. Only Mamba reads it
    rule: Rule

    def format(self) -> ScanFormat:
        return _scan_format(self.k, self.v)

    def result(self) -> Layout:
        """The layout of the output, [tokens, heads, value_dim]."""
        return Layout.dense(self.v.shape, self.v.dtype, self.v.device)

    def launch(self, out: torch.Tensor, descriptor: int, pieces: Pieces) -> None:
        """Writes the step's output to `out`, and updates the state slots at the address `descriptor`."""
        tensors: tuple[torch.Tensor, ...] = self[:-1]
        run = _plan_scan(tuple(map(signature, tensors)), self.rule, *pieces[1:])
        run(out.data_ptr(), *[x.data_ptr() for x in tensors], descriptor)

    def with_torch(self, piece: Piece, slot: torch.Tensor) -> torch.Tensor:
        """The torch back end: the output for the sequence with this first `piece`. Updates its raw `slot`."""
        held, end = self.format().view(slot), piece.position + piece.left
        if piece.source != piece.target or end - held.folded[0, 0] > MAX_LAG:
            held.state[:], held.folded[:] = reference.state_after(held, piece.settled), piece.settled
        state = reference.state_after(held, piece.position)

        q, k, v, dt, beta = (x[piece.first :][: piece.left].float() for x in self[:5])
        dt = torch.nn.functional.softplus(dt + self.dt_bias.float()).clamp(*self.rule.dt_limit)
        g = -self.a_log.float().exp() * dt
        if self.rule.delta:
            y, u = reference.gated_delta_rule(q, k, v, g, self.rule.beta_scale * beta.sigmoid(), state)
        else:
            y, u = reference.selective_scan(q, k, v * dt[..., None], g, state)
            y += self.skip[:, None] * v

        if piece.left > MAX_RUN:
            held.state[:], held.folded[:] = state, end
        else:
            for ring, x in ((held.updates, u), (held.decays, g), (held.keys, k)):
                ring[:, places(piece.position, end, LOG_TOKENS)] = x.transpose(0, 1).to(ring.dtype)
        return y


def from_zeros(operation: Convolution | Scan, tokens: int | None = None) -> torch.Tensor:
    """The output in plain torch if the first `tokens` tokens, or all, are a new sequence."""
    format, left = operation.format(), tokens or len(operation[0])
    piece = Piece(first=0, position=0, done=0, left=left, settled=0, source=NO_SLOT, target=0)
    return operation.with_torch(
        piece, torch.zeros(format.page_bytes, dtype=torch.uint8, device=format.device)
    )


def read_state(format: StateFormat, slot: torch.Tensor, length: int) -> torch.Tensor:
    """What a raw `slot` holds of its sequence's first `length` tokens, as transformers keeps it.

    That is a convolution's last inputs, [width - 1, channels], or a scan's [heads, value_dim, key_dim].
    """
    if isinstance(format, ScanFormat):
        return reference.state_after(format.view(slot), length)
    return reference.last_inputs(format.view(slot), length, format.width - 1)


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
    """A step's convolution launches: one for the runs' pieces and one for the prompts', if any."""
    x = Layout(*x_signature)
    gpu, channels, types = hardware(x.device), x.shape[1], kernels.elements.TYPES
    ring = ConvolutionFormat(width, channels, x.dtype, x.device).ring

    def launch(first: int, count: int, tokens: int, tile: int) -> kernels.launch.Launch:
        tile = min(gpu.tile(tile), power_of_two(channels))
        shape = channels, width, has_bias, silu, tokens, tile, power_of_two(width), ring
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
    """Plans a step's scan: `scan_run` for runs, then `mix_chunk` and `scan_chunks` for prompts.

    The result takes the addresses of the output, of a `Scan`'s tensors in order, and of the descriptor.
    """
    q, k, v, dt, beta, *parameters = (Layout(*each) for each in signatures)
    (tokens, heads, value_dim), (_, key_heads, key_dim), device = v.shape, k.shape, v.device
    gpu, types, tile_keys = hardware(device), kernels.elements.TYPES, max(power_of_two(key_dim), 16)
    # fp16 inputs are multiplied in fp32, because the state may overflow fp16.
    operand = v.dtype if v.dtype == torch.bfloat16 and gpu.matrix_units else torch.float32
    # With beta near 2, a token flips the sign of the state's error rather than shrinking it, so rounding
    # errors persist. Each fp32 matrix is then split into two bf16 operands.
    split = operand == torch.bfloat16 and rule.beta_scale > 1
    intermediate = torch.float32 if split else operand
    chunk, stages = _chunk_and_stages(gpu, operand, split, tile_keys)

    a_log, dt_bias, skip = (types[x.dtype] for x in parameters)
    _, folded, updates, decays, keys, _ = _scan_format(k, v).starts()
    config = functools.partial(
        kernels.recurrent.scan.Config,
        dtype=types[v.dtype],
        operand=types[operand],
        split=split,
        intermediate=types[intermediate],
        bf16x6=gpu.matrix_units,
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
        block_keys=max(min(gpu.tile(BLOCK_KEYS), tile_keys), 16),
        chunk=chunk,
        folded_start=folded,
        updates_start=updates,
        decays_start=decays,
        keys_start=keys,
    )
    strides = kernels.recurrent.scan.Strides(*(x.strides[0] for x in (q, k, v, dt, beta)))

    def launch(kernel: object, programs: int, tile_values: int, **more: int) -> kernels.launch.Launch:
        bound = {"p": strides, "C": config(tile_values=tile_values), "CHAINED": gpu.chains_launches}
        return kernels.launch.Launch(kernel, device, programs, **bound, **more)

    tile = max(min(gpu.tile(DECODE_VALUES), power_of_two(value_dim)), 16)
    # Left to itself the compiler takes more registers, so that fewer programs have loads in flight.
    options = {"maxnreg": 128} if operand == torch.bfloat16 and gpu.capability else {}
    options["num_warps"] = 2 if gpu.matrix_units else 4
    scan_run = launch(
        kernels.recurrent.run.scan_run, decodes * heads * cdiv(value_dim, tile), tile, **options
    )
    if not prompts:
        return scan_run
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
            scan_run(out, q, k, v, dt, beta, a_log, dt_bias, skip, descriptor)
        mix = mix_chunk, *addresses, q, k, dt, beta, a_log, dt_bias, descriptor
        kernels.launch.in_order([mix, (scan_chunks, out, *addresses, q, k, v, skip, descriptor)])

    return run


def _scan_format(k: torch.Tensor | Layout, v: torch.Tensor | Layout) -> ScanFormat:
    return ScanFormat(v.shape[1], v.shape[2], k.shape[1], k.shape[2], k.dtype, v.device)


def _chunk_and_stages(gpu: Hardware, operand: torch.dtype, split: bool, tile_keys: int) -> tuple[int, int]:
    """The prefill kernels' chunk length in tokens, and Triton's `num_stages` for `scan_chunks`.

    The best is a whole piece, loaded a stage ahead. That needs tensor cores and enough shared memory.
    """
    if operand == torch.float32 and gpu.tile_scale == 1:
        return 16, 1
    vector_bytes = 2 * PIECE_TOKENS * (tile_keys + PIECE_TOKENS) * torch.bfloat16.itemsize
    stage_bytes = vector_bytes + 2 * PIECE_TOKENS**2 * (4 if split else 2)  # and the two matrices
    if gpu.shared_bytes < stage_bytes * 1.5 or gpu.tile_scale < 1:
        return PIECE_TOKENS // 2, 1
    return PIECE_TOKENS, 2 if gpu.shared_bytes > stage_bytes * 2.5 else 1


def _prompt_tile(gpu: Hardware, operand: torch.dtype, tile_keys: int, value_dim: int) -> tuple[int, int]:
    """The state rows (along value_dim) in one tile of `scan_chunks`, and that kernel's `num_warps`."""
    if operand == torch.bfloat16 and gpu.capability >= 90:
        # On an H100, Triton 3.6 gives wrong results for 32 rows of 256 keys. 64 is tested for every width.
        return 64, 8 if tile_keys > 128 else 4
    elements = gpu.tile(PROMPT_STATE * torch.bfloat16.itemsize // operand.itemsize)
    return max(min(elements // tile_keys, power_of_two(value_dim)), 16), 4


def _grain(x: Layout) -> int:
    """Elements in the widest aligned load of `x`.

    The token stride counts even where there is only one token, so that every token count uses one kernel.
    """
    return math.gcd(x.vector_grain, x.strides[0])
