"""`kvops.interleave` against `torch.stack`, and the calls that it refuses."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvops
from tests.helpers import (
    DEVICE,
    FP8,
    assert_same_values,
    examples,
    placed,
    placements,
    randn,
    random_bits,
    shapes,
)
from tests.ops.copy.helpers import any_dtype, check_refused_with_nothing_written, check_with_and_without_out


@settings(max_examples=examples(60))
@given(data=st.data(), shape=shapes(max_numel=2000), dtype=any_dtype)
@pytest.mark.slow_on_small_tiles
def test_interleave(every_backend, data, shape, dtype):
    a, b = (placed(shape, dtype, data.draw(placements(shape, expand=True))) for _ in range(2))
    check_with_and_without_out(
        data, lambda out: kvops.interleave(a, b, out=out), torch.stack([a.cpu(), b.cpu()], -1)
    )


@pytest.mark.parametrize(
    "first, second, dtype",
    [
        (torch.float16, torch.bfloat16, None),
        (torch.int32, torch.float16, torch.float32),
        (torch.float32, torch.float32, torch.bfloat16),
        (torch.float32, torch.float32, torch.complex64),
        (torch.bfloat16, torch.float64, torch.complex128),
        (FP8, FP8, torch.float16),
    ],
    ids=str,
)
def test_interleave_converts_the_stacked_pair(every_backend, first, second, dtype):
    a, b = random_bits((5, 48), first), random_bits((5, 48), second)
    expected = torch.stack([a.cpu(), b.cpu()], -1)
    if dtype is not None:
        expected = (
            torch.view_as_complex(expected.to(dtype.to_real())) if dtype.is_complex else expected.to(dtype)
        )
    assert_same_values(kvops.interleave(a, b, dtype=dtype), expected)
    assert_same_values(kvops.interleave(a, b, out=torch.empty_like(expected, device=DEVICE)), expected)


def test_interleave_over_its_inputs(every_backend):
    x = randn(2, 700)
    expected = x.T.clone()
    assert torch.equal(kvops.interleave(x[0], x[1], out=x.view(700, 2)), expected)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda o: kvops.interleave(o, o[0]), ValueError, "b has shape"),
        (lambda o: kvops.interleave(o, o, out=o), ValueError, "out has shape"),
        (lambda o: kvops.interleave(o, o, dtype="half"), TypeError, "'half'"),
        (
            lambda o: kvops.interleave(o[..., 0], o[..., 1], dtype=torch.half, out=o),
            TypeError,
            "out has dtype",
        ),
        (lambda o: kvops.interleave(o.cfloat(), o, dtype=torch.complex64), TypeError, "expected real"),
    ],
)
def test_bad_input_is_refused_with_nothing_written(call, error, message):
    check_refused_with_nothing_written(call, error, message)
