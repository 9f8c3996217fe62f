"""A `generate` call's rows as sequences on pages, where no padding or repeated prefix is computed."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel

from kvops.hf.cache import attention_layers
from kvops.hf.decoding.progress import Progress
from kvops.hf.decoding.rows import Rows, RunnerRows
from kvops.hf.engine.media import Image, PromptImages
from kvops.hf.engine.options import Options
from kvops.hf.engine.pages import Paged
from kvops.hf.engine.passes import Passes
from kvops.hf.engine.prefixes import remember_answer
from kvops.hf.engine.request import Request
from kvops.hf.engine.scheduler import Scheduler
from kvops.hf.layers.mixers import mixers_of
from kvops.hf.model import facts, internals
from kvops.hf.model.internals import CACHE_KEY
from kvops.hf.model.snapshot import Snapshot
from kvops.hf.route.inputs import real_tokens
from kvops.memory.driver_memory import UNLIMITED
from kvops.paged.engine_cache import EngineCache
from kvops.paged.sequence import PagedSequence
from kvops.upload import upload


class PagedRows(RunnerRows):
    """A `generate` call's rows on pages. A user's cache keeps their prompts as prefixes.

    Args:
        images: each prompt's, from before `generate` repeated the prompt for its samples or beams.
        progress: that of the greedy and sampling loop. Beam search has none.
        dense: makes the rows on which that loop goes on if the model changes.
    """

    def __init__(
        self,
        paged: Paged,
        config: GenerationConfig,
        model_kwargs: dict[str, Any],
        images: list[list[Image]] | None,
        progress: Progress | None = None,
        dense: Callable[[Snapshot], Rows] | None = None,
    ) -> None:
        super().__init__(paged.runner, config, model_kwargs)
        self._paged, self._images, self._dense, self._changed = paged, images, dense, False
        # Finished rows leave the batch, unless a processor of the user's might read their scores.
        self._drops = progress and progress.pads and not progress.users_processor
        # Answers become prefixes too, unless the user's code might change the model meanwhile.
        self._remembers = (
            progress and paged.users_cache and not (progress.users_scoring or progress.users_streamer)
        )
        self._live: dict[int, PagedSequence] = {}  # the unfinished sequences, by row
        self._live_rows: torch.Tensor | None = None  # the keys of `_live`; None until a row is dropped

    def prefill(self, ids: torch.Tensor) -> None:
        """Run the prompts through the engine's scheduler, which shares their prefixes."""
        self._mask = real_tokens(ids, self.model_kwargs)
        self._requests = requests = self._requests_for(ids)
        self._answering = requests if self._remembers else []  # those whose answers are yet to be cached
        paged, limit = self._paged, self._paged.settings.max_bytes
        prefix_bytes = 0 if paged.users_cache is None else paged.memory_limit()
        paged.cache.set_budget(UNLIMITED if limit is None else limit, prefix_bytes=prefix_bytes)
        scheduler = Scheduler(paged.cache, UNLIMITED)  # no row can wait for another
        scheduler.max_rows, parts, order = len(requests), [], []
        self._passes = Passes(paged, scheduler)
        for request in requests:
            scheduler.add([request])
        while (batch := scheduler.schedule()).requests:
            values, rows, ready, _ = self._passes.run(batch)
            parts.append(values[upload(rows, values.device)])
            order += [request.index for request in ready]
        sequences = scheduler.decoding()
        self._live = {request.index: sequences[request] for request in requests}
        if paged.users_cache is None:
            paged.cache.forget()
        self._outputs = torch.cat(parts)[upload(order, parts[0].device).argsort()], None

    def step(self, ids: torch.Tensor) -> None:
        newest = ids[:, -1] if self._live_rows is None else ids[:, -1][self._live_rows]
        newest = newest.to(self.model.device)
        logits = self._passes.decode(
            [self._requests[row] for row in self._live], [*self._live.values()], newest
        )
        self._outputs = logits[: len(newest)], self._live_rows
        if self._drops:
            self._passes.capture_ahead(len(newest))

    def take_logits(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        outputs, self._outputs = self._outputs, None
        return outputs

    def go_on(self, ids: torch.Tensor, newest: list[int], unfinished: list[int]) -> Rows:
        for request in self._answering:
            request.tokens.append(newest[request.index])
            if not unfinished[request.index]:
                remember_answer(self._paged.cache, request, self._live[request.index])
        self._answering = [request for request in self._answering if unfinished[request.index]]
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

    def _requests_for(self, ids: torch.Tensor) -> list[Request]:
        """A request for each row's prompt, less its padding. transformers draws, so none has options."""
        options, requests = Options(self.model, GenerationConfig(), {}), []
        for i, (prompt, images) in enumerate(prompts_of(self.model, ids, self._mask, self._images)):
            requests.append(Request(i, i, prompt, prompt, len(prompt), options))
            requests[-1].media = images
        return requests

    def _leave_pages(self, width: int, dense: Callable[[Snapshot], Rows]) -> Rows:
        """Move the rows to the dense cache, since no trial has shown that the changed model can be packed."""
        copy_to_dense(self.model, self._live, len(self._mask), width - 1, self.model_kwargs[CACHE_KEY])
        mask = torch.nn.functional.pad(self._mask.long(), (0, width - self._mask.shape[1]), value=1)
        inputs = self.model_kwargs
        for name in inputs.keys() - facts.without_empty_media(self.model, inputs).keys():
            del inputs[name]
        inputs["attention_mask"] = mask.to(self.model.device)
        if "position_ids" in inputs:
            positions = (mask.cumsum(1) - 1).clamp(min=0)
            positions += upload([[request.mrope_shift] for request in self._requests], mask.device)
            inputs["position_ids"] = positions.expand(*inputs["position_ids"].shape[:-2], -1, -1)
        return dense(self.runner.snapshot)


def prompts_of(
    model: PreTrainedModel, ids: torch.Tensor, mask: torch.Tensor, images: list[list[Image]] | None
) -> Iterator[tuple[array[int], PromptImages | None]]:
    """Each row of `ids`, [batch, tokens], less its left padding, and with its images.

    `images` are each prompt's, from before `generate` repeated the prompts for their samples or beams.
    """
    rows, last = zip(ids.to("cpu", torch.int64).numpy(), (~mask).sum(1).tolist(), strict=True), None
    for i, (row, padding) in enumerate(rows):
        prompt = array("q", row[padding:].tobytes())
        own = images[i * len(images) // len(ids)] if images else []
        if (key := (prompt, [image.key for image in own])) != last:
            media, last = PromptImages(model, prompt, own) if own else None, key
        yield prompt, media


def copy_to_dense(
    model: PreTrainedModel, sequences: Mapping[int, PagedSequence], batch: int, length: int, cache: Any
) -> None:
    """Fill a `kvops.hf.Cache` with `length` columns. Left padding, and rows with no sequence, get zeros."""
    for i, layer in enumerate(attention_layers(cache)):
        read = {row: sequence.read(i) for row, sequence in sequences.items()}
        sides = [x.new_zeros(batch, x.shape[1], length, x.shape[3]) for x in next(iter(read.values()))]
        for row, pair in read.items():
            for side, x in zip(sides, pair, strict=True):
                side[row, :, length - x.shape[2] :] = x[0]
        layer.update(*sides)
    for module, kind, place in mixers_of(model):
        inputs, *scans = (_states(sequences, batch, place + i) for i in range(kind.states))
        last_inputs = torch.nn.functional.pad(inputs.mT, (1, 0))  # transformers keeps one that is never read
        scan = [x.mT.contiguous() if kind.keys_first else x for x in scans]
        internals.set_recurrent_state(cache, module.layer_idx, length, last_inputs, *scan)


def _states(sequences: Mapping[int, PagedSequence], batch: int, place: int) -> torch.Tensor:
    """The rows' states in one recurrent layer, stacked. A row with no sequence gets zeros."""
    read = {row: EngineCache.read_state(sequence, place) for row, sequence in sequences.items()}
    zeros = torch.zeros_like(next(iter(read.values())))
    return torch.stack([read.get(row, zeros) for row in range(batch)])
