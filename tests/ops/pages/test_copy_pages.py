import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvops
from tests.helpers import (
    DEVICE,
    FP8,
    assert_same_bits,
    bits,
    examples,
    only_writes,
    placed,
    placements,
    randn,
    random_bits,
    shapes,
    unchanged,
)


def ints(*values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def copied(dst, src, targets, sources):
    """The bytes that `dst` should hold afterwards."""
    expected = bits(dst).view(len(dst), -1)
    expected[targets] = bits(src).view(len(src), -1)[sources]
    return expected.flatten()


@settings(max_examples=examples(24))
@given(data=st.data(), count=st.integers(1, 4), on_device=st.booleans())
def test_layers_of_any_shapes_types_and_strides(every_backend, data, count, on_device):
    dsts, srcs = [], []
    for _ in range(data.draw(st.integers(1, 3))):
        page = data.draw(shapes(3, 600).filter(all))
        dtype = data.draw(st.sampled_from([torch.bfloat16, FP8, torch.float32, torch.complex128]))
        for side, shape in ((dsts, (5, *page)), (srcs, (3, *page))):
            side.append(placed(shape, dtype, data.draw(placements(shape, expand=side is srcs))))
    targets, sources = torch.randperm(5)[:count].tolist(), torch.randint(3, (count,)).tolist()
    expected = [copied(*pair, targets, sources) for pair in zip(dsts, srcs, strict=True)]
    numbers = (ints(*targets, dtype=torch.int32), ints(*sources)) if on_device else (targets, sources)
    with only_writes(dsts[0]), only_writes(dsts[-1]), unchanged(*srcs):
        kvops.copy_pages(dsts, srcs, *numbers)
    assert all(map(torch.equal, map(bits, dsts), expected))


def test_all_layers_move_in_one_launch_and_within_themselves(on_kernels, launches):
    layers = [random_bits((4, 16, heads, 8), torch.bfloat16) for heads in (2, 2, 3, 2)]
    expected = [copied(x, x, [3, 1], [0, 0]) for x in layers]
    kvops.copy_pages(layers, layers, [3, 1], torch.tensor([0, 0]))
    assert all(map(torch.equal, map(bits, layers), expected)) and launches == ["copy_pages"]


@pytest.mark.slow
def test_more_layers_and_kinds_than_a_launch_takes(on_kernels, launches):
    layers = [*randn(200, 2, 4), *(randn(2, width) for width in range(5, 15))]
    kvops.copy_pages(layers, layers, [1], [0])
    assert all(torch.equal(*x) for x in layers) and len(launches) == 3


def test_numbers_on_the_device_that_are_out_of_range_are_skipped(both_backends):
    guarded, src = randn(6, 8), randn(3, 8)
    expected = guarded.clone()
    expected[3] = src[1]
    kvops.copy_pages(guarded[1:-1], src, ints(-1, 4, 2**32, 2, 0, 1), ints(0, 0, 0, 1, 3, -1))
    assert torch.equal(guarded, expected)


def test_pages_past_2_to_the_31_bytes(both_backends):
    pool = torch.empty(2**21 + 2, 1024, dtype=torch.int8, device=DEVICE)
    pool[1] = random_bits((1024,), torch.int8)
    kvops.copy_pages(pool, pool, [2**21 + 1], [1])
    assert torch.equal(pool[-1], pool[1])


def test_nothing_to_copy(launches):
    with unchanged(pool := randn(3, 8)):
        kvops.copy_pages(pool, pool, [], [])
        kvops.copy_pages([], [], [0], [1])
        kvops.copy_pages(pool[:, :0], pool[:, :0], [0], [1])
    assert not launches


POOL, OTHER = randn(4, 8), randn(3, 8)


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ((POOL, OTHER, [4], [0]), IndexError, "dst_pages has the page 4: expected 0 to 3"),
        ((POOL, OTHER, [0], [-1]), IndexError, "src_pages has the page -1: expected 0 to 2"),
        ((POOL, OTHER, [0], [2**70]), IndexError, "src_pages has the page"),
        ((POOL, OTHER, [1, 1], [0, 2]), ValueError, "a page twice"),
        ((POOL, POOL, [1, 2], [2, 0]), ValueError, "page 2 is both read and written"),
        ((POOL[1:], POOL, [0], [2]), ValueError, r"dst\[0\] overlaps src\[0\]"),
        (([POOL, POOL], [OTHER, -OTHER], [0], [2]), ValueError, r"dst\[0\] overlaps dst\[1\]"),
        ((POOL[:1].expand(4, 8), OTHER, [0], [2]), ValueError, "overlap"),
        ((POOL, OTHER, [0], [0, 1]), ValueError, "dst_pages has 1 numbers and src_pages 2"),
        ((POOL, OTHER, [0.0], [0]), TypeError, "dst_pages"),
        ((POOL, OTHER, 0, 0), TypeError, "dst_pages is a int"),
        ((POOL, OTHER, ints(0)[None], [0]), ValueError, "dst_pages has shape"),
        (([POOL], [OTHER] * 2, [0], [0]), ValueError, "dst has 1 layers and src has 2"),
        ((POOL, OTHER.half(), [0], [0]), TypeError, r"src\[0\] has dtype"),
        ((POOL, OTHER[:, :7], [0], [0]), ValueError, r"src\[0\] has shape"),
        ((POOL[0, 0], OTHER[0, 0], [0], [0]), ValueError, "no axes"),
        ((POOL, [None], [0], [0]), TypeError, "src is a NoneType"),
        ((POOL, randn(3, 8).requires_grad_(), [0], [0]), RuntimeError, "requires a gradient"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(launches, arguments, error, message):
    with unchanged(POOL), pytest.raises(error, match=message):
        kvops.copy_pages(*arguments)
    assert not launches


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_copies_between_views_land_where_eager_puts_them(backend):
    def move(pool, targets, sources):
        kvops.copy_pages([pool[1], pool[2]], [pool[1], pool[0]], targets, sources)
        kvops.copy_pages(pool[0], pool[2], [1], [0])

    compiled = torch.compile(move, fullgraph=True, dynamic=True, backend=backend)
    for numbers in ((ints(3, -1), ints(0, 1)), (ints(4, 2, 1), ints(0, 0, 3))):
        move(expected := (pool := randn(3, 5, 7)).clone(), *numbers)
        compiled(pool, *numbers)
        assert torch.equal(pool, expected)


@pytest.mark.gpu
def test_to_and_from_pinned_memory(on_kernels):
    layers = [random_bits((9, 16, 8, dim), torch.bfloat16) for dim in (128, 72)]
    host = [torch.zeros(4, *x.shape[1:], dtype=x.dtype, pin_memory=True) for x in layers]
    kvops.copy_pages(host, layers, [3, 0], [5, 7])
    kvops.copy_pages(layers, host, ints(0, 1), ints(0, 3))
    torch.cuda.synchronize()
    for x, held in zip(layers, host, strict=True):
        assert_same_bits(x[:2], x[[7, 5]])
        assert_same_bits(held[3], x[5])
        assert not held[1:3].any()
    with pytest.raises(ValueError, match="pin_memory=True"):
        kvops.copy_pages(host[0].clone(), layers[0], [0], [0])


@pytest.mark.gpu
def test_a_graph_follows_numbers_on_the_device_and_refuses_others():
    pool, numbers = randn(4, 999), ints(-1, -1)
    kvops.copy_pages(pool, pool, numbers[:1], numbers[1:])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kvops.copy_pages(pool, pool, numbers[:1], numbers[1:])
        with pytest.raises(RuntimeError, match="pass tensors on the GPU"):
            kvops.copy_pages(pool, pool, [0], [1])
    numbers.copy_(ints(3, 1))
    graph.replay()
    assert torch.equal(pool[3], pool[1])
