"""Linear layers of one input, against torch's products in fp64 and bitsandbytes' own dequantizing."""

from importlib.util import find_spec

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from kvops.hf.layers.weights import four_bits_of
from kvops.ops.layers import linear
from kvops.ops.layers.linear import Adapter, Linear, Types
from kvops.ops.layers.linear_tiles import beats_cublas
from tests.helpers import OTHER_DEVICE, examples, name_of, randn, unchanged

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# A skip inside a test would fail the check that a kernel ran.
needs_bitsandbytes = pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs bitsandbytes")


def layer_of(inputs, outputs, dtype=BF16, biased=False, ranks=()):
    adapters = (Adapter(randn(r, inputs) / inputs**0.5, randn(outputs, r) / r**0.5, 0.5) for r in ranks)
    weight, bias = randn(outputs, inputs, dtype=dtype) / inputs**0.5, randn(outputs, dtype=dtype)
    return Linear(weight, bias if biased else None, tuple(adapters))


def exact(x, layer, operands):
    """The layer's result in fp64, with the input and the weight first rounded to `operands`."""
    x, weight = (each.to(operands).double() for each in (x, layer.weight))
    added = sum(x @ a.double().T @ b.double().T * scaling for a, b, scaling in layer.adapters)
    return x @ weight.T + added + (0 if layer.bias is None else layer.bias)


def assert_close(actual, expected, types, rounded=False):
    """`rounded` widens the tolerance for LoRA and 4-bit weights, whose intermediates are rounded too."""
    eps = torch.finfo(types.operands).eps
    assert (actual.shape, actual.dtype) == (expected.shape, types.result)
    torch.testing.assert_close(actual.double(), expected, rtol=eps / 2 + 1e-5, atol=3 * eps * rounded + 2e-5)


def check(x, layers, types, kind, plain=None):
    """Compares one `kind` of launch with `exact`. For 4-bit layers, `plain` has them dequantized."""
    assert linear.takes(x, layers, types)
    expected = [exact(x, layer, types.operands) for layer in plain or layers]
    rounded = bool(plain) or any(layer.adapters for layer in layers)
    with unchanged(x):
        if kind == "apart":
            for actual, each in zip(linear.project(x, layers, types), expected, strict=True):
                assert_close(actual, each, types, rounded)
        elif kind == "in parts":
            actual = linear.project_split_k(x, layers[0], types).sum(0).to(types.result)
            assert_close(actual, expected[0], types, rounded)
        else:
            gate, up = expected
            gate = functional.gelu(gate, approximate="tanh") if kind == "gelu" else functional.silu(gate)
            actual = linear.project_gated(x, *layers, types, kind == "gelu")
            assert_close(actual, gate * up, types, 4 * rounded)


