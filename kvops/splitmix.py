"""SplitMix64 (Steele, Lea and Flood, 2014), whose n-th number is `mix(state + n * GAMMA)`, in any order."""

from typing import Any

import numpy as np

GAMMA = 0x9E3779B97F4A7C15
FACTORS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def nth(state: Any, n: Any) -> np.ndarray[Any, Any]:
    """The `n`th number after `state`, as uint64. The two broadcast against each other."""
    z = np.asarray(state, np.uint64) + np.array(n, np.uint64, ndmin=1) * np.uint64(GAMMA)
    for shift, factor in zip((30, 27), FACTORS, strict=True):
        z = (z ^ (z >> np.uint64(shift))) * np.uint64(factor)
    return z ^ (z >> np.uint64(31))
