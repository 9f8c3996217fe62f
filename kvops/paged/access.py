"""What `kvops.hf` needs of a PagedCache beyond its public methods."""

from collections.abc import Sequence

import torch

from kvops.codec import Codec
from kvops.layout import cdiv
from kvops.paged import operators
from kvops.paged.cache import PagedCache
from kvops.paged.sequence import PagedSequence
from kvops.pages import PAGE_SIZE

Codecs = Sequence[tuple[Codec, Codec]]  # for each layer, the keys' and the values'


def codecs_of(cache: PagedCache) -> Codecs:
    return tuple(layer.format.codecs for layer in cache._state.layers if layer.format)


def set_shapes(cache: PagedCache, codecs: Codecs, device: torch.device) -> None:
    """Give the layers another cache's shapes, so that a page's size is known before the first token."""
    with cache.step([]):
        for layer, pair in enumerate(codecs):
            k, v = (torch.empty(1, x.heads, 0, x.dim, dtype=x.stored, device=device) for x in pair)
            cache.append(layer, k, v)


def set_budget(cache: PagedCache, max_bytes: int, *, prefix_bytes: int) -> None:
    """Call it after `set_shapes`: a cache takes a new budget when it chooses its device."""
    budget = cache._state.budget
    budget.max_bytes, budget.prefix_bytes = max_bytes, prefix_bytes


def bytes_for(cache: PagedCache, length: int) -> int:
    """The most that a sequence takes on its way to that length, a token at a time."""
    pages = cdiv(length, PAGE_SIZE)
    return sum(min(pages, pool.table.reach + 1) * pool.page_bytes for pool in cache._state.pools)


def attend_latent(
    cache: PagedCache, layer: int, q: torch.Tensor, rank: int, *, scale: float | None
) -> torch.Tensor:
    """As `kvops.cache.access.attend_latent`."""
    return operators.attend_latent(layer, q, scale, rank, cache._state.handle).transpose(0, 1)[None]


def slide_windows(sequence: PagedSequence) -> None:
    """Give back now the pages that a window keeps only so that its last step can be taken back."""
    state = sequence._state
    for table, row in zip(state.tables, sequence._rows, strict=True):
        if table.window is not None:
            state.carry_out(table.slide, row, row.length)


def empty_sequences(cache: PagedCache) -> None:
    for table in cache._state.tables:
        cache._state.carry_out(table.empty_rows)
