"""One batch of requests, laid out as each peer wants it, checked and timed.

A peer takes a `Batch` and returns a call that gives [queries, heads, head_dim] or a `Regrouped`.
It returns None for a batch that it has no part in.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

import kvops
from lib.harness import DEVICE, GPU, Row, device_time, eager_device_time, randn, rotation, token_bytes

PAGE = 16  # for paged_attention and FlashInfer. Prefixes are whole pages.
TURN = 128  # tokens that a PagedCache's sequences take at a time, so that their pages interleave

Call = Callable[[], Any]


class Request(NamedTuple):
    prefixes: tuple[int, ...]
    own: int  # tokens after those
    queries: int = 1  # the last of its own


class Work(NamedTuple):
    prefixes: list[int]  # their lengths
    requests: list[Request]
    heads: tuple[int, int] = (32, 8)
    dim: int = 128
    dtype: torch.dtype = torch.bfloat16

    @property
    def nbytes(self) -> int:
        """Of the distinct tokens."""
        tokens = sum(self.prefixes) + sum(each.own for each in self.requests)
        return int(tokens * token_bytes(self.heads[1], self.dim, self.dtype))

    def small(self) -> "Work":
        requests = [
            Request(each.prefixes, min(each.own, 20), min(each.queries, 9)) for each in self.requests[:3]
        ]
        return self._replace(prefixes=[64] * len(self.prefixes), requests=requests)


def ints(values: Any) -> torch.Tensor:
    return torch.tensor(list(values), dtype=torch.int32, device=DEVICE)


def offsets(sizes: Any) -> torch.Tensor:
    return ints(accumulate(sizes, initial=0))


class Batch:
    """Segments are the prefixes, then each request's own tokens: [2 (K, V), tokens, heads, head_dim]."""

    def __init__(self, work: Work) -> None:
        self.work, self.counts = work, [each.queries for each in work.requests]
        lengths = work.prefixes + [each.own for each in work.requests]
        dtype = torch.bfloat16 if work.dtype.itemsize == 1 else work.dtype
        self.segments = [randn(2, length, work.heads[1], work.dim, dtype=dtype) for length in lengths]
        self.paths = [(*each.prefixes, len(work.prefixes) + i) for i, each in enumerate(work.requests)]
        self.lengths = [sum(lengths[i] for i in path) for path in self.paths]
        self.q = randn(sum(self.counts), work.heads[0], work.dim, dtype=dtype)
        self.last_queries = offsets(self.counts)[1:] - 1
        self.expected = torch.stack([self._in_fp32(i, q) for i, q in enumerate(self.q[self.last_queries])])
        self.steps = contextlib.ExitStack()

    def tokens_of(self, request: int) -> torch.Tensor:
        return torch.cat([self.segments[i] for i in self.paths[request]], 1)

    def error(self, result: "torch.Tensor | Regrouped") -> float:
        """Of each request's last query, against fp32."""
        if isinstance(result, Regrouped):
            last = torch.cat([x[:, :, -1] for x in result.parts])[ints(result.order).argsort()]
        else:
            last = result[self.last_queries]
        return float((last - self.expected).norm() / self.expected.norm())

    def shuffled_pages(self) -> tuple[torch.Tensor, list[list[int]]]:
        """[2, pages, PAGE, heads, head_dim], and each segment's pages."""
        whole = [pad(x, (0, 0, 0, 0, 0, -x.shape[1] % PAGE)).unflatten(1, (-1, PAGE)) for x in self.segments]
        pages = torch.cat(whole, 1)
        order = torch.randperm(pages.shape[1])
        numbers = order.argsort().split([x.shape[1] for x in whole])
        return pages[:, order].contiguous().to(self.work.dtype), [each.tolist() for each in numbers]

    def _in_fp32(self, request: int, q: torch.Tensor) -> torch.Tensor:
        k, v = self.tokens_of(request).float().transpose(1, 2)
        scores = q.float().unflatten(0, (len(k), -1)) @ k.mT / self.work.dim**0.5
        return (scores.softmax(-1) @ v).flatten(0, 1)


def paged_cache(batch: Batch) -> Call:
    """It is told nothing of the sharing but forks. Its last step stays open in `batch.steps`."""
    cache = kvops.PagedCache(1, dtype=batch.work.dtype)

    def enter(steps: contextlib.ExitStack, sequences: Sequence[Any], tokens: Sequence[torch.Tensor]) -> None:
        steps.enter_context(cache.step(sequences, [x.shape[1] for x in tokens]))
        cache.append(0, *torch.cat(list(tokens), 1).transpose(1, 2)[:, None])

    def fill(sequences: Sequence[Any], tokens: Sequence[torch.Tensor]) -> None:
        for start in range(0, max(x.shape[1] for x in tokens), TURN):
            with contextlib.ExitStack() as step:
                enter(step, sequences, [x[:, start : start + TURN] for x in tokens])

    parents: dict[tuple[int, ...], Any] = {(): cache.sequence()}
    for prefix in sorted({path[:depth] for path in batch.paths for depth in range(1, len(path))}):
        parents[prefix] = parents[prefix[:-1]].fork()
        fill([parents[prefix]], [batch.segments[prefix[-1]]])
    sequences = [parents[path[:-1]].fork() for path in batch.paths]
    own = [(batch.segments[path[-1]], count) for path, count in zip(batch.paths, batch.counts, strict=True)]
    fill(sequences, [x[:, :-count] for x, count in own])
    enter(batch.steps, sequences, [x[:, -count:] for x, count in own])
    return lambda: cache.attend(0, batch.q.transpose(0, 1)[None])[0].transpose(0, 1)


