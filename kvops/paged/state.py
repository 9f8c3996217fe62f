"""What a PagedCache and its sequences share: the tables, the pools, and the step that is open."""

from __future__ import annotations

import contextlib
import weakref
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from kvops.formats.codec import INT4
from kvops.formats.layout import signature
from kvops.formats.pages import PageFormat
from kvops.graphs.replay import Uses, recorded_uses, recording, scratch
from kvops.memory.host import HostMemory
from kvops.ops.attention.attention import OptionalTensor
from kvops.ops.attention.paged_plan import Schedules
from kvops.ops.checks import integer
from kvops.ops.handles import new_handle
from kvops.ops.recurrent.recurrent import Convolution, Scan
from kvops.paged import layers, operators
from kvops.paged.attend import Options, attend
from kvops.paged.budget import Budget
from kvops.paged.four_bits.rounding import round_pages
from kvops.paged.four_bits.step import RoundingStep
from kvops.paged.four_bits.tables import EXACT, ROUNDED, ExactTable, RoundedTable
from kvops.paged.host.pages import HostPages
from kvops.paged.pool import Format, Layer, Pool
from kvops.paged.prefixes.index import MayEndAt, PrefixIndex
from kvops.paged.slots import SlotTable
from kvops.paged.step import Step
from kvops.paged.table import PageTable, Row
from kvops.torch_internals import current_stream

APPEND, ATTEND, POSITIONS, ROUND = "append", "attend", "positions", "round"


class AppendCountError(RuntimeError):
    """A layer did not have exactly one append in a step."""


