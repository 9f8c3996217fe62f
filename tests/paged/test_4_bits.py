"""Pages in 4 bits: the format, when a page is rounded, and attention over both kinds of page."""

from itertools import product

import pytest
import torch

import kvops
from tests.attention_model import PREFILL_WIDTHS, check_attention
from tests.helpers import DEVICE, GPU, INT4, assert_same_bits, in_4_bits, mostly_slow, name_of, randn
from tests.paged.model import PAGE, FourBitModel, check_integrity

BF16, FP16, FP32 = TYPES = torch.bfloat16, torch.float16, torch.float32


def filled(k, v, cache=None):
    cache = cache or kvops.PagedCache(1, dtype=INT4)
    with cache.step([sequence := cache.sequence()], k.shape[2]):
        cache.append(0, k, v)
    check_integrity(cache)
    return cache, sequence


def decode(cache, sequences, q):
    """A step that adds a key and a value of 0 to each sequence."""
    zeros = [torch.zeros_like(x[:, :, :1]).expand(-1, -1, len(sequences), -1) for x in sequences[0].read(0)]
    with cache.step(sequences):
        cache.append(0, *zeros)
        return cache.attend(0, q)


def ids(count, seed=0):
    return [(i * 7 + seed) % 50 for i in range(count)]


@pytest.mark.parametrize("dtype", TYPES, ids=name_of)
@pytest.mark.parametrize("dims", mostly_slow([(6, 80), (128, 128), (1, 33), (512, 256)]), ids=str)
def test_all_but_the_first_page_and_the_last_two_are_rounded(both_backends, dtype, dims):
    given = [randn(1, 2, 5 * PAGE - 9, dim, dtype=dtype) for dim in dims]
    given[0][..., 0] = given[0][..., 0] / 8 + 300
    given[1][:, :, 40] = 1.2345
    _, sequence = filled(*given)
    for side, (x, read) in enumerate(zip(given, sequence.read(0), strict=True)):
        pages = list(x.split(PAGE, 2))
        pages[1:3] = [in_4_bits(page, 2 + side) for page in pages[1:3]]
        assert_same_bits(read, torch.cat(pages, 2))
        assert not torch.equal(read, x) or dims[side] == 1


def test_a_text_is_exact_up_to_96_tokens(both_backends):
    k, v = randn(2, 1, 2, 3 * PAGE + 1, 16)
    cache, sequence = filled(k[:, :, :-1], v[:, :, :-1])
    assert torch.equal(sequence.read(0)[0], k[:, :, :-1])
    decode(cache, [sequence], k[:, :, -1:])
    assert not torch.equal(sequence.read(0)[0][:, :, PAGE : 2 * PAGE], k[:, :, PAGE : 2 * PAGE])


def test_a_read_during_a_step_gives_the_tokens_before_it(both_backends):
    k = randn(1, 1, 5 * PAGE, 16)
    cache, sequence = filled(k, k)
    before = sequence.read(0)
    with cache.step([sequence], 5 * PAGE):
        cache.append(0, -k, -k)
        assert_same_bits(torch.stack(sequence.read(0)), torch.stack(before))


def test_8192_tokens_take_under_a_third_of_bf16s_bytes(use_backend):
    use_backend("kernels" if GPU else "torch")
    k = randn(1, 1, 8192, 128, dtype=BF16)
    cache, _sequence = filled(k, k)
    cache.release()
    assert cache.used_bytes == cache.nbytes <= 0.3 * 2 * k.nbytes


@pytest.mark.parametrize(
    "dtype, keys, values", [(BF16, 1e30, 1e30), (BF16, 1e-30, 1e-30), (FP32, 1e-20, 1e35), (FP16, 1e4, 65504)]
)
def test_the_range_is_the_inputs(both_backends, dtype, keys, values):
    k, v = (randn(1, 1, 5 * PAGE, 64).clamp(-1, 1).mul(size).to(dtype) for size in (keys, values))
    cache, sequence = filled(k, v)
    for x, read, size in zip((k, v), held := sequence.read(0), (keys, values), strict=True):
        assert 0 < (read.double() - x.double()).abs().max() < size / 12
    q = (randn(1, 4, 1, 64) / keys).to(dtype)
    check_attention(
        decode(cache, [sequence], q), q, *(torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in held)
    )


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.parametrize("side", [0, 1], ids=["key", "value"])
@pytest.mark.parametrize("element", [1e30, torch.inf, -torch.inf, torch.nan])
def test_a_bad_element_harms_only_its_channel_of_a_page_or_its_token(both_backends, side, element):
    given, q = randn(2, 1, 1, 6 * PAGE - 1, 16, dtype=BF16), randn(1, 2, 2, 16, dtype=BF16)
    cache, clean = filled(*given)
    given[side, 0, 0, 70, 3] = element
    _, harmed = filled(*given, cache)
    expected, read = torch.stack(clean.read(0)), torch.stack(harmed.read(0))
    near = (side, 0, 0, 70) if side else (side, 0, 0, slice(2 * PAGE, 3 * PAGE), 3)
    assert read[near].max() > 9e29 if element == 1e30 else read[near].isnan().all()
    read[near] = expected[near]
    assert_same_bits(read, expected)
    check_attention(decode(cache, [harmed, clean], q)[:, :, 1:], q[:, :, 1:], *clean.read(0))


# Query heads, KV heads and the two head_dims. Only a GPU's tiles depend on them.
SHAPES = [(32, 8, 128, 128), (3, 3, 6, 10), (20, 1, 64, 64), (2, 1, 512, 512)]
ON_A_GPU = [*product(SHAPES, TYPES), *(((4, 2, *dims), BF16) for dims in PREFILL_WIDTHS)]


