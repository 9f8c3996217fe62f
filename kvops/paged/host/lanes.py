"""A queue of copies that run beside the steps: a stream of its own on a GPU, and none on a CPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch


class Lane:
    """Work runs in the order in which it is queued, each after all that the current stream then holds."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Its few programs must not queue behind the thousands of a prompt's kernel.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def queue(self, work: Callable[[], None], after: Iterable[torch.cuda.Event]) -> torch.cuda.Event | None:
        """Queue `work()`, to run `after` those events too. Returns its own, or None if it has run already."""
        if self._stream is None:
            work()
            return None
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        for event in after:
            self._stream.wait_event(event)
        with torch.cuda.stream(self._stream):
            work()
        return self._stream.record_event()

    def hold_up_steps(self, event: torch.cuda.Event | None = None) -> None:
        """Make the current stream wait for one of this lane's events, or for all its work."""
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_event(event or self._stream.record_event())
