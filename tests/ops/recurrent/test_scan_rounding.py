"""The delta rule's kernels on repetitive text, where rounding errors add up with one sign.

The exact result is the recurrence in fp64. The yardstick is the error of transformers' own chunked rule.
"""

import inspect

import pytest
import torch
from torch.nn import functional
from transformers.models.olmo_hybrid import modeling_olmo_hybrid

from kvops.ops.recurrent import reference
from kvops.ops.recurrent.recurrent import Rule, Scan
from kvops.paged.engine_cache import EngineCache
from tests.helpers import DEVICE, GPU, mostly_slow, randn

stock_delta_rule = inspect.unwrap(modeling_olmo_hybrid.torch_chunk_gated_delta_rule)
DECAYS = [1e-4, 1e-2]  # a head's -g
# Each pattern turns random vectors, [tokens, heads, dim], into the keys or values of a repetitive text.
PATTERNS = {
    "equal": lambda x: x[[0] * len(x)],
    "nearly equal": lambda x: x[:1] + 0.05 * x,
    "alternating": lambda x: x[torch.arange(len(x)) % 2],
    "runs": lambda x: x[torch.arange(len(x)) // 45],
    "opposite": lambda x: x[:1] * (-1) ** torch.arange(len(x), device=x.device)[:, None, None],
    "random": lambda x: x,
}


def check_error(
    beta, beta_scale, keys, values=None, *, tokens=256, step=None, key_dim=64, dtype=torch.bfloat16
):
    """On these PATTERNS of keys and values, kvops errs at most four times as much as transformers."""
    heads = len(DECAYS)
    q, k = (PATTERNS[keys](randn(tokens, heads, key_dim)) for _ in range(2))
    q, k, v = (x.to(dtype) for x in (q + k, k, PATTERNS[values or keys](randn(tokens, heads, 32))))
    dt, a_log = v.new_zeros(tokens, heads), torch.tensor(DECAYS, device=DEVICE).log()
    beta_logits, ones = dt + torch.tensor(beta / beta_scale).logit().item(), torch.ones_like(a_log)

    cache = EngineCache([None], DEVICE, recurrent=1)
    sequence, results = cache.sequence(), []
    for inputs in zip(*(x.split(step or tokens) for x in (q, k, v, dt, beta_logits)), strict=True):
        with cache.step([sequence], len(inputs[0])):
            cache.append(0, *[inputs[1][None, None, :, 0, :16]] * 2)
            results.append(cache.advance(0, Scan(*inputs, a_log, ones, ones, Rule(True, beta_scale))))
    ours = torch.cat(results)

    g = -a_log.exp() * functional.softplus(dt.float() + ones)
    operands = q, k, v, g, beta_scale * beta_logits.float().sigmoid()
    state = torch.zeros(heads, 32, key_dim, dtype=torch.float64)
    exact, _ = reference.gated_delta_rule(*(x.double().cpu() for x in operands), state)
    stock = stock_delta_rule(*(x[None] for x in operands), use_qk_l2norm_in_kernel=True)[0][0]
    # Each error is that of the worst token.
    our_error, stock_error = ((x.cpu() - exact).flatten(1).norm(dim=1).max() for x in (ours, stock))
    assert our_error <= 4 * stock_error


@pytest.mark.parametrize("keys", mostly_slow(["equal", "nearly equal", "alternating", "runs", "random"]))
@pytest.mark.parametrize(
    ("beta", "beta_scale"),
    [
        (1.9, 2.0),
        (0.9, 1.0),
        *(
            pytest.param(*x, marks=pytest.mark.slow)
            for x in [(0.5, 1.0), (0.999, 1.0), (1.01, 2.0), (1.999, 2.0)]
        ),
    ],
)
def test_repeated_tokens(on_kernels, beta, beta_scale, keys):
    check_error(beta, beta_scale, keys)


@pytest.mark.parametrize(("keys", "values"), [("equal", "random"), ("opposite", "equal")])
@pytest.mark.parametrize("beta", mostly_slow([1.9, 0.99, 1.999]))
def test_one_key_with_values_that_contradict_each_other(on_kernels, beta, keys, values):
    check_error(beta, 2.0, keys, values)


@pytest.mark.slow
def test_errors_do_not_add_up_as_logs_are_folded(on_kernels):
    check_error(1.999, 2.0, "equal", tokens=2000 if GPU else 160, step=8)


@pytest.mark.slow
@pytest.mark.parametrize(("beta", "beta_scale"), [(1.9, 2.0), (0.9, 1.0)])
def test_on_every_back_end(every_backend, beta, beta_scale):
    check_error(beta, beta_scale, "equal", tokens=130)


@pytest.mark.slow
@pytest.mark.parametrize(("beta", "beta_scale"), [(1.9, 2.0), (0.9, 1.0)])
@pytest.mark.parametrize(
    "options",
    [{"tokens": 1000}, {"key_dim": 96}, {"key_dim": 128}, {"key_dim": 256}, {"dtype": torch.float16}],
    ids=str,
)
def test_other_lengths_widths_and_types(on_kernels, beta, beta_scale, options):
    check_error(beta, beta_scale, "equal", **options)
