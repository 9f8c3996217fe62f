"""The mask function that transformers calls for `attn_implementation="kvops"`.

A causal or sliding-window mask becomes `Bounds`, which the kernel takes. Any other becomes a dense mask.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import masking_utils

from kvops.hf.layers.placeholders import Bounds, KeyCount, PaddingMask
from kvops.hf.model.origins import from_library
from kvops.hf.model.unsupported import Unsupported

_MASK_FUNCTIONS = (
    "causal_mask_function",
    "sliding_window_causal_mask_function",
    "sliding_window_overlay",
    "chunked_causal_mask_function",
    "chunked_overlay",
    "and_masks",
)


class Padding(NamedTuple):
    seq_starts: torch.Tensor | None = None  # [batch]: each row's left padding. None if no row is padded
    holes: torch.Tensor | None = None  # [batch, keys]: the mask as bools. None if all padding is on the left


def padding_of(attention_mask: torch.Tensor) -> Padding:
    """Describes the padding in `attention_mask`, [batch, keys]. It syncs with the device once."""
    real = attention_mask.bool()
    padded, has_holes = torch.stack([~real.all(), (real[:, :-1] & ~real[:, 1:]).any()]).tolist()
    return Padding((real.cumsum(1) == 0).sum(1) if padded else None, real if has_holes else None)


def _definition(function: Any) -> Any:
    """A mask function's code and closure, as a value that is equal for two closures that were built alike."""
    if isinstance(function, tuple):
        return tuple(map(_definition, function))
    if inspect.isfunction(function):
        enclosed = tuple(cell.cell_contents for cell in function.__closure__ or ())
        return function.__code__, _definition(enclosed)
    if isinstance(function, torch.Tensor):  # only a chunked mask has one: its rows' left padding
        return torch.Tensor
    return function if isinstance(function, int) else object()


def mask_functions_are_stock() -> bool:
    """Whether transformers' mask functions, with which `_is_plain` compares a mask, are all unpatched."""
    found = [(name, getattr(masking_utils, name)) for name in _MASK_FUNCTIONS]
    return all(inspect.isfunction(x) and from_library(x) and x.__code__.co_name == name for name, x in found)


def _is_plain(mask_function: Callable[..., Any], window: int | None, chunked: bool = False) -> bool:
    """Whether `mask_function` is transformers' causal mask, or its sliding or chunked mask of `window`.

    The window's size alone cannot tell, since a model may combine the mask with overlays of its own.
    """
    if window is None:
        return mask_function is masking_utils.causal_mask_function
    if torch.compiler.is_dynamo_compiling():
        return False
    if chunked:
        expected = masking_utils.chunked_causal_mask_function(window, torch.Tensor())
    else:
        expected = masking_utils.sliding_window_causal_mask_function(window)
    return _definition(mask_function) == _definition(expected)


def make_mask(**arguments: Any) -> Bounds | torch.Tensor | None:
    """The attention mask for one forward pass, from the arguments of transformers' `eager_mask`.

    Returns `Bounds` if they can express the mask, and else the additive [batch, 1, queries, keys] mask.
    """
    bounds = _as_bounds(**arguments)
    return masking_utils.eager_mask(**arguments) if bounds is None else bounds


def _as_bounds(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int | KeyCount,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | Bounds | None = None,
    local_size: int | None = None,
    **kwargs: Any,
) -> Bounds | None:
    """The mask as `Bounds`, or None if it needs a dense mask. `attention_mask` is [batch, keys].

    If `kv_length` is a `KeyCount`, the keys stay in kvops' cache and no dense mask can be built, so a mask
    that `Bounds` cannot express raises `Unsupported`.
    """
    if isinstance(attention_mask, Bounds):
        return attention_mask
    if isinstance(kv_length, KeyCount):
        as_given = attention_mask is None or isinstance(attention_mask, PaddingMask)
        if not (kv_length.compiled or (as_given and _is_plain(mask_function, local_size, kv_length.chunked))):
            raise Unsupported("its mask is not a plain causal or sliding one")
        return Bounds(local_size, seq_starts=None if attention_mask is None else kv_length.seq_starts)

    if not _is_plain(mask_function, local_size):
        return None
    end = q_offset + q_length
    known = isinstance(end, int) and end - kv_offset == kv_length
    lengths = None if known else torch.as_tensor(end - kv_offset, device=kwargs["device"]).expand(batch_size)
    if attention_mask is None:
        return Bounds(local_size, kv_length, lengths)
    if not torch.compiler.is_dynamo_compiling() and attention_mask.shape == (batch_size, int(end)):
        starts, holes = padding_of(attention_mask)
        if holes is None:
            return Bounds(local_size, kv_length, lengths, None if starts is None else starts - kv_offset)
    return None
