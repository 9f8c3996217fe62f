import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from kvops import nn
from kvops.ops.attention.attention import DTYPES
from tests.helpers import DEVICE, OTHER_DEVICE, examples, placed, placements, randn, shapes, unchanged

WIDTHS = st.sampled_from([64, 1, 72, 1001])


def strided(data, *shape, dtype):
    placement = data.draw(placements(shape, expand=True))
    return placed(shape, dtype, placement, lambda size, dtype: randn(*size, dtype=dtype))


def assert_rounded(result, exact, dtype):
    assert result.dtype == dtype
    torch.testing.assert_close(result, exact.to(dtype))


@settings(max_examples=examples(18))
@given(st.data(), shapes(2, 40), WIDTHS, st.sampled_from(DTYPES), st.sampled_from(DTYPES), st.booleans())
def test_rms_norm(both_backends, data, rows, width, dtype, weight_dtype, adds):
    x, residual = (strided(data, *rows, width, dtype=dtype) for _ in range(2))
    weight = strided(data, width, dtype=weight_dtype)
    with unchanged(x, residual, weight):
        result = nn.rms_norm(x, weight, 0.01, residual=residual if adds else None)
    if adds:
        (result, total), x = result, x + residual
        assert torch.equal(total, x)
    assert_rounded(result, functional.rms_norm(x.double(), [width], weight.double(), 0.01), dtype)


@settings(max_examples=examples(18))
@given(st.data(), st.sampled_from([(64, 64), (72, 20), (3, 2)]), st.sampled_from(DTYPES), st.integers(0, 5))
def test_rope(both_backends, data, dims, dtype, tokens):
    (dim, rotary), angle_dtype = dims, data.draw(st.sampled_from([dtype, torch.float32]))
    q, k = (strided(data, 2, heads, tokens, dim, dtype=dtype) for heads in (3, 1))
    rows = data.draw(st.integers(1, 2))
    cos, sin = (strided(data, rows, tokens, rotary, dtype=angle_dtype) for _ in range(2))
    for result, x in zip(nn.rope(q, k, cos, sin), (q.double(), k.double()), strict=True):
        first, second = x[..., :rotary].chunk(2, 3)
        turned = x[..., :rotary] * cos[:, None] + torch.cat([-second, first], 3) * sin[:, None]
        assert_rounded(result, torch.cat([turned, x[..., rotary:]], 3), dtype)


@settings(max_examples=examples(18))
@given(st.data(), shapes(3, 3000), st.sampled_from(DTYPES))
def test_swiglu(both_backends, data, shape, dtype):
    gate, up = (strided(data, *shape, dtype=dtype) for _ in range(2))
    assert_rounded(nn.swiglu(gate, up), functional.silu(gate.double()) * up, dtype)


@settings(max_examples=examples(18))
@given(st.data(), shapes(2, 20), st.sampled_from([64, 96, 33, 0]), st.sampled_from(DTYPES))
def test_linear(data, rows, inputs, dtype):
    x, sizes = strided(data, *rows, inputs, dtype=dtype), data.draw(st.lists(st.sampled_from([48, 5, 0])))
    weights = [strided(data, size, inputs, dtype=dtype) for size in sizes]
    biases = [strided(data, size, dtype=dtype) if data.draw(st.booleans()) else None for size in sizes]
    for result, weight, bias in zip(nn.linear(x, weights, biases), weights, biases, strict=True):
        exact = x.double() @ weight.double().T + (0 if bias is None else bias)
        assert result.dtype == dtype
        summing = inputs * torch.finfo(torch.float32).eps * 4  # the sum is in fp32, and then rounded once
        torch.testing.assert_close(result.double(), exact, rtol=torch.finfo(dtype).eps, atol=summing)


def test_a_strided_input_is_rounded_once_after_its_bias():
    x = torch.tensor([1, 2**-9], device=DEVICE).bfloat16().repeat(3, 2, 1).transpose(0, 1)
    (result,) = nn.linear(x, [x.new_ones(8, 2)], [x.new_full((8,), -1)])
    assert result.shape == (2, 3, 8) and (result == 2**-9).all()


