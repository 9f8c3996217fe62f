"""Moving batch rows of contiguous [slots, batch, heads, width] tensors. Nothing here checks."""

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
MAX_MOVES_IN_TILE = 256  # an in-place reorder with more moves goes through scratch


# A target, its source, and how many of their slots are live. A target may be its source.
Array = tuple[torch.Tensor, torch.Tensor, int]


def move_rows(arrays: Sequence[Array], moves: tuple[tuple[int, int], ...], device: torch.device) -> None:
    """`target[:slots, to] = source[:slots, from]` for all (to, from) in `moves` at once."""
    count = len(moves)
    pairs = _on_device(moves, device, current_stream(device.index) if device.type == "cuda" else 0)
    if backend(device) == "torch":
        # Gather everything before writing, so that running out of memory changes nothing.
        moved = [source.view(torch.uint8)[:slots, pairs[:, 1]] for _, source, slots in arrays]
        for (target, _, slots), rows in zip(arrays, moved, strict=True):
            target.view(torch.uint8)[:slots, pairs[:, 0]] = rows
    elif count <= _moves_in_tile(device) or arrays[0][0] is not arrays[0][1]:
        for target, source, slots in arrays:
            _move(target, source, slots, pairs, count, device)
    else:
        order = torch.arange(count, dtype=torch.int32, device=device)
        gather, scatter = torch.stack([order, pairs[:, 1]], 1), torch.stack([pairs[:, 0], order], 1)
        scratch = pairs.new_empty(max(x[:slots, :count].nbytes for x, _, slots in arrays), dtype=torch.uint8)
        for target, _, slots in arrays:
            like = target[:slots, :count]
            moved_rows = scratch[: like.nbytes].view(like.dtype).view(like.shape)
            _move(moved_rows, target, slots, gather, count, device)
            _move(target, moved_rows, slots, scatter, count, device)


@functools.lru_cache(maxsize=4)
def _on_device(moves: tuple[tuple[int, int], ...], device: torch.device, stream: int) -> torch.Tensor:
    """A beam step gives every layer the same moves, so they are sent once."""
    return torch.tensor(moves, dtype=torch.int32, device="cpu").to(device, non_blocking=device.type == "cuda")


def _moves_in_tile(device: torch.device) -> int:
    return min(hardware(device).tile(MAX_MOVES_IN_TILE), MAX_MOVES_IN_TILE)


def _move(
    target: torch.Tensor,
    source: torch.Tensor,
    slots: int,
    pairs: torch.Tensor,
    count: int,
    device: torch.device,
) -> None:
    _, batch, heads, width = target.shape
    launch = _plan(device, slots, batch, source.shape[1], heads * width * target.itemsize, count)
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
