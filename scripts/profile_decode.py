"""Where the GPU's time goes in a step of kvops.hf.generate, on bench_decode's models. It needs a GPU."""

from functools import partial
from typing import Any

from bench_decode import Case, all_cases, make_call
from lib.harness import GPU, Row, bars, chosen, parser, report
from lib.profiling import FUSED_LAYERS, MATRIX_PRODUCTS, Kernel, divide, first_match, kernels_of

PARTS = {
    "matrix products": MATRIX_PRODUCTS,
    "append": "^append$",
    "attend": "^attend$",
    "merge": "^merge$",
    "fused layers": FUSED_LAYERS,
    "other kernels": "",
}
LOOP = "between replays"
NEW_TOKENS = 12


def part_of(kernel: Kernel) -> str:
    return LOOP if kernel.replay is None else first_match(PARTS, kernel)


def measure(name: str, case: Case) -> Row:
    generate = partial(make_call(case), max_new_tokens=NEW_TOKENS)
    generate()
    kernels = kernels_of(generate)

    # From the end of the second replay, by when the loop runs ahead, to the end of the last.
    ends = sorted({x.replay: i for i, x in enumerate(kernels) if x.replay is not None}.values())[1:]
    seconds = divide(kernels[ends[0] : ends[-1] + 1], part_of, idle=LOOP)
    parts = {part: seconds[part] * 1000 / (len(ends) - 1) for part in (*PARTS, LOOP)}
    return {"case": name, **parts, "step": sum(parts.values())}


def main() -> None:
    args = parser(__doc__).parse_args()
    if not GPU:
        raise SystemExit("There is no GPU to profile.")
    ours = {name: case for name, case in all_cases().items() if "kvops" in case.method and not case.padded}
    rows = [measure(name, case) for name, case in chosen(ours, args.filter)]

    def plot(figure: Any) -> None:
        bars(figure, rows, [*PARTS, LOOP], "ms a step", lambda row, part: row[part])

    report(args, {"ms a step": rows}, plot)


if __name__ == "__main__":
    main()
