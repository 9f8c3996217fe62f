"""Sampling and scoring in plain torch: the back end where Triton cannot run.

Nothing here checks an argument.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kvops import splitmix


def score(logits: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For `logits` [rows, vocab] and `targets` [rows]: each target's log-probability, log-sum-exp and argmax.

    A target past the vocabulary gets -inf.
    """
    wide, vocab = logits.float(), logits.shape[1]
    logprobs = wide.log_softmax(1).gather(1, targets.clamp(max=vocab - 1)[:, None])[:, 0]
    return logprobs.masked_fill(targets >= vocab, -math.inf), wide.logsumexp(1), wide.argmax(1).int()


def exponential(keys: np.ndarray[Any, Any], vocab: int, device: torch.device) -> torch.Tensor:
    """Exp(1) noise, [keys, vocab], hashed from uint64 `keys`. The argmax of `weights / noise` is a sample."""
    bits = splitmix.nth(keys[:, None], range(vocab)) >> 33
    u = ((torch.from_numpy(bits.astype("float32")).to(device) + 0.5) * 2**-31).clamp(max=1 - 2**-24)
    return -(-u).log1p()  # the tokens that win have a small u, where floats are most precise


def penalize(
    scores: torch.Tensor,
    seen: Sequence[int],
    generated: int,
    banned: Sequence[int],
    repetition: float,
    presence: float,
    frequency: float,
) -> torch.Tensor:
    """One row of scores, [vocab], after the penalties and with -inf for `banned` tokens.

    All `seen` tokens get the repetition penalty. The last `generated` of them also get the presence and
    frequency penalties.
    """

    def counts(tokens: Sequence[int]) -> torch.Tensor:
        found = np.bincount(np.array(tokens, np.int64), minlength=len(scores))[: len(scores)]
        return torch.from_numpy(found).to(scores.device)

    repeated = torch.where(scores < 0, scores * repetition, scores / repetition)
    times = counts(seen[len(seen) - generated :])
    scores = torch.where(counts(seen) > 0, repeated, scores) - presence * (times > 0) - frequency * times
    return scores.masked_fill(counts(banned) > 0, -math.inf)


def sample(
    logits: torch.Tensor,
    keys: np.ndarray[Any, Any],
    greedy: bool,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Draws from each row of `logits` [rows, vocab], after temperature, top-k, top-p and min-p.

    `keys` [rows] seed the noise. Returns the tokens, and their log-probabilities after the filters.
    """
    scores = logits.float().clamp(max=torch.finfo(torch.float32).max)
    x = (scores - scores.amax(1, keepdim=True)) * min(1 / temperature, 1e38)
    if 0 < top_k < x.shape[1]:
        x = x.masked_fill(scores < scores.topk(top_k).values[:, -1:], -math.inf)
    if top_p < 1:
        ranked = x.sort(descending=True).values
        last = (ranked.softmax(1).cumsum(1)[:, :-1] < top_p).sum(1, keepdim=True)
        x = x.masked_fill(x < ranked.gather(1, last), -math.inf)
    if min_p > 0:
        x = x.masked_fill(x < math.log(min_p), -math.inf)
    tokens = (scores if greedy else x.exp() / exponential(keys, x.shape[1], x.device)).argmax(1)
    return tokens, x.log_softmax(1).gather(1, tokens[:, None])[:, 0]
