"""Ctrl-C between any two lines of kvops, and just after any launch or replay."""

import gc
import random
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch

import kvops
from kvops.graphs.replay import recording
from kvops.memory.virtual_memory import capture_lock
from tests.helpers import GPU

PACKAGE = str(Path(kvops.__file__).parent)
HOST_CODE_IN_KERNELS = ("__call__", "interpret", "_without_overflow_checks")  # a launch itself is whole


def traced(call, stop=None):
    """The lines that `call()` ran, up to the one numbered `stop`; and the Ctrl-C raised there, if any."""
    lines = []

    def in_line(last_line, frame, event, argument):
        # A loop within one line is one stop. If a tracer raises as it jumps back, Python 3.12 skips the
        # frame's handlers, which it does not for a signal.
        if event == "line" and frame.f_lineno != last_line:
            if len(lines) == stop:
                raise KeyboardInterrupt
            lines.append((frame.f_code.co_filename, frame.f_lineno))
        return partial(in_line, frame.f_lineno)

    def in_call(frame, event, argument):
        code = frame.f_code
        in_kernel = "kernels" in code.co_filename and code.co_name not in HOST_CODE_IN_KERNELS
        return partial(in_line, None) if code.co_filename.startswith(PACKAGE) and not in_kernel else None

    sys.settrace(in_call)
    try:
        call()
    except KeyboardInterrupt as error:
        return lines, error
    finally:
        sys.settrace(None)
    return lines, None


def interrupt_everywhere(prepare, call, check, *, files="", most=None):
    """`call(x)` meets Ctrl-C at the first and the last run of each line, each time on a new `x = prepare()`.

    `check(x)` runs while the traceback still holds every frame, as a notebook's does. `files` are parts of
    the paths to interrupt, and `most` takes a sample of the places.
    """
    call(prepare())  # so that plans are made, and each run takes the same lines
    x, runs = prepare(), defaultdict(list)
    for i, line in enumerate(traced(lambda: call(x))[0]):
        if any(part in line[0] for part in files.split() or [""]):
            runs[line].append(i)
    stops = sorted({i for each in runs.values() for i in (each[0], each[-1])})
    assert stops
    for stop in random.Random(0).sample(stops, min(most or len(stops), len(stops))):
        x = prepare()
        lines, error = traced(lambda x=x: call(x), stop)
        try:
            assert recording.get() is None and not capture_lock._is_owned() and gc.isenabled()
            assert torch.is_grad_enabled() and not (GPU and torch.cuda.is_current_stream_capturing())
            check(x)
        except Exception as failure:
            raise AssertionError(f"after a Ctrl-C that followed {lines[-3:]}") from failure
        del error
