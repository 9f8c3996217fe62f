"""Sampling a batch in one launch, with each row's own settings, for the engine's sampler.

Nothing here is public, and the callers validate the settings.
"""

from __future__ import annotations

import functools
import math
import struct
from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from kvops import kernels
from kvops.devices import backend, hardware
from kvops.formats.layout import VECTOR_BYTES, Layout, Signature, power_of_two, round_up, signature
from kvops.ops.attention.attention import DTYPES
from kvops.ops.copy.transfer import cached_plan
from kvops.ops.sampling import reference
from kvops.upload import upload

TILE, LIST_TILE, WARPS = 8192, 2048, 16
MAX_SETTING = 1e38  # caps the settings, so that they stay finite in fp32


class Sampling(NamedTuple):
    """One request's sampling parameters.

    The penalties apply first, and then temperature, top-k, top-p and min-p. Tokens that tie at a filter's
    threshold all stay.
    """

    greedy: bool = True
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    # If False, top-p samples by rejection, and the log-probability is not to be used.
    needs_logprob: bool = True


class Edit(NamedTuple):
    """The token ids whose logits are penalized or banned before one row's draw."""

    seen: array[int]  # these get the repetition penalty
    generated: int  # how many of `seen`, at the end, also get the presence and frequency penalties
    banned: array[int]


NO_EDIT = Edit(array("q"), 0, array("q"))


