"""The two routes of a call: straight to its kernel, or through torch's dispatcher as a custom operator.

The direct route has the least host overhead. Autograd, torch.compile, tensor subclasses and other tracers
need the dispatcher, and `direct` decides between the two.

The operators never mutate a user's tensor, because Inductor silently misplaces the writes of an operator that
mutates a view. An operator returns a new tensor, and torch copies that into `out` or `dst`.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd import forward_ad

from kvops.ops.checks import check_tensor
from kvops.torch_internals import forward_ad_active, observed

_library = torch.library.Library("kvops", "DEF")
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
    tags: tuple[torch.Tag, ...] = (),
) -> Any:
    """Registers an operator in `torch.ops.kvops`, and returns it.

    `run` is the implementation, and `fake` gives the result's shape and dtype for tracing. `save` and
    `backward` are autograd's `setup_context` and backward functions. `torch.library.custom_op` would cost ten
    times the host time in each call.
    """
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kvops::{name}", fake, lib=_library)
    if backward is not None:
        torch.library.register_autograd(f"kvops::{name}", backward, setup_context=save, lib=_library)
    return getattr(torch.ops.kvops, name).default


def direct(*tensors: Any) -> bool:
    """Whether a kernel may be launched on these tensors' addresses, bypassing torch's dispatcher.

    That needs plain strided tensors, no gradient to record, and no compiler or tracer at work.
    """
    if torch.compiler.is_dynamo_compiling() or observed():
        return False
    for x in tensors:
        if (
            type(x) not in _PLAIN_TYPES
            or x.layout is not torch.strided
            or x.is_nested
            or x.is_neg()
            or x.is_conj()
        ):
            return False
        if x.requires_grad and torch.is_grad_enabled():
            return False
    return True


def check_inputs(**tensors: Any) -> None:
    """Raises unless each argument is a dense tensor with no forward-mode tangent.

    These are the first checks on the dispatcher's route, which non-tensors take too, since `direct` is False
    for them.
    """
    for name, x in tensors.items():
        check_tensor(name, x)
        if forward_ad_active() and forward_ad.unpack_dual(x).tangent is not None:
            raise RuntimeError(f"{name} has a forward-mode tangent, which kvops would lose")


def wants_gradient(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether autograd would record an operation on these tensors."""
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def check_in_place(operation: str, **tensors: Any) -> None:
    """`check_inputs` for an in-place operation, which also refuses tensors that need a gradient."""
    check_inputs(**tensors)
    for name, x in tensors.items():
        if wants_gradient([x]):
            raise RuntimeError(
                f"{name} requires a gradient, which {operation} would lose by writing in place: "
                "detach it, or call under torch.no_grad()"
            )
