"""Triton kernels for transformer KV caches, a cache that appends in place, and a paged one."""

import importlib
from typing import Any

from kvops import nn
from kvops.cache.kv_cache import KVCache
from kvops.devices import backend
from kvops.graphs.graph import graphed
from kvops.ops.attention.attention import attention
from kvops.ops.attention.merge import merge_attention
from kvops.ops.attention.paged_attention import paged_attention
from kvops.ops.copy.concat import concat
from kvops.ops.copy.copy import copy, copy2d, slice_set
from kvops.ops.copy.interleave import interleave
from kvops.ops.copy.repeat_kv import repeat_kv
from kvops.ops.pages.copy_pages import copy_pages
from kvops.ops.pages.write_pages import write_pages
from kvops.ops.sum.sum import sum
from kvops.paged.cache import PagedCache

__all__ = [
    "KVCache",
    "PagedCache",
    "attention",
    "backend",
    "concat",
    "copy",
    "copy2d",
    "copy_pages",
    "graphed",
    "interleave",
    "merge_attention",
    "nn",
    "paged_attention",
    "repeat_kv",
    "slice_set",
    "sum",
    "write_pages",
]


def __getattr__(name: str) -> Any:
    """Imports `kvops.hf` on first use, so that `import kvops` does not import transformers."""
    if name == "hf":  # on first use, since it imports transformers
        return importlib.import_module("kvops.hf")
    raise AttributeError(f"module 'kvops' has no attribute {name!r}")
