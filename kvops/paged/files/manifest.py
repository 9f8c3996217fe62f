"""What a file's manifest says of a cache: its layers' formats, and the nodes of its trie."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from kvops.formats.codec import Codec
from kvops.formats.pages import PAGE_SIZE, PageFormat
from kvops.paged.files.archive import Archive
from kvops.paged.pool import Format
from kvops.paged.prefixes.tree import KEY_BYTES, Node
from kvops.paged.state import State


class Entry(NamedTuple):
    """A node in a file. A chunk has its nodes' pages of the first table, then of the second, and so on."""

    parent: int  # the index of an earlier entry, or -1
    tokens: list[int]
    tables: list[int]  # in which it has a page

    @property
    def key(self) -> bytes:
        return array("q", self.tokens).tobytes()


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _describe_codec(codec: Codec) -> dict[str, Any]:
    return {
        "heads": codec.heads,
        "head_dim": codec.dim,
        "stored": _name(codec.stored),
        "read": _name(codec.read_dtype),
    }


def describe_layers(state: State, formats: Sequence[Format]) -> list[dict[str, Any]]:
    """All that decides what the bytes of the cache's pages mean, if its layers have these `formats`."""
    layers = []
    fields: dict[str, Any]
    for t, format in zip(state.table_of, formats, strict=True):
        if isinstance(format, PageFormat):
            keys, values = map(_describe_codec, format.codecs)
            table = state.tables[t]
            fields = {"window": table.window, "chunk": table.chunk, "keys": keys, "values": values}
        else:
            fields = format._asdict() | {"dtype": _name(format.dtype), "device": None}
        layers.append(fields | {"page_bytes": format.page_bytes})
    return layers


def check_layers(archive: Archive, ours: list[dict[str, Any]]) -> None:
    """Raise a ValueError that names the first difference between the file's layers and `ours`."""
    with archive.parsing():
        theirs = list(map(dict, archive.manifest["layers"]))
    if len(theirs) != len(ours):
        raise ValueError(f"{archive.path} is of a cache with {len(theirs)} layers, and this has {len(ours)}")
    for i, (their, our) in enumerate(zip(theirs, ours, strict=True)):
        for name, found, expected in _differences(their, our):
            raise ValueError(
                f"{archive.path} is of another shape or type of cache: "
                f"its layer {i} has {name} {found}, and this one's {expected}"
            )


def _differences(their: dict[str, Any], our: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """The name and both values of each field that differs. A nested one is named like "keys.heads"."""
    for name in our | their:
        found, expected = their.get(name), our.get(name)
        if isinstance(found, dict) and isinstance(expected, dict):
            yield from ((f"{name}.{inner}", a, b) for inner, a, b in _differences(found, expected))
        elif found != expected:
            yield name, found, expected


def first_appends(archive: Archive, device: torch.device) -> list[list[torch.Tensor]]:
    """For each layer, keys and values of no tokens, like those that the saved cache was given."""
    with archive.parsing():
        sides = [(layer["keys"], layer["values"]) for layer in archive.manifest["layers"] if "keys" in layer]
        shapes = [
            [((1, x["heads"], 0, x["head_dim"]), vars(torch)[x["read"]]) for x in pair] for pair in sides
        ]
        return [[torch.empty(shape, dtype=dtype, device=device) for shape, dtype in pair] for pair in shapes]


def describe_nodes(nodes: Sequence[Node]) -> list[Entry]:
    """An entry for each of `nodes`, which come after their parents."""
    places: dict[Node | None, int] = {node: i for i, node in enumerate(nodes)}
    return [
        Entry(places.get(x.parent, -1), array("q", x.tokens).tolist(), [*filter(x.has, range(len(x.held)))])
        for x in nodes
    ]


def read_chunks(archive: Archive, state: State, page_bytes: Sequence[int]) -> list[list[Entry]]:
    """The file's entries, by chunk. They are checked to make a trie that the cache could have made."""
    with archive.parsing():
        chunks = [[Entry(*fields) for fields in chunk] for chunk in archive.manifest["chunks"]]
        nodes, keys = {-1: state.prefixes.root}, set[tuple[int, bytes]]()
        for i, entry in enumerate(entry for chunk in chunks for entry in chunk):
            parent, node = nodes[entry.parent], Node(nodes[entry.parent], entry.key, len(state.tables))
            node.stored, nodes[i] = dict.fromkeys(entry.tables, 0), node
            is_linked = 0 < len(entry.tokens) <= PAGE_SIZE and len(parent.tokens) in (0, KEY_BYTES)
            in_order = entry.tables == [t for t in range(len(state.tables)) if t in node.stored]
            if (
                not (is_linked and in_order and state.prefixes.is_whole(node))
                or (entry.parent, node.tokens) in keys
            ):
                raise ValueError(f"node {i} is no page of a prefix")
            keys.add((entry.parent, node.tokens))
    sizes = (sum(page_bytes[t] for entry in chunk for t in entry.tables) for chunk in chunks)
    for i, (expected, found) in enumerate(zip_longest(sizes, archive.sizes)):
        if expected != found:
            raise archive.damaged(f"pages-{i} has {found} bytes, and its manifest says {expected}")
    return chunks
