"""Attention on dense tensors, by a KVCache and by SDPA, and how such peers are checked and timed."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import kvops
from kvops.formats.codec import INT4
from lib.cli import Row
from lib.harness import DEVICE, GPU, check_close, cold_inputs, device_time

HAS_FLASHINFER = GPU and importlib.util.find_spec("flashinfer") is not None

# A peer is a function to time, and one that makes a new set of its arguments, in the layout that suits it.
Peer = tuple[Callable[..., torch.Tensor], Callable[[], tuple[Any, ...]]]


def filled_cache(k: torch.Tensor, v: torch.Tensor, **options: Any) -> kvops.KVCache:
    """A new KVCache that holds `k` and `v`, each [batch, kv_heads, tokens, head_dim]."""
    cache = kvops.KVCache(**options)
    cache.append(k, v)
    return cache


def sdpa(backend: SDPBackend, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """A decode step or a whole causal prefill. All tensors are [batch, heads, tokens, head_dim]."""
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)


def attend_in_fp32(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """The reference result for one query that sees every key.

    `q` and the result are [..., q_heads, head_dim], and `k` and `v` are [..., kv_heads, tokens, head_dim].
    """
    scores = q.float().unflatten(-2, (k.shape[-3], -1)) @ k.float().mT / q.shape[-1] ** 0.5
    return (scores.softmax(-1) @ v.float()).flatten(-3, -2)


def flashinfer_workspace(mebibytes: int) -> torch.Tensor:
    return torch.zeros(mebibytes << 20, dtype=torch.uint8, device=DEVICE)


def attention_tolerance(stored: torch.dtype) -> float:
    """The relative error that attention may have on keys and values of this type."""
    return 0.15 if stored == INT4 else 0.06 if stored.itemsize == 1 else 0.01


def time_dense_peers(peers: dict[str, Peer], expected: torch.Tensor, tolerance: float, nbytes: int) -> Row:
    """Each peer's microseconds with a cold L2. A call reads `nbytes`, and gives [batch, heads, queries, dim].

    First the result for the last query is checked against `expected`, which is [batch, heads, dim].
    """
    times = {}
    for name, (call, make_arguments) in peers.items():
        argument_sets = cold_inputs(make_arguments, nbytes)
        check_close(call(*argument_sets[-1])[:, :, -1], expected, tolerance, name)
        times[name] = device_time(call, argument_sets)
        del argument_sets  # before the next peer allocates its own
    return times
