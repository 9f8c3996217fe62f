"""The public function `explain`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kvops.hf.api.batch import generate_batch
from kvops.hf.api.generate import generate
from kvops.hf.model.types import UserModel
from kvops.hf.route import warning

_PROMPT = [3, 4, 5, 6]
_OPTIONS: dict[str, Any] = {
    "max_new_tokens": 4,  # a step is captured at its second run
    "min_new_tokens": 4,
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "stop_strings": None,
}


class Path(NamedTuple):
    name: str
    why: str | None  # why a faster one was ruled out


def explain(model: UserModel) -> dict[str, Path]:
    """The paths that "generate" and "generate_batch" take on this model, as it is now.

    It makes a short greedy call of each, since only a run can show that a step cannot be captured.
    """
    ids = torch.tensor([_PROMPT, _PROMPT[::-1]], device=model.device)
    mask = torch.ones_like(ids)
    mask[1, 0] = 0
    with torch.random.fork_rng([ids.device] * ids.is_cuda):  # there may be dropout
        return {
            "generate": _path("graph", lambda: generate(model, ids, attention_mask=mask, **_OPTIONS)),
            "generate_batch": _path(
                "pages", lambda: generate_batch(model, [_PROMPT, _PROMPT[1:]], **_OPTIONS)
            ),
        }


def _path(fastest: str, call: Callable[[], Any]) -> Path:
    """The path that `call` takes: that of its first fallback, or else the `fastest`."""
    _, fallbacks = warning.collected(call)
    return Path(*fallbacks[0]) if fallbacks else Path(fastest, None)
