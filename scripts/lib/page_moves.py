"""bench_paged.py's cases for `write_pages`, `copy_pages` and `merge_attention`, beside a plain copy.

vLLM's and FlashInfer's kernels run too, where they are installed.
"""

import importlib.util
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

import kvops
from lib.cli import Row
from lib.dense_peers import HAS_FLASHINFER
from lib.harness import (
    COLD_BYTES,
    DEVICE,
    GPU,
    check_close,
    device_time,
    eager_device_time,
    randn,
    synchronize,
)

PAGE, KV_HEADS, Q_HEADS, DIM, LAYERS = 16, 8, 32, 128, 8
TOKEN_BYTES = 2 * KV_HEADS * DIM * 2  # of keys and values, in one layer
LARGE = 128 << 20 if GPU else 1 << 19
MOST_SETS = 64  # of inputs. Those of one token stay in L2, as they would in a model.
PLAIN = "a plain copy"  # of as many bytes, read and written, in one piece

Calls = dict[str, Callable[[], Any]]  # by peer


class Work(NamedTuple):
    """One set of inputs, with each peer's call on them."""

    calls: Calls
    check: Callable[[str], None]  # runs a peer's call, and compares what it leaves with torch's


def vllm_kernels() -> Any:
    return importlib.import_module("vllm._custom_ops") if GPU and importlib.util.find_spec("vllm") else None


def writes(tokens: int) -> Work:
    """Writing one text's `tokens` to shuffled pages."""
    table = torch.randperm(math.ceil(tokens / PAGE), device=DEVICE, dtype=torch.int32)
    positions = torch.arange(tokens, device=DEVICE, dtype=torch.int32)
    slots = table[positions // PAGE].long() * PAGE + positions % PAGE
    new, pool = randn(2, tokens, KV_HEADS, DIM), randn(2, len(table), PAGE, KV_HEADS, DIM)
    (k, v), (k_pages, v_pages), by_slot = new, pool, pool.flatten(1, 2)
    calls: Calls = {
        "kvops": partial(kvops.write_pages, k_pages, v_pages, k, v, slots),
        "torch": partial(by_slot.index_copy_, 1, slots, new),
        PLAIN: partial(torch.empty_like(new).copy_, new),
    }
    if vllm := vllm_kernels():
        one = torch.ones((), device=DEVICE)
        calls["vLLM"] = partial(vllm.reshape_and_cache_flash, k, v, k_pages, v_pages, slots, "auto", one, one)
    if HAS_FLASHINFER:
        from flashinfer import append_paged_kv_cache

        row = table, table.new_tensor([0, len(table)]), table.new_tensor([(tokens - 1) % PAGE + 1])
        places = torch.zeros_like(positions), positions
        calls["FlashInfer"] = partial(append_paged_kv_cache, k, v, *places, (k_pages, v_pages), *row)

    def check(peer: str) -> None:
        pool.zero_()
        calls[peer]()
        assert torch.equal(by_slot[:, slots], new), peer

    return Work(calls, check)


def copies(pages: int, host_side: int | None = None) -> Work:
    """Copying shuffled `pages` in each of LAYERS. Side 0, the destination, or side 1 may be pinned memory."""
    sides = [randn(LAYERS, pages, 2, PAGE, KV_HEADS, DIM) for _ in range(2)]
    dst, src = (x.cpu().pin_memory() if GPU and i == host_side else x for i, x in enumerate(sides))
    targets, sources = torch.randperm(pages), torch.randperm(pages)
    to, of = targets.to(DEVICE), sources.to(DEVICE)
    calls: Calls = {
        "kvops": partial(kvops.copy_pages, list(dst), list(src), to, of),
        PLAIN: partial(dst.copy_, src, non_blocking=True),
    }
    if host_side is None:
        calls["torch"] = lambda: dst.index_copy_(1, to, src.index_select(1, of))
    if vllm := vllm_kernels():
        size = PAGE * TOKEN_BYTES
        firsts = torch.arange(LAYERS)[:, None] * pages
        at = [
            x.data_ptr() + (firsts + numbers).flatten() * size
            for x, numbers in ((src, sources), (dst, targets))
        ]
        calls["vLLM"] = partial(vllm.swap_blocks_batch, *at, torch.full_like(at[0], size))

    def check(peer: str) -> None:
        dst.zero_()
        calls[peer]()
        assert torch.equal(dst.to(DEVICE)[:, to], sides[1][:, of]), peer

    return Work(calls, check)


def merges(tokens: int) -> Work:
    """Merging two results for `tokens` queries. It reads two of them and writes one."""
    (a, b), lses = (outs := randn(2, tokens, Q_HEADS, DIM)), randn(2, tokens, Q_HEADS, dtype=torch.float32)
    halves = randn(2, outs.numel() * 3 // 4)
    calls: Calls = {
        "kvops": lambda: kvops.merge_attention([a, b], list(lses))[0],
        "torch": lambda: torch.lerp(a, b, (lses[1] - lses[0]).sigmoid().to(a.dtype)[..., None]),
        PLAIN: partial(halves[0].copy_, halves[1]),
    }
    if vllm := vllm_kernels():
        out, by_head, lse = torch.empty_like(a), lses.mT.contiguous(), lses.new_empty(Q_HEADS, tokens)
        calls["vLLM"] = lambda: (vllm.merge_attn_states(out, a, by_head[0], b, by_head[1], lse), out)[1]
    if HAS_FLASHINFER:
        from flashinfer import merge_state

        in_base_2 = lses / math.log(2)
        calls["FlashInfer"] = lambda: merge_state(a, in_base_2[0], b, in_base_2[1])[0]
    return Work(
        calls, lambda peer: check_close(calls[peer](), (outs * lses.softmax(0)[..., None]).sum(0), 0.01, peer)
    )


def measure(make_work: Callable[[], Work], nbytes: int, *, in_graph: bool = True) -> Row:
    """Each peer's microseconds for work on `nbytes`, and kvops' speed as a share of a plain copy's."""
    sets, row = [make_work() for _ in range(min(max(COLD_BYTES // nbytes, 4), MOST_SETS) if GPU else 1)], {}
    synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if GPU else None):  # a batch of copies refuses the default one
        for peer in sets[0].calls:
            if peer != PLAIN:
                sets[0].check(peer)
            timer = device_time if in_graph else eager_device_time
            row[peer] = timer(lambda call: call(), [[work.calls[peer]] for work in sets])
    return row | {"% of a copy": 100 * row[PLAIN] / row["kvops"]}


def cases() -> dict[str, Callable[[], Row]]:
    """The cases by name. vLLM copies pages by a call of the driver, which no graph can hold."""
    page_bytes, query_bytes = LAYERS * PAGE * TOKEN_BYTES, Q_HEADS * DIM * 2
    found: dict[str, Callable[[], Row]] = {}
    for size, tokens, pages, queries in (
        ("128 MiB", LARGE // TOKEN_BYTES, LARGE // page_bytes, LARGE // query_bytes),
        ("one token", 1, 1, 1),
    ):
        found[f"write_pages, {size}"] = partial(measure, partial(writes, tokens), tokens * TOKEN_BYTES)
        found[f"merge_attention, {size}"] = partial(measure, partial(merges, queries), queries * query_bytes)
        for way, side in (("", None), (" to the host", 0), (" from the host", 1)):
            name = f"copy_pages{way}, {size.replace('token', 'page')}"
            found[name] = partial(measure, partial(copies, pages, side), pages * page_bytes, in_graph=False)
    return found
