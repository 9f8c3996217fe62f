import math
import threading
from itertools import accumulate, pairwise

import pytest
import torch
import triton
from hypothesis import given, settings
from hypothesis import strategies as st

import kvops
from kvops.kernels.launch import Launch
from kvops.ops.attention.attention import DTYPES
from tests.attention_model import PREFILL_WIDTHS, Errors, log_sum_exp
from tests.helpers import (
    DEVICE,
    FP8,
    GPU,
    OTHER_DEVICE,
    examples,
    name_of,
    only_writes,
    placed,
    placements,
    randn,
    unchanged,
)


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


class Batch:
    """Rows of (length, queries) in shuffled pages. Whatever no query sees is NaN."""

    def __init__(self, rows, heads=(4, 2), dims=(32, 24), dtype=torch.float32, page_size=16, window=None):
        self.rows, self.window = rows, window
        self.firsts = list(accumulate((queries for _, queries in rows), initial=0))
        self.q = randn(self.firsts[-1], heads[0], dims[0], dtype=dtype)
        width = max(math.ceil(length / page_size) for length, _ in rows)
        self.table = (torch.randperm(len(rows) * width) + 1).view(len(rows), width).to(DEVICE, torch.int32)
        shape = (len(rows) * width + 1, page_size, heads[1])
        self.k, self.v = (torch.full((*shape, dim), math.nan, dtype=dtype, device=DEVICE) for dim in dims)
        self.dense = [[randn(length, heads[1], dim, dtype=dtype) for dim in dims] for length, _ in rows]
        for table, (length, queries), tokens in zip(self.table, rows, self.dense, strict=True):
            key = torch.arange(max(length - queries - (window or length) + 1, 0), length + 1, device=DEVICE)[
                :-1
            ]
            for pages, x in zip((self.k, self.v), tokens, strict=True):
                pages[table[key // page_size], key % page_size] = x[key]
        self.lens, self.cu_seqlens_q = ints([length for length, _ in rows]), ints(self.firsts)

    def attend(self, function=kvops.paged_attention, **options):
        options.setdefault("cu_seqlens_q", self.cu_seqlens_q)
        return function(self.q, self.k, self.v, self.table, self.lens, window=self.window, **options)

    def check(self, result, **options):
        """`result` may come with its log-sum-exp."""
        (result, lse), errors = result if isinstance(result, tuple) else (result, None), Errors()
        assert result.shape == (*self.q.shape[:2], self.v.shape[3]) and result.is_contiguous()
        for (first, last), tokens in zip(pairwise(self.firsts), self.dense, strict=True):
            if first < last:
                row = [x.transpose(0, 1)[None] for x in (result[first:last], self.q[first:last], *tokens)]
                errors.add(*row, window=self.window, **options)
                if lse is not None:
                    exact = log_sum_exp(*row[1:3], window=self.window, **options)[0].T
                    torch.testing.assert_close(lse[first:last], exact, rtol=1e-5, atol=1e-4)
        errors.check()


ROW = st.tuples(st.integers(0, 200), st.sampled_from([1, 1, 0, 3, 9, 40]))


@pytest.mark.slow_on_small_tiles
@settings(max_examples=25 if not GPU else 8)
@given(
    rows=st.lists(ROW, max_size=4),
    dtype=st.sampled_from(DTYPES),
    heads=st.sampled_from([(4, 2), (1, 1), (7, 1)]),
    page_size=st.sampled_from([16, 32, 256, 1, 6, 48]),
    window=st.none() | st.integers(1, 140),
    scale=st.none() | st.sampled_from([0.05, -0.3]),
    softcap=st.none() | st.sampled_from([1.5, 50]),
    sinks=st.booleans(),
    causal=st.booleans(),
    return_lse=st.booleans(),
)
def test_options_in_any_combination(
    every_backend, rows, dtype, heads, page_size, window, scale, softcap, sinks, causal, return_lse
):
    batch = Batch([*rows, (90, 6)], heads, dtype=dtype, page_size=page_size, window=window)
    options = {
        "scale": scale,
        "softcap": softcap,
        "sinks": randn(heads[0], dtype=dtype) * 3 if sinks else None,
        "causal": causal or window is not None,
    }
    batch.check(batch.attend(return_lse=return_lse, **options), **options)


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2], ids=name_of)
@pytest.mark.parametrize("q_dtype, dim", [(torch.bfloat16, 64), (torch.float32, 25)], ids=name_of)
def test_fp8_pages_are_multiplied_by_their_scales(both_backends, dtype, q_dtype, dim):
    batch = Batch([(150, 1), (70, 20), (0, 1)], dims=(dim, dim), dtype=q_dtype)
    scales = torch.tensor([0.25, 2], device=DEVICE), 2.0**-20
    batch.k, batch.v = batch.k.to(dtype), batch.v.to(dtype)
    batch.dense = [
        (k.to(dtype).float() * scales[0][:, None], v.to(dtype).float() * scales[1]) for k, v in batch.dense
    ]
    batch.check(batch.attend(k_scale=scales[0], v_scale=scales[1], return_lse=True))
    if q_dtype == torch.float32:
        batch.dense = [(k, v * 2**20) for k, v in batch.dense]
        batch.check(batch.attend(k_scale=scales[0], v_scale=torch.ones((), device=DEVICE)))


