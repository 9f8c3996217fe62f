"""A decoder layer's four products on Qwen3's shapes, by kvops' kernel and by torch, in microseconds.

torch runs them as the model does: a cuBLAS call for each layer. "Chosen" is how many of the four kvops' rule
gives to its own kernel. The floor reads the weights at 3.0 TB/s, or multiplies at 750 TFLOP/s.
"""

from functools import partial
from typing import Any

import torch
from lib.harness import GPU, Row, bars, chosen, device_time, parser, randn, report, rotation
from lib.workloads import BYTES_PER_SECOND, FLOPS
from torch.nn import functional

from kvops.ops import linear
from kvops.ops.linear import Linear, Types
from kvops.ops.linear_tiles import beats_cublas

TYPES = Types(torch.bfloat16, torch.bfloat16)
WIDTHS = {"0.6B": (1024, 2048, 1024, 3072), "8B": (4096, 4096, 1024, 12288)}  # hidden, queries, keys, MLP
TOKENS = (1, 16, 64, 128, 256, 2048)


def by_kvops(inputs: list[torch.Tensor], groups: list[list[Linear]]) -> list[torch.Tensor]:
    """The parts are left for the next norm to add."""
    qkv, (o,), (gate, up), (down,) = groups
    return [
        linear.project(inputs[0], qkv, TYPES)[-1][None],
        linear.project_in_parts(inputs[1], o, TYPES),
        linear.project_gated(inputs[2], gate, up, TYPES, False)[None],
        linear.project_in_parts(inputs[3], down, TYPES),
    ]


def by_torch(inputs: list[torch.Tensor], groups: list[list[Any]]) -> list[torch.Tensor]:
    qkv, (o,), (gate, up), (down,) = (
        [functional.linear(x, layer.weight) for layer in group]
        for x, group in zip(inputs, groups, strict=True)
    )
    return [qkv[-1], o, functional.silu(gate) * up, down]


def measure(name: str, widths: tuple[int, ...], tokens: int) -> Row:
    hidden, queries, keys, mlp = widths if GPU else (32, 32, 16, 64)
    shapes = [(hidden, [queries, keys, keys]), (queries, [hidden]), (hidden, [mlp, mlp]), (mlp, [hidden])]
    weights, inputs = [k * sum(outputs) for k, outputs in shapes], [randn(tokens, k) for k, _ in shapes]
    layers = rotation(
        lambda: [[Linear(randn(n, k) / k**0.5) for n in outputs] for k, outputs in shapes], 2 * sum(weights)
    )
    for parts, expected in zip(by_kvops(inputs, layers[0]), by_torch(inputs, layers[0]), strict=True):
        assert (parts.sum(0) - expected).norm() < 0.01 * expected.norm(), f"kvops is wrong on {name}"
    peers = {"kvops": by_kvops, "torch": by_torch}
    return {
        "case": name,
        "floor": 2e6 * sum(weights) * max(1 / BYTES_PER_SECOND, tokens / FLOPS),
        **{peer: device_time(partial(call, inputs), [[x] for x in layers]) for peer, call in peers.items()},
        "chosen": sum(beats_cublas(tokens, [k * n for n in each], converted=False) for k, each in shapes),
    }


def main() -> None:
    args = parser(__doc__).parse_args()
    cases = {f"{name} x {tokens}": (widths, tokens) for name, widths in WIDTHS.items() for tokens in TOKENS}
    rows = [measure(name, *case) for name, case in chosen(cases, args.filter)]

    def plot(figure: Any) -> None:
        bars(figure, rows, ["kvops", "torch"], "x the floor", lambda row, peer: row[peer] / row["floor"])

    report(args, {"a layer's products, microseconds": rows}, plot)


if __name__ == "__main__":
    main()
