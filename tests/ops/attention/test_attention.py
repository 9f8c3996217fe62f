import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvops
from kvops.ops.attention.attention import DTYPES
from tests.attention_model import PREFILL_WIDTHS, Errors, check_attention, definition
from tests.helpers import (
    DEVICE,
    GPU,
    OTHER_DEVICE,
    examples,
    mostly_slow,
    name_of,
    placed,
    placements,
    probe,
    randn,
)


@pytest.fixture
def errors():
    pooled = Errors()
    yield pooled
    if pooled.ours or not GPU:  # skipped there with small tiles
        pooled.check()


def ints(*values):
    return torch.tensor(values, device=DEVICE)


def poison_unseen(k, v, queries, lens, starts, window):
    for row, (length, start) in enumerate(zip(lens, starts, strict=True)):
        for x in (k, v):
            x[row, :, length:] = x[row, :, : max(start, length - queries - (window or length) + 1, 0)] = (
                math.nan
            )


@settings(max_examples=40 if not GPU else 12)
@given(
    data=st.data(),
    dtype=st.sampled_from(DTYPES),
    heads=st.sampled_from([(4, 2), (1, 1), (7, 1)]),
    queries=st.sampled_from([1, 3, 20]),
    keys=st.integers(1, 200),
    window=st.none() | st.integers(1, 140),
    scale=st.none() | st.sampled_from([0.05, -0.3]),
    softcap=st.none() | st.sampled_from([1.5, 50]),
    sinks=st.booleans(),
)
@pytest.mark.slow_on_small_tiles
def test_options_in_any_combination(
    every_backend, errors, data, dtype, heads, queries, keys, window, scale, softcap, sinks
):
    q, k, v = (
        randn(2, heads[0], queries, 32, dtype=dtype),
        *(randn(2, heads[1], keys, dim, dtype=dtype) for dim in (32, 24)),
    )
    lens, starts = (data.draw(st.none() | st.tuples(*[st.integers(0, keys)] * 2)) for _ in range(2))
    poison_unseen(k, v, queries, lens or (keys, keys), starts or (0, 0), window)
    options = {
        "seq_lens": lens and ints(*lens).int(),
        "seq_starts": starts and ints(*starts),
        "window": window,
        "scale": scale,
        "softcap": softcap,
        "sinks": randn(heads[0], dtype=dtype) * 3 if sinks else None,
    }
    errors.add(kvops.attention(q, k, v, **options), q, k, v, **options)


@settings(max_examples=examples(20))
@given(data=st.data())
def test_any_strides(on_kernels, data):
    q, k, v = (
        placed(
            shape,
            torch.float16,
            data.draw(placements(shape, expand=True)),
            lambda size, dtype: randn(*size, dtype=dtype),
        )
        for shape in ((2, 4, 3, 16), (2, 2, 70, 16), (2, 2, 70, 16))
    )
    options = {"seq_lens": ints(70, 0, 33)[::2], "seq_starts": ints(5).expand(2), "sinks": randn(8)[::2]}
    check_attention(kvops.attention(q, k, v, **options), q, k, v, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)
@pytest.mark.parametrize(
    "q_heads, k_dim, v_dim", [(7, 56, 56), (71, 80, 80), (2, 512, 512), (4, 192, 128), (64, 1, 3)]
)
def test_unusual_heads(on_kernels, dtype, q_heads, k_dim, v_dim):
    q = randn(1, q_heads, 5, k_dim, dtype=dtype)
    k = randn(1, 1, 150, k_dim, dtype=dtype)
    v = randn(1, 1, 150, v_dim, dtype=dtype)
    check_attention(kvops.attention(q, k, v), q, k, v)


@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.slow
def test_a_long_padded_prefill(both_backends, window):
    q, k, v = (randn(2, heads, 1100, 128, dtype=torch.bfloat16) for heads in (2, 1, 1))
    poison_unseen(k, v, 1100, (1100, 1100), (0, 333), window)
    options = {"seq_starts": ints(0, 333), "window": window}
    check_attention(kvops.attention(q, k, v, **options), q, k, v, **options)


