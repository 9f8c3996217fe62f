"""The model runner: forward passes for any decoding loop, on a dense or a paged cache, eager or in a graph.

The user's model is never changed: passes run on a twin of it (twin.py), and a binding (bindings.py) adapts
the kind of cache.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from transformers import PreTrainedModel

from kvops.cache.operators import NeedsHostLength
from kvops.graphs import capture
from kvops.graphs.graph import CaptureError, GraphCache
from kvops.hf.layers import attention
from kvops.hf.layers.methods import adapted_methods
from kvops.hf.layers.placeholders import placeholder_misuse
from kvops.hf.model import internals, snapshot
from kvops.hf.model.types import ModelProxy
from kvops.hf.model.unsupported import Unsupported
from kvops.hf.runner import kept
from kvops.hf.runner.bindings import Binding, Inputs
from kvops.hf.runner.scalars import ScalarsAsFills, copies_from_host
from kvops.hf.runner.twin import StockModel, Twins
from kvops.interrupts import complete, holding
from kvops.torch_internals import is_compile_error

# Changes allowed between two replays. A first step may set something up, but a model that keeps changing
# cannot use a graph.
MAX_CHANGES = 2


class StepOutput(dict[str, torch.Tensor]):
    """A step's outputs, read like a `ModelOutput`. A real one would take 50 microseconds to make."""

    __getattr__ = dict.get


