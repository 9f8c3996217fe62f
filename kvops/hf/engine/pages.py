"""The public class `PagedCache`, and how a call gets its pages: the user's, or those kept for the model."""

import os
import weakref
from typing import Any, NamedTuple, NoReturn

import torch
from transformers import PreTrainedModel

from kvops.formats.codec import INT4
from kvops.graphs.graph import GraphCache
from kvops.hf.engine import enabled_cache, files
from kvops.hf.model import internals, ranks
from kvops.hf.model.patches import check_call, owner_of_generate
from kvops.hf.model.snapshot import Snapshot
from kvops.hf.model.types import UserModel
from kvops.hf.model.weights import Fingerprint, fingerprint
from kvops.hf.model.wrappers import inner_model
from kvops.hf.route import warning
from kvops.hf.route.packing import Shapes
from kvops.hf.route.route import Route
from kvops.hf.runner import kept
from kvops.hf.runner.bindings import Binding, Pages
from kvops.hf.runner.runner import Runner
from kvops.interrupts import CleanUps, cleaning_up
from kvops.memory.driver_memory import DEVICE_SHARE, UNLIMITED, free_bytes
from kvops.memory.host import HostMemory
from kvops.ops.checks import integer
from kvops.ops.codec import StoredType
from kvops.paged.engine_cache import EngineCache
from kvops.paged.files.archive import opened

MAX_GRAPHS = 96  # enough for every bucket of rows and of prompt tokens, with and without a model's adapters
IN_USE = "cache is in use by another call: finish or close that one first"


