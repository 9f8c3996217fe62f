import contextlib

import pytest

from kvops import graph
from kvops.hf import kept
from kvops.hf.batch.passes import Passes
from tests.helpers import GPU
from tests.paged.model import check_integrity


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


@pytest.fixture
def paged_steps(monkeypatch):
    """Each committed step of a scheduler or of `generate` on pages, as its sequences' counts of tokens."""
    taken, step = [], Passes._step

    @contextlib.contextmanager
    def recorded(passes, sequences, counts, pad_to):
        with step(passes, sequences, counts, pad_to):
            yield
        check_integrity(passes._cache)
        taken.append(counts if isinstance(counts, list) else [counts] * len(sequences))

    monkeypatch.setattr(Passes, "_step", recorded)
    return taken
