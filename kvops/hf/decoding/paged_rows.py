"""A `generate` call's rows as sequences on pages, where no padding or repeated prefix is computed."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Mapping
from typing import Any

import torch

from kvops.hf.decoding.rows import Rows, RunnerRows
from kvops.hf.engine.pages import UNLIMITED, Paged
from kvops.hf.engine.passes import Passes
from kvops.hf.engine.request import Request
from kvops.hf.engine.scheduler import Scheduler
from kvops.hf.model import facts
from kvops.hf.model.internals import CACHE_KEY
from kvops.hf.model.snapshot import Snapshot
from kvops.hf.route.inputs import real_tokens
from kvops.paged import access
from kvops.paged.sequence import PagedSequence
from kvops.upload import upload


class PagedRows(RunnerRows):
    """With `drops`, finished rows leave. If the model changes, the rows go on as `dense(snapshot)`.

    A user's cache keeps the prompts as prefixes, and if it `remembers`, the answers too.
    """

    def __init__(
        self,
        paged: Paged,
        *args: Any,
        drops: bool = False,
        remembers: bool = False,
        dense: Callable[[Snapshot], Rows] | None = None,
    ) -> None:
        super().__init__(paged.runner, *args)
        self._paged, self._drops, self._dense, self._changed = paged, drops, dense, False
        self._remembers = remembers and paged.kept is not None
        self._texts: dict[int, array[int]] = {}  # by row, the tokens of those that are yet to be remembered
        self._live: dict[int, PagedSequence] = {}  # the unfinished sequences, by row
        self._live_rows: torch.Tensor | None = None  # the keys of `_live`; None until a row is dropped

    def prefill(self, ids: torch.Tensor) -> None:
        """The scheduler is used only here, to run the prompts."""
        self._mask = real_tokens(ids, self.model_kwargs)
        self._padding = (~self._mask).sum(1).tolist()
        rows = zip(ids.to("cpu", torch.int64).numpy(), self._padding, strict=True)
        prompts = [array("q", row[padding:].tobytes()) for row, padding in rows]
        requests = [Request(i, i, prompt, prompt, len(prompt)) for i, prompt in enumerate(prompts)]
        self._texts = dict(enumerate(prompts)) if self._remembers else {}
        paged, limit = self._paged, self._paged.storage.max_bytes
        prefix_bytes = 0 if paged.kept is None else paged.limit()
        access.set_budget(paged.cache, UNLIMITED if limit is None else limit, prefix_bytes=prefix_bytes)
        scheduler = Scheduler(paged.cache, UNLIMITED)  # no row can wait for another
        scheduler.max_rows, parts, order = len(requests), [], []
        self._passes = Passes(self._paged, scheduler, self.config.prefill_chunk_size)
        for request in requests:
            scheduler.add([request])
        while (plan := scheduler.plan()).requests:
            values, places, ready = self._passes.run(plan)
            parts.append(values[upload(places, values.device)])
            order += [request.index for request in ready]
        sequences = scheduler.decoding()
        self._live = {request.index: sequences[request] for request in requests}
        if paged.kept is None:
            paged.cache.forget()
        self._outputs = torch.cat(parts)[upload(order, parts[0].device).argsort()], None

    def step(self, ids: torch.Tensor) -> None:
        newest = (ids[:, -1] if self._live_rows is None else ids[:, -1][self._live_rows]).to(
            self.model.device
        )
        self._outputs = self._passes.decode(list(self._live.values()), newest)[: len(newest)], self._live_rows

    def take_logits(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        outputs, self._outputs = self._outputs, None
        return outputs

    def go_on(self, ids: torch.Tensor, newest: list[int], unfinished: list[int]) -> Rows:
        for row in list(self._texts):
            if unfinished[row]:
                self._texts[row].append(newest[row])
            else:
                self._live[row].remember(self._texts.pop(row))
        if self._changed and self._dense is not None and any(unfinished):
            return self._leave_pages(ids.shape[1], self._dense)
        if self._drops and 0 < sum(unfinished) < len(self._live):
            for row in [row for row in self._live if not unfinished[row]]:
                self._live.pop(row).free()
            self._live_rows = upload(list(self._live), self._mask.device)
        return self

    def roll_back(self) -> None:
        for sequence in self._live.values():
            sequence.truncate(sequence.length - 1)

    def follow_changes(self) -> bool:
        self._changed |= self.runner.follow_changes()
        return self._changed

    def reorder(self, sources: list[int]) -> None:
        """Row `i` goes on from row `sources[i]`. No history is copied."""
        before, unused = self._live, dict(self._live)
        self._live = {
            row: unused.pop(source) if source in unused else before[source].fork()
            for row, source in enumerate(sources)
        }
        for sequence in unused.values():
            sequence.free()

    def _leave_pages(self, width: int, dense: Callable[[Snapshot], Rows]) -> Rows:
        """No trial has shown that the model, as it is now, can be packed."""
        copy_to_dense(self._live, len(self._mask), width - 1, self.model_kwargs[CACHE_KEY])
        mask = torch.nn.functional.pad(self._mask.long(), (0, width - self._mask.shape[1]), value=1)
        inputs = self.model_kwargs
        for name in inputs.keys() - facts.without_empty_media(self.model, inputs).keys():
            del inputs[name]
        inputs["attention_mask"] = mask.to(self.model.device)
        if "position_ids" in inputs:
            positions = (mask.cumsum(1) - 1).clamp(min=0)
            inputs["position_ids"] = positions.expand(*inputs["position_ids"].shape[:-2], -1, -1)
        return dense(self.runner.snapshot)


def copy_to_dense(sequences: Mapping[int, PagedSequence], batch: int, length: int, cache: Any) -> None:
    """Fill a `kvops.hf.Cache` with `length` columns. Left padding, and rows with no sequence, get zeros."""
    for i, layer in enumerate(cache._attention_layers()):
        read = {row: sequence.read(i) for row, sequence in sequences.items()}
        sides = [x.new_zeros(batch, x.shape[1], length, x.shape[3]) for x in next(iter(read.values()))]
        for row, pair in read.items():
            for side, x in zip(sides, pair, strict=True):
                side[row, :, length - x.shape[2] :] = x[0]
        layer.update(*sides)
