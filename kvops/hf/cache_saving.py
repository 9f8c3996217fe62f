"""Loading a saved `kvops.hf.Cache`: checks its fields, and turns them into this release's attributes.

The saved state is a dict of fields for the cache and one for each layer. The format's number is in the
layers' KVCaches. Unknown entries are attributes that a user or transformers set, and are kept unchanged.
"""

from typing import Any

from transformers.cache_utils import Cache as BaseCache

from kvops.cache.access import storage_of, window_of
from kvops.cache.kv_cache import KVCache
from kvops.cache.saving import check_fields, loading
from kvops.ops import checks

State = dict[str, Any]

WHAT = "kvops.hf.Cache"


def load_layer(state: Any, *, sliding: bool) -> State:
    """Check a saved layer's `state`, and return the layer's attributes. A damaged one raises ValueError."""
    with loading(WHAT):
        check_fields("a layer", state, ["kv", "is_initialized"])
        kv = state["kv"]
        if not isinstance(kv, KVCache):
            raise TypeError(f"a layer's kv is a {type(kv).__name__}: expected a KVCache")
        window = None
        if sliding:
            check_fields("a sliding layer", state, ["sliding_window", "record_past", "_last_crop"])
            window = checks.integer("sliding_window", state["sliding_window"], 1)
            checks.integer("_last_crop", state["_last_crop"], 0)
            _check_flag("record_past", state)
        if window_of(kv) != window:
            raise ValueError(f"a layer's window is {window}, but its tokens' is {window_of(kv)}")
        if not _check_flag("is_initialized", state):
            return state
        check_fields("a layer", state, ["dtype"])
        checks.check_dtype("a layer", state["dtype"], checks.FLOATS)
    storage = storage_of(kv)
    return state if storage is None else state | {"device": storage.format.device}  # after map_location


def load_cache(state: Any) -> State:
    """Check a saved cache's `state`, and return its attributes, with any that transformers added later."""
    with loading(WHAT):
        check_fields("its state", state, ["layers"])
        layers = state["layers"]
        if not isinstance(layers, list):
            raise TypeError(f"layers is a {type(layers).__name__}: expected a list")
        for i, layer in enumerate(layers):
            if not hasattr(layer, "reorder_cache"):
                raise TypeError(f"layers[{i}] is a {type(layer).__name__}: expected a cache layer")
    return vars(BaseCache(layers=layers)) | state


def _check_flag(name: str, state: State) -> bool:
    """Return `state[name]`, which must be a bool."""
    if not isinstance(state[name], bool):
        raise TypeError(f"{name} is {state[name]!r}: expected True or False")
    return state[name]
