"""The host's account of a cache: which positions it holds, and when its storage must change."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch.cuda import is_current_stream_capturing

from kvops.cache import tokens
from kvops.cache.step import active_step
from kvops.cache.storage import Storage
from kvops.descriptor import MAX_LENGTH, RING_GRANULE, ROLLBACK, SCALE_RUN, Format, ring_slots
from kvops.layout import Signature, round_up, signature
from kvops.ops.transfer import staged


class History:
    """Mirrors the descriptor's length, so that the host never waits for it.

    Once a user's own graph has captured an append, only the device knows (`device_leads`).
    """

    def __init__(self, first_capacity: int, window: int | None, dtype: torch.dtype | None) -> None:
        self.first_capacity, self.window, self.dtype = first_capacity, window, dtype
        self.storage: Storage | None = None
        self.length = 0
        self.fresh = True  # whether the next append sets the format
        self.pinned: int | None = None  # a length that a window must stay able to return to
        self.device_leads = False
        self._captured = False  # whether a user's graph has the descriptor's address
        self._retired: list[torch.Tensor] = []
        self._evicted = 0  # lags `oldest` until something lowers the length or moves the ring
        self._last_tokens = 0
        self._planned: tuple[Signature, Signature, tokens.Append] | None = None

    @property
    def capacity(self) -> int:
        return self._fit(self.first_capacity) if self.storage is None else self.storage.capacity

    @property
    def oldest(self) -> int:
        """The first position that is still held."""
        return max(self._evicted, self.length - self.capacity)

    def visible_from(self, queries: int) -> int:
        """The first position that the last `queries` tokens see."""
        return 0 if self.window is None else min(max(self.length - queries - self.window + 1, 0), self.length)

    def read(self, side: int, start: int) -> torch.Tensor:
        assert self.storage is not None
        return tokens.read(self.storage, side, start, self.length)

    def capturing(self) -> bool:
        return self.storage is not None and self.storage.on_gpu and is_current_stream_capturing()

    def append(self, k: torch.Tensor, v: torch.Tensor, *, followed: bool) -> None:
        """`followed` says that `graphed` is the caller, and will account for each replay."""
        if self.fresh:
            self._start(k, v)
        storage, k_signature, v_signature = self.storage, signature(k), signature(v)
        assert storage is not None
        planned = self._planned
        if planned is None or planned[0] != k_signature or planned[1] != v_signature:
            plan = tokens.plan_append(storage.format, k_signature, v_signature)
            planned = self._planned = (k_signature, v_signature, plan)
        count, launch = planned[2]
        k_address, v_address = k.data_ptr(), v.data_ptr()
        keys, values = storage.key_bytes, storage.value_bytes
        if (k_address in keys or v_address in values or k_address in values or v_address in keys) and count:
            return self.append(staged(k), staged(v), followed=followed)

        if storage.on_gpu and is_current_stream_capturing():
            return self._capture_append(planned[2], k_address, v_address, followed)
        if self.device_leads:
            self.catch_up()
        if self.window is not None or self.length + count > storage.capacity:
            self.make_room([count])
        if launch is not None:
            launch(storage.address, k_address, v_address)
        elif count:
            tokens.append_with_torch(storage, self.length, k, v)
        self.length += count
        self._last_tokens = count

    def _capture_append(self, plan: tokens.Append, k_address: int, v_address: int, followed: bool) -> None:
        assert self.storage is not None
        if plan.launch is not None:
            plan.launch(self.storage.address, k_address, v_address)
        elif plan.tokens:
            raise RuntimeError("a KVCache cannot be captured in a CUDA graph without Triton")
        self._last_tokens = plan.tokens
        if not followed:
            self.device_leads = self._captured = True

    def _start(self, k: torch.Tensor, v: torch.Tensor) -> None:
        format = tokens.format_of(signature(k), signature(v), self.dtype, self.window)
        count = tokens.plan_append(format, signature(k), signature(v)).tokens
        if self.storage is None or self.storage.format != format:
            if k.is_cuda and is_current_stream_capturing():
                raise RuntimeError("a KVCache cannot allocate under capture: append to it and reserve first")
            _check_length(count)
            asked = self.first_capacity
            self._replace(
                Storage(
                    format,
                    self._fit(asked, count) if asked >= max(count, 1) else self._grown(format, count, count),
                )
            )
        elif not self.capturing():
            self.make_room([count])
        self.fresh = False

    def adopt(self, storage: Storage, oldest: int, length: int) -> None:
        self.storage, self._evicted, self.length, self.fresh = storage, oldest, length, False

    def _replace(self, storage: Storage) -> None:
        if self._captured and self.storage is not None:
            self._retired.append(self.storage.retire())
        self.storage, self._planned = storage, None
        self.device_leads = self._captured = False

    def _fit(self, capacity: int, longest: int = 1) -> int:
        """A window needs no more than its ring, in whole granules."""
        if self.window is None:
            return capacity
        return min(round_up(capacity, RING_GRANULE), ring_slots(self.window, longest))

    def _grown(self, format: Format, length: int, longest: int) -> int:
        if length > ring_slots(self.window):  # a long append's memory is for one step: no headroom
            return self._fit(length, longest)
        return self._fit(Storage.roomy(format, length))

    def make_room(self, appends: Sequence[int]) -> None:
        """Grow for these appends, or give back what a window took for a long one."""
        storage, end = self.storage, self.length + sum(appends)
        assert storage is not None
        _check_length(end)
        longest = max(*appends, 0 if self.pinned is None else end - self.pinned + 1)
        ring = ring_slots(self.window, longest)
        if storage.capacity < min(end, ring):
            self._resize(self._grown(storage.format, end, longest), end)
        elif (
            storage.capacity > ring == ring_slots(self.window) and not self.device_leads and end > self.length
        ):
            self._resize(ring, self.length + appends[0])
        if end > storage.capacity:
            storage.invalidate_views()

    def _resize(self, capacity: int, end: int) -> None:
        assert self.storage is not None
        first = self.oldest
        if capacity < self.storage.capacity:
            first = max(first, round_up(end - capacity, SCALE_RUN))
        self.storage.resize(capacity, first, self.length)
        self._evicted = first

    def reserve(self, capacity: int) -> None:
        if self.storage is not None and self._fit(capacity) > self.storage.capacity:
            self._resize(self._fit(capacity), self.length)
        if self.fresh:
            self.first_capacity = max(self.first_capacity, capacity)

    def catch_up(self) -> None:
        assert self.storage is not None
        self.length, dropped = self.storage.fetch_length()
        self.fresh = self.fresh and not self.length
        if dropped:
            self.storage.set_length(self.length)
            raise RuntimeError(
                f"a CUDA graph appended past this KVCache's capacity of {self.capacity} tokens. Those appends were "
                f"dropped and their steps' results are wrong; {self.length} tokens remain. Reserve more first"
            )

    def ready_for(self, queries: int) -> Storage:
        """The storage, once it is known to hold all that the last `queries` tokens see."""
        if self.storage is None:
            raise RuntimeError("this KVCache is empty, so it has no shape yet: append before you attend")
        if self.capturing():
            self._captured = self._captured or active_step.get() is None
            evicted = self.window is not None and queries > max(self._last_tokens, ROLLBACK + 1)
        else:
            if self.device_leads:
                self.catch_up()
            evicted = self.window is not None and self.visible_from(queries) < self.oldest
        if evicted:
            raise RuntimeError(
                f"q has {queries} queries, and the first ones need tokens that the window has evicted: "
                "expected at most as many as the last append had"
            )
        return self.storage

    def truncate(self, length: int) -> None:
        if length > self.length:
            raise ValueError(f"length is {length}: expected at most the cache's {self.length}")
        oldest = self.oldest
        if length and oldest and length - (self.window or 0) < oldest:
            raise RuntimeError(
                f"truncating to {length} needs tokens that the window has evicted: "
                f"expected 0, or at least {oldest + (self.window or 0)}"
            )
        if self.storage is not None and length != self.length:
            self.storage.set_length(length)
            self.storage.invalidate_views()
        self.length, self._evicted = length, oldest if length else 0
        if self.pinned is not None:
            self.pinned = min(self.pinned, length)

    def reset(self) -> None:
        self.truncate(0)
        self.fresh = True

    def reorder(self, rows: Sequence[int]) -> None:
        if self.storage is None:
            raise RuntimeError("this KVCache is empty, so it has no rows to reorder: append first")
        batch = self.storage.format.batch
        for i, row in enumerate(rows):
            if not 0 <= row < batch:
                raise IndexError(f"rows[{i}] is {row}: expected 0 to {batch - 1}")
        storage = self.storage.reordered(rows, self.length)
        if storage is not self.storage:
            self._replace(storage)

    @contextlib.contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Take back an append whose result could not be allocated."""
        length, fresh, stored = self.length, self.fresh, self.storage is not None
        try:
            yield
        except BaseException:
            if self.storage is not None and self.length != length:
                self._evicted = self.oldest if length else 0
                self.storage.set_length(length)
            self.length, self.fresh = length, fresh
            if not stored:
                self.storage = self._planned = None
            raise


def _check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise ValueError(f"this append would make the cache {length} tokens long: the limit is {MAX_LENGTH}")
