"""Attention on one ragged batch with shared prefixes: each peer lays it out as it needs, and is timed.

A peer takes a `Batch` and returns the call to time, which gives [queries, heads, head_dim] or a `Regrouped`.
A peer returns None for a batch that it does not support.
"""

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad

import kvops
from kvops.paged.metadata import MAX_SHARING_QUERIES
from lib import harness
from lib.dense_peers import attend_in_fp32, attention_tolerance, filled_cache, flashinfer_workspace, sdpa
from lib.harness import DEVICE, GPU, check_close, cold_inputs, randn, token_bytes

PAGE = 16  # for paged_attention and FlashInfer. Shared prefixes are whole pages.
FILL_CHUNK = 128  # a PagedCache's sequences are filled this many tokens at a time, so their pages interleave

Call = Callable[[], Any]


class Request(NamedTuple):
    prefixes: tuple[int, ...]  # the shared prefixes that it begins with, as indices into the batch's
    own: int  # how many unshared tokens follow the prefixes
    queries: int = 1  # how many of the last tokens are queries


class BatchSpec(NamedTuple):
    """The sizes of a batch, with no data."""

    prefixes: list[int]  # the shared prefixes' lengths
    requests: list[Request]
    heads: tuple[int, int] = (32, 8)  # query heads and KV heads
    head_dim: int = 128
    dtype: torch.dtype = torch.bfloat16

    @property
    def nbytes(self) -> int:
        """Bytes of the keys and values, with each shared token counted once."""
        tokens = sum(self.prefixes) + sum(each.own for each in self.requests)
        return int(tokens * token_bytes(self.heads[1], self.head_dim, self.dtype))

    def shrunk(self) -> "BatchSpec":
        """A tiny batch of the same structure, for a machine with no GPU."""
        requests = [
            Request(each.prefixes, min(each.own, 20), min(each.queries, 9)) for each in self.requests[:3]
        ]
        return self._replace(prefixes=[64] * len(self.prefixes), requests=requests)


class Regrouped(NamedTuple):
    """The result of a peer that reorders the requests. Restoring the order is not timed."""

    parts: list[torch.Tensor]  # each [requests, heads, queries, head_dim]
    order: list[int]  # the request that each row of the concatenated parts belongs to


def ints(values: Any) -> torch.Tensor:
    return torch.tensor(list(values), dtype=torch.int32, device=DEVICE)


def offsets(sizes: Any) -> torch.Tensor:
    """The cumulative sums of `sizes`, from 0, as in `cu_seqlens`: [len(sizes) + 1], in int32."""
    return ints(accumulate(sizes, initial=0))


class Batch:
    """Random queries, keys and values for a `BatchSpec`, with the expected result of attention.

    `q` is [queries, q_heads, head_dim], packed. `segments` are the shared prefixes and then each request's
    own tokens, each [2 (K, V), tokens, kv_heads, head_dim].
    """

    def __init__(self, spec: BatchSpec) -> None:
        self.spec, self.query_counts = spec, [each.queries for each in spec.requests]
        lengths = spec.prefixes + [each.own for each in spec.requests]
        dtype = torch.bfloat16 if spec.dtype.itemsize == 1 else spec.dtype
        self.segments = [randn(2, length, spec.heads[1], spec.head_dim, dtype=dtype) for length in lengths]
        # For each request, the indices of its segments, in order.
        self.paths = [(*each.prefixes, len(spec.prefixes) + i) for i, each in enumerate(spec.requests)]
        self.lengths = [sum(lengths[i] for i in path) for path in self.paths]
        self.q = randn(sum(self.query_counts), spec.heads[0], spec.head_dim, dtype=dtype)
        self.last_queries = offsets(self.query_counts)[1:] - 1  # each request's last row of q
        last = enumerate(self.q[self.last_queries])
        self.expected = torch.stack([attend_in_fp32(q, *self.kv_of(i).transpose(1, 2)) for i, q in last])
        self.open_steps = contextlib.ExitStack()

    def kv_of(self, request: int) -> torch.Tensor:
        """All of a request's keys and values: [2, tokens, kv_heads, head_dim]."""
        return torch.cat([self.segments[i] for i in self.paths[request]], 1)

    def check(self, result: torch.Tensor | Regrouped, peer: str) -> None:
        """Compares a peer's result for each request's last query with attention in fp32."""
        if isinstance(result, Regrouped):
            last = torch.cat([x[:, :, -1] for x in result.parts])[ints(result.order).argsort()]
        else:
            last = result[self.last_queries]
        check_close(last, self.expected, attention_tolerance(self.spec.dtype), peer)

    def shuffled_pages(self) -> tuple[torch.Tensor, list[list[int]]]:
        """A pool [2, pages, PAGE, kv_heads, head_dim] in random order, and each segment's page numbers."""
        whole = [pad(x, (0, 0, 0, 0, 0, -x.shape[1] % PAGE)).unflatten(1, (-1, PAGE)) for x in self.segments]
        pages = torch.cat(whole, 1)
        order = torch.randperm(pages.shape[1])
        numbers = order.argsort().split([x.shape[1] for x in whole])
        return pages[:, order].contiguous().to(self.spec.dtype), [each.tolist() for each in numbers]

    def page_table(self, segment_pages: list[list[int]]) -> list[list[int]]:
        """Each request's page numbers, from each segment's."""
        return [[page for i in path for page in segment_pages[i]] for path in self.paths]


