"""The checks of `stress.py` that launch each kernel for 4-bit pages, and for pages of one's own."""

import functools
import itertools

import torch

import kvops
from lib.harness import DEVICE, FP8, GPU, randn
from lib.stress_kernels import TOLERANCES, assert_equal, check_attention

ints = functools.partial(torch.tensor, device=DEVICE)


def four_bit_pages() -> None:
    """Checks rounding, widening and attention on 4-bit pages, against what the cache says that it holds."""
    for dim, dtype in ((72, torch.bfloat16), (128, torch.float16), (30, torch.float32)):
        cache = kvops.PagedCache(1, dtype="int4")
        sequences = [cache.sequence()]
        for counts in ([300], [1, 2, 1, 8, 1, 20, 1], [1] * 7, [150] * 7):
            sequences += [sequences[0].fork() for _ in counts[len(sequences) :]]
            sequences[-1].truncate(min(sequences[-1].length, 200))
            q, k, v = (randn(1, heads, sum(counts), dim, dtype=dtype) for heads in (8, 2, 2))
            with cache.step(sequences, counts):
                cache.append(0, k, v)
                result = cache.attend(0, q)
                held = sequences[-1].read(0)
            own = [x[:, :, -counts[-1] :] for x in (result, q, k, v)]
            keys, values = (torch.cat(pair, 2) for pair in zip(held, own[2:], strict=True))
            check_attention(own[0], own[1], keys, values, TOLERANCES[None])


def moves() -> None:
    """Checks `write_pages`, `copy_pages` and `merge_attention`, with some numbers out of range."""
    for dim, dtype in ((72, torch.bfloat16), (128, FP8), (7, torch.float32)):
        k_pages, v_pages = (torch.zeros(5, 3, 2, dim, device=DEVICE).to(dtype) for _ in range(2))
        k, v = randn(2, 4, 2, dim)
        kvops.write_pages(k_pages, v_pages, k, v, ints([14, -1, 0, 15]))
        assert_equal(v_pages.float()[[4, 0], [2, 0]], v[::2].to(dtype).float())
        layers = [k_pages, v_pages[:, :2]]
        on_host = [torch.empty(2, *x.shape[1:], dtype=dtype, pin_memory=GPU) for x in layers]
        kvops.copy_pages(on_host, layers, ints([1, 0, 2, 0]), ints([4, 0, 1, 5]))
        kvops.copy_pages(layers, on_host, [2], [1])
        kvops.copy_pages(layers, layers, [3], [2])
        assert_equal(k_pages.float()[3], k_pages.float()[4])
    q, (k, v) = randn(3, 5, 1, 72), randn(2, 3, 5, 90, 72)
    parts = [
        kvops.attention(q, *each, return_lse=True) for each in zip(k.chunk(3, 2), v.chunk(3, 2), strict=True)
    ]
    check_attention(kvops.merge_attention(*zip(*parts, strict=True))[0], q, k, v, TOLERANCES[None])


def check_rows(rows: list[tuple[int, int]], dim: int, page_size: int, window: int | None = None) -> None:
    """Checks `paged_attention` on `rows` of (keys, queries). Unwritten slots hold NaN."""
    lengths, counts = zip(*rows, strict=True)
    table = torch.randperm(len(rows) * -(-max(lengths) // page_size), device=DEVICE).view(len(rows), -1)
    k_pages, v_pages = (randn(table.numel(), page_size, 2, dim) * torch.nan for _ in range(2))
    keys = [randn(2, length, 2, dim) for length in lengths]
    for pages, (k, v) in zip(table, keys, strict=True):
        key = torch.arange(len(k), device=DEVICE)
        kvops.write_pages(k_pages, v_pages, k, v, pages[key // page_size] * page_size + key % page_size)
    q, firsts = randn(sum(counts), 6, dim), ints([0, *itertools.accumulate(counts)])
    result = kvops.paged_attention(
        q,
        k_pages,
        v_pages,
        table,
        ints(lengths),
        cu_seqlens_q=firsts if max(counts) > 1 else None,
        window=window,
    )
    for row in zip(result.split(counts), q.split(counts), *zip(*keys, strict=True), strict=True):
        out, queries, k, v = (x.transpose(0, 1)[None] for x in row)
        check_attention(out, queries, k, v, TOLERANCES[None], window)


def own_pages() -> None:
    """Checks decoding with no schedule, and prompts, which on Hopper take the Gluon kernel."""
    check_rows([(700, 1), (1, 1), (33, 1)], 72, 5)
    for dim, page_size, window in ((128, 16, None), (64, 5, 150), (256, 64, None)):
        check_rows([(300, 300), (1, 1), (2100 if GPU else 210, 50)], dim, page_size, window)
    if GPU:  # more jobs than processors, so that programs take several
        check_rows([(90, 90)] * 30, 128, 16)
