"""A checksum of many tensors' bytes in one launch."""

import triton
import triton.language as tl

from kvops.kernels.elements import pointer
from kvops.kernels.interpreter import inline, int64, loop
from kvops.kernels.sampling.sample import FIRST_FACTOR, GAMMA

SECTOR = tl.constexpr(32)  # bytes: memory gives no fewer at a time
WORDS = tl.constexpr(4)  # in a sector


@inline
def hash_word(word, index):
    """Not linear, so that no two changes cancel, nor two words that change places."""
    z = word.to(tl.uint64) + index.to(tl.uint64) * GAMMA
    z = (z ^ (z >> 32)) * FIRST_FACTOR
    return (z ^ (z >> 29)).to(tl.int64, bitcast=True)


@triton.jit
def digest(out, chunks, TILE: tl.constexpr):
    """A program takes a chunk, (address, bytes, step): each `step`th whole sector, and its ragged ends."""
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
