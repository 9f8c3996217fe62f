"""Sampling as one launch. It is private to kvops, and its callers have checked the settings."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from kvops import kernels, reference
from kvops.devices import backend, hardware
from kvops.layout import Layout, Signature, power_of_two, signature
from kvops.ops.attention import DTYPES
from kvops.ops.transfer import cached_plan

TILE, LIST_TILE, WARPS = 8192, 2048, 16
LEAST_GROUPS = 64  # so that the usual values of top_k share a kernel
HUGE = 1e38  # caps the settings, so that they stay finite in fp32


class Sampling(NamedTuple):
    """The filters act in this order, as in transformers. Tokens that tie at a filter's edge all stay."""

    greedy: bool = True
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


def sample(logits: torch.Tensor, jobs: torch.Tensor, sampling: Sampling) -> tuple[torch.Tensor, torch.Tensor]:
    """A token for each job, and its log-probability after the temperature and the filters.

    `logits` are [rows, vocab]. `jobs` is int64 [jobs, 2]: a row, and the key that alone decides its noise.
    The log-probability is NaN if the row has a NaN, or nothing above -inf. The token is valid even then.
    """
    if logits.dtype not in DTYPES or logits.stride(1) != 1:
        logits = logits.float().contiguous()
    count, device = len(jobs), logits.device
    if backend(device) == "torch":
        return reference.sample(logits[jobs[:, 0]], jobs[:, 1], *sampling)
    launch = _plan(signature(logits), count, sampling)
    listed = launch.bound["C"].groups or launch.bound["C"].top_p
    shortlists = Layout.dense((count if listed else 0, logits.shape[1]), torch.int32, device).empty()
    tokens = Layout.dense((count,), torch.int64, device).empty()
    logprobs = Layout.dense((count,), torch.float32, device).empty()
    launch(tokens.data_ptr(), logprobs.data_ptr(), logits.data_ptr(), jobs.data_ptr(), shortlists.data_ptr())
    return tokens, logprobs


@cached_plan
def _plan(logits_signature: Signature, count: int, sampling: Sampling) -> kernels.launch.Launch:
    logits, (greedy, temperature, top_k, top_p, min_p) = Layout(*logits_signature), sampling
    gpu, vocab = hardware(logits.device), logits.shape[1]
    tile, list_tile = (min(gpu.tile(size), power_of_two(vocab)) for size in (TILE, LIST_TILE))
    groups = max(power_of_two(min(top_k, 2 * tile)), min(LEAST_GROUPS, tile)) if 0 < top_k < vocab else 0

    def depth(share: float) -> float:
        """How far below the peak a token scores if it has that share of the peak's weight."""
        return min(-math.log(share) * temperature, HUGE) if share > 0 else math.inf

    # Tokens with less than (1 - top_p) / vocab each cannot add up to what top-p leaves out.
    settings = kernels.sample.Settings(
        min(1 / temperature, HUGE),
        min(top_k, vocab),
        float(top_p),
        depth((1 - top_p) / vocab),
        depth(min_p),
    )
    grain = math.gcd(logits.vector_grain, logits.strides[0])
    config = kernels.sample.Config(
        kernels.elements.TYPES[logits.dtype], grain, vocab, tile, list_tile, greedy, groups, top_p < 1
    )
    return kernels.launch.Launch(
        kernels.sample.sample,
        logits.device,
        count,
        row_stride=logits.strides[0],
        s=settings,
        C=config,
        CHAINED=gpu.chains_launches,
        num_warps=min(WARPS, max(tile // (4 * gpu.warp_size), 1)),
    )
