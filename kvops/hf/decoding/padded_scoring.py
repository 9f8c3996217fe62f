"""Scoring on a model that cannot be packed: whole texts of similar lengths, padded on the right."""

import contextlib
import functools
from collections.abc import Generator, Iterator
from typing import Any

import torch

from kvops.hf.decoding.padded import PaddedBackend
from kvops.hf.engine import scoring
from kvops.hf.engine.passes import PREFILL_WITH_ALL_LOGITS
from kvops.hf.layers import head
from kvops.hf.model import internals, ranks
from kvops.hf.route import trial
from kvops.hf.runner.twin import StockModel, Twins
from kvops.upload import upload


class PaddedScorer(PaddedBackend):
    """The padded backend for `Scored` requests. Code that kvops does not know gets one plain call a batch."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        plain = self._route.snapshot.untrusted or self._has_encoder or not self._can_pause()
        self._decoder_calls = {} if plain else head.decoder_calls(self._model)
        self._max_tokens = scoring.MAX_TOKENS if self._decoder_calls else PREFILL_WITH_ALL_LOGITS
        self._max_rows = 1 if self._has_encoder else self._max_rows

    def wait_for_ranks(self) -> None:
        while not ranks.all_are_done(self._model, True):
            StockModel(self._owner)(input_ids=upload([trial.some_tokens(self._model, 1)], self._model.device))

    def _text(self, request: Any) -> Any:
        return request.text()

    def _media_alike(self, a: Any, b: Any) -> bool:
        return a.media is None and b.media is None

    def _generate(self, rows: list[Any], cache: Any) -> Generator[None, None, None]:
        """Score the whole batch in its first step, a chunk of columns at a time."""
        inputs = self._inputs(rows)
        width = max(len(request.text()) for request in rows)
        columns = sorted({column for x in rows for column in range(x.prompt_len - 1, x.max_len - 1)})
        size, takers, parts = max(head.logit_rows_per_chunk(self._model) // len(rows), 1), [], []
        chunks = [columns[i : i + size] for i in range(0, len(columns), size)]
        for chunk, logits in zip(chunks, self._logits(inputs, width, chunks), strict=True):
            jobs = [
                (x, row * len(chunk) + i, x.targets[column - x.prompt_len + 1])
                for row, x in enumerate(rows)
                for i, column in enumerate(chunk)
                if x.prompt_len - 1 <= column < x.max_len - 1
            ]
            requests, places, targets = zip(*jobs, strict=True)
            takers += requests
            parts.append(
                scoring.scores_of(logits.flatten(0, 1), places, targets, rows[0].options.top_logprobs)
            )
        scoring.record(takers, parts)
        yield

    def _inputs(self, rows: list[Any]) -> dict[str, Any]:
        """The model's inputs for the rows' whole texts, each padded with its last token."""
        device, texts = self._model.device, [request.text().tolist() for request in rows]
        width = max(map(len, texts))
        ids = upload([text + text[-1:] * (width - len(text)) for text in texts], device)
        if self._has_encoder:
            return {
                "input_ids": upload([rows[0].prompt], device),
                "decoder_input_ids": ids,
                "use_cache": False,
            }
        media = {name: x.to(device) for name, x in (rows[0].media.inputs if rows[0].media else {}).items()}
        for name, x in internals.per_token(media).items():
            media[name] = internals.extend_token_types(self._model, x, width)
        return {"input_ids": ids, "use_cache": False, **media}

    def _logits(self, inputs: dict[str, Any], width: int, chunks: list[list[int]]) -> Iterator[torch.Tensor]:
        """The logits at each of the `chunks` of columns: [rows, columns, vocab]."""
        columns = [upload(chunk, self._model.device) for chunk in chunks]
        if self._decoder_calls:
            with contextlib.closing(Twins(self._model, {}, self._decoder_calls)) as twins:
                yield from head.in_chunks(functools.partial(twins.root, **inputs, return_dict=True), columns)
        else:  # a learned prompt comes before the text
            logits = StockModel(self._owner)(**inputs, return_dict=True).logits[:, -width:]
            yield from (logits[:, each.to(logits.device)] for each in columns)
