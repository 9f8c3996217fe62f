"""The sampling kernel: penalties, temperature, top-k, top-p, min-p and the draw, one program for each row.

Nothing is sorted. Each filter becomes a threshold on the *score*, which is a logit after the penalties. A
token's *weight* is its unnormalized probability, `exp((score - peak) / temperature)`, where the *peak* is the
row's highest score. The draw is the argmax of `weight / Exp(1) noise`, as in the Gumbel-max trick.

`kvops.ops.sampling.sample` packs the jobs and launches the kernel.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvops import splitmix
from kvops.kernels.elements import convert, multiple, pointer
from kvops.kernels.interpreter import inline, int64, loop
from kvops.kernels.launch import chain

INF = tl.constexpr(float("inf"))
LARGEST = tl.constexpr(3.4028234663852886e38)  # the largest finite fp32
GAMMA, FIRST_FACTOR, SECOND_FACTOR = map(tl.constexpr, (splitmix.GAMMA, *splitmix.FACTORS))


# A job's mode. DRAW may skip finding top-p's threshold, so its log-probability is not to be used.
GREEDY, DRAW, DRAW_WITH_LOGPROB = map(tl.constexpr, range(3))
JOB_WORDS = tl.constexpr(16)  # 32-bit words in a `Job`


@dataclass(frozen=True)
class Config:
    dtype: Any
    grain: int  # elements in the widest load
    vocab: int
    padded_vocab: int  # the length of a row of scratch
    tile: int  # tokens that a program takes at a time
    list_tile: int  # token ids that a program takes at a time from a list
    filters: bool  # whether any job has top-k or top-p
    edits: bool  # whether any job has penalties or banned tokens


class Job(NamedTuple):
    """One draw and its settings, as they lie in memory. `key` has 64 bits; other fields are int32 or fp32."""

    key: Any  # seeds the draw's noise
    row: Any  # of the logits
    start: Any  # the offset in `token_lists` of the job's seen tokens, which its banned tokens follow
    seen: Any  # how many tokens get the repetition penalty
    generated: Any  # how many of those, at the end, also get the presence and frequency penalties
    banned: Any  # how many tokens are banned
    mode: Any
    top_k: Any
    top_p: Any
    inv_temperature: Any
    nucleus_depth: Any  # how far below the peak a score can lie and still pass top-p
    min_p_depth: Any  # the same for min-p
    repetition_penalty: Any
    presence_penalty: Any
    frequency_penalty: Any


class Candidates(NamedTuple):
    """The tokens of one row that may be drawn: the whole vocabulary, or the `count` ids at `shortlist`."""

    logits: Any
    shortlist: Any
    count: Any
    peak: Any  # the row's best score
    inv_temperature: Any


@inline
def load_job(address):
    """Loads the `Job` at `address`, field by field."""
    i, f = pointer(address, tl.int32), pointer(address, tl.float32)
    return Job(
        tl.load(pointer(address, tl.uint64)),
        tl.load(i + 2),
        tl.load(i + 3),
        tl.load(i + 4),
        tl.load(i + 5),
        tl.load(i + 6),
        tl.load(i + 7),
        tl.load(i + 8),
        tl.load(f + 9),
        tl.load(f + 10),
        tl.load(f + 11),
        tl.load(f + 12),
        tl.load(f + 13),
        tl.load(f + 14),
        tl.load(f + 15),
    )


@inline
def load_scores(logits, token, live):
    """Loads the scores of the ids `token` in fp32, with -inf where not `live`."""
    x = convert(tl.load(logits + token, live, other=-INF), logits.dtype.element_ty, tl.float32)
    return tl.where(x == INF, LARGEST, x)  # finite, so a token forced with +inf gets all the weight, not NaN


@inline
def load_token_ids(tokens, first, count, C: tl.constexpr):
    """Loads a tile of a list of `count` token ids, and their mask. Ids past the vocabulary are masked."""
    place = first + tl.arange(0, C.list_tile)
    token = tl.load(tokens + place, place < count, other=C.vocab)
    return token, token < C.vocab


@inline
def penalize(scores, logits, tokens, count, repetition_penalty, presence_penalty, C: tl.constexpr):
    """Writes the scores of the `count` listed tokens after the repetition and presence penalties.

    Each score is computed from the original logit, so a token that is listed twice is penalized once.
    """
    for first in loop(0, count, C.list_tile):
        token, live = load_token_ids(tokens, first, count, C)
        x = load_scores(logits, token, live)
        tl.store(
            scores + token,
            tl.where(x < 0, x * repetition_penalty, x / repetition_penalty) - presence_penalty,
            live,
        )
    tl.debug_barrier()


@inline
def apply_penalties(scores, logits, token_lists, job, C: tl.constexpr):
    """Writes the row's fp32 `scores`: its logits after all three penalties, with -inf for banned tokens."""
    for first in tl.range(0, C.vocab, C.tile):
        column = first + tl.arange(0, C.tile)
        tl.store(scores + column, load_scores(logits, column, column < C.vocab), column < C.padded_vocab)
    tl.debug_barrier()
    seen = token_lists + job.start
    generated = seen + job.seen - job.generated
    penalize(scores, logits, seen, job.seen - job.generated, job.repetition_penalty, 0.0, C)
    penalize(scores, logits, generated, job.generated, job.repetition_penalty, job.presence_penalty, C)
    for first in loop(0, job.generated * (job.frequency_penalty != 0), C.list_tile):
        token, live = load_token_ids(generated, first, job.generated, C)
        # All the atomic adds have the same value, so the result does not depend on their order.
        tl.atomic_add(scores + token, tl.where(live, -job.frequency_penalty, 0.0), live, "relaxed")
    tl.debug_barrier()
    for first in loop(0, job.banned, C.list_tile):
        token, live = load_token_ids(seen + job.seen, first, job.banned, C)
        tl.store(scores + token, tl.full([C.list_tile], -INF, tl.float32), live)
    tl.debug_barrier()


