"""What a scheduler asks of a PagedCache."""

import pytest
import torch

from kvops.paged.engine_cache import EngineCache
from tests.helpers import DEVICE
from tests.paged.model import PAGE, Model, check_integrity


def feed(cache, sequence, count):
    x = torch.zeros(1, 2, count, 8, device=DEVICE)
    with cache.step([sequence], count):
        for layer in range(2):
            cache.append(layer, x, x)


def shaped(max_bytes, window=None):
    windows = window if isinstance(window, list) else [window] * 2
    other, cache = EngineCache([None] * 2, DEVICE), EngineCache(windows, DEVICE)
    feed(other, other.sequence(), 1)
    cache.set_formats(other.formats())
    cache.set_budget(max_bytes(cache), prefix_bytes=0)
    return cache


@pytest.mark.parametrize("window", [None, 5, [40, None]])
def test_a_sequence_fits_in_what_bytes_for_says(use_backend, window):
    use_backend("torch")
    cache = shaped(lambda cache: cache.bytes_for(300), window)
    sequence = cache.sequence()
    assert cache.nbytes == 0
    feed(cache, sequence, 160)
    cache.slide_windows(sequence)
    for _ in range(140):
        feed(cache, sequence, 1)
    check_integrity(cache)
    assert 0.8 * cache.bytes_for(300) <= cache.used_bytes <= cache.bytes_for(300)


def test_unused_prefixes_give_way_before_the_pool_grows(use_backend):
    use_backend("torch")
    cache, sizes = shaped(lambda cache: 2**40), []
    live = cache.sequence()
    feed(cache, live, 64)
    live.remember([0] * 64)
    for token in range(1, 20):
        sequence = cache.sequence()
        feed(cache, sequence, 96)
        sequence.remember([token] * 96)
        sequence.free()
        sizes.append(cache.nbytes)
    assert sizes[-1] == sizes[0] and [cache.sequence([x] * 200).length for x in (0, 1, 19)] == [64, 0, 96]


def test_a_lowered_budget_costs_no_sequence_its_tokens(use_backend):
    use_backend("torch")
    model = Model()
    kept, forgotten = model.filled([1] * PAGE), model.filled([2] * 9 * PAGE)
    forgotten.remember([2] * 9 * PAGE)
    model.free(forgotten)
    EngineCache.set_budget(model.cache, 12 * model.cache.used_bytes, prefix_bytes=2**63)
    model.filled([3] * 10 * PAGE)
    model.check()
    assert kept.length == PAGE
