"""Moving batch rows of contiguous [slots, batch, ...] tensors, for `KVCache.reorder`. Nothing here checks."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from kvops import kernels
from kvops.devices import backend, hardware
from kvops.layout import VECTOR_BYTES, cdiv, power_of_two
from kvops.ops.tiling import WORDS
from kvops.ops.transfer import cached_plan
from kvops.torch_internals import current_stream

TILE_BYTES = 8192
MAX_MOVES_IN_TILE = 256  # more than this go through scratch, when they are in place


def move_rows(
    targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], moves: Sequence[tuple[int, int]]
) -> None:
    """`target[:, to] = source[:, from]` for all (to, from) in `moves` at once. A target may be its source."""
    device = targets[0].device
    pairs = _on_device(tuple(moves), device, current_stream(device.index) if device.type == "cuda" else 0)
    if backend(device) == "torch":
        moved = [
            source.view(torch.uint8)[:, pairs[:, 1]] for source in sources
        ]  # all memory before any write
        for target, rows in zip(targets, moved, strict=True):
            target.view(torch.uint8)[:, pairs[:, 0]] = rows
    elif len(moves) <= _moves_in_tile(device) or targets[0].data_ptr() != sources[0].data_ptr():
        for target, source in zip(targets, sources, strict=True):
            _move(target, source, pairs)
    else:
        order = torch.arange(len(moves), dtype=torch.int32, device=device)
        gather, scatter = torch.stack([order, pairs[:, 1]], 1), torch.stack([pairs[:, 0], order], 1)
        scratch = pairs.new_empty(max(x[:, : len(moves)].nbytes for x in targets), dtype=torch.uint8)
        for target in targets:
            like = target[:, : len(moves)]
            moved_rows = scratch[: like.nbytes].view(like.dtype).view(like.shape)
            _move(moved_rows, target, gather)
            _move(target, moved_rows, scatter)


@functools.lru_cache(maxsize=4)
def _on_device(moves: tuple[tuple[int, int], ...], device: torch.device, stream: int) -> torch.Tensor:
    """A beam step gives every layer the same moves, so they are sent once."""
    return torch.tensor(moves, dtype=torch.int32, device="cpu").to(device, non_blocking=device.type == "cuda")


def _moves_in_tile(device: torch.device) -> int:
    return min(hardware(device).tile(MAX_MOVES_IN_TILE), MAX_MOVES_IN_TILE)


def _move(target: torch.Tensor, source: torch.Tensor, pairs: torch.Tensor) -> None:
    row_bytes = math.prod(target.shape[2:]) * target.itemsize
    launch = _plan(target.device, len(target), target.shape[1], source.shape[1], row_bytes, len(pairs))
    launch(target.data_ptr(), source.data_ptr(), pairs.data_ptr())


@cached_plan
def _plan(
    device: torch.device, slots: int, dst_batch: int, src_batch: int, row_bytes: int, count: int
) -> kernels.launch.Launch:
    gpu, word = hardware(device), math.gcd(row_bytes, 8)
    row, elements = row_bytes // word, gpu.tile(min(TILE_BYTES // word, 4096))
    # Sized by the batch, not by how many of its rows move, so that one kernel serves a whole search.
    moves = min(power_of_two(max(dst_batch, count)), _moves_in_tile(device))
    words = min(power_of_two(row), max(elements // moves, 32 // word))
    tile_slots = max(elements // (moves * words), 1)
    tile = kernels.reorder.Tile(gpu.clip(tile_slots, slots), moves, words)
    return kernels.launch.Launch(
        kernels.reorder.move_rows,
        device,
        cdiv(slots, tile.slots) * cdiv(count, moves) * cdiv(row, words),
        count=count,
        slots=slots,
        dst_batch=dst_batch,
        src_batch=src_batch,
        move_tiles=cdiv(count, moves),
        ROW=row,
        WORD=kernels.elements.TYPES[WORDS[word]],
        GRAIN=VECTOR_BYTES // word,
        TILE=tile,
    )
