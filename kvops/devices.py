"""Which back end runs on a device, and the hardware properties from which `kvops.ops` chooses tiles."""

import functools
from typing import Any, Literal, NamedTuple

import torch

from kvops import kernels
from kvops.formats.layout import power_of_two

Backend = Literal["triton", "interpreter", "torch"]


def backend(device: torch.device | str | int) -> Backend:
    """The back end that runs kvops' operations on `device`.

    Args:
        device: anything that `torch.device` takes.

    Returns:
        "triton" on a GPU; "interpreter" on a CPU if TRITON_INTERPRET=1 was set before Triton was imported;
            and "torch" for anything else, and wherever Triton is not installed.
    """
    kind = torch.device(device).type
    if kind == "cuda" and kernels.MODE == "triton":
        return "triton"
    if kind == "cpu" and kernels.MODE == "interpreter":
        return "interpreter"
    return "torch"


def refuse_capture(device: torch.device, cache: str) -> None:
    """Raises if a CUDA graph is being captured. For the torch back end of the cache class named `cache`.

    That back end takes a cache's lengths from the host, and a graph would freeze them.
    """
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"a {cache} cannot be captured in a CUDA graph without Triton")


class Hardware(NamedTuple):
    """The properties of a GPU, or of Triton's interpreter, that decide a launch's tile and grid."""

    processors: int  # streaming multiprocessors (SMs)
    capability: int  # compute capability, as 90 for sm_90; 0 for anything but an NVIDIA GPU
    shared_bytes: int  # shared memory that one program may use
    warp_size: int = 32
    tile_scale: float = 1  # multiplies the tile sizes that were measured on a GPU

    @property
    def native_fp8(self) -> bool:
        """Whether the GPU has instructions that convert to and from fp8."""
        return self.capability >= 89

    @property
    def matrix_units(self) -> bool:
        """Whether Triton uses tensor cores for 16-bit tiles. Before sm_80 it widens them to fp32."""
        return not 0 < self.capability < 80

    @property
    def chains_launches(self) -> bool:
        """Whether the GPU has programmatic dependent launch, which a kernel's CHAINED turns on."""
        return self.capability >= 90

    def tile(self, size: int) -> int:
        """A tile size that was measured on a GPU, scaled for this hardware."""
        return max(int(size * self.tile_scale), 1)

    def clip(self, tile: int, size: int) -> int:
        """`tile`, cut down to fit `size` in the interpreter, where masked elements cost time too.

        On a GPU `tile` is returned unchanged, since each tile shape is another kernel to compile.
        """
        return min(tile, power_of_two(size)) if self.tile_scale > 1 else tile


# The interpreter runs programs one after another, at a millisecond each, so few large tiles are fastest.
INTERPRETER = Hardware(processors=1, capability=0, shared_bytes=2**30, tile_scale=64)


@functools.cache
def hardware(device: torch.device) -> Hardware:
    """The properties of `device`. Anything but a GPU gets those of the interpreter."""
    if device.type != "cuda":
        return INTERPRETER
    gpu: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Hardware(gpu.multi_processor_count, 0, gpu.shared_memory_per_block, gpu.warp_size)
    return Hardware(gpu.multi_processor_count, 10 * gpu.major + gpu.minor, gpu.shared_memory_per_block_optin)