def test_out_may_have_any_strides_or_be_the_queries(both_backends):
    batch = Batch([(150, 1), (70, 20)], dims=(16, 16))
    expected = batch.attend()
    for out in (torch.empty_like(expected), randn(4, 21, 33)[..., 1:17].transpose(0, 1), batch.q):
        with only_writes(out):
            assert batch.attend(out=out) is out
        assert torch.equal(out, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)
@pytest.mark.parametrize(
    "heads, dims",
    [((7, 1), (56, 56)), ((71, 1), (80, 80)), ((2, 2), (512, 512)), ((4, 1), (192, 128)), ((300, 1), (1, 3))],
)
@pytest.mark.slow
def test_unusual_heads(on_kernels, dtype, heads, dims):
    batch = Batch([(150, 1), (70, 20)], heads, dims, dtype)
    batch.check(batch.attend())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)
@pytest.mark.parametrize("dims", PREFILL_WIDTHS, ids=str)
def test_prefill_tiles_that_only_a_gpu_takes(on_kernels, dtype, dims):
    for rows in ([(314, 40), (90, 1)], [(2500, 300)]):  # the second takes the taller tiles
        batch = Batch(rows, (8, 2), dims, dtype)
        batch.check(batch.attend())


@pytest.mark.parametrize(
    "rows",
    [
        pytest.param([(20, 1), (2500, 1), (1, 1), (300, 1)], id="one long among short"),
        pytest.param([(400 + n % 20, 1) for n in range(1200 if GPU else 14)], id="even"),
        pytest.param([(2500, 12), (40, 1)], id="a few queries on many keys"),
        pytest.param([(n % 40, 1) for n in range(1100 if GPU else 70)], id="more rows than the plan's block"),
        pytest.param([(150, 150), (230, 130)], id="prefill"),
    ],
)
@pytest.mark.slow_on_small_tiles
def test_work_is_cut_anywhere(every_backend, rows):
    batch = Batch(rows, (2, 1), (16, 16), torch.float16)
    batch.check(batch.attend())


@pytest.mark.slow_on_small_tiles
@settings(max_examples=examples(12))
@given(
    lengths=st.lists(st.integers(0, 700), max_size=3),
    dtype=st.sampled_from(DTYPES),
    heads=st.sampled_from([(4, 2), (71, 1)]),
    page_size=st.sampled_from([16, 5, 256]),
    window=st.none() | st.integers(1, 300),
    sinks=st.booleans(),
)
def test_a_small_decode_step_needs_no_plan(
    every_backend, launches, lengths, dtype, heads, page_size, window, sinks
):
    batch = Batch([(n, 1) for n in (*lengths, 500)], heads, dtype=dtype, page_size=page_size, window=window)
    options = {"sinks": randn(heads[0]) * 3 if sinks else None}
    batch.check(batch.attend(cu_seqlens_q=None, return_lse=True, **options), **options)
    assert set(launches) <= {"attend_rows", "merge"}


def test_one_query_a_row_by_default_needs_no_wide_launch(on_kernels, launches, monkeypatch):
    monkeypatch.setattr("kvops.ops.attention.rows_plan.FEW_BYTES", 0)
    batch = Batch([(33, 1), (0, 1), (128, 1)])
    batch.check(batch.attend(cu_seqlens_q=None))
    assert launches == ["plan", "attend_narrow", "merge_spans"]