@pytest.mark.parametrize("window", mostly_slow([128, None]))
@pytest.mark.parametrize("shift", [-2, -1, 0, 1])
def test_a_prefills_edges_at_and_beside_a_tiles(use_backend, window, shift):
    """All keys are alike and the values alternate in sign, so one key too many shows."""
    use_backend("kernels" if GPU else "small tiles")
    keys, starts = 256 + shift, (0, 64 + shift)
    position = torch.arange(keys, device=DEVICE)
    v = (position % 2 * 2.0 - 1).half().view(1, 1, keys, 1).expand(2, 1, keys, 128)
    q = torch.zeros(2, 1, 192, 128, dtype=torch.float16, device=DEVICE)
    options = {"seq_starts": ints(*starts), "window": window}
    check_attention(
        kvops.attention(q, torch.zeros_like(v), v, **options), q, torch.zeros_like(v), v, **options
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("k_dim, v_dim", PREFILL_WIDTHS)
def test_prefill_tiles_that_only_a_gpu_takes(on_kernels, dtype, k_dim, v_dim):
    q, k, v = (randn(2, *shape, dtype=dtype) for shape in ((6, 300, k_dim), (2, 900, k_dim), (2, 900, v_dim)))
    poison_unseen(k, v, 300, (900, 777), (0, 500), 400)
    options = {"seq_lens": ints(900, 777), "seq_starts": ints(0, 500), "window": 400}
    options |= {"softcap": 5, "sinks": randn(6, dtype=dtype)} if dtype != torch.bfloat16 else {}
    check_attention(kvops.attention(q, k, v, **options), q, k, v, **options)


@pytest.mark.parametrize("softcap", [1e-300, 1e-30, 1e12, 1e19, 3e38, 1e39])
def test_a_softcap_of_any_size(both_backends, softcap):
    q, k, v = randn(3, 2, 2, 20, 16)
    k[:, :, 3] = 0
    exact = definition(q.double(), k, v, softcap=softcap)
    torch.testing.assert_close(kvops.attention(q, k, v, softcap=softcap), exact.float())


def test_one_row_is_split_over_programs(launches):
    q, k, v = randn(1, 4, 1, 64), randn(1, 1, 2000, 64), randn(1, 1, 2000, 64)
    check_attention(kvops.attention(q, k, v), q, k, v)
    assert launches == ["attend", "merge"]


def test_a_row_that_sees_nothing_gives_zero(every_backend):
    k, v = probe(0, 1024, batch=2)
    result = kvops.attention(k[:, :, :1], k, v, seq_starts=ints(1000, 1024))
    assert result[:, 0, 0, 0].tolist() == [1011.5, 0]
    assert not kvops.attention(k, k[:, :, :0], v[:, :, :0]).any()


def test_bounds_out_of_range_are_clamped(both_backends):
    k, v = (torch.cat([x * math.nan, x, x * math.nan], 2)[:, :, 5:10] for x in probe(0, 5, batch=4))
    bounds = {"seq_lens": ints(2**40, -3, 5, 6), "seq_starts": ints(-(2**40), 0, 2**32 + 1, 3)}
    assert kvops.attention(k[:, :, :1], k, v, **bounds)[:, 0, 0, 0].tolist() == [2, 0, 0, 3.5]


def test_offsets_past_32_bits(on_kernels):
    memory = torch.empty(2**31 + 64, dtype=torch.float16, device=DEVICE)
    for strides in ((2**30, 0, 16, 1), (16, 0, 2**30, 1)):
        x = memory.as_strided((3, 1, 3, 16), strides).copy_(randn(3, 1, 3, 16))
        check_attention(kvops.attention(x, x, x), x, x, x)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(65536, 1, 1, 16), (8192, 8, 1, 16), (1, 1, 65536, 16)], ids=str)
def test_long_axes_meet_no_grid_limit(on_kernels, shape):
    v = randn(*shape, dtype=torch.float16)
    result = kvops.attention(v, v, v, window=1)
    assert torch.equal(result, v)


def test_a_backward_pass_raises():
    q = randn(1, 1, 2, 16).requires_grad_()
    result = kvops.attention(q, q, q)
    check_attention(result.detach(), *[q.detach()] * 3)
    with pytest.raises(RuntimeError, match="no backward pass"):
        (result.sum() + q.sum()).backward()


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"q": randn(2, 3, 1, 16)}, ValueError, "q has 3 heads"),
        ({"q": randn(1, 4, 1, 16)}, ValueError, "q has shape"),
        ({"q": randn(2, 4, 1, 8)}, ValueError, "q has shape"),
        ({"q": randn(4, 1, 16)}, ValueError, "batch, heads"),
        ({"q": None}, TypeError, "q is a NoneType"),
        ({"q": randn(2, 4, 1, 16).double()}, TypeError, "q has dtype"),
        ({"k": randn(2, 2, 5, 16).half()}, TypeError, "k has dtype"),
        ({"v": randn(2, 2, 6, 16)}, ValueError, "v has shape"),
        ({"v": randn(2, 2, 5, 513)}, ValueError, "1 to 512"),
        ({"seq_lens": ints(1, 2).float()}, TypeError, "seq_lens has dtype"),
        ({"seq_lens": [1, 2]}, TypeError, "seq_lens is a list"),
        ({"seq_starts": ints(1)}, ValueError, "seq_starts has shape"),
        ({"seq_starts": ints(1, 2).to(OTHER_DEVICE)}, ValueError, "seq_starts is on"),
        ({"sinks": randn(2)}, ValueError, "sinks has shape"),
        ({"window": 0}, ValueError, "window is 0"),
        ({"window": -1}, ValueError, "window is -1: .*or None for no window"),
        ({"window": (-1, -1)}, TypeError, "or None for no window"),
        ({"window": 3, "causal": False}, ValueError, "a window looks back"),
        ({"causal": None}, TypeError, "causal is None"),
        ({"softcap": 0}, ValueError, "softcap is 0.*None"),
        ({"scale": -1e39}, ValueError, r"scale is -1e\+39"),
        ({"scale": math.nan}, ValueError, "scale is nan"),
    ],
)
def test_bad_input_is_refused(change, error, message):
    with pytest.raises(error, match=message):
        kvops.attention(
            **{"q": randn(2, 4, 1, 16), "k": randn(2, 2, 5, 16), "v": randn(2, 2, 5, 16), **change}
        )
