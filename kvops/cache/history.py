"""The host's logic behind a KVCache: appending, growing, truncating and rolling back.

`History` keeps `Positions` (which tokens are live) and `Storage` (the memory) consistent.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.cuda import is_current_stream_capturing

from kvops.cache import growth, tokens
from kvops.cache.positions import Positions
from kvops.cache.storage import Storage
from kvops.cache.user_graphs import UserGraphs
from kvops.formats.codec import CENTER_RUN, SCALE_RUN, codec_class
from kvops.formats.descriptor import MAX_LENGTH, ROLLBACK, ring_slots
from kvops.formats.layout import VECTOR_BYTES, round_up, signature
from kvops.graphs.replay import recording
from kvops.interrupts import complete, finishing
from kvops.ops.copy.transfer import staged
from kvops.ops.library import direct
from kvops.torch_internals import forward_ad_active, matcher


class _LastAppend(NamedTuple):
    """The last append's launch, cached so that an append of like tensors can skip checks and planning."""

    matches: Callable[[Any, Any], bool]
    launch: Callable[[int, int, int], None]
    storage: Storage


# What `roll_back` restores: the length, the last append's tokens, `awaits_format`, and if storage existed.
Checkpoint = tuple[int, int, bool, bool]


class History:
    """The state behind a KVCache.

    It implements `Replayable`, so that `kvops.graphed` can keep the host's length right across graph replays.
    The `uses` of that protocol are the token counts of the appends in the graph.
    """

    def __init__(self, first_capacity: int, window: int | None, dtype: torch.dtype | None) -> None:
        self.first_capacity, self.window, self.dtype = first_capacity, window, dtype
        self.quantized = codec_class(dtype).quantized
        self.positions = Positions(window)
        self.storage: Storage | None = None
        self.user_graphs = UserGraphs()
        self.awaits_format = True  # whether the next append sets the format
        self.expected_length = 0  # a hint for growth: the length that the caller may decode to
        self._captured_tokens = 0  # of the last append under capture
        self._last_append: _LastAppend | None = None

    @property
    def capacity(self) -> int:
        if self.storage is None:
            return growth.fitted(self.first_capacity, self.window)
        return self.storage.capacity

    @property
    def oldest(self) -> int:
        """The first position that a sliding window has not evicted."""
        return self.positions.oldest(self.capacity)

    def read(self, queries: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The keys and values that the last `queries` tokens attend to: views if possible, else copies."""
        storage, start, stop = self.storage, self.positions.visible_from(queries), self.positions.length
        assert storage is not None
        slot = start % max(storage.capacity, 1)
        if slot + stop - start <= storage.capacity and not self.quantized:
            return storage.views(slot, stop - start)
        return tokens.read(storage, 0, start, stop), tokens.read(storage, 1, start, stop)

    @property
    def device(self) -> torch.device | None:
        return None if self.storage is None else self.storage.format.device

    @property
    def anchor(self) -> torch.Tensor | None:
        """The tensor whose address a captured graph holds. If it is replaced, the graph is stale."""
        return None if self.storage is None else self.storage.descriptor

    def variant(self) -> bool:
        """The part of a graph's key that this cache decides: whether it has a mask.

        Lengths, the capacity and the mask's contents need no new graph, since kernels read them from the
        descriptor.
        """
        return self.storage is not None and self.storage.mask is not None

    def can_replay(self, uses: Sequence[int]) -> bool:
        return not self.awaits_format

    def prepare_replay(self, uses: Sequence[int]) -> None:
        self.make_room(uses)

    def commit_replay(self, uses: Sequence[int]) -> None:
        self.appended(uses)

    def checkpoint(self) -> Checkpoint:
        """The state for `roll_back` to return to if a call fails."""
        if self.user_graphs.append and not self.capturing():
            self.sync_length()
        return self.positions.length, self.positions.last_tokens, self.awaits_format, self.storage is not None

    def roll_back(self, checkpoint: Checkpoint) -> None:
        """Undo the appends since `checkpoint`, however far they got on the host and on the device."""
        if self.capturing():
            return
        self.positions.length, self.positions.last_tokens, self.awaits_format, stored = checkpoint
        self.storage, self._last_append = self.storage if stored else None, None
        self._set_device_length()

    def _set_device_length(self) -> None:
        if self.storage is not None:
            self.storage.set_length(self.positions.length)

    def capturing(self) -> bool:
        """Whether the current stream is capturing a CUDA graph, so that launches are recorded and not run."""
        return self.storage is not None and self.storage.on_gpu and is_current_stream_capturing()

    def try_fast_append(self, k: Any, v: Any) -> bool:
        """The decode fast path: repeat the last append's launch on `k` and `v`. Returns whether it did.

        It applies if the tensors have the last append's shapes, strides and dtypes, the tokens fit, and no
        graph is being captured. Otherwise nothing has changed, and the caller must use `append`.
        """
        last, positions = self._last_append, self.positions
        if last is None or not last.matches(k, v) or recording.get() is not None or forward_ad_active():
            return False
        storage, end = last.storage, positions.length + positions.last_tokens
        k_address, v_address = k.data_ptr(), v.data_ptr()
        if (
            end > storage.capacity
            or (k_address | v_address) % VECTOR_BYTES
            or storage.holds(k_address, v_address)
        ):
            return False
        if storage.on_gpu and is_current_stream_capturing():
            return False
        try:
            last.launch(storage.address, k_address, v_address)
            positions.length = end
        except BaseException:
            self._set_device_length()
            raise
        return True

    def append(self, k: torch.Tensor, v: torch.Tensor, *, in_graphed: bool) -> None:
        """The general append: check `k` and `v`, grow if needed, write, and arm `try_fast_append`.

        `in_graphed` says that the call runs inside `kvops.graphed`, which tells the host of each replay.
        """
        self._last_append = None
        if self.awaits_format:
            self._start(k, v)
        storage = self.storage
        assert storage is not None
        plan = tokens.plan_append(storage.format, signature(k), signature(v))
        k_address, v_address = k.data_ptr(), v.data_ptr()
        if plan.tokens and storage.holds(k_address, v_address):
            return self.append(staged(k), staged(v), in_graphed=in_graphed)
        if self.capturing():
            return self._capture_append(plan, k, v, in_graphed)

        self.make_room([plan.tokens])
        self._write(plan, k, v)
        self.appended([plan.tokens])
        routine = self.window is None and not (in_graphed or self.user_graphs.append)
        aligned = not (k_address | v_address) % VECTOR_BYTES
        if routine and aligned and plan.launch and direct(k, v) and not (k.requires_grad or v.requires_grad):
            self._last_append = _LastAppend(matcher(k, v), plan.launch, storage)

    def appended(self, appends: Sequence[int]) -> None:
        """Advance the host's positions past appends that are queued on the device."""
        self._last_append = None
        self.positions.advance(appends, self.capacity)

    def _write(self, plan: tokens.Append, k: torch.Tensor, v: torch.Tensor) -> None:
        """Queue the append on the device. The caller has made room, and advances the host's length."""
        assert self.storage is not None
        if plan.launch is not None:
            plan.launch(self.storage.address, k.data_ptr(), v.data_ptr())
        elif plan.tokens:
            tokens.append_with_torch(self.storage, self.positions.length, k, v)

    def _capture_append(
        self, plan: tokens.Append, k: torch.Tensor, v: torch.Tensor, in_graphed: bool
    ) -> None:
        """Record an append into a CUDA graph. Nothing runs yet, so the host's length does not advance."""
        self._write(plan, k, v)
        self._captured_tokens = plan.tokens
        if not in_graphed:
            self.user_graphs.append = self.user_graphs.use_storage = True

    def _start(self, k: torch.Tensor, v: torch.Tensor) -> None:
        """Take the format from the first append. Storage left by `reset` is reused if it has that format."""
        format = tokens.format_of(signature(k), signature(v), self.dtype, self.window)
        count = tokens.plan_append(format, signature(k), signature(v)).tokens
        if self.storage is None or self.storage.format != format:
            if k.is_cuda and is_current_stream_capturing():
                raise RuntimeError("a KVCache cannot allocate under capture: append to it and reserve first")
            _check_length(count)
            if self.first_capacity >= max(count, 1):
                capacity = growth.fitted(self.first_capacity, self.window, count)
            else:
                capacity = growth.grown(format, count, count, self.expected_length)
            self._move_to(Storage(format, capacity))
        elif not self.capturing():
            self.make_room([count])
        self.awaits_format = False

    def adopt(self, storage: Storage, oldest: int, length: int) -> None:
        """Start from a loaded `storage` that holds the positions `oldest <= p < length`."""
        self.storage, self.awaits_format = storage, False
        self.positions.evicted, self.positions.length = oldest, length
        self.positions.last_tokens = length - oldest

    def _move_to(self, storage: Storage) -> None:
        """Replace the storage, and detach any user's CUDA graph from the old one."""

        def leave(old: Storage | None) -> None:
            self.user_graphs.detach(old)
            self.storage, self._last_append = storage, None

        complete(leave, self.storage)

    def make_room(self, appends: Sequence[int]) -> None:
        """Resize the storage for `appends`, a list of token counts, and note the tokens that they will evict.

        The storage grows if they do not fit. A ring that an earlier long append enlarged shrinks back, unless
        a user's own CUDA graph uses the storage.
        """
        if self.user_graphs.append:
            self.sync_length()
        storage, length, pinned = self.storage, self.positions.length, self.positions.pinned
        assert storage is not None
        end = length + sum(appends)
        _check_length(end)
        longest = max(*appends, 0 if pinned is None else end - pinned)
        ring = ring_slots(self.window, longest)
        if storage.capacity < min(end, ring):
            self._resize(growth.grown(storage.format, end, longest, self.expected_length), end)
        elif (
            storage.capacity > ring == ring_slots(self.window)
            and end > length
            and not self.user_graphs.use_storage
        ):
            self._resize(ring, length + appends[0])
        if end > storage.capacity:  # these tokens are lost even if the append is taken back
            lost = round_up(end - storage.capacity, CENTER_RUN)
            self.positions.evicted = max(self.positions.evicted, lost)
            storage.invalidate_views()

    def _resize(self, capacity: int, end: int) -> None:
        """Change the capacity. A ring that shrinks evicts the tokens that would not fit at length `end`."""
        storage, first = self.storage, self.oldest
        assert storage is not None
        if capacity < storage.capacity:
            first = max(first, round_up(end - capacity, SCALE_RUN))

        def note_evicted() -> None:
            if storage.capacity == capacity:
                self.positions.evicted = first

        with finishing(note_evicted):
            storage.resize(capacity, first, self.positions.length)

    def reserve(self, capacity: int) -> None:
        """Grow to `capacity` now, or before the first append, remember to allocate that much."""
        fitted = growth.fitted(capacity, self.window)
        if self.storage is not None and fitted > self.storage.capacity:
            self._resize(fitted, self.positions.length)
        if self.awaits_format:
            self.first_capacity = max(self.first_capacity, capacity)

    def sync_length(self) -> None:
        """Read the length back from the device, where replays of a user's CUDA graph may have appended."""
        assert self.storage is not None
        try:
            self.user_graphs.sync_length(self.positions, self.storage, self._captured_tokens)
        finally:
            self.awaits_format = self.awaits_format and not self.positions.length

    def storage_for_attention(self, queries: int) -> Storage:
        """The storage, after checking that it holds every key that the last `queries` tokens attend to."""
        if self.storage is None:
            raise RuntimeError("this KVCache is empty, so it has no shape yet: append before you attend")
        if self.capturing():
            self.user_graphs.use_storage |= recording.get() is None
            # A replay may follow any append, so one made before the capture promises nothing.
            evicted = self.window is not None and queries > max(self._captured_tokens, ROLLBACK)
            expected = f"{ROLLBACK} in a graph, or as many as the graph itself appends"
        else:
            if self.user_graphs.append:
                self.sync_length()
            evicted = self.window is not None and self.positions.visible_from(queries) < self.oldest
            expected = "as many as the last append had"
        if evicted:
            raise RuntimeError(
                f"q has {queries} queries, and the first ones need tokens that the window has evicted: "
                f"expected at most {expected}"
            )
        return self.storage

    def truncate(self, length: int) -> None:
        before = self.positions.length
        try:
            self.positions.truncate(length, self.capacity)
            self._follow_truncation(before)
        except BaseException:
            self._follow_truncation(before)
            raise

    def _follow_truncation(self, before: int) -> None:
        """Bring the device's length in line with the host's, if that has changed from `before`."""
        if self.storage is not None and self.positions.length != before:
            self._set_device_length()
            self.storage.invalidate_views()

    def reset(self) -> None:
        """Drop all tokens but keep the memory. The next append chooses the format again."""
        self.truncate(0)
        self.awaits_format, self._last_append = True, None

    def reorder(self, rows: Sequence[int]) -> None:
        """Make row `i` the old row `rows[i]`, as beam search does."""
        if self.storage is None:
            raise RuntimeError("this KVCache is empty, so it has no rows to reorder: append first")
        batch = self.storage.format.batch
        for i, row in enumerate(rows):
            if not 0 <= row < batch:
                raise IndexError(f"rows[{i}] is {row}: expected 0 to {batch - 1}")
        storage = self.storage.reordered(rows, self.positions.length)
        if storage is not self.storage:
            self._move_to(storage)


def _check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise ValueError(f"this append would make the cache {length} tokens long: the limit is {MAX_LENGTH}")
