"""How a paged cache and its steps lie in memory: what the host and the kernels agree on.

A layer is one array of pages. A page holds the keys, then the values, each `[heads, PAGE_SIZE, head_dim]`.
An 8-bit page goes on with the scales of each, `[heads, PAGE_SIZE]`, and the centers, `[heads, head_dim]`.
A 4-bit page has words `[heads, PAGE_SIZE, head_dim / 4]` for each, and then their scales and minimums.
So growing only extends the end, and one copy moves a page. Kernels find the array through the layer's
descriptor, so a graph stays valid when the array moves.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import torch

from kvops.formats.codec import CENTER_RUN, Array, Codecs, Encoded, arrays_of
from kvops.formats.descriptor import CENTERS, KEY_SCALES, KEYS
from kvops.formats.layout import VECTOR_BYTES, Layout, round_up

PAGE_SIZE = CENTER_RUN  # so that a page has its own center
MAX_PAGES = 2**31 // PAGE_SIZE  # a slot, `page * PAGE_SIZE + offset`, is 32 bits
NO_WINDOW = 2**31 - 1

# A descriptor is int64. Like a KVCache's it begins with five addresses: page 0's keys, values, key scales,
# value scales and centers. STEP is the address of the step's metadata. ZERO is always 0: while there is
# no metadata STEP points to it, and kernels read it as the header of a step with no tokens.
STEP, PAGE_BYTES, ZERO, DESCRIPTOR_FIELDS = range(CENTERS + 1, CENTERS + 5)

# A step's metadata is int32: a header, three arrays of one entry a token, the spans, and the page table.
# No token is appended to a 4-bit page. There, POSITIONS lists the exact pages that the step rounds, and SLOTS
# the pages that they go to, followed by -1.
TOKENS, SPAN_COUNT, HEADER_FIELDS = range(3)
POSITIONS, SLOTS, ORDER, SPANS = range(4)  # section `i` starts at HEADER_FIELDS + i * tokens


class Span(NamedTuple):
    """A range of queries, and a range of keys that they attend to.

    A query's result merges its own span with that span's ancestors. Queries are counted in the step's ORDER,
    which puts those that share keys next to each other.
    """

    first: Any  # the first query, as an index into ORDER
    queries: Any  # the number of queries
    table: Any  # the index in the page table of the page that holds key 0
    start: Any  # the keys are at positions start <= key < stop
    stop: Any
    position: Any  # of the first query; later queries have consecutive positions
    window: Any
    # A span with earlier keys that all these queries also attend to, or -1. In a 4-bit layer the own spans
    # are on its exact pages, and all their ancestors are in the metadata of its rounded pages.
    parent: Any
    own: Any  # 1 for a sequence's own span, where the merge starts; 0 for a span of earlier keys


SPAN_FIELDS = len(Span._fields)


class PageFormat(NamedTuple):
    """The layout of one layer's pages. Launch plans are cached on it."""

    codecs: Codecs
    device: torch.device

    @property
    def offsets(self) -> list[int]:
        """Byte offsets in a page of the keys, the values, their scales and the centers; then its size."""
        sizes = [array.nbytes(PAGE_SIZE) if array else 0 for array in arrays_of(self.codecs)]
        sector = 2 * VECTOR_BYTES  # each array starts on one
        return list(accumulate((round_up(size, sector) for size in sizes), initial=0))

    @property
    def page_bytes(self) -> int:
        return self.offsets[-1]

    @property
    def has_gaps(self) -> bool:
        """Whether some bytes of a page belong to no array."""
        return self.page_bytes > sum(array.nbytes(PAGE_SIZE) for array in arrays_of(self.codecs) if array)

    def written(self, page: torch.Tensor, tokens: int) -> torch.Tensor:
        """A copy of a `page`, uint8 [page_bytes], with zeros for all that is not of its first `tokens`."""
        result = torch.zeros_like(page)
        for side, codec in enumerate(self.codecs):
            by_token = True, not codec.by_channel, False  # for the data, the scales and the centers
            arrays = zip(self.views(result[None], side), self.views(page[None], side), by_token, strict=True)
            for target, source, is_by_token in arrays:
                if target is not None and source is not None:
                    kept = source.shape[2] // PAGE_SIZE * tokens if is_by_token else None
                    target[:, :, :kept] = source[:, :, :kept]
        return result

    def widened(self) -> "PageFormat":
        """The format of a dequantized copy."""
        return self._replace(codecs=(self.codecs[0].widened(), self.codecs[1].widened()))

    def layout(self, side: int) -> Layout:
        """The keys (side 0) or the values (1), as [pages, heads, PAGE_SIZE, head_dim].

        In 4 bits the strides count words, of which a vector has fewer than head_dim.
        """
        codec = self.codecs[side]
        heads, width, dtype, _ = codec.data
        strides = self.page_bytes // dtype.itemsize, PAGE_SIZE * width, width, 1
        return Layout((MAX_PAGES, heads, PAGE_SIZE, codec.dim), strides, dtype, self.device)

    def views(self, pages: torch.Tensor, side: int) -> Encoded:
        """The keys' (side 0) or the values' (1) arrays, as views of `pages`, uint8 [pages, page_bytes].

        Each is still uint8, as [pages, heads, bytes].
        """
        codec, offsets = self.codecs[side], self.offsets

        def view(field: int, array: Array) -> torch.Tensor:
            return pages.narrow(1, offsets[field], array.nbytes(PAGE_SIZE)).unflatten(1, (array.heads, -1))

        scales = view(KEY_SCALES + side, codec.scales) if codec.scales else None
        centers = view(CENTERS, codec.centers) if codec.centers else None
        return Encoded(view(KEYS + side, codec.data), scales, centers)