@inline
def load_candidates(candidates, first, C: tl.constexpr, FROM_SHORTLIST: tl.constexpr):
    """One tile of candidates from index `first` on: their token ids, and their scores (-inf past the end)."""
    if FROM_SHORTLIST:
        place = first + tl.arange(0, C.list_tile)
        token = tl.load(candidates.shortlist + place, place < candidates.count, other=0)
        return token, load_scores(candidates.logits, token, place < candidates.count)
    else:
        token = multiple(first, C.tile) + tl.arange(0, C.tile)
        return token, load_scores(candidates.logits, token, token < C.vocab)


@inline
def log_weight(candidates, score):
    """The log of a score's unnormalized probability: 0 at the row's peak."""
    return (score - candidates.peak) * candidates.inv_temperature


@inline
def column_maxima(logits, C: tl.constexpr):
    """One pass over a row, seen as [tiles, tile]: each column's highest score, and whether any is NaN."""
    best, has_nan = tl.full([C.tile], -INF, tl.float32), tl.full([C.tile], 0, tl.int32)
    for first in tl.range(0, C.vocab, C.tile):
        token = first + tl.arange(0, C.tile)
        score = load_scores(logits, token, token < C.vocab)
        best, has_nan = tl.where(score > best, score, best), has_nan | (score != score).to(tl.int32)
    return best, tl.max(has_nan, 0) > 0


@inline
def build_shortlist(candidates, threshold, C: tl.constexpr):
    """Compacts the ids of the tokens that score at least `threshold` into the row's shortlist.

    Returns the shortlist as `Candidates`, and the total weight of the whole row.
    """
    count, total = tl.full([], 0, tl.int32), tl.full([C.tile], 0, tl.float32)
    for first in tl.range(0, C.vocab, C.tile):
        token, score = load_candidates(candidates, first, C, False)
        kept = (score >= threshold).to(tl.int32)
        tl.store(candidates.shortlist + count + tl.cumsum(kept, 0) - 1, token, score >= threshold)
        count += tl.sum(kept, 0)
        total += tl.exp(log_weight(candidates, score))
    tl.debug_barrier()  # each thread goes on to read what others wrote
    return Candidates(
        candidates.logits, candidates.shortlist, count, candidates.peak, candidates.inv_temperature
    ), tl.sum(total, 0)


