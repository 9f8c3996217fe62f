"""A cache's tokens as plain values and tensors, for pickle, torch.save and deepcopy.

Every release opens every earlier format. Changing what `save_tokens` writes needs a new number,
and a step in `upgraded` that brings the old one up to date.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kvops.cache import growth, tokens
from kvops.cache.storage import Storage
from kvops.formats.codec import CENTER_RUN, Codec, Encoded, runs_of
from kvops.formats.descriptor import MAX_LENGTH, RING_GRANULE, Format, ring_slots
from kvops.formats.layout import Layout, round_up, signature
from kvops.ops import checks

FORMAT = 2


@contextlib.contextmanager
def loading(what: str) -> Iterator[None]:
    """Turn a TypeError or ValueError in the block into a ValueError that says the saved `what` is damaged."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"this saved {what} is damaged: {error}") from None


def check_fields(name: str, state: Any, fields: Sequence[str]) -> None:
    """Raise unless `state` is a dict with all of `fields`."""
    if not isinstance(state, dict):
        raise TypeError(f"{name} is a {type(state).__name__}: expected a dict")
    if missing := [field for field in fields if field not in state]:
        raise ValueError(f"{name} lacks {', '.join(missing)}")


def check_state(state: Any) -> None:
    """Check a saved KVCache's format number and top-level fields. `load_tokens` checks its tensors."""
    with loading("KVCache"):
        check_fields("its state", state, ["format"])
        format = checks.integer("format", state["format"], 1)
    if format > FORMAT:
        raise ValueError(
            f"this KVCache was saved in format {format}, and this kvops reads format {FORMAT}: upgrade kvops"
        )
    with loading("KVCache"):
        check_fields("its state", state, ["capacity", "window", "dtype", "length", "tokens"])
        length = checks.integer("length", state["length"], 0)
        if length > MAX_LENGTH:
            raise ValueError(f"length is {length}: expected at most {MAX_LENGTH}")
        if length and state["tokens"] is None:
            raise ValueError(f"it has no tokens for a length of {length}")


def upgraded(saved: Any, format: int) -> Any:
    """Convert the saved tokens from the file format numbered `format` to the current one."""
    if format == 1 and isinstance(saved, list):  # it has no centers
        return [entry | {"centers": None} if isinstance(entry, dict) else entry for entry in saved]
    return saved


def save_tokens(storage: Storage, first: int, length: int) -> list[dict[str, Any]]:
    """Encoded copies of the positions `first <= p < length`: a dict for the keys, one for the values."""
    saved = []
    for side, codec in enumerate(storage.format.codecs):
        data, scales, centers = tokens.read_stored(storage, side, first, length)
        data = data.view(codec.saved_dtype)
        saved.append({"data": data, "scales": scales, "centers": centers, "dtype": codec.read_dtype})
    return saved


def _check_part(name: str, x: Any, dtype: torch.dtype, shape: Sequence[int], device: torch.device) -> None:
    """Raise unless `x` is a tensor of exactly this dtype, shape and device."""
    checks.check_tensor(name, x)
    checks.check_dtype(name, x.dtype, [dtype])
    checks.check_shape(name, x, shape)
    checks.check_device(name, x, device)


def _centers(name: str, entry: dict[str, Any], codec: Codec, runs: range) -> torch.Tensor | None:
    """The saved centers, checked. Keys that were saved without any get zeros, which change no key."""
    data, centers, array = entry["data"], entry["centers"], codec.centers
    if centers is None and codec.scales and not data.is_meta and (entry["scales"] < 0).any():
        raise ValueError(f"{name} has negative scales, but no centers")
    if array is None:
        if centers is not None:
            raise ValueError(f"{name} has centers: expected none for its side and type")
        return None
    shape = (*data.shape[:2], len(runs), array.width)
    if centers is None:
        return data.new_zeros(shape, dtype=array.dtype)
    _check_part(f"{name}'s centers", centers, array.dtype, shape, data.device)
    return centers


def _check_tokens(saved: Any, dtype: torch.dtype | None, window: int | None) -> tuple[Format, int]:
    """Check what `save_tokens` wrote. Returns the cache's format, and the number of saved tokens."""
    if not isinstance(saved, list) or len(saved) != 2:
        raise ValueError("tokens is not a list of the keys and the values")
    for name, entry in zip("kv", saved, strict=True):
        check_fields(name, entry, ["data", "scales", "centers", "dtype"])
        checks.check_tensor(f"{name}'s data", entry["data"])
        checks.check_dtype(name, entry["dtype"], checks.FLOATS)
    k, v = (Layout(*signature(entry["data"]))._replace(dtype=entry["dtype"]) for entry in saved)
    format = tokens.format_of(k, v, dtype, window)
    for name, entry, codec in zip("kv", saved, format.codecs, strict=True):
        data, scales = entry["data"], entry["scales"]
        checks.check_dtype(name, entry["dtype"], [codec.read_dtype])
        checks.check_dtype(f"{name}'s data", data.dtype, [codec.saved_dtype])
        if codec.scales:
            _check_part(f"{name}'s scales", scales, codec.scales.dtype, data.shape[:3], data.device)
        elif scales is not None:
            raise ValueError(f"{name} has scales, but the cache's dtype is {dtype}")
    return format, tokens.plan_append(format, k, v).tokens


def load_tokens(
    saved: Any, length: int, capacity: int, dtype: torch.dtype | None, window: int | None
) -> tuple[Storage, int]:
    """Build a storage from what `save_tokens` wrote. Returns it, and the first position that it holds."""
    format, held = _check_tokens(saved, dtype, window)
    if held > length or held < min(length, window or length):
        raise ValueError(f"it has {held} tokens for a length of {length}")
    capacity = max(capacity, growth.with_headroom(format, held))
    if window is not None:
        ring = ring_slots(window)
        # In a ring that has wrapped, the first and last runs must not share a center's slot.
        least = max(held + CENTER_RUN - 1, ring) if held < length else max(held, min(capacity, ring))
        capacity = round_up(least, RING_GRANULE)

    storage, first = Storage(format, capacity), length - held
    for side, (entry, codec) in enumerate(zip(saved, format.codecs, strict=True)):
        centers = _centers("kv"[side], entry, codec, runs_of(first, length))
        tokens.write_stored(
            storage, side, first, Encoded(entry["data"].view(codec.data.dtype), entry["scales"], centers)
        )
    storage.set_length(length)
    return storage, first
