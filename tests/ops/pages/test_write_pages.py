import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvops
from tests.helpers import (
    DEVICE,
    FP8,
    OTHER_DEVICE,
    assert_same_bits,
    examples,
    name_of,
    only_writes,
    placed,
    placements,
    randn,
    random_bits,
    unchanged,
)

FLOATS = [torch.bfloat16, torch.float16, torch.float32]


def ints(*values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def written(pages, x, slots, scale=None):
    """What `pages` should hold afterwards, by torch's own conversion and indexing."""
    if pages.itemsize == 1:
        limit = torch.finfo(pages.dtype).max
        x = (x.cpu().float() / torch.as_tensor(scale or 1.0).view(-1, 1)).clamp(-limit, limit)
    expected = pages.cpu().contiguous().clone()
    for slot, token in zip(slots.tolist(), x.cpu().to(pages.dtype), strict=True):
        if 0 <= slot < pages.shape[0] * pages.shape[1]:
            expected[divmod(slot, pages.shape[1])] = token
    return expected


@settings(max_examples=examples(24))
@given(
    data=st.data(),
    given=st.sampled_from(FLOATS),
    stored=st.sampled_from([*FLOATS, FP8, torch.float8_e5m2]),
    page_size=st.sampled_from([16, 1, 3]),
    heads=st.sampled_from([2, 1, 5]),
    dims=st.sampled_from([(16, 16), (24, 7), (1, 130)]),
)
def test_any_types_and_strides(every_backend, data, given, stored, page_size, heads, dims):
    def strided(shape, dtype, **options):
        return placed(shape, dtype, data.draw(placements(shape)), **options)

    slots = (torch.randperm(5 * page_size + 4) - 2)[:11].to(DEVICE)
    pages = [strided((5, page_size, heads, dim), stored) for dim in dims]
    inputs = [strided((len(slots), heads, dim), given).copy_(randn(len(slots), heads, dim)) for dim in dims]
    expected = [written(*each, slots) for each in zip(pages, inputs, strict=True)]
    with only_writes(pages[0]), only_writes(pages[1]), unchanged(*inputs):
        kvops.write_pages(*pages, *inputs, slots.repeat_interleave(2)[::2])
    for each in zip(pages, expected, strict=True):
        assert_same_bits(*each)


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2], ids=name_of)
@pytest.mark.parametrize("scale", [0.003, [0.7], [0.3, 5.0]], ids=str)
def test_fp8_is_divided_by_its_scale_and_saturates(both_backends, dtype, scale):
    pages, x, slots = random_bits((2, 3, 4, 2, 32), dtype), randn(2, 5, 2, 32), ints(7, 0, -1, 11, 3)
    expected = [written(pages[0], x[0], slots, scale), written(pages[1], x[1], slots, 2.0)]
    k_scale = torch.tensor(scale, device=DEVICE) if isinstance(scale, list) else scale
    kvops.write_pages(*pages, *x, slots, k_scale=k_scale, v_scale=2)
    assert_same_bits(pages, torch.stack(expected))


@pytest.mark.parametrize("slots", [(-1, -(2**40), 2**32 + 1), (12, 2**31, -2)])
def test_no_slot_leads_out_of_bounds(both_backends, slots):
    pages = randn(2, 5, 4, 2, 16)
    with unchanged(pages):
        kvops.write_pages(*pages[:, 1:-1], *randn(2, 3, 2, 16), ints(*slots))


def test_keys_and_values_may_take_turns_in_one_tensor_and_be_the_source(both_backends):
    pool, slots = randn(4, 2, 8, 2, 16), ints(9, 10, 11, 12, dtype=torch.int32)
    k, v = pool[1, 1, :4], pool[1, 0, :4]
    expected = torch.stack([written(pool[:, 0], k, slots), written(pool[:, 1], v, slots)], 1)
    kvops.write_pages(*pool.unbind(1), k, v, slots)
    assert_same_bits(pool, expected)


