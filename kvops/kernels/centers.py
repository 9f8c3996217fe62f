"""Centered keys in attention: `q . key` is `q . rest + q . center`. kvops/formats/codec.py has the format.

A tile of keys lies in one or two runs, so it has at most two centers. They alternate down the rows of a small
tile, [CENTER_ROWS, head_dim], which the matrix units multiply by the queries as they do the keys. Each thread
gets two neighbouring columns of a product, so it has the result for both centers without a shuffle.
"""

import triton.language as tl

from kvops.formats import codec
from kvops.kernels.elements import convert
from kvops.kernels.interpreter import dot, inline

CENTER_RUN = tl.constexpr(codec.CENTER_RUN)
CENTER_ROWS = tl.constexpr(16)  # rows in the tile of centers: eight for each of two warps


@inline
def center_keys(KEYS: tl.constexpr):
    """[CENTER_ROWS]: where each center's run starts, relative to the first: 0, CENTER_RUN, 0, ..."""
    tl.static_assert(KEYS <= 2 * CENTER_RUN)
    return tl.arange(0, CENTER_ROWS) % 2 * (CENTER_RUN if KEYS > CENTER_RUN else 0)


@inline
def seen_centers(first_key, key_range, KEYS: tl.constexpr):
    """The mask [CENTER_ROWS] for loading a tile's centers: a run that no query sees may have none written."""
    start = first_key // CENTER_RUN * CENTER_RUN + center_keys(KEYS)
    return (start + CENTER_RUN > key_range.low) & (start < key_range.high)


@inline
def bf16_terms(x, TYPE: tl.constexpr):
    """Splits `x`, which has the precision of TYPE, into a tuple of bf16 tiles that add up to it exactly.

    Centers are bf16, so multiplying them by each term in turn rounds neither operand.
    """
    x, terms = x.to(tl.float32), ()
    for _ in tl.static_range(TYPE.fp_mantissa_width // 8 + 1):
        term = (x.to(tl.uint32, bitcast=True) >> 16 << 16).to(tl.float32, bitcast=True)
        terms += (convert(term, tl.float32, tl.bfloat16),)
        x -= term
    return terms


@inline
def query_terms(q, TYPE: tl.constexpr):
    """`bf16_terms` of each part of the queries: `terms[part][term]` is [rows, width]."""
    terms = ()
    for i in tl.static_range(len(q)):
        terms += (bf16_terms(q[i], TYPE),)
    return terms


@inline
def add_product(total, terms, centers):
    """`total + sum(terms) @ centers`, as one bf16 product for each of the `bf16_terms`."""
    for i in tl.static_range(len(terms)):
        total = dot(terms[len(terms) - 1 - i], centers, total)  # the smallest first
    return total


@inline
def for_each_key(products, KEYS: tl.constexpr):
    """Spreads products [rows, CENTER_ROWS] to [rows, KEYS], so that each key has that of its center.

    The columns alternate between two centers. A key takes the copy that its thread holds, so no data moves.
    """
    ROWS: tl.constexpr = products.shape[0]
    if KEYS == CENTER_ROWS:
        return products
    else:
        by_run = tl.permute(tl.reshape(products, [ROWS, CENTER_ROWS // 2, 2]), [0, 2, 1])
        by_run = by_run[:, :, None, :, None]  # [rows, run, 1, copy, 1]
        spread = tl.broadcast_to(by_run, [ROWS, 2, KEYS // 2 // CENTER_ROWS, CENTER_ROWS // 2, 2])
        return tl.reshape(spread, [ROWS, KEYS])


@inline
def center_scores(q_terms, centers, centered):
    """[rows, keys]: `q . center` for the keys that are `centered` [keys], and 0 for the others."""
    products = tl.full([q_terms[0][0].shape[0], CENTER_ROWS], 0, tl.float32)
    for i in tl.static_range(len(centers)):
        products = add_product(products, q_terms[i], tl.trans(centers[i]))
    return tl.where(centered[None, :], for_each_key(products, centered.shape[0]), 0.0)


@inline
def add_weighted_centers(totals, weights, centers, centered):
    """Adds the centers' share of `weights @ keys` to `totals`, for latent attention's values.

    The `weights` [rows, keys] of a run's centered keys are summed, and multiply one copy of its center.
    """
    key, column = tl.arange(0, centered.shape[0]), tl.arange(0, CENTER_ROWS)[None, :]
    run_weights = tl.full([weights.shape[0], CENTER_ROWS], 0, tl.float32)
    for run in tl.static_range(max(centered.shape[0] // CENTER_RUN, 1)):
        weight = tl.sum(tl.where((centered & (key // CENTER_RUN == run))[None, :], weights, 0.0), 1)
        run_weights = tl.where(column == run, weight[:, None], run_weights)
    terms, result = bf16_terms(run_weights, tl.float32), ()
    for i in tl.static_range(len(totals)):
        result += (add_product(totals[i], terms, centers[i]),)
    return result
