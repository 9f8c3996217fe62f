import pytest

from kvops import graph
from kvops.hf import kept
from tests.helpers import GPU


@pytest.fixture(autouse=True)
def no_kept_graphs():
    """Tests share their models, and count launches."""
    kept._idle.clear()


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
