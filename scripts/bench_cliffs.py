"""Ordinary neighbours of the other benchmarks' shapes, where a kernel is apt to fall off its limit.

Widths that are not a power of two, batches that just overfill the GPU, prefill at wide heads, in 8 bits and
in fp32, and a concat of many small inputs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from bench_sweep import KINDS, Shape
from lib.harness import GPU, Row, bars, chosen, copy_ceiling, parser, randn, report, wall_times

import kvops

BF16, FP32, FP8, INT8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.int8
COPIED_BYTES = 128 << 20
DECODE = [(20, 3000, 32, 8, 64), (17, 3000, 32, 8, 128), (5, 4000, 32, 32, 96), (24, 4096, 14, 2, 64)]
PREFILL = [
    *(Shape(2, 4096, 16, 8, dim, BF16) for dim in (128, 192, 256)),
    *(Shape(2, 4096, 16, 8, 128, dtype) for dtype in (FP8, INT8)),
    *(Shape(1, 2048, 16, 16, dim, FP32) for dim in (128, 256)),
]
COPIES, ATTENTION, CONCAT = "copies, microseconds", "attention, microseconds", "concat, host's microseconds"


def time_copy(width: int, name: str) -> Row:
    shape = Shape(7, COPIED_BYTES // (7 * 6 * width * BF16.itemsize), 6, 6, width, BF16)
    return KINDS["copy BTHD to BHTD"](name, shape)


def time_attention(kind: str, shape: Shape, name: str) -> Row:
    return KINDS[kind](name, shape)


def time_concat(count: int, name: str) -> Row:
    tensors = [randn(1, 8, 1, 128) for _ in range(count)]
    peers = {"kvops": partial(kvops.concat, tensors, 2), "torch": partial(torch.cat, tensors, 2)}
    assert torch.equal(peers["kvops"](), peers["torch"]())
    return {"case": name} | wall_times(peers, calls=20 if GPU else 1)


def all_cases() -> dict[str, tuple[str, Callable[[str], Row]]]:
    """Each with its table."""
    cases: dict[str, Any] = {
        f"width {width}": (COPIES, partial(time_copy, width)) for width in range(40, 257, 8)
    }
    shapes = [("decode", Shape(*sizes, BF16)) for sizes in DECODE] + [("prefill", shape) for shape in PREFILL]
    for phase, shape in shapes:
        batch, tokens, q_heads, kv_heads, dim, dtype = shape
        for kind in (f"{phase} on KVCache", f"{phase} on PagedCache"):
            name = f"{kind}, {batch} x {tokens}, {q_heads}/{kv_heads} x {dim}, {dtype}".replace("torch.", "")
            cases[name] = ATTENTION, partial(time_attention, kind, shape)
    return cases | {f"concat of {count}": (CONCAT, partial(time_concat, count)) for count in (8, 32, 512)}


def main() -> None:
    args = parser(__doc__).parse_args()
    ceiling = copy_ceiling()
    tables: dict[str, list[Row]] = {COPIES: [], ATTENTION: [], CONCAT: []}
    for name, (table, measure) in chosen(all_cases(), args.filter):
        row = measure(name)
        if table == COPIES:
            row["% of ceiling"] = 100 * 2 * COPIED_BYTES / row["kvops"] / 1e6 / ceiling
        tables[table].append(row | {"x torch's time": row["kvops"] / row["torch"]})

    def plot(figure: Any) -> None:
        rows = [row for each in tables.values() for row in each]
        bars(figure, rows, ["kvops"], "x the time of torch's best", lambda row, peer: row["x torch's time"])

    report(args, tables, plot, {"ceiling, TB/s": ceiling})


if __name__ == "__main__":
    main()
