"""The public function `score`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import GenerationConfig, PreTrainedModel

from kvops.hf.api.core import EngineCore
from kvops.hf.api.engine import Prompt
from kvops.hf.engine.pages import PagedCache
from kvops.hf.engine.scoring import Scored
from kvops.hf.model import facts
from kvops.hf.model.wrappers import inner_model
from kvops.interrupts import finishing
from kvops.paged.sequence import token_ids

_TOKEN_IDS = ("bos_token_id", "decoder_start_token_id")


@dataclasses.dataclass
class Score:
    """Of one continuation. `top_logprobs` is empty unless it was asked for."""

    logprobs: list[float]  # the model's own, for each token
    is_greedy: bool  # whether each token is the likeliest at its place
    top_logprobs: list[dict[int, float]]


def score(
    model: Any,
    pairs: Iterable[tuple[Prompt, Sequence[int]]],
    *,
    top_logprobs: int = 0,
    progress_bar: bool = False,
    cache: PagedCache | None = None,
    max_bytes: int | None = None,
    kv_dtype: torch.dtype | None = None,
    fuse: bool = True,
) -> list[Score]:
    """How likely each continuation is after its context, in order. Shared contexts are computed once.

    A context is a prompt of at least one token, and a continuation is a list of any number of token ids.

    Args:
        top_logprobs: up to 20. Each token gets a dict from so many of the likeliest ids at its place.
        cache, max_bytes, kv_dtype, fuse: as in `generate_batch`.
    """
    if isinstance(pairs, str | bytes | set | Mapping) or not isinstance(pairs, Iterable):
        raise TypeError(f"pairs is a {type(pairs).__name__}: expected a list of (context, continuation)")
    storage = {"cache": cache, "max_bytes": max_bytes, "kv_dtype": kv_dtype, "fuse": fuse}
    options = storage | {"top_logprobs": top_logprobs}
    scores = scores_as_completed(model, pairs, options, facts.trained_length, progress_bar)
    with finishing(scores.close):
        by_place = dict(scores)
    return [by_place[place] for place in range(len(by_place))]


def scores_as_completed(
    model: PreTrainedModel,
    pairs: Iterable[tuple[Prompt, Sequence[int]]],
    options: dict[str, Any],
    max_positions: Callable[[PreTrainedModel], int | None],
    progress_bar: bool,
) -> Generator[tuple[int, Score], None, None]:
    """Each pair's index and score, as it finishes. A pair longer than `max_positions(model)` is refused."""
    ids = {name: getattr(getattr(model, "generation_config", None), name, None) for name in _TOKEN_IDS}
    config = GenerationConfig(**ids)
    core = EngineCore(model, config, options, defaults=config, remembers=False, scores=True)
    core.watched = False
    inner = inner_model(model)
    requests = list(_read(core, pairs, facts.vocabulary_size(inner), max_positions(inner)))
    yield from ((request.prompt_index, Score([], True, [])) for request in requests if not request.targets)
    wanted = [request for request in requests if request.targets]
    with finishing(core.clear), tqdm(total=len(wanted), unit="pair", disable=not progress_bar) as progress:
        for request in wanted:
            core.check([request], request.name)
            core.add([request])
        while core.requests:
            ended: list[Any] = [core.report(request) for request in core.step()]
            for x in sorted(ended, key=lambda request: request.error is not None):
                if x.error is not None:
                    raise x.error
                progress.update()
                yield x.prompt_index, Score(x.logprobs, x.output_ids == x.targets.tolist(), x.top_logprobs)
        core.wait_for_ranks()


def _read(core: EngineCore, pairs: Iterable[Any], vocab: int, most: int | None) -> Iterator[Scored]:
    for place, pair in enumerate(pairs):
        name = f"pairs[{place}]"
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise TypeError(f"{name} is not a (context, continuation)")
        try:
            targets = token_ids(pair[1])[:]
        except TypeError as error:
            raise TypeError(f"the continuation of {name}: {error}") from None
        if outside := [token for token in targets if not 0 <= token < vocab]:
            raise ValueError(
                f"the continuation of {name} has the token id {outside[0]}: expected 0 to {vocab - 1}"
            )
        context = core.reader.read_context(place, pair[0], f"the context of {name}")
        context.max_len = context.prompt_len + len(targets)
        if most is not None and max(context.max_len - 1, len(context.prompt)) > most:
            raise ValueError(
                f"{name} has {len(context.prompt)} and {len(targets)} tokens, "
                f"but the model has {most} positions"
            )
        yield Scored(context, targets, name)
