"""RMSNorm, RoPE and the gated activation, against torch's own operations in fp64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from kvops.ops.attention.attention import DTYPES
from kvops.ops.layers import fused
from tests.helpers import OTHER_DEVICE, examples, randn, unchanged

dtypes = st.sampled_from(DTYPES)


def assert_rounded_once(actual, exact, dtype):
    """Allows half a unit in the last place of `dtype`, plus fp32's own error on terms that cancel."""
    assert (actual.shape, actual.dtype) == (exact.shape, dtype)
    torch.testing.assert_close(actual.double(), exact, rtol=torch.finfo(dtype).eps / 2 + 2e-6, atol=4e-6)


def shifted(shape, dtype, offset):
    """A random tensor whose rows are `offset` elements further apart than their width, and so unaligned."""
    return randn(*shape[:-1], shape[-1] + offset, dtype=dtype)[..., offset:]


def normed(x, norm):
    return functional.rms_norm(x.double(), x.shape[-1:], norm.weight.double() + norm.offset, norm.eps)


@settings(max_examples=examples(18))
@given(
    st.sampled_from([(1, 1), (2, 7), (37,)]),
    st.sampled_from([1, 8, 50, 128, 576, 4096]),
    dtypes,
    st.sampled_from([0.0, 1.0]),
    st.booleans(),
    st.sampled_from([0, 1]),
)
def test_rms_norm(every_backend, rows, width, dtype, offset, adds, shift):
    x, residual = shifted((*rows, width), dtype, shift), randn(*rows, width, dtype=dtype)
    norm = fused.Norm(shifted((width,), dtype, shift), 0.1, offset)
    with unchanged(x, residual):
        total, result = fused.rms_norm(x, norm, residual if adds else None)
    assert torch.equal(total, x + residual if adds else x)
    assert_rounded_once(result, normed(total, norm), dtype)


@settings(max_examples=examples(12))
@given(st.sampled_from([50, 1024]), dtypes, dtypes, dtypes, st.sampled_from([1, 3]))
def test_rms_norm_adds_parts_of_any_type(every_backend, width, dtype, parts_dtype, weight_dtype, count):
    x, parts = randn(2, 3, width, dtype=dtype), randn(count, 2, 3, width, dtype=parts_dtype)
    norm = fused.Norm(randn(width, dtype=weight_dtype), 0.1, 0.0)
    total, result = fused.rms_norm(x, norm, parts)
    assert_rounded_once(total, x + parts.double().sum(0), dtype)
    assert_rounded_once(result, normed(total, norm), weight_dtype)


def test_rope_with_wider_angles_and_norms(every_backend):
    q, k = randn(2, 1, 3, 5, 32, dtype=torch.bfloat16)
    (cos, sin), norm = randn(2, 1, 5, 32).clamp(-1, 1), fused.Norm(randn(32), 0.1, 0.0)
    for x, result in zip((q, k), fused.rope(q, k, cos, sin, (norm, norm)), strict=True):
        low, high = (exact := normed(x, norm)).chunk(2, 3)
        assert_rounded_once(result, exact * cos + torch.cat([-high, low], 3) * sin, q.dtype)


@settings(max_examples=examples(18))
@given(
    st.sampled_from([(1, 1, 1), (3, 1, 3), (2, 5, 1), (2, 19, 2)]),
    st.sampled_from([(2, 2), (16, 4), (80, 32), (96, 96), (128, 128)]),
    dtypes,
    st.sampled_from([None, 0.0, 1.0]),
    st.sampled_from([0, 3]),
)
def test_rope(every_backend, sizes, dims, dtype, offset, shift):
    (batch, tokens, angle_rows), (dim, rotary) = sizes, dims
    q = shifted((batch, tokens, 6, dim), dtype, shift).transpose(1, 2)
    k = randn(batch, 2, tokens, dim, dtype=dtype)
    cos, sin = randn(2, angle_rows, tokens, rotary, dtype=dtype).clamp(-1, 1)
    norms = None
    if offset is not None and dim == rotary:
        norms = tuple(fused.Norm(randn(dim, dtype=dtype), eps, offset) for eps in (0.1, 0.5))
    with unchanged(q, k):
        results = fused.rope(q, k, cos, sin, norms)
    for i, (x, result) in enumerate(zip((q, k), results, strict=True)):
        exact = normed(x, norms[i]) if norms else x.double()
        partner = exact[..., :rotary].roll(rotary // 2, 3)
        partner[..., : rotary // 2] *= -1
        exact[..., :rotary] = exact[..., :rotary] * cos[:, None] + partner * sin[:, None]
        assert_rounded_once(result, exact, dtype)


@settings(max_examples=examples(18))
@given(st.sampled_from([(1, 1), (2, 7)]), st.sampled_from([1, 48, 1001, 3072]), dtypes, st.booleans())
def test_gated(every_backend, rows, width, dtype, gelu):
    gate, up = randn(*rows, 2 * width, dtype=dtype).chunk(2, -1)
    gate[0, 0, 0], gate[-1, -1, -1] = -3000, 300
    activated = functional.gelu(gate.double(), approximate="tanh") if gelu else functional.silu(gate.double())
    assert_rounded_once(fused.gated(gate, up, gelu), activated * up, dtype)


def test_rows_past_2_to_the_31_elements(on_kernels):
    memory = torch.empty(2**31 + 32, dtype=torch.bfloat16, device=randn(1).device)
    x = memory.as_strided((3, 32), (2**30, 1)).copy_(randn(3, 32))
    assert torch.equal(fused.gated(x, x, False), fused.gated(x.contiguous(), x.contiguous(), False))
    heads, angles = x[None, None], x[None]
    expected = fused.rope(*[each.contiguous() for each in (heads, heads, angles, angles)])
    assert all(map(torch.equal, fused.rope(heads, heads, angles, angles), expected))


@pytest.mark.parametrize(
    "other",
    [
        lambda x: x.half(),
        lambda x: x.to(OTHER_DEVICE),
        lambda x: x.T,
        lambda x: x[:0],
        lambda x: x[0, 0],
        lambda x: x.clone().requires_grad_(),
        lambda x: 1.0,
    ],
)
def test_what_cannot_be_fused(other):
    x = randn(4, 4)
    assert fused.can_fuse(x, x) and not fused.can_fuse(x, other(x)) and not fused.can_fuse(x.double())


@settings(max_examples=examples(12))
@given(st.sampled_from([(1, 8), (3, 50), (2, 128)]), dtypes, dtypes, st.booleans(), st.sampled_from([0, 1]))
def test_gated_norm(every_backend, groups, dtype, weight_dtype, gate_first, shift):
    width = groups[0] * groups[1]
    x = randn(1, 5, width, dtype=dtype)
    gate = shifted((1, 5, width), dtype, shift)
    weight = randn(width, dtype=weight_dtype)
    factor = functional.silu(gate.double())
    exact = functional.rms_norm(
        (x * factor if gate_first else x.double()).unflatten(2, groups), groups[1:], eps=0.1
    )
    exact = exact.flatten(2) * weight * (1 if gate_first else factor)
    assert_rounded_once(fused.gated_norm(x, gate, weight, 0.1, groups[1], gate_first), exact, dtype)
