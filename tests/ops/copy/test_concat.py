"""`kvops.concat` against `torch.cat`: values, launches, and the calls that it refuses."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvops
from tests.helpers import (
    FP8,
    OTHER_DEVICE,
    assert_same_bits,
    examples,
    placed,
    placements,
    randn,
    shapes,
)
from tests.ops.copy.helpers import any_dtype, check_refused_with_nothing_written, check_with_and_without_out


@settings(max_examples=examples(60))
@given(data=st.data(), shape=shapes(max_numel=1000).filter(len), dtype=any_dtype)
def test_concat(every_backend, data, shape, dtype):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    tensors = []
    for length in data.draw(st.lists(st.sampled_from([1, 0, 3, 16]), min_size=1, max_size=3)):
        piece = list(shape)
        piece[dim] = length
        tensors.append(placed(piece, dtype, data.draw(placements(piece, expand=True))))
    expected = torch.cat([x.cpu() for x in tensors], dim)
    check_with_and_without_out(data, lambda out: kvops.concat(tensors, dim, out=out), expected)


@pytest.mark.parametrize("count, expected_launches", [(2, 1), (8, 1), (30, 4)])
def test_concat_takes_eight_inputs_in_a_launch(monkeypatch, launches, count, expected_launches):
    monkeypatch.setattr("kvops.ops.copy.concat.SMALL_BYTES", 0)
    tensors = [randn(3, 9 + i % 7, 16) for i in range(count)]
    assert torch.equal(kvops.concat(tensors, 1), torch.cat(tensors, 1))
    assert launches == ["strided_copy"] * expected_launches


@pytest.fixture
def outside_the_interpreter(monkeypatch):
    """Lets concat hand many small inputs to `torch.cat`, which it never does under the interpreter."""
    monkeypatch.setattr("kvops.ops.copy.concat.backend", lambda device: "triton")


def test_many_small_inputs_take_no_launch_each(outside_the_interpreter, launches):
    tensors = [randn(1, 8, 1 + i % 3, 16) for i in range(512)]
    assert torch.equal(kvops.concat(tensors, 2), torch.cat(tensors, 2)) and launches == []
    out = randn(40, 3)
    expected = out.flip(0)
    assert torch.equal(kvops.concat(out.split(1)[::-1], out=out), expected) and launches == ["strided_copy"]


def test_many_small_inputs_follow_the_same_rules(outside_the_interpreter):
    tensors = [randn(2, 3, 4, 5).to(memory_format=torch.channels_last) for _ in range(20)]
    assert kvops.concat(tensors).is_contiguous()
    with pytest.raises(ValueError, match=r"tensors\[20\] has shape"):
        kvops.concat([*tensors, randn(2, 3, 4, 6)])
    with pytest.raises(TypeError, match=r"tensors\[20\] is a NoneType"):
        kvops.concat([*tensors, None])
    with pytest.raises(ValueError, match="out has shape"):
        kvops.concat(tensors, out=randn(0))
    tensors[7].requires_grad_()
    with pytest.raises(RuntimeError, match=r"tensors\[7\] requires a gradient"):
        kvops.concat(tensors, out=randn(40, 3, 4, 5))
    kvops.concat(tensors).sum().backward()
    assert tensors[7].grad.eq(1).all()


def test_concat_of_short_rows(every_backend):
    tensors = [randn(2, 50, width, dtype=torch.bfloat16) for width in (128, 64, 8)]
    assert torch.equal(kvops.concat(tensors, -1), torch.cat(tensors, -1))


@pytest.mark.parametrize(
    "tensors, dim",
    [
        (lambda: [randn(0), randn(1, 8, 3, 78)], -2),
        (lambda: [randn(0, dtype=torch.float64), randn(2, 3), randn(0)], 1),
        (lambda: [randn(2, 3).half(), randn(2, 3).bfloat16()], 0),
        (lambda: [randn(4) > 0, randn(4).int(), randn(4).to(torch.complex64), randn(0)], 0),
    ],
)
def test_concat_promotes_and_skips_as_torch_does(both_backends, tensors, dim):
    inputs = tensors()
    assert_same_bits(kvops.concat(inputs, dim), torch.cat(inputs, dim))


def test_concat_into_its_own_inputs(every_backend):
    x = randn(6, 300)
    expected = x.roll(2, 0)
    assert torch.equal(kvops.concat([x[4:], x[:4]], out=x), expected)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda o: kvops.concat([], out=o), ValueError, "empty"),
        (lambda o: kvops.concat(o), TypeError, "list or tuple"),
        (lambda o: kvops.concat([o, 3]), TypeError, r"tensors\[1\] is a int"),
        (lambda o: kvops.concat([randn(), randn()]), IndexError, "0 axes"),
        (lambda o: kvops.concat([o, o], 4), IndexError, "dim is 4"),
        (lambda o: kvops.concat([o, o[..., :1]], 0), ValueError, r"tensors\[1\] has shape"),
        (lambda o: kvops.concat([o, o.to(OTHER_DEVICE)]), ValueError, r"tensors\[1\] is on"),
        (lambda o: kvops.concat([o, o.to(FP8)]), TypeError, "no common type"),
        (lambda o: kvops.concat([o, o], out=o), ValueError, "out has shape"),
        (lambda o: kvops.concat([o], out=o.view(torch.int32)), TypeError, "out has dtype"),
    ],
)
def test_bad_input_is_refused_with_nothing_written(call, error, message):
    check_refused_with_nothing_written(call, error, message)
