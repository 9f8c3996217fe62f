"""Telling whether a model still computes what it did."""

from collections.abc import Iterable
from typing import Any

import torch

from kvops.hf import evidence
from kvops.hf.packing import LENGTH, Trial

COLUMNS = 1021  # a prime, so that rows which change places change columns


def checksum(tensors: Iterable[torch.Tensor]) -> int:
    """Of the tensors' bits and their order. Writes by `.data` or a fused optimizer leave no other trace."""
    sums = []
    for tensor in tensors:
        x = getattr(tensor, "to_local", tensor.detach)().detach()
        if type(x) is torch.Tensor and x.layout == torch.strided and not x.is_meta:
            x = x.reshape(-1).view(torch.uint8)
            words = x if len(x) % 8 or x.storage_offset() % 8 else x.view(torch.int64)
            whole = len(words) // COLUMNS * COLUMNS
            sums += [words[:whole].view(-1, COLUMNS).sum(0), words[whole:].long()]
    if not sums:
        return 0
    joined = torch.cat([each.to(sums[0].device) for each in sums])
    return int((joined * torch.arange(1, 2 * len(joined), 2, device=joined.device)).sum())


def fingerprint(model: Any, fuse: bool) -> tuple[int, bytes]:
    """A checksum of the weights, and a few tokens' logits, which reflect adapters, settings and hooks."""
    with Trial(model, fuse) as trial:
        logits = trial.logits([evidence.some_tokens(model, LENGTH)])[0, -1]
    return checksum([*model.parameters(), *model.buffers()]), logits.float().cpu().numpy().tobytes()
