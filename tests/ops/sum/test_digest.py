"""A digest changes when the bytes that it reads do, and only then."""

import random

import pytest
import torch

from kvops.ops.sum import digest
from kvops.ops.sum.digest import Digest
from tests.helpers import DEVICE, randn, random_bits


@pytest.mark.parametrize(
    "start, nbytes",
    [
        (0, 1),
        (3, 20),
        (31, 2),
        pytest.param(0, 64, marks=pytest.mark.slow),
        pytest.param(5, 123, marks=pytest.mark.slow),
        pytest.param(8, 9000, marks=pytest.mark.slow),
    ],
)
def test_every_bit_counts_and_no_neighbour_does(every_backend, monkeypatch, start, nbytes):
    monkeypatch.setattr(digest, "CHUNK_BYTES", 6000)
    memory = random_bits((start + nbytes + 1,), torch.uint8)
    read, draw = Digest([randn(0), memory[start:-1], randn(3)], DEVICE), random.Random(nbytes)
    before = read()
    for place in {
        start - 1,
        start,
        start + nbytes - 1,
        start + nbytes,
        *draw.choices(range(len(memory)), k=3),
    }:
        memory[place] ^= (bit := 1 << draw.randrange(8))
        assert torch.equal(read(), before) != (start <= place < start + nbytes)
        memory[place] ^= bit


@pytest.mark.parametrize("sample_bytes", [None, 1024])
def test_what_trainers_and_editors_do_shows(both_backends, sample_bytes):
    x, y = randn(2, 64, 128, dtype=torch.bfloat16)
    read, results = Digest([x, y.T], DEVICE, sample_bytes), []
    for change in (x.neg_, y.neg_, lambda: x.copy_(x.flip(0)), y[:, 3::4].neg_, y[:32].zero_, int):
        results.append(tuple(read().tolist()))
        change()
    assert len(set(results)) == len(results) and tuple(read().tolist()) == results[-1]
