import contextlib

import pytest

from kvops import KVCache
from kvops.graphs import graph
from kvops.hf.engine.passes import Passes
from kvops.hf.runner import kept
from kvops.ops.layers import experts, fused, linear
from tests.helpers import GPU
from tests.paged.model import check_integrity


@pytest.fixture(autouse=True)
def no_kept_graphs():
    """Tests share their models, and count launches."""
    kept._idle.clear()


@pytest.fixture(autouse=True)
def graphs_unless_a_back_end_is_chosen(request):
    """The interpreter is 30 times slower, so a test that needs the kernels asks for them."""
    if "use_backend" not in request.fixturenames and not request.node.get_closest_marker("compiled_step"):
        request.getfixturevalue("graphs")


@pytest.fixture
def operations(monkeypatch):
    """The name of each of these that Python has called, on any back end. A replay adds none."""
    names = []

    def noted(name, function):
        return lambda *args: names.append(name) or function(*args)

    for owner, listed in (
        (KVCache, "append"),
        (fused, "rms_norm rope gated"),
        (experts, "top_k route multiply multiply_fused"),
        (linear, "project project_gated project_split_k"),
    ):
        for name in listed.split():
            monkeypatch.setattr(owner, name, noted(name, getattr(owner, name)))
    return names


@pytest.fixture
def captures(monkeypatch):
    """Has an entry for each graph that has been captured."""
    made, capture = [], graph._Graph._capture
    monkeypatch.setattr(graph._Graph, "_capture", lambda *args: made.append(capture(*args)))
    return made


@pytest.fixture
def quick(use_backend):
    """For what depends on neither kernels nor graphs: the interpreter is slow."""
    if not GPU:
        use_backend("torch")


@pytest.fixture
def paged_steps(monkeypatch):
    """Each committed step of a scheduler or of `generate` on pages, as its sequences' counts of tokens."""
    taken, step = [], Passes._step

    @contextlib.contextmanager
    def recorded(passes, sequences, counts, *others):
        with step(passes, sequences, counts, *others):
            yield
        check_integrity(passes.cache)
        taken.extend([counts] * bool(counts))  # not the steps of padding alone, which capture graphs

    monkeypatch.setattr(Passes, "_step", recorded)
    return taken
