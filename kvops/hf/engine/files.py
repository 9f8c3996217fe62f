"""What a file of prefixes says of the model that computed them, and the check of that against another."""

from typing import Any

import torch
from transformers import PreTrainedModel

from kvops.hf.model import eval_mode, identity, snapshot
from kvops.hf.model.snapshot import Snapshot
from kvops.hf.model.weights import Fingerprint, fingerprint
from kvops.hf.route.route import Route, route_requests
from kvops.paged.files.archive import Archive


def fingerprint_to_save(model: PreTrainedModel) -> Fingerprint:
    """The model's fingerprint now. Raises a ValueError if no file could say what the model is."""
    model_snapshot = eval_mode.run(lambda: snapshot.of_model(model, model.device))
    _check_complete(model_snapshot, "nothing is saved")
    return fingerprint(model_snapshot, model.device)


def describe_model(model: PreTrainedModel, made_by: Fingerprint) -> dict[str, Any]:
    return {"identity": identity.identity_of(model), "settings": made_by.settings}


def check_model(model: PreTrainedModel, archive: Archive) -> tuple[Route, Fingerprint]:
    """Raise a ValueError unless `model` computed the file's prefixes.

    Returns its route under the file's settings, and the fingerprint under which the prefixes are valid.
    """
    with archive.parsing():
        saved = archive.manifest["model"]
    if saved is None:
        raise ValueError(
            f"{archive.path} was saved by a kvops.PagedCache, and so does not say of which model"
        )
    with archive.parsing():
        settings = dict(saved["settings"])
        dtype, fuse = settings["autocast"] and vars(torch)[settings["autocast"]], bool(settings["fuse"])
    with torch.autocast(model.device.type, dtype, enabled=dtype is not None):
        route = eval_mode.run(lambda: route_requests(model, fuse, False))
    _check_complete(route.snapshot, "nothing is loaded")
    ours = identity.identity_of(model)
    with archive.parsing():
        difference = identity.difference(saved["identity"], ours)
    if difference:
        raise ValueError(f"{archive.path} is of a model with {difference}")
    if not route.on_pages:
        raise ValueError(f"the model does not run on pages, since {route.why}")
    return route, fingerprint(route.snapshot, model.device)._replace(settings=settings)


def _check_complete(model_snapshot: Snapshot, outcome: str) -> None:
    if not model_snapshot.complete:
        foreign = model_snapshot.foreign
        what = (
            f"code of your own ({snapshot.name_of(foreign[0])})"
            if foreign
            else "parts that kvops cannot see into"
        )
        raise ValueError(f"{outcome}: the model has {what}, so no file can tell whether another is the same")
