"""After Ctrl-C a cache is as before the call or as after it, on the host and on the device."""

import pytest
import torch

import kvops
from tests.helpers import DEVICE, INT8, randn
from tests.interrupting import interrupt_everywhere
from tests.paged.model import check_integrity

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


def check_before_or_after(prepare, call, observe, **options):
    before, done = observe(prepare()), prepare()
    call(done)
    allowed = before, observe(done)

    def check(x):
        assert observe(x) in allowed

    interrupt_everywhere(prepare, call, check, **options)


def tokens(count, batch=3):
    x = torch.arange(batch * count * 16, device=DEVICE).view(batch, 1, count, 16).float().sin()
    return x, x[..., :8].cos()


def filled(*counts, **options):
    cache = kvops.KVCache(capacity=4, **options)
    for count in counts:
        cache.append(*tokens(count))
    return cache


def contents(cache):
    """What the host says, and what the device makes of one more token."""
    if cache.keys is None:
        return cache.length, cache.seq_lens
    held = cache.length, cache.seq_lens.tolist(), cache.keys.tolist(), cache.values.tolist()
    k, v = tokens(1, len(cache.keys) if cache.length else 2)  # an empty one takes a new shape
    cache.append(k, v)
    return held, cache.attend(k).tolist(), cache.seq_lens.tolist(), cache.keys.tolist()


CALLS = {
    "a first append": ((), lambda cache: cache.append(*tokens(3))),
    "a repeated append": ((2, 1), lambda cache: cache.append(*tokens(1))),
    "growing": ((3,), lambda cache: cache.append(*tokens(300))),
    "after a long append": ((400,), lambda cache: cache.update(*tokens(2), n_rep=2)),
    "truncate": ((70,), lambda cache: cache.truncate(60)),
    "reorder": ((5,), lambda cache: cache.reorder([2, 0, 1])),
    "fewer rows": ((5,), lambda cache: cache.reorder([2, 0])),
    "reserve": ((3,), lambda cache: cache.reserve(500)),
    "reset": ((3,), lambda cache: cache.reset()),
}


@pytest.mark.parametrize("options", [{}, {"window": 8, "dtype": INT8}], ids=str)
@pytest.mark.parametrize("call", CALLS)
def test_a_kv_cache(graphs, most, call, options):
    counts, call = CALLS[call]
    check_before_or_after(
        lambda: filled(*counts, **options), call, contents, files="cache/ memory/ move_rows", most=most
    )


@pytest.mark.parametrize("call", ["a repeated append", "growing", "reorder"])
def test_a_kv_cache_around_each_launch(on_kernels, most, call):
    counts, call = CALLS[call]
    check_before_or_after(lambda: filled(*counts), call, contents, files="kernels/ interrupts", most=most)


@pytest.mark.parametrize("earlier_calls", [0, 1, 2], ids=["warm-up", "capture", "replay"])
def test_a_graphed_step_counts_in_all_its_caches_or_in_none(graphs, most, earlier_calls):
    k, v = tokens(1)

    def prepare():
        caches = [filled(4 - earlier_calls), filled(5, window=3)]
        step = kvops.graphed(lambda q: sum(x.append(k, v) or x.attend(q) for x in caches), caches)
        for _ in range(earlier_calls):
            step(k)
        return step, caches

    def observe(subject):
        step, caches = subject
        return [x.length for x in caches], step(k).tolist(), [x.seq_lens.tolist() for x in caches]

    files = "graph.py capture.py interrupts history"
    check_before_or_after(prepare, lambda subject: subject[0](k), observe, files=files, most=most)


class Pages:
    """A parent, its fork, a freed sequence's remembered prefix, and a gap that a release closes."""

    def __init__(self, empty=False):
        self.cache = cache = kvops.PagedCache(2, window=[None, 8], device=DEVICE)
        self.sequences = [cache.sequence()]
        if not empty:
            gap = cache.sequence()
            self.step([gap, *self.sequences], [70, 33])
            self.sequences.append(self.sequences[0].fork())
            gap.remember([1] * 70)
            gap.free()

    def step(self, sequences, counts):
        with self.cache.step(sequences, counts):
            k, v = tokens(len(self.cache.positions), 1)
            for layer in range(2):
                self.cache.append(layer, k, v)
            return [self.cache.attend(layer, k).tolist() for layer in range(2)]

    def contents(self):
        live = [x for x in self.sequences if "freed" not in repr(x)]
        held = [x.length for x in self.sequences], self.step(live, 1)
        check_integrity(self.cache)
        remembered = [self.cache.sequence([token] * 99).length for token in (1, 2)]
        return held, remembered, [x.read(0)[0].tolist() for x in live]


