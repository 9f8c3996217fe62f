"""Looked-up drafts: what followed a request's last tokens in the texts that its engine has seen.

Those are its own prompt and answer, and every other request's, running or finished.
"""

from __future__ import annotations

import dataclasses
import sys
import weakref
from array import array
from collections.abc import Iterable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kvops import splitmix
from kvops.hf.engine.drafts.costs import StepCosts
from kvops.hf.engine.drafts.ngrams import CONTEXT, Array, NgramTable
from kvops.hf.engine.drafts.source import Drafted, Offer, Outcomes
from kvops.hf.engine.passes import Passes
from kvops.hf.engine.prefixes import common_length
from kvops.hf.engine.request import Request
from kvops.hf.engine.scheduler import Batch
from kvops.upload import upload

# Each depth costs the host the same for any batch, and only a small batch has room for many drafts.
DEPTH, SMALL_BATCH, SMALL_BATCH_DEPTH = 7, 4, 15
LEAST_CHANCE = 0.03
TOKEN_SECONDS = 0.5e-6  # for the host to put a token in the table
MIN_TOKENS = 16  # that an answer may put in the table at a time: enough for any round
_START = array("q", [-1]) * CONTEXT  # the context of a text's first token


@dataclasses.dataclass
class _Text:
    """A request's own array of `tokens`, and the parts of it that have yet to enter the table."""

    tokens: array[int]
    salt: int
    prompt: range
    answer_start: int


class Lookup:
    """The source of looked-up drafts."""

    def __init__(self, vocab: int) -> None:
        self._vocab, self._table = vocab, NgramTable()
        self._by_request = weakref.WeakKeyDictionary[Request, _Text]()
        self._texts: list[_Text] = []  # of the requests that were last observed
        self._salts = np.zeros(0, np.uint64)
        self._last_prompt = array("q")

    def observe(self, requests: list[Request], seconds: float) -> None:
        """Put new tokens in the table: the answers' first, also of requests that have ended since."""
        texts = [self._by_request.get(request) or self._begin(request) for request in requests]
        most = int(min(seconds / TOKEN_SECONDS, sys.maxsize))
        everyone = {id(text): text for text in (*self._texts, *texts)}.values()
        most -= self._add_answers(everyone, max(most // len(texts), MIN_TOKENS))
        for text in texts:
            if text.prompt and most > 0:
                part, text.prompt = text.prompt[:most], text.prompt[most:]
                tokens = _joined([_with_context(text.tokens, part.start, part.stop)])
                self._table.add_prompt(sliding_window_view(tokens, CONTEXT + 1))
                most -= len(part)
        self._texts, self._salts = texts, np.array([text.salt for text in texts], np.uint64)

    def offer(self, costs: StepCosts) -> Offer:
        ends = [_with_context(text.tokens, len(text.tokens), len(text.tokens)) for text in self._texts]
        contexts = _joined(ends).reshape(-1, CONTEXT)
        depth = SMALL_BATCH_DEPTH if len(contexts) <= SMALL_BATCH else DEPTH
        tokens, chances = self._table.guess(contexts, self._salts, depth, LEAST_CHANCE)
        chances *= np.minimum.accumulate(tokens < self._vocab, 1)  # a placeholder may have no embedding

        def draft(passes: Passes, batch: Batch, counts: Array) -> Drafted:
            runs = np.concatenate([contexts[:, -1:], tokens], 1)
            ids = runs[np.arange(runs.shape[1]) <= counts[:, None]]
            return Drafted(upload(ids, passes.device), ids.tolist)

        return Offer(chances, draft)

    def count(self, outcomes: Outcomes) -> None:
        """Nothing to learn: the table counts how it would have guessed every token, drafted or not."""

    def _begin(self, request: Request) -> _Text:
        """A new request's text, less what its prompt shares with the last. Similar prompts start in turn."""
        shared, self._last_prompt = common_length(request.prompt, self._last_prompt), request.prompt
        salt, length = int(splitmix.nth(1, request.index)[0]), request.prompt_len
        return self._by_request.setdefault(
            request, _Text(request.tokens, salt, range(shared, length), length)
        )

    def _add_answers(self, texts: Iterable[_Text], most: int) -> int:
        """Put up to `most` further tokens of each answer in the table. Returns how many in all."""
        runs, salts = [], []
        for text in texts:
            start, text.answer_start = text.answer_start, min(text.answer_start + most, len(text.tokens))
            if start < text.answer_start:
                runs.append(_with_context(text.tokens, start, text.answer_start))
                salts.append(text.salt)
        if not runs:
            return 0
        # A window that starts in the last CONTEXT tokens of a run would end in the next run.
        run_of = np.repeat(np.arange(len(runs)), [len(run) - CONTEXT for run in runs])
        starts = np.arange(len(run_of)) + run_of * CONTEXT
        windows = _joined(runs)[starts[:, None] + np.arange(CONTEXT + 1)]
        self._table.add_answers(windows, np.array(salts, np.uint64)[run_of])
        return len(windows)


def _with_context(tokens: array[int], start: int, stop: int) -> array[int]:
    """A copy of the tokens from `start` to `stop`, after the CONTEXT tokens that precede them."""
    return tokens[start - CONTEXT : stop] if start >= CONTEXT else _START[start:] + tokens[:stop]


def _joined(runs: list[array[int]]) -> Array:
    return np.frombuffer(b"".join(runs), np.uint64)
