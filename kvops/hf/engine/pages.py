"""The public class `PagedCache`, and how a call gets its pages: the user's, or those kept for the model."""

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple, NoReturn

import torch
from transformers import PreTrainedModel

from kvops.devices import DEVICE_SHARE, UNLIMITED, free_bytes
from kvops.formats.codec import INT4
from kvops.graphs.graph import GraphCache
from kvops.hf.engine import enabled_cache
from kvops.hf.model import ranks
from kvops.hf.model.patches import check_call, owner_of_generate
from kvops.hf.model.snapshot import Snapshot
from kvops.hf.model.types import UserModel
from kvops.hf.model.weights import fingerprint
from kvops.hf.model.wrappers import inner_model
from kvops.hf.route import warning
from kvops.hf.route.packing import Shapes
from kvops.hf.route.route import Route
from kvops.hf.runner import kept
from kvops.hf.runner.bindings import Binding, Pages
from kvops.hf.runner.runner import Runner
from kvops.interrupts import CleanUps, cleaning_up
from kvops.ops.checks import integer
from kvops.ops.codec import StoredType
from kvops.paged.engine_cache import EngineCache

MAX_GRAPHS = 96  # enough for every bucket of rows and of prompt tokens, with and without a model's adapters
IN_USE = "cache is in use by another call: finish or close that one first"


class PagedCache:
    """For `cache=`, in `enable` or in a call: it keeps what one call computed for later ones to start from.

    It forgets all that unless the model's weights, adapters and code are known to be the same.

    Args:
        kv_dtype: the stored type, such as `torch.int8` or "int4".
        max_bytes: the most that its pages may take.
    """

    def __init__(
        self, model: UserModel, *, kv_dtype: StoredType = None, max_bytes: int | None = None
    ) -> None:
        kv_dtype = check_call(model, kv_dtype)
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
        """Claim the cache for one call, unless another has it. `setdefault` does so atomically."""
        cleanup_stack.at_close(
            lambda: self._user.clear() if self._user.get("call") is cleanup_stack else None
        )
        return self._user.setdefault("call", cleanup_stack) is cleanup_stack

    def _release_if_idle(self) -> None:
        """Give the memory back, unless a call is using the cache."""
        with cleaning_up() as cleanup_stack:
            if self.nbytes and self._take(cleanup_stack):
                self.release()

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError("a PagedCache cannot be pickled or copied")


class Settings(NamedTuple):
    """A call's arguments about where and how the model runs, as opposed to which tokens it draws."""

    cache: PagedCache | None
    kv_dtype: torch.dtype | None
    max_bytes: int | None
    compile: bool
    fuse: bool
    cache_is_enabled: bool = False  # `cache` is the one given to `enable`, so a call can do without it
    memory_share: float = DEVICE_SHARE
    prefill_chunk_size: int | None = None

    @property
    def needs_pages(self) -> bool:
        return self.kv_dtype == INT4

    def check_without_pages(self, why: str | None) -> None:
        """Raise if a call that cannot run on pages, for the reason `why`, could not honour these settings."""
        if self.needs_pages:
            raise ValueError(
                f"kv_dtype is int4, which only pages hold, and this call cannot run on pages, since {why}. "
                "int8 and float8_e4m3fn need no pages"
            )

    def release_if_idle(self) -> None:
        if self.cache is not None:
            self.cache._release_if_idle()

    def open_runner(
        self, model: PreTrainedModel, binding: Binding, model_snapshot: Snapshot, cleanup_stack: CleanUps
    ) -> Runner:
        runner = Runner(
            model, binding, model_snapshot, warning.of_runner, compile=self.compile, fuse=self.fuse
        )
        cleanup_stack.at_close(runner.close)
        return runner


def settings_for(
    model: PreTrainedModel,
    cache: Any,
    kv_dtype: torch.dtype | None,
    max_bytes: int | None,
    compile: bool,
    fuse: bool,
) -> Settings:
    """A call's checked settings. With no `cache` or `max_bytes`, it uses the cache given to `enable`."""
    enabled = enabled_cache.of(model) if cache is None and max_bytes is None else None
    if enabled is not None and kv_dtype == enabled._kv_dtype:
        return Settings(enabled, kv_dtype, enabled._max_bytes, compile, fuse, cache_is_enabled=True)
    if cache is None:
        limit = None if max_bytes is None else integer("max_bytes", max_bytes, 0)
        return Settings(None, kv_dtype, limit, compile, fuse)
    if not isinstance(cache, PagedCache):
        raise TypeError(f"cache is a {type(cache).__name__}: expected a kvops.hf.PagedCache(model)")
    if cache._model() is not model:
        raise ValueError("cache was made for another model")
    if kv_dtype not in (None, cache._kv_dtype):
        raise ValueError(f"kv_dtype is {kv_dtype}, but the cache's is {cache._kv_dtype}")
    if max_bytes not in (None, cache._max_bytes):
        raise ValueError(f"max_bytes is {max_bytes}, but the cache's is {cache._max_bytes}")
    return Settings(cache, cache._kv_dtype, cache._max_bytes, compile, fuse)


class Paged(NamedTuple):
    """A model on pages, for the length of a call."""

    runner: Runner
    cache: EngineCache
    shapes: Shapes
    settings: Settings
    users_cache: PagedCache | None  # if the pages are the user's, whose prefixes outlive the call

    def memory_limit(self) -> int:
        """The bytes that the pages may take, with the device as full as it is now."""
        model, max_bytes = self.runner.model, self.settings.max_bytes
        room = self.cache.nbytes + int(self.settings.memory_share * free_bytes(model.device))
        return ranks.min_over_ranks(model, room if max_bytes is None else min(max_bytes, room))

    def note_weights(self, weights: Hashable) -> None:
        """Record the model's fingerprint in the user's cache, which forgets prefixes made under any other."""
        if (cache := self.users_cache) is not None:
            if not ranks.min_over_ranks(
                self.runner.model, (weights, self.settings.fuse) == cache._fingerprint
            ):
                cache.forget()
            cache._fingerprint = (weights, self.settings.fuse) if self.runner.snapshot.complete else None


def on_pages(model: PreTrainedModel, route: Route, settings: Settings, cleanup_stack: CleanUps) -> Paged:
    """A runner and pages for one call. After `cleanup_stack` closes, only a user's cache keeps memory."""
    assert route.shapes is not None
    cache, is_users = settings.cache, settings.cache is not None and settings.cache._take(cleanup_stack)
    if not is_users and cache is not None and not settings.cache_is_enabled:
        raise RuntimeError("cache is in use by another call: finish or close that one first")
    if cache is None or not is_users:
        own = kept.borrow(model, cleanup_stack).pages
        if (cache := own.get(settings.kv_dtype)) is None:
            cache = own[settings.kv_dtype] = PagedCache(model, kv_dtype=settings.kv_dtype)
    pages = _pages_for(cache, route.shapes)
    if route.shapes.recurrent:  # Dynamo cannot follow a launch on recurrent state
        settings = settings._replace(compile=False)
    runner = settings.open_runner(model, Pages(model, pages, cache._graphs), route.snapshot, cleanup_stack)
    if not is_users:
        cleanup_stack.at_close(pages.release)
    cleanup_stack.at_close(pages.empty_sequences)
    paged = Paged(runner, pages, route.shapes, settings, cache if is_users else None)
    if is_users:
        paged.note_weights(fingerprint(route.snapshot, model.device))
    return paged


def _with_fuse(weights: Fingerprint, fuse: bool) -> Fingerprint:
    return weights._replace(settings=weights.settings | {"fuse": bool(fuse)})
