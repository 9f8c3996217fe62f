"""Whether a model can be packed: all sequences' tokens in one row, with their keys and values in pages.

A model that mixes tokens outside attention would run without an error and give wrong results, so each model
is tried on a few tokens first. Further trials find what a model that cannot be packed allows in a padded
batch. Verdicts are cached until the model changes.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from kvops.graphs.graph import GraphCache
from kvops.hf.cache import Cache, attention_layers
from kvops.hf.layers.mixers import mixers_of
from kvops.hf.model import facts, internals, snapshot
from kvops.hf.model.patches import next_generate
from kvops.hf.model.snapshot import Snapshot
from kvops.hf.model.types import UserModel
from kvops.hf.model.unsupported import Unsupported
from kvops.hf.model.wrappers import inner_model
from kvops.hf.route import obstacles, trial, warning
from kvops.hf.runner.bindings import Pages
from kvops.hf.runner.runner import Runner
from kvops.hf.runner.twin import call_on_twin
from kvops.interrupts import finishing
from kvops.paged.engine_cache import EngineCache, Formats
from kvops.paged.state import AppendCountError

LENGTH = 4  # tokens in each trial sequence
ROUNDED_TRIES = 3  # texts, for a model that does not compute in fp32
MAX_VERDICTS = 8  # remembered for each model
# For comparing passes of the same shape. Only experts round differently then, since the size of each expert's
# batch depends on the tokens.
SAME_SHAPE_TOLERANCE, EXPERTS_TOLERANCE = 2**-8, 1 / 6

MIXES_TOKENS = "the model mixes tokens outside attention"
DIFFERS = "the model gives other logits when its tokens are packed"


class Shapes(NamedTuple):
    """What a `PagedCache` needs to know to lay out a model's pages."""

    windows: tuple[int | None, ...]
    formats: Formats
    device: torch.device
    chunked: bool

    @property
    def recurrent(self) -> int:
        """The number of recurrent states, whose formats follow those of the attention layers."""
        return len(self.formats) - len(self.windows)


class Padding(NamedTuple):
    """What a model that cannot be packed allows in a padded batch."""

    keeps_rows_apart: bool  # a row's logits do not depend on the other rows
    ignores_padding: bool  # nor on the row's padding


ALONE = Padding(False, False)  # requests run one at a time
_verdicts: weakref.WeakKeyDictionary[UserModel, dict[Any, Any]] = weakref.WeakKeyDictionary()


def try_packing(model: UserModel, model_snapshot: Snapshot, *, fuse: bool) -> tuple[Shapes, Snapshot]:
    """Return the layout of the model's pages, and its snapshot after the trial, or raise `Unsupported`."""
    inner = inner_model(model)
    if reason := next(obstacles.in_packing(model, inner), None):
        raise Unsupported(reason)
    verdict, model_snapshot = _cached_verdict(inner, model_snapshot, _run_packed_trial, fuse)
    if isinstance(verdict, str):
        raise Unsupported(verdict)
    return verdict, model_snapshot


def try_padding(model: UserModel, model_snapshot: Snapshot, why_not_packed: str) -> Padding:
    """Find whether the model's rows can share a batch, and whether they can be padded.

    `why_not_packed` is the reason that `try_packing` raised. A model that failed the packed trial is not
    padded.
    """
    padding = _cached_verdict(model, model_snapshot, _run_padded_trial)[0]
    shifts = why_not_packed in (MIXES_TOKENS, DIFFERS) or facts.rope_follows_longest_row(model)
    return padding._replace(ignores_padding=padding.ignores_padding and not shifts)


def counts_positions_from_zero(model: UserModel, model_snapshot: Snapshot) -> bool:
    """Whether a plain forward pass starts at position 0, as `generate` and pages do. RoBERTa's does not."""
    has_table = facts.position_limit(inner := inner_model(model)) is not None  # RoPE sees only distances
    return not has_table or _cached_verdict(inner, model_snapshot, _run_positions_trial)[0] is True


def is_causal(model: UserModel, model_snapshot: Snapshot) -> bool:
    """Whether padding after a text leaves the text's logits in a plain forward pass as they are."""
    has_encoder = model.config.is_encoder_decoder
    return not has_encoder and _cached_verdict(model, model_snapshot, _run_causal_trial)[0] is True


