"""What runs a call once stock `generate` has prepared it: which loop, and on which cache."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from transformers.generation.configuration_utils import GenerationConfig, GenerationMode

from kvops.formats.descriptor import MAX_LENGTH
from kvops.hf.cache import Cache, cached_length, expect_length
from kvops.hf.decoding.assistant import assisting
from kvops.hf.decoding.loop import decode
from kvops.hf.decoding.paged_rows import PagedRows
from kvops.hf.decoding.progress import Progress, is_users
from kvops.hf.decoding.rows import DenseRows, Rows
from kvops.hf.decoding.stock_loops import BeamsOnPages, OnDense
from kvops.hf.engine.media import Image
from kvops.hf.engine.pages import Paged, Storage, on_pages
from kvops.hf.model import internals
from kvops.hf.model.internals import CACHE_KEY
from kvops.hf.model.snapshot import Snapshot
from kvops.hf.route import route
from kvops.hf.route.route import Route
from kvops.hf.runner.bindings import Dense
from kvops.hf.runner.runner import Runner
from kvops.hf.runner.twin import StockModel
from kvops.interrupts import CleanUps, cleaning_up

# `generate` does not pass these arguments to a custom loop, so `Call` carries them.
WITHHELD = ("streamer", "assistant_model", "tokenizer", "assistant_tokenizer")


class NotOnPages(Exception):
    """A call whose images were withheld cannot run on pages after all. Nothing has run."""


@dataclasses.dataclass
class Call:
    """Passed to stock `generate` as `custom_generate`, which calls it with the prepared inputs."""

    model: Any  # `generate` passes itself too, but may be running on a twin
    cache: Cache
    users_cache: bool
    withheld: dict[str, Any]
    storage: Storage
    compile: bool
    fuse: bool
    images: list[list[Image]] | None = None  # each prompt's, if `generate` was given only the text

    def __call__(
        self,
        caller: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        inputs_tensor: torch.Tensor,
        **model_kwargs: Any,
    ) -> Any:
        model = self.model
        mode = generation_config.get_generation_mode(self.withheld.get("assistant_model"))
        internals.check_mode(model, mode, generation_config, self.withheld)
        if model_kwargs.get("attention_mask") is not None:
            model_kwargs["attention_mask"] = model_kwargs["attention_mask"].to(model.device)
        prepared = input_ids, logits_processor, stopping_criteria, generation_config
        callbacks = (*logits_processor, *stopping_criteria, self.withheld.get("streamer"))
        users_code = any(map(is_users, callbacks))
        beams = mode in (GenerationMode.BEAM_SEARCH, GenerationMode.BEAM_SAMPLE)
        assisted = mode == GenerationMode.ASSISTED_GENERATION
        assisted = assisted and self._can_draft(input_ids, generation_config, model_kwargs)
        # User code might change the model, and beam search cannot leave its pages midway.
        may_page = not (self.users_cache or self.compile or assisted or (beams and users_code))
        way = route.of_inputs(
            model,
            input_ids,
            generation_config,
            model_kwargs,
            may_page=may_page,
            fuse=self.fuse,
            gains=self.storage.cache is not None or self.images is not None,
        )
        if self.images is not None and way.cache != "pages":
            raise NotOnPages

        with cleaning_up() as cleanup_stack:
            if beams and way.cache == "pages":
                rows = PagedRows(
                    self._pages(model, way, cleanup_stack),
                    generation_config,
                    model_kwargs,
                    images=self.images,
                )
                return internals.search_beams(BeamsOnPages(rows), *prepared, **model_kwargs)
            if not (beams or assisted):
                progress = Progress(*prepared, self.withheld.get("streamer"))
                for _ in decode(self._rows(model, way, cleanup_stack, progress, model_kwargs), progress):
                    pass
                return progress.result(model_kwargs[CACHE_KEY])
            forward = OnDense(
                self._runner(model, way, cleanup_stack, generation_config), self.cache, users_code=users_code
            )
            if beams:
                return internals.search_beams(forward, *prepared, **model_kwargs)
            assistant = assisting(
                self.withheld.get("assistant_model"), cleanup_stack, fuse=self.fuse, users_code=users_code
            )
            options = self.withheld | {"assistant_model": assistant, "inputs_tensor": inputs_tensor}
            try:
                return internals.decode_assisted(forward, *prepared, **options, **model_kwargs)
            except BaseException:
                forward.drop_drafts()
                raise

    def in_steps(
        self,
        caller: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Iterator[None]:
        """A `custom_generate` whose result gives a token at a time, on the dense cache or on stock's own."""
        model = self.model
        progress = Progress(input_ids, logits_processor, stopping_criteria, generation_config, None)
        with cleaning_up() as cleanup_stack:
            if route.of_call(model, generation_config, {}, self.cache).cache == "stock":
                rows = Rows(StockModel(model), generation_config, model_kwargs)
            else:
                way = route.of_inputs(model, input_ids, generation_config, {}, may_page=False, fuse=self.fuse)
                rows = self._rows(model, way, cleanup_stack, progress, model_kwargs)
            yield from decode(rows, progress)

    def _can_draft(self, input_ids: torch.Tensor, config: Any, model_kwargs: dict[str, Any]) -> bool:
        """The assisted loop treats `input_ids` as the whole text, so they must include any cached tokens."""
        if not cached_length(self.cache):
            return True
        width = internals.mask_width(config, model_kwargs)
        return model_kwargs.get("inputs_embeds") is None and width == input_ids.shape[1]

    def _rows(
        self, model: Any, way: Route, cleanup_stack: CleanUps, progress: Progress, kwargs: dict[str, Any]
    ) -> Rows:
        def dense(seen: Snapshot) -> Rows:
            runner = self._runner(model, route.of_dense(seen), cleanup_stack, progress.config)
            return DenseRows(
                runner, progress.config, kwargs, shared=self.users_cache, watched=progress.users_streamer
            )

        if way.cache == "dense":
            return dense(way.snapshot)
        drops = progress.pads and not progress.users_processor  # which might read a finished row's scores
        remembers = not (progress.users_scoring or progress.users_streamer)  # which might change the model
        return PagedRows(
            self._pages(model, way, cleanup_stack),
            progress.config,
            kwargs,
            drops=drops,
            remembers=remembers,
            undoable=progress.users_streamer,
            images=self.images,
            dense=dense,
        )

    def _pages(self, model: Any, way: Route, cleanup_stack: CleanUps) -> Paged:
        return on_pages(model, way, self.storage, cleanup_stack, compile=False, fuse=self.fuse)

    def _runner(self, model: Any, way: Route, cleanup_stack: CleanUps, config: GenerationConfig) -> Runner:
        cleanup_stack.at_close(expect_length, self.cache, 0)
        expect_length(self.cache, config.max_length or MAX_LENGTH)
        binding = Dense(model, self.cache, cleanup_stack, always_padded=self.compile)
        return way.runner(model, binding, cleanup_stack, compile=self.compile, fuse=self.fuse)
