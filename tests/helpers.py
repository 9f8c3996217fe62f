"""Tensors in awkward layouts, and comparisons, that the tests share."""

import contextlib
import math
import types

import pytest
import torch
from hypothesis import strategies as st

from kvops.memory import driver_memory
from kvops.ops import checks

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if GPU else torch.device("cpu")
OTHER_DEVICE = "cpu" if GPU else "meta"
FP8, INT8 = EIGHT_BITS = torch.float8_e4m3fn, torch.int8
INT4 = torch.int4
REAL = (torch.bool, *checks.INTEGERS, *checks.FP8, *checks.FLOATS)
GUARD = 0xA5


def name_of(value):
    return str(value).removeprefix("torch.")


def examples(count):
    """On a GPU each new layout compiles a kernel; scripts/stress.py runs thousands there."""
    return max(count // 6, 1) if GPU else count


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def random_bits(shape, dtype):
    """Every bit pattern is as likely: NaN payloads, denormals and all."""
    data = torch.randint(
        2 if dtype == torch.bool else 256, (math.prod(shape) * dtype.itemsize,), dtype=torch.uint8
    )
    return (
        data.to(DEVICE).view(dtype).view(shape)
        if len(data)
        else torch.empty(shape, dtype=dtype, device=DEVICE)
    )


def bits(x):
    dense = torch.empty(x.numel(), dtype=x.dtype, device=x.device)
    dense.view(x.shape).copy_(x.detach())
    return dense.view(torch.uint8).cpu() if len(dense) else torch.empty(0)


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert torch.equal(bits(actual), bits(expected))


def assert_same_values(actual, expected):
    """The same bits, except that any NaN equals any other."""
    if actual.is_complex():
        actual, expected = torch.view_as_real(actual), torch.view_as_real(expected)
    actual, expected = actual.cpu(), expected.cpu()
    if actual.is_floating_point():
        nan = expected.double().isnan()
        assert torch.equal(actual.double().isnan(), nan)
        word = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.itemsize]
        actual, expected = (x.view(word).masked_fill(nan, 0).view(x.dtype) for x in (actual, expected))
    assert_same_bits(actual, expected)


def shapes(max_rank=8, max_numel=6000):
    sizes = st.sampled_from([1, 2, 3, 2, 4, 5, 8, 16, 17, 0, 48, 130])
    return st.lists(sizes, max_size=max_rank).map(lambda shape: _shrunk(shape, max_numel))


def _shrunk(shape, max_numel):
    while math.prod(max(size, 1) for size in shape) > max_numel:
        shape[shape.index(max(shape))] //= 2
    return tuple(shape)


@st.composite
def placements(draw, shape, expand=False):
    """(strides, offset) of a view that is permuted, sliced, misaligned and, if allowed, expanded."""
    order = draw(st.just(range(len(shape))[::-1]) | st.permutations(range(len(shape))))
    strides, reach = [0] * len(shape), 1
    for dim in order:
        kind = draw(st.sampled_from(["dense", "dense", "dense", "padded", "stepped", *["expanded"] * expand]))
        if kind != "expanded":
            strides[dim] = reach * (2 if kind == "stepped" and reach < 1000 else 1)
            reach = strides[dim] * max(shape[dim], 1) + (
                draw(st.sampled_from([1, 16])) if kind == "padded" else 0
            )
    return tuple(strides), draw(st.sampled_from([16, 16, 17, 18, 20]))


def placed(shape, dtype, placement, fill=random_bits):
    strides, offset = placement
    size = offset + sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides, strict=True)) + 17
    return fill((size,), dtype).as_strided(shape, strides, offset)


def guard_bytes(shape, dtype):
    return torch.full((math.prod(shape) * dtype.itemsize,), GUARD, dtype=torch.uint8, device=DEVICE).view(
        dtype
    )


def storage_bytes(x):
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())


@contextlib.contextmanager
def only_writes(dst):
    """Fails if a byte of dst's storage that is not dst's own has changed."""
    before = storage_bytes(dst).clone()
    yield
    after, width = storage_bytes(dst).clone(), dst.itemsize
    for memory in (before, after):
        if dst.numel():
            memory.as_strided(
                (*dst.shape, width), (*(s * width for s in dst.stride()), 1), dst.storage_offset() * width
            ).zero_()
    assert torch.equal(before, after)