class PagedCache:
    """For `cache=`, in `enable` or in a call: it keeps what one call computed for later ones to start from.

    It forgets all that unless the model's weights, adapters and code are known to be the same.

    Args:
        kv_dtype: the stored type, such as `torch.int8` or "int4".
        max_bytes: the most that its pages may take.
        host_bytes: the most pinned host memory for the prefixes that the device gives up.
    """

    def __init__(
        self,
        model: UserModel,
        *,
        kv_dtype: StoredType = None,
        max_bytes: int | None = None,
        host_bytes: int = 0,
    ) -> None:
        kv_dtype = check_call(model, kv_dtype)
        self._model = weakref.ref(inner_model(owner_of_generate(model)))
        self._kv_dtype = kv_dtype
        self._max_bytes = None if max_bytes is None else integer("max_bytes", max_bytes, 0)
        host_bytes = integer("host_bytes", host_bytes, 0)
        self._host_memory = HostMemory(host_bytes, model.device) if host_bytes else None
        self._pages = EngineCache([None], torch.device("cpu"))  # a placeholder until the first call
        self._graphs = GraphCache()
        self._shapes: Shapes | None = None
        self._fingerprint: Fingerprint | None = None  # of the model that made the prefixes
        self._user: dict[str, CleanUps] = {}  # the call that has it, if one does

    @property
    def nbytes(self) -> int:
        """Bytes held for pages."""
        return self._pages.nbytes

    @property
    def used_bytes(self) -> int:
        """Bytes in the pages of requests that are running."""
        return self._pages.used_bytes

    @property
    def host_nbytes(self) -> int:
        """Bytes of the prefixes' pages that the host holds."""
        return self._pages.host_nbytes

    def forget(self) -> None:
        """Drop every remembered prefix, on the host too."""
        self._pages.forget()

    def release(self) -> None:
        """Forget, and give the memory back. Graphs stay valid."""
        self._pages.release()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all that is remembered to one file. If that fails, a file that was at `path` is as it was.

        It first forgets what the model, as it now is, did not compute.
        """
        with cleaning_up() as cleanup_stack:
            model = self._take_between_calls(cleanup_stack)
            now = files.fingerprint_to_save(model)
            if self._fingerprint is None or self._fingerprint.model != now.model:
                self.forget()
                self._fingerprint = _with_fuse(now, True)
            self._pages.save_as(path, files.describe_model(model, self._fingerprint))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Remember a file's prefixes too, as many as fit. They replace any made under other settings.

        A damaged file, or one of another model or type of cache, is a ValueError that changes nothing.
        """
        with cleaning_up() as cleanup_stack, opened(path) as archive:
            route, made_by = files.check_model(self._take_between_calls(cleanup_stack), archive)
            assert route.shapes is not None
            if chunks := (pages := self._pages_for(route.shapes)).check_file(archive):
                self._use(pages, route.shapes)
                self._note(made_by, made_by == self._fingerprint)
                pages.set_budget(
                    UNLIMITED if self._max_bytes is None else self._max_bytes, prefix_bytes=UNLIMITED
                )
                pages.add_file(archive, chunks)

    def _pages_for(self, shapes: Shapes) -> EngineCache:
        """The cache's pages if they have these `shapes`, or else new ones, as after a cast or a move."""
        if shapes == self._shapes:
            return self._pages
        pages = EngineCache(
            shapes.windows,
            shapes.device,
            self._kv_dtype,
            host_memory=self._host_memory,
            recurrent=shapes.recurrent,
            chunked=shapes.chunked,
        )
        pages.set_formats(shapes.formats)
        return pages

    def _use(self, pages: EngineCache, shapes: Shapes) -> None:
        """Replace the pages, and their graphs with them, if they are other ones."""
        if pages is not self._pages:
            self._pages.release()  # so that no copy of theirs still touches the host's memory
            self._pages, self._graphs, self._shapes = pages, GraphCache(MAX_GRAPHS), shapes

    def _note(self, made_by: Fingerprint | None, is_same: bool) -> None:
        """Record what will make the next prefixes, and unless that `is_same` as before, forget the others."""
        if not is_same:
            self.forget()
        self._fingerprint = made_by

    def _take_between_calls(self, cleanup_stack: CleanUps) -> PreTrainedModel:
        """Claim the cache, and return its model."""
        if (model := self._model()) is None:
            raise RuntimeError("the cache's model no longer exists")
        if not self._take(cleanup_stack):
            raise RuntimeError(IN_USE)
        return model

    def _take(self, cleanup_stack: CleanUps) -> bool:
        """Claim the cache for one call, unless another has it. `setdefault` does so atomically."""
        cleanup_stack.at_close(
            lambda: self._user.clear() if self._user.get("call") is cleanup_stack else None
        )
        return self._user.setdefault("call", cleanup_stack) is cleanup_stack

    def _release_if_idle(self, *, keeps_prefixes: bool = False) -> None:
        """Give the device's memory back, unless a call is using the cache. The host may keep the prefixes."""
        with cleaning_up() as cleanup_stack:
            if (self.nbytes or not keeps_prefixes) and self._take(cleanup_stack):
                (self._pages.move_to_host if keeps_prefixes else self.release)()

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

    def memory_limit(self, needed: int = 0) -> int:
        """The bytes that the pages may take, with the device as full as it is now.

        It is an estimate, but if it reaches `needed`, so many bytes can really be had.
        """
        model, max_bytes, share = self.runner.model, self.settings.max_bytes, self.settings.memory_share
        held = self.cache.nbytes
        room = held + int(share * free_bytes(model.device, int((needed - held) / share)))
        return ranks.min_over_ranks(model, room if max_bytes is None else min(max_bytes, room))

    def note_weights(self, weights: Fingerprint) -> None:
        """Record the model's fingerprint in the user's cache, which forgets prefixes made under any other."""
        if (cache := self.users_cache) is not None:
            weights = _with_fuse(weights, self.settings.fuse)
            is_same = bool(ranks.min_over_ranks(self.runner.model, weights == cache._fingerprint))
            cache._note(weights if self.runner.snapshot.complete else None, is_same)


def on_pages(model: PreTrainedModel, route: Route, settings: Settings, cleanup_stack: CleanUps) -> Paged:
    """A runner and pages for one call. After `cleanup_stack` closes, only a user's cache keeps memory."""
    assert route.shapes is not None
    cache, is_users = settings.cache, settings.cache is not None and settings.cache._take(cleanup_stack)
    if not is_users and cache is not None and not settings.cache_is_enabled:
        raise RuntimeError(IN_USE)
    if cache is None or not is_users:
        own = kept.borrow(model, cleanup_stack).pages
        if (cache := own.get(settings.kv_dtype)) is None:
            cache = own[settings.kv_dtype] = PagedCache(model, kv_dtype=settings.kv_dtype)
    cache._use(pages := cache._pages_for(route.shapes), route.shapes)
    if pages.host.memory and internals.tensor_parallel_group(model):  # ranks must keep the same prefixes
        pages.host.limit(ranks.min_over_ranks(model, pages.host.memory.usable(pages.host.capacity)))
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
