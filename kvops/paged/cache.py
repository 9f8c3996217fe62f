"""PagedCache: the public face of a whole model's cache."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch

from kvops.formats.layout import round_up
from kvops.formats.recurrent import StateFormat
from kvops.graphs.replay import Replayable
from kvops.memory.host import HostMemory
from kvops.ops import checks
from kvops.ops.attention.attention import OptionalTensor, check_scale_and_softcap, given
from kvops.ops.checks import integer
from kvops.ops.codec import StoredType, stored_dtype
from kvops.ops.forward_only import forward_only
from kvops.ops.library import check_inputs, direct, wants_gradient
from kvops.paged import operators
from kvops.paged.files import loading, saving
from kvops.paged.files.archive import opened
from kvops.paged.four_bits.step import RoundingStep
from kvops.paged.pool import Format
from kvops.paged.segments import Mask
from kvops.paged.sequence import PagedSequence, rows_of, token_ids
from kvops.paged.state import State, default_device
from kvops.paged.step import Step

MAX_STEP_TOKENS = 2**24


class PagedCache:
    """The keys and values of every attention layer, for sequences that advance separately.

    Each token is stored once, and read once a step, however many sequences share it. Shapes come from
    each layer's first append. Memory is never cleared, and grows with use.

    Args:
        layers: the number of attention layers.
        device: by default, that of the first append.
        window: one for all layers, or a list. A token sees itself and the `window - 1` before it.
        dtype: the stored type, or its name. `torch.int8` and `torch.float8_e4m3fn` keep a scale for each
            vector. `torch.int4` rounds all but a sequence's first page and its last two, except in a window.
        max_bytes: the most that its pages may take, remembered prefixes included.
        host_bytes: the most pinned host memory for the prefixes that the device gives up.
    """

    def __init__(
        self,
        layers: int,
        *,
        device: torch.device | str | int | None = None,
        window: int | Sequence[int | None] | None = None,
        dtype: StoredType = None,
        max_bytes: int | None = None,
        host_bytes: int = 0,
    ) -> None:
        layers = integer("layers", layers, 1)
        host_bytes = integer("host_bytes", host_bytes, 0)
        windows = _broadcast_to_list("window", window, layers, "layers")
        device = None if device is None else torch.empty(0, device=device).device  # with its index
        self._state = State(
            [None if each is None else integer("window", each, 1) for each in windows],
            device,
            stored_dtype(dtype),
            None if max_bytes is None else integer("max_bytes", max_bytes, 0),
            HostMemory(host_bytes, device or default_device()) if host_bytes else None,
        )
        self._v_dims = [0] * layers  # for torch.compile, which cannot trace into the layers
        # Once an appended tensor has required grad, results depend on this marker, so a backward pass
        # through the cache raises rather than silently giving no gradient.
        with torch.inference_mode(False):
            self._grad_marker = torch.empty(0, device="cpu", requires_grad=True)
        self._wants_grad = False

    def sequence(self, tokens: Any = None) -> PagedSequence:
        """A new sequence: empty, or starting from the longest remembered prefix of `tokens`.

        The last token is never matched, so the caller always has one to compute logits from. The sequence's
        `length` says how many were matched.

        Args:
            tokens: `[tokens]` token ids, as a list or a 1-D tensor.
        """
        state = self._state.on_host("PagedCache.sequence")
        ids = token_ids(() if tokens is None else tokens)
        state.bring_in(ids, lambda length: True)
        return PagedSequence(state, lambda: state.prefixes.match(ids, lambda length: True))

    def step(
        self,
        sequences: Iterable[PagedSequence],
        counts: int | Sequence[int] = 1,
        *,
        pad_to: int | None = None,
    ) -> contextlib.AbstractContextManager[None]:
        """A context manager that adds tokens to `sequences`. Inside it, append once to each layer.

        The step is committed when the block ends. After an exception, every sequence is as before.

        Args:
            sequences: the batch, as distinct live sequences of this cache.
            counts: the new tokens of each sequence: one number for all, or `[len(sequences)]`. The step's
                `tokens` are their sum, packed sequence after sequence.
            pad_to: rounds `tokens` up to a multiple of this. Padding tokens write nothing, and attention
                gives 0 for them.
        """
        return self._step(sequences, counts, pad_to, None)

    @contextlib.contextmanager
    def _step(self, sequences: Any, counts: Any, pad_to: int | None, mask: Mask) -> Iterator[None]:
        """Check the arguments of `step`, and open the step for the sequences that get at least one token."""
        state = self._state.on_host("PagedCache.step")
        if state.step is not None:
            raise RuntimeError("this PagedCache is in a step already: steps cannot be nested")
        if not isinstance(sequences, Iterable):
            raise TypeError(f"sequences is a {type(sequences).__name__}: expected a list of sequences")
        listed = list(sequences)
        rows, counts = rows_of(listed, state), _check_counts(counts, len(listed))
        tokens = sum(counts)
        if pad_to is not None:
            tokens = round_up(max(tokens, 1), integer("pad_to", pad_to, 1))
        if tokens > MAX_STEP_TOKENS:
            raise ValueError(f"the step has {tokens} tokens: expected at most {MAX_STEP_TOKENS}")
        if not all(counts):
            rows = [each for each, count in zip(rows, counts, strict=True) if count]
            counts = [count for count in counts if count]
        by_table = [[each[t] for each in rows] for t in range(len(state.tables))]
        kind = RoundingStep if state.rounding_layers else Step
        with state.stepping(kind(state.tables, by_table, counts, tokens, mask), listed):
            yield

    @property
    def positions(self) -> torch.Tensor:
        """Each of the step's tokens' position in its sequence: int64 `[tokens]`, on the device."""
        state = self._state
        if direct():
            return state.positions()
        return operators.positions(state.handle, state.open_step("positions").tokens, state.device)

    def append(self, layer: int, k: torch.Tensor, v: torch.Tensor) -> None:
        """Write the step's keys and values, packed sequence after sequence, into one layer's pages.

        Args:
            layer: the layer's index.
            k: `[1, heads, tokens, head_dim]`, of any float dtype.
            v: `[1, heads, tokens, v_head_dim]`, of any float dtype.
        """
        layer = self._state.check_layer(layer)
        if direct(k, v):
            self._state.append(layer, k, v)
        else:
            check_inputs(k=k, v=v)
            checks.check_four_axes("v", v)
            operators.append(layer, k.detach(), v.detach(), self._state.handle)
            self._wants_grad = self._wants_grad or wants_gradient((k, v))
        self._v_dims[layer] = v.shape[3]

    def attend(
        self,
        layer: int,
        q: torch.Tensor,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: OptionalTensor = None,
    ) -> torch.Tensor:
        """`kvops.attention` of the step's queries, each over its own sequence. Append to the layer first.

        Args:
            layer: the layer's index.
            q: `[1, q_heads, tokens, head_dim]`, packed as the keys are.
            scale: the factor on scores, by default `head_dim ** -0.5`.
            softcap: maps a scaled score `s` to `softcap * tanh(s / softcap)`.
            sinks: `[q_heads]`, an extra logit for each head, which joins the softmax and has no value.

        Returns:
            `[1, q_heads, tokens, v_head_dim]`, in the dtype of `q`.
        """
        state, (scale, softcap) = self._state, check_scale_and_softcap(scale, softcap)
        layer, vectors = state.check_layer(layer), given(sinks=sinks)
        if direct(q, *vectors.values()):
            result = state.attend(layer, q, sinks, scale, softcap)
        else:
            check_inputs(q=q, **vectors)
            checks.check_four_axes("q", q)
            detached = None if sinks is None else sinks.detach()
            result = operators.attend(
                layer, q.detach(), detached, scale, softcap, self._v_dims[layer], state.handle
            )
            result = forward_only(result, q, sinks)
        if self._wants_grad:
            result = forward_only(result, self._grad_marker)
        return result.transpose(0, 1)[None]

    @property
    def nbytes(self) -> int:
        """Bytes held for pages: live, remembered or free."""
        return sum(pool.nbytes for pool in self._state.pools)

    @property
    def used_bytes(self) -> int:
        """Bytes in the pages of live sequences, each page once."""
        state = self._state.on_host("PagedCache.used_bytes")
        return sum(pool.table.used * pool.page_bytes for pool in state.pools)

    @property
    def host_nbytes(self) -> int:
        """Bytes of the prefixes' pages that the host holds."""
        return self._state.budget.host.nbytes

    def forget(self) -> None:
        """Drop every remembered prefix, on the host too. Live sequences keep their tokens."""
        state = self._state.on_host("PagedCache.forget")
        state.run_idempotent(state.prefixes.levels.forget)

    def release(self) -> None:
        """Forget all prefixes, and free the memory that live sequences do not need. Graphs stay valid."""
        state = self._between_steps("release")
        state.run_idempotent(state.budget.release, False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all that is remembered to one file. If that fails, a file that was at `path` is as it was."""
        saving.save(self._between_steps("save"), path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Remember a file's prefixes too, as many as fit. A cache with no step yet takes the file's shapes.

        A damaged file, or one of another shape or type of cache, is a ValueError that changes nothing.
        """
        state = self._between_steps("load")
        with opened(path) as archive:
            formats, chunks = loading.checked(state, archive)
            if chunks:
                if not state.is_formatted:
                    self._set_formats(formats)
                loading.load(state, archive, chunks)

    def _between_steps(self, what: str) -> State:
        state = self._state.on_host(f"PagedCache.{what}")
        if state.step is not None:
            raise RuntimeError(f"a PagedCache cannot {what} during a step")
        return state

    def _set_formats(self, formats: Sequence[Format]) -> None:
        """Give the layers their shapes, in a step of no tokens."""
        state = self._state
        with self.step([]):
            for i, format in enumerate(formats):
                if isinstance(format, StateFormat):
                    state.budget.admit(state.pools[-1], state.layers[i], format)
                    state.open_step("_set_formats").appended.add(i)
                else:
                    k, v = (
                        torch.empty(1, x.heads, 0, x.dim, dtype=x.read_dtype, device=state.device)
                        for x in format.codecs
                    )
                    self.append(i, k, v)

    def __replayable__(self) -> Replayable:
        return self._state

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError("a PagedCache cannot be pickled or copied: save what its sequences' `read` gives")


def _broadcast_to_list(name: str, value: Any, count: int, of: str) -> list[Any]:
    """A list of `count` values, from such a list or from one value for all."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, Sequence) or isinstance(value, str):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} entries: expected one, or one for each of {count} {of}")
    return list(value)


def _check_counts(counts: Any, sequences: int) -> list[int]:
    """The `counts` argument of `step` as a list with a non-negative int for each sequence."""
    listed = _broadcast_to_list("counts", counts, sequences, "sequences")
    return [
        each if type(each) is int and each >= 0 else integer(f"counts[{i}]", each, 0)
        for i, each in enumerate(listed)
    ]
