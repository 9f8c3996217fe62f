"""Centered keys in attention: what was subtracted from a key comes back in fp32, once for each run.

`q . key` is `q . rest + q . center`. kvops/codec.py has the format.
"""

import triton.language as tl

from kvops import codec
from kvops.kernels.elements import convert
from kvops.kernels.interpreter import inline, only_if

CENTER_RUN = tl.constexpr(codec.CENTER_RUN)


@inline
def load_centers(starts, first_key, sight, K: tl.constexpr):
    """One for each run in a tile. That of a run which no row sees may be unwritten, and reads as 0."""
    dim, centers = tl.arange(0, K.tile_dim), ()
    for i in tl.static_range(len(starts)):
        run = first_key // CENTER_RUN + i
        seen = (run >= sight.low // CENTER_RUN) & (run * CENTER_RUN < sight.high)
        center = tl.load(starts[i] + dim, only_if(dim < K.dim, seen), other=0.0)
        centers += (convert(center, tl.bfloat16, tl.float32),)
    return centers


@inline
def center_scores(q, centers, centered):
    """[rows, keys] products of the queries with the centers of the keys that are `centered`."""
    key = tl.arange(0, centered.shape[0])
    scores = tl.full([q.shape[0], centered.shape[0]], 0, tl.float32)
    for i in tl.static_range(len(centers)):
        product = tl.sum(q.to(tl.float32) * centers[i][None, :], 1)
        scores = tl.where((centered & (key // CENTER_RUN == i))[None, :], product[:, None], scores)
    return scores


@inline
def add_weighted_centers(total, weights, centers, centered):
    """For latent attention, where a key is also the value."""
    key = tl.arange(0, centered.shape[0])
    for i in tl.static_range(len(centers)):
        weight = tl.sum(tl.where((centered & (key // CENTER_RUN == i))[None, :], weights, 0.0), 1)
        total += weight[:, None] * centers[i][None, :]
    return total
