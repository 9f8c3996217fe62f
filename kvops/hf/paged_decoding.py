"""`generate`'s loop on pages, which drops finished rows."""

from __future__ import annotations

from typing import Any

import torch

from kvops.hf.internals import CACHE_KEY
from kvops.hf.paged_rows import PagedRows
from kvops.hf.progress import Progress


def decode_on_pages(rows: PagedRows, progress: Progress, model_kwargs: dict[str, Any]) -> bool:
    """Whether it has finished the call. If not, `model_kwargs` are ready for the rectangle's loop."""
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
    """False if the user's code has changed the model, which might now tell pages from a rectangle."""
    runner = rows.runner
    drops = progress.pads and not progress.users_processor  # which might read a finished row's scores
    step = rows.prefill(), rows.live_rows
    while True:
        progress.extend(*step)
        changed = progress.users_scoring and runner.follow_changes()
        ahead = runner.replaying and progress.input_ids.shape[1] < progress.max_length
        if ahead:
            step = rows.step(progress.input_ids[:, -1]), rows.live_rows
        unfinished = progress.unfinished()
        if not any(unfinished):
            return True
        if changed or (progress.users_streamer and runner.follow_changes()):
            return False
        if drops:
            rows.keep_only(unfinished)
        if not ahead:
            step = rows.step(progress.input_ids[:, -1]), rows.live_rows
