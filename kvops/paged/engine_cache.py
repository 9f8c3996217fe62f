"""The paged cache as the engine in `kvops.hf` uses it: with recurrent layers, a budget and exact prefixes."""

from __future__ import annotations

import contextlib
import os
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from kvops.formats.layout import cdiv
from kvops.formats.pages import PAGE_SIZE
from kvops.memory.host import HostMemory
from kvops.ops.recurrent.recurrent import Convolution, Scan, read_state
from kvops.paged import operators
from kvops.paged.cache import PagedCache
from kvops.paged.files import loading, saving
from kvops.paged.files.archive import Archive
from kvops.paged.four_bits.tables import EXACT
from kvops.paged.host.pages import HostPages
from kvops.paged.pool import Format
from kvops.paged.segments import Mask
from kvops.paged.sequence import PagedSequence
from kvops.paged.state import State

STEP_SHARE = 1 / 8  # of a 4-bit cache's budget, for the prompt tokens of one step before they are rounded
Formats = Sequence[Format]  # for each layer: the attention layers, and then the recurrent ones


class EngineCache(PagedCache):
    """A `PagedCache` with what a scheduler needs. None of that is public.

    Args:
        windows: for each attention layer, its sliding window or None.
        recurrent: the number of recurrent layers, which are numbered apart from the attention layers.
        chunked: whether each window is a chunk, in which a token sees only the tokens of its own chunk.
    """

    def __init__(
        self,
        windows: Sequence[int | None],
        device: torch.device,
        dtype: torch.dtype | None = None,
        *,
        recurrent: int = 0,
        chunked: bool = False,
        host_memory: HostMemory | None = None,
    ) -> None:
        super().__init__(len(windows), window=windows, device=device, dtype=dtype)
        self._state = State(windows, device, dtype, None, host_memory, recurrent, chunked)
        self.is_recurrent = recurrent > 0

    def step(
        self,
        sequences: Iterable[PagedSequence],
        counts: int | Sequence[int] = 1,
        *,
        pad_to: int | None = None,
        mask: Mask = None,
    ) -> contextlib.AbstractContextManager[None]:
        """`mask` changes which keys the step's queries see. With one, no count may be 0."""
        return self._step(sequences, counts, pad_to, mask)

    def formats(self) -> Formats:
        """The format that most of each layer's tokens are in. `set_formats` takes those of a plain cache."""
        return self._state.formats()

    def set_formats(self, formats: Formats) -> None:
        """Give the layers another cache's shapes, so that a page's size is known before the first token."""
        self._set_formats(formats)

    def advance(self, layer: int, operation: Convolution | Scan) -> torch.Tensor:
        """Run the step's tokens through a recurrent layer. A prompt's update cannot be undone."""
        return self._state.advance(self._state.attending + layer, operation)

    @staticmethod
    def settled(sequence: PagedSequence) -> int:
        """The fewest tokens, other than 0, that the sequence's recurrent state can go back to."""
        return sequence._settled

    @staticmethod
    def read_state(sequence: PagedSequence, layer: int) -> torch.Tensor:
        """A copy of the sequence's state in a recurrent layer."""
        held = sequence._state.layers[sequence._state.attending + layer]
        return read_state(held.format, held.buffer.tensor[sequence._rows[-1].pages[0]], sequence.length)

    def attend_latent(self, layer: int, q: torch.Tensor, rank: int, *, scale: float | None) -> torch.Tensor:
        """`attend` for latent attention (MLA): a key is the stored `k` and `v` joined, and a value is `k`.

        `q` is [1, heads, tokens, rank + rope_dim], and the result is [1, heads, tokens, rank].
        """
        return operators.attend_latent(layer, q, scale, rank, self._state.handle).transpose(0, 1)[None]

    def set_budget(self, max_bytes: int, *, prefix_bytes: int) -> None:
        """Limit the pages to `max_bytes`.

        From `prefix_bytes` on, unused prefixes are evicted before a pool grows. Call this after
        `set_formats`: a cache takes a new budget when it chooses its device.
        """
        self._state.budget.max_bytes, self._state.budget.prefix_bytes = max_bytes, prefix_bytes

    def bytes_for(self, length: int) -> int:
        """The most bytes that a sequence holds while it grows to `length`, a token at a time."""
        return sum(pool.table.pages_for(length) * pool.page_bytes for pool in self._state.pools)

    def bytes_to_grow(self, sequence: PagedSequence | None, tokens: int) -> int:
        """The most bytes that `sequence`, or else a fork, needs for `tokens` more tokens."""
        if sequence is None:
            return self.bytes_for(tokens)
        pools = zip(self._state.pools, sequence._rows, strict=True)
        return sum(pool.table.pages_to_grow(row, tokens) * pool.page_bytes for pool, row in pools)

    def prompt_tokens_in_step(self, most: int) -> int:
        """`most`, or fewer if their exact pages would take too much of a 4-bit cache's budget."""
        state = self._state
        if not state.rounding_layers:
            return most
        pages = int(STEP_SHARE * state.budget.max_bytes) // state.pools[EXACT].page_bytes
        return min(most, max(pages, 1) * PAGE_SIZE)

    def bytes_in_step(self, most: int) -> int:
        """What `prompt_tokens_in_step(most)` take beside `bytes_for`, while their step holds them exactly."""
        state, pages = self._state, cdiv(self.prompt_tokens_in_step(most), PAGE_SIZE)
        return pages * state.pools[EXACT].page_bytes if state.rounding_layers else 0

    def sequence_from(self, tokens: array[int], may_end_at: Callable[[int], bool]) -> PagedSequence:
        """As `sequence(tokens)`, but from a prefix on the device, whose length `may_end_at` accepts."""
        state = self._state.on_host("PagedCache.sequence")
        return PagedSequence(state, lambda: state.prefixes.match(tokens, may_end_at))

    @property
    def host(self) -> HostPages:
        return self._state.budget.host

    def bring_in(self, tokens: array[int], may_end_at: Callable[[int], bool]) -> int:
        """Start to copy a longer prefix from the host, for `sequence_from`. Returns its bytes, or 0."""
        return self._state.bring_in(tokens, may_end_at)

    def is_on_host(self, tokens: array[int], may_end_at: Callable[[int], bool]) -> bool:
        """Whether `bring_in` would have something to copy."""
        return bool(self._state.prefixes.to_bring_in(tokens, may_end_at)[1])

    def move_to_host(self) -> None:
        """As `release`, but the host keeps the prefixes that it has room for."""
        self._state.run_idempotent(self._state.budget.release, True)

    def check_file(self, archive: Archive) -> loading.Chunks:
        """The entries of a file of prefixes. Raises a ValueError unless it is of a cache like this one."""
        return loading.checked(self._state, archive)[1]

    def add_file(self, archive: Archive, chunks: loading.Chunks) -> None:
        loading.load(self._state, archive, chunks)

    def save_as(self, path: str | os.PathLike[str], model: Any) -> None:
        """`save`, with JSON that says which model made the prefixes."""
        saving.save(self._state, path, model)

    def remember_exactly(self, sequence: PagedSequence, tokens: array[int]) -> None:
        """As `sequence.remember`, but with a partial last page, and with a checkpoint of recurrent state."""
        state = self._state
        assert sequence._settled <= len(tokens) <= sequence.length
        state.run_idempotent(state.prefixes.remember, tokens, sequence._rows, True)

    def remembered_length(self, tokens: array[int]) -> int:
        """How far whole pages of `tokens` are cached, even if no sequence could resume from there."""
        return self._state.prefixes.cached_length(tokens)

    def make_room(self, sequences: Sequence[PagedSequence], tokens: int) -> None:
        """Find free pages now for a later step that adds `tokens` to each sequence, as far as memory allows.

        Growing a pool takes milliseconds, which a caller may have to spare while the device is busy.
        """

        def find_pages() -> None:
            rows, counts = zip(*(each._rows for each in sequences), strict=True), [tokens] * len(sequences)
            demands = [table.demand(each, counts) for table, each in zip(state.tables, rows, strict=True)]
            with contextlib.suppress(torch.OutOfMemoryError):
                state.budget.make_room(demands, len(sequences))

        state = self._state
        state.run_idempotent(find_pages)

    def take_back(self, lengths: Mapping[PagedSequence, int]) -> None:
        """Truncate sequences to these `lengths`, by dropping drafts: up to 64 tokens of the latest steps."""

        def truncate_all() -> None:
            for t, table in enumerate(self._state.tables):
                for sequence, length in lengths.items():
                    table.take_back(sequence._rows[t], length)

        assert not self.is_recurrent or all(x._settled <= length for x, length in lengths.items())
        self._state.run_idempotent(truncate_all)

    def slide_windows(self, sequence: PagedSequence) -> None:
        """Free the pages that sliding windows keep only so that the sequence's last step can be undone."""
        for table, row in zip(self._state.tables, sequence._rows, strict=True):
            if table.window is not None:
                self._state.run_idempotent(table.slide, row, row.length)

    def empty_sequences(self) -> None:
        """Free the pages of every live sequence. Cached prefixes stay."""
        for table in self._state.tables:
            self._state.run_idempotent(table.empty_rows)
