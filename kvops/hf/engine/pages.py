"""A model's pages and the graphs on them, from one call to the next."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple, NoReturn

import torch

from kvops.graphs.graph import GraphCache
from kvops.hf.engine import enabled_cache
from kvops.hf.model import ranks
from kvops.hf.model.patches import check_call, owner_of_generate
from kvops.hf.model.weights import fingerprint
from kvops.hf.model.wrappers import inner_model
from kvops.hf.route.packing import Shapes
from kvops.hf.route.route import Route
from kvops.hf.runner import kept
from kvops.hf.runner.bindings import Pages
from kvops.hf.runner.runner import Runner
from kvops.interrupts import CleanUps, cleaning_up
from kvops.ops.checks import integer
from kvops.paged.engine_cache import EngineCache

MAX_GRAPHS = 96  # enough for every bucket of rows and of prompt tokens, with and without a model's adapters
DEVICE_SHARE = 0.85  # the share of free memory that pages may take; the rest is for activations
UNLIMITED = 2**62


class PagedCache:
    """For `cache=`, in `enable` or in a call: it keeps what one call computed for later ones to start from.

    It forgets all that unless the model's weights, adapters and code are known to be the same.

    Args:
        kv_dtype: the stored type, such as `torch.int8`.
        max_bytes: the most that its pages may take.
    """

    def __init__(
        self, model: Any, *, kv_dtype: torch.dtype | None = None, max_bytes: int | None = None
    ) -> None:
        check_call(model, kv_dtype)
        self._model = weakref.ref(inner_model(owner_of_generate(model)))
        self._kv_dtype = kv_dtype
        self._max_bytes = None if max_bytes is None else integer("max_bytes", max_bytes, 0)
        self._pages = EngineCache([None], torch.device("cpu"))  # a placeholder until the first call
        self._graphs = GraphCache()
        self._shapes: Shapes | None = None
        self._fingerprint: Any = None  # of the model that made the prefixes
        self._user: dict[str, CleanUps] = {}  # the call that has it, if one does

    @property
    def nbytes(self) -> int:
        """Bytes held for pages."""
        return self._pages.nbytes

    @property
    def used_bytes(self) -> int:
        """Bytes in the pages of requests that are running."""
        return self._pages.used_bytes

    def forget(self) -> None:
        """Drop every remembered prefix."""
        self._pages.forget()

    def release(self) -> None:
        """Forget, and give the memory back. Graphs stay valid."""
        self._pages.release()

    def _take(self, cleanup_stack: CleanUps) -> bool:
        """For one call, unless another has it. `setdefault` claims it and notes for whom in one move."""
        cleanup_stack.at_close(
            lambda: self._user.clear() if self._user.get("call") is cleanup_stack else None
        )
        return self._user.setdefault("call", cleanup_stack) is cleanup_stack

    def _release_if_idle(self) -> None:
        with cleaning_up() as cleanup_stack:
            if self.nbytes and self._take(cleanup_stack):
                self.release()

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError("a PagedCache cannot be pickled or copied")


class Storage(NamedTuple):
    """A call's arguments about its cache."""

    cache: PagedCache | None
    kv_dtype: torch.dtype | None
    max_bytes: int | None
    share: float = DEVICE_SHARE  # of the device's free memory, which the pages may take at most
    by_default: bool = False  # `cache` is the one given to `enable`, so a call can do without it

    def release_if_idle(self) -> None:
        if self.cache is not None:
            self.cache._release_if_idle()


def storage_for(
    model: Any, cache: Any, kv_dtype: torch.dtype | None, max_bytes: int | None, share: float = DEVICE_SHARE
) -> Storage:
    default = enabled_cache.of(model) if cache is None and max_bytes is None else None
    if default is not None and kv_dtype == default._kv_dtype:
        return Storage(default, kv_dtype, default._max_bytes, share, by_default=True)
    if cache is None:
        limit = None if max_bytes is None else integer("max_bytes", max_bytes, 0)
        return Storage(None, kv_dtype, limit, share)
    if not isinstance(cache, PagedCache):
        raise TypeError(f"cache is a {type(cache).__name__}: expected a kvops.hf.PagedCache(model)")
    if cache._model() is not model:
        raise ValueError("cache was made for another model")
    for name, given, own in (
        ("kv_dtype", kv_dtype, cache._kv_dtype),
        ("max_bytes", max_bytes, cache._max_bytes),
    ):
        if given not in (None, own):
            raise ValueError(f"{name} is {given}, but the cache's is {own}")
    return Storage(cache, cache._kv_dtype, cache._max_bytes, share)


class Paged(NamedTuple):
    """A model on pages, for the length of a call."""

    runner: Runner
    cache: EngineCache
    storage: Storage
    kept: PagedCache | None  # the user's cache, whose prefixes outlive the call
    graphed: bool
    graphs_prompts: bool
    fuse: bool

    def limit(self) -> int:
        """The bytes that the pages may take, with the device as full as it is now."""
        model, storage = self.runner.model, self.storage
        room = self.cache.nbytes + int(storage.share * free_bytes(model.device))
        return ranks.least_of(model, room if storage.max_bytes is None else min(storage.max_bytes, room))

    def note_weights(self, weights: Hashable) -> None:
        """All that a user's cache remembers from now on comes from the model with this fingerprint."""
        if self.kept is not None:
            if not ranks.least_of(self.runner.model, (weights, self.fuse) == self.kept._fingerprint):
                self.kept.forget()
            self.kept._fingerprint = (weights, self.fuse) if self.runner.snapshot.complete else None


def on_pages(
    model: Any, way: Route, storage: Storage, cleanup_stack: CleanUps, *, compile: bool, fuse: bool
) -> Paged:
    """A runner and pages for one call. At its end, only a user's cache keeps any memory."""
    assert way.shapes is not None
    cache, is_users = storage.cache, storage.cache is not None and storage.cache._take(cleanup_stack)
    if not is_users and cache is not None and not storage.by_default:
        raise RuntimeError("cache is in use by another call: finish or close that one first")
    if cache is None or not is_users:
        own = kept.borrow(model, cleanup_stack).pages
        if (cache := own.get(storage.kv_dtype)) is None:
            cache = own[storage.kv_dtype] = PagedCache(model, kv_dtype=storage.kv_dtype)
    pages = _pages_for(cache, way.shapes)
    compile &= not way.shapes.recurrent  # Dynamo cannot follow a launch on the slots
    runner = way.runner(model, Pages(model, pages, cache._graphs), cleanup_stack, compile=compile, fuse=fuse)
    if not is_users:
        cleanup_stack.at_close(pages.release)
    cleanup_stack.at_close(pages.empty_sequences)
    # A scan's launches depend on its prompts' lengths, and 8 bits are widened only outside a graph.
    graphs_prompts = not (way.shapes.recurrent or storage.kv_dtype or compile)
    result = Paged(
        runner, pages, storage, cache if is_users else None, way.step == "graph", graphs_prompts, fuse
    )
    if is_users:
        result.note_weights(fingerprint(way.snapshot, model.device))
    return result


def _pages_for(cache: PagedCache, shapes: Shapes) -> EngineCache:
    """The cache's pages, replaced along with their graphs if `shapes` changed, as after a cast or a move."""
    if cache._shapes != shapes:
        pages = EngineCache(
            shapes.windows, shapes.device, cache._kv_dtype, recurrent=shapes.recurrent, chunked=shapes.chunked
        )
        pages.set_formats(shapes.formats)
        cache._pages, cache._graphs, cache._shapes = pages, GraphCache(MAX_GRAPHS), shapes
    return cache._pages


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return UNLIMITED
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle
