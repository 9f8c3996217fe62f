"""Planning `paged_attention` for a decode step so small that a schedule would cost more than it saves."""

from __future__ import annotations

import torch

from kvops import kernels
from kvops.devices import hardware
from kvops.formats.layout import Layout, cdiv
from kvops.ops.attention.attention_plan import MAX_SPLITS, count_splits, partials_layout, plan_merge
from kvops.ops.attention.attention_tiles import choose_shape
from kvops.ops.attention.paged_call import Call, Reading, addresses_of, config_of, problem_of, rows_of

# Without a schedule, one long row takes as long as a full page table would. These bytes take 16 microseconds.
FEW_BYTES = 48 << 20
MOST_KEYS = 64  # in a tile. Two such programs hide the page table's latency better than one larger


def needs_no_schedule(call: Call) -> bool:
    """Whether each row has one query, and uneven lengths could not waste much time."""
    rows, types = rows_of(call)
    token_bytes = call.kv_heads * (call.k.shape[3] + call.v.shape[3]) * call.k.dtype.itemsize
    is_small = rows.count == 1 or rows.count * rows.longest * token_bytes <= FEW_BYTES
    return types.cu_seqlens is None and is_small


class RowsLaunch:
    """`attend_rows`, and if it splits the keys, their merge. It is called as a `PagedLaunch` is."""

    def __init__(self, call: Call) -> None:
        gpu, (rows, types), device = hardware(call.q.device), rows_of(call), call.q.device
        shape = choose_shape(call.operands, call.group, gpu, heads=rows.count * call.kv_heads)
        if shape.keys > MOST_KEYS and gpu.tile_scale == 1:
            shape = shape._replace(keys=MOST_KEYS, per_processor=2 * shape.per_processor)
        tiles = rows.count * call.kv_heads * cdiv(call.group, shape.rows)
        most_splits = min(count_splits(call.operands, 1, tiles, shape, gpu), MAX_SPLITS)
        splits = max(min(most_splits, cdiv(min(rows.longest, rows.window), shape.keys)), 1)
        config, heads = config_of(call, shape, gpu), call.q.shape[1]
        self._attend = kernels.launch.Launch(
            kernels.attention.rows.attend_rows,
            device,
            tiles * splits,
            splits=splits,
            rows=rows,
            p=problem_of(call),
            C=config,
            TYPES=types,
            CHAINED=gpu.chains_launches,
            num_warps=shape.warps,
            num_stages=shape.stages,
        )
        merging = kernels.attention.attention.Merging(splits, 1, problem_of(call).sinks_stride)
        self._merge = plan_merge(config, merging, rows.count * heads, most_splits, device, apart=heads)
        self._partials = partials_layout(config, rows.count * heads, splits, device) if splits > 1 else None
        self._result = Layout.dense((rows.count, heads, call.v.shape[3]), call.q.dtype, device)

    def __call__(
        self, readings: list[Reading], q: int, sinks: int, *, out: torch.Tensor | None, lse: int
    ) -> torch.Tensor:
        out, (reading,) = self._result.empty() if out is None else out, readings
        at = addresses_of(reading, out.data_ptr(), lse, q, sinks)
        if self._partials is None:
            self._attend(at, reading.seq_lens)
        else:
            partials = self._partials.empty()
            self._attend(at._replace(partials=partials.data_ptr()), reading.seq_lens)
            self._merge(at.out, lse, partials.data_ptr(), sinks)
        return out
