"""The experts' routing and grouped matmul, against a separate matmul for each (token, expert) pair."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from kvops.ops.layers import experts
from tests.helpers import DEVICE, examples, name_of, randn

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def check(choices, count, inputs, outputs, dtype, transposed=False, biased=False, per_pair=False):
    tokens, k = choices.shape
    x = randn(tokens * k if per_pair else tokens, inputs, dtype=dtype)
    weight, bias = randn(count, outputs, inputs, dtype=dtype), randn(count, outputs, dtype=dtype)
    chosen = choices.flatten().clamp(0, count - 1)
    unread = ~torch.isin(torch.arange(count, device=DEVICE), chosen)
    weight[unread] = bias[unread] = torch.nan
    stored = weight.mT.contiguous() if transposed else weight
    assert experts.takes(stored, bias)
    result = experts.multiply(x, stored, bias if biased else None, experts.route(choices, count), transposed)
    rows = x if per_pair else x.repeat_interleave(k, 0)
    exact = (weight[chosen].double() @ rows.double()[..., None])[..., 0] + biased * bias[chosen].double()
    torch.testing.assert_close(result, exact.to(dtype), rtol=torch.finfo(dtype).eps, atol=1e-6 * inputs)


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("tokens, transposed", [(1, False), (70, True)])
def test_products(every_backend, dtype, tokens, transposed):
    choices = torch.randint(5, (tokens, 2), device=DEVICE)
    check(choices, 5, 136, 72, dtype, transposed, biased=transposed)


def test_every_pair_chooses_one_expert_or_none_that_exists(every_backend):
    check(torch.full((300, 2), 2, device=DEVICE), 3, 16, 8, torch.bfloat16)
    check(torch.tensor([[-1, 3], [99, 1]], dtype=torch.int32, device=DEVICE), 3, 16, 8, torch.bfloat16)


@settings(max_examples=examples(18))
@given(
    st.integers(1, 9),
    st.integers(1, 3),
    st.integers(1, 7),
    st.integers(1, 40),
    st.integers(1, 40),
    st.sampled_from(DTYPES),
    st.tuples(*[st.booleans()] * 3),
)
def test_any_shapes(on_kernels, tokens, k, count, inputs, outputs, dtype, options):
    check(torch.randint(count, (tokens, k), device=DEVICE), count, inputs, outputs, dtype, *options)


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
def test_a_prompts_tiles(on_kernels, transposed):
    check(torch.randint(3, (250, 2), device=DEVICE), 3, 328, 584, torch.bfloat16, transposed, transposed)


@pytest.mark.parametrize(
    "tokens, transposed, gelu",
    [(1, False, False), (40, False, True), (9, True, False), (290, False, False), (150, True, True)],
)
def test_gated_and_weighted_products(every_backend, tokens, transposed, gelu):
    choices, shares = torch.randint(5, (tokens, 3), device=DEVICE), randn(tokens, 3)
    x, weight = randn(tokens, 48, dtype=torch.float16) / 7, randn(5, 88, 48, dtype=torch.float16)
    stored, routes = weight.mT.contiguous() if transposed else weight, experts.route(choices, 5)
    gate, up = torch.einsum("tcoi,ti->cto", weight[choices].double(), x.double()).chunk(2, 2)
    gate = functional.gelu(gate, approximate="tanh") if gelu else functional.silu(gate)
    result = experts.multiply_fused(x, stored, None, routes, transposed, gelu, shares)
    torch.testing.assert_close(result, (gate * up * shares.T[..., None]).half(), rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize(
    "count, k, parts, normalized", [(128, 8, 4, True), (60, 3, 1, False), (2, 2, 2, True)]
)
def test_top_k(both_backends, count, k, parts, normalized):
    logits = 3 * randn(parts, 7, count)
    shares, choices = logits.double().sum(0).softmax(1).topk(k)
    shares = shares / shares.sum(1, keepdim=True) if normalized else shares
    torch.testing.assert_close(experts.top_k(logits, k, normalized, torch.float32), (shares.float(), choices))


def test_top_k_of_equal_logits_and_of_a_nan(both_backends):
    logits = torch.zeros(1, 2, 6, device=DEVICE)
    logits[0, 1, 4] = torch.nan
    shares, choices = experts.top_k(logits, 4, True, torch.float32)
    assert all(len({*row} & {*range(6)}) == 4 for row in choices.tolist())
    assert (shares[0] == 0.25).all() and shares[1].isnan().all()


def test_other_weights_are_not_taken():
    weight = randn(2, 8, 8)
    for other, bias in ((weight.mT, None), (weight.double(), None), (weight, weight[:, 0].half())):
        assert not experts.takes(other, bias)