def _run_positions_trial(model: PreTrainedModel) -> bool:
    """Whether passing the positions 0, 1, 2... gives the same logits as passing none."""
    text, positions = trial.some_tokens(model, LENGTH), torch.arange(LENGTH, device=model.device)[None]
    found = _plain_logits(model, text), _plain_logits(model, text, position_ids=positions)
    return trial.agree(*found, _same_shape_tolerance(model))


def _run_causal_trial(model: UserModel) -> bool:
    """Whether two texts that begin alike have the same logits over their common beginning."""
    text = trial.some_tokens(model, 2 * LENGTH)
    first, second = (_plain_logits(model, each)[:LENGTH] for each in (text, text[:LENGTH] * 2))
    return trial.agree(first, second, _same_shape_tolerance(model))


@torch.no_grad()
def _plain_logits(model: UserModel, text: list[int], **inputs: Any) -> torch.Tensor:
    """The logits of the model's own forward pass on `text`, [tokens, vocab], less any virtual tokens'."""
    inputs |= {"input_ids": torch.tensor([text], device=model.device), "use_cache": False}
    return call_on_twin(model, model.__call__, **inputs, return_dict=True).logits[0, -len(text) :]


def _cached_verdict(
    model: UserModel, model_snapshot: Snapshot, run: Callable[..., Any], *args: Any
) -> tuple[Any, Snapshot]:
    """Run the trial `run(model, *args)`, unless its verdict is cached for this snapshot.

    Returns the trial's result, or the message of its `Unsupported`, and the model's latest snapshot.
    """
    verdicts, setting = _verdicts.setdefault(model, {}), (run, args, facts.autocast(model.device))
    if (verdict := verdicts.get((model_snapshot.facts, setting))) is None:
        try:
            verdict = run(model, *args)
        except Unsupported as error:
            verdict = str(error)
        # A first pass may set something up, so the verdict is kept under the model as it is now.
        model_snapshot = snapshot.of_model(inner_model(model), model.device)
        if len(verdicts) >= MAX_VERDICTS:
            verdicts.clear()
        if model_snapshot.complete:
            verdicts[model_snapshot.facts, setting] = verdict
    return verdict, model_snapshot


def _stock_logits(model: UserModel, prompts: list[list[int]], token: int) -> torch.Tensor:
    """`trial.stock_logits`, on a twin: transformers' loop may switch the config's experts while it runs."""
    generate = functools.partial(call_on_twin, model, next_generate(model))
    return trial.stock_logits(model, generate, prompts, token)


def _run_padded_trial(model: UserModel) -> Padding:
    """Compare a text's logits alone with those beside rows of its own length, and beside a longer row."""
    *tokens, next_token = trial.some_tokens(model, 3 * LENGTH + 1)
    text = tokens[:LENGTH]
    single = _stock_logits(model, [text], next_token)
    beside = _stock_logits(model, [*[text[-1:] * LENGTH] * 3, text], next_token)
    padded = _stock_logits(model, [tokens, text], next_token)
    return Padding(*(trial.agree(each, single, trial.tolerance(model)) for each in (beside, padded)))


def _run_packed_trial(inner: PreTrainedModel, fuse: bool) -> Shapes:
    """Return the layout of the pages if packed passes give stock's logits, else raise `Unsupported`.

    In low precision several texts are tried. MoE routers and normed states can amplify a rounding error past
    the tolerance, but seldom in every text.
    """
    tries = 1 if trial.tolerance(inner) == trial.FP32_TOLERANCE else ROUNDED_TRIES
    count = 3 * LENGTH + 1
    tokens = trial.some_tokens(inner, tries * count)
    for start in range(0, len(tokens), count):
        if shapes := _try_text(inner, fuse, tokens[start : start + count]):
            return shapes
    raise Unsupported(DIFFERS)