@inline
def split_at(candidates, pivot, C: tl.constexpr, WEIGHTED: tl.constexpr):
    """Splits the shortlist at `pivot`.

    Returns the count (if WEIGHTED, the weight) of the scores at or above `pivot`, the lowest of those scores,
    and the highest score below `pivot`.
    """
    mass = tl.full([C.list_tile], 0, tl.float32)
    above, below = tl.full([C.list_tile], INF, tl.float32), tl.full([C.list_tile], -INF, tl.float32)
    for first in loop(0, candidates.count, C.list_tile):
        _, score = load_candidates(candidates, first, C, True)
        mass += tl.where(score >= pivot, tl.exp(log_weight(candidates, score)) if WEIGHTED else 1.0, 0.0)
        above = tl.minimum(above, tl.where(score >= pivot, score, INF))
        below = tl.maximum(below, tl.where(score < pivot, score, -INF))
    return tl.sum(mass, 0), tl.min(above, 0), tl.max(below, 0)


@inline
def find_threshold(candidates, low, target, C: tl.constexpr, WEIGHTED: tl.constexpr):
    """The top-k threshold, or if WEIGHTED the top-p threshold, by bisection between `low` and the peak.

    The result is the highest score at or above which the shortlist has `target` tokens, or `target` weight.
    Each bound snaps to the nearest actual score, so every round rules out at least one score.
    """
    high = candidates.peak
    while low < high:
        middle = low * 0.5 + high * 0.5
        mass, above, below = split_at(candidates, tl.where(middle > low, middle, high), C, WEIGHTED)
        low, high = tl.where(mass >= target, above, low), tl.where(mass >= target, high, below)
    return low


