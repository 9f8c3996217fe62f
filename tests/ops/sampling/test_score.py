"""The scoring kernel, against torch's own operations in fp64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvops.ops.attention.attention import DTYPES
from kvops.ops.sampling.score import score
from tests.helpers import DEVICE, examples, randn, unchanged


@settings(max_examples=examples(12))
@given(
    st.sampled_from([1, 7, 1024, 5003]),
    st.sampled_from(DTYPES),
    st.sampled_from([0, 1]),
    st.sampled_from([1, 50]),
)
def test_against_torch(every_backend, vocab, dtype, shift, scale):
    logits = (randn(4, vocab + shift) * scale).to(dtype)[:, shift:]
    logits[1, 1::2] = -torch.inf
    logits[2] = logits[2].sign()  # ties
    rows, targets = torch.tensor([3, 0, 1, 2, 1], device=DEVICE), torch.randint(vocab, (5,)).to(DEVICE)
    with unchanged(logits):
        logprobs, totals, argmaxes = score(logits, torch.stack([rows, targets], 1))
    exact = logits[rows].double()
    torch.testing.assert_close(logprobs, exact.log_softmax(1)[range(5), targets].float())
    torch.testing.assert_close(totals, exact.logsumexp(1).float())
    assert argmaxes.tolist() == exact.argmax(1).tolist()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_row_with_no_distribution_gives_nan_and_a_target_past_its_end_is_impossible(every_backend, bad):
    logits = randn(3, 2000)
    logits[0, 1500], logits[1] = bad, -torch.inf
    logprobs = score(logits, torch.tensor([[0, 3], [1, 3], [2, 2000]], device=DEVICE))[0]
    assert logprobs[:2].isnan().all() and logprobs[2] == -torch.inf