def _try_text(inner: PreTrainedModel, fuse: bool, tokens: list[int]) -> Shapes | None:
    """Run the packed trial on one text: a prefill between two neighbours, then one decode step.

    `tokens` holds the three sequences and the decoded token. Returns the layout of the pages, or None if the
    logits are not stock's. Raises `Unsupported` if the text's logits depend on its neighbours.
    """
    *tokens, next_token = tokens
    before, text, after = (tokens[i : i + LENGTH] for i in range(0, len(tokens), LENGTH))
    dropout = facts.has_active_dropout(inner)
    with _same_dropout(inner, dropout):
        expected = _stock_logits(inner, [text], next_token)
    if internals.is_recurrent(inner) and not dropout:  # stock's decode step omits Mamba 2's time_step_limit
        expected[1] = _stock_logits(inner, [[*text, next_token]], next_token)[0]

    # The text must give the same logits with other neighbours: they repeat its last token, to crowd that
    # token's experts, and one is at a distant position. The text moves to the end of the row too, unless
    # there is dropout, which depends on the place in the row.
    crowd, place = text[-1:] * LENGTH, 1 if dropout else 2
    positions = torch.arange(LENGTH, device=inner.device).repeat(3, 1)
    if getattr(facts.text_config(inner), "rope_parameters", None):
        positions[0] += max((facts.stated_length(inner) or 0) - LENGTH, 0)
    with finishing((passes := PackedPasses(inner, fuse)).runner.close):
        with _same_dropout(inner, dropout):
            texts = [text if i == place else crowd for i in range(3)]
            moved = passes.logits(texts, position_ids=positions.view(1, -1))[place]
        with _same_dropout(inner, dropout):
            packed = passes.logits([before, text, after])[1]
        with _same_dropout(inner, dropout):  # dropout matches stock's only if the text is alone
            first = passes.logits([text])[0] if dropout else packed
            later = passes.logits([[next_token]] * (1 if dropout else 3), extend=True)[0 if dropout else 1]

    if not trial.agree(moved, packed, _same_shape_tolerance(inner)):
        raise Unsupported(MIXES_TOKENS)
    if not trial.agree(torch.cat([first[-1:], later]), expected, trial.tolerance(inner)):
        return None
    return Shapes(passes.windows, passes.cache.formats(), inner.device, passes.chunked)


def _same_shape_tolerance(model: UserModel) -> float:
    """How far the logits of two passes with the same shapes may differ, which is less than usual."""
    has_experts = any("expert" in name for name, _ in model.named_parameters())
    return min(trial.tolerance(model), EXPERTS_TOLERANCE if has_experts else SAME_SHAPE_TOLERANCE)


def _same_dropout(model: UserModel, enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """If `enabled`, restores the random state on exit, so that every such block gets the same dropout."""
    return torch.random.fork_rng([model.device] if model.device.type == "cuda" else [], enabled=enabled)


class PackedPasses:
    """Runs a trial's packed forward passes, on a small paged cache of its own."""

    def __init__(self, model: PreTrainedModel, fuse: bool) -> None:
        layers = attention_layers(Cache(model.config))
        self.windows = tuple(layer.sliding_window if layer.is_sliding else None for layer in layers)
        recurrent = sum(mixer.kind.states for mixer in mixers_of(model))
        self.chunked = facts.is_chunked(model)
        self.cache = EngineCache(self.windows, model.device, recurrent=recurrent, chunked=self.chunked)
        binding = Pages(model, self.cache, GraphCache())
        model_snapshot = snapshot.of_model(model, model.device)
        self.runner = Runner(model, binding, model_snapshot, warning.of_runner, compile=False, fuse=fuse)

    @torch.no_grad()
    def logits(self, texts: list[list[int]], *, extend: bool = False, **inputs: Any) -> torch.Tensor:
        """One packed pass over texts of equal length. Returns [texts, tokens, vocab].

        Each text starts a new sequence, or with `extend` continues a sequence of the previous pass.
        """
        if not extend:
            self._sequences = [self.cache.sequence() for _ in texts]
        ids = torch.tensor(texts, device=self.runner.device)
        if internals.takes_logits_to_keep(self.runner.model):
            inputs["logits_to_keep"] = torch.arange(ids.numel(), device=ids.device)
        try:
            with self.cache.step(self._sequences, ids.shape[1]):
                logits = self.runner(input_ids=ids.view(1, -1), **inputs, return_dict=True).logits
        except AppendCountError as error:
            raise Unsupported("the model does not use each layer of its cache once a pass") from error
        return logits[0].unflatten(0, ids.shape)
