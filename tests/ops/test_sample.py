"""The sampling kernel and its twin, against transformers' warpers and torch's softmax."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from kvops import reference, splitmix
from kvops.ops.sample import Sampling, sample
from tests.helpers import DEVICE, GPU

FILTERS = [
    Sampling(False),
    Sampling(False, 0.6, top_k=5),
    Sampling(False, 1.5, top_p=0.7),
    Sampling(False, 0.8, min_p=0.1),
    Sampling(False, 2.0, 9, 0.8, 0.2),
]


def jobs_for(rows, seed=0):
    keys = splitmix.nth(seed, range(len(rows))).view(np.int64)
    return torch.stack([torch.as_tensor(rows), torch.from_numpy(keys)], 1).to(DEVICE)


def warped(logits, s):
    x = logits.double() / s.temperature
    x = TopKLogitsWarper(s.top_k)(None, x) if s.top_k else x
    x = TopPLogitsWarper(s.top_p)(None, x) if s.top_p < 1 else x
    return MinPLogitsWarper(s.min_p)(None, x).log_softmax(1)


def check(logits, s, rows):
    jobs = jobs_for(rows)
    tokens, logprobs = sample(logits, jobs, s)
    expected = warped(logits, s)[rows]
    noisy = expected if s.greedy else expected.exp() / reference.exponential(jobs[:, 1], logits.shape[1])
    assert torch.equal(tokens, noisy.argmax(1))
    torch.testing.assert_close(
        logprobs, expected.gather(1, tokens[:, None])[:, 0].float(), atol=2e-5, rtol=1e-5
    )


def test_splitmix_gives_its_published_numbers():
    assert splitmix.nth(1234567, [1, 2]).tolist() == [6457827717110365317, 3203168211198807973]


@pytest.mark.parametrize("s", [Sampling(), *FILTERS, Sampling(False, top_k=4500), Sampling(False, top_p=0.0)])
def test_a_wide_row(every_backend, s):
    check(3 * torch.randn(3, 151936 if GPU else 5003, device=DEVICE), s, [2, 0, 0])


@settings(max_examples=25)
@given(
    st.integers(1, 300),
    st.builds(
        Sampling,
        st.just(False),
        st.sampled_from([0.01, 0.7, 1.0, 30.0]),
        st.sampled_from([0, 1, 7, 100, 1000]),
        st.sampled_from([0.05, 0.9, 1.0]),
        st.sampled_from([0.0, 0.03, 1.0]),
    ),
    st.sampled_from([0.0, 0.9]),
)
def test_any_filters(both_backends, vocab, s, banned):
    vocab = (1, 37, 300)[vocab % 3] if GPU else vocab  # each width compiles
    logits = 4 * torch.randn(2, vocab + 3, device=DEVICE)[:, 3:]
    logits[:, 1:].masked_fill_(torch.rand(2, vocab - 1, device=DEVICE) < banned, -math.inf)
    check(logits, s, [1, 0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_ties_stay_together_and_greedy_takes_the_first(both_backends, dtype):
    logits = torch.tensor([[0, 2, 1, 2, 1, -1, 1, 0]], dtype=dtype, device=DEVICE)
    assert sample(logits, jobs_for([0]), Sampling())[0].item() == 1
    for s in (Sampling(False, top_k=3), Sampling(False, top_p=0.6)):
        tokens, logprobs = sample(logits, jobs_for([0] * 40), s)
        assert set(tokens.tolist()) == {1, 2, 3, 4, 6}
        expected = logits.float().masked_fill(logits < 1, -math.inf).log_softmax(1)[0, tokens]
        torch.testing.assert_close(logprobs, expected)


@pytest.mark.parametrize("s", [Sampling(), *FILTERS])
def test_rows_that_are_not_finite(both_backends, s):
    logits = torch.randn(4, 20, device=DEVICE)
    logits[0, 7], logits[1], logits[2, 5], logits[3, 1:] = math.nan, -math.inf, math.inf, -3e38
    tokens, logprobs = sample(logits, jobs_for(range(4)), s)
    assert logprobs[:2].isnan().all() and ((tokens >= 0) & (tokens < 20)).all()
    assert tokens[2:].tolist() == [5, 0] and logprobs[2:].tolist() == [0, 0]


@pytest.mark.parametrize("s", FILTERS)
def test_frequencies_are_the_distributions(use_backend, s):
    use_backend("kernels" if GPU else "torch")  # the tests above show that both draw the same tokens
    logits, draws = 1.5 * torch.randn(1, 24, device=DEVICE), 200_000
    counts = sample(logits, jobs_for([0] * draws, seed=3), s)[0].bincount(minlength=24)
    p = warped(logits, s)[0].exp()
    assert ((counts - draws * p).abs() <= 4.5 * (draws * p * (1 - p)).sqrt()).all()