@pytest.mark.parametrize(
    "shape, given",
    [
        ((8, 2, 80, 80), BF16),
        pytest.param((8, 2, 80, 80), FP32, marks=pytest.mark.slow),
        *(pytest.param(*each, marks=pytest.mark.gpu) for each in ON_A_GPU),
    ],
    ids=name_of,
)
def test_decoding_drafts_chunks_and_shared_prefixes(on_kernels, launches, shape, given):
    model = FourBitModel([(None, *shape)], given=given)
    parent, other = model.filled(ids(250)), model.filled(ids(127, 1))
    rows = [parent, *(model.fork(parent) for _ in range(8 if GPU else 2)), other]
    for count in (1, 8):
        model.step({each: ids(count, i) for i, each in enumerate(rows)}, pad_to=4)
    assert "widen_rounded" not in launches and {"attend_wide", "round_pages"} <= set(launches)
    fits_narrow_tile = given != FP32 or shape[0] // shape[1] <= 16
    assert ("attend_narrow" in launches) == fits_narrow_tile
    model.step({parent: ids(200)})
    assert "widen_rounded" in launches
    model.check()


@pytest.mark.slow_on_small_tiles
def test_a_fork_a_truncation_and_a_prefix_just_after_a_page_was_rounded(every_backend):
    model = FourBitModel()
    first = model.filled(ids(4 * PAGE))
    first.remember(ids(4 * PAGE))
    while_exact = model.sequence(ids(200))
    model.step({first: ids(4 * PAGE + 1)[-1:]})  # which rounds the third page
    first.remember(ids(4 * PAGE))
    cut, whole, resumed = model.fork(first), model.fork(first), model.sequence(ids(3 * PAGE))
    model.truncate(cut, 2 * PAGE + 5)
    model.truncate(whole, 3 * PAGE)
    assert (while_exact.length, resumed.length, model.rounded[resumed]) == (4 * PAGE, 3 * PAGE - 1, 2)
    for count in (1, 100):
        model.step({each: ids(count, i) for i, each in enumerate(model.tokens)})
        model.check()


def test_pages_are_rounded_inside_the_steps_graph_by_one_launch(on_kernels, launches):
    model = FourBitModel([(None, 2, 1, 16, 16)] * 2 + [(40, 2, 1, 16, 16)], graphs=True)
    sequence = model.filled(ids(3 * PAGE - 3))
    for _ in range(2):
        launches.clear()
        model.step({sequence: [1]})
    assert launches.count("round_pages") == 1
    launches.clear()
    for _ in range(3):
        model.step({sequence: [1]})
    assert model.rounded[sequence] == 1 and not {"round_pages", "append_to_pages"} & set(launches)
    model.check()


def test_layers_of_other_shapes_with_graphs_that_change_their_order(graphs):
    cache, given = kvops.PagedCache(2, dtype="int4"), [randn(1, 1, 4 * PAGE, 8), randn(1, 2, 4 * PAGE, 16)]
    appends = [kvops.graphed(lambda x, i=i: cache.append(i, x, x) or x, cache) for i in range(2)]
    for order in ([0, 1], [0, 1], [0, 1], [1, 0]):
        given = [torch.randn_like(x) for x in given]
        with cache.step([sequence := cache.sequence()], 4 * PAGE):
            for i in order:
                appends[i](given[i])
        for i, x in enumerate(given):
            assert_same_bits(sequence.read(i)[0].split(PAGE, 2)[1], in_4_bits(x.split(PAGE, 2)[1], 2))


def test_a_prompts_exact_pages_evict_only_as_many_prefixes_as_make_room(use_backend):
    use_backend("kernels" if GPU else "torch")
    cache, k = kvops.PagedCache(1, dtype=INT4, max_bytes=1 << 20), randn(1, 1, 4 * PAGE, 16)
    for token in range(12):  # the pool of rounded pages comes to hold nearly all the memory
        sequence = cache.sequence()
        for _ in range(25):
            with cache.step([sequence], 4 * PAGE):
                cache.append(0, k, k)
        sequence.remember([token] * sequence.length)
    sequence.free()
    filled(*[k.repeat(1, 1, 10, 1)] * 2, cache)
    assert cache.sequence([11] * 3201).length == cache.sequence([8] * 3201).length == 3200


@pytest.mark.parametrize(
    "x, error, cause",
    [
        (torch.zeros(1, 1, 1, 8, dtype=torch.float64), TypeError, "in 4 bits, has dtype torch.float64"),
        (torch.zeros(1, 1, 1, 513), ValueError, "head_dim 513: 4 bits hold 1 to 512"),
    ],
)
def test_what_4_bits_cannot_hold_is_refused(x, error, cause):
    cache = kvops.PagedCache(1, dtype=INT4)
    with pytest.raises(error, match=cause):
        filled(x.to(DEVICE), x.to(DEVICE), cache)
    assert cache.nbytes == 0


def test_a_type_may_be_named_and_a_dense_cache_refuses_4_bits():
    for name in ("int8", "float8_e4m3fn", "bfloat16"):
        caches = [kvops.KVCache(dtype=dtype) for dtype in (name, getattr(torch, name))]
        x = randn(1, 1, 3, 8)
        assert_same_bits(*(cache.update(x, x)[0] for cache in caches))
    for dtype in ("int4", INT4):
        with pytest.raises(ValueError, match=r"only pages hold: use int8.*PagedCache"):
            kvops.KVCache(dtype=dtype)
    with pytest.raises(TypeError, match=r"'fp8': expected one of .*float8_e4m3fn, int8, int4"):
        kvops.PagedCache(1, dtype="fp8")
