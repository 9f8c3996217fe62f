"""Looked-up drafts: what followed a request's last tokens in the texts that its engine has seen.

Those are its own prompt and answer, and every other request's, running or finished.
"""

from __future__ import annotations

import dataclasses
import weakref
from array import array
from collections import deque

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kvops.hf.engine.drafts.costs import StepCosts
from kvops.hf.engine.drafts.ngrams import CONTEXT, Array, NgramTable
from kvops.hf.engine.drafts.source import Drafted, Offer
from kvops.hf.engine.passes import Passes
from kvops.hf.engine.prefixes import common_length
from kvops.hf.engine.request import Request
from kvops.hf.engine.scheduler import Batch
from kvops.upload import upload

# Each depth costs the host the same for any batch, and only a small batch has room for many drafts.
DEPTH, SMALL_BATCH, SMALL_BATCH_DEPTH = 7, 4, 15
LEAST_CHANCE = 0.04
# The host's seconds for an offer, for each of its requests, and for each token that enters the table.
OFFER_SECONDS, REQUEST_SECONDS, TOKEN_SECONDS = 100e-6, 2e-6, 0.15e-6
# Long prompts enter the table over several offers. Each takes a share of a step's time, or some tokens.
PROMPTS_SHARE, MIN_PROMPT_TOKENS = 0.1, 2048
_START = array("q", [-1]) * CONTEXT  # the context of a text's first token


@dataclasses.dataclass
class _Text:
    """A request's own array of tokens, of which the first `seen` are in the table or on their way there."""

    tokens: array[int]
    seen: int


class Lookup:
    """The source of looked-up drafts. Unless `is_eager`, it spreads the work on long prompts over steps."""

    def __init__(self, vocab: int, *, is_eager: bool) -> None:
        self._vocab, self._is_eager, self._table = vocab, is_eager, NgramTable()
        self._texts = weakref.WeakKeyDictionary[Request, _Text]()
        self._running: list[_Text] = []  # at the last offer. Some may have ended since, with further tokens
        self._prompts = deque[Array]()  # windows of prompts that wait to enter the table
        self._last_prompt = array("q")

    def offer(self, requests: list[Request], costs: StepCosts) -> Offer:
        texts = [self._texts.get(request) or self._begin(request) for request in requests]
        budget = max(int(PROMPTS_SHARE * costs.plain / TOKEN_SECONDS), MIN_PROMPT_TOKENS)
        added = self._add_prompts(2**62 if self._is_eager else budget)
        added += self._add_answers([*self._running, *texts])
        self._running = texts

        contexts = _joined([_with_context(x.tokens, len(x.tokens)) for x in texts]).reshape(-1, CONTEXT)
        depth = SMALL_BATCH_DEPTH if len(texts) <= SMALL_BATCH else DEPTH
        tokens, chances = self._table.guess(contexts, depth, LEAST_CHANCE)
        chances *= np.minimum.accumulate(tokens < self._vocab, 1)  # a placeholder may have no embedding

        def draft(passes: Passes, batch: Batch, counts: Array) -> Drafted:
            runs = np.concatenate([contexts[:, -1:], tokens], 1)
            ids = runs[np.arange(runs.shape[1]) <= counts[:, None]]
            return Drafted(upload(ids, passes.device), ids.tolist)

        spent = OFFER_SECONDS + len(texts) * REQUEST_SECONDS + added * TOKEN_SECONDS
        return Offer(chances, draft, spent_seconds=spent)

    def count(self, drafted: Array, accepted: Array) -> None:
        """Nothing to learn: the table counts how it would have guessed every token, drafted or not."""

    def _begin(self, request: Request) -> _Text:
        """Queue a new request's prompt, less what it shares with the last. Similar prompts start in turn."""
        shared, self._last_prompt = common_length(request.prompt, self._last_prompt), request.prompt
        if shared < request.prompt_len:
            tokens = _joined([_with_context(request.prompt, shared)])
            self._prompts.append(sliding_window_view(tokens, CONTEXT + 1))
        return self._texts.setdefault(request, _Text(request.tokens, request.prompt_len))

    def _add_prompts(self, most: int) -> int:
        """Put up to `most` tokens of the queued prompts in the table. Returns how many."""
        added = 0
        while self._prompts and added < most:
            windows, room = self._prompts.popleft(), most - added
            if len(windows) > room:
                self._prompts.appendleft(windows[room:])
            self._table.add(windows[:room], is_generated=False)
            added += len(windows[:room])
        return added

    def _add_answers(self, texts: list[_Text]) -> int:
        """Put the tokens that were generated since the last offer in the table. Returns how many."""
        runs = []
        for text in texts:
            if text.seen < len(text.tokens):
                runs.append(_with_context(text.tokens, text.seen))
                text.seen = len(text.tokens)
        if not runs:
            return 0
        # A window that starts in the last CONTEXT tokens of a run would end in the next run.
        new = [len(run) - CONTEXT for run in runs]
        starts = np.arange(sum(new)) + np.repeat(np.arange(len(runs)) * CONTEXT, new)
        self._table.add(_joined(runs)[starts[:, None] + np.arange(CONTEXT + 1)], is_generated=True)
        return len(starts)


def _with_context(tokens: array[int], start: int) -> array[int]:
    """A copy of the tokens from `start` on, after the CONTEXT tokens that precede them."""
    return tokens[start - CONTEXT :] if start >= CONTEXT else _START[start:] + tokens


def _joined(runs: list[array[int]]) -> Array:
    return np.frombuffer(b"".join(runs), np.uint64)