def paged_cache(batch: Batch) -> Call:
    """`PagedCache.attend`. Forks share the prefixes. The last step stays open in `batch.open_steps`."""
    cache = kvops.PagedCache(1, dtype=batch.spec.dtype)

    def open_step(steps: contextlib.ExitStack, sequences: list[Any], kv: list[torch.Tensor]) -> None:
        """Opens a step that `steps` will close, and appends each sequence's keys and values."""
        steps.enter_context(cache.step(sequences, [x.shape[1] for x in kv]))
        cache.append(0, *torch.cat(kv, 1).transpose(1, 2)[:, None])

    def fill(sequences: list[Any], kv: list[torch.Tensor]) -> None:
        """Appends each sequence's keys and values, in steps of FILL_CHUNK tokens."""
        for start in range(0, max(x.shape[1] for x in kv), FILL_CHUNK):
            with contextlib.ExitStack() as step:
                open_step(step, sequences, [x[:, start : start + FILL_CHUNK] for x in kv])

    parents: dict[tuple[int, ...], Any] = {(): cache.sequence()}
    for prefix in sorted({path[:depth] for path in batch.paths for depth in range(1, len(path))}):
        parents[prefix] = parents[prefix[:-1]].fork()
        fill([parents[prefix]], [batch.segments[prefix[-1]]])
    sequences = [parents[path[:-1]].fork() for path in batch.paths]
    own = list(zip(batch.segments[len(batch.spec.prefixes) :], batch.query_counts, strict=True))
    fill(sequences, [x[:, :-count] for x, count in own])
    open_step(batch.open_steps, sequences, [x[:, -count:] for x, count in own])
    return lambda: cache.attend(0, batch.q.transpose(0, 1)[None])[0].transpose(0, 1)


def paged_attention(batch: Batch) -> Call | None:
    """`kvops.paged_attention` on shuffled pages. It does not support integers."""
    if not batch.spec.dtype.is_floating_point:
        return None
    (k, v), numbers = batch.shuffled_pages()
    rows = batch.page_table(numbers)
    table = ints(row + [-1] * (max(map(len, rows)) - len(row)) for row in rows)
    cu_seqlens_q = offsets(batch.query_counts) if max(batch.query_counts) > 1 else None
    lengths = ints(batch.lengths)
    return partial(kvops.paged_attention, batch.q, k, v, table, lengths, cu_seqlens_q=cu_seqlens_q)


def attention(batch: Batch, padded: bool) -> Call:
    """Dense `kvops.attention`: a call for each shape of request or, if `padded`, one left-padded call."""
    calls: dict[Any, list[int]] = defaultdict(list)
    for i, shape in enumerate(zip(batch.query_counts, batch.lengths, strict=True)):
        calls[padded or shape].append(i)

    def stack(rows: list[torch.Tensor]) -> torch.Tensor:
        """Left-pads tensors [..., tokens, heads, head_dim] into one [rows, ..., heads, tokens, head_dim]."""
        longest = max(x.shape[-3] for x in rows)
        left_padded = [pad(x, (0, 0, 0, 0, longest - x.shape[-3], 0)) for x in rows]
        return torch.stack(left_padded).transpose(-3, -2).contiguous()

    queries, bound = batch.q.split(batch.query_counts), []
    for members in calls.values():
        q = stack([queries[i] for i in members])
        k, v = stack([batch.kv_of(i) for i in members]).unbind(1)
        starts = ints(k.shape[2] - batch.lengths[i] for i in members) if padded else None
        bound.append(partial(kvops.attention, q, k, v, seq_starts=starts))
    return lambda: Regrouped([call() for call in bound], [i for members in calls.values() for i in members])


def _dense_qkv(batch: Batch) -> list[torch.Tensor]:
    """New copies of a batch's q, k and v, each [requests, heads, tokens, head_dim]."""
    tensors = batch.q.unflatten(0, (len(batch.query_counts), -1)), *torch.stack(batch.segments, 1)
    return [x.transpose(1, 2).contiguous() for x in tensors]


def kv_cache(batch: Batch) -> Call:
    """`KVCache.attend` on a batch whose requests have one length."""
    q, k, v = _dense_qkv(batch)
    cache = filled_cache(k, v, dtype=batch.spec.dtype)
    return lambda: Regrouped([cache.attend(q)], list(range(len(q))))


