"""The checksum kernel behind `kvops.ops.sum.digest.Digest`: many tensors' bytes in one launch."""

import triton
import triton.language as tl

from kvops.kernels.elements import pointer
from kvops.kernels.interpreter import inline, int64, loop
from kvops.kernels.sampling.sample import FIRST_FACTOR, GAMMA

SECTOR = tl.constexpr(32)  # bytes: the smallest unit that a GPU reads from memory
WORDS = tl.constexpr(4)  # 64-bit words in a sector


@inline
def hash_word(word, index):
    """Hashes a word with its index. The hash is not linear, so neither two changes nor a swap cancel out."""
    z = word.to(tl.uint64) + index.to(tl.uint64) * GAMMA
    z = (z ^ (z >> 32)) * FIRST_FACTOR
    return (z ^ (z >> 29)).to(tl.int64, bitcast=True)


@triton.jit
def digest(out, chunks, TILE: tl.constexpr):
    """Writes an int64 checksum to `out` for each chunk of memory. A program handles one chunk.

    `chunks` is int64 [programs, 3]: an address, a size in bytes, and a step. The checksum covers every
    `step`th aligned sector of the chunk, and the unaligned bytes at both ends.
    """
    chunk = pointer(chunks, tl.int64) + 3 * tl.program_id(0)
    address, nbytes, step = tl.load(chunk), tl.load(chunk + 1), tl.load(chunk + 2)
    head = tl.minimum(-address & (SECTOR - 1), nbytes)
    sectors = (nbytes - head) // SECTOR
    words, total = pointer(address + head, tl.uint64, WORDS), tl.zeros([TILE, WORDS], tl.int64)
    for first in loop(0, sectors, TILE * step):
        sector = (first + tl.arange(0, TILE) * step)[:, None]
        index = sector * WORDS + tl.arange(0, WORDS)[None, :]
        total += hash_word(tl.load(words + index, sector < sectors, other=0), index)

    lane = int64(tl.arange(0, 2 * SECTOR))
    offset = tl.where(lane < head, lane, lane + sectors * SECTOR)
    ends = hash_word(tl.load(pointer(address, tl.uint8) + offset, offset < nbytes, other=0), -1 - lane)
    tl.store(
        pointer(out, tl.int64) + tl.program_id(0), tl.xor_sum(tl.xor_sum(total, 1), 0) ^ tl.xor_sum(ends, 0)
    )
