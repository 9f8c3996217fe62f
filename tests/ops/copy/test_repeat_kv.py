"""`kvops.repeat_kv` against `repeat_interleave`, and the calls that it refuses."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvops
from tests.helpers import (
    examples,
    placed,
    placements,
    randn,
)
from tests.ops.copy.helpers import any_dtype, check_refused_with_nothing_written, check_with_and_without_out


@settings(max_examples=examples(50))
@given(
    data=st.data(),
    shape=st.tuples(*[st.sampled_from([1, 2, 3, 16, 0])] * 4),
    n_rep=st.sampled_from([2, 1, 3, 7]),
    dtype=any_dtype,
)
def test_repeat_kv(every_backend, data, shape, n_rep, dtype):
    x = placed(shape, dtype, data.draw(placements(shape, expand=True)))
    expected = torch.stack([x.cpu()] * n_rep, 2).flatten(1, 2)
    check_with_and_without_out(data, lambda out: kvops.repeat_kv(x, n_rep, out=out), expected)


@pytest.mark.parametrize("n_rep", [71, 200])
def test_repeat_kv_of_large_groups(on_kernels, n_rep):
    x = randn(2, 2, 3, 16)
    assert torch.equal(kvops.repeat_kv(x, n_rep), x.repeat_interleave(n_rep, 1))


def test_repeat_kv_once_is_the_input():
    x = randn(1, 2, 3, 4)
    assert kvops.repeat_kv(x, 1) is x


def test_repeat_kv_over_its_input(both_backends):
    out = randn(1, 8, 5, 16)
    expected = out[:, :2].repeat_interleave(4, 1)
    assert torch.equal(kvops.repeat_kv(out[:, :2], 4, out=out), expected)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda o: kvops.repeat_kv(o, 0), ValueError, "n_rep is 0"),
        (lambda o: kvops.repeat_kv(o, 2.0), TypeError, "n_rep is 2.0"),
        (lambda o: kvops.repeat_kv(o[0], 1), ValueError, "batch, heads"),
        (lambda o: kvops.repeat_kv(o, 2, out=o), ValueError, "out has shape"),
        (lambda o: kvops.repeat_kv(o.half(), 1, out=o), TypeError, "out has dtype"),
        (lambda o: kvops.repeat_kv(o, 1, out=o[..., :1].expand_as(o)), ValueError, "overlaps itself"),
    ],
)
def test_bad_input_is_refused_with_nothing_written(call, error, message):
    check_refused_with_nothing_written(call, error, message)
