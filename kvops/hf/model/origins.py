"""Whether a function or class belongs to a library whose behaviour kvops knows, and so trusts in a graph.

Except for torch, transformers and kvops, the file's location decides, since a user's module may have any
name.
"""

import functools
import importlib.metadata
import json
import linecache
import os
import re
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote, urlparse

# No known library lets a forward pass depend on state outside the model, except torch's own settings.
_TRUSTED_BY_NAME = ("torch", "transformers", "kvops")
# The other known libraries: for each import name, the name under which it is installed.
_DISTRIBUTIONS = {
    **{name: name for name in ("peft", "trl", "accelerate", "kernels", "bitsandbytes", "torchao")},
    **{name: name for name in ("liger_kernel", "flash_attn", "mamba_ssm", "causal_conv1d")},
    "flash_attn_interface": "flash_attn_3",
    "fla": "fla_core",
    **{name: name for name in ("einops", "huggingface_hub", "typing_extensions")},  # their dependencies
}


def from_library(x: Any) -> bool:
    """Whether a function, class or module is defined in a known library, or in the standard library."""
    namespace = namespace_of(x)
    return _is_library(namespace.get("__name__", ""), namespace.get("__file__"))


def is_dependency(x: Any, namespace: Mapping[str, Any]) -> bool:
    """Whether `x` comes from a package that the source file with the globals `namespace` imports.

    Such a callable is a library's own dependency, and not a patch that someone put there.
    """
    home = namespace_of(x if isinstance(x, types.FunctionType | types.BuiltinFunctionType) else type(x))
    return home.get("__name__", "").partition(".")[0] in _imported_by(namespace.get("__file__"))


@functools.cache
def _imported_by(file: str | None) -> set[str]:
    """The top-level packages that a source file's import statements name."""
    return {*re.findall(r"^\s*(?:from|import) (\w+)", "".join(linecache.getlines(file or "")), re.MULTILINE)}


def namespace_of(x: Any) -> dict[str, Any]:
    """The globals of the module that defines a function or class, or of the module `x` itself."""
    if isinstance(x, types.FunctionType):
        return x.__globals__  # `functools.wraps` rewrites `__module__`, but not this
    module = x if isinstance(x, types.ModuleType) else sys.modules.get(x.__module__)
    return {} if module is None else vars(module)


@functools.cache
def _is_library(module: str, file: str | None) -> bool:
    """Whether the module of this name, loaded from `file`, really is part of a known library."""
    package = module.partition(".")[0]
    if package in _TRUSTED_BY_NAME:
        return True
    if package in sys.stdlib_module_names:
        return file is None or _lies_in(file, sysconfig.get_path("stdlib"))
    if package in _DISTRIBUTIONS:
        return file is not None and any(_lies_in(file, place) for place in _install_paths(package))
    hub_kernels: list[Any] = getattr(sys.modules.get("kernels"), "get_loaded_kernels", list)()
    return any(sys.modules.get(package) is kernel.module for kernel in hub_kernels)


def _install_paths(package: str) -> Iterator[str]:
    """Where the package is installed, be it a folder, one file or an editable checkout."""
    for distribution in importlib.metadata.distributions(name=_DISTRIBUTIONS[package]):
        yield from (str(distribution.locate_file(name)) for name in (package, f"{package}.py"))
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable"):
            yield unquote(urlparse(origin["url"]).path)


def _lies_in(file: str, place: str) -> bool:
    """Whether `file` is the path `place` or lies under it, once symbolic links are resolved."""
    return (os.path.realpath(file) + os.sep).startswith(os.path.realpath(place) + os.sep)
