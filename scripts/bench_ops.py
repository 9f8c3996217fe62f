"""Copies and sums beside eager torch, torch.compile and a measured copy ceiling."""

import statistics
from typing import Any

import torch
from lib.cli import BarChart, Row, make_parser, report, select_cases
from lib.harness import DEVICE, FP8, GPU, copy_ceiling, randn
from lib.op_cases import OpCase, concat_case, copy_case, repeat_case, sum_case, terabytes_a_second

import kvops

# The cases' input X is [8, 8, tokens, 128] in bf16. These are its sizes, largest first, and its tokens.
SIZES = {"128 MiB": 8192, "16 MiB": 1024, "1 MiB": 64, "64 KiB": 4} if GPU else {"64 KiB": 4}

# More sums, as (shape, dims, dtype): odd sizes, and from 2 to 10**7 outputs.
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


def cases_at(tokens: int) -> dict[str, OpCase]:
    """The copies and sums of an X with `tokens` tokens. BTHD is [batch, tokens, heads, head_dim]."""

    def x(tokens: int = tokens, dim: int = 128) -> torch.Tensor:
        return randn(8, 8, tokens, dim)

    def token_major() -> torch.Tensor:
        return randn(8, tokens, 8, 128).transpose(1, 2)

    return {
        "X into a cache twice as long": OpCase(
            lambda: (x(2 * tokens), x()),
            lambda cache, new: kvops.slice_set(cache, new, 2, 0)[:, :, :tokens],
            lambda cache, new: cache[:, :, :tokens].copy_(new),
            in_place=True,
        ),
        "BTHD to BHTD": copy_case(token_major),
        "transpose the last two axes": copy_case(lambda: x().mT),
        "BTHD to BHTD, to fp8": copy_case(token_major, FP8),
        "concat: X and one token": concat_case(lambda: (x(), x(1)), 2),
        "concat: two strided halves": concat_case(lambda: x().chunk(2, 2)[::-1], 2),
        "concat: last axis, 128 + 64": concat_case(lambda: (x(), x(dim=64)), 3),
        "interleave": OpCase(lambda: (x(), x()), kvops.interleave, lambda a, b: torch.stack((a, b), -1)),
        "repeat_kv, 4 times": repeat_case(x, 4),
        "sum: all": sum_case(x, None),
        "sum: head_dim": sum_case(x, 3),
        "sum: tokens": sum_case(x, 2),
        "sum: groups of 4": sum_case(lambda: randn(8, 8, 4, tokens, 128), 2),
        "sum: all of a strided view": sum_case(lambda: x(2 * tokens)[:, :, :tokens], None),
    }


def sweep_case(shape: tuple[int, ...], dims: Any, dtype: torch.dtype) -> OpCase:
    """The sum for a line of SUM_SWEEP."""
    shape = shape if GPU else tuple(min(size, 9) for size in shape)
    if dtype.is_floating_point:
        return sum_case(lambda: randn(*shape, dtype=dtype), dims)
    high = 2 if dtype == torch.bool else 100
    return sum_case(lambda: torch.randint(high, shape, dtype=dtype, device=DEVICE), dims)


def all_cases() -> dict[str, tuple[str, OpCase]]:
    """Each case by name, with the table that it is reported in."""
    cases = {}
    for size, tokens in SIZES.items():
        for name, case in cases_at(tokens).items():
            cases[f"{name}, {size}"] = "sums" if case.is_sum else "copies", case
    for shape, dims, dtype in SUM_SWEEP:
        case = sweep_case(shape, dims, getattr(torch, dtype))
        cases[f"sweep: {dtype} {list(shape)} over {dims}"] = "sweep", case
    return cases


def scratch_percent(case: OpCase) -> float:
    """The temporary device memory that kvops takes for a sum, as a percentage of the input's size."""
    (x,) = case.make_inputs()
    torch.cuda.reset_peak_memory_stats()
    _result = case.with_kvops(x)  # still allocated below, so that it does not count as scratch
    return 100 * (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / x.nbytes


def main() -> None:
    args = make_parser(__doc__).parse_args()
    ceiling = copy_ceiling()
    tables: dict[str, list[Row]] = {"copies": [], "sums": [], "sweep": []}
    for name, (table, case) in select_cases(all_cases(), args.filter):
        row: Row = {"case": name} | case.measure(with_compile=GPU and table != "sweep")
        row["% of ceiling"] = 100 * terabytes_a_second(row) / ceiling
        row["x torch"] = row["torch"] / row["kvops"]
        if GPU and case.is_sum:
            row["scratch %"] = scratch_percent(case)
        tables[table].append(row)
        torch.cuda.empty_cache()

    footer, charted = {"copy ceiling, TB/s": ceiling}, []
    for table, rows in tables.items():
        if largest := [row for row in rows if row["case"].endswith(next(iter(SIZES)))]:
            speedups = [row["x torch"] for row in largest]
            footer[f"{table}, geometric mean x torch"] = statistics.geometric_mean(speedups)
            charted += largest
    charted = charted or [row for rows in tables.values() for row in rows]
    peers, label = ["kvops", "torch.compile", "torch"], "TB/s, reads plus writes (dashed: a plain copy)"
    chart = BarChart(charted, peers, label, terabytes_a_second, dashed_line=ceiling)
    report(args, {f"{table}, microseconds": rows for table, rows in tables.items()}, chart, footer)


if __name__ == "__main__":
    main()