@inline
def exponential_noise(key, token):
    """Exp(1) noise for each token id, from the SplitMix64 hash of the draw's `key` and the id.

    It matches `exponential` in the torch reference. SplitMix64's last shift is left out, since that changes
    none of the 31 bits used.
    """
    z = key + token.to(tl.uint64) * GAMMA
    z = (z ^ (z >> 30)) * FIRST_FACTOR
    z = (z ^ (z >> 27)) * SECOND_FACTOR
    u = tl.minimum(((z >> 33).to(tl.int32).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    return tl.where(u < 2.0**-6, u * (1 + u * (1 / 2 + u * (1 / 3))), -tl.log(1 - u))


@inline
def draw(candidates, threshold, job, C: tl.constexpr, FROM_SHORTLIST: tl.constexpr):
    """Samples among the candidates that score at least `threshold`, or for a GREEDY job takes the argmax.

    Returns the token, and the total weight of the candidates that passed the threshold.
    """
    TILE: tl.constexpr = C.list_tile if FROM_SHORTLIST else C.tile
    best, winner = tl.full([TILE], -INF, tl.float32), tl.full([TILE], 0, tl.int32)
    total = tl.full([TILE], 0, tl.float32)
    for first in loop(0, candidates.count, TILE):
        token, x = load_candidates(candidates, first, C, FROM_SHORTLIST)
        weight = tl.where(x >= threshold, tl.exp(log_weight(candidates, x)), 0.0)
        total += weight
        if job.mode != GREEDY:  # the argmax of weight / Exp(1) is a sample in proportion to the weights
            x = weight / exponential_noise(job.key, token)
        best, winner = tl.maximum(best, x), tl.where(x > best, token, winner)
    return tl.min(tl.where(best == tl.max(best, 0), winner, C.vocab - 1), 0), tl.sum(total, 0)


@inline
def draw_from_shortlist(candidates, maxima, min_p_threshold, job, C: tl.constexpr):
    """Samples under top-k and top-p: shortlists the tokens that could pass, finds the thresholds, and draws.

    `maxima` is from `column_maxima`. Returns the token, and the total weight of the tokens that passed.
    """
    threshold = tl.maximum(tl.where(job.top_k > 0, -INF, candidates.peak - job.nucleus_depth), -LARGEST)
    # A cheap lower bound for top-k's threshold: with k or more groups, at least k tokens reach the lowest of
    # the groups' maxima, and few other tokens do. The numbers of groups to try are 64, 1024 and the tile.
    for i in tl.static_range(3):
        lowest = min_of_group_maxima(maxima, min(64 << 4 * i, C.tile))
        threshold = tl.where(
            (job.top_k > 0) & (job.top_k <= min(64 << 4 * i, C.tile)),
            tl.maximum(threshold, lowest),
            threshold,
        )
    shortlist, total = build_shortlist(candidates, threshold, C)
    if job.top_k > 0:
        threshold = find_threshold(shortlist, threshold, job.top_k, C, False)
        total, _, _ = split_at(shortlist, threshold, C, True)
    if job.top_p < 1:
        threshold = find_threshold(shortlist, threshold, job.top_p * total, C, True)
    return draw(shortlist, tl.maximum(threshold, min_p_threshold), job, C, True)


@inline
def min_of_group_maxima(maxima, GROUPS: tl.constexpr):
    """The lowest maximum among GROUPS groups of `maxima`. At least GROUPS tokens reach that score."""
    return tl.min(tl.max(tl.reshape(maxima, [maxima.shape[0] // GROUPS, GROUPS]), 0), 0)


@inline
def outside_nucleus(candidates, score, top_p, C: tl.constexpr):
    """Whether top-p excludes this `score`, because higher scores already hold `top_p` of the weight.

    Also returns the lowest of those higher scores, as the threshold for the next draw.
    """
    better, total = tl.full([C.tile], 0, tl.float32), tl.full([C.tile], 0, tl.float32)
    lowest = tl.full([C.tile], INF, tl.float32)
    for first in tl.range(0, C.vocab, C.tile):
        _, x = load_candidates(candidates, first, C, False)
        weight = tl.exp(log_weight(candidates, x))
        better, total = better + tl.where(x > score, weight, 0.0), total + weight
        lowest = tl.minimum(lowest, tl.where(x > score, x, INF))
    return (score < candidates.peak) & (tl.sum(better, 0) >= top_p * tl.sum(total, 0)), tl.min(lowest, 0)


@inline
def draw_until_in_nucleus(candidates, threshold, job, C: tl.constexpr):
    """Top-p by rejection: draws, and while the token is outside the nucleus, draws among higher scores only.

    Every round uses the same noise, so the result is the token that a draw from the exact nucleus would give,
    although the nucleus' threshold is never computed.
    """
    token, weight, again = tl.full([], 0, tl.int32), tl.full([], 0, tl.float32), tl.full([], 1, tl.int1)
    while again:
        token, weight = draw(candidates, threshold, job, C, False)
        again = job.top_p < 1
        if again:
            again, threshold = outside_nucleus(
                candidates, load_scores(candidates.logits, token, again), job.top_p, C
            )
    return token, weight


@triton.jit
def sample(
    drawn,
    logprobs,
    logits,
    jobs,
    shortlists,
    penalized,
    token_lists,
    row_stride,
    C: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Draws a token for each `Job`, and writes it to `drawn` and its log-probability to `logprobs`.

    A program does one job. `shortlists` (int32) and `penalized` (fp32) are scratch, [jobs, padded_vocab].
    `token_lists` has all jobs' seen and banned token ids.
    """
    i = int64(tl.program_id(0))
    chain(CHAINED)
    job = load_job(jobs + i * JOB_WORDS * 4)
    row = pointer(logits, C.dtype, C.grain) + multiple(int64(job.row) * row_stride, C.grain)
    if C.edits:
        scores = pointer(penalized, tl.float32, 4) + i * C.padded_vocab
        apply_penalties(scores, row, pointer(token_lists, tl.int32), job, C)
    else:
        scores = row

    maxima, has_nan = column_maxima(scores, C)
    peak, shortlist = tl.max(maxima, 0), pointer(shortlists, tl.int32) + i * C.padded_vocab
    candidates = Candidates(scores, shortlist, tl.full([], C.vocab, tl.int32), peak, job.inv_temperature)
    min_p_threshold = tl.maximum(peak - job.min_p_depth, -LARGEST)
    if not C.filters:
        token, weight = draw(candidates, min_p_threshold, job, C, False)
    elif (job.top_k > 0) | ((job.top_p < 1) & (job.mode == DRAW_WITH_LOGPROB)):
        token, weight = draw_from_shortlist(candidates, maxima, min_p_threshold, job, C)
    else:
        token, weight = draw_until_in_nucleus(candidates, min_p_threshold, job, C)
    logprob = log_weight(candidates, load_scores(scores, token, token >= 0)) - tl.log(weight)
    tl.store(pointer(drawn, tl.int64) + i, int64(token))
    tl.store(pointer(logprobs, tl.float32) + i, tl.where(has_nan, float("nan"), logprob))
