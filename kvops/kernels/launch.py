"""Launching Triton kernels with little host overhead, and programmatic dependent launch (PDL).

Plans in `kvops.ops` build a `Launch` once for a call's shapes, and then call it with addresses. A kernel with
the constexpr `CHAINED` uses PDL (sm_90 and later): it may start while the previous kernel in the stream is
still running, so it calls `chain` or `wait_for_previous` before it touches that kernel's tensors.

Every private Triton name that a launch needs is in this file.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kvops.kernels.interpreter import INTERPRETED, inline, interpret
from kvops.torch_internals import current_device, current_stream

# CompiledKernel.run is undocumented, and calling it directly saves two thirds of a launch's host time. Its
# arguments are the same in these Triton releases; any other release takes the public route.
_RELEASE = ".".join(triton.__version__.split(".")[:2])
_RUN_IS_KNOWN = _RELEASE in ("3.6", "3.7", "3.8", "3.9")
# Gluon's API is experimental, and these are the releases that kvops' kernel in it has run on.
GLUON_IS_KNOWN = _RELEASE in ("3.6", "3.8")
# Keeps every compiled kernel alive, because CUDA graphs point to them. If two threads compile the same
# kernel, Triton's own cache keeps one copy, and the other would be unloaded.
_LOADED_KERNELS = set[Any]()


@inline
def wait_for_previous(CHAINED: tl.constexpr):
    """Under PDL, waits until the previous kernel has finished and its writes are visible."""
    if CHAINED:
        gdc_wait()


@inline
def let_next_launch(CHAINED: tl.constexpr):
    """Under PDL, lets the next kernel in the stream start while this one is still running."""
    if CHAINED:
        gdc_launch_dependents()


@inline
def see_earlier_writes(CHAINED: tl.constexpr):
    """Under PDL, makes the writes of kernels before the previous one visible, without waiting.

    This replaces `wait_for_previous` where the inputs come from a kernel that the previous kernel has already
    waited for. The acquire fence drops stale lines from L1.
    """
    if CHAINED:
        tl.inline_asm_elementwise("fence.acquire.gpu;", "=r", [], tl.int32, is_pure=False, pack=1)


@inline
def chain(CHAINED: tl.constexpr):
    """The usual PDL prologue: wait for the previous kernel, then let the next one start."""
    wait_for_previous(CHAINED)
    let_next_launch(CHAINED)


@inline
def prefetch(rows, size, MAX_BYTES: tl.constexpr, CHAINED: tl.constexpr):
    """Prefetches `min(size, MAX_BYTES)` bytes into L2 from each of the addresses `rows` [n, 1].

    Addresses and sizes are multiples of 16. The instruction needs sm_90, as CHAINED does.
    """
    if CHAINED and MAX_BYTES > 0:
        PIECES: tl.constexpr = max(128 // rows.shape[0], 1)  # a separate piece for each of 128 threads
        piece = tl.minimum(size, MAX_BYTES) // (16 * PIECES) * 16
        tl.inline_asm_elementwise(
            "cp.async.bulk.prefetch.L2.global [$1], $2;",
            "=r,l,r",
            [rows + tl.arange(0, PIECES)[None, :] * piece, tl.maximum(piece, 16).to(tl.int32)],
            tl.int32,
            is_pure=False,
            pack=1,
        )


def _unspecialized(value: Any, as_int64: bool = False) -> Any:
    """A placeholder for a kernel argument, to compile with. Its integers are not 1 or multiples of 16.

    Triton specializes a kernel on such integers, and the compiled kernel must serve every value. With
    `as_int64` the placeholders are large enough for Triton to type them as int64, as addresses need.
    """
    if isinstance(value, tuple):
        items = [_unspecialized(item, as_int64) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, int):
        return 2**40 + 1 if as_int64 or abs(value) >= 2**31 else 3
    return value


class Launch:
    """A kernel with its grid and all but its leading arguments bound. Call it with the leading arguments.

    The leading arguments are 64-bit integers, mostly addresses. `programs` is the size of the one-axis grid.
    In `bound`, upper-case names are constexprs, and names that the kernel lacks are compiler options such as
    `num_warps`.
    """

    def __init__(self, kernel: Any, device: torch.device, programs: int, **bound: Any) -> None:
        self.kernel = kernel
        self.programs = programs
        self.bound = {name: bound.pop(name) for name in kernel.arg_names if name in bound}
        self.options = {"enable_fp_fusion": True, **bound}
        if self.bound.get("CHAINED"):
            self.options["launch_pdl"] = True
        self._device = device.index
        self._run: Callable[..., None] | None = None

    def __call__(self, *leading: Any) -> None:
        if self._run is not None and current_device() == self._device:
            self._run(
                self.programs,
                1,
                1,
                current_stream(self._device),
                *self._kernel_handles,
                *leading,
                *self._bound_values,
            )
        elif INTERPRETED:
            interpret(lambda: self.kernel[(self.programs,)](*leading, **self.bound))
        else:
            run = self._run or self.load(*leading)
            with torch.cuda.device(self._device):  # Triton launches on the current one, wherever the data is
                run(
                    self.programs,
                    1,
                    1,
                    current_stream(self._device),
                    *self._kernel_handles,
                    *leading,
                    *self._bound_values,
                )

    def compile(self, *leading: Any) -> Any:
        """Compiles the kernel for placeholder integers, so that no new length triggers a recompile."""
        bound = {
            name: value if name.isupper() else _unspecialized(value) for name, value in self.bound.items()
        }
        # For a JIT hook, such as vLLM sets, Triton writes the constexprs as JSON and fails on a dataclass.
        # So hooks are not told of kvops' kernels.
        self.kernel._call_hook = lambda *details: None
        return self.kernel.warmup(*_unspecialized(leading, as_int64=True), grid=(1,), **bound, **self.options)

    def load(self, *leading: Any) -> Callable[..., None]:
        """Compiles the kernel and loads it on the device, without running it. Returns the launcher."""
        with torch.cuda.device(self._device):
            return self._bind(self.compile(*leading))

    def precompile(self) -> None:
        """Compiles ahead of time a kernel that only other lengths need, so that no later call stalls."""
        if self._device is not None and not INTERPRETED:
            with torch.cuda.device(self._device):
                self.compile(*[0] * (len(self.kernel.arg_names) - len(self.bound)))

    def _bind(self, compiled: Any) -> Callable[..., None]:
        """Loads a compiled kernel, and stores the launcher and the fixed arguments that `__call__` uses."""
        _LOADED_KERNELS.add(compiled)
        # Indexing the kernel loads it. Reading `run` alone does not, if a load has begun in another thread or
        # was interrupted.
        runner = compiled[self.programs, 1, 1]
        self._bound_values = tuple(self.bound.values())
        if _RUN_IS_KNOWN:
            run = compiled.run
            flags: tuple[Any, ...] = ()
            if (
                _RELEASE == "3.6"
                and not torch.version.hip
                and not run.global_scratch_size + run.profile_scratch_size
            ):
                # `run` only allocates scratch around this C function, whose arguments vary by release.
                run, flags = run.launch, (run.launch_cooperative_grid, run.launch_pdl, None, None)
            self._kernel_handles = (compiled.function, *flags, compiled.packed_metadata, None, None, None)
            self._run = run
        else:
            self._kernel_handles = ()
            self._run = lambda x, y, z, stream, *args: runner(*args, stream=stream)
        return self._run


def in_order(calls: Sequence[tuple[Any, ...]]) -> None:
    """Runs several launches in order, after compiling those that are not loaded yet in parallel threads.

    Each call is `(launch, *leading_arguments)`. Triton's own `AsyncCompileMode` is not used, because after
    3.6 it caches a failure permanently, even one caused by a Ctrl-C in ptxas.
    """
    unloaded = [call for call in calls if call[0]._run is None and call[0]._device is not None]
    if len(unloaded) > 1 and not INTERPRETED:
        for launch, *_ in unloaded:
            # Hash serially: Triton 3.6's disk cache key depends on what was hashed before.
            hash(launch.kernel)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda call: call[0].load(*call[1:]), unloaded))
    for launch, *leading in calls:
        launch(*leading)
