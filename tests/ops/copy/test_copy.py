"""`kvops.copy`, `slice_set` and `copy2d` against torch: strides, conversions, overlap, and refused calls."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvops
from kvops.ops import checks
from kvops.ops.copy import transfer
from tests.helpers import (
    DEVICE,
    GPU,
    OTHER_DEVICE,
    REAL,
    assert_same_bits,
    assert_same_values,
    examples,
    far_apart,
    guard_bytes,
    name_of,
    only_writes,
    placed,
    placements,
    randn,
    random_bits,
    shapes,
    unchanged,
)


@settings(max_examples=examples(100))
@given(data=st.data(), shape=shapes(), dtype=st.sampled_from(checks.COPYABLE))
@pytest.mark.slow_on_small_tiles
def test_copy_moves_raw_bits_between_any_layouts(every_backend, data, shape, dtype):
    src = placed(shape, dtype, data.draw(placements(shape, expand=True)))
    dst = placed(shape, dtype, data.draw(placements(shape)), guard_bytes)
    with only_writes(dst):
        assert kvops.copy(dst, src) is dst
    assert_same_bits(dst, src)


@settings(max_examples=examples(60))
@given(
    data=st.data(),
    shape=shapes(),
    types=st.sampled_from(
        [
            (torch.bfloat16, torch.float32),
            (torch.float32, torch.float16),
            (torch.int8, torch.float64),
            (torch.float32, torch.complex64),
            (torch.complex128, torch.complex64),
        ]
    ),
)
def test_copy_converts_between_any_layouts(every_backend, data, shape, types):
    src = placed(shape, types[0], data.draw(placements(shape, expand=True)))
    dst = placed(shape, types[1], data.draw(placements(shape)), guard_bytes)
    with only_writes(dst):
        kvops.copy(dst, src)
    assert_same_values(dst, src.cpu().to(types[1]))


@pytest.mark.parametrize("width", [3, 20, 40, 96, 136, 1160])
@pytest.mark.parametrize("to", [torch.bfloat16, torch.float32], ids=name_of)
def test_a_large_copy_fills_its_tiles_at_any_width(use_backend, monkeypatch, width, to):
    use_backend("kernels" if GPU else "small tiles")
    monkeypatch.setattr(transfer, "FOLD_BYTES", 0)
    tilings, plan = [], transfer._Job.folded
    monkeypatch.setattr(transfer._Job, "folded", lambda *args: tilings.append(plan(*args)) or tilings[-1])
    src = randn(2, 2400 // width + 1, 3, width, dtype=torch.bfloat16).transpose(1, 2)
    dst = guard_bytes((src[..., 0].numel() * (width + 8),), to).view(*src.shape[:3], -1)[..., :width]
    with only_writes(dst):
        kvops.copy(dst, src)
    assert_same_values(dst, src.cpu().to(to))
    ((walk, tile, _),) = tilings
    assert walk.col_axis.size >= 7 / 8 * walk.col_tiles * tile.cols


@pytest.mark.parametrize("rank", range(9))
def test_copy_reverses_the_axes_at_each_rank(every_backend, rank):
    src = randn(*(3, 2, 4, 2, 3, 2, 2, 5)[:rank]).permute(tuple(reversed(range(rank))))
    assert_same_bits(kvops.copy(torch.empty(src.shape, device=DEVICE), src), src)


def telling_values(dtype):
    """Every code of a narrow type; of a wide one, random bits and the ties of the narrower floats."""
    if dtype == torch.bool:
        return torch.arange(16) % 2 == 0
    if dtype.itemsize <= 2:
        return (
            torch.arange(256**dtype.itemsize)
            .to(torch.uint8 if dtype.itemsize == 1 else torch.int16)
            .view(dtype)
        )
    values = random_bits((4096,), dtype).cpu()
    if not dtype.is_floating_point:
        return torch.cat([values, torch.arange(-512, 512).to(dtype)])
    ties = (torch.arange(2**16, dtype=torch.int32) << 16)[:, None] + torch.tensor(
        [0, 1, 0x1000, 0x8000, 0x8001], dtype=torch.int32
    )
    ties = ties.flatten().view(torch.float32).to(dtype)
    return torch.cat([values, ties, ties[2::5] * (1 + 2**-40)])  # the last round twice, by way of fp32


@pytest.mark.parametrize("source", REAL, ids=name_of)
def test_conversions_are_torchs_and_fp8_saturates(both_backends, source):
    values = telling_values(source)
    for target in (*REAL, *checks.COMPLEX):
        x = values
        if source.is_floating_point and target in checks.INTEGERS:  # out of range is unspecified
            wide, limits = values.double(), torch.iinfo(target)
            x = wide.where((wide >= limits.min) & (wide < limits.max), 0).to(source)
        if target in checks.FP8 and target != source:
            expected = x.float().clamp(-torch.finfo(target).max, torch.finfo(target).max).to(target)
        elif target.is_complex:
            real = x.to(target.to_real())
            expected = torch.view_as_complex(torch.stack([real, torch.zeros_like(real)], -1))
        elif source == torch.float64 and target in (torch.float16, torch.bfloat16):
            expected = x.float().to(target)
        else:
            expected = x.to(target)
        assert_same_values(
            kvops.copy(torch.empty(len(x), dtype=target, device=DEVICE), x.to(DEVICE)), expected
        )


@pytest.mark.parametrize("source", checks.COMPLEX, ids=name_of)
def test_complex_converts_part_by_part(on_kernels, source):
    x = torch.view_as_complex(randn(40, 2, dtype=source.to_real()))
    for target in checks.COMPLEX:
        result = kvops.copy(torch.empty(40, dtype=target, device=DEVICE), x)
        assert_same_bits(
            torch.view_as_real(result),
            torch.view_as_real(x).float().to(target.to_real())
            if target == torch.complex32
            else torch.view_as_real(x).to(target.to_real()),
        )


def test_lazily_conjugated_and_negated_views(on_kernels):
    z = torch.view_as_complex(randn(5, 2))
    assert torch.equal(kvops.copy(torch.empty_like(z), z.conj()), z.conj())
    assert torch.equal(kvops.copy(torch.empty_like(z).conj(), z), z)
    assert torch.equal(kvops.copy(randn(5), z.conj().imag), -z.imag)


def test_copy_broadcasts(every_backend):
    for src in (randn(), randn(5), randn(300, 1), randn(3, 1, 5)):
        assert torch.equal(kvops.copy(randn(3, 300, 5), src), src.expand(3, 300, 5))


@pytest.mark.parametrize(
    "views",
    [
        lambda x: (x[:, 1:], x[:, :-1]),
        lambda x: (x[:, :-1], x[:, 1:]),
        lambda x: (x[:10, :, :10], x[:10, :, :10].mT),
        lambda x: (x, x),
        lambda x: (x, x[3]),
        lambda x: (x[1:], x.view(torch.int32)[:-1]),
    ],
)
def test_overlapping_copies_act_as_if_the_source_were_cloned(both_backends, views):
    x = randn(512, 10, 140)
    expected = x.clone()
    dst, src = views(expected)
    dst.copy_(src.clone())
    kvops.copy(*views(x))
    assert_same_bits(x, expected)


def test_interleaved_views_that_do_not_overlap_are_not_staged(launches):
    x = randn(4, 16, 8)
    kvops.copy(x[:, 8:], x[:, :8])
    assert launches == ["strided_copy"] and torch.equal(x[:, 8:], x[:, :8])


def test_a_destination_whose_axes_interleave_is_not_refused(on_kernels):
    dst, src = randn(8).as_strided((3, 2), (2, 3)), randn(3, 2)
    assert torch.equal(kvops.copy(dst, src), src)


def test_offsets_past_32_bits(on_kernels):
    x, small = far_apart(), random_bits((3, 16), torch.int8)
    assert torch.equal(kvops.copy(torch.empty_like(small), x), x)
    assert torch.equal(kvops.copy(small.new_empty(16, 3), x.T), x.T)
    assert torch.equal(kvops.concat([x, small], 1), torch.cat([x, small], 1))
    assert torch.equal(kvops.interleave(x, small), torch.stack([x, small], -1))
    assert torch.equal(kvops.repeat_kv(x[None, :, None], 2), x[None, :, None].repeat_interleave(2, 1))
    for dim in (0, 1, None):
        assert torch.equal(kvops.sum(x, dim), x.sum(dim))
    assert torch.equal(kvops.copy(x, small), small)
    assert torch.equal(kvops.slice_set(x, -small[:1], 0, 2)[2], -small[0])
    assert torch.equal(kvops.sum(small[..., None], 2, out=x), small)
    flat = x.as_strided((2**31 + 16,), (1,))
    kvops.copy2d(flat, small, 2, 16, dst_stride=2**31, src_stride=16, src_offset=16)
    assert torch.equal(x[::2], small[1:])


@pytest.mark.parametrize("shape", [(65536, 1, 1, 16), (8192, 8, 1, 16), (1, 1, 65536, 16)], ids=str)
def test_long_axes_meet_no_grid_limit(on_kernels, shape):
    x = randn(*shape[:3], 32, dtype=torch.float16)[..., :16]
    assert torch.equal(kvops.copy(x.new_empty(shape), x), x)
    assert torch.equal(kvops.concat([x, x], 1), torch.cat([x, x], 1))
    assert torch.equal(kvops.repeat_kv(x, 2), x.repeat_interleave(2, 1))
    assert torch.equal(kvops.interleave(x, x), torch.stack([x, x], -1))
    assert torch.equal(kvops.sum(x.view(torch.int16), 3), x.view(torch.int16).sum(3))


@pytest.mark.parametrize("dim, offset, length", [(0, 1, 2), (-2, 7, 1), (2, 0, 8), (3, 3, 13), (1, 4, 0)])
def test_slice_set(every_backend, dim, offset, length):
    dst = randn(3, 8, 4, 16).transpose(1, 2)
    kvops.slice_set(dst, randn(1, 4, 8, 16), 0, 0)
    src = torch.randn_like(dst.narrow(dim, offset, length))
    with only_writes(dst.narrow(dim, offset, length)):
        assert kvops.slice_set(dst, src, dim, offset) is dst
    assert torch.equal(dst.narrow(dim, offset, length), src)


@settings(max_examples=examples(60))
@given(
    rows=st.integers(0, 9),
    cols=st.integers(0, 40),
    gap=st.integers(0, 9),
    src_stride=st.integers(0, 50),
    offsets=st.tuples(st.integers(0, 20), st.integers(0, 20)),
    same=st.booleans(),
    dtype=st.sampled_from(checks.COPYABLE),
)
def test_copy2d(every_backend, rows, cols, gap, src_stride, offsets, same, dtype):
    dst = random_bits((25, 20), dtype)
    src = dst if same else random_bits((500,), dtype)
    expected = dst.clone()
    expected.as_strided((rows, cols), (cols + gap, 1), offsets[0]).copy_(
        src.as_strided((rows, cols), (src_stride, 1), offsets[1])
    )
    kvops.copy2d(
        dst,
        src,
        rows,
        cols,
        dst_stride=cols + gap,
        src_stride=src_stride,
        dst_offset=offsets[0],
        src_offset=offsets[1],
    )
    assert_same_bits(dst, expected)


def copy2d(dst, src, rows=2, cols=3, **options):
    return kvops.copy2d(dst, src, rows, cols, **{"dst_stride": 6, "src_stride": 6, **options})


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda d: kvops.copy(d, randn(4, 5)), ValueError, r"src has shape \[4, 5\].*\[4, 6\]"),
        (lambda d: kvops.copy(d, randn(1, 4, 6)), ValueError, "broadcasts"),
        (lambda d: kvops.copy(d, [1.0]), TypeError, "src is a list"),
        (lambda d: kvops.copy(None, d), TypeError, "dst is a NoneType"),
        (lambda d: kvops.copy(d, d.to(OTHER_DEVICE)), ValueError, "src is on"),
        (lambda d: kvops.copy(d, d.to_sparse()), TypeError, "dense"),
        (lambda d: kvops.copy(d, d.to(torch.complex64)), TypeError, "imaginary"),
        (lambda d: kvops.copy(d, d.to(torch.float8_e4m3fnuz)), TypeError, "e4m3fnuz"),
        (lambda d: kvops.copy(d[:1].expand(4, 6), randn(4, 6)), ValueError, "overlaps itself"),
        (lambda d: kvops.copy(d.as_strided((4, 6), (3, 1)), randn(4, 6)), ValueError, "overlaps itself"),
        (lambda d: kvops.slice_set(d, randn(2, 6), 0, 3), IndexError, "offset is 3"),
        (lambda d: kvops.slice_set(d, randn(2, 6), 0, -1), IndexError, "offset is -1"),
        (lambda d: kvops.slice_set(d, randn(2, 6), 2, 0), IndexError, "dim is 2"),
        (lambda d: kvops.slice_set(d, randn(2, 1), 0, 0), ValueError, "except along dim 0"),
        (lambda d: kvops.slice_set(d, randn(2, 6), 0, 1.0), TypeError, "offset is 1.0"),
        (lambda d: copy2d(d, randn(24), dst_offset=16), IndexError, "dst_offset 16"),
        (lambda d: copy2d(d, randn(8)), IndexError, "src's 8"),
        (lambda d: copy2d(d, randn(24), rows=-1), ValueError, "rows is -1"),
        (lambda d: copy2d(d, randn(24), dst_stride=2), ValueError, "rows overlap"),
        (lambda d: copy2d(d.T, randn(24)), ValueError, "contiguous"),
        (lambda d: copy2d(d, randn(24).half()), TypeError, "src has dtype torch.float16"),
    ],
)
def test_bad_input_is_refused_with_nothing_written(call, error, message):
    dst = randn(4, 6)
    with unchanged(dst), pytest.raises(error, match=message):
        call(dst)


def test_a_write_is_seen_by_autograd():
    weight, saved = randn(4).requires_grad_(), randn(4)
    loss = (weight * saved).sum()
    kvops.copy(saved, randn(4))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_backend_names_what_runs():
    assert kvops.backend(DEVICE) == ("triton" if GPU else "interpreter")
    assert kvops.backend("meta") == "torch"


@pytest.mark.gpu
def test_a_copy_allocates_nothing():
    x, dst = randn(8, 64, 128), randn(8, 128, 64, dtype=torch.bfloat16)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    kvops.copy(dst, x.mT)
    kvops.slice_set(x, x[:, :32], 1, 32)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