@contextlib.contextmanager
def unchanged(*tensors):
    before = [storage_bytes(x).clone() for x in tensors]
    yield
    assert all(torch.equal(storage_bytes(x), old) for x, old in zip(tensors, before, strict=True))


def far_apart(dtype=torch.int8):
    """[3, 16] with its rows 2**30 elements apart, so that the last lies past 2**31."""
    x = torch.empty(2**31 + 16, dtype=dtype, device=DEVICE).as_strided((3, 16), (2**30, 1))
    return x.copy_(torch.arange(48).view(3, 16))


def mostly_slow(values, quick=1):
    """Parameters of which `make test` runs the first few."""
    return [pytest.param(value, marks=[pytest.mark.slow] * (i >= quick)) for i, value in enumerate(values)]


def probe(start, count, batch=1, dim=16):
    """Keys of 0 and values equal to the position: queries of 0 then give the mean position that they see."""
    values = torch.arange(start, start + count, dtype=torch.float32, device=DEVICE).view(1, 1, count, 1)
    return torch.zeros(batch, 1, count, dim, device=DEVICE), values.expand(batch, 1, count, dim)


def in_8_bits(x, dtype):
    """What a cache of that type holds of `x`, in fp32."""
    limit = 448 if dtype == FP8 else 127
    scale = (x.float().abs().amax(-1, keepdim=True) * (1 / limit)).clamp(min=2**-64)
    scaled = (x * scale.reciprocal()).clamp(-limit, limit)
    return (scaled if dtype == FP8 else scaled.round()).to(dtype).float() * scale


def in_4_bits(x, axis):
    """What a cache holds of a page, [..., 32, head_dim], with scales along `axis`: 2 or, for values, 3."""
    low, high = x.float().aminmax(dim=axis, keepdim=True)
    mantissa, exponent = torch.frexp((high - low) * (1 / 15))
    unit = max(torch.finfo(x.dtype).eps, 2**-19) / 2
    scale = torch.ldexp((mantissa / unit).floor() * unit, exponent).to(x.dtype).float()
    codes = ((x - low) * scale.reciprocal()).nan_to_num(0).clamp(0, 15).round()
    return (codes * scale + low).to(x.dtype)


def as_stored(k, v, dtype):
    """What a cache holds of keys and values from position 0 on."""
    if dtype not in EIGHT_BITS:
        return [x.to(dtype or x.dtype) for x in (k, v)]
    centers = k[:, :, ::32].bfloat16().float().repeat_interleave(32, 2)[:, :, : k.shape[2]]
    nearer = (k - centers).norm(dim=3, keepdim=True) < k.float().norm(dim=3, keepdim=True)
    keys = torch.where(nearer, centers + in_8_bits(k - centers, dtype), in_8_bits(k, dtype))
    return [keys, in_8_bits(v, dtype)]


def random_keys(*shape, dtype=torch.float32):
    """[batch, heads, tokens, head_dim]. About half are nearer to another than to 0, so centers count."""
    shared = torch.linspace(-2, 2, shape[3]) * (torch.rand(*shape[:3], 1) < 0.75)
    return (torch.randn(shape) + shared).to(DEVICE, dtype)


def fragmented_gpu(monkeypatch, module, *, free, idle, returnable):
    """`module` then finds a GPU on which torch can give back only the `returnable` of its `idle` bytes."""
    gpu = types.SimpleNamespace(free=free, idle=idle, emptied=0)
    cuda = types.SimpleNamespace(
        mem_get_info=lambda _: (gpu.free, 0),
        memory_reserved=lambda _: gpu.idle,
        memory_allocated=lambda _: 0,
    )

    def empty_cache():
        vars(gpu).update(free=free + returnable, idle=idle - returnable, emptied=gpu.emptied + 1)

    def free_bytes(_, *wanted):
        return driver_memory.free_bytes(torch.device("cuda"), *wanted)

    monkeypatch.setattr(torch.cuda, "empty_cache", empty_cache)
    monkeypatch.setattr(driver_memory, "torch", types.SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(driver_memory, "is_low", lambda _: False)
    monkeypatch.setattr(module, "free_bytes", free_bytes)
    return gpu
