"""The scripts, run as a user would run them. Without a GPU the benchmarks and the stress checks run small."""

import json
import re

import pytest

from scripts.lib.profiling import Kernel, seconds_by_part
from tests.processes import Python, output_of


@pytest.mark.parametrize(
    "script, pattern",
    [
        ("bench_ops", ""),
        ("bench_cache", ""),
        ("bench_attention", ""),
        ("bench_paged", ""),
        ("bench_jobs", "3.5.*(single|group:)|-0.6B, (turns|group:)|group: NF4 and"),
        ("bench_jobs", "^entry.*(cache|manager|top-k|padded|end tokens|completed)"),
        ("bench_jobs", "^calls.*(beams:|assistant|prefix|repeats|latent|1 x 128, bfloat16)"),
        ("bench_jobs", "^decode,.*(8 x 8192, padded|LoRA.*fused|hook)"),
        ("bench_jobs", "^(scoring|schema|images|decoder|first run, short|host, (Qwen3-0.6B|group|a file))"),
        pytest.param("bench_jobs", "^drafts.*(8, repeat|8, 32 long|short|check)", marks=pytest.mark.hub),
        ("bench_kernels", "^linear.* x 1|^recurrent.* 16 x|^latent"),
        ("bench_kernels", r"^cliff|^sweep \d\d?: "),
        ("eval_quality", "outliers"),
    ],
)
@pytest.mark.slow
def test_a_benchmark_runs_small_without_a_gpu(tmp_path, script, pattern):
    figures, plot = tmp_path / "figures.json", tmp_path / "plot.png"
    printed = output_of(f"scripts/{script}.py", "--filter", pattern, "--json", figures, "--plot", plot)
    assert ("mean nothing" in printed) == script.startswith("bench")
    assert any(json.loads(figures.read_text())["tables"].values())
    if pattern.startswith(("^entry", "^drafts")):  # no peer runs beside these
        assert "No plot was written" in printed and not plot.exists()
    else:
        assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_job_has_one_row_with_a_column_for_each_engine(tmp_path):
    figures = tmp_path / "figures.json"
    output_of("scripts/bench_jobs.py", "--filter", "^Qwen3-0.6B, fewshot", "--json", figures)
    (row,) = json.loads(figures.read_text())["tables"]["whole jobs"]
    assert (row["case"], row["unit"]) == ("Qwen3-0.6B, fewshot", "s")
    assert 0 < row["floor"] < min(row["kvops"], row["stock generate"])


@pytest.mark.slow
def test_the_list_of_architectures(tmp_path):
    pattern, rows = "^(bloom|lfm2|llava|xlstm)$", tmp_path / "rows.json"
    output_of("scripts/list_architectures.py", "--filter", pattern, "--jobs", "1", "--json", rows)
    assert [(row["path"], row["pages"], row["tokens"]) for row in json.loads(rows.read_text())] == [
        ("fallback", "no", "stock's"),
        ("graph", "text", "stock's"),
        ("graph", "text and images", "stock's"),
        ("not built", "", ""),
    ]


def test_a_profile_charges_each_moment_once():
    kernels = [
        Kernel("first", 0, 1, None),
        Kernel("a", 3, 5, 7),
        Kernel("overlaps", 4, 8, 7),
        Kernel("after a gap", 9, 12, 7),
        Kernel("a", 16, 17, 8),
        Kernel("eager", 16, 22, None),
        Kernel("eager", 30, 31, None),
    ]
    seconds = seconds_by_part(kernels, lambda kernel: kernel.name, "idle")
    assert seconds == {"a": 3, "overlaps": 3, "after a gap": 4, "eager": 6, "idle": 14}


@pytest.mark.slow
def test_a_profile_says_that_it_needs_a_gpu():
    process = Python("scripts/profile_calls.py").wait()
    assert process.returncode == 1 and process.stderr.endswith("There is no GPU to profile.\n")


@pytest.mark.slow
def test_the_stress_script_runs_small():
    assert output_of("scripts/stress.py").count("passed") == 33


@pytest.mark.hub
def test_the_demo_answers():
    printed = output_of(
        "scripts/generate.py",
        "--prompt",
        "What is the capital of [red]France[/red]?",
        "--max-new-tokens",
        "24",
        "--check",
        "--batch",
    )
    assert "[red]France[/red]" in printed and "Paris" in printed
    assert re.search(r"back end: torch \| [\d.]+ tokens/s \| cache: \d+ tokens in [\d.]+ MiB\n", printed)
    assert re.search(r"> What is the capital of Peru\?\n.*Lima", printed)
