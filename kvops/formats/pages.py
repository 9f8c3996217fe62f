"""How a paged cache and its steps lie in memory: what the host and the kernels agree on.

A layer is one array of pages. A page holds the keys, then the values, each `[heads, PAGE_SIZE, head_dim]`.
An 8-bit page goes on with the scales of each, `[heads, PAGE_SIZE]`, and the centers, `[heads, head_dim]`.
So growing only extends the end, and one copy moves a page. Kernels find the array through the layer's
descriptor, so a graph stays valid when the array moves.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import torch

from kvops.formats.codec import CENTER_DTYPE, CENTER_RUN, Codec
from kvops.formats.descriptor import CENTERS
from kvops.formats.layout import VECTOR_BYTES, Layout, round_up

PAGE_SIZE = CENTER_RUN  # so that a page has its own center
MAX_PAGES = 2**31 // PAGE_SIZE  # a slot, `page * PAGE_SIZE + offset`, is 32 bits
NO_WINDOW = 2**31 - 1

# A descriptor is int64. Like a KVCache's it begins with five addresses: page 0's keys, values, key scales,
# value scales and centers. STEP is the address of the step's metadata. ZERO is always 0: while there is
# no metadata STEP points to it, and kernels read it as the header of a step with no tokens.
STEP, PAGE_BYTES, ZERO, DESCRIPTOR_FIELDS = range(CENTERS + 1, CENTERS + 5)

# A step's metadata is int32: a header, three arrays of one entry a token, the spans, and the page table.
TOKENS, SPAN_COUNT, HEADER_FIELDS = range(3)
POSITIONS, SLOTS, ORDER, SPANS = range(4)  # section `i` starts at HEADER_FIELDS + i * tokens


class Span(NamedTuple):
    """A range of queries, and a range of keys that they attend to.

    A query's result merges its own span with that span's ancestors. Queries are counted in the step's ORDER,
    which puts those that share keys next to each other.
    """

    first: Any  # the first query
    queries: Any  # how many
    table: Any  # where the page table has the page of key 0
    start: Any  # the keys are at positions start <= key < stop
    stop: Any
    position: Any  # of the first query; the others follow it
    window: Any
    parent: Any  # a span with earlier keys that all these queries also attend to, or -1
    own: Any  # 1 if it is its queries' own span, where their merge starts


SPAN_FIELDS = len(Span._fields)


class PageFormat(NamedTuple):
    """What one layer's pages hold."""

    codecs: tuple[Codec, Codec]  # the keys' and the values'
    device: torch.device

    @property
    def quantized(self) -> bool:
        return self.codecs[0].quantized

    @property
    def offsets(self) -> list[int]:
        """Where in a page the keys, values, their scales and the centers start, then its size. In bytes."""
        sizes = [codec.heads * codec.dim * codec.stored.itemsize for codec in self.codecs]
        sizes += [codec.heads * torch.float32.itemsize * codec.quantized for codec in self.codecs]
        k = self.codecs[0]
        centers = round_up(k.heads * k.dim * CENTER_DTYPE.itemsize * k.centered, 2 * VECTOR_BYTES)  # a sector
        return list(accumulate([*(size * PAGE_SIZE for size in sizes), centers], initial=0))

    @property
    def page_bytes(self) -> int:
        return self.offsets[-1]

    def layout(self, side: int) -> Layout:
        """The keys (side 0) or the values (1), as [pages, heads, PAGE_SIZE, head_dim]."""
        heads, dim, dtype, *_ = self.codecs[side]
        strides = self.page_bytes // dtype.itemsize, PAGE_SIZE * dim, dim, 1
        return Layout((MAX_PAGES, heads, PAGE_SIZE, dim), strides, dtype, self.device)