@pytest.mark.gpu
def test_new_kernels_compile_in_threads_and_again_after_a_failure(on_kernels, monkeypatch):
    def fail(**compiled):
        raise OSError(threading.current_thread().name)

    batch = Batch([(70, 20), (33, 1)], (10, 2), (40, 88))  # which no other test compiles
    with monkeypatch.context() as patch, pytest.raises(OSError, match="ThreadPool"):
        patch.setattr(triton.knobs.compilation, "listener", fail)
        batch.attend()
    batch.check(batch.attend())


def test_only_the_kernel_after_the_plan_is_told_to_wait_for_it(on_kernels, monkeypatch):
    """The interpreter runs kernels in turn, so no result would show a missing wait."""
    told, call = {}, Launch.__call__

    def recording(launch, *leading):
        told[launch.kernel.__name__] = leading[-1]
        call(launch, *leading)

    monkeypatch.setattr(Launch, "__call__", recording)
    batch = Batch([(70, 20), (33, 1)])
    batch.check(batch.attend())
    assert (told["attend_wide"], told["merge_spans"]) == (1, 0)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=name_of)
@pytest.mark.parametrize("entry", [-1, 2**31 - 1])
def test_entries_past_a_length_are_never_used_and_a_row_may_fill_its_table(every_backend, entry, dtype):
    batch = Batch([(64, 1), (16, 2), (17, 17), (0, 1), (64, 30)])
    batch.table = batch.table.to(dtype)
    for table, (length, _) in zip(batch.table, batch.rows, strict=True):
        table[math.ceil(length / 16) :] = entry
    batch.check(batch.attend())


def test_no_integer_leads_out_of_bounds(every_backend):
    batch = Batch([(32, 1), (32, 20), (32, 1)], dims=(16, 16))
    guarded = torch.full((len(batch.k) + 2, 16, 2, 16), math.nan, device=DEVICE)
    batch.k = batch.v = guarded[1:-1].fill_(1)
    batch.table = ints([[-1, len(batch.k)], [2**40, -(2**40)], [2**31 - 1, 2**32]], torch.int64)
    batch.lens = ints([33, 2**40, -5], torch.int64)
    torch.testing.assert_close(batch.attend()[:, 0, 0].cpu(), torch.tensor([1.0] * 21 + [0]))
    assert batch.attend(cu_seqlens_q=ints([-7, 2**31 - 1, 3, 999])).isfinite().all()


def test_queries_that_no_row_owns_give_zero(every_backend):
    batch = Batch([(40, 2), (9, 1)])
    inner, batch.q = batch.attend(), torch.cat([randn(11, 4, 32), batch.q, randn(2, 4, 32)])
    result = batch.attend(cu_seqlens_q=ints([11, 13, 14]))
    torch.testing.assert_close(result[11:14], inner)
    assert not result[:11].any() and not result[14:].any()


@pytest.mark.parametrize(
    "tokens, rows, pages, width", [(0, 0, 3, 2), (0, 2, 3, 2), (2, 0, 3, 2), (2, 2, 0, 2), (2, 2, 3, 0)]
)
def test_empty_arguments(use_backend, tokens, rows, pages, width):
    use_backend("kernels" if tokens else "torch")
    x, table = randn(pages, 16, 1, 16), ints([0] * (rows * width)).view(rows, width)
    firsts = ints([min(row, tokens) for row in range(rows + 1)])
    result = kvops.paged_attention(randn(tokens, 2, 16), x, x, table, ints([9] * rows), cu_seqlens_q=firsts)
    assert torch.equal(result, torch.zeros(tokens, 2, 16, device=DEVICE))


@settings(max_examples=examples(12))
@given(data=st.data())
def test_any_strides(on_kernels, data):
    batch, sinks = Batch([(70, 1), (33, 12)], dims=(16, 16), dtype=torch.float16), randn(8)[::2]
    for name in ("q", "k", "v", "table", "lens"):
        x = getattr(batch, name)
        setattr(batch, name, placed(x.shape, x.dtype, data.draw(placements(x.shape))).copy_(x))
    with unchanged(batch.q, batch.k, batch.v, batch.table, batch.lens):
        batch.check(batch.attend(cu_seqlens_q=ints([0, 9, 1, 9, 13])[::2], sinks=sinks), sinks=sinks)


