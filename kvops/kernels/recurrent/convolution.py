"""The causal depthwise conv1d of Mamba and gated delta layers, over a step's packed tokens.

A sequence's state is a ring of its last inputs. `kvops.formats.recurrent` defines it, and a step's pieces.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from kvops.kernels.elements import convert, load_float, multiple, pointer
from kvops.kernels.interpreter import inline, int64
from kvops.kernels.launch import chain
from kvops.kernels.recurrent.pieces import load_piece, slot_at


@dataclass(frozen=True)
class Config:
    dtype: Any
    weight_dtype: Any
    grain: int
    channels: int
    width: int  # taps of the filter
    has_bias: bool
    silu: bool
    tile_tokens: int  # 1 for runs, or PIECE_TOKENS for prompts
    tile_channels: int
    tile_state: int  # `width` rounded up to a power of two
    ring: int  # inputs in a slot


@inline
def load_inputs(token, live, x, x_stride, state, piece, C: tl.constexpr):
    """Loads the convolution's inputs at positions `token`, counted from the piece's first token, in fp32.

    An input from before this step is in the ring `state`, and one from before the sequence is 0.
    """
    position = piece.position + token
    in_ring = (token < 0) & (token < -piece.done)  # the first test lets the compiler drop most of the loads
    new = load_float(x + multiple(int64(token) * x_stride, C.grain), live & ~in_ring)
    old = load_float(state + position % C.ring * C.channels, live & in_ring & (position >= 0))
    return new + old


@triton.jit
def convolve(out, x, weight, bias, descriptor, first_piece, x_stride, C: tl.constexpr, CHAINED: tl.constexpr):
    """`out = conv1d(x) + bias`, then SiLU if `C.silu`. `x` and `out` are [tokens, channels].

    A program computes a tile of channels for one piece. If the piece has a target, it also writes there the
    last `width` inputs up to its own token, or for a prompt up to the end of the step.
    """
    TILES: tl.constexpr = (C.channels + C.tile_channels - 1) // C.tile_channels
    channel = (tl.program_id(0) % TILES * C.tile_channels + tl.arange(0, C.tile_channels))[None, :]
    token, exists = tl.arange(0, C.tile_tokens)[:, None], channel < C.channels
    chain(CHAINED)

    piece = load_piece(descriptor, first_piece + tl.program_id(0) // TILES)
    x = pointer(x, C.dtype, C.grain) + multiple(int64(piece.first) * x_stride, C.grain) + channel
    state, live = slot_at(descriptor, piece.source, C.dtype) + channel, exists & (token < piece.left)
    y = tl.full([C.tile_tokens, C.tile_channels], 0, tl.float32)
    TAPS: tl.constexpr = C.width
    for tap in tl.static_range(TAPS):
        tap_weight = load_float(pointer(weight, C.weight_dtype) + channel * C.width + tap, exists)
        y += tap_weight * load_inputs(token + (tap - C.width + 1), live, x, x_stride, state, piece, C)
    if C.has_bias:
        y += load_float(pointer(bias, C.weight_dtype) + channel, exists)
    if C.silu:
        y /= 1 + tl.exp(-y)
    out = pointer(out, C.dtype, C.grain) + (int64(piece.first) + token) * C.channels + channel
    tl.store(out, convert(y, tl.float32, C.dtype), live)

    if piece.target >= 0:
        count = 1 if C.tile_tokens == 1 else piece.left
        last = count - C.width + tl.arange(0, C.tile_state)[:, None]
        # A slot that is written in place has the earlier inputs already.
        oldest = tl.where(piece.source == piece.target, 0, -piece.position)
        written = exists & (last >= oldest) & (last < count)
        last_inputs = load_inputs(last, written, x, x_stride, state, piece, C)
        tl.debug_barrier()  # the target slot may be the source slot, so finish reading before writing
        target = slot_at(descriptor, piece.target, C.dtype) + (piece.position + last) % C.ring * C.channels
        tl.store(target + channel, convert(last_inputs, tl.float32, C.dtype), written)
