"""Detects writes to a model's weights, after which cached keys and values are stale.

A write through `.data`, or by a fused optimizer, does not bump a tensor's version counter, so the values
themselves have to be checksummed.
"""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from kvops.hf.model import facts
from kvops.hf.model.snapshot import Snapshot
from kvops.interrupts import holding
from kvops.ops.sum import reference
from kvops.ops.sum.digest import Digest
from kvops.torch_internals import map_instances, version
from kvops.upload import Download

SAMPLE_BYTES = 32 << 10  # how much of each weight the sampled checksum reads


def checksum(tensors: Iterable[torch.Tensor]) -> int:
    """A checksum of the tensors' bits and their order. `.job` files store it, so the formula is fixed."""
    local = (getattr(x, "to_local", x.detach)().detach() for x in tensors)
    plain = (x for x in local if type(x) is torch.Tensor and x.layout == torch.strided and not x.is_meta)
    sums = reference.column_sums(plain)
    return int((sums * torch.arange(1, 2 * len(sums), 2, device=sums.device)).sum())


class Fingerprint(NamedTuple):
    """All that a cached key depends on."""

    model: Hashable  # its weights, adapters and code, in this process
    settings: dict[str, Any]  # how it was run, as JSON


def fingerprint(model_snapshot: Snapshot, device: torch.device, digest: Digest | None = None) -> Fingerprint:
    """A value that is equal only if the weights, adapters, code and autocast all are. It reads every weight.

    A prefix cache is valid for one fingerprint. `digest` is a `Digest` of the snapshot's tensors to reuse.
    """
    values = (digest or Digest(model_snapshot.tensors, device))()
    autocast = facts.autocast(device)
    settings = {
        "autocast": autocast and str(autocast).removeprefix("torch."),
        "torch": list(model_snapshot.settings),
        "training": [i for i, is_training in enumerate(model_snapshot.modes) if is_training],
    }
    return Fingerprint((model_snapshot.structure, values.cpu().numpy().tobytes()), settings)


class Watch:
    """Tells a running engine whether a snapshot's tensors were written to since this watch was made."""

    def __init__(self, model_snapshot: Snapshot, device: torch.device) -> None:
        tensors = model_snapshot.tensors
        self._versioned = [x for x in tensors if not x.is_inference()]  # inference tensors count no writes
        self._sample = Digest(tensors, device, SAMPLE_BYTES)
        self._writes, self._checksum = sum(map(version, self._versioned)), self._sample().cpu()
        self._read_all = functools.partial(fingerprint, model_snapshot, device, Digest(tensors, device))
        self.fingerprint = self._read_all()

    def start_sampled_checksum(self) -> Callable[[], bool]:
        """Queue a checksum of a sample of each weight, without waiting for the device.

        Returns a function that waits for the checksum, and says whether the weights have changed.
        """
        written, sample = sum(map(version, self._versioned)) != self._writes, Download(self._sample())
        return lambda: written or not torch.equal(sample.wait()[0], self._checksum)

    def changed(self, *, in_full: bool) -> bool:
        """Whether the weights have changed. Without `in_full`, a small `.data` write may be missed."""
        return self.start_sampled_checksum()() or (in_full and self._read_all() != self.fingerprint)


def call_and_watch(model_snapshot: Snapshot, function: Callable[..., Any], *args: Any) -> bool:
    """Call `function(*args)`, and return whether it may have written to a weight. No device is waited for."""
    holding(mode := _WeightAccessMode(model_snapshot), function, *args)
    return mode.touched


class _WeightAccessMode(TorchFunctionMode):
    """Sets `touched` if a torch call in this mode is given one of a snapshot's tensors, or a view of one."""

    def __init__(self, model_snapshot: Snapshot) -> None:
        self._snapshot, self.touched = model_snapshot, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        map_instances(torch.Tensor, self._note, (args, kwargs))
        return func(*args, **kwargs or {})

    def _note(self, x: torch.Tensor) -> None:
        self.touched = self.touched or self._snapshot.holds(x)
