"""Every kernel compiles for GPUs that are not here, with wide loads and within their shared memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kvops import kernels


def all_kernels():
    modules = [module for name, module in sys.modules.items() if name.startswith(f"{kernels.__name__}.")]
    return {
        name
        for module in modules
        for name, value in vars(module).items()
        if hasattr(value, "warmup") and f"@triton.jit\ndef {name}(" in Path(module.__file__).read_text()
    }


def compiled_for(target, cases="main"):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["DISABLE_PTXAS_OPT"] = "1"  # it still checks the PTX, which is all that is looked at
    environment["TRITON_DISABLE_LINE_INFO"] = "1"
    command = [sys.executable, "-m", "tests.kernels.compile_offline", cases, target]
    process = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


@pytest.mark.slow
def test_the_widest_tiles_fit_a_small_gpu():
    compiled = compiled_for("sm_75", "widest")
    assert {"attend", "attend_wide", "attend_narrow", "multiply"} <= {kernel["kernel"] for kernel in compiled}
    assert [kernel for kernel in compiled if not kernel["fits"]] == []


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_89", "sm_100", "sm_120"])
def test_the_fused_products_fit(target):
    compiled = compiled_for(target, "all_products")
    assert {kernel["kernel"] for kernel in compiled} == {"project", "top_k", "route", "multiply"}
    assert [kernel for kernel in compiled if not kernel["fits"]] == []


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_100", "sm_120"])
def test_4_bit_pages_fit_the_newest_gpus(target):
    compiled = compiled_for(target, "in_four_bits")
    assert {"round_pages", "widen_rounded", "attend_wide"} <= {kernel["kernel"] for kernel in compiled}
    assert [kernel for kernel in compiled if not kernel["fits"]] == []


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90", "sm_80", "sm_89", "gfx942"])
def test_compiles(target):
    report = compiled_for(target)
    assert target != "sm_90" or report.pop("compiled in 300 steps") == []
    compiled = [
        (group, case, kernel)
        for group, cases in report.items()
        for case, each in cases.items()
        for kernel in each
    ]
    assert {kernel["kernel"] for _, _, kernel in compiled} == all_kernels() | (
        {"attend_prompts"} if target == "sm_90" else set()
    )
    for group, case, kernel in compiled:
        assert kernel["fits"], case
        if group == "aligned" and kernel["kernel"] != "advance":
            assert kernel["wide loads"] and kernel["wide stores"], case
        if kernel["kernel"] == "widen_rounded":  # it writes four times what it reads
            assert kernel["wide stores"], case
        if group == "paged" and kernel["kernel"] not in ("plan", "read_positions"):
            assert kernel["wide loads"] and not kernel["narrow loads"], (case, kernel)
            assert kernel["pipelined"] or "attend" not in kernel["kernel"] or target == "gfx942", (
                case,
                kernel,
            )
    for case, each in report["wide loads"].items():
        assert next(kernel for kernel in each if kernel["kernel"] != "append")["wide loads"], case
