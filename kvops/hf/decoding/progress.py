"""The tokens of a `generate` call so far, extended from each step's logits as transformers would do it."""

import math
from typing import Any

import torch
from transformers import generation
from transformers.generation import GenerateDecoderOnlyOutput, PrefixConstrainedLogitsProcessor

from kvops.hf.decoding.rows import Rows
from kvops.hf.model import internals
from kvops.hf.model.origins import from_library
from kvops.interrupts import holding
from kvops.memory.virtual_memory import capture_lock
from kvops.upload import Download

# These process each row independently and alike, so they can be given only the unfinished rows.
_ROW_BY_ROW = (
    generation.TemperatureLogitsWarper,
    generation.TopKLogitsWarper,
    generation.TopPLogitsWarper,
    generation.MinPLogitsWarper,
    generation.MinLengthLogitsProcessor,
    generation.MinNewTokensLengthLogitsProcessor,
)


class Progress:
    """The state of `generate`'s loop beside the cache: the tokens, the finished rows, and any scores."""

    def __init__(
        self, input_ids: torch.Tensor, processors: Any, criteria: Any, config: Any, streamer: Any
    ) -> None:
        self.input_ids, self.config = input_ids, config
        self.max_length = criteria.max_length or math.inf
        # Which of the callbacks run the user's own code, which might read anything or change the model.
        self.users_processor = any(map(is_users, processors))
        self.users_scoring = self.users_processor or any(map(is_users, criteria))
        self.users_streamer = is_users(streamer)
        # Whether finished rows are filled with the pad token.
        self.pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self._processors, self._criteria, self._streamer = processors, criteria, streamer
        self._scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self._logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        self._unfinished = torch.ones(len(input_ids), dtype=torch.bool, device=input_ids.device)

    def extend(self, logits: torch.Tensor, rows: torch.Tensor | None = None) -> None:
        """Append a token to each row. `logits` are [batch, vocab], or only those of the unfinished `rows`."""
        ids = self.input_ids
        logits = logits.to(ids.device, torch.float32, copy=True)
        if rows is not None and not all(type(each) in _ROW_BY_ROW for each in self._processors):
            logits, rows = logits.new_zeros(len(ids), logits.shape[1]).index_copy_(0, rows, logits), None
        scores = self._processors(ids if rows is None else ids[rows], logits)
        self._scores = None if self._scores is None else (*self._scores, scores)
        self._logits = None if self._logits is None else (*self._logits, logits)
        tokens, checks = self._choose(scores, rows)
        if self.pads:
            tokens = torch.where(self._unfinished, tokens, internals.pad_token(self.config).to(ids.device))
        self.input_ids = torch.cat([ids, tokens[:, None]], -1)
        self._unfinished = self._unfinished & ~self._criteria(self.input_ids, self._scores).bool()
        self._download = Download(torch.stack([tokens, self._unfinished]), *checks)

    def wait(self) -> tuple[list[int], list[int]]:
        """Each row's newest token, and 1 if it is unfinished. It does not wait for later GPU work."""
        (self._tokens, unfinished), *checks = self._download.wait()
        if any(math.isnan(x) for each in checks for x in each.tolist()):
            raise RuntimeError(
                "a row's scores hold a NaN or an infinity, or allow no token: none can be drawn"
            )
        return self._tokens.tolist(), unfinished.tolist()

    def stream(self, rows: Rows, ahead: bool) -> bool:
        """Give the streamer the newest tokens. Returns whether it changed the model under a step `ahead`."""
        touched = False
        if self.users_streamer and ahead:
            touched = rows.call_and_watch(self._streamer.put, self._tokens.clone())
        elif self._streamer is not None:
            self._streamer.put(self._tokens.clone())
        return (self.users_streamer and rows.follow_changes()) or touched

    def result(self, cache: Any) -> Any:
        """End the stream, and return what `generate` returns."""
        if self._streamer is not None:
            self._streamer.end()
        if not self.config.return_dict_in_generate:
            return self.input_ids
        return GenerateDecoderOnlyOutput(
            sequences=self.input_ids, scores=self._scores, logits=self._logits, **{internals.CACHE_KEY: cache}
        )

    def _choose(
        self, scores: torch.Tensor, rows: torch.Tensor | None
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Draw each row's token as stock would. Also returns values that are NaN where no draw was valid."""
        batch = len(self.input_ids)
        if self.config.do_sample:
            # This is `torch.multinomial`'s race, in a third of its launches. Finished rows draw too, or the
            # others would get different numbers. torch refuses to draw while another thread captures.
            noise = holding(capture_lock, scores.new_empty(batch, scores.shape[1]).exponential_)
            weights = (scores - scores.amax(-1, keepdim=True)).exp_()
            *checks, tokens = weights.div_(noise if rows is None else noise[rows]).max(-1)
        else:
            checks, tokens = [], scores.argmax(-1)
        return tokens if rows is None else tokens.new_zeros(batch).index_copy_(0, rows, tokens), checks


def is_users(callback: Any) -> bool:
    """Whether a processor, criterion or streamer runs user code, which might change the model."""
    if callback is None or isinstance(callback, PrefixConstrainedLogitsProcessor):
        return callback is not None
    return not type(callback).__module__.startswith("transformers.") or not from_library(type(callback))