def test_pages_past_2_to_the_31_elements(both_backends):
    batch = Batch([(30, 1), (32, 20)], (2, 1), (16, 16), torch.float16)
    pool = torch.empty(2**23 + 5, 16, 1, 16, dtype=torch.float16, device=DEVICE)
    pool[-5:] = batch.v = batch.k
    batch.k = batch.v = pool
    batch.table, batch.dense = batch.table + 2**23, [(k, k) for k, _ in batch.dense]
    batch.check(batch.attend())


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"q": randn(2, 4)}, ValueError, r"q has shape \[2, 4\]: expected \[tokens, heads, head_dim\]"),
        ({"q": randn(3, 4, 16)}, ValueError, "3 tokens for 2 rows"),
        ({"q": randn(2, 3, 16)}, ValueError, "3 heads"),
        ({"q": randn(2, 4, 8)}, ValueError, "q has shape"),
        ({"q": randn(2, 4, 16).double()}, TypeError, "q has dtype"),
        ({"k_pages": randn(3, 16, 2, 16).half()}, TypeError, "k_pages has dtype"),
        ({"v_pages": randn(4, 16, 2, 16)}, ValueError, "v_pages has shape"),
        ({"v_pages": randn(3, 16, 2, 513)}, ValueError, "head_dim 513"),
        (dict.fromkeys(["k_pages", "v_pages"], randn(3, 0, 2, 16)), ValueError, "page_size 0"),
        ({"k_scale": 0.5}, ValueError, "k_scale is given, but k_pages is torch.float32"),
        ({"out": randn(2, 4, 8)}, ValueError, "out has shape"),
        ({"out": randn(2, 4, 16).half()}, TypeError, "out has dtype"),
        ({"page_table": [[0], [1]]}, TypeError, "page_table is a list"),
        ({"page_table": randn(2, 1)}, TypeError, "page_table has dtype"),
        ({"page_table": ints([[0]]).expand(2, 2**27)}, ValueError, "slots in a row of page_table"),
        ({"seq_lens": ints([1])}, ValueError, "seq_lens has shape"),
        ({"seq_lens": ints([1, 1]).to(OTHER_DEVICE)}, ValueError, "seq_lens is on"),
        ({"cu_seqlens_q": ints([0, 2])}, ValueError, "cu_seqlens_q has shape"),
        ({"sinks": randn(2)}, ValueError, "sinks has shape"),
        ({"window": 0}, ValueError, "window is 0"),
        ({"softcap": -1}, ValueError, "softcap"),
    ],
)
def test_bad_input_is_named(launches, changes, error, message):
    pages = randn(3, 16, 2, 16)
    good = {
        "q": randn(2, 4, 16),
        "k_pages": pages,
        "v_pages": pages,
        "page_table": ints([[0], [1]]),
        "seq_lens": ints([1, 1]),
    }
    with pytest.raises(error, match=message):
        kvops.paged_attention(**good | changes)
    assert not launches


def test_under_torch_compile(on_kernels):
    compiled = torch.compile(kvops.paged_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in ([(40, 2), (9, 1)], [(70, 1), (5, 5), (20, 3)]):
        batch = Batch(rows, window=30)
        batch.check(batch.attend(compiled))
    batch.check(batch.attend(compiled, return_lse=True, out=(out := randn(9, 4, 24))))
    batch.check(out)


def test_a_backward_pass_raises(on_kernels):
    batch = Batch([(5, 2)])
    batch.q.requires_grad_()
    with pytest.raises(RuntimeError, match="no backward pass"):
        batch.attend().sum().backward()


@pytest.mark.gpu
def test_a_graph_follows_the_integers_and_nothing_syncs():
    batch, firsts = Batch([(300, 1), (50, 20), (7, 0)], dtype=torch.bfloat16), ints([0, 7, 14, 21])
    batch.attend(cu_seqlens_q=firsts)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = batch.attend(cu_seqlens_q=firsts)
    firsts.copy_(ints(batch.firsts))
    graph.replay()
    batch.check(result)


@pytest.mark.gpu
def test_chained_calls_never_read_the_schedule_before_theirs(on_kernels):
    """Each call's schedule lies where the last one's did, and a kernel starts before the last has ended."""
    batch = Batch([(900, 1), (700, 20), (800, 1), (300, 1)], dtype=torch.bfloat16)
    lengths = (batch.lens * torch.rand(100, 4, device=DEVICE)).int()

    def attend(lens):
        batch.lens = lens
        return batch.attend()

    alone = [attend(lens).cpu() for lens in lengths]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        chained = [attend(lens) for lens in lengths]
    for _ in range(20):
        graph.replay()
        assert torch.equal(torch.stack(chained).cpu(), torch.stack(alone))