def sample(
    logits: torch.Tensor,
    rows: Sequence[int],
    keys: np.ndarray[Any, Any],
    samplings: Sequence[Sampling],
    edits: Sequence[Edit] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Draws a token from each of the given rows of `logits`, without a host sync.

    Args:
        logits: `[any number of rows, vocab]`.
        rows: `[draws]`, the row that each draw reads. A row may be listed more than once.
        keys: uint64 `[draws]`. A draw's random numbers depend on its key alone.
        samplings: `[draws]`, each draw's parameters.
        edits: `[draws]`, each draw's penalized and banned tokens; None if no draw has any.

    Returns:
        int64 tokens `[draws]`, and their fp32 log-probabilities `[draws]` after the penalties and filters. If
            a row has a NaN or nothing above -inf, its log-probability is NaN, even without `needs_logprob`,
            and its token is still a valid id.
    """
    if logits.dtype not in DTYPES or logits.stride(1) != 1:
        logits = logits.float().contiguous()
    (count, vocab), device = (len(rows), logits.shape[1]), logits.device
    if backend(device) == "torch":
        return _sample_with_torch(logits[list(rows)].float(), keys, samplings, edits)

    settings, filters = _job_template(tuple(samplings), vocab)
    jobs = settings.copy()
    fields = kernels.sampling.sample.Job(*jobs.T[1:])
    jobs[:, :2], fields.row[:] = keys.view(np.int32).reshape(count, 2), rows
    token_lists = None
    if edits is not None:
        sizes = np.array([(len(seen), generated, len(banned)) for seen, generated, banned in edits]).T
        fields.seen[:], fields.generated[:], fields.banned[:] = sizes
        fields.start[1:] = (fields.seen + fields.banned).cumsum()[:-1]
        joined = b"".join([part for edit in edits for part in (edit.seen, edit.banned)])
        token_lists = upload(np.frombuffer(joined, np.int64), device, torch.int32)

    launch = _plan(signature(logits), count, filters, edits is not None)
    padded = launch.bound["C"].padded_vocab
    shortlists = Layout.dense((count * filters, padded), torch.int32, device).empty()
    scores = Layout.dense((count * (edits is not None), padded), torch.float32, device).empty()
    tokens = Layout.dense((count,), torch.int64, device).empty()
    logprobs = Layout.dense((count,), torch.float32, device).empty()
    tensors = tokens, logprobs, logits, upload(jobs, device, torch.int32), shortlists, scores, token_lists
    launch(*[0 if x is None else x.data_ptr() for x in tensors])
    return tokens, logprobs


@functools.lru_cache(maxsize=8)
def _job_template(samplings: tuple[Sampling, ...], vocab: int) -> tuple[np.ndarray[Any, Any], bool]:
    """The kernel's jobs, int32 [draws, JOB_WORDS], with only the sampling parameters filled in.

    It is cached, since the parameters seldom change from step to step. Also returns whether any draw uses
    top-k or top-p.
    """
    records = np.frombuffer(b"".join([_pack_settings(each, vocab) for each in samplings]), np.int32)
    jobs = np.zeros((len(samplings), kernels.sampling.sample.JOB_WORDS.value), np.int32)
    jobs[:, -len(records) // len(jobs) :] = records.reshape(len(jobs), -1)
    fields = kernels.sampling.sample.Job(*jobs.T[1:])  # the key takes two words
    return jobs, bool(fields.top_k.any() or (fields.top_p.view(np.float32) < 1).any())


@functools.lru_cache(maxsize=4096)
def _pack_settings(sampling: Sampling, vocab: int) -> bytes:
    """One draw's parameters as bytes: the fields of the kernel's `Job` from `mode` to the last."""

    def depth(share: float) -> float:
        """How far below the highest logit a token lies whose probability is `share` times the highest."""
        return min(-math.log(share) * sampling.temperature, MAX_SETTING) if share > 0 else math.inf

    draw_mode = (
        kernels.sampling.sample.DRAW_WITH_LOGPROB if sampling.needs_logprob else kernels.sampling.sample.DRAW
    )
    mode = kernels.sampling.sample.GREEDY if sampling.greedy else draw_mode
    penalties = (
        max(min(x, MAX_SETTING), -MAX_SETTING)
        for x in (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)
    )
    # A token with less than (1 - top_p) / vocab of the highest probability is never in the nucleus: all such
    # tokens together hold less than top-p leaves out.
    depths = depth((1 - sampling.top_p) / vocab), depth(sampling.min_p)
    top_k = sampling.top_k if sampling.top_k < vocab else 0
    return struct.pack(
        "2i7f",
        mode.value,
        top_k,
        sampling.top_p,
        min(1 / sampling.temperature, MAX_SETTING),
        *depths,
        *penalties,
    )


@cached_plan
def _plan(logits_signature: Signature, count: int, filters: bool, edits: bool) -> kernels.launch.Launch:
    """The sampling launch for `count` draws, with code for filters and penalties only if they are used."""
    logits = Layout(*logits_signature)
    gpu, vocab = hardware(logits.device), logits.shape[1]
    tile, list_tile = (min(gpu.tile(size), power_of_two(vocab)) for size in (TILE, LIST_TILE))
    config = kernels.sampling.sample.Config(
        dtype=kernels.elements.TYPES[logits.dtype],
        grain=math.gcd(logits.vector_grain, logits.strides[0]),
        vocab=vocab,
        padded_vocab=round_up(vocab, VECTOR_BYTES),
        tile=tile,
        list_tile=list_tile,
        filters=filters,
        edits=edits,
    )
    return kernels.launch.Launch(
        kernels.sampling.sample.sample,
        logits.device,
        count,
        row_stride=logits.strides[0],
        C=config,
        CHAINED=gpu.chains_launches,
        num_warps=min(WARPS, max(tile // (4 * gpu.warp_size), 1)),
    )


def _sample_with_torch(
    scores: torch.Tensor,
    keys: np.ndarray[Any, Any],
    samplings: Sequence[Sampling],
    edits: Sequence[Edit] | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`sample` on the torch back end. Rows with equal filters are drawn together. Overwrites `scores`."""
    rows_by_filters = defaultdict(list)
    for i, (sampling, edit) in enumerate(zip(samplings, edits or [NO_EDIT] * len(samplings), strict=True)):
        rows_by_filters[sampling[:5]].append(i)
        if edit is not NO_EDIT:
            scores[i] = reference.penalize(scores[i], *edit, *sampling[5:8])
    tokens, logprobs = scores.new_empty(len(scores), dtype=torch.int64), scores.new_empty(len(scores))
    for filters, rows in rows_by_filters.items():
        tokens[rows], logprobs[rows] = reference.sample(scores[rows], keys[rows], *filters)
    return tokens, logprobs
