"""What the benchmarks share: their options, their timers and their reports."""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

import kvops
from kvops import codec

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
COLD_BYTES = 200 << 20  # four times an H100's L2
REPLAYS = 11
HOST_CYCLES = 2_000_000  # of the GPU's clock: more than the host takes to queue any one call

Row = dict[str, Any]  # "case", then one entry for each column
T = TypeVar("T")
console = Console(markup=False, highlight=False)


def parser(description: str | None, *, reports: bool = True) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument(
        "--filter", default="", type=_pattern, metavar="REGEX", help="run only the cases that match"
    )
    if reports:
        options.add_argument("--json", type=_output_path, metavar="FILE", help="also write the figures there")
        options.add_argument(
            "--plot", type=_output_path, metavar="FILE", help="also draw them there (.png, .svg, .pdf)"
        )
    return options


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"not a regular expression: {error}") from None


def _output_path(text: str) -> Path:
    if not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder of {text} does not exist")
    return Path(text)


def chosen(cases: Mapping[str, T], pattern: re.Pattern[str]) -> Iterable[tuple[str, T]]:
    """The matching cases, behind a progress bar."""
    matching = [(name, case) for name, case in cases.items() if pattern.search(name)]
    if not matching:
        raise SystemExit("No case matches the filter. The cases are:\n  " + "\n  ".join(cases))
    # Refreshing from a thread would disturb the host timings.
    return track(matching, "Running", auto_refresh=False, transient=True, console=Console(stderr=True))


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def token_bytes(heads: int, dim: int, dtype: torch.dtype) -> float:
    """Of a token's keys and values in a kvops cache, with their scales and their share of a center."""
    beside = 2 * torch.float32.itemsize + dim * codec.CENTER_DTYPE.itemsize / codec.CENTER_RUN
    return heads * (2 * dim * dtype.itemsize + beside * (dtype in codec.LARGEST))


def synchronize() -> None:
    if GPU:
        torch.cuda.synchronize()


def rotation(make: Callable[[], T], nbytes: int) -> list[T]:
    """Enough sets of inputs that each has left L2 before its turn comes again."""
    return [make() for _ in range(max(COLD_BYTES // nbytes, 4) if GPU else 1)]


def device_time(call: Callable[..., Any], input_sets: Sequence[Sequence[Any]]) -> float:
    """Microseconds for a call: the median over replays of a CUDA graph that calls once on each set."""
    call(*input_sets[0])
    if not GPU:
        return wall_times({"": lambda: call(*input_sets[0])}, calls=1)[""]
    graph, stream, times = torch.cuda.CUDAGraph(), torch.cuda.Stream(), []
    synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        results = [call(*inputs) for inputs in input_sets]  # kept, so that results rotate too
        graph.capture_end()
    for _ in range(REPLAYS + 1):  # queued back to back, so that the host's part is never timed
        start = _event()
        graph.replay()
        times.append((start, _event()))
    synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in times[1:]) * 1000 / len(results)


def eager_device_time(call: Callable[..., Any], input_sets: Sequence[Sequence[Any]]) -> float:
    """`device_time` for a call that runs other kernels in a graph. A busy GPU hides the host's part."""
    if not GPU:
        return device_time(call, input_sets)
    times = []
    for _ in range(REPLAYS // 2 + 1):
        synchronize()
        torch.cuda._sleep(HOST_CYCLES * len(input_sets))
        start = _event()
        results = [call(*inputs) for inputs in input_sets]
        times.append((start, _event()))
    synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in times[1:]) * 1000 / len(results)


def _event() -> Any:
    return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))


def wall_times(
    peers: Mapping[str, Callable[[], Any]],
    calls: int,
    *,
    rounds: int = 41,
    between: Callable[[], Any] = lambda: None,
) -> dict[str, float]:
    """Median microseconds for a call, with the device drained after each run of `calls`. Peers take turns."""
    times: dict[str, list[float]] = {name: [] for name in peers}
    for _ in range(rounds if GPU else 2):
        for name, call in peers.items():
            synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            synchronize()
            times[name].append((time.perf_counter() - start) * 1e6 / calls)
        between()
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def copy_ceiling() -> float:
    """TB/s, reads plus writes, of a plain device copy of 128 MiB."""
    nbytes = 128 << 20 if GPU else 1 << 20
    pairs = rotation(lambda: (randn(nbytes // 2), randn(nbytes // 2)), nbytes)
    return 2 * nbytes / device_time(torch.Tensor.copy_, pairs) / 1e6


def report(
    args: argparse.Namespace,
    tables: Mapping[str, list[Row]],
    plot: Callable[[Figure], None],
    facts: Mapping[str, Any] | None = None,
    *,
    timed: bool = True,
) -> None:
    setting = {
        "device": torch.cuda.get_device_name() if GPU else "CPU",
        "back end": kvops.backend(DEVICE),
        **{name: importlib.metadata.version(name) for name in ("torch", "transformers", *["triton"] * GPU)},
        **(facts or {}),
    }
    for title, rows in tables.items():
        if rows:
            columns = list(dict.fromkeys(column for row in rows for column in row))
            table = Table(*columns, title=title, box=box.SIMPLE_HEAD)
            for column in table.columns[1:]:
                column.justify = "right"
            for row in rows:
                table.add_row(*(_cell(row.get(column, "")) for column in columns))
            console.print(table)
    console.print(", ".join(f"{name}: {_cell(value)}" for name, value in setting.items()))
    if timed and not GPU:
        console.print("There is no GPU, so the cases ran small and these figures mean nothing.")
    if args.json:
        args.json.write_text(json.dumps({"setting": setting, "tables": tables}, indent=1))
    if args.plot:
        figure = Figure(layout="constrained", dpi=120)
        plot(figure)
        figure.savefig(args.plot)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 1000 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
    return str(value)


def bars(
    figure: Figure, rows: list[Row], peers: Sequence[str], label: str, height: Callable[[Row, str], float]
) -> Any:
    """A group of horizontal bars for each row. Returns the axes."""
    peers = [peer for peer in peers if any(peer in row for row in rows)]
    figure.set_size_inches(8, 1.4 + 0.15 * (len(peers) + 0.8) * len(rows))
    axes, thickness = figure.subplots(), 0.8 / max(len(peers), 1)
    for i, peer in enumerate(peers):
        present = [
            (y + (i + 0.5) * thickness - 0.4, height(row, peer)) for y, row in enumerate(rows) if peer in row
        ]
        drawn = axes.barh(
            [y for y, _ in present], [width for _, width in present], height=thickness, label=peer
        )
        axes.bar_label(drawn, [_cell(width) for _, width in present], padding=2, fontsize=7)
    axes.set_yticks(range(len(rows)), [row["case"] for row in rows])
    axes.set(xlabel=label, ylim=(max(len(rows), 1) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return axes
