"""graphed, and a cache in the user's own graph or torch.compile."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kvops
from kvops.graphs import capture
from tests.cache.test_kv_cache import OPTIONS, filled
from tests.helpers import DEVICE, FP8, GPU, probe, randn


class Decoder:
    """Two layers, whose result depends on their positions and on every cached token."""

    def __init__(self, **options):
        self.caches, self.calls = [kvops.KVCache(**options) for _ in range(2)], 0

    def __call__(self, x):
        self.calls += 1
        return self.forward(x)

    def forward(self, x):
        lengths = self.caches[0].seq_lens
        for cache in self.caches:
            cache.append(x[:, :2], x[:, 2:])
            x = x + cache.attend(x)
        return x, self.caches[0].seq_lens - (0 if lengths is None else lengths[0])


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "back_end, options",
    [("graphs", each) for each in OPTIONS] + [pytest.param("on_kernels", OPTIONS[3], marks=pytest.mark.slow)],
    ids=str,
)
def test_the_nth_call_is_the_nth_eager_call(request, back_end, options):
    request.getfixturevalue(back_end)
    eager, replayed = Decoder(capacity=4, **options), Decoder(capacity=4, **options)
    step, results = kvops.graphed(replayed, replayed.caches), []

    def steps(count, batch=3, tokens=1):
        for _ in range(count if GPU else min(count, 3)):
            x = randn(batch, 4, tokens, 16)
            results.append((step(x), eager(x)))

    def on_each_cache(action):
        for cache in (*eager.caches, *replayed.caches):
            action(cache)

    prompt = randn(3, 2, 300, 16)
    steps(1, tokens=3)
    steps(300)
    on_each_cache(lambda cache: cache.truncate(cache.length - 2))
    steps(4, tokens=70)
    on_each_cache(lambda cache: cache.reorder([2, 0, 0]))
    steps(5)
    on_each_cache(lambda cache: cache.append(prompt, prompt))
    steps(5)
    on_each_cache(lambda cache: cache.reorder([1, 0]))
    steps(5, batch=2)
    on_each_cache(lambda cache: cache.reset())
    steps(5, batch=2)
    on_each_cache(lambda cache: cache.reset())
    steps(5)
    for pair in results:  # only now, so that a result overwritten by a later call shows
        assert_same(*pair)
    assert_same(replayed.caches[1].keys, eager.caches[1].keys)
    assert replayed.calls <= 16 < eager.calls


@pytest.mark.parametrize(
    "use",
    [
        lambda cache: cache.length,
        lambda cache: cache.keys,
        lambda cache: cache.update(*probe(0, 1)),
        lambda cache: cache.truncate(0),
        lambda cache: cache.reorder([0]),
        lambda cache: cache.reset(),
        lambda cache: cache.reserve(9),
    ],
)
def test_what_needs_the_hosts_length_raises_in_a_step(use):
    cache = filled()
    with pytest.raises(RuntimeError, match="use append, attend and seq_lens"):
        kvops.graphed(lambda x: (use(cache), x)[1], [cache])(randn(1))
    assert cache.length == 5


@pytest.mark.parametrize(
    "use",
    [
        lambda cache: cache.append(randn(3, 2, 1, 16), randn(3, 2, 1, 8)),
        lambda cache: cache.attend(randn(3, 2, 1, 16)),
        lambda cache: cache.seq_lens,
    ],
)
def test_a_cache_that_is_not_listed_raises(use):
    cache = filled()
    with pytest.raises(RuntimeError, match="not in its `caches`"):
        kvops.graphed(lambda x: (use(cache), x)[1], [filled()])(randn(1))
    assert cache.length == 5


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"caches\[0\] is a str"):
        kvops.graphed(torch.neg, ["cache"])
    with pytest.raises(TypeError, match=r"inputs\[0\] is a int"):
        kvops.graphed(torch.neg, [])(3)
    with pytest.raises(TypeError, match="fn returned a list"):
        kvops.graphed(lambda x: [x], [])(randn(1))


def test_inputs_changed_in_place_and_gradients():
    cache, weight, counter = filled(), randn(16).requires_grad_(), torch.zeros((), device=DEVICE)
    step = kvops.graphed(lambda q, n: cache.attend(q * weight) + n.add_(1), cache)
    results = [step(randn(3, 2, 1, 16), counter) for _ in range(4)]
    assert counter == 4
    with pytest.raises(RuntimeError, match="no backward pass"):
        results[-1].sum().backward()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.slow
def test_torch_compile_compiles_once_for_every_length_and_cache(on_kernels, backend):
    torch.compiler.reset()
    compiled = torch.compile(Decoder.forward, fullgraph=True, backend=backend)
    for attempt, options in enumerate(({}, {"window": 3, "dtype": FP8})):
        eager, traced = Decoder(capacity=2, **options), Decoder(capacity=2, **options)
        for i in range(6):
            x = randn(2, 4, 1, 16)
            with torch.compiler.set_stance("fail_on_recompile" if attempt or i > 1 else "default"):
                assert_same(compiled(traced, x), eager(x))
        assert traced.caches[1].length == 6


def test_torch_compile_refuses_the_hosts_length_and_a_backward_pass():
    cache, q = filled(), randn(3, 2, 1, 16).requires_grad_()
    with pytest.raises(RuntimeError, match="use append, attend and seq_lens"):
        torch.compile(lambda x: x + cache.length, fullgraph=True, backend="aot_eager")(q)

    def step(q):
        cache.append(q * 2, q[..., :8])
        return cache.attend(q.detach())

    result = torch.compile(step, fullgraph=True, backend="aot_eager")(q)
    with pytest.raises(RuntimeError, match="no backward pass"):
        result.sum().backward()


@pytest.mark.gpu
def test_a_compiled_step_replays_while_its_cache_moves_and_grows_in_place():
    eager, replayed = Decoder(), Decoder()
    step = kvops.graphed(torch.compile(replayed.forward, fullgraph=True), replayed.caches)
    for _ in range(400):
        x = randn(32, 4, 1, 128)
        assert_same(step(x), eager(x))
    assert replayed.caches[0]._history.storage.buffers[0].addresses is not None


@pytest.mark.gpu
def test_a_graph_keeps_no_freed_scratch():
    eager, replayed = Decoder(), Decoder()
    step = kvops.graphed(replayed, replayed.caches)
    for _ in range(2):
        for cache in (*eager.caches, *replayed.caches):
            cache.reset()
        for tokens in [7] + [1] * 300:
            x = randn(1, 4, tokens, 16)
            assert_same(step(x), eager(x))
        large = Decoder()
        large(randn(8, 4, 4096, 16))
        del large
        gc.collect()
        torch.cuda.empty_cache()


@pytest.mark.gpu
def test_a_new_threads_first_call_may_be_the_first_capture(monkeypatch):
    """A thread that has an ended one's id takes over that one's warm-up."""
    monkeypatch.setattr(capture, "_recorders", {})
    count = torch.zeros(1, device=DEVICE).add_(1)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(capture.capture, lambda: count.add_(1), count.device).result().replay()
    assert count.item() == 2


def test_a_step_that_cannot_be_captured_leaves_everything_usable():
    decoder = Decoder()
    step = kvops.graphed(lambda x: decoder(x)[0] * x.sum().item(), decoder.caches)
    decoder(randn(1, 4, 1, 16))
    step(randn(1, 4, 1, 16))
    with pytest.raises(RuntimeError, match="cannot be captured"):
        step(randn(1, 4, 1, 16))
    step = kvops.graphed(decoder, decoder.caches)
    for _ in range(3):
        step(torch.randn(1, 4, 1, 16, device=DEVICE))
    torch.cuda.empty_cache()
    assert decoder.caches[0].seq_lens.tolist() == [decoder.caches[0].length] == [5]


@pytest.mark.gpu
def test_the_users_own_graph():
    cache, (k, v) = kvops.KVCache(capacity=4), (x.clone() for x in probe(0, 1, batch=2))
    cache.append(k, v)
    cache.attend(k)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        cache.append(k, v + cache.seq_lens.view(2, 1, 1, 1))
        mean = cache.attend(k)
    assert cache.length == 1
    for _ in range(5):
        graph.replay()
    with pytest.raises(RuntimeError, match="past this KVCache's capacity of 4"):
        cache.keys  # noqa: B018
    assert cache.values[:, 0, :, 0].tolist() == [[0, 1, 2, 3]] * 2

    cache.reserve(1000)
    cache.append(*probe(4, 2, batch=2))
    graph.replay()
    assert (cache.length, mean[1, 0, 0, 0].item()) == (7, 3)

    cache.reorder([0])  # the graph now has no cache of its shape, and must touch nothing
    graph.replay()
    assert cache.length == 7 and not mean.any()


@pytest.mark.gpu
def test_a_graph_cannot_count_on_a_long_append_made_before_it():
    cache, (k, v) = kvops.KVCache(window=8), probe(0, 100)
    cache.append(k, v)
    cache.attend(k)
    cache.attend(k[:, :, :1])
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        cache.attend(k[:, :, :1])
        with pytest.raises(RuntimeError, match="at most 64 in a graph"):
            cache.attend(k)


def test_a_replay_has_the_python_values_and_the_addresses_of_its_capture():
    """So the stand-in fails wherever a GPU would replay something stale."""
    state = {"factor": 2, "weight": torch.ones(3, device=DEVICE)}
    step, x = kvops.graphed(lambda x: x * state["factor"] * state["weight"], []), randn(3)
    step(x), step(x)
    state["factor"] = 5
    state["weight"].add_(1)
    assert_same(step(-x), x * -4)
    if not GPU:
        del state["weight"]
        with pytest.raises(AssertionError, match="memory that was freed"):
            step(x)


@pytest.mark.gpu
def test_graphs_share_the_memory_of_their_results():
    step, reserved = kvops.graphed(lambda x: x.sum().expand(2**26) + 1, []), []
    for width in range(1, 9):
        assert all(step(torch.ones(width, device=DEVICE))[-1] == width + 1 for _ in range(3))
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] - reserved[0] < 2**28
    assert step(torch.ones(1, device=DEVICE))[-1] == 2
