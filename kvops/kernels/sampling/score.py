"""The scoring kernel: a row's log-sum-exp, its argmax and one token's log-probability, in one pass."""

import triton
import triton.language as tl

from kvops.kernels.elements import convert, multiple, pointer
from kvops.kernels.interpreter import int64

INF = tl.constexpr(float("inf"))


@triton.jit
def score(
    logprobs,
    logsumexps,
    argmaxes,
    logits,
    jobs,
    row_stride,
    DTYPE: tl.constexpr,
    GRAIN: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
):
    """Writes each job's log-probability of its target token, and its row's log-sum-exp and first argmax.

    `jobs` is int64 [programs, 2]: a row of `logits`, and a target token. Each lane of the tile keeps its own
    online-softmax maximum and sum, and the lanes are combined at the end.
    """
    i = int64(tl.program_id(0))
    row, target = tl.load(pointer(jobs, tl.int64) + 2 * i), tl.load(pointer(jobs, tl.int64) + 2 * i + 1)
    logits = pointer(logits, DTYPE, GRAIN) + multiple(row * row_stride, GRAIN)
    best, winner, sum_exp = (
        tl.full([TILE], -INF, tl.float32),
        tl.full([TILE], 0, tl.int32),
        tl.full([TILE], 0, tl.float32),
    )
    for first in tl.range(0, VOCAB, TILE):
        token = first + tl.arange(0, TILE)
        x = convert(tl.load(logits + token, token < VOCAB, other=-INF), DTYPE, tl.float32)
        base = tl.where(x > best, x, tl.where(best == -INF, 0.0, best))
        sum_exp = sum_exp * tl.exp(best - base) + tl.exp(x - base)
        best, winner = tl.where(x > best, x, best), tl.where(x > best, token, winner)

    peak = tl.max(best, 0)
    log_sum_exp = tl.log(tl.sum(sum_exp * tl.exp(best - peak), 0))
    target_logit = convert(tl.load(logits + target, target < VOCAB, other=-INF), DTYPE, tl.float32)
    tl.store(pointer(logprobs, tl.float32) + i, target_logit - peak - log_sum_exp)
    tl.store(pointer(logsumexps, tl.float32) + i, peak + log_sum_exp)
    tl.store(pointer(argmaxes, tl.int32) + i, tl.min(tl.where(best == peak, winner, VOCAB), 0))