def paged_attention(batch: Batch) -> Call | None:
    if batch.work.dtype != batch.q.dtype:
        return None
    (k, v), numbers = batch.shuffled_pages()
    rows = [[page for i in path for page in numbers[i]] for path in batch.paths]
    table = ints(row + [-1] * (max(map(len, rows)) - len(row)) for row in rows)
    firsts = offsets(batch.counts) if max(batch.counts) > 1 else None
    return partial(kvops.paged_attention, batch.q, k, v, table, ints(batch.lengths), cu_seqlens_q=firsts)


class Regrouped:
    """Results [requests, heads, queries, head_dim] in another order, which is not timed to undo."""

    def __init__(self, parts: list[torch.Tensor], order: list[int]) -> None:
        self.parts, self.order = parts, order


def attention(batch: Batch, padded: bool) -> Call:
    """One call for each shape of request, or one for them all, padded on the left."""
    calls: dict[Any, list[int]] = defaultdict(list)
    for i, shape in enumerate(zip(batch.counts, batch.lengths, strict=True)):
        calls[padded or shape].append(i)

    def stack(rows: list[torch.Tensor]) -> torch.Tensor:
        longest = max(x.shape[-3] for x in rows)
        return (
            torch.stack([pad(x, (0, 0, 0, 0, longest - x.shape[-3], 0)) for x in rows])
            .transpose(-3, -2)
            .contiguous()
        )

    queries, bound = batch.q.split(batch.counts), []
    for members in calls.values():
        q = stack([queries[i] for i in members])
        k, v = stack([batch.tokens_of(i) for i in members]).unbind(1)
        starts = ints(k.shape[2] - batch.lengths[i] for i in members) if padded else None
        bound.append(partial(kvops.attention, q, k, v, seq_starts=starts))
    return lambda: Regrouped([call() for call in bound], [i for members in calls.values() for i in members])


def _flashinfer_table(rows: list[list[int]], lengths: list[int]) -> tuple[torch.Tensor, ...]:
    last_page = ints((length - 1) % PAGE + 1 for length in lengths)
    return offsets(map(len, rows)), ints(page for row in rows for page in row), last_page


def _flashinfer_plan(batch: Batch, wrapper: Any, backend: str, *table: torch.Tensor, **options: Any) -> Any:
    planned = wrapper(
        torch.zeros(256 << 20, dtype=torch.uint8, device=DEVICE), "NHD", backend=backend, **options
    )
    work = batch.work
    planned.plan(*table, *work.heads, work.dim, PAGE, q_data_type=batch.q.dtype, kv_data_type=work.dtype)
    return planned


def flashinfer_decode(batch: Batch) -> Call | None:
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper as Wrapper

    if batch.work.dtype == torch.int8:
        return None
    pages, numbers = batch.shuffled_pages()
    table = _flashinfer_table(
        [[page for i in path for page in numbers[i]] for path in batch.paths], batch.lengths
    )
    return partial(
        _flashinfer_plan(batch, Wrapper, "fa2", *table, use_tensor_cores=True).run, batch.q, tuple(pages)
    )


def flashinfer_cascade(batch: Batch, shared_backend: str) -> Call | None:
    """What `MultiLevelCascadeAttentionWrapper` runs, but with a choice of back end for the shared levels.

    It needs each group's queries next to each other. Sorting them, and back, is not timed.
    """
    from flashinfer import BatchPrefillWithPagedKVCacheWrapper as Wrapper
    from flashinfer import merge_state_in_place

    if not batch.work.prefixes:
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


def time_peers(name: str, work: Work, peers: dict[str, Any]) -> Row:
    batch = Batch(work if GPU else work.small())
    row: Row = {"case": name}
    for peer, prepare in peers.items():
        if (first := prepare(batch)) is None:
            continue
        error = batch.error(first())
        assert error < (0.06 if work.dtype.itemsize == 1 else 0.01), f"{peer} is wrong on {name}: {error}"
        calls = [first, *rotation(partial(prepare, batch), work.nbytes)[1:]]
        # Only outside a graph does a prefill widen its 8-bit keys first.
        timer = eager_device_time if work.dtype.itemsize == 1 and max(batch.counts) > 1 else device_time
        microseconds = timer(lambda call: call(), [[call] for call in calls])
        column = peer.partition(":")[0]  # a peer's variants share one, which shows the best
        row[column] = min(microseconds, row.get(column, microseconds))
        del first, calls
        batch.steps.close()
    return row


DECODE_PEERS: dict[str, Any] = {"PagedCache": paged_cache, "paged_attention": paged_attention}
FLASHINFER_PEERS = {
    "FlashInfer": flashinfer_decode,
    "cascade: fa2": partial(flashinfer_cascade, shared_backend="fa2"),
    "cascade: fa3": partial(flashinfer_cascade, shared_backend="fa3"),
}
PREFILL_PEERS = DECODE_PEERS | {
    "attention: by shape": partial(attention, padded=False),
    "attention: padded": partial(attention, padded=True),
}
