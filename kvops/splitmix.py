"""SplitMix64 (Steele, Lea and Flood, 2014), the counter-based random generator behind sampling.

Its n-th number is a hash of `state + n * GAMMA`, so any number can be computed without those before it. The
sampling kernel uses the same constants, so the host and the GPU agree.
"""

from typing import Any

import numpy as np

GAMMA = 0x9E3779B97F4A7C15
FACTORS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def nth(state: Any, n: Any) -> np.ndarray[Any, Any]:
    """The `n`th random number of the stream seeded with `state`, as uint64. `state` and `n` broadcast."""
    z = np.asarray(state, np.uint64) + np.array(n, np.uint64, ndmin=1) * np.uint64(GAMMA)
    for shift, factor in zip((30, 27), FACTORS, strict=True):
        z = (z ^ (z >> np.uint64(shift))) * np.uint64(factor)
    return z ^ (z >> np.uint64(31))
