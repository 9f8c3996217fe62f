"""The sums in plain torch: the back end where Triton cannot run. Nothing here checks an argument."""

from collections.abc import Iterable, Sequence

import torch

_COLUMNS = 1021  # a prime, so that swapping two rows of a weight changes the column sums


def sum(
    out: torch.Tensor, x: torch.Tensor, dims: Sequence[int], beta: float, accumulator: torch.dtype
) -> None:
    """`out = x.sum(dims) + beta * out`, summed in `accumulator`. With `beta == 0`, `out` is not read."""
    total = x.to(accumulator).sum(tuple(dims)).reshape(out.shape)
    if beta:
        if out.is_floating_point() and not total.is_floating_point():
            total = total.double()
        total = total + beta * out.to(total.dtype)
    out.copy_(total)


def column_sums(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    """A checksum of the tensors' bytes, as an int64 vector: their words summed in _COLUMNS columns."""
    sums = []
    for x in tensors:
        x = x.reshape(-1).view(torch.uint8)
        words = x if len(x) % 8 or x.storage_offset() % 8 else x.view(torch.int64)
        whole = len(words) // _COLUMNS * _COLUMNS
        sums += [words[:whole].view(-1, _COLUMNS).sum(0), words[whole:].long()]
    return torch.cat([x.to(sums[0].device) for x in sums] or [torch.empty(0, dtype=torch.int64)])
