"""From logits to samples' next tokens, and whether those are their last."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch

from kvops import splitmix
from kvops.hf.engine.options import Options
from kvops.hf.engine.passes import Undelivered
from kvops.hf.engine.request import Sample
from kvops.memory.upload import Download, upload
from kvops.ops.sample import sample as draw_tokens


class Draw(NamedTuple):
    undelivered: Undelivered
    results: Download  # the tokens and their log-probabilities


class Sampler:
    """It keeps no state on the device, so a sample can leave, join or be preempted at any step."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._state = splitmix.nth(options.seed, 1)

    def draw(self, logits: torch.Tensor, rows: list[int], samples: list[Sample]) -> Draw | None:
        """Draw a token for each unfinished sample from its row of `logits`, [rows, vocab].

        The previous draw must have been delivered.
        """
        if done := {i for i, sample in enumerate(samples) if sample.done}:
            rows = [row for i, row in enumerate(rows) if i not in done]
            samples = [sample for sample in samples if not sample.done]
        if not samples:
            return None
        if (adjusted := self._adjusted(logits, rows, samples)) is not None:
            logits, rows = adjusted, list(range(len(samples)))
        streams = splitmix.nth(self._state, [sample.index for sample in samples])
        keys = splitmix.nth(streams, [sample.length for sample in samples]).view(np.int64)
        jobs = upload(np.stack([rows, keys], 1), logits.device)  # [samples, 2]: a row and a random key
        tokens, logprobs = draw_tokens(logits, jobs, self.options.sampling)
        for sample in samples:
            sample.length += 1
        return Draw(Undelivered(tokens, samples), Download(tokens, logprobs))

    def deliver(self, draw: Draw) -> list[Sample]:
        """Waits for the tokens. Returns the samples that end with them."""
        options, samples = self.options, draw.undelivered.samples
        tokens, logprobs = (x.tolist() for x in draw.results.wait())
        for sample, token, logprob in zip(samples, tokens, logprobs, strict=True):
            if math.isnan(logprob):
                raise RuntimeError(
                    f"the scores for token {sample.length - sample.start} of {sample.name} "
                    "hold a NaN, or allow no token"
                )
            sample.tokens.append(token)
            if options.return_logprobs:
                sample.logprobs.append(logprob)
            if options.record_timestamps:
                sample.times.append(time.perf_counter())
            sample.done = token in options.end_tokens or sample.length == sample.limit
        if options.stop_strings is not None:
            _stop_at_strings(options.stop_strings, samples)
        for sample in samples if options.criteria else ():
            sample.done |= bool(options.criteria(_ids(sample, draw.undelivered.tokens.device), None))
        return [sample for sample in samples if sample.done]

    def _adjusted(self, logits: torch.Tensor, rows: list[int], samples: list[Sample]) -> torch.Tensor | None:
        """[samples, vocab] after processors, penalty and minimum length, or None if none of them applies."""
        options, device = self.options, logits.device
        short = (
            [i for i, x in enumerate(samples) if x.length < options.least_length(x)]
            if options.ends_late
            else []
        )
        if not (options.by_processors or options.penalty != 1 or short):
            return None
        scores = logits[upload(rows, device)]
        if options.by_processors:
            pairs = zip(samples, scores.float(), strict=True)
            return torch.cat([self._processed(sample, row[None]) for sample, row in pairs])
        if options.penalty != 1:
            scores = _penalized(scores.float(), samples, options.penalty)
        if short and (ends := [token for token in options.end_tokens if 0 <= token < scores.shape[1]]):
            banned = np.add.outer(np.array(short) * scores.shape[1], ends)  # flat indices, [short, ends]
            scores.view(-1).index_fill_(0, upload(banned.ravel(), device), -math.inf)
        return scores

    def _processed(self, sample: Sample, scores: torch.Tensor) -> torch.Tensor:
        if sample.processors is None:
            sample.processors = self.options.processors_for(sample, scores.device)
        return sample.processors(_ids(sample, scores.device), scores)


def _ids(sample: Sample, device: torch.device) -> torch.Tensor:
    return upload(sample.tokens, device)[None]


def _penalized(scores: torch.Tensor, samples: list[Sample], penalty: float) -> torch.Tensor:
    """Apply the repetition penalty to [samples, vocab]. A repeated token is rewritten with the same value."""
    device, vocab = scores.device, scores.shape[1]
    seen = upload(np.frombuffer(b"".join(sample.tokens for sample in samples), np.int64), device)
    row = torch.repeat_interleave(
        upload([sample.length for sample in samples], device), output_size=len(seen)
    )
    # Input ids can lie beyond the output vocabulary. One spare score at the end absorbs those.
    flat = torch.nn.functional.pad(scores.view(-1), (0, 1))
    places = torch.where(seen < vocab, row * vocab + seen, len(flat) - 1)
    x = flat[places]
    flat[places] = torch.where(x < 0, x * penalty, x / penalty)
    return flat[:-1].view(scores.shape)


def _stop_at_strings(criterion: Any, samples: list[Sample]) -> None:
    """Run transformers' criterion on the host, on batches of samples whose tails have the same length."""
    tails = defaultdict(list)
    for sample in samples:
        tails[min(sample.length, criterion.maximum_token_len)].append(sample)
    for length, alike in tails.items():
        ids = torch.from_numpy(np.array([sample.tokens[-length:] for sample in alike], np.int64))
        for sample, stops in zip(alike, criterion(ids, None).tolist(), strict=True):
            sample.done |= stops
