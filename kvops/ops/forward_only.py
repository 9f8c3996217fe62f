"""Making a backward pass through an inference-only result raise, rather than silently drop gradients.

The caches, attention and graph replays have no backward pass, and wrap their results in `forward_only`.
"""

from typing import Any

import torch

from kvops.ops.library import define, wants_gradient


def _raise_no_backward(grad: torch.Tensor) -> torch.Tensor:
    raise RuntimeError(
        "kvops' caches, attention and layers are for inference and have no backward pass: "
        "detach their inputs, or train without them (in transformers, use_cache=False)"
    )


# An operator, so that torch.compile can trace the backward pass, and only running that pass raises.
_no_gradient = define(
    "no_gradient(Tensor grad) -> Tensor", _raise_no_backward, lambda grad: grad.new_empty(())
)


class _ForwardOnly(torch.autograd.Function):
    """The identity on `result`, which autograd sees as a function of `inputs`. Its backward pass raises."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.inputs = [(x.shape, x.dtype) for x in inputs]
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        """Raises when run. When only traced, returns gradients of the inputs' shapes and dtypes."""
        raising_grad = _no_gradient(grad)
        return None, *(raising_grad.to(dtype).expand(shape) for shape, dtype in ctx.inputs)


def forward_only(result: torch.Tensor, *inputs: torch.Tensor | None) -> torch.Tensor:
    """`result`, linked in autograd to the `inputs` that require a gradient, so that a backward pass raises.

    If no input requires a gradient, `result` is returned unchanged.
    """
    tracked: list[torch.Tensor] = []
    for x in inputs:
        # torch.compile cannot pass one tensor to a Function twice.
        if x is not None and wants_gradient([x]) and not any(x is other for other in tracked):
            tracked.append(x)
    return _ForwardOnly.apply(result, *tracked) if tracked else result
