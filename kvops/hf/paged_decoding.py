"""`generate`'s loop on pages, where no padding, repeated prefix or finished row is computed.

It serves the calls in which nothing could tell: the cache is not handed back, and no one else's code is in
the model.
"""

from __future__ import annotations

import math
from array import array
from typing import Any

import torch

from kvops.hf import evidence, internals, packing, snapshot
from kvops.hf.batch.passes import Passes
from kvops.hf.batch.samples import Sample
from kvops.hf.batch.scheduler import Scheduler
from kvops.hf.cache import Layer
from kvops.hf.fallback import Unsupported
from kvops.hf.internals import CACHE_KEY
from kvops.hf.paged_cache import Paged, Storage, on_pages
from kvops.hf.progress import Progress
from kvops.memory.upload import upload
from kvops.paged.sequence import PagedSequence
from kvops.pages import PAGE_SIZE
from kvops.torch_internals import hooks_of

_PLAIN_INPUTS = {CACHE_KEY, "attention_mask", "position_ids", "use_cache", "logits_to_keep"}


def decode_on_pages(
    model: Any, progress: Progress, model_kwargs: dict[str, Any], kv_dtype: torch.dtype | None, fuse: bool
) -> bool:
    """Whether it has finished the call. If not, `model_kwargs` are ready for the rectangle's loop."""
    mask = _mask_if_worthwhile(model, progress, model_kwargs)
    if mask is None or not all(internals.is_inert(hook) for x in model.modules() for hook in hooks_of(x)):
        return False
    seen = snapshot.of_model(model, model.device)
    try:
        packed = packing.examine(model, fuse=fuse, seen=seen) if seen.stock else None
    except Unsupported:
        packed = None
    if packed is None:
        return False
    storage = Storage(None, kv_dtype, None)
    with on_pages(model, packed, storage, compile=False, fuse=fuse, leave_room=False) as paged:
        rows = _Rows(paged, progress, mask)
        if rows.decode():
            return True
        rows.move_to(model_kwargs[CACHE_KEY])
    mask = torch.nn.functional.pad(mask.long(), (0, progress.input_ids.shape[1] - mask.shape[1]), value=1)
    model_kwargs["attention_mask"] = mask
    if "position_ids" in model_kwargs:
        model_kwargs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    return False


def _mask_if_worthwhile(model: Any, progress: Progress, model_kwargs: dict[str, Any]) -> torch.Tensor | None:
    """Of plain prompts with left padding, or of which some begin alike."""
    ids, given = progress.input_ids, {name: x for name, x in model_kwargs.items() if x is not None}
    if (
        len(ids) < 2
        or not ids.shape[1]
        or progress.config.return_dict_in_generate
        or given.keys() - _PLAIN_INPUTS
    ):
        return None
    real = given.get("attention_mask", torch.ones_like(ids)).to(ids.device).bool()
    if real.shape != ids.shape or progress.max_length > (evidence.position_limit(model) or math.inf):
        return None
    padded, starts = not real.all(), ids[:, :PAGE_SIZE].tolist()
    if not padded and len(set(map(tuple, starts))) == len(ids):
        return None
    positions = real.cumsum(1) - 1
    given_positions = given.get("position_ids", positions).to(ids.device)
    if (
        given_positions.shape not in (ids.shape, (1, ids.shape[1]))
        or ((given_positions != positions) & real).any()
    ):
        return None
    in_vocabulary = (ids >= 0) & (ids < evidence.vocabulary_size(model))
    plain = real[:, -1].all() & (real[:, 1:] >= real[:, :-1]).all() & in_vocabulary.all()
    return real if plain else None


class _Rows:
    def __init__(self, paged: Paged, progress: Progress, mask: torch.Tensor) -> None:
        self._runner, self._progress = paged.runner, progress
        self._padding = (~mask).sum(1).tolist()
        ids = progress.input_ids.to("cpu", torch.int64).numpy()
        prompts = [
            array("q", row[padding:].tobytes()) for row, padding in zip(ids, self._padding, strict=True)
        ]
        self._samples = [Sample(i, i, prompt, prompt, len(prompt)) for i, prompt in enumerate(prompts)]
        groups = ([sample] for sample in self._samples)
        self._scheduler = Scheduler(paged.cache, groups, paged.max_bytes, read_ahead=math.inf)
        self._scheduler.max_rows = len(prompts)
        self._passes = Passes(paged, self._scheduler, progress.config.prefill_chunk_size)
        self._cache = paged.cache
        self._live: dict[int, PagedSequence] = {}  # by their rows
        self._rows: torch.Tensor | None = None  # the same, once some have gone

    def decode(self) -> bool:
        """False if the user's code has changed the model, which might now tell pages from a rectangle."""
        runner, progress = self._runner, self._progress
        drops = progress.pads and not progress.users_processor  # which might read a finished row's scores
        step = self._prefill(), self._rows
        while True:
            progress.extend(*step)
            changed = progress.users_scoring and runner.follow_changes()
            ahead = runner.replaying and progress.input_ids.shape[1] < progress.max_length
            if ahead:
                step = self._step()
            unfinished = progress.unfinished()
            if not any(unfinished):
                return True
            if changed or (progress.users_streamer and runner.follow_changes()):
                return False
            if drops and sum(unfinished) < len(self._live):
                for row in [row for row in self._live if not unfinished[row]]:
                    self._live.pop(row).free()
                self._rows = upload(list(self._live), progress.input_ids.device)
            if not ahead:
                step = self._step()

    def move_to(self, cache: Any) -> None:
        """All but the last column. Padding and finished rows get zeros."""
        batch, length = len(self._samples), self._progress.input_ids.shape[1] - 1
        for row, sequence in self._live.items():
            sequence.truncate(length - self._padding[row])
        for i, layer in enumerate(layer for layer in cache.layers if isinstance(layer, Layer)):
            read = {row: sequence.read(i) for row, sequence in self._live.items()}
            sides = [x.new_zeros(batch, x.shape[1], length, x.shape[3]) for x in next(iter(read.values()))]
            for row, pair in read.items():
                for side, x in zip(sides, pair, strict=True):
                    side[row, :, length - x.shape[2] :] = x[0]
            layer.update(*sides)

    def _prefill(self) -> torch.Tensor:
        """Each row's logits, [batch, vocab]. To the scheduler, samples end with their prompts."""
        scheduler, parts, order = self._scheduler, [], []
        scheduler.read()
        while (plan := scheduler.plan()).samples:
            values, rows, samples = self._passes.run(plan)
            parts.append(values[upload(rows, values.device)])
            order += [sample.index for sample in samples]
        self._live = {sample.index: scheduler.sequence_of(sample) for sample in self._samples}
        self._cache.forget()
        return torch.cat(parts)[upload(order, parts[0].device).argsort()]

    def _step(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        ids = (
            self._progress.input_ids[:, -1]
            if self._rows is None
            else self._progress.input_ids[self._rows, -1]
        )
        logits = self._passes.decode(list(self._live.values()), ids.to(self._runner.device))
        return logits[: len(ids)], self._rows
