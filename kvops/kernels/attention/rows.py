"""Decoding a few rows of a caller's pages with no schedule, as dense attention does.

Each row's keys are cut into the same number of splits. That spares `plan`'s launch and the search for a span,
which take longer than the attention itself where there are few keys.
"""

import triton
import triton.language as tl

from kvops.kernels.attention.paged_attention import Scheduled, attend_piece
from kvops.kernels.attention.schedule import span_of_row
from kvops.kernels.launch import chain


@triton.jit
def attend_rows(at, seq_lens, splits, rows, p, C: tl.constexpr, TYPES: tl.constexpr, CHAINED: tl.constexpr):
    """A program takes one split of a row's keys, for a tile of the query heads of one KV head.

    With several splits it writes partial results, [rows, splits, heads], for `attention.merge`.
    """
    ROW_TILES: tl.constexpr = (C.group + C.rows - 1) // C.rows
    kv_head, program = tl.program_id(0) % C.kv_heads, tl.program_id(0) // C.kv_heads
    row_tile, program = program % ROW_TILES, program // ROW_TILES
    row, split = program % rows.count, program // rows.count
    chain(CHAINED)
    work = Scheduled(span_of_row(row, seq_lens, 0, rows, TYPES), splits, row * splits)
    attend_piece(at, work, row_tile, kv_head, split, None, p, C, CHAINED=False)
