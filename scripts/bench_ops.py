"""Copies and sums beside eager torch, torch.compile and a measured copy ceiling."""

import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from lib.harness import (
    DEVICE,
    GPU,
    Row,
    bars,
    chosen,
    copy_ceiling,
    device_time,
    parser,
    randn,
    report,
    rotation,
)

import kvops

FP8 = torch.float8_e4m3fn
# X's size, and its tokens.
SIZES = {"128 MiB": 8192, "16 MiB": 1024, "1 MiB": 64, "64 KiB": 4} if GPU else {"64 KiB": 4}

# (shape, dims, dtype): odd sizes, and from 2 to 10**7 outputs.
SUM_SWEEP = [
    ((2, 50000001), 1, "bfloat16"),
    ((33554432, 2), 0, "bfloat16"),
    ((10000000, 3), 1, "float32"),
    ((10000000, 3), 0, "float32"),
    ((3, 10000000), 0, "float32"),
    ((10000000, 4), 1, "float16"),
    ((5000000, 7), 1, "bfloat16"),
    ((2000000, 17), 1, "bfloat16"),
    ((1000000, 33), 1, "float32"),
    ((500000, 100), 1, "float16"),
    ((500000, 100), 0, "float16"),
    ((4097, 8191), 0, "bfloat16"),
    ((4097, 8191), 1, "bfloat16"),
    ((4097, 8191), 0, "float32"),
    ((8192, 8192), 0, "float32"),
    ((8192, 8192), 1, "float32"),
    ((4096, 4096), 0, "float64"),
    ((4096, 4096), 1, "float64"),
    ((8192, 8192), 1, "int8"),
    ((8192, 8192), 0, "uint8"),
    ((8191, 8191), 1, "bool"),
    ((4096, 4096), 0, "int32"),
    ((4096, 2049), 1, "int64"),
    ((64, 256, 56, 56), (0, 2, 3), "float16"),
    ((32, 129, 65, 63), (1, 3), "bfloat16"),
    ((127, 255, 511), 1, "float32"),
    ((1000, 1000, 5), 1, "float32"),
    ((8, 32, 1, 131072), (1, 2), "float32"),
    ((512, 512), 0, "float32"),
    ((512, 512), 1, "float32"),
    ((2, 262144), 1, "bfloat16"),
    ((1025, 1023), 0, "bfloat16"),
    ((131072, 4), 0, "float16"),
    ((16, 257, 129), 1, "bfloat16"),
    ((100, 30000), 1, "float32"),
]


class Case(NamedTuple):
    make: Callable[[], tuple[torch.Tensor, ...]]
    ours: Callable[..., torch.Tensor]
    theirs: Callable[..., torch.Tensor]
    table: str
    writes_first: bool = False  # whether the first input is the destination


def copy_case(make_src: Callable[[], torch.Tensor], dtype: torch.dtype = torch.bfloat16) -> Case:
    def make() -> tuple[torch.Tensor, ...]:
        src = make_src()
        return src.new_empty(src.shape, dtype=dtype), src

    return Case(make, kvops.copy, lambda dst, src: dst.copy_(src), "copies", writes_first=True)


def concat_case(make: Callable[[], tuple[torch.Tensor, ...]], dim: int) -> Case:
    return Case(make, lambda *xs: kvops.concat(xs, dim), lambda *xs: torch.cat(xs, dim), "copies")


def sum_case(make: Callable[[], torch.Tensor], dim: Any, table: str = "sums") -> Case:
    return Case(lambda: (make(),), lambda x: kvops.sum(x, dim), lambda x: x.sum(dim), table)


def cases_at(tokens: int) -> dict[str, Case]:
    def x(tokens: int = tokens, dim: int = 128) -> torch.Tensor:
        return randn(8, 8, tokens, dim)

    def token_major() -> torch.Tensor:
        return randn(8, tokens, 8, 128).transpose(1, 2)

    return {
        "X into a cache twice as long": Case(
            lambda: (x(2 * tokens), x()),
            lambda cache, new: kvops.slice_set(cache, new, 2, 0)[:, :, :tokens],
            lambda cache, new: cache[:, :, :tokens].copy_(new),
            "copies",
            writes_first=True,
        ),
        "BTHD to BHTD": copy_case(token_major),
        "transpose the last two axes": copy_case(lambda: x().mT),
        "BTHD to BHTD, to fp8": copy_case(token_major, FP8),
        "concat: X and one token": concat_case(lambda: (x(), x(1)), 2),
        "concat: two strided halves": concat_case(lambda: x().chunk(2, 2)[::-1], 2),
        "concat: last axis, 128 + 64": concat_case(lambda: (x(), x(dim=64)), 3),
        "interleave": Case(
            lambda: (x(), x()), kvops.interleave, lambda a, b: torch.stack((a, b), -1), "copies"
        ),
        "repeat_kv, 4 times": Case(
            lambda: (x(),), lambda x: kvops.repeat_kv(x, 4), lambda x: x.repeat_interleave(4, 1), "copies"
        ),
        "sum: all": sum_case(x, None),
        "sum: head_dim": sum_case(x, 3),
        "sum: tokens": sum_case(x, 2),
        "sum: groups of 4": sum_case(lambda: randn(8, 8, 4, tokens, 128), 2),
        "sum: all of a strided view": sum_case(lambda: x(2 * tokens)[:, :, :tokens], None),
    }


