"""Steps: what they refuse, and how they work with graphs, streams, autograd and torch.compile."""

import copy
import pickle
import weakref

import numpy as np
import pytest
import torch

import kvops
from tests.helpers import DEVICE, GPU, OTHER_DEVICE, probe, randn
from tests.paged.model import Model, probe_step
from tests.paged.test_sharing import LAYER, ids


def x(tokens=2, heads=2, dim=16, batch=1):
    return randn(batch, heads, tokens, dim)


def freed(cache):
    sequence = cache.sequence()
    sequence.free()
    return sequence


@pytest.fixture
def model():
    """Two sequences that share a last page. Whatever the test does, they end as they began, and can go on."""
    model = Model([LAYER, (8, *LAYER[1:])])
    model.fork(model.filled(ids(40)))
    used = model.cache.used_bytes
    yield model
    model.check()
    assert model.cache.used_bytes == used
    model.step({sequence: [i] for i, sequence in enumerate(model.tokens)}, attend=False)
    model.check()


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        (lambda c, a, b: ([a, b, a],), ValueError, r"sequences\[2\] is also sequences\[0\]"),
        (lambda c, a, b: ([a, freed(c)],), ValueError, r"sequences\[1\] has been freed"),
        (lambda c, a, b: ([kvops.PagedCache(2).sequence()],), ValueError, "another cache"),
        (lambda c, a, b: ([a, None],), TypeError, r"sequences\[1\] is a NoneType"),
        (lambda c, a, b: (a,), TypeError, "expected a list of sequences"),
        (lambda c, a, b: ([a, b], [1]), ValueError, "counts has 1 entries"),
        (lambda c, a, b: ([a, b], [1, -1]), ValueError, r"counts\[1\] is -1"),
        (lambda c, a, b: ([a, b], 1.0), TypeError, "expected an integer"),
        (lambda c, a, b: ([a, b], True), TypeError, "expected an integer"),
        (lambda c, a, b: ([a], 2**40), ValueError, "expected at most"),
    ],
)
def test_a_bad_step_is_refused_as_it_is_entered(model, arguments, error, message):
    with pytest.raises(error, match=message), model.cache.step(*arguments(model.cache, *model.tokens)):
        pytest.fail("the step was entered")


def append(cache, *layers):
    for layer in layers:
        cache.append(layer, x(), x())


