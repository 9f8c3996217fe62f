"""What a KVCache knows of CUDA graphs that its user captured. Their replays do not tell the host."""

import torch

from kvops.cache.positions import Positions
from kvops.cache.storage import Storage


class UserGraphs:
    """Tracks CUDA graphs that were captured over a KVCache directly, and not through `kvops.graphed`."""

    def __init__(self) -> None:
        self.use_storage = False  # whether such a graph has the descriptor's address
        self.append = False  # whether such a graph appends, so that the host's length may lag the device's
        self._retired: list[torch.Tensor] = []

    def detach(self, storage: Storage | None) -> None:
        """Call when the cache stops using `storage`.

        If a user's graph has the descriptor's address, the descriptor is zeroed and kept allocated, so that
        replaying the stale graph does no harm.
        """
        if self.use_storage and storage is not None:
            self._retired.append(storage.retire())
        self.use_storage = self.append = False

    def sync_length(self, positions: Positions, storage: Storage, tokens_per_append: int) -> None:
        """Copy the device's length into `positions`, which waits for the device.

        Raises if a replayed append was dropped because it did not fit.
        """
        length, dropped = storage.fetch_length()
        if length != positions.length:
            positions.length, positions.last_tokens = length, tokens_per_append
        if dropped:
            storage.set_length(length)
            raise RuntimeError(
                f"a CUDA graph appended past this KVCache's capacity of {storage.capacity} tokens. "
                f"Those appends were dropped and their results are wrong; {length} tokens remain. "
                "Reserve more first"
            )
