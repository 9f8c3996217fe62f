"""Lazy tensors, whose computation waits for the next operation so that one kernel can do both.

The fused forwards in this folder return them. The model's own forward still runs, and decides what is
computed: an operation that cannot be fused first turns the lazy tensor into an ordinary one.
"""

from typing import Any

import torch
from torch.nn import Module

from kvops.ops.layers import fused
from kvops.ops.sum.sum import sum as strided_sum
from kvops.torch_internals import map_instances, tensor_without_data


class Deferred(torch.Tensor):
    """A pending operation on `x`, whose result has the shape and the dtype of `x`.

    The tensor has no storage. `result` is None until the operation has run.
    """

    x: torch.Tensor
    result: torch.Tensor | None

    def __new__(cls, x: torch.Tensor, *args: Any) -> Any:
        self = tensor_without_data(cls, x, x.dtype)
        self.x, self.result = x, None
        return self

    def compute(self) -> torch.Tensor:
        """Runs the pending operation by itself, with no fusion."""
        raise NotImplementedError

    def fuse(self, operation: str, *args: Any) -> torch.Tensor | None:
        """The result of `self.operation(*args)` if it can be fused or deferred further, else None."""
        raise NotImplementedError

    def set_result(self, result: torch.Tensor) -> None:
        """Records the operation's result, whether `compute` or a fused kernel produced it."""
        vars(self).clear()  # free the operands, which are large in a prefill
        self.result = result

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Offers each torch call to `fuse`, and runs it on ordinary tensors if it cannot be fused."""
        operands = args
        if func.__name__ in ("add", "mul") and len(args) == 2 and not isinstance(args[0], Deferred):
            operands = args[::-1]  # both commute, so put the deferred operand first
        if operands and isinstance(operands[0], Deferred) and not kwargs:
            result = operands[0].fuse(func.__name__, *operands[1:])
            if result is not None:
                return result
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Calls `func` with each deferred argument replaced by its computed result."""
        args, kwargs = map_instances(Deferred, computed, (args, kwargs or {}))
        return func(*args, **kwargs)


def computed(x: Any) -> Any:
    """The ordinary tensor that a `Deferred` stands for, computed now if need be. Else `x` itself."""
    if not isinstance(x, Deferred):
        return x
    if x.result is None:
        x.set_result(x.compute())
    return x.result


def is_pending(x: Any, kind: type[Deferred]) -> bool:
    """Whether `x` is a deferred tensor of this kind whose operation has not run yet."""
    return isinstance(x, kind) and x.result is None


class Summed(Deferred):
    """The sum of a split-K product's partial results, left for the next norm's kernel to add up.

    `parts` is [splits, ..., hidden], and the sum is [..., hidden]. `x` is the first part, kept for its shape.
    """

    parts: torch.Tensor
    result_dtype: torch.dtype

    def __new__(cls, parts: torch.Tensor, dtype: torch.dtype) -> Any:
        self = tensor_without_data(cls, x := parts[0], dtype)
        self.x, self.result, self.parts, self.result_dtype = x, None, parts, dtype
        return self

    def compute(self) -> torch.Tensor:
        return strided_sum(self.parts, 0, out=torch.empty_like(self.x, dtype=self.result_dtype))

    def fuse(self, operation: str, *args: Any) -> torch.Tensor | None:
        """A reshape stays deferred, and an addition to a `Residual` joins that residual."""
        reshapes = operation in ("view", "reshape") and args and all(type(x) is int for x in args)
        if reshapes and self.result is None:
            return Summed(self.parts.view(len(self.parts), *args), self.result_dtype)
        if operation == "add" and len(args) == 1 and isinstance(args[0], Residual):
            return args[0].fuse(operation, self)
        return None


def deferred_sum(parts: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The sum of `parts`, [splits, ..., hidden], as `dtype`. It is deferred unless there is nothing to do."""
    return parts[0] if len(parts) == 1 and parts.dtype == dtype else Summed(parts, dtype)


class Residual(Deferred):
    """`x + branch`, left for the next norm's kernel to add. Adding to a Residual gives another Residual.

    With no `branch` it is just `x`, marked so that the model's next residual add is deferred.
    """

    def __init__(self, x: torch.Tensor, branch: torch.Tensor | None = None) -> None:
        self.branch = branch
        if branch is None:
            self.set_result(x)

    def compute(self) -> torch.Tensor:
        return self.x.add(computed(self.branch))

    def fuse(self, operation: str, *args: Any) -> torch.Tensor | None:
        """Defers `self + branch`, if the norm's kernel can add the two and the sum has this dtype."""
        if operation != "add" or len(args) != 1:
            return None
        x, (branch,) = computed(self), args
        like = branch.x if is_pending(branch, Summed) else (branch := computed(branch))
        if not (fused.can_fuse_mixed_dtypes(x, like) and x.shape == like.shape):
            return None
        dtype = like.dtype if like is branch else branch.result_dtype
        return Residual(x, branch) if x.dtype in (dtype, torch.float32) else None


class Activated(Deferred):
    """`activation(x)`, left for the kernel that multiplies it by the MLP's `up` projection."""

    def __init__(self, x: torch.Tensor, activation: Module, gelu: bool) -> None:
        self.activation, self.gelu = activation, gelu

    def compute(self) -> torch.Tensor:
        return self.activation(self.x)

    def fuse(self, operation: str, *args: Any) -> torch.Tensor | None:
        """Computes `activation(x) * up` in one kernel."""
        if operation != "mul" or self.result is not None or len(args) != 1:
            return None
        alike = fused.can_fuse(self.x, up := args[0]) and self.x.shape == up.shape
        return fused.gated(self.x, up, self.gelu) if alike else None


class Normed(Deferred):
    """The RMSNorm of each head of `x`, left for the RoPE kernel to apply."""

    def __init__(self, x: torch.Tensor, norm: fused.Norm) -> None:
        self.head_norm = norm

    def compute(self) -> torch.Tensor:
        return fused.rms_norm(self.x, self.head_norm)[1]

    def fuse(self, operation: str, *args: Any) -> torch.Tensor | None:
        """Stays deferred through the transpose to [batch, heads, tokens, head_dim] that comes before RoPE."""
        if operation == "transpose" and self.result is None and args == (1, 2):
            return Normed(self.x.transpose(1, 2), self.head_norm)
        return None
