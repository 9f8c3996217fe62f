"""Every private torch name that kvops uses, each with its reason."""

import contextlib
import operator
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import _pytree

# A launch needs these two at every call. The public route builds a Stream object, which takes
# longer than the launch's own Python. CPU builds of torch lack them, and never call them.
current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)

# Takes a tuple. A kernel's write is invisible to autograd unless the version is bumped.
bump_versions = torch._C._increment_version
# Counts the in-place writes to a tensor.
version = operator.attrgetter("_version")

# Takes a type, a function for its instances, and nested containers.
map_instances = _pytree.tree_map_only
# Inside it, a tensor subclass acts as a plain tensor.
as_plain_tensors = torch._C.DisableTorchFunctionSubclass

# Takes the arguments of `Tensor.to`, and gives its device and dtype first.
parse_to: Any = torch._C._nn._parse_to

# What every module has in its `__dict__` for torch's own use, and the part that acts on a forward pass.
MODULE_STATE = frozenset(vars(torch.nn.Module())) - {"training"}
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
MODULE_TABLES = ("_modules", "_parameters", "_buffers", *HOOK_TABLES)
# The method that a module's call looks up on the instance. It runs the hooks, and then `forward`.
CALL_WITH_HOOKS = "_call_impl"

_guards: Any = torch._C._dynamo.guards
_dispatch_modes = torch._C._len_torch_dispatch_stack
_functorch_active = torch._C._are_functorch_transforms_active
_jit_tracing = torch._C._is_tracing


def forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def observed() -> bool:
    """Whether a tracer or transform is watching the dispatcher. No public call tells."""
    return bool(_dispatch_modes() or _functorch_active() or _jit_tracing() or forward_ad._current_level >= 0)


def ambient_hooks() -> list[Any]:
    """What acts on every module's forward pass, or on every torch function."""
    modules = torch.nn.modules.module
    modes = torch.overrides._get_current_function_mode_stack()
    return [modules._global_forward_pre_hooks, modules._global_forward_hooks, modes]


def remove_pre_hooks(module: torch.nn.Module, unwanted: Callable[[Any], bool]) -> None:
    """A copy of a module has its hooks, but no handle to them."""
    for key in [key for key, hook in module._forward_pre_hooks.items() if unwanted(hook)]:
        del module._forward_pre_hooks[key]


def hooks_of(module: torch.nn.Module, *, before: bool = True) -> list[Any]:
    """The module's forward hooks, and with `before` its forward pre-hooks too."""
    return [*module._forward_hooks.values(), *(module._forward_pre_hooks.values() if before else ())]


def tensor_without_data(cls: type, like: torch.Tensor, dtype: torch.dtype) -> Any:
    """An instance of a tensor subclass that has a shape, a type and a device, but no memory."""
    return torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=dtype, device=like.device)


def non_owning_alias(x: torch.Tensor) -> torch.Tensor:
    """An alias of `x` that does not keep its memory allocated, as in Inductor's CUDA graphs.

    Anything but a plain float tensor is returned as it is.
    """
    if type(x) is not torch.Tensor or x.layout != torch.strided or not x.is_floating_point() or x.is_neg():
        return x
    owner = x.untyped_storage()
    storage: Any = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), x.device, owner.nbytes())
    return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())


def uncompiled(x: Any) -> Any:
    """The module or function inside `torch.compile`'s wrapper; anything else as it is."""
    if isinstance(x, torch.nn.Module):
        return x._modules.get("_orig_mod", x)
    while isinstance(x, types.FunctionType) and x.__globals__.get("__name__", "").startswith("torch._dynamo"):
        if (inner := getattr(x, "_torchdynamo_orig_callable", x)) is x:
            break
        x = inner
    return x


def is_compiled_module(kind: type) -> bool:
    return kind.__name__ == "OptimizedModule"


def wrapped_tensors(x: torch.Tensor) -> list[Any]:
    """What a subclass with no memory of its own holds, as torchao's and DTensor do."""
    names = x.__tensor_flatten__()[0] if hasattr(x, "__tensor_flatten__") else ()
    return [getattr(x, name) for name in names]


def is_compile_error(error: BaseException) -> bool:
    return isinstance(error, torch._dynamo.exc.TorchDynamoException)


def has_compiled(code: types.CodeType) -> bool:
    """Whether torch.compile holds any variant of `code`."""
    return bool(torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code))


def matcher(*tensors: torch.Tensor) -> Callable[..., bool]:
    """A test that distinct tensors are like these in all but address and values, and dispatch alike.

    It is torch.compile's own guard: one call into C++, in place of twenty from Python.
    """
    sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def empty_strided(shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty_strided`; on the current GPU, by the route Inductor takes past the argument parser."""
    if device.type == "cuda" and device.index == current_device():
        return _guards._empty_strided_cuda(shape, strides, dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def abandon_capture(graph: torch.cuda.CUDAGraph, device: int, pool: Any) -> None:
    """End a capture that failed.

    Once CUDA has invalidated one, `capture_end` raises before it has told the allocator and the
    random generator, and every later random number in the process is an error.
    """
    with warnings.catch_warnings(action="ignore"):  # of empty graphs
        try:
            graph.capture_end()
        except RuntimeError:
            with contextlib.suppress(RuntimeError):  # newer releases have done it
                torch._C._cuda_endAllocateToPool(device, pool)
                torch._C._cuda_releasePool(device, pool)
            empty_graph = torch.cuda.CUDAGraph()
            empty_graph.capture_begin(capture_error_mode="thread_local")
            empty_graph.capture_end()


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """In one launch for each dtype and device, where a loop would take one for each tensor."""
    for kind in {(x.dtype, x.device) for x in targets}:
        indices = [i for i, x in enumerate(targets) if (x.dtype, x.device) == kind]
        torch._foreach_copy_([targets[i] for i in indices], [sources[i] for i in indices])
