"""Which back end serves a device, and the facts about it that plans depend on."""

import functools
from typing import Any, Literal, NamedTuple

import torch

from kvops import kernels
from kvops.formats.layout import power_of_two

Backend = Literal["triton", "interpreter", "torch"]


def backend(device: torch.device | str | int) -> Backend:
    """What runs kvops' operations on `device`.

    "triton" on a GPU, "interpreter" on a CPU if TRITON_INTERPRET=1 was set before Triton was
    imported, and "torch" for anything else and wherever Triton is not installed.
    """
    kind = torch.device(device).type
    if kind == "cuda" and kernels.MODE == "triton":
        return "triton"
    if kind == "cpu" and kernels.MODE == "interpreter":
        return "interpreter"
    return "torch"


def refuse_capture(device: torch.device, cache: str) -> None:
    """The torch back end takes a cache's lengths from the host, which a graph would freeze."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"a {cache} cannot be captured in a CUDA graph without Triton")


class Hardware(NamedTuple):
    """What a launch is shaped for."""

    processors: int  # multiprocessors to keep busy
    capability: int  # 90 for sm_90; 0 where it is not NVIDIA's
    shared_bytes: int  # shared memory that one program may use
    warp_size: int = 32
    tile_scale: float = 1  # multiplies the tile sizes that were measured on a GPU

    @property
    def native_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def matrix_units(self) -> bool:
        """Whether Triton uses tensor cores for 16-bit tiles. Before sm_80 it widens them to fp32."""
        return not 0 < self.capability < 80

    @property
    def chains_launches(self) -> bool:
        """Whether it has programmatic dependent launch."""
        return self.capability >= 90

    def tile(self, size: int) -> int:
        """A tile size that was measured on a GPU, scaled for this hardware."""
        return max(int(size * self.tile_scale), 1)

    def clip(self, tile: int, size: int) -> int:
        """`tile`, cut down to `size` in the interpreter, which pays for unused elements.

        On a GPU it stays as it is, since another shape would be another kernel to compile.
        """
        return min(tile, power_of_two(size)) if self.tile_scale > 1 else tile


# The interpreter runs programs one after another, at a millisecond each: few and large is fastest.
INTERPRETER = Hardware(processors=1, capability=0, shared_bytes=2**30, tile_scale=64)


@functools.cache
def hardware(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return INTERPRETER
    gpu: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Hardware(gpu.multi_processor_count, 0, gpu.shared_memory_per_block, gpu.warp_size)
    return Hardware(gpu.multi_processor_count, 10 * gpu.major + gpu.minor, gpu.shared_memory_per_block_optin)
