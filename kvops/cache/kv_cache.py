"""KVCache: the public face of one attention layer's cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from kvops.cache import operators, saving, tokens
from kvops.cache.attend import attend
from kvops.cache.history import History
from kvops.formats.descriptor import LENGTHS, MAX_LENGTH
from kvops.graphs.replay import Replayable, recorded_uses, recording
from kvops.interrupts import complete, finishing
from kvops.ops import checks
from kvops.ops.attention.attention import OptionalTensor, check_scale_and_softcap, given
from kvops.ops.checks import integer
from kvops.ops.codec import StoredType, dense_dtype
from kvops.ops.copy.repeat_kv import repeat_kv
from kvops.ops.forward_only import forward_only
from kvops.ops.handles import new_handle
from kvops.ops.library import check_inputs, direct, wants_gradient


class KVCache:
    """The keys and values of one attention layer, as `[batch, heads, tokens, head_dim]`.

    Appends are in place and storage is never cleared. Shapes, device and dtypes come from the
    first append. A call that is refused, or runs out of memory, leaves the cache as it was. One that meets
    Ctrl-C counts wholly or not at all.

    Args:
        capacity: tokens to make room for at first. The cache grows past it.
        window: a token sees itself and the `window - 1` before it; older ones are evicted.
        dtype: the stored type, or its name. `torch.int8` and `torch.float8_e4m3fn` have a scale a vector.
    """

    def __init__(
        self, *, capacity: int | None = None, window: int | None = None, dtype: StoredType = None
    ) -> None:
        dtype = dense_dtype(dtype)
        window = None if window is None else integer("window", window, 1)
        self._history = History(0 if capacity is None else _check_capacity(capacity), window, dtype)
        self._handle = new_handle(self)
        # Batch, V's head_dim and device. torch.compile needs them, and cannot trace into the storage.
        self._traced_shape: tuple[int, int, torch.device] | None = None
        # An empty tensor that depends on each appended tensor that requires grad. Results depend on this
        # marker, so a backward pass through the cache raises rather than silently giving no gradient.
        self._grad_marker: torch.Tensor | None = None

    def append(self, k: torch.Tensor, v: torch.Tensor) -> None:
        """Add tokens at the end, in place.

        Args:
            k: `[batch, heads, tokens, head_dim]`, of any float dtype.
            v: `[batch, heads, tokens, v_head_dim]`, of any float dtype.
        """
        if not is_dynamo_compiling() and self._history.try_fast_append(k, v):
            return
        if direct(k, v):
            return self._append(k, v)
        check_inputs(k=k, v=v)
        checks.check_four_axes("v", v)
        operators.append(k.detach(), v.detach(), self._handle)
        self._traced_shape = (v.shape[0], v.shape[3], v.device)
        if wants_gradient((k, v)):
            self._grad_marker = forward_only(k.detach().new_empty(0), k, v, self._grad_marker)

    def update(
        self, k: torch.Tensor, v: torch.Tensor, *, n_rep: int = 1
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Append, and return the keys and values that the new tokens may attend to.

        Args:
            k: `[batch, heads, tokens, head_dim]`.
            v: `[batch, heads, tokens, v_head_dim]`.
            n_rep: how many times to repeat each head in the result, as `repeat_kv` does.

        Returns:
            Keys `[batch, heads * n_rep, keys, head_dim]` and values `[batch, heads * n_rep, keys,
            v_head_dim]`. They may alias the storage.
        """
        history = self._history
        as_stored = type(n_rep) is int and n_rep == 1 and not history.quantized
        if as_stored and not is_dynamo_compiling() and history.try_fast_append(k, v):
            keys, values = history.storage.views(0, history.positions.length)  # type: ignore[union-attr]
        else:
            n_rep = integer("n_rep", n_rep, 1)
            checkpoint = self._synced_history("update").checkpoint()
            try:
                self.append(k, v)
                keys, values = history.read(k.shape[2])
                if n_rep != 1:
                    keys, values = repeat_kv(keys, n_rep), repeat_kv(values, n_rep)
            except BaseException:
                history.roll_back(checkpoint)
                raise
        if self._grad_marker is None:
            return keys, values
        return forward_only(keys, self._grad_marker), forward_only(values, self._grad_marker)

    def attend(
        self,
        q: torch.Tensor,
        *,
        seq_starts: OptionalTensor = None,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: OptionalTensor = None,
    ) -> torch.Tensor:
        """`kvops.attention` over the cache, read in place. Append the queries' own tokens first.

        Args:
            q: `[batch, q_heads, queries, head_dim]`, the queries of the cache's last tokens.
            seq_starts: integer `[batch]`, each row's first position to attend to, as for left padding.
            scale: the factor on scores, by default `head_dim ** -0.5`.
            softcap: maps a scaled score `s` to `softcap * tanh(s / softcap)`.
            sinks: `[q_heads]`, an extra logit for each head, which joins the softmax and has no value.

        Returns:
            `[batch, q_heads, queries, v_head_dim]`, in the dtype of `q`.
        """
        scale, softcap = check_scale_and_softcap(scale, softcap)
        vectors = given(seq_starts=seq_starts, sinks=sinks)
        if direct(q, *vectors.values()):
            result = self._attend(q, seq_starts, sinks, scale, softcap)
            return result if self._grad_marker is None else forward_only(result, self._grad_marker)
        check_inputs(q=q, **vectors)
        checks.check_four_axes("q", q)
        v_dim = 0 if self._traced_shape is None else self._traced_shape[1]
        detached = None if sinks is None else sinks.detach()
        result = operators.attend(q.detach(), seq_starts, detached, scale, softcap, v_dim, self._handle)
        return forward_only(result, q, sinks, self._grad_marker)

    @property
    def keys(self) -> torch.Tensor | None:
        """The live keys, `[batch, heads, tokens, head_dim]`, oldest first; None before the first append.

        They may alias the storage.
        """
        return self._live("keys", 0)

    @property
    def values(self) -> torch.Tensor | None:
        """The live values, `[batch, heads, tokens, v_head_dim]`, as `keys`."""
        return self._live("values", 1)

    @property
    def length(self) -> int:
        """The number of tokens in each row, counting any that a window has evicted."""
        return self._synced_history("length").positions.length

    @property
    def seq_lens(self) -> torch.Tensor | None:
        """A copy of each row's length, int32 `[batch]` on the device; None before the first append."""
        if self._traced_shape is None or (not is_dynamo_compiling() and self._history.storage is None):
            return None
        if direct():
            return self._seq_lens()
        return operators.seq_lens(self._handle, self._traced_shape[0], self._traced_shape[2])

    @property
    def capacity(self) -> int:
        """Tokens that a row can hold before the cache grows."""
        return self._synced_history("capacity").capacity

    @property
    def nbytes(self) -> int:
        """Bytes held, with any scales and centers."""
        storage = self._synced_history("nbytes").storage
        return 0 if storage is None else storage.nbytes

    def reserve(self, capacity: int) -> None:
        """Make room for `capacity` tokens now. It never shrinks, and a window takes no more than it needs."""
        self._synced_history("reserve").reserve(_check_capacity(capacity))

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens. A window can go back 64 from its greatest length, or to 0."""
        self._synced_history("truncate").truncate(integer("length", length, 0))

    def reorder(self, rows: torch.Tensor | Sequence[int]) -> None:
        """Make row `i` the old row `rows[i]`. In place, unless the batch changes size.

        Args:
            rows: `[new_batch]` row indices, as a tensor or a sequence. They may repeat.
        """
        history, listed = self._synced_history("reorder"), _check_rows(rows)
        with finishing(self._update_traced_shape):
            history.reorder(listed)

    def reset(self) -> None:
        """Forget every token and keep the memory. The next append may have another shape."""
        complete(self._synced_history("reset").reset)
        self._grad_marker = None

    def __repr__(self) -> str:
        history = self._history
        return f"KVCache(capacity={history.capacity}, window={history.window}, dtype={history.dtype})"

    def __replayable__(self) -> Replayable:
        return self._history

    def __getstate__(self) -> dict[str, Any]:
        history = self._synced_history("__getstate__")
        storage = None if history.awaits_format else history.storage
        return {
            "format": saving.FORMAT,
            "capacity": history.first_capacity,
            "window": history.window,
            "dtype": history.dtype,
            "length": history.positions.length,
            "tokens": storage and saving.save_tokens(storage, history.oldest, history.positions.length),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        saving.check_state(state)
        with saving.loading("KVCache"):
            KVCache.__init__(self, capacity=state["capacity"], window=state["window"], dtype=state["dtype"])
            if state["tokens"] is not None:
                history, length = self._history, int(state["length"])
                saved = saving.upgraded(state["tokens"], state["format"])
                loaded = saving.load_tokens(
                    saved, length, history.first_capacity, history.dtype, history.window
                )
                history.adopt(*loaded, length)
                self._update_traced_shape()

    def __deepcopy__(self, memo: dict[int, Any]) -> KVCache:
        twin = type(self).__new__(type(self))
        twin.__setstate__(self.__getstate__())  # the state is a copy already
        twin._grad_marker = self._grad_marker
        return twin

    def _synced_history(self, what: str) -> History:
        """The history, with its length up to date, for the method named `what` that works on the host.

        Raises in a captured or compiled function, where the host does not know the length.
        """
        if is_dynamo_compiling():
            operators.refuse(self._handle, what)
        history = self._history
        if recording.get() is not None or history.capturing():
            raise operators.needs_host_length(what)
        if history.user_graphs.append:
            history.sync_length()
        return history

    def _live(self, what: str, side: int) -> torch.Tensor | None:
        """The keys (side 0) or the values (1) that the last token attends to, for the property `what`."""
        history = self._synced_history(what)
        if history.storage is None:
            return None
        start, stop = history.positions.visible_from(1), history.positions.length
        return forward_only(tokens.read(history.storage, side, start, stop), self._grad_marker)

    def _update_traced_shape(self) -> None:
        """Copy the storage's shape to the plain attribute that torch.compile can read."""
        if self._history.storage is not None:
            format = self._history.storage.format
            self._traced_shape = (format.batch, format.codecs[1].dim, format.device)

    def _append(self, k: torch.Tensor, v: torch.Tensor) -> None:
        """The eager append, which the compiled operator also calls. A failure leaves the cache as it was."""
        history = self._history
        uses = recorded_uses(history, "KVCache")
        checkpoint, awaits_format = history.checkpoint(), history.awaits_format
        try:
            history.append(k, v, in_graphed=uses is not None)
            if awaits_format:
                self._update_traced_shape()
        except BaseException:
            history.roll_back(checkpoint)
            self._update_traced_shape()
            raise
        if uses is not None:
            uses.append(k.shape[2])

    def _checked_history(self) -> History:
        """The history. Raises inside a `kvops.graphed` function that was not given this cache."""
        recorded_uses(self._history, "KVCache")
        return self._history

    def _attend(
        self,
        q: torch.Tensor,
        seq_starts: OptionalTensor,
        sinks: OptionalTensor,
        scale: float | None,
        softcap: float | None,
        latent: bool = False,
    ) -> torch.Tensor:
        """The eager `attend`, which the compiled operator also calls."""
        history = self._checked_history()
        checks.check_four_axes("q", q)
        storage = history.storage_for_attention(q.shape[2])
        replayed = recording.get() is not None or history.capturing()
        return attend(
            storage, history.positions.length, q, seq_starts, sinks, scale, softcap, latent, replayed
        )

    def _seq_lens(self) -> torch.Tensor:
        return self._checked_history().storage_for_attention(0).descriptor[LENGTHS:].to(torch.int32)


def _check_capacity(capacity: int) -> int:
    capacity = integer("capacity", capacity, 0)
    if capacity > MAX_LENGTH:
        raise ValueError(f"capacity is {capacity}: expected at most {MAX_LENGTH}")
    return capacity


def _check_rows(rows: Any) -> list[int]:
    """The `rows` argument of `reorder` as a list of ints. Their range is checked later."""
    if isinstance(rows, torch.Tensor):
        checks.check_dtype("rows", rows.dtype, checks.INTEGERS)
    listed = rows.tolist() if hasattr(rows, "tolist") else rows
    if not isinstance(listed, Sequence):
        raise TypeError(f"rows is {rows!r}: expected a 1-D tensor or a sequence of integers")
    if not listed or isinstance(listed[0], list):
        raise ValueError(f"rows is {rows!r}: expected one axis with at least one row index")
    return [row if type(row) is int else integer(f"rows[{i}]", row) for i, row in enumerate(listed)]


# torch.load opens only the classes that it is told are safe. A cache's state is tensors and plain values.
torch.serialization.add_safe_globals([KVCache])
