"""concat, repeat_kv and interleave."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvops
from kvops.ops import checks
from tests.helpers import (
    DEVICE,
    FP8,
    OTHER_DEVICE,
    assert_same_bits,
    assert_same_values,
    examples,
    guard_bytes,
    only_writes,
    placed,
    placements,
    randn,
    random_bits,
    shapes,
    unchanged,
)

any_dtype = st.sampled_from(checks.COPYABLE)


def check_with_and_without_out(data, call, expected):
    assert_same_bits(call(None), expected)
    out = placed(expected.shape, expected.dtype, data.draw(placements(expected.shape)), guard_bytes)
    with only_writes(out):
        assert call(out) is out
    assert_same_bits(out, expected)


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
        (lambda o: kvops.repeat_kv(o, 0), ValueError, "n_rep is 0"),
        (lambda o: kvops.repeat_kv(o, 2.0), TypeError, "n_rep is 2.0"),
        (lambda o: kvops.repeat_kv(o[0], 1), ValueError, "batch, heads"),
        (lambda o: kvops.repeat_kv(o, 2, out=o), ValueError, "out has shape"),
        (lambda o: kvops.repeat_kv(o.half(), 1, out=o), TypeError, "out has dtype"),
        (lambda o: kvops.repeat_kv(o, 1, out=o[..., :1].expand_as(o)), ValueError, "overlaps itself"),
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
    out = randn(1, 2, 3, 2)
    with unchanged(out), pytest.raises(error, match=message):
        call(out)
