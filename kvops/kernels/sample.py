"""Drawing a token from each row of logits, with no sort: each filter becomes a threshold on the score."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvops import splitmix
from kvops.kernels.elements import convert, multiple, pointer
from kvops.kernels.interpreter import inline, int64, loop
from kvops.kernels.launch import chain

INF = tl.constexpr(float("inf"))
LARGEST = tl.constexpr(3.4028234663852886e38)
GAMMA, FIRST_FACTOR, SECOND_FACTOR = map(tl.constexpr, (splitmix.GAMMA, *splitmix.FACTORS))


@dataclass(frozen=True)
class Config:
    dtype: Any
    grain: int  # elements in the widest load
    vocab: int
    tile: int  # tokens that a program takes at a time
    list_tile: int  # the same, when it reads the shortlist
    greedy: bool
    # For top-k, the row is cut into this many groups, at least k, whose maxima bound the threshold.
    # It is 0 without top-k, and exceeds `tile` if k is too large for such a bound.
    groups: int
    top_p: bool


class Settings(NamedTuple):
    inv_temperature: float
    top_k: int
    top_p: float
    # How far below the peak a score can lie and still pass top-p, and min-p.
    nucleus_depth: float
    min_p_depth: float


class Tokens(NamedTuple):
    """The candidates of one row: the whole vocabulary, or the `count` ids at `shortlist`."""

    logits: Any
    shortlist: Any
    count: Any
    peak: Any  # the row's best score
    inv_temperature: Any


@inline
def load_scores(logits, token, live, C: tl.constexpr):
    x = convert(tl.load(logits + token, live, other=-INF), C.dtype, tl.float32)
    return tl.where(x == INF, LARGEST, x)  # a forced token then takes all the weight


@inline
def tile_of(tokens, first, C: tl.constexpr, LISTED: tl.constexpr):
    """Token ids and their scores, which are -inf past the end."""
    if LISTED:
        place = first + tl.arange(0, C.list_tile)
        token = tl.load(tokens.shortlist + place, place < tokens.count, other=0)
        return token, load_scores(tokens.logits, token, place < tokens.count, C)
    else:
        token = multiple(first, C.tile) + tl.arange(0, C.tile)
        return token, load_scores(tokens.logits, token, token < C.vocab, C)


@inline
def log_weight(tokens, score):
    return (score - tokens.peak) * tokens.inv_temperature


@inline
def survey(logits, C: tl.constexpr):
    """The best score in each column of the row seen as [tiles, tile], and whether any score is NaN."""
    best, broken = tl.full([C.tile], -INF, tl.float32), tl.full([C.tile], 0, tl.int32)
    for first in tl.range(0, C.vocab, C.tile):
        token = first + tl.arange(0, C.tile)
        score = load_scores(logits, token, token < C.vocab, C)
        best, broken = tl.where(score > best, score, best), broken | (score != score).to(tl.int32)
    return best, tl.max(broken, 0) > 0


@inline
def shortlisted(tokens, least, C: tl.constexpr):
    """Lists the tokens that score at least `least`. Returns them, and the weight of the whole row."""
    count, total = tl.full([], 0, tl.int32), tl.full([C.tile], 0, tl.float32)
    for first in tl.range(0, C.vocab, C.tile):
        token, score = tile_of(tokens, first, C, False)
        kept = (score >= least).to(tl.int32)
        tl.store(tokens.shortlist + count + tl.cumsum(kept, 0) - 1, token, score >= least)
        count += tl.sum(kept, 0)
        total += tl.exp(log_weight(tokens, score))
    tl.debug_barrier()  # each thread goes on to read what others wrote
    return Tokens(tokens.logits, tokens.shortlist, count, tokens.peak, tokens.inv_temperature), tl.sum(
        total, 0
    )


@inline
def split_at(tokens, pivot, C: tl.constexpr, WEIGHTED: tl.constexpr):
    """Splits the shortlist at `pivot`.

    Returns the count (if WEIGHTED, the weight) of the scores at or above `pivot`, the lowest of those scores,
    and the highest score below `pivot`.
    """
    mass = tl.full([C.list_tile], 0, tl.float32)
    above, below = tl.full([C.list_tile], INF, tl.float32), tl.full([C.list_tile], -INF, tl.float32)
    for first in loop(0, tokens.count, C.list_tile):
        _, score = tile_of(tokens, first, C, True)
        mass += tl.where(score >= pivot, tl.exp(log_weight(tokens, score)) if WEIGHTED else 1.0, 0.0)
        above = tl.minimum(above, tl.where(score >= pivot, score, INF))
        below = tl.maximum(below, tl.where(score < pivot, score, -INF))
    return tl.sum(mass, 0), tl.min(above, 0), tl.max(below, 0)


@inline
def cutoff(tokens, low, wanted, C: tl.constexpr, WEIGHTED: tl.constexpr):
    """The highest score, from `low` up, that leaves the wanted number or weight of tokens.

    It is a bisection whose ends move on to the nearest scores, so each round rules out at least one.
    """
    high = tokens.peak
    while low < high:
        middle = low * 0.5 + high * 0.5
        mass, above, below = split_at(tokens, tl.where(middle > low, middle, high), C, WEIGHTED)
        low, high = tl.where(mass >= wanted, above, low), tl.where(mass >= wanted, high, below)
    return low


@inline
def exponential(key, token):
    """As `reference.exponential`. SplitMix's last shift is left out: it changes no bit that is used."""
    z = key + token.to(tl.uint64) * GAMMA
    z = (z ^ (z >> 30)) * FIRST_FACTOR
    z = (z ^ (z >> 27)) * SECOND_FACTOR
    u = tl.minimum(((z >> 33).to(tl.int32).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    return tl.where(u < 2.0**-6, u * (1 + u * (1 / 2 + u * (1 / 3))), -tl.log(1 - u))


@inline
def draw(tokens, least, key, C: tl.constexpr, LISTED: tl.constexpr):
    """Draws among the tokens that score at least `least`. Returns the token, and their total weight."""
    TILE: tl.constexpr = C.list_tile if LISTED else C.tile
    best, winner = tl.full([TILE], -INF, tl.float32), tl.full([TILE], 0, tl.int32)
    total = tl.full([TILE], 0, tl.float32)
    for first in loop(0, tokens.count, TILE):
        token, score = tile_of(tokens, first, C, LISTED)
        weight = tl.where(score >= least, tl.exp(log_weight(tokens, score)), 0.0)
        total += weight
        if C.greedy:
            x = score
        else:  # the largest weight / Exp(1) falls on each token in proportion to its weight
            x = weight / exponential(key, token)
        best, winner = tl.maximum(best, x), tl.where(x > best, token, winner)
    return tl.min(tl.where(best == tl.max(best, 0), winner, C.vocab - 1), 0), tl.sum(total, 0)


@triton.jit
def sample(drawn, logprobs, logits, jobs, shortlists, row_stride, s, C: tl.constexpr, CHAINED: tl.constexpr):
    """A program draws one token. Its job is a row of `logits`, and a key for the noise."""
    LISTED: tl.constexpr = C.groups > 0 or C.top_p
    job = int64(tl.program_id(0))
    chain(CHAINED)
    row, key = tl.load(pointer(jobs, tl.int64) + 2 * job), tl.load(pointer(jobs, tl.uint64) + 2 * job + 1)
    row_logits = pointer(logits, C.dtype, C.grain) + multiple(row * row_stride, C.grain)

    best, broken = survey(row_logits, C)
    peak, least = tl.max(best, 0), tl.full([], -LARGEST, tl.float32)
    shortlist = pointer(shortlists, tl.int32) + job * C.vocab
    tokens = Tokens(row_logits, shortlist, tl.full([], C.vocab, tl.int32), peak, s.inv_temperature)
    if C.groups > 0:
        if C.groups <= C.tile:  # k or more tokens reach the lowest of the groups' maxima, and few others do
            least = tl.maximum(least, tl.min(tl.max(tl.reshape(best, [C.tile // C.groups, C.groups]), 0), 0))
        tokens, _ = shortlisted(tokens, least, C)
        least = cutoff(tokens, least, s.top_k, C, False)
        if C.top_p:
            total, _, _ = split_at(tokens, least, C, True)
    elif C.top_p:
        least = tl.maximum(least, peak - s.nucleus_depth)
        tokens, total = shortlisted(tokens, least, C)
    if C.top_p:
        least = cutoff(tokens, least, s.top_p * total, C, True)

    token, weight = draw(tokens, tl.maximum(least, peak - s.min_p_depth), key, C, LISTED)
    logprob = log_weight(tokens, load_scores(row_logits, token, token >= 0, C)) - tl.log(weight)
    tl.store(pointer(drawn, tl.int64) + job, int64(token))
    tl.store(pointer(logprobs, tl.float32) + job, tl.where(broken, float("nan"), logprob))
