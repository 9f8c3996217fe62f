"""A user's edits to the `keys` and `values` of a `kvops.hf.Cache` layer, applied when the layer is next used.

An edit cannot be applied at once: keys and values are assigned one after the other, and the user may write to
a tensor after assigning it.
"""

from collections.abc import Callable
from typing import Any

import torch

from kvops.cache.access import dtype_of, is_view_of, overwrite, window_of
from kvops.cache.kv_cache import KVCache
from kvops.ops import checks

Edits = dict[int, Any]  # the tensor, or None, that stands for each side: 0 for the keys, 1 for the values


def checked(name: str, x: torch.Tensor | None) -> torch.Tensor | None:
    """Return `x`, which is assigned to a layer: None, or floats of [batch, kv_heads, tokens, head_dim]."""
    if x is not None:
        checks.check_tensor(name, x)
        checks.check_four_axes(name, x)
        checks.check_dtype(name, x.dtype, checks.FLOATS)
    return x


def apply(edits: Edits, kv: KVCache, stored: Callable[[int], Any]) -> KVCache:
    """Return `kv` edited in place if the shapes are unchanged, else a new KVCache. Errors leave `kv` intact.

    `stored(side)` gives the layer's keys (0) or values (1) without the edits.
    """
    old = [stored(side) for side in (0, 1)]
    k, v = new = [edits.get(side, old[side]) for side in (0, 1)]
    if list(map(_shape_and_device, new)) == list(map(_shape_and_device, old)):
        # Both are read before either is written: they may be views of each other's storage.
        changed = {i: x.clone() for i, x in edits.items() if x is not None and not _same(x, old[i])}
        for side, x in changed.items():
            overwrite(kv, side, x)
            if is_view_of(edits[side], kv):  # a view may just have been overwritten itself
                del edits[side]
        return kv

    fresh = KVCache(window=(window := window_of(kv)), dtype=dtype_of(kv))
    if k is None and v is None:
        return fresh
    if k is None or v is None or (len(k), k.shape[2]) != (len(v), v.shape[2]):
        raise ValueError(
            f"this layer was given keys of {_shape(k)} and values of {_shape(v)}: "
            "expected the same rows and tokens in both. Assign the other one too"
        )
    if window is not None and (k.shape[2] != kv.length > 0 or k.shape[2] >= window):
        raise ValueError(
            f"a sliding layer at position {kv.length} was given keys of {_shape(k)}: it cannot tell "
            f"their positions, so expected {_shape(old[0])}"
        )
    fresh.append(k, v)
    return fresh


def _shape_and_device(x: torch.Tensor | None) -> Any:
    return None if x is None else (x.shape, x.device)


def _shape(x: torch.Tensor | None) -> list[int] | None:
    """A tensor's shape for an error message."""
    return None if x is None else list(x.shape)


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Equality, with NaN equal to NaN. Unchanged tokens must be skipped, or 8-bit ones round again."""
    return bool(((a == b) | (a.isnan() & b.isnan())).all())
