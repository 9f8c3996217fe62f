"""Forks and prefixes: each token is stored once, and read once a step."""

import random

import numpy as np
import pytest
import torch

import kvops
from kvops.formats.pages import HEADER_FIELDS, SPAN_FIELDS, SPANS, Span
from kvops.paged.metadata import build_metadata, worst_case_bounds
from kvops.paged.sharing import MAX_DEPTH
from tests.helpers import FP8, mostly_slow, probe, randn
from tests.paged.model import PAGE, Model, check_integrity, probe_step

LAYER, PAGE_BYTES = (None, 4, 2, 16, 16), PAGE * 2 * 2 * 16 * 4


def ids(count, seed=0):
    return random.Random(seed).choices(range(1000), k=count)


def extended(model, parent, count, seed):
    child = model.fork(parent)
    model.step({child: ids(count, seed)}, attend=False)
    return child


def spans_of(cache, sequences, counts=1):
    """Of a step that is taken back."""
    with pytest.raises(RuntimeError, match="no append"), cache.step(sequences, counts):
        data, tokens, bounds, *_ = cache._state.step.metadata[0]
    assert all(exact <= most for exact, most in zip(bounds, worst_case_bounds(tokens), strict=True))
    listed = data[HEADER_FIELDS + SPANS * tokens :][: bounds.spans * SPAN_FIELDS].reshape(-1, SPAN_FIELDS)
    return [Span(*fields) for fields in listed.tolist()]


def keys_read(cache, sequences):
    return sum(span.stop - span.start for span in spans_of(cache, sequences))


def tree(model):
    """Two groups of five below one prompt, a sequence that has only the prompt, and a stranger."""
    root = model.filled(ids(4 * PAGE))
    groups = [extended(model, root, 3 * PAGE, seed) for seed in (1, 2)]
    leaves = [extended(model, groups[i % 2], 3 + i, i) for i in range(10)]
    return [*leaves, root, model.filled(ids(50, 3))]


@pytest.mark.parametrize("seed", range(3))
def test_nested_prefixes_are_read_once_in_any_order(use_backend, seed):
    use_backend("torch")
    model = Model()
    sequences = tree(model)
    random.Random(seed).shuffle(sequences)
    distinct = (4 + 3 + 3) * PAGE + sum(range(3, 13)) + 50
    assert keys_read(model.cache, sequences) == distinct + len(sequences)
    assert model.cache.used_bytes == (4 + 3 + 3 + 10 + 2) * PAGE_BYTES


@pytest.mark.parametrize("options", [{}, {"dtype": FP8, "given": torch.bfloat16}], ids=["plain", "fp8"])
@pytest.mark.parametrize("window", mostly_slow([200, None]))
@pytest.mark.slow_on_small_tiles
def test_a_tree_attends_as_if_nothing_were_shared(every_backend, window, options):
    model = Model([(window, *LAYER[1:])], **options)
    sequences = tree(model)
    assert sum(span.queries > 4 and not span.own for span in spans_of(model.cache, sequences)) >= 2
    model.step({each: ids([1, 1, 3, 0, 1, 17][i % 6], i) for i, each in enumerate(sequences)}, pad_to=8)
    model.check()


def test_sinks_and_a_softcap_count_once_for_a_query_of_several_spans(every_backend):
    model, options = Model(), {"sinks": randn(4) + 4, "softcap": 2.0, "scale": 0.7}
    parent = model.filled(ids(100))
    sequences, q, x = [model.fork(parent) for _ in range(5)], randn(1, 4, 5, 16), randn(1, 2, 5, 16)
    with model.cache.step(sequences):
        model.cache.append(0, x, x)
        result = model.cache.attend(0, q, **options)
    for i, sequence in enumerate(sequences):
        model.errors.add(result[:, :, [i]], q[:, :, [i]], *sequence.read(0), **options)
    model.errors.check()


def test_a_staircase_of_forks_is_shared_within_the_depth_limit(on_kernels):
    model = Model([(None, 1, 1, 16, 16)])
    sequences = [model.filled(ids(2 * PAGE))]
    for seed in range(3 * MAX_DEPTH):
        sequences.append(extended(model, sequences[-1], 2 * PAGE, seed))
    assert 1 < sum(not span.own for span in spans_of(model.cache, sequences)) <= MAX_DEPTH
    assert keys_read(model.cache, sequences) < sum(each.length for each in sequences) / 3
    model.step({each: [7] for each in sequences})
    model.check()


@pytest.mark.parametrize("seed", range(20))
def test_a_querys_spans_hold_each_key_that_it_sees_exactly_once(use_backend, seed):
    use_backend("torch")
    draw = random.Random(seed)
    window = draw.choice([None, 70, 300, 1000])
    cache = kvops.PagedCache(1, window=window)
    sequences = [cache.sequence()]
    for _ in range(25):
        sequences.append(draw.choice(sequences[-6:]).fork())
        with cache.step(sequences[-1:], count := draw.choice([1, 40, 64, 200])):
            cache.append(0, *probe(0, count))
    counts = [draw.choice([1, 1, 4, 20]) for _ in sequences]
    spans, seen = spans_of(cache, sequences, counts), []
    for own in (span for span in spans if span.own):
        for query in range(own.first, own.first + own.queries):
            keys, span = [], own
            while span:
                assert 0 <= query - span.first < span.queries
                position = span.position + query - span.first
                keys += range(max(span.start, position - span.window + 1), min(span.stop, position + 1))
                span = span.parent >= 0 and spans[span.parent]
            seen.append(sorted(keys))
    positions = [each.length + i for each, count in zip(sequences, counts, strict=True) for i in range(count)]
    assert sorted(seen) == sorted(list(range(max(p + 1 - (window or p + 1), 0), p + 1)) for p in positions)


