"""The package as a whole: its layers, its optional dependencies, its docs and its scripts."""

import ast
import json
import re
from collections import defaultdict

import pytest

from scripts.profiling import Kernel, divide
from tests.helpers import GPU
from tests.processes import ROOT, Python, fresh_python, output_of

LAYERS = [
    "interrupts",
    "torch_internals",
    "upload",
    "splitmix",
    "formats",
    "kernels",
    "devices",
    "ops",
    "memory",
    "graphs",
    "cache",
    "paged",
    "hf",
]
HF_LAYERS = [
    "model",
    "cache_edits",
    "cache_saving",
    "cache",
    "layers",
    "runner",
    "route",
    "engine",
    "decoding",
]
HF_LAYERS += ["api", "enabling", "patching", "__init__", "command", "lm_eval"]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def layer_of(path):
    return path.relative_to(ROOT / "kvops").parts[0].removesuffix(".py")


def underscored_names(source):
    """The private names that a source defines, and those that it takes from any other object or module."""
    defined, taken = set(), set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            (defined if ast.unparse(node.value) == "self" else taken).add(node.attr)
        elif isinstance(node, ast.ImportFrom):
            taken.update(alias.name for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr", "hasattr"):
            taken.add(str(getattr(node.args[1], "value", "")))
    private = {name for name in defined | taken if re.match("_[^_]", name)} - {"_replace"}  # NamedTuple's
    return defined & private, taken & private


def trespasses(sources):
    """Of (layer, source) pairs, the private names that one layer takes and only others define."""
    defined, taken = defaultdict(set), defaultdict(set)
    for layer, source in sources:
        for found, names in zip((defined, taken), underscored_names(source), strict=True):
            found[layer] |= names
    ours = set().union(*defined.values())
    return {(layer, name) for layer in taken for name in taken[layer] & ours - defined[layer]}


def test_no_folder_reads_the_underscored_names_of_another():
    assert not trespasses((path.parent, path.read_text()) for path in (ROOT / "kvops").rglob("*.py"))
    owner = "cache", "def _plan(): self._history = 1"
    for source in ("kv._history", "getattr(kv, '_history')", "from kvops.cache import _plan"):
        assert trespasses([owner, ("hf", source)])


def test_imports_point_down_the_layers():
    for path in (ROOT / "kvops").rglob("*.py"):
        layer = layer_of(path)
        for package, *rest in imports_of(path):
            assert layer == {"transformers": "hf", "triton": "kernels"}.get(package, layer), path
            if package == "kvops" and layer != "__init__":
                assert LAYERS.index(rest[0]) <= LAYERS.index(layer), path


@pytest.mark.parametrize(
    "folder, order",
    [
        ("formats", ["__init__", "layout", "codec", "descriptor", "pages", "recurrent"]),
        ("graphs", ["__init__", "replay", "capture", "graph"]),
    ],
)
def test_imports_point_down_the_files_of_a_folder(folder, order):
    for path in (ROOT / "kvops" / folder).glob("*.py"):
        for name in imports_of(path):
            if name[:2] == ["kvops", folder]:
                assert order.index(name[2]) <= order.index(path.stem), (path, name)


def test_caches_know_graphs_only_by_the_replay_protocol():
    for path in [*(ROOT / "kvops/cache").rglob("*.py"), *(ROOT / "kvops/paged").rglob("*.py")]:
        for name in imports_of(path):
            assert name[:2] != ["kvops", "graphs"] or name[2] == "replay", (path, name)


def test_the_torch_references_import_no_operation():
    for path in (ROOT / "kvops/ops").rglob("*reference.py"):
        for name in imports_of(path):
            assert name[:2] != ["kvops", "ops"], (path, name)


def test_imports_point_down_the_folders_of_hf():
    for path in (ROOT / "kvops/hf").rglob("*.py"):
        folder = path.relative_to(ROOT / "kvops/hf").parts[0].removesuffix(".py")
        for name in imports_of(path):
            if name[:2] == ["kvops", "hf"] and name[2:]:
                assert HF_LAYERS.index(name[2]) <= HF_LAYERS.index(folder), (path, name)


def test_the_core_works_without_triton_and_transformers():
    program = """
import sys
sys.modules["triton"] = sys.modules["transformers"] = None
import torch, kvops
cache, x = kvops.KVCache(), torch.ones(1, 2, 3, 4)
cache.append(x, kvops.concat([x, x], 3))
print(kvops.backend("cuda"), kvops.sum(cache.attend(x)).item())
import kvops.hf
"""
    process = fresh_python("-c", program)
    assert process.stdout.split() == ["torch", "48.0"]
    assert 'pip install "transformers>=5.17"' in process.stderr


def test_the_interpreter_cannot_be_switched_on_late_and_transformers_stays_out():
    program = """
import os, sys, triton.language
os.environ["TRITON_INTERPRET"] = "1"
import kvops
print(kvops.backend("cpu"), "transformers" in sys.modules)
"""
    assert fresh_python("-c", program).stdout.split() == ["torch", "False"]


@pytest.mark.slow
def test_the_interpreter_as_users_have_it():
    """The other tests take the shortcuts in quick_interpreter.py."""
    program = """
import torch, kvops
cache, x = kvops.KVCache(), torch.ones(1, 2, 3, 4)
cache.append(x, kvops.concat([x, x], 3))
print(kvops.backend("cpu"), kvops.sum(cache.attend(x)).item())
"""
    assert fresh_python("-c", program, TRITON_INTERPRET="1").stdout.split() == ["interpreter", "48.0"]


@pytest.mark.parametrize(
    "page",
    [
        "docs/api.md",
        "docs/development.md",
        pytest.param("docs/paged.md", marks=pytest.mark.slow),
        pytest.param("docs/batch.md", marks=pytest.mark.hub),
        pytest.param("docs/recipes.md", marks=pytest.mark.hub),
        pytest.param("docs/transformers.md", marks=pytest.mark.hub),
        pytest.param("README.md", marks=pytest.mark.hub),
    ],
)
def test_the_docs_examples_run(request, page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    if request.node.get_closest_marker("hub") and not GPU:  # a real model takes minutes in the interpreter
        output_of("-c", "\n".join(examples))
    else:
        exec("\n".join(examples), {})


@pytest.mark.parametrize(
    "script, pattern",
    [
        ("bench_ops", ""),
        ("bench_cache", ""),
        ("bench_attention", ""),
        ("bench_decode", "8 x 8192|first|LoRA|Qwen"),
        ("bench_paged", ""),
        ("bench_engine", "cache|manager"),
        ("bench_batch", "8B, rollouts|6B, fewshot: kvops$"),
        ("bench_calls", "beams$|assistant|prefix|repeats|hybrid|latent|1 x 128, bfloat16"),
        ("bench_jobs", "3.5.*(single|group:)|6B, (turns|group:)|group: NF4 and"),
        ("bench_scoring", ""),
        ("bench_linear", "x 1"),
        ("bench_recurrent", "16 x"),
        ("bench_images", ""),
        ("bench_cliffs", ""),
        ("bench_latent", ""),
        ("bench_sweep", r"^\d\d?: "),
        ("eval_quality", "outliers"),
    ],
)
@pytest.mark.slow
def test_a_benchmark_runs_small_without_a_gpu(tmp_path, script, pattern):
    figures, plot = tmp_path / "figures.json", tmp_path / "plot.png"
    printed = output_of(f"scripts/{script}.py", "--filter", pattern, "--json", figures, "--plot", plot)
    assert ("mean nothing" in printed) == script.startswith("bench")
    assert any(json.loads(figures.read_text())["tables"].values())
    assert plot.read_bytes().startswith(b"\x89PNG")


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
    seconds = divide(kernels, lambda kernel: kernel.name, "idle")
    assert seconds == {"a": 3, "overlaps": 3, "after a gap": 4, "eager": 6, "idle": 14}


@pytest.mark.slow
@pytest.mark.parametrize("script", ["profile_decode", "profile_batch"])
def test_a_profile_says_that_it_needs_a_gpu(script):
    process = Python(f"scripts/{script}.py").wait()
    assert process.returncode == 1 and process.stderr.endswith("There is no GPU to profile.\n")


@pytest.mark.slow
def test_the_stress_script_runs_small():
    assert output_of("scripts/stress.py").count("passed") == 26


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
