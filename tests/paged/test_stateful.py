"""PagedCache against plain lists, through random histories."""

import contextlib
import random
import tempfile
from array import array
from collections import Counter

import pytest
import torch

from tests.helpers import FP8, GPU, INT4, INT8, mostly_slow
from tests.paged.model import PAGE, FourBitModel, Model

FULL, WINDOW, SHORT_WINDOW = (None, 4, 2, 16, 8), (150, 2, 1, 32, 32), (5, 2, 2, 16, 16)
SETUPS = {
    "plain": {"layers": [FULL]},
    "window": {"layers": [WINDOW], "given": torch.bfloat16},
    "fp8": {"layers": [FULL, WINDOW], "dtype": FP8, "given": torch.float16},
    "int8": {"layers": [FULL, WINDOW], "dtype": INT8},
    "int4": {"layers": [FULL, WINDOW], "dtype": INT4, "given": torch.bfloat16},
    "full pools in int4": {"layers": [FULL], "dtype": INT4, "max_bytes": 18 * PAGE * 192},
    "full pool": {"layers": [FULL], "dtype": torch.float16, "max_bytes": 12 * PAGE * 96},
    "full pool and host": {"layers": [FULL], "max_bytes": 12 * PAGE * 192, "host_bytes": 9 * PAGE * 192},
    "full pools and host": {
        "layers": [SHORT_WINDOW, FULL],
        "max_bytes": 26 * PAGE * 224,
        "host_bytes": 40 * PAGE * 224,
    },
    "full pool and host in int8": {
        "layers": [FULL],
        "dtype": INT8,
        "max_bytes": 12 * PAGE * 66,
        "host_bytes": 2**17,
    },
    "full pools and host in int4": {
        "layers": [FULL],
        "dtype": INT4,
        "max_bytes": 18 * PAGE * 192,
        "host_bytes": 2**16,
    },
    "full pools": {"layers": [SHORT_WINDOW, FULL], "max_bytes": 26 * PAGE * 224},
}


class History:
    def __init__(self, model, seed):
        self.model, self.random, self.happened = model, random.Random(seed), Counter()
        self.greatest, self.remembered = {}, [[]]

    def live(self, count=1):
        return self.random.sample(list(self.model.tokens), min(count, len(self.model.tokens)))

    def ids(self, count):
        return [self.random.randrange(50) for _ in range(count)]

    def begin(self):
        cache = self.model.cache
        recent = self.remembered[-12 if cache.host_nbytes else -3 :]
        tokens = self.random.choice(recent) + self.ids(self.random.choice([0, 0, 40]))
        on_host = cache._state.prefixes.to_bring_in(array("q", tokens), lambda length: True)[1]
        self.happened["prefix hit"] += self.model.sequence(tokens).length > 0
        self.happened["host hit"] += bool(on_host) and all(node.held[t] for node, t in on_host)

    def reload(self):
        with tempfile.TemporaryDirectory() as folder:
            self.model.cache.save(f"{folder}/prefixes")
            self.random.choice([self.model.cache.release, self.step, self.begin])()
            self.model.cache.load(f"{folder}/prefixes")

    def step(self, fail=None):
        sizes = self.random.choice([[1], [1, 1, 0, 2, 5], [1, 31, 32, 70, 130]])
        new = {each: self.ids(self.random.choice(sizes)) for each in self.live(self.random.randint(1, 6))}
        try:
            self.model.step(new, pad_to=self.random.choice([None, 8, 32]), fail=fail)
        except torch.OutOfMemoryError:
            self.happened["full pool"] += 1
            self.model.check()
            self.free()

    def decode(self):
        """The same rows for a few steps, which then build on each other's metadata."""
        rows = self.live(3)
        with contextlib.suppress(torch.OutOfMemoryError):
            for _ in range(3):
                self.model.step({each: self.ids(1) for each in rows})

    def failed_step(self):
        try:
            self.step(KeyboardInterrupt)
        except KeyboardInterrupt:
            self.happened["failed step"] += 1

    def fork(self):
        for sequence in self.live() * self.random.randint(1, 2):
            self.greatest[self.model.fork(sequence)] = self.greatest[sequence]

    def truncate(self):
        for sequence in self.live():
            length = max(sequence.length - self.random.choice([0, 1, 20, 64, 100, 10**6]), 0)
            try:
                self.model.truncate(sequence, length)
                self.greatest[sequence] *= length > 0
            except RuntimeError:
                assert any(window for window, *_ in self.model.layers)
                assert 0 < length < self.greatest[sequence] - 64

    def remember(self):
        for sequence in self.live():
            self.remembered.append(self.model.tokens[sequence][: self.random.choice([64, 100, 10**6])])
            sequence.remember(self.remembered[-1])

    def free(self):
        for sequence in self.live():
            del self.greatest[sequence]
            if self.random.random() < 0.5:
                self.model.free(sequence)
            else:
                del self.model.tokens[sequence]  # and it is collected

    def shrink_to_table(self):
        self.random.choice([self.model.cache.forget, self.model.cache.release])()

    def run(self, operations, max_bytes):
        weights = {self.step: 10, self.begin: 3, self.fork: 3, self.remember: 3, self.truncate: 2}
        weights |= {self.failed_step: 1.5, self.shrink_to_table: 0.5, self.decode: 1}
        if self.model.cache._state.budget.host.capacity:
            weights |= {self.reload: 1, self.begin: 6, self.remember: 6, self.shrink_to_table: 0.1}
        for _ in range(operations):
            weights[self.free] = len(self.model.tokens) ** 2 / 12
            self.random.choices(list(weights), list(weights.values()))[
                0
            ]() if self.model.tokens else self.begin()
            self.greatest = {each: max(self.greatest.get(each, 0), each.length) for each in self.model.tokens}
            self.model.check()
            assert self.model.cache.host_nbytes <= self.model.cache._state.budget.host.capacity
            assert self.model.cache.used_bytes <= self.model.cache.nbytes <= (max_bytes or 2**40)


def run_history(setup, operations, seed=0, graphs=False):
    kind = FourBitModel if "int4" in setup else Model
    history = History(kind(**SETUPS[setup], graphs=graphs), seed)
    history.run(operations, SETUPS[setup].get("max_bytes"))
    history.model.errors.check()
    for sequence in list(history.model.tokens):
        history.model.free(sequence)
    assert history.model.cache.used_bytes == 0
    history.model.cache.release()
    assert history.model.cache.nbytes == history.model.cache.host_nbytes == 0
    return +history.happened


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("operations", mostly_slow([100, 400]))
def test_random_histories_on_torch(request, use_backend, late_copies, setup, operations):
    use_backend("torch") if GPU else request.getfixturevalue("graphs")
    expected = {"prefix hit", "failed step"} | ({"full pool"} if "pool" in setup else set())
    expected |= {"host hit"} if "host" in setup else set()
    happened = set(run_history(setup, operations, graphs=operations < 400 and not GPU))
    assert happened == expected if operations == 400 else happened


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize(
    "graphs", [True, pytest.param(False, marks=pytest.mark.gpu)], ids=["graphs", "eager"]
)
@pytest.mark.slow
def test_random_histories_on_kernels(on_kernels, late_copies, setup, graphs):
    assert run_history(setup, 400 if GPU else 60, seed=1, graphs=graphs)


@pytest.mark.parametrize("setup", ["plain", "fp8", "int8", "int4"])
@pytest.mark.slow
def test_random_histories_on_small_tiles(use_backend, setup):
    use_backend("small tiles")
    assert run_history(setup, 35, seed=2)
