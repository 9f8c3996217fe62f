"""Chunks, blocks whose tokens see each other and draft passes, by the mean position that each query sees."""

import statistics

import pytest

from kvops.paged.engine_cache import EngineCache
from kvops.paged.segments import Blocks, Recent
from tests.helpers import DEVICE, INT4, probe
from tests.paged.model import check_integrity


def means(cache, sequences, counts, mask=None):
    """For each layer and query."""
    with cache.step(sequences, counts, mask=mask):
        k, found = probe(0, sum(counts))[0], []
        for layer in range(2):
            cache.append(layer, k, cache.positions.view(1, 1, -1, 1).float().expand_as(k))
            found.append(cache.attend(layer, k)[0, 0, :, 0].tolist())
    check_integrity(cache)
    return found


def check(found, sequences, counts, sees):
    for layer, actual in enumerate(found):
        expected = [
            statistics.mean(key for key in range(each.length) if sees(layer, i, query, key))
            for i, (each, count) in enumerate(zip(sequences, counts, strict=True))
            for query in range(each.length - count, each.length)
        ]
        assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("chunk", [7, 96])
@pytest.mark.slow_on_small_tiles
def test_a_query_sees_its_own_chunk(every_backend, chunk):
    cache = EngineCache([chunk, None], DEVICE, chunked=True)
    sequences = [cache.sequence()]
    for counts in ([170], [21, 1], [1, 5, 1]):
        found = means(cache, sequences, counts)
        check(found, sequences, counts, lambda layer, i, q, k: k <= q and (layer or k // chunk == q // chunk))
        sequences.append(sequences[0].fork())


@pytest.mark.parametrize(
    "window, windows_only, dtype", [(5, False, None), (100, True, None), (5, False, INT4)]
)
@pytest.mark.slow_on_small_tiles
def test_a_blocks_tokens_see_each_other(every_backend, window, windows_only, dtype):
    cache = EngineCache([window, None], DEVICE, dtype)
    means(cache, [first := cache.sequence()], [190])
    sequences, counts = [first, first.fork(), cache.sequence()], [50, 9, 4]
    ranges = [[(193, 202), (203, 238)], [(190, 199)], []]

    def sees(layer, i, query, key):
        together = any(start <= query < stop and start <= key < stop for start, stop in ranges[i])
        ahead = together and not (layer and windows_only)
        return (key <= query or ahead) and (layer or key > query - window)

    check(means(cache, sequences, counts, Blocks(ranges, windows_only)), sequences, counts, sees)


@pytest.mark.parametrize("windows, dtype", [([None, 40], None), ([40, None], None), ([40, None], INT4)])
@pytest.mark.slow_on_small_tiles
def test_a_draft_pass_sees_the_first_page_and_the_latest(every_backend, windows, dtype):
    cache = EngineCache(windows, DEVICE, dtype)
    means(cache, sequences := [cache.sequence() for _ in range(3)], [255, 95, 5])
    sequences, latest = [*sequences, sequences[0].fork(), sequences[0].fork()], [4, 1, 2, 4, 2]

    def sees(layer, i, query, key):
        near = key > query - 40 if windows[layer] else key < 32 or key // 32 > query // 32 - latest[i]
        return key <= query and near

    for _ in range(2):  # up to a page's end, and past it
        check(means(cache, sequences, [1] * 5, Recent(latest)), sequences, [1] * 5, sees)
    latest = [99] * 5
    check(means(cache, sequences, [1] * 5), sequences, [1] * 5, sees)
