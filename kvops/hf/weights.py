"""Telling whether a model still computes what it did."""

from collections.abc import Iterable
from typing import Any

import torch

from kvops.hf import evidence
from kvops.hf.packing import LENGTH, Trial


def checksums(tensors: Iterable[torch.Tensor]) -> list[int]:
    """A sum of each tensor's bits. Writes through `.data` and by fused optimizers leave no other trace."""
    sums = []
    for tensor in tensors:
        x = getattr(tensor, "to_local", tensor.detach)().detach()
        if type(x) is torch.Tensor and x.layout == torch.strided and not x.is_meta:
            x = x.reshape(-1).view(torch.uint8)
            sums.append((x if len(x) % 8 or x.storage_offset() % 8 else x.view(torch.int64)).sum())
    return torch.stack([each.to(sums[0].device) for each in sums]).tolist() if sums else []


def fingerprint(model: Any, fuse: bool) -> tuple[list[int], bytes]:
    """Checksums of the weights, and a few tokens' logits, which reflect adapters, settings and hooks."""
    with Trial(model, fuse) as trial:
        logits = trial.logits([evidence.some_tokens(model, LENGTH)])[0, -1]
    return checksums([*model.parameters(), *model.buffers()]), logits.float().cpu().numpy().tobytes()