def test_slots_past_2_to_the_31_elements(both_backends):
    pool, x = torch.empty(2**23 + 5, 16, 2, 8, dtype=torch.float16, device=DEVICE), randn(1, 2, 8).half()
    kvops.write_pages(pool[..., :4], pool[..., 4:], x[..., :4], x[..., 4:], ints(2**27 + 17))
    assert torch.equal(pool[2**23 + 1, 1], x[0])


@pytest.mark.parametrize("pages, tokens", [(0, 2), (3, 0)])
def test_empty_arguments(launches, pages, tokens):
    with unchanged(pool := randn(2, pages, 4, 2, 8)):
        kvops.write_pages(*pool, *randn(2, tokens, 2, 8), ints(*range(tokens)))
    assert not launches


SHARED = randn(3, 4, 2, 8)


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"k_pages": randn(3, 4, 16)}, ValueError, r"k_pages has shape .*\[pages, page_size, kv_heads"),
        ({"v_pages": randn(3, 5, 2, 8)}, ValueError, "v_pages has shape"),
        ({"v_pages": randn(3, 4, 2, 8).char()}, TypeError, "v_pages has dtype"),
        ({"v_pages": randn(1, 4, 2, 8).expand(3, -1, -1, -1)}, ValueError, "v_pages .*overlap"),
        ({"k_pages": SHARED, "v_pages": SHARED}, ValueError, "share memory"),
        ({"k": randn(2, 3, 8)}, ValueError, "k has shape"),
        ({"v": randn(3, 2, 8)}, ValueError, "v has shape"),
        ({"v": randn(2, 2, 8).to(OTHER_DEVICE)}, ValueError, "v is on"),
        ({"k": randn(2, 2, 8).requires_grad_()}, RuntimeError, "k requires a gradient"),
        ({"slots": [0, 1]}, TypeError, "slots is a list"),
        ({"slots": randn(2)}, TypeError, "slots has dtype"),
        ({"slots": ints(0)}, ValueError, "slots has shape"),
        ({"k_scale": 0.5}, ValueError, "k_scale is given, but k_pages is torch.float32"),
        ({"k_pages": SHARED.to(FP8), "k_scale": 0}, ValueError, "k_scale is 0: .*or None for no scale"),
        ({"v_pages": SHARED.to(FP8), "v_scale": randn(3)}, ValueError, "v_scale has shape"),
        ({"v_scale": "auto"}, TypeError, "v_scale is 'auto'"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(launches, changes, error, message):
    pages, (k, v) = randn(2, 3, 4, 2, 8), randn(2, 2, 2, 8)
    good = {"k_pages": pages[0], "v_pages": pages[1], "k": k, "v": v, "slots": ints(0, 1)}
    with unchanged(pages, SHARED), pytest.raises(error, match=message):
        kvops.write_pages(**good | changes)
    assert not launches


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_writes_into_views_land_where_eager_puts_them(backend):
    def write(pool, k, v, slots):
        kvops.write_pages(pool[1, :, 0], pool[1, :, 1], k, v, slots)

    compiled = torch.compile(write, fullgraph=True, dynamic=True, backend=backend)
    for slots in (ints(-1, 9, 0), ints(5, 99, 2, 7, 3)):
        pool, x = randn(2, 3, 2, 4, 2, 8), randn(2, len(slots), 2, 8)
        write(expected := pool.clone(), *x, slots)
        compiled(pool, *x, slots)
        assert torch.equal(pool, expected)


@pytest.mark.gpu
def test_a_graph_follows_the_slots():
    pages, x, slots = randn(2, 3, 4, 2, 8), randn(2, 2, 2, 8), ints(-1, -1)
    kvops.write_pages(*pages, *x, slots)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kvops.write_pages(*pages, *x, slots)
    slots.copy_(ints(11, 4))
    expected = torch.stack([written(*each, slots) for each in zip(pages, x, strict=True)])
    graph.replay()
    assert_same_bits(pages, expected)
