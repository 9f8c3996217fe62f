"""A `generate` call's rows as sequences on pages, where no padding or repeated prefix is computed.

It is used only where the caller cannot see the difference: the cache is not returned, and the model contains
no user code.
"""

from __future__ import annotations

import contextlib
import math
from array import array
from collections.abc import Iterator
from typing import Any

import torch

from kvops.hf.engine.pages import Paged, Storage, on_pages
from kvops.hf.engine.passes import Passes
from kvops.hf.engine.request import Request
from kvops.hf.engine.scheduler import Scheduler
from kvops.hf.model import facts, internals, snapshot
from kvops.hf.model.internals import CACHE_KEY
from kvops.hf.model.unsupported import Unsupported
from kvops.hf.route import packing
from kvops.memory.upload import upload
from kvops.paged.sequence import PagedSequence
from kvops.pages import PAGE_SIZE
from kvops.torch_internals import hooks_of

_PLAIN_INPUTS = {CACHE_KEY, "attention_mask", "position_ids", "use_cache", "logits_to_keep"}


@contextlib.contextmanager
def rows_on_pages(
    model: Any,
    seen: snapshot.Snapshot,
    ids: torch.Tensor,
    config: Any,
    model_kwargs: dict[str, Any],
    kv_dtype: torch.dtype | None,
    fuse: bool,
) -> Iterator[PagedRows | None]:
    """None if the call has to keep its rectangle, or would gain nothing."""
    mask = _mask_if_worthwhile(model, ids, config, model_kwargs)
    packed = None if mask is None else _packing(model, seen, fuse)
    if mask is None or packed is None:
        yield None
        return
    storage = Storage(None, kv_dtype, None)
    with on_pages(model, packed, storage, compile=False, fuse=fuse) as paged:
        yield PagedRows(paged, ids, mask, config.prefill_chunk_size)


def _packing(model: Any, seen: snapshot.Snapshot, fuse: bool) -> packing.Packing | None:
    if not all(internals.is_inert(hook) for x in model.modules() for hook in hooks_of(x)):
        return None
    try:
        return packing.examine(model, fuse=fuse, seen=seen) if seen.stock else None
    except Unsupported:
        return None


def _mask_if_worthwhile(
    model: Any, ids: torch.Tensor, config: Any, model_kwargs: dict[str, Any]
) -> torch.Tensor | None:
    """The bool mask, [batch, tokens], if the prompts are plain, and left-padded or begin alike. Else None."""
    given = {name: x for name, x in model_kwargs.items() if x is not None}
    if len(ids) < 2 or not ids.shape[1] or config.return_dict_in_generate or given.keys() - _PLAIN_INPUTS:
        return None
    real = given.get("attention_mask", torch.ones_like(ids)).to(ids.device).bool()
    if real.shape != ids.shape:
        return None
    if (config.max_length or math.inf) > (facts.position_limit(model) or math.inf):
        return None
    padded, starts = not real.all(), ids[:, :PAGE_SIZE].tolist()
    if not padded and len(set(map(tuple, starts))) == len(ids):
        return None
    # A model that generate gives no positions may count the padding.
    positions, columns = real.cumsum(1) - 1, torch.arange(ids.shape[1], device=ids.device)[None]
    given_positions = given.get("position_ids", columns).to(ids.device)
    if (
        given_positions.shape not in (ids.shape, (1, ids.shape[1]))
        or ((given_positions != positions) & real).any()
    ):
        return None
    in_vocabulary = (ids >= 0) & (ids < facts.vocabulary_size(model))
    plain = real[:, -1].all() & (real[:, 1:] >= real[:, :-1]).all() & in_vocabulary.all()
    return real if plain else None


class PagedRows:
    """The rows of `ids` and `mask`, both [batch, tokens], each as a paged sequence without its padding."""

    def __init__(self, paged: Paged, ids: torch.Tensor, mask: torch.Tensor, chunk_size: int | None) -> None:
        self.runner, self.mask, self._cache = paged.runner, mask, paged.cache
        self._padding = (~mask).sum(1).tolist()
        rows = zip(ids.to("cpu", torch.int64).numpy(), self._padding, strict=True)
        prompts = [array("q", row[padding:].tobytes()) for row, padding in rows]
        self._samples = [Request(i, i, prompt, prompt, len(prompt)) for i, prompt in enumerate(prompts)]
        groups = ([request] for request in self._samples)
        self._scheduler = Scheduler(paged.cache, groups, paged.max_bytes, read_ahead=math.inf)
        self._scheduler.max_rows = len(prompts)
        self._passes = Passes(paged, self._scheduler, chunk_size)
        self._live: dict[int, PagedSequence] = {}  # the unfinished sequences, by row
        self.live_rows: torch.Tensor | None = None  # the keys of `_live`; None until a row is dropped

    def prefill(self) -> torch.Tensor:
        """Each row's logits, [batch, vocab]. The scheduler is used only here, to run the prompts."""
        scheduler, parts, order = self._scheduler, [], []
        scheduler.read()
        while (plan := scheduler.plan()).requests:
            values, rows, requests = self._passes.run(plan)
            parts.append(values[upload(rows, values.device)])
            order += [request.index for request in requests]
        self._live = {request.index: scheduler.sequence_of(request) for request in self._samples}
        self._cache.forget()
        return torch.cat(parts)[upload(order, parts[0].device).argsort()]

    def step(self, column: torch.Tensor) -> torch.Tensor:
        """From each row's newest token, [batch], the logits of the unfinished rows, [live rows, vocab]."""
        ids = column if self.live_rows is None else column[self.live_rows]
        return self._passes.decode(list(self._live.values()), ids.to(self.runner.device))[: len(ids)]

    def roll_back(self) -> None:
        """Undo the last `step`."""
        for sequence in self._live.values():
            sequence.truncate(sequence.length - 1)

    def keep_only(self, unfinished: list[int]) -> None:
        if sum(unfinished) < len(self._live):
            for row in [row for row in self._live if not unfinished[row]]:
                self._live.pop(row).free()
            self.live_rows = upload(list(self._live), self.mask.device)

    def reorder(self, sources: list[int]) -> None:
        """Row `i` goes on from row `sources[i]`. No history is copied."""
        before, unused = self._live, dict(self._live)
        self._live = {
            row: unused.pop(source) if source in unused else before[source].fork()
            for row, source in enumerate(sources)
        }
        for sequence in unused.values():
            sequence.free()

    def move_to(self, cache: Any, length: int) -> None:
        """Copy the first `length` columns into a `kvops.hf.Cache`. Padding and finished rows get zeros."""
        for row, sequence in self._live.items():
            sequence.truncate(length - self._padding[row])
        for i, layer in enumerate(cache._attention_layers()):
            read = {row: sequence.read(i) for row, sequence in self._live.items()}
            sides = [
                x.new_zeros(len(self.mask), x.shape[1], length, x.shape[3]) for x in next(iter(read.values()))
            ]
            for row, pair in read.items():
                for side, x in zip(sides, pair, strict=True):
                    side[row, :, length - x.shape[2] :] = x[0]
            layer.update(*sides)
