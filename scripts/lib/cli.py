"""The scripts' command line: common options, selecting cases, and reporting as tables, JSON and a chart."""

import argparse
import importlib.metadata
import json
import operator
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

import kvops
from lib.harness import DEVICE, GPU

Row = dict[str, Any]  # one line of a table: its label under "case", then a value for each column
T = TypeVar("T")
# In a pipe rich assumes 80 columns, and would cut the figures of a wide table short.
console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 200)


def make_parser(description: str | None, *, reports: bool = True) -> argparse.ArgumentParser:
    """A parser with --filter and, for a script that calls `report`, --json and --plot."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--filter", default="", type=_regex, metavar="REGEX", help="run only the cases that match"
    )
    if reports:
        parser.add_argument("--json", type=_output_path, metavar="FILE", help="also write the figures there")
        parser.add_argument(
            "--plot", type=_output_path, metavar="FILE", help="also draw them there (.png, .svg, .pdf)"
        )
    return parser


def _regex(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"not a regular expression: {error}") from None


def _output_path(text: str) -> Path:
    """Refuses a missing folder while parsing, so that a long run does not lose its results at the end."""
    if not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder of {text} does not exist")
    return Path(text)


def select_cases(cases: Mapping[str, T], pattern: re.Pattern[str]) -> Iterable[tuple[str, T]]:
    """The (name, case) pairs whose name matches --filter, behind a progress bar. Exits if none matches."""
    matching = [(name, case) for name, case in cases.items() if pattern.search(name)]
    if not matching:
        raise SystemExit("No case matches the filter. The cases are:\n  " + "\n  ".join(cases))
    # Refreshing the bar from a thread would disturb the host timings.
    return track(matching, "Running", auto_refresh=False, transient=True, console=Console(stderr=True))


class BarChart(NamedTuple):
    """What --plot draws: a group of horizontal bars for each row, with a bar for each of `columns`."""

    rows: list[Row]
    columns: Sequence[str]
    label: str  # of the x axis
    bar_length: Callable[[Row, str], float] = operator.getitem  # from a row and a column's name
    log_scale: bool = False
    dashed_line: float | None = None  # a reference value on the x axis

    def save(self, path: Path) -> None:
        columns = [column for column in self.columns if any(column in row for row in self.rows)]
        inches = 1.4 + 0.15 * (len(columns) + 0.8) * len(self.rows)
        figure = Figure(figsize=(8, inches), layout="constrained", dpi=120)
        axes, thickness = figure.subplots(), 0.8 / max(len(columns), 1)
        for i, column in enumerate(columns):
            present = [y for y, row in enumerate(self.rows) if column in row]
            lengths = [self.bar_length(self.rows[y], column) for y in present]
            centers = [y + (i + 0.5) * thickness - 0.4 for y in present]
            bars = axes.barh(centers, lengths, thickness, label=column)
            axes.bar_label(bars, [_format(length) for length in lengths], padding=2, fontsize=7)
        axes.set_yticks(range(len(self.rows)), [row["case"] for row in self.rows])
        axes.set(xlabel=self.label, ylim=(max(len(self.rows), 1) - 0.5, -0.5))
        if self.log_scale:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
        if self.dashed_line is not None:
            axes.axvline(self.dashed_line, color="black", linestyle="--", linewidth=0.8)
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside upper center", ncols=4, frameon=False)
        figure.savefig(path)


def report(
    args: argparse.Namespace,
    tables: Mapping[str, list[Row]],
    chart: BarChart,
    footer: Mapping[str, Any] | None = None,
    *,
    timed: bool = True,
) -> None:
    """Prints the tables by title, then the device, the versions and `footer`. Writes --json and --plot.

    `timed` says that the figures are timings, which mean nothing without a GPU.
    """
    setting = {
        "device": torch.cuda.get_device_name() if GPU else "CPU",
        "back end": kvops.backend(DEVICE),
        **{name: importlib.metadata.version(name) for name in ("torch", "transformers", *["triton"] * GPU)},
        **(footer or {}),
    }
    for title, rows in tables.items():
        if rows:
            columns = list(dict.fromkeys(column for row in rows for column in row))
            table = Table(*columns, title=title, box=box.SIMPLE_HEAD)
            for column in table.columns[1:]:
                column.justify = "right"
            for row in rows:
                table.add_row(*(_format(row.get(column, "")) for column in columns))
            console.print(table)
    console.print(", ".join(f"{name}: {_format(value)}" for name, value in setting.items()))
    if timed and not GPU:
        console.print("There is no GPU, so the cases ran small and these figures mean nothing.")
    if args.json:
        args.json.write_text(json.dumps({"setting": setting, "tables": tables}, indent=1))
    if args.plot and chart.rows:
        chart.save(args.plot)
    elif args.plot:
        console.print(f'No plot was written, since none of these cases has its measure: "{chart.label}".')


def _format(value: Any) -> str:
    """A table cell's or a bar's text: a float gets three or four significant digits."""
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 1000 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
    return str(value)
