"""What `kvops.hf` needs of a PagedCache beyond its public methods."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from kvops.formats.recurrent import StateFormat
from kvops.ops.recurrent.recurrent import Convolution, Scan
from kvops.paged import operators
from kvops.paged.cache import PagedCache
from kvops.paged.pool import Format
from kvops.paged.segments import Blocks
from kvops.paged.sequence import PagedSequence
from kvops.paged.state import State

Formats = Sequence[Format]  # for each layer: those that attend, and then the recurrent ones


def new_cache(
    windows: Sequence[int | None],
    recurrent: int,
    device: torch.device,
    dtype: torch.dtype | None,
    *,
    chunked: bool = False,
) -> PagedCache:
    """With `recurrent` layers beside those that attend. If `chunked`, each window is the size of a chunk."""
    cache = PagedCache(len(windows), window=windows, device=device, dtype=dtype)
    cache._state = State(windows, device, dtype, None, recurrent, chunked)
    return cache


def step(
    cache: PagedCache, sequences: list[PagedSequence], counts: Any, pad_to: int | None, blocks: Blocks | None
) -> AbstractContextManager[None]:
    """As `cache.step`, with no count of 0."""
    return cache._step(sequences, counts, pad_to, blocks)


def formats_of(cache: PagedCache) -> Formats:
    return tuple(layer.format for layer in cache._state.layers)


def set_formats(cache: PagedCache, formats: Formats) -> None:
    """Give the layers another cache's shapes, so that a page's size is known before the first token."""
    state = cache._state
    with cache.step([]):
        for i, format in enumerate(formats):
            if isinstance(format, StateFormat):
                state.budget.admit(state.pools[-1], state.layers[i], format)
                state.open_step("set_formats").appended.add(i)
            else:
                k, v = (
                    torch.empty(1, x.heads, 0, x.dim, dtype=x.stored, device=format.device)
                    for x in format.codecs
                )
                cache.append(i, k, v)


def is_recurrent(cache: PagedCache) -> bool:
    return cache._state.slots is not None


def advance(cache: PagedCache, layer: int, operation: Convolution | Scan) -> torch.Tensor:
    """The step's tokens through that one of the recurrent layers, which cannot be taken back."""
    return cache._state.advance(cache._state.attending + layer, operation)


def read_state(sequence: PagedSequence, layer: int) -> torch.Tensor:
    """A copy of its state in that one of the recurrent layers."""
    held = sequence._state.layers[sequence._state.attending + layer]
    return held.format.view(held.buffer.tensor)[sequence._rows[-1].pages[0]].clone()


def set_budget(cache: PagedCache, max_bytes: int, *, prefix_bytes: int) -> None:
    """Call it after `set_formats`: a cache takes a new budget when it chooses its device."""
    budget = cache._state.budget
    budget.max_bytes, budget.prefix_bytes = max_bytes, prefix_bytes


def bytes_for(cache: PagedCache, length: int) -> int:
    """The most that a sequence takes on its way to that length, a token at a time."""
    return sum(pool.table.pages_for(length) * pool.page_bytes for pool in cache._state.pools)


def bytes_to_grow(cache: PagedCache, sequence: PagedSequence | None, tokens: int) -> int:
    """`bytes_for` so many more tokens, less the slot that `sequence` may have to itself already."""
    slots, nbytes = cache._state.slots, bytes_for(cache, tokens)
    has_slot = tokens and slots and sequence and sequence.length and not slots.is_shared(sequence._rows[-1])
    return nbytes - cache._state.pools[-1].page_bytes if has_slot else nbytes


def remember_exactly(sequence: PagedSequence, tokens: array[int]) -> None:
    """As `remember`, even if the last page is not full, and with a snapshot of any recurrent state."""
    state = sequence._state
    assert len(tokens) == sequence.length or (state.slots is None and len(tokens) < sequence.length)
    state.carry_out(state.prefixes.remember, tokens, sequence._rows, True)


def sequence_from(cache: PagedCache, tokens: array[int], may_end_at: Callable[[int], bool]) -> PagedSequence:
    """As `cache.sequence(tokens)`, for a caller that cannot go on from every length."""
    state = cache._state.on_host("PagedCache.sequence")
    return PagedSequence(state, lambda: state.prefixes.match(tokens, may_end_at))


def remembered_length(cache: PagedCache, tokens: array[int]) -> int:
    """How far whole pages of `tokens` are remembered, even where a sequence could not go on from there."""
    return cache._state.prefixes.known(tokens)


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
