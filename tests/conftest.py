"""With a GPU the tests run the kernels compiled; without one, in Triton's interpreter."""

import gc
import os
import sys

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # finding the CPU's vector instructions takes it 10 s

import pytest
from hypothesis import HealthCheck, Phase, settings

from kvops import devices, kernels
from kvops.formats.layout import Layout
from tests import graph_stand_in, late_lanes, quick_interpreter
from tests.helpers import GPU

if not GPU:
    quick_interpreter.install()
torch.set_num_threads(1)  # the tensors are tiny, and xdist has the cores
# Shrinking a failure would take many minutes in the interpreter.
settings.register_profile(
    "kvops",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("kvops")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: is left to `make test-slow`")
    config.addinivalue_line("markers", "slow_on_small_tiles: is slow, but only on that back end")
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "whole_gpu: fills a GPU, so it does not run beside other tests")
    config.addinivalue_line(
        "markers", "compiled_step: graphs Inductor's kernels, which the stand-in cannot record"
    )
    config.addinivalue_line("markers", "callers: runs pipeline, TRL or lm-eval on an enabled model")
    config.addinivalue_line("markers", "hub: downloads a pretrained model, unless HF_HUB_OFFLINE is set")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        slow = {"hub", "callers", "compiled_step"}
        if "small tiles" in item.name:
            slow.add("slow_on_small_tiles")
        if slow & {mark.name for mark in item.iter_markers()}:
            item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # or each collection walks all that torch and transformers have imported
    gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("whole_gpu") and (not GPU or "PYTEST_XDIST_WORKER" in os.environ):
        pytest.skip("needs a GPU to itself: run pytest -m whole_gpu, without -n")
    if item.get_closest_marker("hub") and os.environ.get("HF_HUB_OFFLINE"):
        pytest.skip("needs the model hub")


@pytest.fixture(autouse=True)
def seeded_and_poisoned(monkeypatch):
    """Whatever kvops allocates starts as bytes of 0xFF: NaN in every float type."""
    torch.manual_seed(0)
    allocate = Layout.empty

    def poisoned(layout):
        x = allocate(layout)
        if 0 < x.nbytes <= 2**28 and not x.is_meta:
            x.view(-1).view(torch.uint8).fill_(0xFF)
        return x

    monkeypatch.setattr(Layout, "empty", poisoned)


@pytest.fixture(autouse=True)
def graphs_without_a_gpu(request, monkeypatch):
    if not GPU and not request.node.get_closest_marker("compiled_step"):
        graph_stand_in.install(monkeypatch)


@pytest.fixture
def late_copies(monkeypatch):
    """Copies to and from the host run as late as they may, so that a missing wait shows."""
    late_lanes.install(monkeypatch)


@pytest.fixture
def launches(monkeypatch):
    """The name of each kernel that has been launched or captured. A replay adds none."""
    names, call = [], kernels.launch.Launch.__call__

    def recording(launch, *leading):
        names.append(launch.kernel.__name__)
        call(launch, *leading)

    monkeypatch.setattr(kernels.launch.Launch, "__call__", recording)
    return names


CACHED_FUNCTIONS = [
    value
    for name, module in sys.modules.items()
    if name.startswith("kvops.") and "hf" not in name
    for value in vars(module).values()
    if hasattr(value, "cache_clear") and value.__module__ == name
]


def forget_plans():
    for function in CACHED_FUNCTIONS:
        function.cache_clear()


@pytest.fixture
def use_backend(monkeypatch, launches):
    """Switches to "kernels", "small tiles" or "torch", and in the end proves that it was what ran."""
    chosen = []

    def use(name):
        chosen.append(name)
        if name == "torch":
            monkeypatch.setattr(kernels, "MODE", "torch")
        elif name == "small tiles":  # or the interpreter's would leave edges and splits unused
            if GPU:
                pytest.skip("a GPU's tiles are small already")
            monkeypatch.setattr(devices, "INTERPRETER", devices.Hardware(3, 0, 2**30, tile_scale=1 / 4))
        forget_plans()

    yield use
    forget_plans()
    if chosen and not (chosen == ["small tiles"] and GPU):
        assert bool(launches) == (chosen != ["torch"])


@pytest.fixture(params=["kernels", "small tiles", "torch"])
def every_backend(request, use_backend):
    use_backend(request.param)


@pytest.fixture(params=["kernels", "torch"])
def both_backends(request, use_backend):
    use_backend(request.param)


@pytest.fixture
def on_kernels(use_backend):
    use_backend("kernels")


@pytest.fixture(params=[12, pytest.param(None, marks=pytest.mark.slow)], ids=["a sample", "everywhere"])
def most(request):
    """How many places to interrupt."""
    return request.param


@pytest.fixture
def graphs(use_backend, monkeypatch):
    """For what depends on graphs but on no kernel. A GPU runs its kernels all the same."""
    if not GPU:
        use_backend("torch")
        graph_stand_in.install_on_torch(monkeypatch)
