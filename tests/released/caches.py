"""The saved caches that every release must open. Run with a release's kvops, this writes its fixtures:

PYTHONPATH=<a checkout of that release> python tests/released/caches.py tests/released/format_<n>
"""

import pickle
import sys
from pathlib import Path

import torch
from transformers import AutoConfig

import kvops.hf

LENGTH, WINDOW = 150, 8
FP8 = torch.float8_e4m3fn
KINDS = {
    "plain": (None, None),
    "windowed": (WINDOW, None),
    "fp8": (None, FP8),
    "windowed_fp8": (WINDOW, FP8),
    "int8": (None, torch.int8),  # from format 2 on
    "windowed_int8": (WINDOW, torch.int8),
}


def tokens(start, stop, layer=0):
    """Keys and values, [2, 1, tokens, 4] and [2, 1, tokens, 2], that differ everywhere and need no seed."""
    x = torch.arange(start * 12, stop * 12).view(-1, 2, 1, 6).permute(1, 2, 0, 3)
    return ((x * 37 + layer) % 101 / 8 - 6).bfloat16().split([4, 2], 3)


def kv_cache(window, dtype):
    cache = kvops.KVCache(window=window, dtype=dtype)
    for start in range(0, LENGTH, 50):
        cache.append(*tokens(start, start + 50))
    return cache


def hf_cache(window, dtype):
    config = AutoConfig.for_model("mistral", num_hidden_layers=2, sliding_window=window)
    cache = kvops.hf.Cache(config, kv_dtype=dtype)
    for start in range(0, LENGTH, 50):
        for layer in range(2):
            cache.update(*tokens(start, start + 50, layer), layer)
    return cache


if __name__ == "__main__":
    for build in (kv_cache, hf_cache):
        caches = {kind: build(*options) for kind, options in KINDS.items()}
        torch.save(caches, Path(sys.argv[1], f"{build.__name__}.pt"))
        Path(sys.argv[1], f"{build.__name__}.pickle").write_bytes(pickle.dumps(caches))
