"""A copy or a sum, as kvops and as torch compute it, and how the two are checked and timed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import kvops
from lib.harness import cold_inputs, device_time

MakeTensor = Callable[[], torch.Tensor]


class OpCase(NamedTuple):
    make_inputs: Callable[[], tuple[torch.Tensor, ...]]
    with_kvops: Callable[..., torch.Tensor]
    with_torch: Callable[..., torch.Tensor]
    is_sum: bool = False  # a sum may round, where a copy must be exact
    in_place: bool = False  # whether the first input is the destination

    def check(self, call: Callable[..., torch.Tensor], inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
        """Returns `call(*inputs)`, after comparing it with torch's result, which for a sum is in fp64."""
        exact = self.with_torch(inputs[0].double()) if self.is_sum else self.with_torch(*inputs).float()
        if self.in_place:  # torch has just written the right answer there
            inputs[0].view(torch.uint8).fill_(0xFF)
        result = call(*inputs)
        atol = 0.0
        if self.is_sum and result.is_floating_point():  # an fp32 accumulator errs beyond the last rounding
            atol = (torch.finfo(result.dtype).eps + 1e-5) * exact.abs().max().item()
        torch.testing.assert_close(result.to(exact.dtype), exact, rtol=0, atol=atol)
        return result

    def measure(self, *, with_compile: bool = False) -> dict[str, float]:
        """Checks each peer. Returns the MiB read and written, and each peer's microseconds with a cold L2."""
        peers = {"kvops": self.with_kvops, "torch": self.with_torch}
        if with_compile:
            torch.compiler.reset()
            peers["torch.compile"] = torch.compile(self.with_torch, dynamic=False)
        inputs = self.make_inputs()
        results = [self.check(call, inputs) for call in peers.values()]
        nbytes = results[0].nbytes + sum(x.nbytes for x in (inputs[1:] if self.in_place else inputs))
        input_sets = cold_inputs(self.make_inputs, nbytes)
        return {"MiB": nbytes / 2**20} | {peer: device_time(call, input_sets) for peer, call in peers.items()}


def terabytes_a_second(row: dict[str, Any], peer: str = "kvops") -> float:
    """A peer's bandwidth, from a row with the MiB that it read and wrote and its microseconds."""
    return row["MiB"] * 2**20 / row[peer] / 1e6


def copy_case(make_src: MakeTensor, dtype: torch.dtype = torch.bfloat16) -> OpCase:
    """A copy of a tensor in any layout into a contiguous one of `dtype`."""

    def make_inputs() -> tuple[torch.Tensor, ...]:
        src = make_src()
        return src.new_empty(src.shape, dtype=dtype), src

    return OpCase(make_inputs, kvops.copy, lambda dst, src: dst.copy_(src), in_place=True)


def concat_case(make_inputs: Callable[[], tuple[torch.Tensor, ...]], dim: int) -> OpCase:
    return OpCase(make_inputs, lambda *xs: kvops.concat(xs, dim), lambda *xs: torch.cat(xs, dim))


def repeat_case(make_x: MakeTensor, n: int) -> OpCase:
    """`repeat_kv` of [batch, kv_heads, tokens, head_dim], to `n` times the heads."""
    return OpCase(lambda: (make_x(),), lambda x: kvops.repeat_kv(x, n), lambda x: x.repeat_interleave(n, 1))


def sum_case(make_input: MakeTensor, dim: Any) -> OpCase:
    return OpCase(lambda: (make_input(),), lambda x: kvops.sum(x, dim), lambda x: x.sum(dim), is_sum=True)
