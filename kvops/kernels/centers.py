"""Centered keys in attention: what was subtracted from a key comes back in fp32, once for each run.

`q . key` is `q . rest + q . center`. kvops/codec.py has the format.
"""

import triton.language as tl

from kvops import codec
from kvops.kernels.elements import convert
from kvops.kernels.interpreter import inline, only_if

CENTER_RUN = tl.constexpr(codec.CENTER_RUN)


@inline
def load_center(start, seen, K: tl.constexpr):
    """In fp32. It is read in pairs where it can be: Triton pipelines no load of under 32 bits a thread."""
    if K.dim % 2 == 0:
        pair = tl.arange(0, K.tile_dim // 2)
        words = tl.load(
            start.to(tl.pointer_type(tl.uint32)) + pair, only_if(pair < K.dim // 2, seen), other=0
        )
        return tl.interleave(words << 16, words >> 16 << 16).to(tl.float32, bitcast=True)
    else:
        dim = tl.arange(0, K.tile_dim)
        return convert(tl.load(start + dim, only_if(dim < K.dim, seen), other=0.0), tl.bfloat16, tl.float32)


@inline
def load_centers(starts, first_key, sight, K: tl.constexpr):
    """One for each run in a tile. That of a run which no row sees may be unwritten, and reads as 0."""
    centers = ()
    for i in tl.static_range(len(starts)):
        run = first_key // CENTER_RUN + i
        seen = (run >= sight.low // CENTER_RUN) & (run * CENTER_RUN < sight.high)
        centers += (load_center(starts[i], seen, K),)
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
