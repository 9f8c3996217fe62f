"""`generate`'s loop on pages, which drops finished rows."""

from __future__ import annotations

from typing import Any

import torch

from kvops.hf.decoding.paged_rows import PagedRows
from kvops.hf.decoding.progress import Progress
from kvops.hf.model.internals import CACHE_KEY


def decode_on_pages(rows: PagedRows, progress: Progress, model_kwargs: dict[str, Any]) -> bool:
    """Returns whether the call is finished. If not, the tokens have moved to the cache in `model_kwargs`.

    `model_kwargs` are then ready for `decoding.decode` to go on.
    """
    if _decode(rows, progress):
        return True
    width = progress.input_ids.shape[1]
    rows.move_to(model_kwargs[CACHE_KEY], width - 1)
    mask = torch.nn.functional.pad(rows.mask.long(), (0, width - rows.mask.shape[1]), value=1)
    model_kwargs["attention_mask"] = mask.to(rows.runner.device)
    if "position_ids" in model_kwargs:
        model_kwargs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    return False


def _decode(rows: PagedRows, progress: Progress) -> bool:
    """False if user code changed the model, which may then no longer be safe to run on pages."""
    runner = rows.runner
    # A processor of the user's might read a finished row's scores, so then no row is dropped.
    drops = progress.pads and not progress.users_processor
    step = rows.prefill(), rows.live_rows
    while True:
        progress.extend(*step)
        changed = progress.users_scoring and runner.follow_changes()
        ahead = runner.replaying and progress.input_ids.shape[1] < progress.max_length
        if ahead:
            step = rows.step(progress.input_ids[:, -1]), rows.live_rows
        unfinished, seen = progress.unfinished(), runner.snapshot
        stale = progress.stream(runner)
        if not any(unfinished):
            return True
        if changed or (stale and runner.snapshot.facts != seen.facts):
            return False
        if ahead and stale:
            rows.roll_back()
        if drops:
            rows.keep_only(unfinished)
        if stale or not ahead:
            step = rows.step(progress.input_ids[:, -1]), rows.live_rows
