"""Which path a call takes, and why: on pages, on the dense cache, or wholly by transformers' own code.

A `generate` call is asked three times, since each answer needs more of it: `why_own_generate` before the call
has a cache, `why_stock_loop` once it has a config, and `route_generate` once stock has prepared its inputs.
An engine asks `route_requests`. Each reason completes the sentence "kvops is running ..., since".
"""

from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig, PreTrainedModel

from kvops.hf.model import facts, internals, snapshot
from kvops.hf.model.patches import next_generate
from kvops.hf.model.snapshot import Snapshot
from kvops.hf.model.types import UserModel
from kvops.hf.model.unsupported import Unsupported
from kvops.hf.model.wrappers import inner_model
from kvops.hf.route import obstacles, packing, warning
from kvops.hf.route.inputs import suit_pages
from kvops.torch_internals import hooks_of

UNSUITABLE_INPUTS = "its inputs are not plain, left-padded tokens, or may outgrow the model's positions"


class Route(NamedTuple):
    snapshot: Snapshot  # of the model for which the route was chosen
    shapes: packing.Shapes | None = None  # of the pages, if the call runs on pages
    why: str | None = None  # it does not run on pages
    padding: packing.Padding = packing.ALONE  # what such requests allow in a padded batch

    @property
    def on_pages(self) -> bool:
        return self.shapes is not None

    def warn_of_batches(self) -> None:
        warning.warn(warning.PADDED if self.padding.keeps_rows_apart else warning.ALONE, self.why)


def why_own_generate(model: UserModel, arguments: dict[str, Any]) -> str | None:
    """Why other code manages this call's cache, if any does. Such code gets no cache from kvops."""
    inner = inner_model(model)
    return next(obstacles.own_generation(model, inner, next_generate(inner), arguments), None)


def why_stock_loop(
    model: PreTrainedModel, config: GenerationConfig, arguments: dict[str, Any], cache: Any
) -> str | None:
    """Why kvops' decoding loop cannot run this call, or None if it can."""
    why = next(obstacles.in_generate(model, config, arguments, cache), None)
    untrusted = why and snapshot.of_model(model, model.device).untrusted
    return f"{why}, and {untrusted}" if untrusted else why


def route_generate(
    model: PreTrainedModel,
    ids: torch.Tensor,
    config: GenerationConfig,
    inputs: dict[str, Any],
    fuse: bool,
    gains: bool,
) -> Route:
    """Pages serve a `generate` call only where nothing could tell them from its dense cache.

    They must also gain something. The caller may know that it `gains`, and a model always does whose
    recurrent state or chunked attention has kernels only on pages.
    """
    route = Route(snapshot.of_model(model, model.device))
    gains = gains or internals.is_recurrent(model) or facts.is_chunked(model)
    if not route.snapshot.stock:
        return route._replace(why=route.snapshot.untrusted or "the model has code of your own")
    if not suit_pages(model, ids, config, inputs, gains=gains):
        why = "it returns a cache" if config.return_dict_in_generate else UNSUITABLE_INPUTS
        return route._replace(why=why)
    if not all(internals.is_inert(hook) for x in model.modules() for hook in hooks_of(x)):
        return route._replace(why="the model has hooks")
    try:
        shapes, model_snapshot = packing.try_packing(model, route.snapshot, fuse=fuse)
    except Unsupported as error:
        return route._replace(why=str(error))
    return Route(model_snapshot, shapes)


def route_requests(model: UserModel, fuse: bool, scores: bool, why: str | None = None) -> Route:
    """Pages for an engine's requests, or else padded batches. The caller may know `why` pages are ruled out.

    Requests that it `scores` must follow the model's plain forward pass, and the others its `generate`.
    """
    model_snapshot = snapshot.of_model(inner_model(model), model.device)
    if model_snapshot.untrusted:  # no trial can show that such code keeps sequences apart
        return Route(model_snapshot, why=model_snapshot.untrusted)
    try:
        if why is None:
            shapes, model_snapshot = packing.try_packing(model, model_snapshot, fuse=fuse)
            if not scores or packing.counts_positions_from_zero(model, model_snapshot):
                return Route(model_snapshot, shapes)
            why = "the model's forward pass counts positions in a way of its own"
    except Unsupported as error:
        why = str(error)
    padding = packing.try_padding(model, model_snapshot, why)
    if scores and not packing.is_causal(model, model_snapshot):
        padding = padding._replace(ignores_padding=False)
    return Route(model_snapshot, None, why, padding)
