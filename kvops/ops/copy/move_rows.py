"""Gathering batch rows of contiguous [slots, batch, heads, width] tensors, for `KVCache.reorder`.

Nothing here checks an argument.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from kvops import kernels
from kvops.devices import backend, hardware
from kvops.formats.layout import VECTOR_BYTES, cdiv, power_of_two
from kvops.interrupts import complete
from kvops.ops.copy.tiling import WORDS
from kvops.ops.copy.transfer import cached_plan
from kvops.torch_internals import current_stream

TILE_BYTES = 8192
MAX_MOVES_IN_TILE = 256  # an in-place reorder with more moves goes through scratch


# A target, its source, and how many of their slots are live. A target may be its source.
Array = tuple[torch.Tensor, torch.Tensor, int]


def move_rows(arrays: Sequence[Array], moves: tuple[tuple[int, int], ...], device: torch.device) -> None:
    """`target[:slots, to] = source[:slots, from]` for each array and each (to, from) in `moves`.

    Every row is read before any is overwritten, so a target may be its source. After Ctrl-C either all arrays
    have moved or none has.
    """
    count = len(moves)
    pairs = _on_device(moves, device, current_stream(device.index) if device.type == "cuda" else 0)
    if backend(device) == "torch":
        moved = [source.view(torch.uint8)[:slots, pairs[:, 1]] for _, source, slots in arrays]
        complete(_scatter_with_torch, arrays, pairs[:, 0], moved)
    elif count <= _moves_in_tile(device) or arrays[0][0] is not arrays[0][1]:
        _move(arrays, pairs, device)
    else:
        order = torch.arange(count, dtype=torch.int32, device=device)
        gather, scatter = torch.stack([order, pairs[:, 1]], 1), torch.stack([pairs[:, 0], order], 1)
        staged = [(x.new_empty(x[:slots, :count].shape), x, slots) for x, _, slots in arrays]
        _move(staged, gather, device)
        _move([(x, scratch, slots) for scratch, x, slots in staged], scatter, device)


def _scatter_with_torch(arrays: Sequence[Array], rows: torch.Tensor, moved: list[torch.Tensor]) -> None:
    for (target, _, slots), x in zip(arrays, moved, strict=True):
        target.view(torch.uint8)[:slots, rows] = x


@functools.lru_cache(maxsize=4)
def _on_device(moves: tuple[tuple[int, int], ...], device: torch.device, stream: int) -> torch.Tensor:
    """`moves` as int32 [count, 2] on the device. A beam step reorders every layer alike, so this is cached.

    `stream` is only part of the cache's key: the upload is ordered on the stream that made it.
    """
    return torch.tensor(moves, dtype=torch.int32, device="cpu").to(device, non_blocking=device.type == "cuda")


def _moves_in_tile(device: torch.device) -> int:
    """The most moves that one program holds, and so the most that can be done in place without scratch."""
    return min(hardware(device).tile(MAX_MOVES_IN_TILE), MAX_MOVES_IN_TILE)


def _move(arrays: Sequence[Array], pairs: torch.Tensor, device: torch.device) -> None:
    """Launch the kernel once for all `arrays`. `pairs` is int32 [count, 2]: (to, from) rows."""
    sizes = tuple(
        (slots, dst.shape[1], src.shape[1], dst.shape[2] * dst.shape[3] * dst.itemsize)
        for dst, src, slots in arrays
    )
    dsts, srcs = zip(*((dst.data_ptr(), src.data_ptr()) for dst, src, _ in arrays), strict=True)
    _plan(device, sizes, len(pairs))(dsts, srcs, pairs.data_ptr())


@cached_plan
def _plan(
    device: torch.device, sizes: tuple[tuple[int, int, int, int], ...], count: int
) -> kernels.launch.Launch:
    """The launch that makes `count` moves in each array.

    `sizes` has for each array its live slots, the target's batch size, the source's, and the bytes in a row.
    """
    gpu, arrays, tiles, programs = hardware(device), [], [], 0
    # Sized by the batch, not by how many of its rows move, so that one kernel serves a whole search.
    moves = min(power_of_two(max(sizes[0][1], count)), _moves_in_tile(device))
    for slots, dst_batch, src_batch, row_bytes in sizes:
        word = math.gcd(row_bytes, 8)
        row, elements = row_bytes // word, gpu.tile(min(TILE_BYTES // word, 4096))
        words = min(power_of_two(row), max(elements // moves, 32 // word))
        tile_slots = gpu.clip(max(elements // (moves * words), 1), slots)
        first, programs = programs, programs + cdiv(slots, tile_slots) * cdiv(count, moves) * cdiv(row, words)
        arrays.append(kernels.copy.reorder.Array(slots, dst_batch, src_batch, first, programs))
        kind = kernels.elements.TYPES[WORDS[word]]
        tiles.append(kernels.copy.reorder.Tile(kind, VECTOR_BYTES // word, row, tile_slots, moves, words))
    bound = {"count": count, "move_tiles": cdiv(count, moves), "arrays": tuple(arrays), "TILES": tuple(tiles)}
    return kernels.launch.Launch(kernels.copy.reorder.move_rows, device, programs, **bound)
