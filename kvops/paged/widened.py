"""A long prefill on 8-bit pages attends over a dequantized (widened) copy of the step's pages.

Reading them in place, each tile of the queries would dequantize the same keys again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from kvops import kernels
from kvops.devices import hardware
from kvops.formats.layout import Layout, cdiv
from kvops.formats.pages import DESCRIPTOR_FIELDS, PAGE_SIZE, STEP, PageFormat
from kvops.ops.codec import kernel_codec, vectors_per_tile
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
    format, launch = _plan(layer.format, metadata.entries)
    device, table = format.device, len(metadata.data) - metadata.entries
    pages = Layout.dense((metadata.entries, format.page_bytes), torch.uint8, device).empty()
    uploaded = upload(
        np.concatenate([metadata.data[:table], np.arange(metadata.entries)]), device, torch.int32
    )
    fields = np.zeros(DESCRIPTOR_FIELDS, np.int64)
    fill_addresses(fields, format, pages)
    fields[STEP] = uploaded.data_ptr()
    descriptor = upload(fields, device)
    launch(descriptor.data_ptr(), layer.descriptor, table)
    return Widened(format, descriptor.data_ptr(), (pages, uploaded, descriptor))


@cached_plan
def _plan(format: PageFormat, entries: int) -> tuple[PageFormat, kernels.launch.Launch]:
    """The format of the dequantized copy, and the launch that fills `entries` pages of it."""
    k, v = (codec.widened() for codec in format.codecs)
    wide, gpu = format._replace(codecs=(k, v)), hardware(format.device)
    count = PAGE_SIZE * max(k.heads, v.heads)
    vectors = vectors_per_tile(format.codecs, count, gpu)
    return wide, kernels.launch.Launch(
        kernels.pages.widen_pages,
        format.device,
        entries * cdiv(count, vectors),
        page_tiles=cdiv(count, vectors),
        K=kernel_codec(wide.layout(0), format.codecs[0]),
        V=kernel_codec(wide.layout(1), format.codecs[1]),
        VECTORS=vectors,
        NATIVE_FP8=gpu.native_fp8,
    )
