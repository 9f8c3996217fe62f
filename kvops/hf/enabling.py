"""The methods of an enabled model. Its pickles refer to them by name.

Importing this module installs a process-wide hook, so only `enable` and unpickling import it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kvops.hf.api import method
from kvops.hf.api.generate import generate
from kvops.hf.api.manager import Manager
from kvops.hf.model import internals
from kvops.hf.model.patches import is_patch, owner_of_generate
from kvops.hf.model.types import UserModel
from kvops.hf.model.wrappers import inner_model, is_wrapper
from kvops.hf.route import warning


def patch_wrapper(wrapper: UserModel) -> None:
    """Give a PEFT wrapper batching methods of its own. Delegating would lose its learned prompt."""
    for name in METHODS.keys() - {"generate"}:
        vars(wrapper)[name] = functools.partial(through_wrapper, wrapper, name)


def through_wrapper(wrapper: UserModel, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call the inner model's method of that name. If that is kvops', it gets the wrapper as its model."""
    method = getattr(inner_model(wrapper), name)
    if not is_patch(method):
        return method(*args, **kwargs)
    return method.func(wrapper, *args, **method.keywords | kwargs)


def _when_wrapped(parent: Any, name: str, child: Any) -> None:
    """A hook on every module's registration, which patches a PEFT wrapper as it wraps an enabled model."""
    if name == "base_model" and is_wrapper(parent) and is_patch(getattr(child, "generate_batch", None)):
        patch_wrapper(parent)


def as_method(
    model: UserModel,
    inputs: Any,
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    record_timestamps: bool = False,
    progress_bar: bool = False,
    persistent_manager: bool = False,
    warmup: bool = True,
    **options: Any,
) -> Any:
    """An enabled model's `generate_batch`. It has no manager to keep or to warm up."""
    options.update(continuous_batching_config=continuous_batching_config, record_timestamps=record_timestamps)
    return method.generate_batch(model, inputs, generation_config, progress_bar, **options)


def init_continuous_batching(
    model: UserModel,
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    workload_hints: Any = None,
    **options: Any,
) -> Any:
    """A new manager, or the kept one. A model that is spread over ranks gets transformers' own."""
    inner = inner_model(owner_of_generate(model))
    if internals.tensor_parallel_group(inner) is not None or internals.is_sharded(inner):
        warning.warn(warning.STOCK, "the model is spread over several devices", of="manager")
        return type(inner).init_continuous_batching(
            inner, generation_config, continuous_batching_config, workload_hints
        )
    if isinstance(kept := vars(model).get(internals.KEPT_MANAGER), Manager):
        return kept
    options["continuous_batching_config"] = continuous_batching_config
    return Manager(model, generation_config, options)


def destroy_cached_continuous_batching_manager(model: UserModel, **options: Any) -> None:
    """Stop and drop the manager that `persistent_manager` or `keep_for_next_session` has kept."""
    if (kept := vars(model).pop(internals.KEPT_MANAGER, None)) is not None:
        kept.destroy()


@contextlib.contextmanager
def continuous_batching_context_manager(
    model: UserModel,
    generation_config: Any = None,
    block: bool = True,
    timeout: float | None = None,
    continuous_batching_config: Any = None,
    persistent_manager: bool = False,
    warmup: bool = True,
    workload_hints: Any = None,
    **options: Any,
) -> Iterator[Any]:
    """A block with a running manager, which finishes its requests and stops when the block ends."""
    manager = init_continuous_batching(
        model, generation_config, continuous_batching_config, workload_hints, **options
    )
    if warmup:
        manager.warmup()
    manager.start()
    try:
        yield manager
    finally:
        manager.stop(block=block, timeout=timeout, keep_for_next_session=persistent_manager)
        if not persistent_manager:
            manager.destroy()


# They have transformers' signatures.
METHODS: dict[str, Callable[..., Any]] = {
    "generate": generate,
    "generate_batch": as_method,
    "init_continuous_batching": init_continuous_batching,
    "continuous_batching_context_manager": continuous_batching_context_manager,
    "destroy_cached_continuous_batching_manager": destroy_cached_continuous_batching_manager,
}
# Nothing else tells a model that it has been wrapped.
torch.nn.modules.module.register_module_module_registration_hook(_when_wrapped)