class Runner(ModelProxy):
    """Stands for `model` in a generation loop: calling it is an eager pass, and `step` is a replayed one.

    Passes run on a twin of the model, with kvops' attention. A pass that fails is undone. If the cause is a
    known limit (see `_reason_to_fall_back`), the user's model takes over, with a warning. The user's model
    cannot read pages, so on pages the twin goes on without graphs, and raises if the graph was not the cause.

    `warn` is called once after a fallback, with whether the user's model took over, and the reason.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        binding: Binding,
        model_snapshot: snapshot.Snapshot,
        warn: Callable[[bool, str], None],
        *,
        compile: bool,
        fuse: bool,
    ) -> None:
        super().__init__(model)
        self._device, self._fuse = model.device, fuse
        self.replaying = False  # whether the last step ran no Python, so that the next costs the host little
        self.roll_back: Callable[[], None] = lambda: None  # undoes the last pass
        self._binding = binding
        self._compiled = kept.compiled_logits_of(model) if compile else None
        self._twins: dict[bool, Twins] = {}  # keyed by `for_steps`
        self._reason = model_snapshot.untrusted  # why the runner fell back, once it has
        self._warn, self._warned, self._changes = warn, False, 0
        self.snapshot = model_snapshot  # the model's latest snapshot
        self._constants = snapshot.Snapshot([])  # of the last step's inputs that are not tensors
        self._plain_inputs: Any = None  # the last step's constants, if `==` can compare them
        self._graph_key: Any = None
        self._tensor_names: Iterable[str] = ()  # of the last step's inputs
        self._graphs = binding.graphs

    def __call__(self, **inputs: Any) -> Any:
        """An eager forward pass, as for a prefill. It takes and returns what the model's forward does."""
        return self._attempt(self._run_eagerly, inputs)

    def step(self, **inputs: Any) -> Any:
        """A decode step, which from the second pass with these shapes on is a CUDA graph.

        `inputs` are the model's, such as `input_ids`, [batch, tokens]. The result has only `logits`.
        """
        return self._attempt(self._run_graphed, inputs)

    def lacks_graphs(self, sizes: Iterable[int]) -> list[int]:
        """Of these numbers of tokens, those for which a step like the last has no graph, and could keep one.

        A compiled step is left out, since each size may take a minute.
        """
        if (
            self._reason
            or self._compiled
            or self._graph_key is None
            or self._graphs is not self._binding.graphs
        ):
            return []
        captured = self._graphs.captured_shapes((self._graph_key, *self._tensor_names))
        return [size for size in sizes if (1, size) not in captured]

    def fall_back(self, reason: str) -> None:
        """Stop using graphs, from the next pass on. The first reason given is the one in the warning."""
        self._reason, self.replaying = self._reason or reason, False

    def follow_changes(self, *, expected: bool = False) -> bool:
        """Return whether the model has changed, and if so drop the twins. Call this after user code has run.

        A model that keeps changing stops using graphs, unless the changes are `expected`.
        """
        if self.on_stock() or self.snapshot.untouched():
            return False
        before, self.snapshot = self.snapshot, snapshot.of_model(self.model, self._device)
        if self.snapshot.facts == before.facts:
            return False
        self.close()
        if self.snapshot.untrusted:
            self.fall_back(self.snapshot.untrusted)
        self._changes = 0 if expected else self._changes
        self._count_change("the model changes from step to step")
        return True

    def on_stock(self) -> bool:
        """Whether the runner has fallen back to calling the user's own model."""
        return self._reason is not None and self._binding.stock_can_read

    def _attempt(self, run: Callable[[Inputs], Any], inputs: Inputs) -> Any:
        """Run one pass with `run`. On an error undo the pass, and for a known limit retry on a fallback."""
        self.roll_back = functools.partial(complete, self._binding.begin(inputs))
        if self._reason is None:
            try:
                return run(inputs)
            except BaseException as error:
                self.roll_back()
                if isinstance(error, CaptureError) and copies_from_host(error) and self._enable_fills():
                    return self._attempt(run, inputs)
                if (reason := _reason_to_fall_back(error)) is None:
                    raise
                only_the_graph = isinstance(error, CaptureError) or is_compile_error(error)
                if not (self._binding.stock_can_read or only_the_graph):
                    raise Unsupported(reason) from error
                self.fall_back(reason)
        try:  # if the call itself is at fault, this raises its error before any warning
            outputs = StockModel(self.model)(**inputs) if self.on_stock() else self._run_eagerly(inputs)
        except BaseException:
            self.roll_back()
            raise
        if not self._warned and self._reason is not None:
            self._warned = True
            self._warn(self.on_stock(), self._reason)
        return outputs

    def _run_eagerly(self, inputs: Inputs) -> Any:
        return self._twin(for_steps=False)(**self._binding.eager_inputs(inputs))

    def _run_graphed(self, inputs: Inputs) -> Any:
        """One step through the graph cache, which warms up, captures or replays.

        Tensor inputs are the graph's arguments. The other inputs are constants, and so part of its key.
        """
        caches, inputs = self._binding.graph_inputs(inputs, stock_code=self.snapshot.stock)
        tensors = {name: x for name, x in inputs.items() if isinstance(x, torch.Tensor)}
        constants = {name: x for name, x in inputs.items() if name not in tensors}
        is_new, key = self._update_graph_key(constants), (self._graph_key, *tensors)
        self._tensor_names = key[1:]
        # A compiled pass cannot check the model's use of its placeholders, so an eager one comes first.
        checking = self._compiled is not None and is_new and not self._graphs.knows(key)
        logits_of = kept.logits_of if checking or self._compiled is None else self._compiled

        def forward(*values: torch.Tensor) -> torch.Tensor:
            self.replaying = False
            graph_inputs = constants | dict(zip(tensors, values, strict=True))
            model_inputs = self._binding.model_inputs(graph_inputs, compiled=logits_of is self._compiled)
            twin = self._twin(for_steps=True)
            mode = ScalarsAsFills() if self._fills_scalars() else contextlib.nullcontext()
            logits = holding(mode, logits_of, twin, model_inputs)
            self._binding.check_step()
            return logits

        self.replaying = True
        graphs = GraphCache() if checking else self._graphs
        logits = graphs(forward, caches, *tensors.values(), key=key)
        if self.replaying:
            self._changes = 0
        else:  # Python ran, and a first pass may set something up
            self.follow_changes()
        return StepOutput(logits=logits)

    def _fills_scalars(self) -> bool:
        """Whether steps run under `ScalarsAsFills`, which is safe only for the libraries' own code."""
        return self.model in kept.copies_scalars and self.snapshot.stock and self._compiled is None

    def _enable_fills(self) -> bool:
        """Turn on `ScalarsAsFills` for this model. Returns whether that makes a retry worthwhile."""
        before = self._fills_scalars()
        kept.copies_scalars.add(self.model)
        return self._fills_scalars() and not before

    def _update_graph_key(self, constants: Inputs) -> bool:
        """Set the key to all that a graph depends on, beside its tensors. Returns whether the key is new."""
        plain = constants if snapshot.are_plain(constants.values()) else None
        if self._graph_key is not None and plain is not None and plain == self._plain_inputs:
            return False
        self._plain_inputs = plain
        before, self._constants = self._constants, snapshot.Snapshot([constants], self._device)
        if self._graph_key is not None:
            if self._constants.facts == before.facts:
                return False
            self._count_change("the model's inputs change from step to step")
        facts = (
            self.snapshot.facts,
            self._constants.facts,
            self._binding.formats,
            self._compiled or self._fuse,
        )
        if self._constants.untrusted:
            raise Unsupported(self._constants.untrusted)
        self._graph_key = frozenset([facts])  # a frozenset caches its hash, and there are thousands of facts
        reusable = self.snapshot.complete and self._constants.complete
        self._graphs = self._binding.graphs if reusable else GraphCache()
        return True

    def _count_change(self, reason: str) -> None:
        """Invalidate the graph's key, and fall back for `reason` after too many changes with no replay."""
        self._graph_key, self.replaying = None, False
        self._changes += 1
        if self._changes > MAX_CHANGES and capture.supported(self._device):
            self.fall_back(reason)

    def _twin(self, *, for_steps: bool) -> PreTrainedModel:
        """The twin of the model for decode steps, or the one for eager passes. Each is built on first use."""
        if for_steps not in self._twins:
            model, on_pages = self.model, not self._binding.stock_can_read
            own_attention = self._binding.padding_matters and not for_steps
            name = internals.attention_name(model) if own_attention else attention.NAME
            settings = internals.twin_settings(model, name, for_steps=for_steps)
            fuse = self._fuse and not (for_steps and self._compiled)  # Inductor fuses for itself
            methods = adapted_methods(model, self.snapshot, fuse=fuse, for_steps=for_steps, on_pages=on_pages)
            self._twins[for_steps] = Twins(model, settings, methods)
        return self._twins[for_steps].root

    def close(self) -> None:
        """Drop the twins, which hold the weights. A later pass makes new ones."""
        while self._twins:
            self._twins.popitem()[1].close()


def _reason_to_fall_back(error: BaseException) -> str | None:
    """The reason for a warning, if `error` is a known limit of kvops that a slower route avoids.

    None for the user's own errors, a lack of memory, or a fault in kvops, which must all be raised.
    """
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, Unsupported | CaptureError):
        return first_line
    if isinstance(error, NeedsHostLength):
        return "the model works on its cache during a step"
    if is_compile_error(error):
        return f"the model's step cannot be compiled ({first_line})"
    return placeholder_misuse(error)