def test_the_same_sequences_share_less_once_truncated(on_kernels):
    model = Model()
    parent = model.filled(ids(5 * PAGE))
    sequences = [model.fork(parent) for _ in range(3)]
    for length in (5 * PAGE, 3 * PAGE):
        for each in sequences:
            model.truncate(each, length)
        model.step({each: [i] for i, each in enumerate(sequences)})
    model.check()


def test_a_fork_never_writes_into_its_parent(both_backends):
    model = Model()
    parent = model.filled(ids(PAGE + 5))
    child = model.fork(parent)
    assert model.cache.used_bytes == 2 * PAGE_BYTES
    model.step({parent: [1, 2], child: [3]})
    assert model.cache.used_bytes == 3 * PAGE_BYTES
    model.truncate(child, 10)
    model.step({child: [4, 5]})
    model.step({parent: [6]})
    model.check()


def test_a_failed_step_spares_the_longer_holder_of_a_page(both_backends):
    model = Model()
    longer = model.filled(ids(20))
    model.truncate(shorter := model.fork(longer), 10)
    for order in ([longer, shorter], [shorter, longer]):
        with pytest.raises(ZeroDivisionError):
            model.step(dict.fromkeys(order, (1, 2)), fail=ZeroDivisionError)
        model.check()


@pytest.mark.parametrize("window", [None, 10])
@pytest.mark.parametrize("pages", [2, 9])
def test_a_prompt_of_whole_pages_twice_leaves_a_query(both_backends, pages, window):
    model, prompt = Model([(window, *LAYER[1:])]), ids(pages * PAGE)
    first = model.filled(prompt)
    first.remember(prompt)
    model.free(first)
    for _ in range(2):
        again = model.sequence(prompt)
        assert again.length == len(prompt) - 1
        model.step({again: prompt[-1:]})
        model.check()


def test_a_prefix_is_matched_on_its_tokens():
    model, prompt = Model(), ids(3 * PAGE + 7)
    model.filled(prompt).remember(torch.tensor(prompt))
    changed = [*prompt[: PAGE + 1], prompt[PAGE + 1] + 2**61 - 1, *prompt[PAGE + 2 :]]  # the same hash()
    lengths = [model.cache.sequence(x).length for x in (prompt, changed, prompt[PAGE:], prompt[:5], [])]
    assert lengths == [3 * PAGE, PAGE, 0, 0, 0]
    model.cache.forget()
    assert model.cache.sequence(prompt).length == 0
    model.check()


def test_a_prefix_that_a_window_has_left_is_not_matched():
    model, prompt = Model([LAYER, (8, *LAYER[1:])]), ids(10 * PAGE + 1)
    sequence = model.filled(prompt[:-1])
    model.step({sequence: prompt[-1:]})
    sequence.remember(prompt)
    assert [model.sequence(x).length for x in (prompt, prompt[: 5 * PAGE])] == [10 * PAGE, 0]
    model.check()


def test_a_reused_page_shows_nothing_of_its_past(every_backend):
    cache = kvops.PagedCache(1)
    with cache.step([cache.sequence()], PAGE):
        cache.append(0, *(x * torch.nan for x in probe(0, PAGE)))
    assert probe_step(cache, [cache.sequence()], 3) == [0, 0.5, 1]


def test_nothing_is_in_use_once_all_are_freed_or_collected():
    model, prompt = Model(), ids(100)
    sequences = tree(model)
    sequences[0].remember(model.tokens[sequences[0]])
    sequences += [model.sequence(prompt), model.sequence(prompt)]
    cache = model.cache
    for sequence in sequences[::2]:
        sequence.free()
        sequence.free()
    model.tokens.clear()
    del sequences, sequence
    assert cache.used_bytes == 0 < cache.sequence(prompt).length
    check_integrity(cache)


@pytest.mark.parametrize("pad_to", [None, 16])
def test_a_decode_step_that_follows_the_last_is_described_as_if_anew(use_backend, pad_to):
    use_backend("torch")
    model, draw = Model(), random.Random(0)
    sequences, state = tree(model), model.cache._state
    for _ in range(2 * PAGE):
        with model.cache.step(sequences, pad_to=pad_to):
            step = state.step
            anew = build_metadata(state.tables[0], step.rows[0], np.array(step.counts), step.tokens)
            assert np.array_equal(step.metadata[0].data, anew.data) and step.metadata[0][1:] == anew[1:]
            model.cache.append(0, *randn(2, 1, 2, step.tokens, 16))
        if draw.random() < 0.1:
            (each := draw.choice(sequences)).truncate(each.length - 1)