@pytest.mark.parametrize(
    "body, error, message",
    [
        (lambda c, a: append(c, 0), RuntimeError, r"no append to layers \[1\]"),
        (lambda c, a: append(c, 0, 1, 0), RuntimeError, "layer 0 has had its append"),
        (lambda c, a: append(c, 2), IndexError, "layer is 2"),
        (lambda c, a: append(c, -1), IndexError, "layer is -1"),
        (lambda c, a: c.append(0, x(3), x(3)), ValueError, r"expected \[1, heads, 2, head_dim\]"),
        (lambda c, a: c.append(0, x(1, batch=2), x(1, batch=2)), ValueError, "in one row"),
        (lambda c, a: c.append(0, x(), x(dim=8)), ValueError, "v has shape"),
        (lambda c, a: c.append(0, x().long(), x()), TypeError, "k has dtype"),
        (lambda c, a: c.append(0, x(), x().to(OTHER_DEVICE)), ValueError, "v is on"),
        (lambda c, a: c.append(0, x(), None), TypeError, "v is a NoneType"),
        (lambda c, a: c.attend(0, x()), RuntimeError, "append before you attend"),
        (lambda c, a: append(c, 0) or c.attend(0, x(1)), ValueError, "q has shape"),
        (lambda c, a: append(c, 0) or c.attend(0, x(heads=3)), ValueError, "3 heads"),
        (lambda c, a: append(c, 0) or c.attend(0, x(), sinks=randn(3)), ValueError, "sinks has shape"),
        (lambda c, a: append(c, 0) or c.attend(0, x(), softcap=0), ValueError, "softcap is 0"),
        (lambda c, a: c.step([c.sequence()]).__enter__(), RuntimeError, "cannot be nested"),
        (lambda c, a: c.release(), RuntimeError, "during a step"),
        (lambda c, a: a.fork(), RuntimeError, "cannot fork a sequence during its step"),
        (lambda c, a: a.truncate(0), RuntimeError, "during its step"),
        (lambda c, a: a.remember([1]), RuntimeError, "during its step"),
        (lambda c, a: a.free(), RuntimeError, "during its step"),
        (lambda c, a: kvops.graphed(lambda: c.positions, [])(), RuntimeError, "not in its `caches`"),
    ],
)
def test_a_bad_call_in_a_step_takes_the_step_back(model, body, error, message):
    with pytest.raises(error, match=message), model.cache.step(model.tokens):
        body(model.cache, next(iter(model.tokens)))


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda c, a: c.positions, RuntimeError, "needs a step"),
        (lambda c, a: append(c, 0), RuntimeError, "needs a step"),
        (lambda c, a: c.attend(0, x()), RuntimeError, "needs a step"),
        (lambda c, a: c.step([a], pad_to=0).__enter__(), ValueError, "pad_to is 0"),
        (lambda c, a: c.sequence("text"), TypeError, "tokens is not"),
        (lambda c, a: c.sequence(torch.ones(1, 40).long()), TypeError, "tokens is not a flat list"),
        (lambda c, a: a.remember([0.5]), TypeError, "tokens is not"),
        (lambda c, a: a.remember(ids(41)), ValueError, "41 ids: expected at most the sequence's 40"),
        (lambda c, a: a.truncate(41), ValueError, "at most the sequence's 40"),
        (lambda c, a: a.truncate(-1), ValueError, "length is -1"),
        (lambda c, a: a.read(2), IndexError, "layer is 2"),
        (lambda c, a: freed(c).fork(), ValueError, "has been freed"),
        (lambda c, a: kvops.PagedCache(1).sequence().read(0), RuntimeError, "no shape yet"),
        (lambda c, a: pickle.dumps(c), TypeError, "cannot be pickled"),
        (lambda c, a: copy.copy(a), TypeError, "cannot be pickled or copied"),
        (lambda c, a: kvops.graphed(a.fork, c)(), RuntimeError, "fork works on the host"),
        (lambda c, a: kvops.PagedCache(0), ValueError, "layers is 0"),
        (lambda c, a: kvops.PagedCache(2, window=[1]), ValueError, "window has 1 entries"),
        (lambda c, a: kvops.PagedCache(2, window=[None, 0]), ValueError, "window is 0"),
        (lambda c, a: kvops.PagedCache(2, dtype=torch.int32), TypeError, "dtype"),
        (lambda c, a: kvops.PagedCache(2, max_bytes=-1), ValueError, "max_bytes is -1"),
    ],
)
def test_a_bad_call_outside_a_step_is_refused(model, call, error, message):
    with pytest.raises(error, match=message):
        call(model.cache, next(iter(model.tokens)))


def test_a_refused_append_may_be_made_again(on_kernels):
    cache = kvops.PagedCache(1)
    with cache.step([sequence := cache.sequence()], 2):
        with pytest.raises(ValueError, match="v has shape"):
            cache.append(0, x(dim=8), x(3))
        cache.append(0, k := x(), -k)
    assert torch.equal(sequence.read(0)[1], -k)


def test_counts_and_padding(every_backend):
    cache = kvops.PagedCache(2)
    a, b = cache.sequence(), cache.sequence()
    assert probe_step(cache, [], [], pad_to=2) == [0, 0]
    assert probe_step(cache, [a], 0) == []
    assert probe_step(cache, (a, b), torch.tensor([3, 2]), pad_to=4) == [0, 0.5, 1, 0, 0.5, 0, 0, 0]
    assert probe_step(cache, iter([b, a]), np.int64(1)) == [1, 1.5]


def test_the_device_is_the_first_appends_unless_it_is_given():
    cache, k = kvops.PagedCache(1), x().to(OTHER_DEVICE)
    with cache.step([sequence := cache.sequence()], 2):
        cache.append(0, k, k)
        assert cache.positions.device == k.device
    assert sequence.read(0)[0].device == k.device
    cache = kvops.PagedCache(1, device=DEVICE.type)
    with pytest.raises(ValueError, match="k is on"), cache.step([cache.sequence()], 2):
        cache.append(0, k, k)


