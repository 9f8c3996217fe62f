"""The path that a call takes, and why. Each function here decides at one point in the life of a call."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

import torch

from kvops.hf.model import facts, internals, snapshot
from kvops.hf.model.patches import next_generate
from kvops.hf.model.snapshot import Snapshot
from kvops.hf.model.unsupported import Unsupported
from kvops.hf.model.wrappers import inner_model, reads_prompts
from kvops.hf.route import obstacles, packing, warning
from kvops.hf.route.inputs import suit_pages
from kvops.hf.route.packing import Shapes
from kvops.hf.runner.bindings import Binding
from kvops.hf.runner.runner import Runner
from kvops.interrupts import CleanUps
from kvops.torch_internals import hooks_of


@dataclasses.dataclass(frozen=True)
class Route:
    cache: Literal["pages", "dense", "stock"]  # "stock" leaves the whole loop to transformers
    step: Literal["graph", "eager", "stock"]  # "eager" is kvops' twin of the model, and "stock" the model
    why: str | None = None  # completes "..., since", if a faster route was ruled out
    snapshot: Snapshot = dataclasses.field(default_factory=lambda: Snapshot([]))
    shapes: Shapes | None = None  # of the pages
    padding: packing.Padding = packing.ALONE  # of requests that cannot be packed

    def warn(self, of: str = "model") -> None:
        warning.warn(warning.STOCK, self.why, of)

    def warn_of_batches(self) -> None:
        warning.warn(warning.PADDED if self.padding.keeps_rows_apart else warning.ALONE, self.why)

    def runner(
        self, model: Any, binding: Binding, cleanup_stack: CleanUps, *, compile: bool, fuse: bool
    ) -> Runner:
        runner = Runner(model, binding, self.snapshot, warning.of_runner, compile=compile, fuse=fuse)
        cleanup_stack.at_close(runner.close)
        return runner


def of_generate_method(model: Any, arguments: dict[str, Any]) -> Route:
    """Before the call has a cache: code that manages its own gets none that it did not ask for."""
    inner = inner_model(model)
    why = next(obstacles.own_generation(model, inner, next_generate(inner), arguments), None)
    return Route("stock", "stock", why) if why else Route("dense", "graph")


def of_steps(model: Any) -> Route:
    """Whether a padded batch can run a token at a time, or only whole, by the model's own `generate`."""
    inner = inner_model(model)
    if reads_prompts(model) or internals.is_sharded(inner) or not internals.samples_as_usual(inner):
        return Route("stock", "stock")
    return of_generate_method(model, {})


def of_call(model: Any, config: Any, arguments: dict[str, Any], cache: Any) -> Route:
    """Before stock `generate` prepares the inputs: whether kvops' loop can follow."""
    if (why := next(obstacles.in_generate(model, config, arguments, cache), None)) is None:
        return Route("dense", "graph")
    untrusted = snapshot.of_model(model, model.device).untrusted
    return Route("stock", "stock", f"{why}, and {untrusted}" if untrusted else why)


def of_inputs(
    model: Any,
    ids: torch.Tensor,
    config: Any,
    model_kwargs: dict[str, Any],
    *,
    may_page: bool,
    fuse: bool,
    gains: bool = False,
) -> Route:
    """Pages serve a `generate` call only where nothing could tell them from its dense cache.

    They must also gain something. The caller may know that it `gains`, and a model always does whose
    recurrent state or chunked attention has kernels only there.
    """
    route = of_dense(snapshot.of_model(model, model.device))
    gains = gains or internals.is_recurrent(model) or facts.is_chunked(model)
    if not (may_page and route.snapshot.stock and suit_pages(model, ids, config, model_kwargs, gains=gains)):
        return route
    if not all(internals.is_inert(hook) for x in model.modules() for hook in hooks_of(x)):
        return route
    try:
        return _on_pages(model, route.snapshot, fuse)
    except Unsupported:
        return route


def of_dense(seen: Snapshot) -> Route:
    return Route("dense", "stock" if seen.untrusted else "graph", seen.untrusted, seen)


def of_assistant(model: Any) -> Route:
    route = of_dense(snapshot.of_model(inner_model(model), model.device))
    why = next(obstacles.in_assistant(model), route.why)
    return Route("stock", "stock", why) if why else route


def of_requests(model: Any, *, fuse: bool, scores: bool) -> Route:
    """For the engine: pages, or else padded batches. Requests that it `scores` follow the plain forward."""
    route = of_dense(snapshot.of_model(inner_model(model), model.device))
    if route.snapshot.untrusted:  # no trial can show that such code keeps sequences apart
        return route
    try:
        paged = _on_pages(model, route.snapshot, fuse)
        if not scores or packing.counts_positions_from_zero(model, paged.snapshot):
            return paged
        why = "the model's forward pass counts positions in a way of its own"
    except Unsupported as error:
        why = str(error)
    padding = packing.try_padding(model, route.snapshot, why)
    if scores and not packing.is_causal(model, route.snapshot):
        padding = padding._replace(ignores_padding=False)
    return dataclasses.replace(route, why=why, padding=padding)


def of_other_media(model: Any) -> Route:
    """For such requests to a model that runs its others on pages."""
    why = "they have audio, video, or images of a kind that pages do not take"
    seen = snapshot.of_model(inner_model(model), model.device)
    return Route("dense", "graph", why, seen, padding=packing.try_padding(model, seen, why))


def _on_pages(model: Any, seen: Snapshot, fuse: bool) -> Route:
    shapes, seen = packing.try_packing(model, seen, fuse=fuse)
    alone = internals.tensor_parallel_group(model) is None  # a rank could not fall back by itself
    return Route("pages", "graph" if alone else "eager", None, seen, shapes)
