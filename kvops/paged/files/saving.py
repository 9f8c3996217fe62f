"""Writing all that a cache remembers to a file, a chunk at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kvops.paged.files import archive
from kvops.paged.files.manifest import describe_layers, describe_nodes
from kvops.paged.host.pages import OUT, Move, copy_between
from kvops.paged.pool import Pool
from kvops.paged.prefixes.tree import KEY_BYTES, TOKEN_BYTES, Node, path_from
from kvops.paged.slots import SlotTable
from kvops.paged.state import State

CHUNK_BYTES = 32 << 20  # or one node's, if that is more


def save(state: State, path: str | os.PathLike[str], model: Any = None) -> None:
    """Write the cache's prefixes, the most recently used first. `model` is JSON that says what made them."""
    nodes = list(state.prefixes.levels)[::-1]
    chunks, sizes = list[list[Node]](), list[int]()
    for node in nodes:
        nbytes = sum(pool.page_bytes for t, pool in enumerate(state.pools) if node.has(t))
        if not chunks or sizes[-1] + nbytes > CHUNK_BYTES:
            chunks, sizes = [*chunks, []], [*sizes, 0]
        chunks[-1].append(node)
        sizes[-1] += nbytes
    entries = iter(describe_nodes(nodes))
    manifest = {
        "model": model,
        "layers": describe_layers(state, state.formats()) if state.is_formatted else None,
        "chunks": [[next(entries) for _ in chunk] for chunk in chunks],
    }
    archive.write(path, manifest, _gathered(state, chunks, max(sizes, default=0)))


def staging_buffer(state: State, nbytes: int) -> torch.Tensor:
    """Host memory for a chunk on its way, which the cache's device can reach."""
    is_gpu = state.device is not None and state.device.type == "cuda"
    with torch.inference_mode(False):
        return torch.empty(max(nbytes, 1), dtype=torch.uint8, device="cpu", pin_memory=is_gpu)


def finish_copies(state: State) -> None:
    """Make the host wait until no copy reads or writes its memory."""
    state.prefixes.levels.host.wait_for_all()
    if state.device is not None and state.device.type == "cuda":
        torch.cuda.current_stream(state.device).synchronize()


def _gathered(state: State, chunks: Sequence[Sequence[Node]], most_bytes: int) -> Iterator[memoryview]:
    """Each chunk's bytes, in a buffer that the next chunk overwrites."""
    buffer, memory = staging_buffer(state, most_bytes), state.prefixes.levels.host.memory
    finish_copies(state)
    for chunk in chunks:
        pages, end = list[tuple[Node, int, torch.Tensor]](), 0
        for t, pool in enumerate(state.pools):
            moves = []
            for node in [node for node in chunk if node.has(t)]:
                pages.append((node, t, page := buffer[end : end + pool.page_bytes]))
                if node.held[t]:
                    moves.append(Move(t, node.pages[t], end))
                elif memory is not None:
                    page.numpy()[:] = memory.tensor[node.stored[t] :][: len(page)].numpy()
                end += len(page)
            if moves:
                copy_between(pool, buffer, moves, OUT)
        finish_copies(state)
        for node, t, page in pages:
            _clear_unwritten(state.pools[t], node, page)
        yield buffer[:end].numpy().data


def _clear_unwritten(pool: Pool, node: Node, page: torch.Tensor) -> None:
    """Zero the bytes that are not the prefix's own: pages are never cleared, so they hold other texts."""
    tokens = len(node.tokens) // TOKEN_BYTES
    if isinstance(pool.table, SlotTable):
        tokens = sum(len(each.tokens) for each in path_from(node)) // TOKEN_BYTES
    elif len(node.tokens) == KEY_BYTES and not pool.has_gaps:
        return
    for layer, own in zip(pool.layers, page.split([x.format.page_bytes for x in pool.layers]), strict=True):
        own.copy_(layer.format.written(own, tokens))
