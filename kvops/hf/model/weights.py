"""Telling whether a model's weights were written to. `.data` and fused optimizers leave no other trace."""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kvops.hf.model import facts
from kvops.hf.model.snapshot import Snapshot
from kvops.interrupts import holding
from kvops.ops.sum import reference
from kvops.ops.sum.digest import Digest
from kvops.torch_internals import map_instances, version
from kvops.upload import Download

SAMPLE_BYTES = 32 << 10  # of each weight


def checksum(tensors: Iterable[torch.Tensor]) -> int:
    """Of the tensors' bits and their order. A job's file holds it, so it never changes."""
    local = (getattr(x, "to_local", x.detach)().detach() for x in tensors)
    plain = (x for x in local if type(x) is torch.Tensor and x.layout == torch.strided and not x.is_meta)
    sums = reference.column_sums(plain)
    return int((sums * torch.arange(1, 2 * len(sums), 2, device=sums.device)).sum())


def fingerprint(model_snapshot: Snapshot, device: torch.device, digest: Digest | None = None) -> Hashable:
    """Equal only if the weights, the adapters and the code all are. It reads every weight."""
    values = (digest or Digest(model_snapshot.tensors, device))()
    return model_snapshot.facts, facts.autocast(device), values.cpu().numpy().tobytes()


class Watch:
    """Tells whether the values of a snapshot's tensors are still as they were when it was made."""

    def __init__(self, model_snapshot: Snapshot, device: torch.device) -> None:
        tensors = model_snapshot.tensors
        self._versioned = [x for x in tensors if not x.is_inference()]  # inference tensors count no writes
        self._sample = Digest(tensors, device, SAMPLE_BYTES)
        self._writes, self._checksum = sum(map(version, self._versioned)), self._sample().cpu()
        self._read_all = functools.partial(fingerprint, model_snapshot, device, Digest(tensors, device))
        self.fingerprint = self._read_all()

    def glance(self) -> Callable[[], bool]:
        """Whether they have changed. It is cheap, and waits only once the result is called."""
        written, sample = sum(map(version, self._versioned)) != self._writes, Download(self._sample())
        return lambda: written or not torch.equal(sample.wait()[0], self._checksum)

    def changed(self, *, in_full: bool) -> bool:
        """Unless it reads them in full, it may miss a `.data` write to a few values."""
        return self.glance()() or (in_full and self._read_all() != self.fingerprint)


def touches_weights(model_snapshot: Snapshot, function: Callable[..., Any], *args: Any) -> bool:
    """Calls `function`, and says whether it may have written to a weight. No device is waited for."""
    holding(mode := _WeightAccessMode(model_snapshot), function, *args)
    return mode.touched


class _WeightAccessMode(TorchFunctionMode):
    """Notes whether any torch call inside it is given one of a snapshot's tensors, or a view of one."""

    def __init__(self, model_snapshot: Snapshot) -> None:
        self._snapshot, self.touched = model_snapshot, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        map_instances(torch.Tensor, self._note, (args, kwargs))
        return func(*args, **kwargs or {})

    def _note(self, x: torch.Tensor) -> None:
        self.touched = self.touched or self._snapshot.holds(x)
