"""Wrappers for every private torch name that kvops uses, in one place to check at a torch upgrade."""

import contextlib
import operator
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import _pytree

# The current device's index, and a device's current stream as a raw handle. Every launch needs both, and the
# public route builds a Stream object, which takes longer than the rest of a launch's Python. CPU builds of
# torch lack the private functions, and never call them.
current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)

# Increments the version counters of a tuple of tensors. Without that, autograd misses a kernel's write.
bump_versions = torch._C._increment_version
# A tensor's version counter, which counts the in-place writes to it.
version = operator.attrgetter("_version")

# `map_instances(cls, fn, tree)` applies `fn` to every instance of `cls` in nested containers.
map_instances = _pytree.tree_map_only
# A context in which a tensor subclass' `__torch_function__` is not called.
as_plain_tensors = torch._C.DisableTorchFunctionSubclass

# Parses the arguments of `Tensor.to` into a tuple that starts with the device and the dtype.
parse_to: Any = torch._C._nn._parse_to

# The keys that torch puts in every module's `__dict__`, and then the tables that affect a forward pass.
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
    """Whether a `dual_level` of forward-mode autodiff is open."""
    return forward_ad._current_level >= 0


def observed() -> bool:
    """Whether a dispatch mode, a functorch transform, `jit.trace` or forward-mode autodiff is active.

    Each of them has to see every operation, and would miss a kernel that is launched directly.
    """
    return bool(_dispatch_modes() or _functorch_active() or _jit_tracing() or forward_ad._current_level >= 0)


def global_hooks() -> list[Any]:
    """The global forward pre-hooks, the global forward hooks and the stack of torch function modes.

    These act on every module's forward pass, although no module lists them.
    """
    modules = torch.nn.modules.module
    modes = torch.overrides._get_current_function_mode_stack()
    return [modules._global_forward_pre_hooks, modules._global_forward_hooks, modes]


def remove_pre_hooks(module: torch.nn.Module, unwanted: Callable[[Any], bool]) -> None:
    """Removes the module's forward pre-hooks for which `unwanted(hook)` is true.

    The public way needs each hook's handle, and a copy of a module has the hooks but no handles.
    """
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

    Anything but a plain float tensor is returned unchanged.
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
    """Whether `kind` is the wrapper class that `torch.compile(module)` returns."""
    return kind.__name__ == "OptimizedModule"


def wrapped_tensors(x: torch.Tensor) -> list[Any]:
    """The inner tensors of a wrapper subclass, such as torchao's or a DTensor. Empty for a plain tensor."""
    names = x.__tensor_flatten__()[0] if hasattr(x, "__tensor_flatten__") else ()
    return [getattr(x, name) for name in names]


def is_compile_error(error: BaseException) -> bool:
    """Whether `error` was raised by torch.compile itself."""
    return isinstance(error, torch._dynamo.exc.TorchDynamoException)


def has_compiled(code: types.CodeType) -> bool:
    """Whether torch.compile holds any variant of `code`."""
    return bool(torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code))


def matcher(*tensors: torch.Tensor) -> Callable[..., bool]:
    """A fast predicate: do its arguments match `tensors` in shape, strides, dtype, device and dispatch keys?

    Its arguments must also be distinct objects. It is torch.compile's own guard: one call into C++, in place
    of twenty from Python.
    """
    sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def empty_strided(shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty_strided`. On the current GPU it uses Inductor's call, which skips argument parsing."""
    if device.type == "cuda" and device.index == current_device():
        return _guards._empty_strided_cuda(shape, strides, dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def abandon_capture(graph: torch.cuda.CUDAGraph, device: int, pool: Any) -> None:
    """Ends a CUDA graph capture that failed, and repairs the state of torch's allocator and random generator.

    Once CUDA has invalidated a capture, `capture_end` raises before it has told either of them, and every
    later random number in the process is an error. An empty capture resets the generator.
    """
    with warnings.catch_warnings(action="ignore"):  # torch warns of empty graphs
        try:
            graph.capture_end()
        except RuntimeError:
            with contextlib.suppress(RuntimeError):  # newer torch releases have already done this
                torch._C._cuda_endAllocateToPool(device, pool)
                torch._C._cuda_releasePool(device, pool)
            empty_graph = torch.cuda.CUDAGraph()
            empty_graph.capture_begin(capture_error_mode="thread_local")
            empty_graph.capture_end()


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copies each source into its target, in one launch for each dtype and device."""
    for kind in {(x.dtype, x.device) for x in targets}:
        indices = [i for i, x in enumerate(targets) if (x.dtype, x.device) == kind]
        torch._foreach_copy_([targets[i] for i in indices], [sources[i] for i in indices])
