"""The torch function modes that probes.py runs under: one for full precision, and one that traces calls."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from kvops.interrupts import holding
from kvops.torch_internals import map_instances

P = ParamSpec("P")
T = TypeVar("T")

_MKLDNN: Any = torch.backends.mkldnn
# Patterns for the names of torch functions, without leading and trailing underscores.
_PRODUCTS = re.compile(r"linear|r?matmul|(add|b|badd|addb)?mm|(add)?mv|einsum|tensordot")
_DRAWS = re.compile(r"rand.*|uniform|normal|bernoulli|multinomial|exponential|gumbel_softmax")
_PIECEWISE = re.compile(
    r"clamp.*|clip|[af]?(min|max)(imum)?|aminmax|msort|(nan)?(median|quantile)|.*relu6?|[cs]?elu|hard.*|.*shrink"
    r"|threshold|heaviside|abs(olute)?|sign|sgn|copysign|round|floor.*|ceil|trunc|frac|f?mod|remainder"
    r"|nan_to_num|normalize|renorm|tolist|numpy|bool|int|equal|allclose|is_nonzero"
)


def _tensors(values: Any) -> list[torch.Tensor]:
    """The tensors in a list or a tuple, or in a single value."""
    values = values if isinstance(values, tuple | list) else [values]
    return [x for x in values if isinstance(x, torch.Tensor)]


class _FullPrecision(TorchFunctionMode):
    """Keeps products and new tensors in full precision, whatever torch's default dtype and matmul precision.

    Those settings are global, so changing them would affect other threads. A mode acts on this thread alone.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Runs matrix products in fp64, and makes factories return fp32 unless they are given a dtype."""
        kwargs = kwargs or {}
        # No setting rounds fp64. A convolution in fp64 is slow, so fp32 stays where it is exact.
        conv_rounds = func is torch.conv1d and _MKLDNN.conv.fp32_precision in ("tf32", "bf16")
        if conv_rounds or _PRODUCTS.fullmatch(func.__name__.strip("_")):
            dtype = next(x for arg in (*args, *kwargs.values()) for x in _tensors(arg)).dtype
            args, kwargs = map_instances(torch.Tensor, torch.Tensor.double, (args, kwargs))
            return func(*args, **kwargs).to(dtype)
        result = func(*args, **kwargs)
        is_factory = func in (torch.zeros, torch.ones, torch.full, torch.eye, torch.arange, torch.tensor)
        if is_factory and result.is_floating_point() and kwargs.get("dtype") is None:
            return func(*args, **kwargs | {"dtype": torch.float32})
        return result


def in_full_precision(probe: Callable[P, T]) -> Callable[P, T]:
    """A decorator that makes a probe's verdict independent of autocast and of torch's global settings."""

    @functools.wraps(probe)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        with torch.autocast("cpu", enabled=False), torch.no_grad():
            return holding(_FullPrecision(), functools.partial(probe, *args, **kwargs))

    return wrapper


class Trace(TorchFunctionMode):
    """Records what random inputs might miss in the code under it, such as a clamp that seldom acts."""

    def __init__(self) -> None:
        super().__init__()
        self.branches: list[str] = []  # calls that compare, select, round or read floats
        self.limits: set[float] = set()  # the constants in those calls, other than 0 and infinity
        self.leaves_autocast = False  # whether a call ran with autocast off
        self.product_dtypes: set[torch.dtype] = set()  # of the operands of matrix products

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Runs one torch call and records it. A call that draws random numbers raises a ValueError."""
        name, values = func.__name__.strip("_"), [*args, *(kwargs or {}).values()]
        if _DRAWS.fullmatch(name) or ("dropout" in name and all(values[1:3])):  # `p` and `training`
            raise ValueError("the module is random")  # before it advances the user's generator
        result = func(*args, **kwargs or {})
        floats = [x for x in _tensors(values) if x.is_floating_point()]
        discrete = any(not x.is_floating_point() for x in _tensors(result))  # a mask, or indices
        if floats and (discrete or isinstance(result, float) or _PIECEWISE.fullmatch(name)):
            self.branches.append(name)
            self.limits |= {x for x in values if isinstance(x, int | float) and 0 < abs(x) < math.inf}
        if _PRODUCTS.fullmatch(name):
            self.product_dtypes |= {x.dtype for x in floats}
        self.leaves_autocast |= not torch.is_autocast_enabled("cpu")
        return result


def traced(function: Callable[..., Any], *args: Any) -> tuple[Any, Trace]:
    """Calls `function(*args)`, and returns its result with the trace of its torch calls."""
    return holding(trace := Trace(), function, *args), trace


def traced_in_fp16(function: Callable[..., Any], inputs: list[torch.Tensor]) -> tuple[Any, Trace]:
    """As `traced`, on fp16 copies of `inputs` and under fp16 autocast.

    Some modules clamp only in fp16, and some compute in fp32 whatever their input.
    """
    with torch.autocast("cpu", torch.float16):
        return traced(function, *(x.half() for x in inputs))