@pytest.mark.parametrize("tokens", [1, 19, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "kind, outputs", [("apart", (72, 8, 33)), ("in parts", (24,)), ("silu", (44, 44))], ids=str
)
@pytest.mark.parametrize("ranks", [(), (5,)], ids=["plain", "LoRA"])
def test_products(every_backend, tokens, kind, outputs, ranks):
    layers = [layer_of(288, n, biased=i != 1, ranks=ranks * (i != 1)) for i, n in enumerate(outputs)]
    check(randn(1, tokens, 288, dtype=BF16), layers, Types(BF16, BF16), kind)


@settings(max_examples=examples(18))
@given(
    st.sampled_from([(1,), (2, 3), (40,)]),
    st.sampled_from([32, 96, 544]),
    st.sampled_from([1, 16, 50]),
    st.sampled_from(["apart", "in parts", "silu", "gelu"]),
    st.sampled_from([BF16, FP16]),
    st.tuples(*[st.booleans()] * 4),
    st.sampled_from([(), (1,), (16, 3), (80,)]),
)
def test_any_shapes_and_types(on_kernels, rows, inputs, outputs, kind, operands, flags, ranks):
    x_dtype, weight_dtype, result = (FP32 if wide else operands for wide in flags[:3])
    layers = [layer_of(inputs, outputs, weight_dtype, flags[3], ranks) for _ in range(2)]
    check(randn(*rows, inputs + 1, dtype=x_dtype)[..., 1:], layers, Types(operands, result), kind)


@pytest.mark.parametrize(
    "table, nested, block, operands, kind, ranks",
    [
        ("nf4", True, 64, BF16, "apart", ()),
        ("nf4", False, 128, FP16, "in parts", (8,)),
        ("fp4", True, 32, BF16, "silu", (4,)),
    ],
    ids=name_of,
)
@needs_bitsandbytes
def test_four_bits(every_backend, table, nested, block, operands, kind, ranks):
    bnb = pytest.importorskip("bitsandbytes.functional")
    plain, layers = [], []
    for layer in (layer_of(384, 56, FP32, ranks=ranks) for _ in range(2)):
        packed, state = bnb.quantize_4bit(layer.weight, None, None, block, nested, table)
        plain.append(layer._replace(weight=bnb.dequantize_4bit(packed, state)))
        layers.append(layer._replace(weight=four_bits_of(packed, state)))
    check(randn(5, 384, dtype=operands), layers, Types(operands, operands), kind, plain)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 17, 48, 100, 256, 1500])
@pytest.mark.parametrize("stored", ["bf16", "fp32", pytest.param("nf4", marks=needs_bitsandbytes)])
def test_the_tiles_of_real_layers(on_kernels, tokens, stored):
    for kind, outputs in (("apart", (4096, 1024, 1024)), ("in parts", (2560,)), ("silu", (6144, 6144))):
        ranks = () if tokens in (1, 48, 256) else (256 if tokens == 17 else 16,)
        layers = [layer_of(2560, n, BF16 if stored == "bf16" else FP32, ranks=ranks) for n in outputs]
        plain = None
        if stored == "nf4":
            bnb = pytest.importorskip("bitsandbytes.functional")
            pairs = [bnb.quantize_4bit(x.weight, compress_statistics=True, quant_type="nf4") for x in layers]
            plain = [x._replace(weight=bnb.dequantize_4bit(*y)) for x, y in zip(layers, pairs, strict=True)]
            layers = [x._replace(weight=four_bits_of(*y)) for x, y in zip(layers, pairs, strict=True)]
        check(randn(tokens, 2560, dtype=BF16), layers, Types(BF16, BF16), kind, plain)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x._replace(weight=x.weight.T),
        lambda x: x._replace(weight=x.weight.half()),
        lambda x: x._replace(weight=x.weight.to(OTHER_DEVICE)),
        lambda x: x._replace(weight=x.weight.clone().requires_grad_()),
        lambda x: x._replace(weight=randn(32 * 32 + 1, dtype=BF16)[1:].view(32, 32)),
        lambda x: x._replace(bias=x.bias.float()),
        lambda x: layer_of(64, 32),
        lambda x: layer_of(32, 32, ranks=[257]),
    ],
)
def test_what_is_not_taken(change):
    x, layer, types = randn(3, 32, dtype=BF16), layer_of(32, 32, biased=True), Types(BF16, BF16)
    assert linear.takes(x, [layer, layer], types) and not linear.takes(x, [layer, change(layer)], types)
    assert not linear.takes(x, [layer], Types(FP32, FP32))
    assert not linear.takes(randn(3, 40, dtype=BF16), [layer_of(40, 8)], types)


def test_three_layers_keep_their_launch_for_more_tokens_than_one():
    qkv = [4096 * n for n in (4096, 1024, 1024)]
    assert [beats_cublas(tokens, qkv, converted=False) for tokens in (128, 256, 257)] == [True, True, False]
    assert [beats_cublas(tokens, [sum(qkv)], converted=False) for tokens in (128, 129)] == [True, False]