def sweep_case(shape: tuple[int, ...], dims: Any, dtype: torch.dtype) -> Case:
    shape = shape if GPU else tuple(min(size, 9) for size in shape)
    if dtype.is_floating_point:
        return sum_case(lambda: randn(*shape, dtype=dtype), dims, "sweep")
    return sum_case(
        lambda: torch.randint(2 if dtype == torch.bool else 100, shape, dtype=dtype, device=DEVICE),
        dims,
        "sweep",
    )


def all_cases() -> dict[str, Case]:
    cases = {
        f"{name}, {size}": case for size, tokens in SIZES.items() for name, case in cases_at(tokens).items()
    }
    for shape, dims, dtype in SUM_SWEEP:
        cases[f"sweep: {dtype} {list(shape)} over {dims}"] = sweep_case(shape, dims, getattr(torch, dtype))
    return cases


def check(case: Case, call: Callable[..., torch.Tensor], inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
    exact = case.theirs(inputs[0].double()) if case.table != "copies" else case.theirs(*inputs).float()
    if case.writes_first:
        inputs[0].view(torch.uint8).fill_(0xFF)
    result = call(*inputs)
    rounding = torch.finfo(result.dtype).eps if result.is_floating_point() and case.table != "copies" else 0
    # A peer's fp32 accumulator errs by more than the result's last rounding.
    torch.testing.assert_close(
        result.to(exact.dtype), exact, rtol=0, atol=(rounding and rounding + 1e-5) * exact.abs().max().item()
    )
    return result


def measure(name: str, case: Case, ceiling: float) -> Row:
    peers = {"kvops": case.ours, "torch": case.theirs}
    if GPU and case.table != "sweep":
        torch.compiler.reset()
        peers["torch.compile"] = torch.compile(case.theirs, dynamic=False)
    inputs = case.make()
    results = [check(case, call, inputs) for call in peers.values()]
    nbytes = results[0].nbytes + sum(x.nbytes for x in inputs[case.writes_first :])
    row: Row = {"case": name, "MiB": nbytes / 2**20}
    sets = rotation(case.make, nbytes)
    row |= {peer: device_time(call, sets) for peer, call in peers.items()}
    row["% of ceiling"] = 100 * nbytes / row["kvops"] / 1e6 / ceiling
    row["x torch"] = row["torch"] / row["kvops"]
    if GPU and case.table != "copies":
        torch.cuda.reset_peak_memory_stats()
        results.append(case.ours(*inputs))
        row["scratch %"] = (
            100 * (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / inputs[0].nbytes
        )
    return row


def main() -> None:
    args = parser(__doc__).parse_args()
    ceiling = copy_ceiling()
    rows: dict[str, list[Row]] = {"copies": [], "sums": [], "sweep": []}
    for name, case in chosen(all_cases(), args.filter):
        rows[case.table].append(measure(name, case, ceiling))
        if GPU:
            torch.cuda.empty_cache()

    largest = {
        kind: [row for row in rows[kind] if row["case"].endswith(next(iter(SIZES)))]
        for kind in ("copies", "sums")
    }
    means = {
        f"{kind}, geometric mean x torch": statistics.geometric_mean(row["x torch"] for row in each)
        for kind, each in largest.items()
        if each
    }

    def plot(figure: Any) -> None:
        shown = largest["copies"] + largest["sums"] or [row for each in rows.values() for row in each]
        axes = bars(
            figure,
            shown,
            ["kvops", "torch.compile", "torch"],
            "TB/s, reads plus writes (dashed: a plain copy)",
            lambda row, peer: row["MiB"] * 2**20 / row[peer] / 1e6,
        )
        axes.axvline(ceiling, color="black", linestyle="--", linewidth=0.8)

    report(
        args,
        {f"{kind}, microseconds": each for kind, each in rows.items()},
        plot,
        {"copy ceiling, TB/s": ceiling, **means},
    )


if __name__ == "__main__":
    main()