class State:
    """The state behind a PagedCache.

    It implements `Replayable`, so that `kvops.graphed` can track a step's appends across graph replays. The
    `uses` of that protocol are the (operation, layer) pairs in the graph.
    """

    def __init__(
        self,
        windows: Sequence[int | None],
        device: torch.device | None,
        dtype: torch.dtype | None,
        max_bytes: int | None,
        host_memory: HostMemory | None,
        recurrent: int = 0,
        chunked: bool = False,
    ) -> None:
        """`windows` has an entry for each attention layer. Layers with the same window share a page table.

        The `recurrent` layers are numbered after the attention layers, and share the last table. In 4 bits,
        only layers without a window are rounded, and the others keep their input's type.
        """
        self.attending, self.rounding_layers = len(windows), set[int]()
        if dtype == INT4:
            dtype, self.rounding_layers = None, {i for i, window in enumerate(windows) if window is None}
        self.tables: list[PageTable] = [ExactTable(), RoundedTable()] if self.rounding_layers else []
        by_window: dict[int | None, int] = {None: EXACT} if self.rounding_layers else {}
        for window in windows:
            if window not in by_window:
                by_window[window] = len(self.tables)
                self.tables.append(PageTable(window, chunked=chunked))
        self.table_of = [by_window[window] for window in windows] + [len(self.tables)] * recurrent
        self.slots = SlotTable() if recurrent else None
        self.tables += [self.slots] if self.slots else []
        self.prefixes = PrefixIndex(self.tables)
        self.handle = new_handle(self)
        self.step: Step | None = None
        self.stepping_sequences: set[object] = set()  # holding them also keeps them from being collected
        self._rows_of: dict[weakref.ref[Any], list[Row]] = {}  # by sequence, one for each table
        # The garbage collector may run in the middle of any change, so it only queues sequences here.
        self._collected: deque[weakref.ref[Any]] = deque()
        self._given_device, self.dtype, self._max_bytes = device, dtype, max_bytes
        self._host_memory = host_memory
        self.is_formatted = False  # whether a step has been committed, so that every layer has its format
        self._set_pools(None)

    def _set_pools(self, device: torch.device | None) -> None:
        """Start over on `device`, with no memory and no formats."""
        counts = Counter(self.table_of + [ROUNDED] * len(self.rounding_layers))
        pools = [Pool(table, counts[t], device) for t, table in enumerate(self.tables) if device]
        in_order = [iter(pool.layers) for pool in pools]
        self.layers: list[Layer] = [next(in_order[t]) for t in self.table_of if pools]
        for i in sorted(self.rounding_layers) if pools else ():
            self.layers[i].rounded = next(in_order[ROUNDED])
        self.prefixes.levels.host = HostPages(self._host_memory, pools)
        self.device, self.pools, self.budget = (
            device,
            pools,
            Budget(pools, self.prefixes.levels, self._max_bytes),
        )
        self.anchor = [pool.descriptors for pool in pools]

    def on_host(self, what: str) -> State:
        """Begin the host-side method named `what`: free garbage-collected sequences, and return `self`.

        Raises in a captured or compiled function, whose replays would skip the host's work.
        """
        if torch.compiler.is_dynamo_compiling():
            operators.refuse(self.handle, what)
        if recording.get() is not None or self.capturing():
            raise operators.outside_graphs_only(what)
        if self._collected:
            self.run_idempotent(self._free_collected)
        return self

    def check_layer(self, layer: int) -> int:
        """`layer` as an int, after checking that it is the index of an attention layer."""
        layer = integer("layer", layer)
        if not 0 <= layer < self.attending:
            raise IndexError(f"layer is {layer}: expected 0 to {self.attending - 1}")
        return layer

    def formats(self) -> Sequence[Format]:
        """The format that most of each layer's tokens are in."""
        return tuple((layer.rounded or layer).format for layer in self.layers)

    def page_bytes(self, formats: Sequence[Format]) -> list[int]:
        """The size of each table's pages, were the layers to have these `formats`."""
        sizes = [0] * len(self.tables)
        for i, (t, format) in enumerate(zip(self.table_of, formats, strict=True)):
            if i in self.rounding_layers and isinstance(format, PageFormat):
                sizes[ROUNDED], format = sizes[ROUNDED] + format.page_bytes, format.widened()
            sizes[t] += format.page_bytes
        return sizes

    def bring_in(self, tokens: array[int], may_end_at: MayEndAt) -> int:
        """Queue the copies that put the longest prefix of `tokens` on the device. Returns their bytes.

        It does nothing if the device has no room, or during a step, when no pool may change.
        """
        path, wanted = self.prefixes.to_bring_in(tokens, may_end_at)
        if not wanted or self.step is not None:
            return 0
        levels, needs = self.prefixes.levels, Counter(t for _, t in wanted)
        try:
            levels.set_aside(path)
            self.budget.find_pages([needs[t] for t in range(len(self.tables))])
            for node in path:
                node.on_device = True
            levels.bring_in(wanted)
            levels.put_back()
        except BaseException as error:
            self.rebuild_refcounts()
            if not isinstance(error, torch.OutOfMemoryError):
                raise
            return 0
        return sum(self.pools[t].page_bytes * pages for t, pages in needs.items())

    def add_sequence(self, sequence: object, rows: list[Row]) -> None:
        """Register `sequence` as the owner of `rows`, which are freed when it is garbage-collected."""
        self._rows_of[weakref.ref(sequence, self._collected.append)] = rows

    def free(self, rows: list[Row]) -> None:
        """Release a sequence's pages in every table, and empty its list of `rows`."""
        freed, rows[:] = rows[:], []
        for table, row in zip(self.tables, freed, strict=False):
            table.remove_row(row)

    def _free_collected(self) -> None:
        """Free the rows of the sequences that the garbage collector has queued."""
        while self._collected:
            self.free(self._rows_of.pop(self._collected[0], []))
            self._collected.popleft()

    def run_idempotent(self, change: Callable[..., Any], *args: Any) -> None:
        """Run `change(*args)` to its end, even if Ctrl-C interrupts it.

        After an exception the refcounts are rebuilt, the change runs again, and the exception is re-raised.
        So the change must be safe to run twice.
        """
        try:
            change(*args)
        except BaseException:
            self.rebuild_refcounts()
            change(*args)
            raise

    def rebuild_refcounts(self) -> None:
        """Recover from an interrupted change.

        The sequences' rows and the prefix trie are the truth. Refcounts, free lists, the LRU order and the
        descriptors are derived from them again.
        """
        self.prefixes.rebuild()
        for t, table in enumerate(self.tables):
            rows = [rows[t] for rows in self._rows_of.values() if rows]
            held = [] if self.step is None else [page for _, page in self.step.copied[t]]
            table.recount(
                rows, held, self.prefixes.levels.pages_in(table), table.capacity if self.pools else 0
            )
        for pool in self.pools:
            pool.write_descriptors()

    @contextlib.contextmanager
    def stepping(self, step: Step, sequences: Sequence[object]) -> Iterator[None]:
        """Open `step` for the block: reserve its pages, then commit it, or after any exception undo it."""
        try:
            if self.device is None:
                self._set_pools(self._given_device or default_device())
            step.begin(self.pools, self.budget)
            self.step, self.stepping_sequences = step, set(sequences)
            yield
            if len(step.appended) < len(self.layers):
                missing = sorted(set(range(len(self.layers))) - step.appended)
                raise AppendCountError(
                    f"the step ended with no append to layers {missing}, and is taken back"
                )
            step.commit()
            self.step, self.stepping_sequences, self.is_formatted = None, set(), True
        except BaseException:
            step.undo()
            self.step, self.stepping_sequences = None, set()
            if not self.is_formatted:
                self._set_pools(None)
            self.rebuild_refcounts()
            raise

    def positions(self) -> torch.Tensor:
        """The open step's token positions, int64 [tokens]."""
        step, uses = self.open_step(POSITIONS), recorded_uses(self, "PagedCache")
        assert self.device is not None
        if uses is not None:
            uses.append((POSITIONS, 0))
        return layers.positions(self.layers[0], step.metadata[0], self.device)

    def append(self, index: int, k: torch.Tensor, v: torch.Tensor) -> None:
        """Write `k` and `v`, [1, heads, tokens, head_dim], into the pages of layer `index`, once a step."""
        step, uses = self.open_step(APPEND), recorded_uses(self, "PagedCache")
        capturing = self.capturing()
        if capturing and uses is None:
            raise RuntimeError(
                "a PagedCache cannot follow an append in your own CUDA graph: use kvops.graphed"
            )
        if self._has_append(step, index, uses):
            raise AppendCountError(f"layer {index} has had its append in this step: expected exactly one")
        if self.layers[index].format is None:
            self._format_layer(step, index, k, v)
        layer = self.layers[index]
        launch = layers.plan_append(layer.format, signature(k), signature(v), step.tokens)
        if launch is not None:
            launch(layer.descriptor, k.data_ptr(), v.data_ptr())
        elif step.tokens:
            layers.append_with_torch(layer, step.metadata[self.table_of[index]], k, v)
        if layer.rounded is not None:
            self._round_after_last(step, index, uses)
        if uses is not None:
            uses.append((APPEND, index))
        if not capturing:
            step.appended.add(index)

    def attend(
        self,
        index: int,
        q: torch.Tensor,
        sinks: OptionalTensor,
        scale: float | None,
        softcap: float | None,
        latent: bool = False,
    ) -> torch.Tensor:
        """Attention of `q`, [1, heads, tokens, head_dim], over layer `index`: [tokens, heads, v_head_dim]."""
        step, uses, table = self.open_step(ATTEND), recorded_uses(self, "PagedCache"), self.table_of[index]
        if not self._has_append(step, index, uses):
            raise RuntimeError(f"layer {index} has had no append in this step: append before you attend")
        schedules: Schedules | None = {} if self.capturing() else None
        if uses is not None:  # a graph is replayed whole, so the layers of a table can share a schedule
            stream = current_stream(q.device.index) if q.is_cuda else None
            schedules = scratch().setdefault((self, table, stream), {})
        result = attend(step, self.layers[index], table, q, sinks, Options(scale, softcap, latent), schedules)
        if uses is not None:
            uses.append((ATTEND, index))
        return result

    def advance(self, index: int, operation: Convolution | Scan) -> torch.Tensor:
        """Run the step's tokens through recurrent layer `index`. This counts as the layer's append."""
        step, uses, layer = self.open_step(APPEND), recorded_uses(self, "PagedCache"), self.layers[index]
        if self._has_append(step, index, uses) or index in step.overwritten:
            raise AppendCountError(f"recurrent layer {index} has had its tokens in this step")
        pieces, format, result = step.metadata[-1], operation.format(), operation.result()
        if result.shape[0] != step.tokens or (uses is not None and pieces.prompts):
            raise ValueError("a recurrent layer takes the step's tokens, and in a graph no prompt")
        if layer.format is None:
            self.budget.admit(self.pools[-1], layer, format)
        elif layer.format != format:
            raise ValueError(f"recurrent layer {index} holds {layer.format}, but was given {format}")
        if uses is not None:
            uses.append((APPEND, index))
        if not self.capturing():
            step.appended.add(index)
        if pieces.prompts:
            step.overwritten.add(index)
        return layers.advance(layer, pieces, operation)

    def open_step(self, what: str) -> Step:
        """The step that is open. If there is none, raises an error that names the method `what`."""
        if self.step is None:
            raise RuntimeError(f"PagedCache.{what} needs a step: use it inside `with cache.step(...)`")
        return self.step

    def _has_append(self, step: Step, index: int, uses: Uses | None) -> bool:
        """Whether layer `index` has had its append in this step.

        An append under graph capture has not run, so only the recorded `uses` know of it.
        """
        return index in step.appended or (uses is not None and (APPEND, index) in uses)

    def _round_after_last(self, step: Step, index: int, uses: Uses | None) -> None:
        """Round the step's pages in all layers, if layer `index` has just had the last of their appends."""
        assert isinstance(step, RoundingStep)
        appended = {index, *step.appended, *(i for what, i in uses or () if what == APPEND)}
        if appended >= self.rounding_layers and (step.rounding or uses is not None):
            round_pages(self.pools[EXACT], self.pools[ROUNDED], step.rounding, step.tokens)
            if uses is not None:
                uses.append((ROUND, 0))

    def _format_layer(self, step: Step, index: int, k: torch.Tensor, v: torch.Tensor) -> None:
        """Take a layer's format from its first append, and allocate its pages.

        The cache's very first append also decides the device, unless the user gave one.
        """
        assert self.device is not None
        device = self.device if self._given_device or step.appended else k.device
        format = layers.format_of(k, v, self.dtype, device)
        rounded = layers.format_of(k, v, INT4, device) if index in self.rounding_layers else None
        layers.plan_append(format, signature(k), signature(v), step.tokens)  # raises before any change
        if device != self.device:
            self._set_pools(device)
            step.upload(self.pools)
        layer = self.layers[index]
        if rounded and layer.rounded and layer.rounded.format is None:
            self.budget.admit(self.pools[ROUNDED], layer.rounded, rounded)
        self.budget.admit(self.pools[self.table_of[index]], layer, format)

    def capturing(self) -> bool:
        """Whether the current stream is capturing a CUDA graph."""
        return (
            self.device is not None
            and self.device.type == "cuda"
            and torch.cuda.is_current_stream_capturing()
        )

    def variant(self) -> int | None:
        """The part of a graph's key that this cache decides: the step's number of tokens."""
        return None if self.step is None else self.step.tokens

    def checkpoint(self) -> set[int]:
        """The layers that have had their append, for `roll_back` to return to if a graphed call fails."""
        return set() if self.step is None else set(self.step.appended)

    def roll_back(self, checkpoint: set[int]) -> None:
        """Forget the appends since `checkpoint`. No data is restored, since appending again overwrites it."""
        if self.step is not None:
            self.step.appended = checkpoint

    def can_replay(self, uses: Uses) -> bool:
        """Whether a graph's `uses` are valid now: each layer appends once, and before it attends.

        A graph has no launch for a recurrent layer's prompts, and rounds pages only after the last append.
        """
        step = self.open_step("graphed")
        if self.slots is not None and step.metadata[-1].prompts:
            return False
        appended = set(step.appended)
        for what, index in uses:
            if what in (APPEND, ATTEND) and (index in appended) != (what == ATTEND):
                return False
            if what == APPEND:
                appended.add(index)
        is_last = appended >= self.rounding_layers and not step.appended >= self.rounding_layers
        return not self.rounding_layers or is_last == ((ROUND, 0) in uses)

    def prepare_replay(self, uses: Uses) -> None:
        """Nothing is needed: opening the step has reserved the pages and uploaded the metadata."""

    def commit_replay(self, uses: Uses) -> None:
        """Count the replayed graph's appends as done."""
        self.open_step("graphed").appended.update(index for what, index in uses if what == APPEND)


def default_device() -> torch.device:
    """The device that `positions` uses in a first step, until the first append shows the real one."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
