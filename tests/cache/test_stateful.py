"""KVCache against a plain torch.cat, through any sequence of calls."""

import copy
import io
import pickle

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import kvops
from tests.attention_model import Errors
from tests.helpers import DEVICE, EIGHT_BITS, as_stored, assert_same_bits, mostly_slow, randn, random_keys


def through_torch_save(cache):
    torch.save(cache, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def machine(window, dtype, errors):
    class CacheAgainstCat(RuleBasedStateMachine):
        @initialize(capacity=st.sampled_from([None, 1, 70]))
        def start(self, capacity):
            self.cache = kvops.KVCache(capacity=capacity, window=window, dtype=dtype)
            self.given, self.batch, self.greatest = None, 2, 0

        @property
        def model(self):
            return self.given and as_stored(*self.given, dtype)

        @property
        def length(self):
            return 0 if self.given is None else self.given[0].shape[2]

        @rule(
            tokens=st.sampled_from([1, 1, 2, 0, 63, 130, 300]),
            n_rep=st.sampled_from([1, 1, 2]),
            attend=st.sampled_from([True, False]),
        )
        def update(self, tokens, n_rep, attend):
            new = [random_keys(self.batch, tokens, 2, dim).transpose(1, 2) for dim in (16, 8)]
            seen = self.cache.update(*new, n_rep=n_rep)
            self.given = (
                [torch.cat(pair, 2) for pair in zip(self.given, new, strict=True)] if self.given else new
            )
            self.greatest = max(self.greatest, self.length)
            first = max(self.length - tokens - window + 1, 0) if window else 0
            for actual, whole in zip(seen, self.model, strict=True):
                assert_same_bits(actual, whole[:, :, first:].repeat_interleave(n_rep, 1))
            if attend and tokens:
                q = randn(
                    self.batch,
                    2,
                    tokens,
                    16,
                    dtype=torch.float16 if dtype == torch.float16 else torch.float32,
                )
                starts = torch.randint(self.length, (self.batch,), device=DEVICE)
                errors.add(
                    self.cache.attend(q, seq_starts=starts), q, *self.model, window=window, seq_starts=starts
                )

        @precondition(lambda self: self.given)
        @rule(back=st.sampled_from([1, 0, 30, 64, 200, 10**6]))
        def truncate(self, back):
            length = max(self.length - back, 0)
            try:
                self.cache.truncate(length)
            except RuntimeError:
                assert window and 0 < length < self.greatest - 64
            else:
                self.given = [x[:, :, :length] for x in self.given]

        @precondition(lambda self: self.given)
        @rule(data=st.data(), batch=st.sampled_from([None, None, 1, 3]))
        def reorder(self, data, batch):
            rows = data.draw(st.tuples(*[st.integers(0, self.batch - 1)] * (batch or self.batch)))
            self.cache.reorder(torch.tensor(rows, device=DEVICE))
            self.given, self.batch = [x[list(rows)] for x in self.given], len(rows)

        @rule(capacity=st.integers(0, 700))
        def reserve(self, capacity):
            self.cache.reserve(capacity)
            assert self.cache.capacity >= min(capacity, window or capacity)

        @precondition(lambda self: self.length > 400)
        @rule(batch=st.integers(1, 3))
        def reset(self, batch):
            self.cache.reset()
            self.given, self.batch, self.greatest = None, batch, 0

        @rule(
            through=st.sampled_from(
                [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache)), through_torch_save]
            )
        )
        def duplicate(self, through):
            self.cache = through(self.cache)

        @invariant()
        def agrees(self):
            assert self.cache.length == self.length
            if self.given:
                assert self.cache.seq_lens.tolist() == [self.length] * self.batch
                for actual, whole in zip((self.cache.keys, self.cache.values), self.model, strict=True):
                    assert_same_bits(actual, whole[:, :, -(window or 2**30) :])

    return CacheAgainstCat


@pytest.mark.parametrize("window", mostly_slow([5, None, 100], 2))
@pytest.mark.parametrize("dtype", mostly_slow([None, *EIGHT_BITS, torch.float16], quick=1), ids=str)
def test_any_sequence_of_calls(both_backends, window, dtype):
    errors, limits = Errors(), settings(max_examples=8, stateful_step_count=25)
    run_state_machine_as_test(machine(window, dtype, errors), settings=limits)
    errors.check()
