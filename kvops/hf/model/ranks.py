"""The few values that the ranks of a distributed model must agree on, so that all run the same passes."""

from typing import Any

import torch
from torch import distributed

from kvops.hf.model import internals
from kvops.hf.model.types import UserModel


def min_over_ranks(model: UserModel, value: int) -> int:
    """The minimum of `value` over tensor-parallel ranks, which must all follow the same schedule."""
    group = internals.tensor_parallel_group(model)
    return value if group is None else _all_reduce_min(value, model.device, group)


def data_parallel_rank(model: UserModel) -> int:
    """The index of the model replica that this process belongs to; 0 without torch.distributed."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return 0
    return distributed.get_rank() // (getattr(model, "tp_size", None) or 1)


def all_are_done(model: UserModel, done: bool) -> bool:
    """Whether every rank is `done`. Under FSDP or ZeRO-3, a rank must keep running passes until then."""
    return bool(_all_reduce_min(done, model.device, None)) if internals.is_sharded(model) else done


def _all_reduce_min(value: int, device: torch.device, group: Any) -> int:
    x = torch.tensor(int(value), device=device)
    distributed.all_reduce(x, distributed.ReduceOp.MIN, group)
    return int(x)
