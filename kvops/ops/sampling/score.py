"""The log-probabilities of given tokens in one launch, without writing out a log-softmax.

Nothing here is public, and the callers validate the arguments.
"""

from __future__ import annotations

import math

import torch

from kvops import kernels
from kvops.devices import backend, hardware
from kvops.formats.layout import Layout, Signature, power_of_two, signature
from kvops.ops.attention.attention import DTYPES
from kvops.ops.copy.transfer import cached_plan
from kvops.ops.sampling import reference

TILE, WARPS = 4096, 16


def score(logits: torch.Tensor, jobs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For each job, the target token's log-probability, and its row's log-sum-exp and first argmax.

    `logits` is [rows, vocab]. `jobs` is contiguous int64 [count, 2]: a row, and a target token. The three
    results are [count], in fp32, fp32 and int32.
    """
    if logits.dtype not in DTYPES or logits.stride(1) != 1:
        logits = logits.float().contiguous()
    if backend(logits.device) == "torch":
        return reference.score(logits[jobs[:, 0]], jobs[:, 1])
    logprobs, logsumexps, argmaxes = (
        Layout.dense((len(jobs),), dtype, logits.device).empty()
        for dtype in (torch.float32, torch.float32, torch.int32)
    )
    _plan(signature(logits), len(jobs))(
        *[x.data_ptr() for x in (logprobs, logsumexps, argmaxes, logits, jobs)]
    )
    return logprobs, logsumexps, argmaxes


@cached_plan
def _plan(logits_signature: Signature, count: int) -> kernels.launch.Launch:
    """The scoring launch for `count` jobs, a program for each."""
    logits = Layout(*logits_signature)
    gpu, vocab = hardware(logits.device), logits.shape[1]
    tile = min(gpu.tile(TILE), power_of_two(vocab))
    return kernels.launch.Launch(
        kernels.sampling.score.score,
        logits.device,
        count,
        row_stride=logits.strides[0],
        DTYPE=kernels.elements.TYPES[logits.dtype],
        GRAIN=math.gcd(logits.vector_grain, logits.strides[0]),
        VOCAB=vocab,
        TILE=tile,
        num_warps=min(WARPS, max(tile // (8 * gpu.warp_size), 1)),
    )