def dense_sdpa(batch: Batch, backend: SDPBackend) -> Call | None:
    """One of SDPA's back ends, or None if it refuses the batch. In place of an 8-bit cache it reads bf16."""
    if len(set(batch.spec.requests)) > 1 or batch.query_counts[0] not in (1, batch.lengths[0]):
        return None
    q, k, v = _dense_qkv(batch)
    if backend == SDPBackend.EFFICIENT_ATTENTION:  # which has no GQA, and is the best only in fp32
        if q.dtype != torch.float32:
            return None
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    try:
        with warnings.catch_warnings(action="ignore"):
            sdpa(backend, q, k, v)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # this back end does not take the shape or the type
        return None
    return lambda: Regrouped([sdpa(backend, q, k, v)], list(range(len(q))))


def _flashinfer_table(rows: list[list[int]], lengths: list[int]) -> tuple[torch.Tensor, ...]:
    """FlashInfer's (indptr, indices, last_page_len), from each row's page numbers and length."""
    last_page = ints((length - 1) % PAGE + 1 for length in lengths)
    return offsets(map(len, rows)), ints(page for row in rows for page in row), last_page


def _flashinfer_plan(batch: Batch, wrapper: Any, backend: str, *table: torch.Tensor, **options: Any) -> Any:
    """An instance of FlashInfer's class `wrapper`, planned for a page table and ready to `run`."""
    planned = wrapper(flashinfer_workspace(256), "NHD", backend=backend, **options)
    spec = batch.spec
    planned.plan(*table, *spec.heads, spec.head_dim, PAGE, q_data_type=batch.q.dtype, kv_data_type=spec.dtype)
    return planned


def flashinfer_decode(batch: Batch) -> Call | None:
    """FlashInfer's decode on shuffled pages. It does not support integers."""
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper as Wrapper

    if not batch.spec.dtype.is_floating_point:
        return None
    pages, numbers = batch.shuffled_pages()
    table = _flashinfer_table(batch.page_table(numbers), batch.lengths)
    planned = _flashinfer_plan(batch, Wrapper, "fa2", *table, use_tensor_cores=True)
    return partial(planned.run, batch.q, tuple(pages))


def flashinfer_cascade(batch: Batch, shared_backend: str) -> Call | None:
    """What `MultiLevelCascadeAttentionWrapper` runs, but with a choice of back end for the shared levels.

    The cascade needs each group's queries next to each other. Sorting them, and back, is not timed.
    """
    from flashinfer import BatchPrefillWithPagedKVCacheWrapper as Wrapper
    from flashinfer import merge_state_in_place

    if not batch.spec.prefixes:
        return None
    pages, numbers = batch.shuffled_pages()
    order = sorted(range(len(batch.paths)), key=batch.paths.__getitem__)
    levels = []
    for segments in zip(*(batch.paths[i] for i in order), strict=True):
        members = {i: segments.count(i) for i in segments}
        table = _flashinfer_table(
            [numbers[i] for i in members], [batch.segments[i].shape[1] for i in members]
        )
        backend = shared_backend if len(members) < len(order) else "fa2"
        levels.append(_flashinfer_plan(batch, Wrapper, backend, offsets(members.values()), *table))
    q, kv = batch.q[order], tuple(pages)

    def call() -> Regrouped:
        state = levels[-1].run(q, kv, return_lse=True)
        for level in levels[:-1]:
            merge_state_in_place(*state, *level.run(q, kv, return_lse=True))
        return Regrouped([state[0][:, :, None]], order)

    return call


def time_peers(spec: BatchSpec, peers: dict[str, Any]) -> dict[str, float]:
    """Checks each peer on a random batch, and returns its microseconds with a cold L2.

    Peers named like "cascade: fa2" and "cascade: fa3" share the entry "cascade", which has the better time.
    """
    batch = Batch(spec if GPU else spec.shrunk())
    row: dict[str, float] = {}
    for peer, prepare in peers.items():
        if (first := prepare(batch)) is None:
            continue
        batch.check(first(), peer)
        calls = [first, *cold_inputs(partial(prepare, batch), spec.nbytes)[1:]]
        # A prefill on 8 or 4 bits dequantizes the keys first, but only outside a CUDA graph.
        is_eager = spec.dtype.itemsize == 1 and max(batch.query_counts) > MAX_SHARING_QUERIES
        timer = harness.eager_device_time if is_eager else harness.device_time
        microseconds = timer(lambda call: call(), [[call] for call in calls])
        column = peer.partition(":")[0]
        row[column] = min(microseconds, row.get(column, microseconds))
        del first, calls
        batch.open_steps.close()
    return row


DECODE_PEERS: dict[str, Any] = {"PagedCache": paged_cache, "paged_attention": paged_attention}
FLASHINFER_PEERS = {
    "FlashInfer": flashinfer_decode,
    "cascade: fa2": partial(flashinfer_cascade, shared_backend="fa2"),
    "cascade: fa3": partial(flashinfer_cascade, shared_backend="fa3"),
}
PREFILL_PEERS = DECODE_PEERS | {
    "cuDNN": partial(dense_sdpa, backend=SDPBackend.CUDNN_ATTENTION),
    "attention: by shape": partial(attention, padded=False),
    "attention: padded": partial(attention, padded=True),
}