PAGED_CALLS = {
    "a step that copies": lambda x: x.step(x.sequences, [1, 2]),
    "a step that grows and slides": lambda x: x.step(x.sequences[:1], 200),
    "sequence": lambda x: x.cache.sequence([1] * 70),
    "fork": lambda x: x.sequences[0].fork(),
    "truncate": lambda x: x.sequences[0].truncate(5),
    "remember": lambda x: x.sequences[0].remember([2] * 33),
    "free": lambda x: x.sequences[0].free(),
    "dropping one": lambda x: (x.sequences[0].fork().length, x.cache.used_bytes),
    "forget": lambda x: x.cache.forget(),
    "release": lambda x: x.cache.release(),
}


@pytest.mark.parametrize("call", PAGED_CALLS)
def test_a_paged_cache(graphs, most, call):
    files = "interrupts paged/cache state step.py table prefixes pool budget sequence"
    check_before_or_after(Pages, PAGED_CALLS[call], Pages.contents, files=files, most=most)


class RoundedPages(Pages):
    """In 4 bits: a sequence about to round a remembered page, and its fork, cut inside a rounded one."""

    def __init__(self):
        self.cache = kvops.PagedCache(2, window=[None, 200], device=DEVICE, dtype="int4")
        self.sequences = [self.cache.sequence()]
        self.step(self.sequences, 160)
        self.sequences[0].remember([1] * 160)
        self.sequences.append(self.sequences[0].fork())
        self.sequences[1].truncate(70)


@pytest.mark.parametrize("call", ["a step that copies", "truncate", "free", "release"])
def test_a_4_bit_cache(graphs, most, call):
    files = "four_bits/ step.py table.py prefixes"
    check_before_or_after(RoundedPages, PAGED_CALLS[call], Pages.contents, files=files, most=most)


class HostedPages(Pages):
    """Room for four pages: a live sequence's, a prefix on the device, and another that is on the host."""

    def __init__(self):
        self.cache = kvops.PagedCache(2, device=DEVICE, max_bytes=4 * 6144, host_bytes=6 * 6144)
        self.sequences = [self.cache.sequence()]
        self.step(self.sequences, 5)
        for token in (1, 2):
            self.step([sequence := self.cache.sequence()], 96 - token)
            sequence.remember([token] * 64)
            sequence.free()

    def check(self):
        """An interruption may lose a prefix, and never changes one."""
        check_integrity(self.cache)
        for token in (1, 2, 1):
            sequence = self.cache.sequence([token] * 99)
            for x, expected in zip(sequence.read(1), tokens(96 - token, 1), strict=True):
                assert torch.equal(x, expected[:, :, : sequence.length])
            sequence.free()
        check_integrity(self.cache)


HOSTED_CALLS = {
    "a step that evicts": lambda x, path: x.step(x.sequences, 100),
    "a prefix that comes back": lambda x, path: x.cache.sequence([1] * 70).free(),
    "forget": lambda x, path: x.cache.forget(),
    "save": lambda x, path: x.cache.save(path),
    "load": lambda x, path: (x.cache.forget(), x.cache.load(path)),
}


@pytest.mark.parametrize("call", HOSTED_CALLS)
def test_a_cache_with_host_memory(graphs, late_copies, most, tmp_path, call):
    def check(x):
        x.sequences[0].truncate(5)
        x.check()
        x.cache.load(path)
        x.check()
        assert [*tmp_path.iterdir()] == [path]

    HostedPages().cache.save(path := tmp_path / "prefixes")
    files = "prefixes/ host/ files/ state budget"
    interrupt_everywhere(HostedPages, lambda x: HOSTED_CALLS[call](x, path), check, files=files, most=most)


def test_a_paged_caches_first_step(graphs, most):
    files = "state step.py pool budget"
    check_before_or_after(
        lambda: Pages(True), lambda x: x.step(x.sequences, 40), Pages.contents, files=files, most=most
    )


@pytest.mark.gpu
def test_growing_in_place():
    x = randn(1, 8, 1200, 128)

    def prepare():
        (cache := kvops.KVCache()).append(x, x)
        return cache

    def observe(cache):
        cache.append(x, -x)
        return cache.seq_lens.tolist(), cache.values.sum().item()

    check_before_or_after(prepare, lambda cache: cache.append(x, x), observe, files="memory/ interrupts")
