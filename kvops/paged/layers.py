"""One paged layer's append, read and recurrent step: the plans of their kernels, and the torch back end."""

from __future__ import annotations

import torch

from kvops import kernels
from kvops.devices import backend, refuse_capture
from kvops.formats.layout import Layout, Signature, cdiv, signature
from kvops.formats.pages import PAGE_SIZE, PageFormat
from kvops.formats.recurrent import Pieces
from kvops.ops import checks, codec_reference
from kvops.ops.codec import (
    check_appended,
    choose_codecs,
)
from kvops.ops.copy.transfer import cached_plan
from kvops.ops.pages.write_pages import append_launch
from kvops.ops.recurrent.recurrent import Convolution, Scan
from kvops.paged.metadata import Metadata
from kvops.paged.pool import Layer
from kvops.paged.table import Row

POSITIONS_BLOCK = 1024


def format_of(
    k: torch.Tensor, v: torch.Tensor, dtype: torch.dtype | None, device: torch.device
) -> PageFormat:
    """The format of a layer whose first append is `k`, `v`."""
    return PageFormat(choose_codecs(Layout(*signature(k)), Layout(*signature(v)), dtype), device)


def check_tokens(name: str, x: Layout, tokens: int) -> None:
    """Raise unless `x` is [1, heads, tokens, head_dim], with the step's number of tokens."""
    checks.check_four_axes(name, x)
    if (x.shape[0], x.shape[2]) != (1, tokens):
        raise ValueError(
            f"{name} has shape {list(x.shape)}: "
            f"expected [1, heads, {tokens}, head_dim], the step's tokens in one row"
        )


@cached_plan
def plan_append(
    format: PageFormat, k_signature: Signature, v_signature: Signature, tokens: int
) -> kernels.launch.Launch | None:
    """Check an append to pages, and return a launch that takes the addresses of the descriptor, k and v.

    Returns None on the torch back end, and for 0 tokens.
    """
    k, v = Layout(*k_signature), Layout(*v_signature)
    check_tokens("k", k, tokens)
    check_appended(k, v, format.codecs, 1, format.device)
    if backend(format.device) == "torch" or not tokens:
        return None
    return append_launch(k, v, format.codecs)


def append_with_torch(layer: Layer, metadata: Metadata, k: torch.Tensor, v: torch.Tensor) -> None:
    """The torch back end's append: write `k` and `v`, [1, heads, tokens, head_dim], to the step's slots."""
    assert layer.format is not None
    slots = torch.from_numpy(metadata.slots[metadata.slots >= 0]).to(k.device)
    for side, (x, codec) in enumerate(zip((k, v), layer.format.codecs, strict=True)):
        pages = layer.format.views(layer.buffer.tensor, side)
        codec_reference.write_slots(codec, pages, slots, x[0, :, : len(slots)].transpose(0, 1))


def read(layer: Layer, row: Row, start: int, stop: int) -> list[torch.Tensor]:
    """Copies of a row's keys and values at `start <= position < stop`, each [1, heads, tokens, head_dim].

    Quantized pages are dequantized to fp32.
    """
    format = layer.format
    assert format is not None
    first, position = start // PAGE_SIZE, torch.arange(start, stop, device=format.device)
    pages = torch.tensor(
        row.pages[first : cdiv(stop, PAGE_SIZE)].tolist(), dtype=torch.int64, device=format.device
    )
    slots = pages[position // PAGE_SIZE - first] * PAGE_SIZE + position % PAGE_SIZE
    found = []
    for side, codec in enumerate(format.codecs):
        x = codec_reference.read_slots(codec, format.views(layer.buffer.tensor, side), slots)
        found.append(x.transpose(0, 1)[None])
    return found


def advance(layer: Layer, pieces: Pieces, operation: Convolution | Scan) -> torch.Tensor:
    """Run a recurrent layer's `operation` on the step's tokens, updating each sequence's state slot."""
    out = operation.result().empty()
    if backend(out.device) != "torch":
        operation.launch(out, layer.descriptor, pieces)
        return out
    refuse_capture(out.device, "PagedCache")
    slots = layer.buffer.tensor
    for piece in pieces.sequences():
        slot = slots.new_zeros(slots.shape[1]) if piece.source < 0 else slots[piece.source].clone()
        out[piece.first :][: piece.left] = operation.with_torch(piece, slot)
        if piece.target >= 0:
            slots[piece.target] = slot
    return out


def positions(layer: Layer, metadata: Metadata, device: torch.device) -> torch.Tensor:
    """Each of the step's tokens' position, int64 [tokens].

    A kernel copies them from the metadata on the device, so that a replayed graph gets the current step's.
    """
    if backend(device) == "torch" or not metadata.tokens:
        return torch.from_numpy(metadata.positions).to(device, torch.int64)
    result, launch = _plan_positions(device, metadata.tokens)
    out = result.empty()
    launch(out.data_ptr(), layer.descriptor)
    return out


@cached_plan
def _plan_positions(device: torch.device, tokens: int) -> tuple[Layout, kernels.launch.Launch]:
    launch = kernels.launch.Launch(
        kernels.pages.read_positions,
        device,
        cdiv(tokens, POSITIONS_BLOCK),
        tokens=tokens,
        BLOCK=POSITIONS_BLOCK,
    )
    return Layout.dense((tokens,), torch.int64, device), launch
