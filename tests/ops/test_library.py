"""The operations under autograd, torch.compile and CUDA graphs."""

import pytest
import torch
from torch.autograd import forward_ad

import kvops
from tests.helpers import DEVICE, randn, unchanged

F64 = torch.float64

DIFFERENTIABLE = {
    "concat": lambda a, b: kvops.concat([a, a.new_empty(0), b[:, :, :1]], -2),
    "repeat_kv": lambda a, b: kvops.repeat_kv(a.mT, 3) * b[:, :1].mT,
    "interleave": kvops.interleave,
    "interleave to complex": lambda a, b: kvops.interleave(a, b, dtype=torch.complex128),
    "sum": lambda a, b: kvops.sum(a * b, (1, -1)) + kvops.sum(b) + kvops.sum(a, 2, True)[0, 0, 0, 0],
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients(on_kernels, name):
    inputs = [randn(1, 2, 2, 3, dtype=F64).requires_grad_() for _ in range(2)]
    assert torch.autograd.gradcheck(DIFFERENTIABLE[name], inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(DIFFERENTIABLE[name], inputs, fast_mode=True)


def test_the_backward_of_repeat_kv_is_the_sum_kernel(launches):
    x, grad = randn(2, 2, 3, 8).requires_grad_(), randn(2, 8, 3, 8)
    kvops.repeat_kv(x, 4).backward(grad)
    assert launches == ["strided_copy", "strided_sum"]
    assert torch.equal(x.grad, grad.double().view(2, 2, 4, 3, 8).sum(2).float())


def test_gradients_come_back_in_each_inputs_dtype():
    a, b = randn(3, dtype=torch.half).requires_grad_(), randn(2, dtype=torch.complex64).requires_grad_()
    for ours, theirs in zip(
        *(torch.autograd.grad(cat([a, b]).abs().sum(), (a, b)) for cat in (kvops.concat, torch.cat)),
        strict=True,
    ):
        assert torch.equal(ours, theirs)


WRITES = {
    "copy": lambda dst, x: kvops.copy(dst, x[:1]),
    "slice_set": lambda dst, x: kvops.slice_set(dst, x[:, :, 1:], 2, 1),
    "copy2d": lambda dst, x: kvops.copy2d(
        dst, x, 3, 2, dst_stride=x.shape[3], src_stride=3, dst_offset=x.shape[2], src_offset=1
    ),
    "concat": lambda dst, x: kvops.concat([x[:, :, 2:], x[:, :, :2]], 2, out=dst),
    "repeat_kv": lambda dst, x: kvops.repeat_kv(x[:, :2], 2, out=dst),
    "interleave": lambda dst, x: kvops.interleave(x[..., 0], x[..., 1], out=dst[..., 1:3]),
    "sum": lambda dst, x: kvops.sum(x, 2, out=dst[:, :, 1]),
    "sum with beta": lambda dst, x: kvops.sum(x, 1, out=dst[:, 2], beta=0.5),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("tracked", [0, 1])
def test_a_write_refuses_to_lose_a_gradient(name, tracked):
    tensors = [randn(2, 4, 5, 6), randn(2, 4, 5, 6)]
    tensors[tracked].requires_grad_()
    with unchanged(tensors[0]), pytest.raises(RuntimeError, match="requires a gradient"):
        WRITES[name](*tensors)
    with torch.no_grad():
        WRITES[name](*tensors)


def test_a_forward_mode_tangent_is_refused():
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="tangent"):
        kvops.sum(forward_ad.make_dual(randn(3), randn(3)))


@pytest.mark.parametrize(
    "name, make_args",
    [
        ("convert", lambda x: (x.detach().mT, torch.half)),
        ("read_block", lambda x: (x.detach(), 2, 3, 4, 1)),
        ("concat", lambda x: ([x, x[:, :1]], 1, F64)),
        ("repeat_kv", lambda x: (x, 2)),
        ("interleave", lambda x: (x, x.detach().flip(0).requires_grad_(), None)),
        ("sum", lambda x: (x, [1], False, torch.float32)),
        ("sum_add", lambda x: (x.detach(), [0, 1, 2], False, randn(16), 0.5)),
        ("attention", lambda x: (*[x.detach()] * 3, None, None, None, 2, None, None, True, True)),
        ("merge_attention", lambda x: (list(x.detach()), list(x.detach()[..., 0]))),
    ],
)
def test_opcheck(name, make_args):
    report = torch.library.opcheck(
        getattr(torch.ops.kvops, name), make_args(randn(2, 2, 3, 16).requires_grad_())
    )
    assert set(report.values()) == {"SUCCESS"}


def write_everywhere(buffer, view, x):
    for i, write in enumerate(WRITES.values()):
        write(buffer[i + 1], x)
    kvops.slice_set(view, x[:, :, :2], 2, 1)
    return buffer[2] + view


@pytest.mark.slow
def test_compiled_writes_into_views_land_where_eager_puts_them(launches):
    compiled = torch.compile(write_everywhere, fullgraph=True, dynamic=True)
    for tokens, dim in ((5, 7), (9, 11)):
        x, results = randn(2, 4, tokens, dim), []
        buffers = randn(2, 10, *x.shape)
        for function in (write_everywhere, compiled):
            launches.clear()
            first, second = buffers[0].clone(), buffers[1].clone()
            results.append((function(first, second[3], x), first, second))
            assert len(launches) > len(WRITES)
        assert all(torch.equal(a, b) for a, b in zip(*results, strict=True))


def everything(a, b):
    joined = kvops.repeat_kv(kvops.concat([a, b], 2), 2)
    return kvops.sum(kvops.interleave(joined, joined), (2, 4)), kvops.attention(
        b.detach(), a.detach(), a.detach(), window=3
    )


@pytest.mark.slow
def test_one_compiled_graph_serves_all_shapes_and_their_gradients(on_kernels):
    compiled = torch.compile(everything, fullgraph=True, dynamic=True)
    for tokens, stance in ((5, "default"), (9, "fail_on_recompile")):
        inputs = [randn(2, 3, n, 16).requires_grad_() for n in (tokens, tokens - 1)]
        with torch.compiler.set_stance(stance):
            results = [function(*inputs) for function in (everything, compiled)]
        grads = [torch.autograd.grad(total.square().sum(), inputs) for total, _ in results]
        torch.testing.assert_close(*results, rtol=0, atol=0)
        torch.testing.assert_close(*grads, rtol=0, atol=0)


@pytest.mark.gpu
def test_every_operation_replays_in_a_cuda_graph():
    x, buffer = randn(2, 4, 3000, 16), torch.zeros(10, 2, 4, 3000, 16, device=DEVICE)

    def run(buffer):
        return write_everywhere(buffer, buffer[9], x), *everything(x, x[:, :, :1])

    run(buffer.clone())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = run(buffer)
    x.normal_()
    expected = run(twin := buffer.clone())
    graph.replay()
    torch.testing.assert_close((*replayed, buffer), (*expected, twin), rtol=0, atol=0)
