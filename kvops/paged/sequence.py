"""A sequence of a PagedCache, as its user holds it."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from kvops.formats.pages import PAGE_SIZE
from kvops.ops.checks import integer
from kvops.ops.codec_reference import from_rounded
from kvops.paged import layers
from kvops.paged.four_bits.rounding import with_rounded
from kvops.paged.four_bits.tables import ROUNDED
from kvops.paged.state import State
from kvops.paged.table import PageTable, Row


class PagedSequence:
    """One request's tokens in every layer. `PagedCache.sequence` and `fork` make them."""

    __slots__ = ("__weakref__", "_rows", "_state")

    def __init__(self, state: State, add_rows: Callable[[], list[Row]]) -> None:
        self._state = state
        try:
            self._rows = add_rows()  # one for each table; none once it is freed
            state.add_sequence(self, self._rows)
        except BaseException:
            state.rebuild_refcounts()
            raise

    @property
    def length(self) -> int:
        """The number of tokens, with any that a window has evicted. A step's tokens count once it ends."""
        return self._rows[0].length if self._rows else 0

    def fork(self) -> PagedSequence:
        """A new sequence with the same tokens. The two share their pages, with copy-on-write."""
        rows = self._rows_between_steps("fork")
        return PagedSequence(
            self._state, lambda: [table.add_row(row.pages, row.first, row.length) for table, row in rows]
        )

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens. A window can go back 64 from its greatest length, or to 0."""
        rows, length = self._rows_between_steps("truncate"), integer("length", length, 0)
        if length > self.length:
            raise ValueError(f"length is {length}: expected at most the sequence's {self.length}")
        if 0 < length < self._settled:
            raise RuntimeError(
                f"a recurrent state cannot go back to {length} tokens: "
                f"expected 0, or at least {self._settled}"
            )
        least = max(row.first and row.first * PAGE_SIZE + (table.window or 0) for table, row in rows)
        if 0 < length < least:
            raise RuntimeError(
                f"truncating to {length} needs tokens that the window has evicted: "
                f"expected 0, or at least {least}"
            )
        self._state.run_idempotent(lambda: [table.truncate(row, length) for table, row in rows])  # type: ignore[func-returns-value]

    def remember(self, tokens: Any) -> None:
        """Add the sequence's whole pages to the prefix cache, for later sequences to start from.

        The prefix outlives this sequence.

        Args:
            tokens: `[tokens]` ids of the sequence's first tokens, as a list or a 1-D tensor; at most
                `length`.
        """
        self._rows_between_steps("remember")
        ids = token_ids(tokens)
        if len(ids) > self.length:
            raise ValueError(f"tokens has {len(ids)} ids: expected at most the sequence's {self.length}")
        self._state.run_idempotent(self._state.prefixes.remember, ids, self._rows)

    def read(self, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Copies of the sequence's keys and values in one layer, dequantized if need be.

        Args:
            layer: the layer's index.

        Returns:
            Keys `[1, heads, tokens, head_dim]` and values `[1, heads, tokens, v_head_dim]`. With a window,
            `tokens` is at most the window.
        """
        state, index = self._state, self._state.check_layer(layer)
        table, row = self._live_rows("read")[state.table_of[index]]
        held = state.layers[index] if state.layers else None
        if held is None or (format := held.format) is None:
            raise RuntimeError(f"layer {index} has no shape yet: it takes one from its first append")
        state.budget.host.wait_for_all()
        if held.rounded is None:
            k, v = layers.read(held, row, max(row.length - (table.window or row.length), 0), row.length)
        else:
            exact = layers.read(held, row, 0, len(row.pages) * PAGE_SIZE)
            rounded = self._rows[ROUNDED].pages[: row.left_out // PAGE_SIZE]  # an open step may list more
            k, v = (x[:, :, : row.length] for x in with_rounded(exact, held.rounded, rounded))
        return from_rounded(k, format.codecs[0].read_dtype), from_rounded(v, format.codecs[1].read_dtype)

    def free(self) -> None:
        """Release the pages now, rather than at garbage collection. Freeing again does nothing."""
        if self._rows:
            self._rows_between_steps("free")
            self._state.run_idempotent(self._state.free, self._rows)

    def __repr__(self) -> str:
        return f"<PagedSequence of {self.length} tokens>" if self._rows else "<freed PagedSequence>"

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(
            "a PagedCache's sequence cannot be pickled or copied: fork it, or save what `read` gives"
        )

    @property
    def _settled(self) -> int:
        return 0 if self._state.slots is None else min(self._rows[-1].settled, self.length)

    def _live_rows(self, what: str) -> list[tuple[PageTable, Row]]:
        """The sequence's (table, row) pairs, for the method `what`. Raises once freed, or in a graph."""
        self._state.on_host(f"a sequence's {what}")
        if not self._rows:
            raise ValueError(f"cannot {what} a sequence that has been freed")
        return list(zip(self._state.tables, self._rows, strict=True))

    def _rows_between_steps(self, what: str) -> list[tuple[PageTable, Row]]:
        """`_live_rows`, which also raises if the sequence is in the open step."""
        rows = self._live_rows(what)
        if self in self._state.stepping_sequences:
            raise RuntimeError(f"cannot {what} a sequence during its step: do it after the `with` block")
        return rows


def rows_of(sequences: list[Any], state: State) -> list[list[Row]]:
    """Each sequence's rows, after checking that they are distinct, live sequences of this cache."""
    for i, each in enumerate(sequences):
        if type(each) is not PagedSequence:
            raise TypeError(f"sequences[{i}] is a {type(each).__name__}: expected a sequence of this cache")
        if each._state is not state:
            raise ValueError(f"sequences[{i}] belongs to another cache")
        if not each._rows:
            raise ValueError(f"sequences[{i}] has been freed")
    if len(set(sequences)) < len(sequences):
        last = {each: i for i, each in enumerate(sequences)}
        i, again = next((i, last[each]) for i, each in enumerate(sequences) if last[each] != i)
        raise ValueError(f"sequences[{again}] is also sequences[{i}]: expected none to be named twice")
    return [each._rows for each in sequences]


def token_ids(tokens: Any) -> array[int]:
    """`tokens`, a flat iterable or 1-D tensor of ids, as an int64 array. Anything else is a TypeError."""
    if isinstance(tokens, array) and tokens.typecode == "q":
        return tokens
    listed = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    try:
        if isinstance(listed, str | set | dict):
            raise TypeError(f"it is a {type(listed).__name__}")
        return array("q", listed if isinstance(listed, list) else iter(listed))
    except (TypeError, OverflowError) as error:
        raise TypeError(f"tokens is not a flat list or 1-D tensor of integer ids: {error}") from None