def test_few_tokens_take_one_launch_for_all_weights(on_kernels, launches):
    x, weights = randn(2, 3, 64).bfloat16(), [randn(size, 64).bfloat16() for size in (96, 16, 16)]
    biases = [None, randn(16).bfloat16(), None]
    for result, weight, bias in zip(nn.linear(x, weights, biases), weights, biases, strict=True):
        assert_rounded(result, x.double() @ weight.double().T + (0 if bias is None else bias), x.dtype)
    assert launches == ["project"]


X, HEADS, COS = randn(2, 8), randn(2, 3, 4, 8), randn(2, 4, 8)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: nn.rms_norm(X, X[0, :7]), ValueError, "weight has shape"),
        (lambda: nn.rms_norm(X.double(), X[0]), TypeError, "x has dtype"),
        (lambda: nn.rms_norm(X, None), TypeError, "weight is a NoneType"),
        (lambda: nn.rms_norm(X, X[0].to(OTHER_DEVICE)), ValueError, "weight is on"),
        (lambda: nn.rms_norm(X, X[0], None), TypeError, "eps is None"),
        (lambda: nn.rms_norm(X, X[0], -1), ValueError, "eps is -1"),
        (lambda: nn.rms_norm(X, X[0], residual=X[:1]), ValueError, "residual has shape"),
        (lambda: nn.rms_norm(*[randn(2**15 + 1)] * 2), ValueError, "up to 32768"),
        (lambda: nn.rope(HEADS[0], HEADS[0], COS, COS), ValueError, "q has shape"),
        (lambda: nn.rope(HEADS, HEADS[:, :, :3], COS, COS), ValueError, "k has shape"),
        (lambda: nn.rope(HEADS, HEADS.half(), COS, COS), TypeError, "k has dtype"),
        (lambda: nn.rope(HEADS, HEADS, COS[0], COS[0]), ValueError, "cos has shape"),
        (lambda: nn.rope(HEADS, HEADS, COS, COS[:1]), ValueError, "sin has shape"),
        (lambda: nn.rope(HEADS, HEADS, *[COS[..., :3]] * 2), ValueError, "an even number"),
        (lambda: nn.swiglu(X, X[:1]), ValueError, "up has shape"),
        (lambda: nn.swiglu(X, X.half()), TypeError, "up has dtype"),
        (lambda: nn.linear(X, X), TypeError, "weights is a Tensor: expected a list"),
        (lambda: nn.linear(X, [X, X.T]), ValueError, r"weights\[1\] has shape"),
        (lambda: nn.linear(X, [X.half()]), TypeError, r"weights\[0\] has dtype"),
        (lambda: nn.linear(X, [X], []), ValueError, "biases has 0 entries"),
        (lambda: nn.linear(X, [X], [X[0]]), ValueError, r"biases\[0\] has shape"),
    ],
)
def test_bad_input_is_named(launches, call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert not launches


def layer(x, weight, cos):
    normed, total = nn.rms_norm(x, weight[0], residual=x)
    gate, up = nn.linear(normed, [weight, weight], [None, weight[1]])
    heads = nn.swiglu(gate, up).unflatten(2, (4, 16)).transpose(1, 2)
    return *nn.rope(heads, heads[:, :2], cos, cos), total


def inputs_of(tokens):
    return [randn(*shape, dtype=torch.bfloat16) for shape in ((2, tokens, 64), (64, 64), (1, tokens, 16))]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_under_torch_compile(on_kernels, backend):
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for inputs in map(inputs_of, (3, 5)):
        torch.testing.assert_close(compiled(*inputs), layer(*inputs), rtol=0, atol=0)


def test_weights_that_train_give_the_same_results_and_no_backward_pass(on_kernels):
    x, weight, cos = inputs_of(3)
    results = layer(x, torch.nn.Parameter(weight), cos)
    torch.testing.assert_close(results, layer(x, weight, cos), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="no backward pass"):
        results[0].sum().backward()


@pytest.mark.gpu
def test_in_a_graph():
    layer(*(inputs := inputs_of(3)))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = layer(*inputs)
    inputs[0].normal_()
    graph.replay()
    torch.testing.assert_close(results, layer(*inputs), rtol=0, atol=0)
