"""Running Python as a user would, in a process of its own on the CPU's torch back end."""

import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock


def path_from(folder):
    """A PYTHONPATH that keeps the inherited one, where dependencies may be."""
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


ROOT = Path(__file__).parents[1]
VARIABLES = {"PYTHONPATH": path_from(ROOT), "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
VARIABLES["OMP_NUM_THREADS"] = "1"  # xdist has the cores, and more threads would only wait
IMPORTED = ["kvops.hf", "peft", "matplotlib.pyplot", "transformers.models.auto.tokenization_auto", __name__]


def fresh_python(*args, **variables):
    """With nothing imported yet."""
    environment = os.environ | VARIABLES | variables
    return subprocess.run(
        [sys.executable, *args], env=environment, cwd=ROOT, capture_output=True, text=True, timeout=900
    )


def torchrun(*args):
    """Two gloo ranks. One that crashes shows where."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    return fresh_python(*launcher, *args, GLOO_SOCKET_IFNAME="lo", PYTHONFAULTHANDLER="1")


class Python:
    """`python *args`, forked from a server that has paid the ten seconds for imports once."""

    def __init__(self, *args):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(IMPORTED)
        with mock.patch.dict(os.environ, VARIABLES):
            multiprocessing.forkserver.ensure_running()
        self._folder = tempfile.TemporaryDirectory()
        self.process = context.Process(target=_run, args=(self._folder.name, *map(str, args)))
        self.process.start()

    def wait(self):
        self.process.join()
        with self._folder as folder:
            printed = [Path(folder, name).read_text() for name in "12"]
        return subprocess.CompletedProcess([], self.process.exitcode, *printed)


def _run(folder, *args):
    os.chdir(ROOT)
    for stream in (1, 2):
        os.dup2(os.open(Path(folder, str(stream)), os.O_WRONLY | os.O_CREAT), stream)
    match args:
        case "-c", program:
            exec(program, {"__name__": "__main__"})
        case "-m", module, *rest:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case script, *_:
            sys.argv, sys.path[0] = list(args), str(ROOT / Path(script).parent)
            runpy.run_path(script, run_name="__main__")


def output_of(*args):
    process = Python(*args).wait()
    assert process.returncode == 0, process.stderr
    return process.stdout
