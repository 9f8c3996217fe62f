"""A long prefill on quantized pages attends over a dequantized (widened) copy of the step's pages.

Reading them in place, each tile of the queries would dequantize the same keys again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from kvops import kernels
from kvops.devices import hardware
from kvops.formats.codec import FourBitCodec
from kvops.formats.layout import Layout, cdiv
from kvops.formats.pages import DESCRIPTOR_FIELDS, PAGE_SIZE, STEP, PageFormat
from kvops.ops.codec import four_bit_options, kernel_codec, vectors_per_tile
from kvops.ops.copy.transfer import cached_plan
from kvops.paged.metadata import Metadata
from kvops.paged.pool import Layer, fill_addresses
from kvops.upload import upload


class Widened(NamedTuple):
    """A temporary dequantized layer, for one attention call.

    Its page `i` is a copy of the `i`th entry of the step's page table. `memory` keeps its tensors alive.
    """

    format: PageFormat
    descriptor: int
    memory: Sequence[torch.Tensor]


def widen(layer: Layer, metadata: Metadata) -> Widened:
    """Dequantize the pages that the step reads into a temporary layer, with its own page table."""
    assert layer.format is not None
    format, device, entries = layer.format.widened(), layer.format.device, metadata.entries
    pages = Layout.dense((entries, format.page_bytes), torch.uint8, device).empty()
    # The copy's metadata, and then the real page table.
    parts = metadata.data[:-entries], np.arange(entries), metadata.data[-entries:]
    uploaded = upload(np.concatenate(parts), device, torch.int32)
    fields = np.zeros(DESCRIPTOR_FIELDS, np.int64)
    fill_addresses(fields, format, pages)
    fields[STEP] = uploaded.data_ptr()
    descriptor = upload(fields, device)
    widen_pages(descriptor.data_ptr(), layer, uploaded[-2 * entries :].view(2, entries))
    return Widened(format, descriptor.data_ptr(), (pages, uploaded, descriptor))


def widen_pages(target: int, source: Layer, pages: torch.Tensor) -> None:
    """Dequantize pages into the layer of the descriptor `target`. `pages` is int32 [2 (to, from), count]."""
    _plan(source.format, pages.shape[1])(target, source.descriptor, pages[0].data_ptr(), pages[1].data_ptr())


@cached_plan
def _plan(format: PageFormat, count: int) -> kernels.launch.Launch:
    """The launch that dequantizes `count` pages."""
    k, v = format.codecs
    if isinstance(k, FourBitCodec):
        options = four_bit_options(format.codecs)
        return kernels.launch.Launch(kernels.pages.widen_rounded, format.device, count * k.heads, **options)
    wide, gpu, slots = format.widened(), hardware(format.device), PAGE_SIZE * max(k.heads, v.heads)
    vectors = vectors_per_tile(format.codecs, slots, gpu)
    return kernels.launch.Launch(
        kernels.pages.widen_pages,
        format.device,
        count * cdiv(slots, vectors),
        page_tiles=cdiv(slots, vectors),
        K=kernel_codec(wide.layout(0), k),
        V=kernel_codec(wide.layout(1), v),
        VECTORS=vectors,
        NATIVE_FP8=gpu.native_fp8,
    )
