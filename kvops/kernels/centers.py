"""Centered keys in attention: `q . key` is `q . rest + q . center`. kvops/codec.py has the format.

A tile's keys span one or two runs. Their centers take turns in a tile of their own, which matrix units
multiply as they do the keys. Each thread gets two neighbouring columns of a product, and so has both.
"""

import triton.language as tl

from kvops import codec
from kvops.kernels.elements import convert
from kvops.kernels.interpreter import dot, inline

CENTER_RUN = tl.constexpr(codec.CENTER_RUN)
CENTER_ROWS = tl.constexpr(16)  # in their tile: eight for each of two warps


@inline
def center_keys(KEYS: tl.constexpr):
    """For each of a tile's centers, the first key of its run, counted from the tile's."""
    tl.static_assert(KEYS <= 2 * CENTER_RUN)
    return tl.arange(0, CENTER_ROWS) % 2 * (CENTER_RUN if KEYS > CENTER_RUN else 0)


@inline
def seen_centers(first_key, sight, KEYS: tl.constexpr):
    """That of a run which no row sees may be unwritten."""
    start = first_key // CENTER_RUN * CENTER_RUN + center_keys(KEYS)
    return (start + CENTER_RUN > sight.low) & (start < sight.high)


@inline
def bf16_terms(x, TYPE: tl.constexpr):
    """Operands for a product with centers that loses nothing: bf16 tiles whose sum is `x`, as TYPE has it."""
    x, terms = x.to(tl.float32), ()
    for _ in tl.static_range(TYPE.fp_mantissa_width // 8 + 1):
        term = (x.to(tl.uint32, bitcast=True) >> 16 << 16).to(tl.float32, bitcast=True)
        terms += (convert(term, tl.float32, tl.bfloat16),)
        x -= term
    return terms


@inline
def query_terms(q, TYPE: tl.constexpr):
    terms = ()
    for i in tl.static_range(len(q)):
        terms += (bf16_terms(q[i], TYPE),)
    return terms


@inline
def add_product(total, terms, centers):
    for i in tl.static_range(len(terms)):
        total = dot(terms[len(terms) - 1 - i], centers, total)  # the smallest first
    return total


@inline
def for_each_key(products, KEYS: tl.constexpr):
    """[rows, CENTER_ROWS] as [rows, KEYS]."""
    ROWS: tl.constexpr = products.shape[0]
    if KEYS == CENTER_ROWS:
        return products
    else:
        by_run = tl.permute(tl.reshape(products, [ROWS, CENTER_ROWS // 2, 2]), [0, 2, 1])
        by_run = by_run[:, :, None, :, None]
        spread = tl.broadcast_to(by_run, [ROWS, 2, KEYS // 2 // CENTER_ROWS, CENTER_ROWS // 2, 2])
        return tl.reshape(spread, [ROWS, KEYS])


@inline
def center_scores(q_terms, centers, centered):
    """[rows, keys] products of the queries with the centers of the keys that are `centered`."""
    products = tl.full([q_terms[0][0].shape[0], CENTER_ROWS], 0, tl.float32)
    for i in tl.static_range(len(centers)):
        products = add_product(products, q_terms[i], tl.trans(centers[i]))
    return tl.where(centered[None, :], for_each_key(products, centered.shape[0]), 0.0)


@inline
def add_weighted_centers(totals, weights, centers, centered):
    """For latent attention, where a key is also the value. A run's weight goes to one copy of its center."""
    key, column = tl.arange(0, centered.shape[0]), tl.arange(0, CENTER_ROWS)[None, :]
    run_weights = tl.full([weights.shape[0], CENTER_ROWS], 0, tl.float32)
    for run in tl.static_range(max(centered.shape[0] // CENTER_RUN, 1)):
        weight = tl.sum(tl.where((centered & (key // CENTER_RUN == run))[None, :], weights, 0.0), 1)
        run_weights = tl.where(column == run, weight[:, None], run_weights)
    terms, result = bf16_terms(run_weights, tl.float32), ()
    for i in tl.static_range(len(totals)):
        result += (add_product(totals[i], terms, centers[i]),)
    return result
