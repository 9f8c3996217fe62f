"""`causal`, `return_lse` and `merge_attention`: attention over keys in parts."""

import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvops
from kvops.ops.attention.attention import DTYPES
from tests.attention_model import check_attention, log_sum_exp
from tests.helpers import DEVICE, OTHER_DEVICE, examples, placed, placements, randn, shapes


@settings(max_examples=examples(12))
@given(
    queries=st.sampled_from([1, 3, 20]),
    keys=st.integers(1, 400),
    causal=st.booleans(),
    softcap=st.none() | st.just(1.5),
    sinks=st.booleans(),
)
@pytest.mark.slow_on_small_tiles
def test_the_log_sum_exp_with_and_without_a_causal_mask(every_backend, queries, keys, causal, softcap, sinks):
    q, (k, v) = randn(3, 4, queries, 16), randn(2, 3, 2, keys, 16)
    lens, starts = torch.tensor([[keys, keys // 2, keys], [0, keys // 3, keys]], device=DEVICE)
    k[1, :, keys // 2 :] = v[1, :, keys // 2 :] = k[2] = math.nan
    options = {"seq_lens": lens, "seq_starts": starts, "causal": causal, "softcap": softcap}
    options["sinks"] = randn(4) * 3 if sinks else None
    result, lse = kvops.attention(q, k, v, return_lse=True, **options)
    check_attention(result, q, k, v, **options)
    torch.testing.assert_close(lse, log_sum_exp(q, k, **options))


@pytest.mark.parametrize("cuts", [(0, 50, 90), (0, 0, 1, 90), (0, 90), tuple(range(0, 91, 5))], ids=len)
def test_parts_merge_to_the_whole(both_backends, cuts):
    q, (k, v), sinks = randn(2, 4, 5, 24) * 3, randn(2, 2, 2, 90, 24), randn(4)
    *earlier, last = [(k[:, :, a:b], v[:, :, a:b]) for a, b in pairwise(cuts)]
    parts = [kvops.attention(q, *each, causal=False, return_lse=True) for each in earlier]
    parts.append(kvops.attention(q, *last, sinks=sinks, return_lse=True))
    result, lse = kvops.merge_attention(*zip(*parts, strict=True))
    check_attention(result, q, k, v, sinks=sinks)
    torch.testing.assert_close(lse, log_sum_exp(q, k, sinks=sinks))


@settings(max_examples=examples(18))
@given(
    data=st.data(), dtype=st.sampled_from(DTYPES), rows=shapes(3, 200), dim=st.sampled_from([16, 1, 72, 600])
)
def test_any_shapes_and_strides_and_no_read_of_an_empty_part(every_backend, data, dtype, rows, dim):
    def strided(x):
        return placed(x.shape, x.dtype, data.draw(placements(x.shape))).copy_(x)

    outs, lses = randn(3, *rows, dim, dtype=dtype), randn(3, *rows) + 1e4 * randn(1, *rows)
    lses[randn(3, *rows) < 0] = -math.inf
    weights = lses.double().softmax(0).nan_to_num(0)
    expected = (outs.double() * weights[..., None]).sum(0)
    outs[lses == -math.inf] = math.nan
    result, lse = kvops.merge_attention(list(map(strided, outs)), list(map(strided, lses)))
    torch.testing.assert_close(result, expected.to(dtype))
    torch.testing.assert_close(lse, lses.logsumexp(0))


def test_a_nan_stays_in_its_own_query(both_backends):
    outs, lses = randn(2, 3, 8), randn(2, 3)
    lses[0, 1] = outs[1, 2, 5] = math.nan
    result, lse = kvops.merge_attention(list(outs), list(lses))
    assert result.isnan().sum(1).tolist() == [0, 8, 1] and lse.isnan().tolist() == [False, True, False]


OUT, LSE = randn(2, 8), randn(2)


@pytest.mark.parametrize(
    "outs, lses, error, message",
    [
        (OUT, [LSE], TypeError, "outs is a Tensor: expected a list"),
        ([], [], ValueError, "at least one"),
        ([OUT, OUT], [LSE], ValueError, "outs has 2 parts and lses 1"),
        ([OUT, OUT.half()], [LSE, LSE], TypeError, r"outs\[1\] has dtype"),
        ([OUT, OUT[:1]], [LSE, LSE], ValueError, r"outs\[1\] has shape"),
        ([OUT], [LSE.half()], TypeError, r"lses\[0\] has dtype"),
        ([OUT], [LSE[None]], ValueError, r"lses\[0\] has shape"),
        ([OUT], [LSE.to(OTHER_DEVICE)], ValueError, r"lses\[0\] is on"),
        ([OUT], [None], TypeError, r"lses\[0\] is a NoneType"),
    ],
)
def test_bad_input_is_named(launches, outs, lses, error, message):
    with pytest.raises(error, match=message):
        kvops.merge_attention(outs, lses)
    assert not launches


def in_two_parts(q, k, v):
    first = kvops.attention(q, k[:, :, :7], v[:, :, :7], causal=False, return_lse=True)
    second = kvops.attention(q, k[:, :, 7:], v[:, :, 7:], return_lse=True)
    return kvops.merge_attention([first[0], second[0]], [first[1], second[1]])


def test_under_torch_compile(on_kernels):
    compiled = torch.compile(in_two_parts, fullgraph=True, dynamic=True, backend="aot_eager")
    for keys in (20, 33):
        q, (k, v) = randn(2, 4, 3, 16), randn(2, 2, 2, keys, 16)
        torch.testing.assert_close(compiled(q, k, v), in_two_parts(q, k, v), rtol=0, atol=0)


def test_a_backward_pass_raises():
    out, _ = kvops.merge_attention([OUT.clone().requires_grad_()], [LSE])
    with pytest.raises(RuntimeError, match="no backward pass"):
        out.sum().backward()


@pytest.mark.gpu
def test_in_a_graph():
    q, (k, v) = randn(2, 4, 3, 16), randn(2, 2, 2, 900, 16)
    in_two_parts(q, k, v)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result, _ = in_two_parts(q, k, v)
    q.normal_()
    graph.replay()
    check_attention(result, q, k, v)
