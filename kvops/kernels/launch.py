"""Launching a kernel for little more than the driver's own time. Triton's private names stay here."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kvops.kernels.interpreter import INTERPRETED, inline, interpret
from kvops.torch_internals import current_device, current_stream

# CompiledKernel.run is undocumented, and skips two thirds of a launch's host time. Its arguments
# are the same in these releases; any other takes the public route.
_RELEASE = ".".join(triton.__version__.split(".")[:2])
_RUN_IS_KNOWN = _RELEASE in ("3.6", "3.7", "3.8", "3.9")
# Graphs launch these, and of two threads' compiles of one kernel, Triton would keep only one loaded.
_LOADED_KERNELS = set[Any]()


@inline
def wait_for_previous(CHAINED: tl.constexpr):
    """A CHAINED kernel may start before the previous one has finished. This waits until it has."""
    if CHAINED:
        gdc_wait()


@inline
def let_next_launch(CHAINED: tl.constexpr):
    """Lets the next kernel start on the GPU while this one is still running."""
    if CHAINED:
        gdc_launch_dependents()


@inline
def see_earlier_writes(CHAINED: tl.constexpr):
    """In place of a wait, for inputs that the previous kernel has waited for: it drops what L1 holds."""
    if CHAINED:
        tl.inline_asm_elementwise("fence.acquire.gpu;", "=r", [], tl.int32, is_pure=False, pack=1)


@inline
def chain(CHAINED: tl.constexpr):
    """What most kernels do before they touch memory."""
    wait_for_previous(CHAINED)
    let_next_launch(CHAINED)


@inline
def prefetch(rows, size, MAX_BYTES: tl.constexpr, CHAINED: tl.constexpr):
    """Asks L2 for `size` bytes, or MOST, from each address of `rows` [n, 1]. All are multiples of 16."""
    if CHAINED and MAX_BYTES > 0:
        PIECES: tl.constexpr = max(128 // rows.shape[0], 1)  # so that no two threads ask for the same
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
    """A value of the same type that Triton finds nothing special in: not 1, not a multiple of 16."""
    if isinstance(value, tuple):
        items = [_unspecialized(item, as_int64) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, int):
        return 2**40 + 1 if as_int64 or abs(value) >= 2**31 else 3
    return value


class Launch:
    """A kernel with its grid and all but its leading arguments bound.

    The leading arguments, addresses mostly, are 64-bit integers given at each call. Of the bound
    ones, constexprs have upper-case names; names that the kernel lacks are compiler options.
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
        """The compiled kernel. It is compiled for stand-ins, so no new length compiles it again."""
        bound = {
            name: value if name.isupper() else _unspecialized(value) for name, value in self.bound.items()
        }
        return self.kernel.warmup(*_unspecialized(leading, as_int64=True), grid=(1,), **bound, **self.options)

    def load(self, *leading: Any) -> Callable[..., None]:
        """All of a first call but the launch. Triton compiles for the current device, and loads there."""
        with torch.cuda.device(self._device):
            return self._bind(self.compile(*leading))

    def precompile(self) -> None:
        """Compiles now a kernel that only other lengths need, so that no later call stalls on it."""
        if self._device is not None and not INTERPRETED:
            with torch.cuda.device(self._device):
                self.compile(*[0] * (len(self.kernel.arg_names) - len(self.bound)))

    def _bind(self, compiled: Any) -> Callable[..., None]:
        _LOADED_KERNELS.add(compiled)
        # Indexing loads it. `run` alone does not, if a load has begun in another thread or was cut short.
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
    """Makes each call, a `Launch` and its leading arguments. Kernels that are new compile side by side.

    Triton's `AsyncCompileMode` will not do: after 3.6 it keeps a failure for good, as of a Ctrl-C in ptxas.
    """
    unloaded = [call for call in calls if call[0]._run is None and call[0]._device is not None]
    if len(unloaded) > 1 and not INTERPRETED:
        for launch, *_ in unloaded:
            hash(launch.kernel)  # in turn: Triton 3.6's key on disk depends on what was hashed before
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda call: call[0].load(*call[1:]), unloaded))
    for launch, *leading in calls:
        launch(*leading)
