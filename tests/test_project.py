"""The package as a whole: its layers, its optional dependencies and its docs."""

import ast
import doctest
import re
from collections import defaultdict

import pytest
import torch

import kvops
from tests.helpers import GPU
from tests.processes import ROOT, fresh_python, output_of

LAYERS = [
    "interrupts",
    "torch_internals",
    "upload",
    "splitmix",
    "formats",
    "kernels",
    "devices",
    "ops",
    "nn",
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
            assert name[:2] != ["kvops", "ops"] or name[-2].endswith("reference"), (path, name)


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
    "function",
    [
        kvops.write_pages,
        kvops.copy_pages,
        kvops.merge_attention,
        *(getattr(kvops.nn, x) for x in kvops.nn.__all__),
    ],
)
def test_a_docstrings_example_runs(function):
    (test,) = doctest.DocTestFinder().find(function, globs={"kvops": kvops, "torch": torch})
    outcome = doctest.DocTestRunner().run(test)
    assert outcome.attempted and not outcome.failed


@pytest.mark.parametrize(
    "page",
    [
        "docs/api.md",
        "docs/development.md",
        "docs/kernels.md",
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
        request.addfinalizer(lambda: torch.set_default_device(None))
        exec("\n".join(examples), {})
