"""The sampling kernel and its torch reference, against transformers' logits warpers and torch's softmax."""

import math
import random
from array import array
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from kvops import splitmix
from kvops.ops.sampling import reference
from kvops.ops.sampling.sample import NO_EDIT, Edit, Sampling, sample
from tests.helpers import DEVICE, GPU

FILTERS = [
    Sampling(False),
    Sampling(False, 0.6, top_k=5),
    Sampling(False, 1.5, top_p=0.7),
    Sampling(False, 0.8, min_p=0.1),
    Sampling(False, 2.0, 9, 0.8, 0.2),
]


def keys_for(count, seed=0):
    return splitmix.nth(seed, range(count))


def draw(logits, rows, s, seed=0):
    return sample(logits, rows, keys_for(len(rows), seed), [s] * len(rows))


def warped(logits, s):
    """The log-probabilities after temperature and the filters of `s`, by transformers' own warpers."""
    x = logits.double() / s.temperature
    x = TopKLogitsWarper(s.top_k)(None, x) if s.top_k else x
    x = TopPLogitsWarper(s.top_p)(None, x) if s.top_p < 1 else x
    return MinPLogitsWarper(s.min_p)(None, x).log_softmax(1)


def edited(row, s, edit):
    """One row after the penalties: transformers' for repetition, and OpenAI's for presence and frequency."""
    seen = torch.tensor([[x for x in edit.seen if x < len(row)]], dtype=torch.int64, device=DEVICE)
    row = RepetitionPenaltyLogitsProcessor(s.repetition_penalty)(seen, row[None].double())[0]
    for token, count in Counter(edit.seen[len(edit.seen) - edit.generated :]).items():
        row[token : token + 1] -= s.presence_penalty + count * s.frequency_penalty
    row[list(edit.banned)] = -math.inf
    return row[None]


def check(logits, samplings, rows, edits=None):
    keys = keys_for(len(rows))
    tokens, logprobs = sample(logits, rows, keys, samplings, edits)
    noise = reference.exponential(keys, logits.shape[1], DEVICE)
    for i, (row, s) in enumerate(zip(rows, samplings, strict=True)):
        expected = warped(edited(logits[row], s, edits[i] if edits else NO_EDIT), s)[0]
        assert tokens[i] == (expected if s.greedy else expected.exp() / noise[i]).argmax()
        if s.needs_logprob:
            torch.testing.assert_close(logprobs[i], expected[tokens[i]].float(), atol=2e-5, rtol=1e-5)


def test_splitmix_gives_its_published_numbers():
    assert splitmix.nth(1234567, [1, 2]).tolist() == [6457827717110365317, 3203168211198807973]


@pytest.mark.parametrize("s", [Sampling(), *FILTERS, Sampling(False, top_k=4500), Sampling(False, top_p=0.0)])
def test_a_wide_row(every_backend, s):
    check(
        3 * torch.randn(3, 151936 if GPU else 5003, device=DEVICE),
        [s, s, s._replace(needs_logprob=False)],
        [2, 0, 0],
    )


@settings(max_examples=25)
@given(
    st.integers(1, 300),
    st.builds(
        lambda *filters: Sampling(False, *filters),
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
    check(logits, [s, s._replace(needs_logprob=False)], [1, 0])


def test_a_draw_outside_the_nucleus_is_drawn_again(both_backends):
    samplings = [Sampling(False, top_p=top_p, needs_logprob=False) for top_p in (0.0, 0.02, 0.3, 0.6)]
    check(torch.randn(1, 200, device=DEVICE), samplings * 3, [0] * 12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_row_has_its_own_settings_in_one_launch(every_backend, launches, dtype):
    rng, vocab, samplings, edits = random.Random(0), 151936 if GPU else 2101, [], []
    logits = 3 * torch.randn(3, vocab, device=DEVICE).to(dtype)
    for s in [Sampling(), Sampling(), *FILTERS[: 5 if dtype == torch.float32 else 1]]:
        penalties = [rng.choice(each) for each in ((1.0, 1.7, 0.5), (0.0, 2.5, -1.0), (0.0, 0.8))]
        samplings.append(Sampling(*s[:5], *penalties))
        likely = [*logits[len(edits) % 3].topk(40).indices.tolist(), vocab + 1]
        seen = rng.choices(likely, k=rng.choice([9, 600]))
        edits.append(Edit(array("q", seen), rng.randrange(len(seen)), array("q", likely[: rng.randrange(4)])))
    edits[1] = NO_EDIT
    check(logits, samplings, [i % 3 for i in range(len(edits))], edits)
    assert len(launches) <= 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_ties_stay_together_and_greedy_takes_the_first(both_backends, dtype):
    logits = torch.tensor([[0, 2, 1, 2, 1, -1, 1, 0]], dtype=dtype, device=DEVICE)
    assert draw(logits, [0], Sampling())[0].item() == 1
    for s in (Sampling(False, top_k=3), Sampling(False, top_p=0.6)):
        tokens, logprobs = draw(logits, [0] * 40, s)
        assert set(tokens.tolist()) == {1, 2, 3, 4, 6}
        expected = logits.float().masked_fill(logits < 1, -math.inf).log_softmax(1)[0, tokens]
        torch.testing.assert_close(logprobs, expected)


@pytest.mark.parametrize("s", [Sampling(), *FILTERS, Sampling(False, top_p=0.5, needs_logprob=False)])
def test_rows_that_are_not_finite(both_backends, s):
    logits = torch.randn(4, 20, device=DEVICE)
    logits[0, 7], logits[1], logits[2, 5], logits[3, 1:] = math.nan, -math.inf, math.inf, -3e38
    tokens, logprobs = draw(logits, range(4), s)
    assert logprobs[:2].isnan().all() and ((tokens >= 0) & (tokens < 20)).all()
    assert tokens[2:].tolist() == [5, 0] and logprobs[2:].tolist() == [0, 0]


@pytest.mark.parametrize("s", FILTERS)
def test_frequencies_are_the_distributions(use_backend, s):
    use_backend("kernels" if GPU else "torch")  # the tests above show that both draw the same tokens
    logits, draws = 1.5 * torch.randn(1, 24, device=DEVICE), 200_000
    counts = draw(logits, [0] * draws, s, seed=3)[0].bincount(minlength=24)
    p = warped(logits, s)[0].exp()
    assert ((counts - draws * p).abs() <= 4.5 * (draws * p * (1 - p)).sqrt()).all()
