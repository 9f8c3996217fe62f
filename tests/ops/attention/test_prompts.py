"""The Gluon kernel for prompts, against attention's definition and the Triton kernel. It needs an sm_90."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvops
from kvops import kernels
from kvops.devices import hardware
from tests.conftest import forget_plans
from tests.helpers import DEVICE, name_of, randn
from tests.ops.attention.test_paged_attention import Batch

pytestmark = pytest.mark.gpu
ROW = st.tuples(st.integers(0, 1500), st.sampled_from([1, 0, 3, 33, 128, 129, 700]))


@pytest.fixture(autouse=True)
def proof_that_it_ran(on_kernels, launches):
    if hardware(DEVICE).capability != 90 or not kernels.launch.GLUON_IS_KNOWN:
        launches.append("nothing")
        pytest.skip("needs an sm_90, and a Triton whose Gluon is known")
    yield
    assert "attend_prompts" in launches


def by_the_triton_kernel(call):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels.launch, "GLUON_IS_KNOWN", False)
        forget_plans()
        result = call()
    forget_plans()
    return result


@pytest.mark.parametrize(
    "dtype, dim, heads, page_size, extras",
    [
        (torch.bfloat16, 128, (8, 2), 16, False),
        (torch.float16, 128, (7, 1), 1, True),
        (torch.bfloat16, 64, (3, 3), 48, True),
        (torch.float16, 256, (4, 2), 256, False),
    ],
    ids=name_of,
)
@settings(max_examples=15)
@given(rows=st.lists(ROW, max_size=4), window=st.none() | st.integers(1, 600), causal=st.booleans())
def test_ragged_prompts_and_chunks(dtype, dim, heads, page_size, extras, rows, window, causal):
    batch = Batch([*rows, (500, 400)], heads, (dim, dim), dtype, page_size, window)
    options = {"sinks": randn(heads[0]) * 3 if extras else None, "causal": causal or window is not None}
    batch.check(batch.attend(return_lse=extras, **options), **options)


@pytest.mark.parametrize(
    "rows",
    [
        pytest.param([(30000, 50)], id="split keys"),
        pytest.param([(n % 300, n % 300) for n in range(0, 4000, 7)], id="many jobs for each program"),
        pytest.param([(5000, 5000), (1, 1), (9000, 1)], id="long"),
    ],
)
def test_the_two_kernels_agree(rows):
    batch = Batch(rows, (8, 2), (128, 128), torch.bfloat16)
    result = batch.attend()
    torch.testing.assert_close(result, by_the_triton_kernel(batch.attend), rtol=2**-7, atol=2**-7)
    assert all(torch.equal(batch.attend(), result) for _ in range(20))


@pytest.mark.parametrize("size", [1e-20, 30, 1e6, 1e15])
def test_scores_of_any_size(size):
    batch = Batch([(500, 400)], (8, 2), (128, 128), torch.bfloat16)
    batch.q *= size
    torch.testing.assert_close(batch.attend(), by_the_triton_kernel(batch.attend), rtol=2**-7, atol=2**-6)


@pytest.mark.parametrize("window", [None, 200])
def test_a_caches_prompts_beside_forks_that_share_a_prefix(window):
    def run():
        torch.manual_seed(0)
        cache, results = kvops.PagedCache(1, window=window), []
        sequences = [cache.sequence()]
        for counts in ([700], [1, 300, 2, 1, 16, 40], [90] * 6):
            sequences += [sequences[0].fork() for _ in counts[len(sequences) :]]
            with cache.step(sequences, counts, pad_to=64):
                q, k, v = (randn(1, n, len(cache.positions), 128).bfloat16() for n in (8, 2, 2))
                cache.append(0, k, v)
                results.append(cache.attend(0, q))
        return results

    torch.testing.assert_close(run(), by_the_triton_kernel(run), rtol=2**-7, atol=2**-7)