def test_a_cache_made_in_inference_mode_works_outside_it_and_a_backward_pass_raises(both_backends):
    with torch.inference_mode():
        cache = kvops.PagedCache(1)
        probe_step(cache, [sequence := cache.sequence()], 3)
    k = probe(0, 1)[0].requires_grad_()
    with cache.step([sequence]):
        cache.append(0, k, k)
        result = cache.attend(0, k.detach())
    assert result[0, 0, 0, 0] == 0.75
    with pytest.raises(RuntimeError, match="no backward pass"):
        result.sum().backward()


def test_its_memory_goes_with_it_at_once():
    cache = kvops.PagedCache(1)
    probe_step(cache, [cache.sequence()], 3)
    pages = weakref.ref(cache._state.layers[0].buffer.tensor)
    del cache
    assert pages() is None


def probing(cache, calls):
    def forward(zeros):
        calls.append(None) if calls is not None else None
        cache.append(0, zeros, zeros + cache.positions[:, None])
        return cache.attend(0, zeros)[0, 0, :, 0]

    return forward


def serve(cache, forward):
    """Steps of four tokens, with other sequences, lengths and sharing each time. The pool grows and goes."""
    a, zeros = cache.sequence(), probe(0, 4)[0]

    def step(sequences, counts):
        expected = [
            (each.length + i) / 2 for each, count in zip(sequences, counts, strict=True) for i in range(count)
        ]
        with cache.step(sequences, counts, pad_to=4):
            assert forward(zeros).tolist() == pytest.approx(expected + [0] * (4 - sum(counts)))

    step([a], [3])
    step([a], [1])
    probe_step(cache, [a], 40_000 if GPU else 100)
    forks = [a.fork() for _ in range(3)]
    step([forks[0], a, *forks[1:]], [1, 1, 1, 1])
    step([cache.sequence(), forks[1]], [2, 1])
    for sequence in (a, *forks):
        sequence.free()
    cache.release()
    step([cache.sequence()], [4])


def test_one_graph_serves_any_sequences_lengths_and_sharing(on_kernels):
    cache, calls = kvops.PagedCache(1), []
    serve(cache, kvops.graphed(probing(cache, calls), cache))
    assert len(calls) == 2


@pytest.mark.compiled_step
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_under_torch_compile(on_kernels, backend):
    cache = kvops.PagedCache(1)
    with torch._dynamo.config.patch(recompile_limit=2):
        serve(
            cache, kvops.graphed(torch.compile(probing(cache, None), fullgraph=True, backend=backend), cache)
        )
    torch.compiler.reset()


def test_a_graphed_append_counts_as_the_layers_one():
    cache, zeros = kvops.PagedCache(1), probe(0, 1)[0]
    sequence, forward = cache.sequence(), kvops.graphed(probing(cache, None), cache)
    for _ in range(3):
        with cache.step([sequence]):
            forward(zeros)
    with pytest.raises(RuntimeError, match="has had its append"), cache.step([sequence]):
        forward(zeros)
        forward(zeros)
    with pytest.raises(RuntimeError, match="needs a step"):
        forward(zeros)
    assert sequence.length == 3


@pytest.mark.gpu
def test_attend_on_other_streams_and_in_a_users_own_graph():
    cache, graph, zeros = kvops.PagedCache(1), torch.cuda.CUDAGraph(), probe(0, 8, dim=32)[0]
    parent, forward = cache.sequence(), probing(cache, None)
    with cache.step([parent], 8):
        eager, streams, results = forward(zeros), [torch.cuda.Stream() for _ in range(3)], []
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                results.append(cache.attend(0, zeros))
        with torch.cuda.graph(graph):
            results.append(cache.attend(0, zeros))
            with pytest.raises(RuntimeError, match=r"use kvops\.graphed"):
                cache.append(0, zeros, zeros)
        graph.replay()
        assert all(torch.equal(each[0, 0, :, 0], eager) for each in results)
    with cache.step([parent], 5000):
        forward(probe(0, 5000, dim=32)[0])
        graph.replay()
        assert results[-1].isnan().all()
    with cache.step([parent.fork() for _ in range(8)]):
        eager = forward(zeros)
        graph.replay()
        assert torch.equal(results[-1][0, 0, :, 0], eager)
