"""Shared argument checks. Each error names the argument, its value and what was expected."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch

from kvops.formats.layout import Layout
from kvops.ops.overlap import check_no_self_overlap

INTEGERS = (
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
COMPLEX = (torch.complex32, torch.complex64, torch.complex128)
COPYABLE = (torch.bool, *INTEGERS, *FP8, *FLOATS, *COMPLEX)

# A check that reads only shape, dtype and device takes a plan's `Layout` or a tensor that is being traced.
Shaped = Layout | torch.Tensor


def check_tensor(name: str, x: Any) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}: expected a torch.Tensor")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(
            f"{name} is {'nested' if x.is_nested else x.layout}: expected a dense, strided tensor"
        )


def check_dtype(name: str, dtype: Any, allowed: Collection[torch.dtype]) -> None:
    if not isinstance(dtype, torch.dtype) or dtype not in allowed:
        names = ", ".join(str(option).removeprefix("torch.") for option in allowed)
        raise TypeError(f"{name} has dtype {dtype!r}: expected one of {names}")


def check_device(name: str, x: Shaped, device: torch.device) -> None:
    if x.device != device:
        raise ValueError(f"{name} is on {x.device}: expected {device}")


def check_shape(name: str, x: Shaped, shape: Sequence[int]) -> None:
    if tuple(x.shape) != tuple(shape):
        raise ValueError(f"{name} has shape {list(x.shape)}: expected {list(shape)}")


def check_same_except(name: str, x: Shaped, shape: Sequence[int], dim: int) -> None:
    """Raises unless `x` has `shape` along every axis but `dim`."""
    if len(x.shape) != len(shape) or any(x.shape[i] != size for i, size in enumerate(shape) if i != dim):
        raise ValueError(f"{name} has shape {list(x.shape)}: expected {list(shape)}, except along dim {dim}")


def check_axes(name: str, x: Shaped, axes: Sequence[str]) -> None:
    if len(x.shape) != len(axes):
        raise ValueError(f"{name} has shape {list(x.shape)}: expected [{', '.join(axes)}]")


def check_four_axes(name: str, x: Shaped) -> None:
    check_axes(name, x, ("batch", "heads", "tokens", "head_dim"))


def check_conversion(name: str, source: torch.dtype, target: torch.dtype) -> None:
    """Raises unless kvops can copy `source` to `target`. Complex to real is refused."""
    check_dtype(name, source, COPYABLE)
    if source.is_complex and not target.is_complex:
        raise TypeError(f"{name} is {source}, and {target} would lose its imaginary part: take .real first")


def check_out(out: Shaped, shape: Sequence[int], device: torch.device) -> None:
    """Validates an `out` argument: its device, its shape and, for a `Layout`, self-overlap."""
    check_device("out", out, device)
    check_shape("out", out, shape)
    if isinstance(out, Layout):
        check_no_self_overlap("out", out)


def can_hold(target: torch.dtype, source: torch.dtype) -> bool:
    """`torch.can_cast`, which torch.compile cannot trace."""
    kinds = [
        3 if x.is_complex else 2 if x.is_floating_point else int(x != torch.bool) for x in (target, source)
    ]
    return kinds[0] >= kinds[1]


def check_castable(result: torch.dtype, out: torch.dtype) -> None:
    """torch's rule for `out`: it may narrow a result, but not turn floats into integers."""
    check_dtype("out", out, COPYABLE)
    if not can_hold(out, result):
        raise TypeError(f"out has dtype {out}: expected one that can hold {result}")


def integer(name: str, value: Any, least: int | None = None) -> int:
    """The argument `value` as an int, which must be at least `least`.

    numpy's integers and 0-d integer tensors are accepted; bools and floats are not.
    """
    if type(value) is not int and not isinstance(value, torch.SymInt):
        try:
            if isinstance(value, bool):
                raise TypeError
            value = operator.index(value)
        except TypeError:
            raise TypeError(f"{name} is {value!r}: expected an integer") from None
    if least is not None and value < least:
        raise ValueError(f"{name} is {value}: expected at least {least}")
    return value


def axis(dim: int, ndim: int) -> int:
    """`dim`, which may be negative, as an axis from 0 to `ndim - 1`. Raises an IndexError if out of range."""
    if not -ndim <= dim < ndim:
        expected = f"{-ndim} to {ndim - 1}" if ndim else "a tensor that has axes"
        raise IndexError(f"dim is {dim} for a tensor of {ndim} axes: expected {expected}")
    return dim % ndim


def promote(name: str, dtypes: Sequence[torch.dtype]) -> torch.dtype:
    """The common dtype by torch's promotion rules. Raises if there is none, as for fp8 with fp16."""
    common = dtypes[0]
    for dtype in dtypes:
        check_dtype(name, dtype, COPYABLE)
        try:
            common = torch.promote_types(common, dtype)
        except RuntimeError:
            raise TypeError(f"{name} mix {common} and {dtype}, which have no common type") from None
    return common
