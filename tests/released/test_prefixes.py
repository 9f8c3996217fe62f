"""Each format's folder was written by that format's commit, with torch 2.11 and transformers 5.17."""

from pathlib import Path

import pytest

import kvops.hf
from tests.helpers import DEVICE, assert_same_bits
from tests.hf.batch.checks import alone
from tests.released.prefixes import DTYPES, MODELS, TEXT, WINDOWS, filled, model_of

pytestmark = pytest.mark.parametrize("folder", [Path(__file__).with_name("prefixes_1")], ids=["1"])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_paged_caches_file_opens_whole(folder, dtype):
    cache = kvops.PagedCache(2, window=WINDOWS, dtype=dtype, device=DEVICE)
    cache.load(folder / f"{dtype}.kv")
    ours, expected = cache.sequence(TEXT), filled(dtype, DEVICE).sequence(TEXT)
    assert ours.length == 160
    for layer in range(2):
        for pair in zip(ours.read(layer), expected.read(layer), strict=True):
            assert_same_bits(*pair)


@pytest.mark.parametrize("name", MODELS)
def test_a_models_file_opens_whole(graphs, folder, name):
    model = model_of(name).to(DEVICE)
    (cache := kvops.hf.PagedCache(model)).load(folder / f"{name}.kv")
    turn = TEXT[:40] + alone(model, TEXT[:40], max_new_tokens=5) + [3]
    options = {"max_new_tokens": 3, "return_logprobs": True}
    ours, anew = (kvops.hf.generate_batch(model, [turn], cache=x, **options)["req_0"] for x in (cache, None))
    assert ours.cached_tokens == {"llama": 32, "qwen3_5_text": 44}[name]
    assert ours.logprobs == pytest.approx(anew.logprobs, abs=1e-5)
