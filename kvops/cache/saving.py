"""A cache's tokens as plain values and tensors, for pickle, torch.save and deepcopy.

Every release opens every earlier format. Changing what `save_tokens` writes needs a new number,
and a step in `load_tokens` that brings the old one up to date.
"""

from typing import Any

import torch

from kvops.cache import tokens
from kvops.cache.storage import Storage
from kvops.descriptor import FP8, RING_GRANULE, ring_slots
from kvops.layout import Layout, round_up, signature
from kvops.ops import checks
from kvops.ops.concat import concat

FORMAT = 1


def check_format(state: dict[str, Any]) -> None:
    if state.get("format") != FORMAT:
        raise ValueError(
            f"this KVCache was saved in format {state.get('format')!r}, "
            f"and this kvops reads format {FORMAT}: upgrade kvops"
        )


def save_tokens(storage: Storage, first: int, length: int) -> list[dict[str, Any]]:
    """The keys' and the values' positions `first` to `length`, as they are stored."""
    saved = []
    for index, side in enumerate(storage.format.sides):
        data, scales = concat(storage.spans(index, first, length), 2), None
        if side.stored == FP8:  # pickle cannot load fp8 tensors
            data, scales = data.view(torch.uint8), storage.scales(index, first, length).contiguous()
        saved.append({"data": data, "scales": scales, "dtype": side.shown})
    return saved


def load_tokens(
    saved: list[dict[str, Any]], length: int, capacity: int, dtype: torch.dtype | None, window: int | None
) -> tuple[Storage, int]:
    """The storage, and the first position that it holds."""
    k, v = (Layout(*signature(side["data"]))._replace(dtype=side["dtype"]) for side in saved)
    format = tokens.format_of(k, v, dtype, window)
    held = tokens.plan_append(format, k, v).tokens
    if held > length or held < min(length, window or length):
        raise ValueError(f"this saved KVCache is damaged: it has {held} tokens for a length of {length}")
    capacity = max(capacity, Storage.roomy(format, held))
    if window is not None:
        ring = ring_slots(window)
        capacity = round_up(max(held, ring if held < length else min(capacity, ring)), RING_GRANULE)

    storage = Storage(format, capacity)
    for index, side in enumerate(saved):
        data, scales = side["data"], None
        if format.quantized:
            data, scales = data.view(FP8), side["scales"]
            checks.check_shape("the saved scales", scales, data.shape[:3])
        tokens.write_stored(storage, index, length - held, data, scales)
    storage.set_length(length)
    return storage, length - held
