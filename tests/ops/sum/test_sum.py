"""`kvops.sum` against exact sums: strides, dtypes, `out` and `beta`, and the calls that it refuses."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvops
from kvops.ops import checks
from kvops.ops.sum.sum import SUMMABLE
from tests.helpers import (
    DEVICE,
    FP8,
    GPU,
    OTHER_DEVICE,
    assert_same_bits,
    examples,
    guard_bytes,
    name_of,
    only_writes,
    placed,
    placements,
    randn,
    random_bits,
    shapes,
    unchanged,
)


def values(shape, dtype):
    return randn(*shape, dtype=dtype) if dtype.is_floating_point else random_bits(shape, dtype)


def check_sum(result, x, dims, keepdim=False):
    """Integers are exact. Floats err at most twice as much as torch, or by one rounding."""
    dims = tuple(range(x.ndim)) if dims in (None, ()) else dims
    if not x.is_floating_point():
        return assert_same_bits(result, x.cpu().long().sum(dims, keepdim).to(result.dtype))
    exact = x.cpu().double().numpy().astype(np.longdouble).sum(dims, keepdims=keepdim)
    assert result.shape == exact.shape
    errors = [
        abs(y.cpu().double().numpy() - exact).max(initial=0)
        for y in (result, x.sum(dims, keepdim, dtype=result.dtype))
    ]
    assert errors[0] <= max(2 * errors[1], torch.finfo(result.dtype).eps * abs(exact).max(initial=0))


@settings(max_examples=examples(100))
@given(data=st.data(), shape=shapes(max_numel=3000), dtype=st.sampled_from(SUMMABLE), keepdim=st.booleans())
def test_any_axes_of_any_layout(every_backend, data, shape, dtype, keepdim):
    x = placed(shape, dtype, data.draw(placements(shape, expand=True)), values)
    dims = tuple(
        dim - len(shape) * data.draw(st.booleans()) for dim in range(len(shape)) if data.draw(st.booleans())
    )
    result = kvops.sum(x, dims, keepdim)
    assert result.dtype == (dtype if dtype.is_floating_point else torch.int64)
    check_sum(result, x, dims, keepdim)
    out = placed(result.shape, result.dtype, data.draw(placements(result.shape)), guard_bytes)
    with only_writes(out):
        assert kvops.sum(x, dims, keepdim, out=out) is out
    assert_same_bits(out, result)


@pytest.mark.parametrize("dtype", SUMMABLE, ids=name_of)
@pytest.mark.slow_on_small_tiles
def test_each_axis_in_each_dtype(every_backend, dtype):
    x = values((6, 37, 80), dtype)
    for dims in (0, 1, 2, (0, 2), None):
        check_sum(kvops.sum(x, dims), x, dims)


@pytest.mark.parametrize("rank", range(1, 9))
def test_alternate_axes_at_each_rank(on_kernels, rank):
    x = values((3,) * rank, torch.int16)[(slice(2),) * rank]
    for dims in (tuple(range(0, rank, 2)), tuple(range(1, rank, 2))):
        check_sum(kvops.sum(x, dims), x, dims)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32], ids=name_of)
@pytest.mark.parametrize("start, length", [(0, 1001), (1, 64), (3, 777), (15, 65), (2, 9), (5, 16), (0, 17)])
@pytest.mark.slow_on_small_tiles
def test_runs_that_start_and_end_anywhere(every_backend, dtype, start, length):
    x = values((3, 5, 1003), dtype)
    inside = x[:, :4, start : start + length].clone()
    x.fill_(math.nan if dtype.is_floating_point else 99)
    view = x[:, :4, start : start + length].copy_(inside)
    for dims in (2, (0, 2), None):
        check_sum(kvops.sum(view, dims), view, dims)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32], ids=name_of)
def test_short_odd_rows_up_to_the_inputs_last_element(on_kernels, dtype):
    for rows in range(33, 49):  # the last vector is cut short at each of its elements
        x = torch.randint(1, 50, (rows, 17), device=DEVICE).to(dtype)
        assert torch.equal(kvops.sum(x, 1), x.sum(1))
    overlapping = x.as_strided((5, 19), (1, 1), x.numel() - 24)
    assert torch.equal(kvops.sum(overlapping, 1), overlapping.sum(1))


@pytest.mark.parametrize("dtype, value", [(torch.int16, -(2**15)), (torch.uint16, 2**16 - 1)], ids=str)
@pytest.mark.parametrize("terms", [2**14, 2**15 + 1, 2**16 + 8])
def test_narrow_integers_do_not_wrap_at_32_bits(on_kernels, dtype, value, terms):
    x = torch.tensor(value, dtype=dtype, device=DEVICE).expand(terms).contiguous()
    assert kvops.sum(x.expand(600 if GPU else 5, terms), 1).unique().tolist() == [value * terms]
    assert kvops.sum(x[:8].expand(terms, 8), 0).unique().tolist() == [value * terms]
    out = torch.tensor(2**40, device=DEVICE)
    assert kvops.sum(x[:100], out=out, beta=3).item() == 3 * 2**40 + value * 100


@pytest.mark.parametrize(
    "shape, dims",
    [((40000,), 0), ((2, 30001), 1), ((9000, 3), 0), ((2, 2500, 16), 1), ((90, 2, 300), (0, 2))],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.int32, torch.float16], ids=name_of)
@pytest.mark.slow
def test_long_sums_are_split_and_reproducible(use_backend, launches, shape, dims, dtype):
    use_backend("kernels" if DEVICE.type == "cuda" else "small tiles")
    x = values(shape, dtype)
    result = kvops.sum(x, dims)
    assert launches == ["strided_sum"] * 2
    check_sum(result, x, dims)
    assert_same_bits(kvops.sum(x, dims), result)
    if dtype == torch.int32:
        out = torch.ones(*result.shape, 2, dtype=torch.int64, device=DEVICE)[..., 0]
        assert torch.equal(kvops.sum(x, dims, out=out, beta=3), result + 3)


def test_odd_inputs(both_backends):
    assert kvops.sum(randn(1, 0)).item() == 0
    assert kvops.sum(randn(0, 3), 0).tolist() == [0, 0, 0]
    assert kvops.sum(torch.tensor([1, 2, 3, 4], device=DEVICE), []).item() == 10
    assert kvops.sum(torch.tensor(7, device=DEVICE), -1, True).tolist() == 7
    assert kvops.sum(torch.tensor([6e4, 6e4, -6e4, -6e4], device=DEVICE).half()).item() == 0
    assert_same_bits(kvops.sum(torch.ones(300, dtype=torch.bool, device=DEVICE)), torch.tensor(300))
    assert kvops.sum(torch.tensor([[1, math.inf], [1, math.nan]], device=DEVICE), 1).nan_to_num(
        -1, -2
    ).tolist() == [-2, -1]


def test_dtype_is_rounded_to_once_at_the_end(both_backends):
    assert kvops.sum(torch.tensor([256.25, 0.5, -256], device=DEVICE), dtype=torch.bfloat16).item() == 0.75
    assert kvops.sum(torch.tensor([2**62] * 4, device=DEVICE), dtype=torch.float32).item() == 2.0**64
    assert kvops.sum(torch.full((3,), 100, device=DEVICE), dtype=torch.int8).item() == 300 - 256
    assert kvops.sum(torch.tensor([2**63 - 1, 2], device=DEVICE)).item() == -(2**63) + 1


@pytest.mark.parametrize("beta", [0, 1, -0.3, 2])
@pytest.mark.parametrize("dtype", checks.FLOATS, ids=name_of)
def test_beta(both_backends, dtype, beta):
    x = torch.randint(-8, 8, (5, 9, 16), device=DEVICE).to(dtype)  # sums are exact, so only beta rounds
    out = randn(16, 5, dtype=dtype).T
    expected = x.double().sum(1) + beta * out.double()
    if beta == 0:
        out.fill_(math.nan)
    kvops.sum(x, 1, out=out, beta=beta)
    assert (out - expected).abs().max() <= torch.finfo(dtype).eps * expected.abs().max()


@pytest.mark.parametrize("beta", [1, -3, 2.0, 2**31 + 5, 2**64 + 1])
def test_integer_beta_is_exact_and_wraps(both_backends, beta):
    x, out = values((4, 3), torch.int32), values((4,), torch.int16)
    exact = [sum(row) + int(beta) * old for row, old in zip(x.tolist(), out.tolist(), strict=True)]
    assert kvops.sum(x, 1, out=out, beta=beta).tolist() == [(n + 2**15) % 2**16 - 2**15 for n in exact]


def test_beta_applies_to_an_empty_sum_and_to_integers_in_floats(both_backends):
    assert kvops.sum(randn(2, 0), 1, out=torch.ones(2, device=DEVICE), beta=0.5).tolist() == [0.5, 0.5]
    assert (
        kvops.sum(torch.ones(3, dtype=torch.int8, device=DEVICE), out=torch.ones((), device=DEVICE), beta=0.5)
        == 3.5
    )


def test_an_out_that_overlaps_the_input(every_backend):
    x = values((60, 60), torch.int64)
    expected = x.sum(1) + 2 * x[0]
    assert torch.equal(kvops.sum(x, 1, out=x[0], beta=2), expected)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda x, o: kvops.sum(x, 2, out=o), IndexError, "dim is 2"),
        (lambda x, o: kvops.sum(x, (1, -1), out=o), ValueError, "at most once"),
        (lambda x, o: kvops.sum(x, 1.0, out=o), TypeError, "dim is 1.0"),
        (lambda x, o: kvops.sum(x, 0, out=o), ValueError, r"out has shape \[3\]: expected \[4\]"),
        (lambda x, o: kvops.sum(x, 1, torch.half, out=o), TypeError, "keepdim"),
        (lambda x, o: kvops.sum(x, 1, beta=1), ValueError, "no out"),
        (lambda x, o: kvops.sum(x, 1, out=o, beta="1"), TypeError, "beta"),
        (lambda x, o: kvops.sum(x.int(), 1, out=o.view(torch.int32), beta=0.5), ValueError, "whole"),
        (lambda x, o: kvops.sum(x, 1, out=o.view(torch.int32)), TypeError, "can hold"),
        (lambda x, o: kvops.sum(x, 1, out=o, dtype=torch.half), TypeError, "out has dtype"),
        (lambda x, o: kvops.sum(x.to(FP8), 1, out=o), TypeError, "x has dtype"),
        (lambda x, o: kvops.sum(x.cfloat(), 1), TypeError, "x has dtype"),
        (lambda x, o: kvops.sum(x.to(OTHER_DEVICE), 1, out=o), ValueError, "out is on"),
        (lambda x, o: kvops.sum(x, 1, out=o[:1].expand(3)), ValueError, "overlaps itself"),
    ],
)
def test_bad_input_is_refused_with_out_untouched(call, error, message):
    out = randn(3)
    with unchanged(out), pytest.raises(error, match=message):
        call(randn(3, 4), out)
