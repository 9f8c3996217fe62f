"""A kernel's first launch, with Triton's own `CompiledKernel` on a driver that only records."""

import contextlib
import gc
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
from triton.compiler import compiler

from kvops.kernels import launch

FUNCTION = 1234  # the driver's handle


class Driver:
    global_scratch_size = profile_scratch_size = launch_cooperative_grid = launch_pdl = 0

    def __init__(self):
        self.launched, self.utils, self.while_loading = [], self, []
        self.get_current_device = lambda: 0
        self.get_current_target = lambda: SimpleNamespace(warp_size=32)
        self.launcher_cls = lambda source, metadata: self

    def load_binary(self, *args):
        if self.while_loading:
            self.while_loading.pop()()
        return 1, FUNCTION, 0, 0, 1024

    def launch(self, x, y, z, stream, function, *args):
        self.launched.append(function)

    __call__ = launch


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setattr(compiler, "driver", SimpleNamespace(active=(driver := Driver())))
    monkeypatch.setattr(compiler, "max_shared_mem", lambda device: 1024)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(launch, "current_device", lambda: 0)
    monkeypatch.setattr(launch, "current_stream", lambda device: 0)
    return driver


class Unloaded(compiler.CompiledKernel):
    def __init__(self):
        self.module = self.function = self._run = self.src = self.packed_metadata = None
        self.name = self.kernel = self.hash = self.metadata_group = ""
        self.metadata = SimpleNamespace(shared=0, num_warps=4)

    def __del__(self):  # which would ask the real driver to unload it
        pass


def launch_of(compile):
    kernel = SimpleNamespace(arg_names=[], warmup=lambda **options: compile())
    return launch.Launch(kernel, torch.device("cuda", 0), 1)


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_load_that_was_cut_short_is_done_again(driver, error):
    def fail():
        raise error

    compiled = Unloaded()
    call = launch_of(lambda: compiled)
    driver.while_loading.append(fail)
    with pytest.raises(error):
        call()
    call()
    assert driver.launched == [FUNCTION]


def test_a_thread_may_launch_while_another_loads(driver):
    compiled = Unloaded()
    first, second = (launch_of(lambda: compiled) for _ in range(2))
    thread = threading.Thread(target=second)
    driver.while_loading.append(lambda: (thread.start(), thread.join()))
    first()
    second()
    assert driver.launched == [FUNCTION] * 3


def test_a_loaded_kernel_outlives_its_plan(driver):
    """Of two threads that compile the same kernel, Triton keeps one's. A graph may launch the other's."""
    compiled = [Unloaded()]
    alive = weakref.ref(compiled[0])
    launch_of(compiled.pop)()
    gc.collect()
    assert alive() is not None
