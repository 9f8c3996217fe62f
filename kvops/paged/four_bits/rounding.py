"""Moving pages between the exact and the rounded pool, in all layers, and reading rounded pages."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

import torch

from kvops import kernels
from kvops.devices import backend, hardware
from kvops.formats.layout import cdiv
from kvops.formats.pages import PAGE_SIZE, PageFormat
from kvops.ops import codec_reference
from kvops.ops.codec import four_bit_options
from kvops.ops.copy.transfer import cached_plan
from kvops.paged.pool import Layer, Pool
from kvops.paged.table import Moves
from kvops.paged.widened import widen_pages
from kvops.upload import upload

PROGRAMS_PER_PROCESSOR = 8


def round_pages(exact: Pool, rounded: Pool, moves: Moves, tokens: int) -> None:
    """Round each (exact, rounded) pair of pages, in a step of `tokens`: one launch if the layers are alike.

    The kernel reads the moves from the step's metadata, so a graph that holds it serves later steps too.
    """
    if backend(exact.device) == "torch":
        round_with_torch(exact, rounded, moves)
    elif tokens:
        for format, alike in groupby(zip(rounded.layers, exact.layers, strict=True), lambda x: x[0].format):
            first, *others = alike
            _plan(format, 1 + len(others), tokens)(*(layer.descriptor for layer in first))


def round_with_torch(exact: Pool, rounded: Pool, moves: Moves) -> None:
    sources, targets = torch.tensor(moves, dtype=torch.int64, device=exact.device).view(-1, 2).T
    for layer, twin in zip(exact.layers, rounded.layers, strict=True):
        for side, codec in enumerate(twin.format.codecs):
            x = layer.format.views(layer.buffer.tensor, side).data[sources].view(codec.read_dtype)
            pages = twin.format.views(twin.buffer.tensor, side)
            codec_reference.write_rounded(codec, pages, targets, x.unflatten(2, (PAGE_SIZE, codec.dim)))


def widen_into(exact: Pool, rounded: Pool, moves: Moves) -> None:
    """Dequantize each (rounded, exact) pair of pages."""
    sources, targets = zip(*moves, strict=True)
    pages = upload([targets, sources], exact.device, torch.int32)
    for layer, twin in zip(exact.layers, rounded.layers, strict=True):
        if backend(exact.device) != "torch":
            widen_pages(layer.descriptor, twin, pages)
            continue
        for side, codec in enumerate(twin.format.codecs):
            x = codec_reference.read_rounded(codec, twin.format.views(twin.buffer.tensor, side), pages[1])
            layer.format.views(layer.buffer.tensor, side).data[pages[0]] = x.flatten(2).view(torch.uint8)


def with_rounded(exact: list[torch.Tensor], layer: Layer, pages: Sequence[int]) -> list[torch.Tensor]:
    """A sequence's `exact` keys and values, [1, heads, tokens, head_dim], with its rounded `pages` put in."""
    numbers, found = torch.tensor(list(pages), dtype=torch.int64, device=layer.format.device), []
    for side, codec in enumerate(layer.format.codecs):
        x = codec_reference.read_rounded(codec, layer.format.views(layer.buffer.tensor, side), numbers)
        first, rest = exact[side].tensor_split([PAGE_SIZE], 2)
        found.append(torch.cat([first, x.transpose(0, 1).flatten(1, 2)[None], rest], 2))
    return found


@cached_plan
def _plan(format: PageFormat, layers: int, tokens: int) -> kernels.launch.Launch:
    gpu, heads = hardware(format.device), layers * format.codecs[0].heads
    workers = min(cdiv(PROGRAMS_PER_PROCESSOR * gpu.processors, heads), tokens)
    return kernels.launch.Launch(
        kernels.pages.round_pages,
        format.device,
        workers * heads,
        tokens=tokens,
        layers=layers,
        CHAINED=gpu.chains_launches,
        **four_bit_options(format.codecs),
    )
