"""What runs a call once stock `generate` has prepared it: which loop, and on which cache."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

import torch
from transformers.generation.configuration_utils import GenerationMode

from kvops.hf.cache import Cache
from kvops.hf.decoding.assistant import assisting
from kvops.hf.decoding.loop import decode
from kvops.hf.decoding.paged_loop import decode_on_pages
from kvops.hf.decoding.paged_rows import PagedRows, rows_on_pages
from kvops.hf.decoding.progress import Progress, is_users
from kvops.hf.decoding.stock_loops import BeamsOnPages, OnDense
from kvops.hf.model import internals, snapshot
from kvops.hf.runner.bindings import Dense
from kvops.hf.runner.runner import Runner
from kvops.interrupts import CleanUps, cleaning_up

# `generate` does not pass these arguments to a custom loop, so `Call` carries them.
WITHHELD = ("streamer", "assistant_model", "tokenizer", "assistant_tokenizer")


@dataclasses.dataclass
class Call:
    """Passed to stock `generate` as `custom_generate`, which calls it with the prepared inputs."""

    cache: Cache
    users_cache: bool
    withheld: dict[str, Any]
    kv_dtype: torch.dtype | None
    compile: bool
    fuse: bool

    def __call__(
        self,
        model: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        inputs_tensor: torch.Tensor,
        **model_kwargs: Any,
    ) -> Any:
        mode = generation_config.get_generation_mode(self.withheld.get("assistant_model"))
        internals.check_mode(model, mode, generation_config, self.withheld)
        if model_kwargs.get("attention_mask") is not None:
            model_kwargs["attention_mask"] = model_kwargs["attention_mask"].to(model.device)
        self._snapshot = snapshot.of_model(model, model.device)
        prepared = input_ids, logits_processor, stopping_criteria, generation_config
        callbacks = (*logits_processor, *stopping_criteria, self.withheld.get("streamer"))
        users_code = any(map(is_users, callbacks))
        if mode in (GenerationMode.BEAM_SEARCH, GenerationMode.BEAM_SAMPLE):
            return self._search_beams(model, prepared, model_kwargs, users_code)
        assisted = mode == GenerationMode.ASSISTED_GENERATION
        if assisted and self._can_draft(input_ids, generation_config, model_kwargs):
            draft_model = self.withheld.get("assistant_model")
            with cleaning_up() as until:
                forward = OnDense(self._runner(model, until), self.cache, users_code=users_code)
                assistant = assisting(draft_model, until, fuse=self.fuse, users_code=users_code)
                options = self.withheld | {"assistant_model": assistant, "inputs_tensor": inputs_tensor}
                try:
                    return internals.decode_assisted(forward, *prepared, **options, **model_kwargs)
                except BaseException:
                    forward.drop_drafts()
                    raise

        progress = Progress(*prepared, self.withheld.get("streamer"))
        with self._rows(model, input_ids, generation_config, model_kwargs) as rows:
            if rows is not None and decode_on_pages(rows, progress, model_kwargs):
                return progress.result(None)
            self._snapshot = self._snapshot if rows is None else rows.runner.snapshot
        with cleaning_up() as until:
            return decode(self._runner(model, until), progress, model_kwargs, users_cache=self.users_cache)

    def _search_beams(self, model: Any, prepared: Any, model_kwargs: dict[str, Any], users_code: bool) -> Any:
        input_ids, *_, config = prepared
        # User code might change the model, and beam search cannot move from pages to a rectangle midway.
        if not users_code:
            with self._rows(model, input_ids, config, model_kwargs) as rows:
                if rows is not None:
                    return internals.search_beams(BeamsOnPages(rows), *prepared, **model_kwargs)
        with cleaning_up() as until:
            forward = OnDense(self._runner(model, until), self.cache, users_code=users_code)
            return internals.search_beams(forward, *prepared, **model_kwargs)

    def _can_draft(self, input_ids: torch.Tensor, config: Any, model_kwargs: dict[str, Any]) -> bool:
        """The assisted loop treats `input_ids` as the whole text, so they must include any cached tokens."""
        if not self.cache._length():
            return True
        width = internals.mask_width(config, model_kwargs)
        return model_kwargs.get("inputs_embeds") is None and width == input_ids.shape[1]

    def _rows(
        self, model: Any, input_ids: torch.Tensor, config: Any, model_kwargs: dict[str, Any]
    ) -> contextlib.AbstractContextManager[PagedRows | None]:
        if self.users_cache or self.compile:
            return contextlib.nullcontext()
        return rows_on_pages(model, self._snapshot, input_ids, config, model_kwargs, self.kv_dtype, self.fuse)

    def _runner(self, model: Any, until: CleanUps) -> Runner:
        binding = Dense(model, self.cache, until, always_padded=self.compile)
        runner = Runner(model, binding, self._snapshot, compile=self.compile, fuse=self.fuse)
        until.at_close(runner.close)
        return runner
