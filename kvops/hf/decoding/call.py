"""What runs a `generate` call once stock has prepared it: which loop, and on which cache."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.generation.configuration_utils import GenerationConfig, GenerationMode

from kvops.formats.descriptor import MAX_LENGTH
from kvops.hf.cache import Cache, cached_length, expect_length
from kvops.hf.decoding.assistant import assisting
from kvops.hf.decoding.loop import decode
from kvops.hf.decoding.paged_rows import PagedRows
from kvops.hf.decoding.progress import Progress, is_users
from kvops.hf.decoding.rows import DenseRows, Rows
from kvops.hf.decoding.stock_loops import BeamsOnPages, OnDense
from kvops.hf.engine.drafts.setting import Setting
from kvops.hf.engine.media import Image
from kvops.hf.engine.pages import Paged, Settings, on_pages
from kvops.hf.model import internals, snapshot
from kvops.hf.model.internals import CACHE_KEY
from kvops.hf.route import obstacles, warning
from kvops.hf.route.inputs import real_tokens
from kvops.hf.route.route import Route, route_generate, why_stock_loop
from kvops.hf.runner.bindings import Dense
from kvops.hf.runner.runner import Runner
from kvops.hf.runner.twin import StockModel
from kvops.interrupts import CleanUps, finishing

# `generate` does not pass these arguments to a custom loop, so `Call` carries them.
WITHHELD = ("streamer", "assistant_model", "tokenizer", "assistant_tokenizer")


class NotOnPages(Exception):
    """A call whose images were withheld from stock cannot run on pages after all. Nothing has run."""


class Drafting(NamedTuple):
    """A call's `drafts`, and what runs its rows as an engine's requests. `Engine` is above this folder."""

    setting: Setting
    run: Callable[..., torch.Tensor]


@dataclasses.dataclass
class Call:
    """Passed to stock `generate` as `custom_generate`, which calls it with the prepared inputs."""

    model: PreTrainedModel  # `generate` passes itself too, but may be running on a twin
    cache: Cache  # the dense cache, which a call on pages leaves empty
    users_cache: bool  # whether the caller passed that cache, and so will read it
    withheld: dict[str, Any]
    settings: Settings
    drafting: Drafting | None = None
    has_callbacks: bool = False  # whether the caller passed any logits processor or stopping criterion
    images: list[list[Image]] | None = None  # each prompt's, if `generate` was given only the text
    cleanup_stack: CleanUps = dataclasses.field(default_factory=CleanUps)

    def __call__(
        self,
        caller: PreTrainedModel,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: GenerationConfig,
        inputs_tensor: torch.Tensor,
        **model_kwargs: Any,
    ) -> Any:
        model, config, streamer = self.model, generation_config, self.withheld.get("streamer")
        mode = config.get_generation_mode(self.withheld.get("assistant_model"))
        internals.check_mode(model, mode, config, self.withheld)
        if model_kwargs.get("attention_mask") is not None:
            model_kwargs["attention_mask"] = model_kwargs["attention_mask"].to(model.device)
        prepared = input_ids, logits_processor, stopping_criteria, config
        callbacks = [*logits_processor, *stopping_criteria]
        users_code = any(map(is_users, (*callbacks, streamer)))
        beams = mode in (GenerationMode.BEAM_SEARCH, GenerationMode.BEAM_SAMPLE)
        assisted = mode == GenerationMode.ASSISTED_GENERATION and self._can_assist(
            input_ids, config, model_kwargs
        )
        why_no_drafts = self.drafting and self._why_no_drafts(mode, config, callbacks)
        drafts = self.drafting is not None and not why_no_drafts
        wants_pages = drafts or self.settings.needs_pages
        # User code might change the model, and beam search cannot leave its pages midway.
        if assisted or (beams and users_code):
            why = "it has an assistant or prompt lookup" if assisted else "its beam search runs your code"
            route = Route(snapshot.of_model(model, model.device), why=why)
        elif self.users_cache or (self.settings.compile and not wants_pages):
            route = Route(snapshot.of_model(model, model.device))
        else:
            gains = wants_pages or self.settings.cache is not None or self.images is not None
            route = route_generate(model, input_ids, config, model_kwargs, self.settings.fuse, gains)
        if not route.on_pages:
            self.settings.check_without_pages(route.why)
            if self.images is not None:
                raise NotOnPages
        if self.drafting and drafts and route.on_pages:
            mask = real_tokens(input_ids, model_kwargs)
            return self.drafting.run(self, input_ids, mask, config, callbacks)
        if self.drafting and not route.snapshot.untrusted:  # of which the runner warns
            warning.warn(warning.NO_DRAFTS, why_no_drafts or "its model or its inputs cannot run on pages")

        with finishing(self.cleanup_stack.close):
            if not (beams or assisted):
                progress = Progress(*prepared, streamer)
                for _ in decode(self._rows(route, progress, model_kwargs), progress):
                    pass
                return progress.result(model_kwargs[CACHE_KEY])
            if route.on_pages:
                rows = PagedRows(self._pages(route, config), config, model_kwargs, self.images)
                return internals.search_beams(BeamsOnPages(rows), *prepared, **model_kwargs)
            forward = OnDense(self._runner(route.snapshot, config), self.cache, users_code=users_code)
            if beams:
                return internals.search_beams(forward, *prepared, **model_kwargs)
            assistant = assisting(
                self.withheld.get("assistant_model"), self.settings, self.cleanup_stack, users_code
            )
            options = self.withheld | {"assistant_model": assistant, "inputs_tensor": inputs_tensor}
            try:
                return internals.decode_assisted(forward, *prepared, **options, **model_kwargs)
            except BaseException:
                forward.drop_drafts()
                raise

    def in_steps(
        self,
        caller: PreTrainedModel,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> Iterator[None]:
        """A `custom_generate` whose result gives a token at a time, on the dense cache or on stock's own."""
        progress = Progress(input_ids, logits_processor, stopping_criteria, generation_config, None)
        with finishing(self.cleanup_stack.close):
            if why_stock_loop(self.model, generation_config, {}, self.cache):
                rows = Rows(StockModel(self.model), generation_config, model_kwargs)
            else:
                rows = self._rows(
                    Route(snapshot.of_model(self.model, self.model.device)), progress, model_kwargs
                )
            yield from decode(rows, progress)

    def _why_no_drafts(
        self, mode: GenerationMode, config: GenerationConfig, callbacks: list[Any]
    ) -> str | None:
        """Why an engine's requests could not give this call's result, as far as its options show."""
        if self.users_cache or config.return_dict_in_generate:
            return "it returns a cache"
        if self.has_callbacks:
            return "it was given a logits processor or a stopping criterion"
        return next(obstacles.in_drafting(self.model, mode, callbacks), None)

    def _can_assist(self, input_ids: torch.Tensor, config: GenerationConfig, inputs: dict[str, Any]) -> bool:
        """The assisted loop treats `input_ids` as the whole text, so they must include any cached tokens."""
        if not cached_length(self.cache):
            return True
        return (
            inputs.get("inputs_embeds") is None and internals.mask_width(config, inputs) == input_ids.shape[1]
        )

    def _rows(self, route: Route, progress: Progress, inputs: dict[str, Any]) -> Rows:
        """The rows that the greedy and sampling loop decodes."""

        def dense(model_snapshot: snapshot.Snapshot) -> Rows:
            runner = self._runner(model_snapshot, progress.config)
            return DenseRows(runner, progress.config, inputs, self.users_cache, progress.users_streamer)

        if not route.on_pages:
            return dense(route.snapshot)
        return PagedRows(
            self._pages(route, progress.config), progress.config, inputs, self.images, progress, dense
        )

    def _pages(self, route: Route, config: GenerationConfig) -> Paged:
        settings = self.settings._replace(prefill_chunk_size=config.prefill_chunk_size)
        return on_pages(self.model, route, settings, self.cleanup_stack)

    def _runner(self, model_snapshot: snapshot.Snapshot, config: GenerationConfig) -> Runner:
        """A runner on the dense cache. The cache learns the call's `max_length`, to grow less often."""
        self.cleanup_stack.at_close(expect_length, self.cache, 0)
        expect_length(self.cache, config.max_length or MAX_LENGTH)
        binding = Dense(self.model, self.cache, self.cleanup_stack, always_padded=self.settings.compile)
        return self.settings.open_runner(self.model, binding, model_snapshot, self.cleanup_stack)
