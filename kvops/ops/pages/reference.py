"""Writing and copying pages in plain torch: the back end where Triton cannot run, and what a tracer sees.

No shape depends on a tensor's values, so nothing here waits for the device. Nothing checks an argument.
"""

from collections.abc import Sequence

import torch

from kvops.ops.attention.reference import by_head
from kvops.ops.copy.reference import convert


def _put(target: torch.Tensor, indices: Sequence[torch.Tensor], x: torch.Tensor, valid: torch.Tensor) -> None:
    """`target[indices] = x`, in the entries that are `valid` [n]. `x` is [n, ...].

    An entry that is not valid repeats the first that is. If none is, all rewrite the first place.
    """
    entry = torch.where(valid, torch.arange(len(valid), device=valid.device), valid.int().argmax())
    indices = [index[entry] * valid[entry] for index in indices]
    kept = valid[entry].view(-1, *[1] * (x.ndim - 1))
    target.index_put_(tuple(indices), torch.where(kept, x[entry], target[tuple(indices)]))


def write_pages(
    pages: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
    slots: torch.Tensor,
    scales: Sequence[float | torch.Tensor | None],
) -> None:
    """`kvops.write_pages`. Each sequence is for the keys and the values."""
    slots, (count, page_size) = slots.long(), pages[0].shape[:2]
    valid = (slots >= 0) & (slots < count * page_size)
    for target, x, scale in zip(pages, inputs, scales, strict=True):
        if target.numel() and len(slots):
            x = x.float() / by_head(scale, x.device) if target.dtype.itemsize == 1 else x
            _put(target, (slots // page_size, slots % page_size), convert(x, target.dtype), valid)


def copy_pages(
    dsts: Sequence[torch.Tensor], srcs: Sequence[torch.Tensor], targets: torch.Tensor, sources: torch.Tensor
) -> None:
    """`kvops.copy_pages`, on a list of layers."""
    targets, sources = targets.long(), sources.long()
    for dst, src in zip(dsts, srcs, strict=True):
        if dst.numel() and src.numel() and len(targets):
            valid = (targets >= 0) & (targets < len(dst)) & (sources >= 0) & (sources < len(src))
            x = src[(sources * valid).to(src.device)].to(dst.device)
            _put(dst, [targets.to(dst.device)], x, valid.to(dst.device))
