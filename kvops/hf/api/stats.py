"""`engine.stats`, and the same totals for the progress bars of the batch calls and of the command."""

import dataclasses
from collections import Counter
from collections.abc import Iterable

from kvops.hf.engine.request import Request


@dataclasses.dataclass(frozen=True)
class Stats:
    """An engine's requests now, and its totals since it opened. A prompt counts from its first new token."""

    running: int
    waiting: int
    steps: int
    prompt_tokens: int = 0
    cached_tokens: int = 0  # the prompts' tokens that came from a prefix, or from another sample's pass
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # each is a generated token that took no step of its own
    preemptions: int = 0


def totals_of(requests: Iterable[Request]) -> Counter[str]:
    """What these requests add to the totals of `Stats`, by name."""
    totals = Counter[str]()
    for request in requests:
        totals["preemptions"] += request.preemptions
        if request.output_ids:
            totals["prompt_tokens"] += len(request.prompt)
            totals["cached_tokens"] += request.num_cached
            totals["generated_tokens"] += len(request.output_ids)
            totals["drafted_tokens"] += request.num_drafted
            totals["accepted_tokens"] += request.num_accepted
    return totals


def savings(totals: Counter[str]) -> str:
    """What drafts and prefixes saved, in a few words."""
    drafted = totals["accepted_tokens"] / max(totals["generated_tokens"], 1)
    cached = totals["cached_tokens"] / max(totals["prompt_tokens"], 1)
    return f"{drafted:.0%} of new tokens from drafts, {cached:.0%} of prompt tokens cached"
