"""Whether a function or class belongs to a library whose behaviour kvops knows.

Except for torch, transformers and kvops, the file's location decides, since a user's module may have any
name.
"""

import functools
import importlib.metadata
import os
import sys
import sysconfig
import types
from typing import Any

# None of these lets a forward pass depend on state outside the model, but for torch's own settings.
_IMPORTED = ("torch", "transformers", "kvops")
_INSTALLED = ("peft", "trl", "accelerate", "kernels")


def from_library(x: Any) -> bool:
    """`x` is a function, a class or a module. The standard library counts as a known library."""
    if isinstance(x, types.FunctionType):
        namespace = x.__globals__  # `functools.wraps` rewrites `__module__`, but not this
    else:
        module = x if isinstance(x, types.ModuleType) else sys.modules.get(x.__module__)
        namespace = {} if module is None else vars(module)
    return _is_library(namespace.get("__name__", ""), namespace.get("__file__"))


@functools.cache
def _is_library(module: str, file: str | None) -> bool:
    package = module.partition(".")[0]
    if module.startswith("torch._dynamo"):  # what it compiled may be unloaded between calls
        return False
    if package in _IMPORTED:
        return True
    if package in sys.stdlib_module_names:
        return file is None or _lies_in(file, sysconfig.get_path("stdlib"))
    folders = importlib.metadata.distributions(name=package) if package in _INSTALLED else ()
    return file is not None and any(_lies_in(file, str(each.locate_file(package))) for each in folders)


def _lies_in(file: str, folder: str) -> bool:
    return os.path.realpath(file).startswith(os.path.realpath(folder) + os.sep)
