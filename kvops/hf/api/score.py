"""The public function `score`."""

import dataclasses
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

from transformers import PreTrainedModel

from kvops.hf.api import loop
from kvops.hf.api.batch import BATCH
from kvops.hf.api.engine import Engine, Prompt
from kvops.hf.engine.pages import PagedCache
from kvops.hf.engine.prompts import TEXT_INPUTS
from kvops.hf.engine.request import Request
from kvops.hf.engine.resolver import only_token_ids
from kvops.hf.engine.scoring import Scored
from kvops.hf.model import facts
from kvops.hf.model.patches import check_call
from kvops.hf.model.types import UserModel
from kvops.interrupts import finishing
from kvops.ops.codec import StoredType
from kvops.paged.sequence import token_ids


@dataclasses.dataclass
class Score:
    """The result for one continuation. `top_logprobs` is empty unless it was asked for."""

    logprobs: list[float]  # the model's own, for each token
    is_greedy: bool  # whether each token is the likeliest at its place
    top_logprobs: list[dict[int, float]]


def score(
    model: UserModel,
    pairs: Iterable[tuple[Prompt, Sequence[int]]],
    *,
    top_logprobs: int = 0,
    progress_bar: bool = False,
    cache: PagedCache | None = None,
    max_bytes: int | None = None,
    kv_dtype: StoredType = None,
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
        by_index = dict(scores)
    return [by_index[index] for index in range(len(by_index))]


def scores_as_completed(
    model: UserModel,
    pairs: Iterable[tuple[Prompt, Sequence[int]]],
    options: dict[str, Any],
    max_positions: Callable[[PreTrainedModel], int | None],
    progress_bar: bool,
) -> Generator[tuple[int, Score], None, None]:
    """Each pair's index and score, as it finishes. A pair longer than `max_positions(model)` is refused."""
    check_call(model, None)
    config = only_token_ids(model.generation_config)
    mode = BATCH._replace(scores=True, fallback_config=config)
    engine = Engine(model, config, drafts=False, _mode=mode, **options)
    all_requests = list(_read(engine, pairs, max_positions(engine._inner)))
    yield from ((x.prompt_index, Score([], True, [])) for x in all_requests if not x.targets)
    if groups := [list[Request]([request]) for request in all_requests if request.targets]:
        requests = loop.run(engine, iter(groups), lazy=False)
        with finishing(requests.close):
            for x in loop.succeeded(requests, len(groups), progress_bar):
                is_greedy = x.output_ids == all_requests[x.prompt_index].targets.tolist()
                yield x.prompt_index, Score(x.logprobs, is_greedy, x.top_logprobs)


def _read(engine: Engine, pairs: Iterable[Any], max_positions: int | None) -> Iterator[Scored]:
    """A checked request for each pair."""
    reader, vocab = engine._reader, facts.vocabulary_size(engine._inner)
    for index, pair in enumerate(pairs):
        name = f"pairs[{index}]"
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
        label, entries = f"the context of {name}", pair[0].keys() if isinstance(pair[0], Mapping) else set()
        if unknown := ", ".join(sorted(map(str, entries - reader.media_names - TEXT_INPUTS))):
            raise ValueError(f"{label} has {unknown}: expected only the model's inputs")
        context = reader.read(index, pair[0], label, {"max_new_tokens": 1})[0]
        context.max_len = context.prompt_len + len(targets)
        if max_positions is not None and max(context.max_len - 1, len(context.prompt)) > max_positions:
            raise ValueError(
                f"{name} has {len(context.prompt)} and {len(targets)} tokens, "
                f"but the model has {max_positions} positions"
            )
        yield Scored(context, targets, name)
