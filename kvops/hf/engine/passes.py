"""A scheduler's batch as one forward pass: packed in one row, and a graph unless it has many tokens."""

import contextlib
import functools
import gc
import math
from array import array
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate, chain
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from kvops.formats.codec import QUANTIZED
from kvops.formats.layout import power_of_two, round_up
from kvops.graphs import capture
from kvops.hf.engine.media import collate
from kvops.hf.engine.pages import Paged
from kvops.hf.engine.request import Request
from kvops.hf.engine.scheduler import Batch, Scheduler
from kvops.hf.layers import head
from kvops.hf.model import facts, internals, vision
from kvops.memory import driver_memory
from kvops.paged.segments import Blocks, Mask
from kvops.paged.sequence import PagedSequence
from kvops.upload import upload

T = TypeVar("T")
PREFILL_WITH_ALL_LOGITS = 2048  # tokens per step, for a model that does not take `logits_to_keep`
# A step with prompts is a graph up to so many tokens x the hidden size. Past that, Python keeps ahead of
# a GPU, and a graph's activations would hold too much memory for good.
GRAPHED_ACTIVATIONS = 2**22
# A graph reads quantized pages in place. Past so many scores in a layer, an eager pass wins by widening them.
GRAPHED_SCORES = 2**27
MIN_TOKENS, TOKENS_STEP = 16, 512  # such a graph has a power of two of tokens, or a multiple of that step
LOGITS_ROWS = 16, 128, 512  # the numbers of logits that such a graph may return


Drafts = Mapping[Request, "array[int]"]  # the tokens that are guessed to follow each request's last one


class Logits(NamedTuple):
    """The logits from which the requests' next tokens are drawn."""

    values: torch.Tensor  # [rows, vocab]
    rows: list[int]  # each request's row of `values`; forks of one prompt share a row
    requests: list[Request]
    drafts: Drafts | None = None  # a request's drafts have the rows that follow its own


class InFlight(NamedTuple):
    """Tokens that were drawn, and that the host has not read yet."""

    tokens: torch.Tensor  # [requests], on the device
    requests: list[Request]


class NoPages(torch.OutOfMemoryError):
    """There were too few pages to begin the step, as opposed to too little memory for activations."""


def bucket(rows: int) -> int:
    """The batch size that a decode graph is captured for: 1, 2, 4, 8, 16, and then in steps.

    A step is 16 rows, or a sixteenth of the next power of two if that is more.
    """
    most = power_of_two(rows)
    return round_up(rows, max(min(most, 16), most // 16))


@functools.cache
def _collect_once() -> None:
    """Imports and compilation leave a full garbage collection due, which would stall a job for 0.2 s."""
    gc.collect()


def _position(request: Request, index: Any) -> Any:
    """The position id of the request's tokens at `index`, if they follow all its images.

    `layers.long_rope` gives a long text its frequencies by the sign, so such a text's ids are complemented.
    """
    return ~index if request.is_long else index + request.mrope_shift


class Passes:
    """vLLM's model runner: it builds each step's inputs, and runs the model eagerly or as a graph."""

    def __init__(self, paged: Paged, scheduler: Scheduler) -> None:
        self._runner, self.cache, self._scheduler = paged.runner, paged.cache, scheduler
        model, settings = paged.runner.model, paged.settings
        self.device, self._selects_logits = model.device, internals.takes_logits_to_keep(model)
        self._graphed = internals.tensor_parallel_group(model) is None  # a rank could not fall back by itself
        self._family = vision.family_of(model)
        self._mrope = self._family is not None and self._family.mrope
        # Other models take their positions from the cache.
        self._own_positions = self._mrope or facts.long_rope_threshold(model) is not None
        self.replays = self._graphed and capture.supported(self.device)
        self._captured_rows = 0  # up to which `capture_ahead` has looked
        eager_prompts = paged.shapes.recurrent or settings.compile  # a scan's launches depend on lengths
        graphs_prompts = self.replays and self._selects_logits and not eager_prompts
        self._graphed_tokens = graphs_prompts * GRAPHED_ACTIVATIONS // facts.hidden_size(model)
        heads = getattr(facts.text_config(model), "num_attention_heads", 1)
        self._graphed_pairs = GRAPHED_SCORES // heads if settings.kv_dtype in QUANTIZED else math.inf
        default = scheduler.max_prefill if self._selects_logits else PREFILL_WITH_ALL_LOGITS
        scheduler.max_prefill = settings.prefill_chunk_size or default

    def run(self, batch: Batch, in_flight: InFlight | None = None) -> Logits:
        """Run the batch and advance the scheduler. If this raises, every sequence is as before."""
        ids = self._input_ids(batch, in_flight)
        if decodes := len(ids) == len(batch.requests) and not self._has_prompt_with_media(batch):
            values, rows = self.decode(batch.requests, batch.sequences, ids), list(range(len(ids)))
        else:
            indices = batch.logit_indices()
            values = self._prefill(batch, ids, list(chain.from_iterable(indices)) or [0])
            rows = [end - 1 for end in accumulate(map(len, indices))]  # each chunk's last
        requests, chunks = self._scheduler.advance(batch)
        if decodes:
            self.capture_ahead(max(len(ids), min(self._scheduler.most_queued, self._scheduler.max_rows)))
        return Logits(values, [rows[chunk] for chunk in chunks], requests)

    def decode(
        self, requests: list[Request], sequences: list[PagedSequence], ids: torch.Tensor, mask: Mask = None
    ) -> torch.Tensor:
        """A decode pass on `ids`, [sequences]. Returns the logits, [rows, vocab], with padding rows last."""
        return self.decode_runs(requests, sequences, [1] * len(ids), ids, bucket(len(ids)), mask)

    def decode_runs(
        self,
        requests: list[Request],
        sequences: list[PagedSequence],
        counts: list[int],
        ids: torch.Tensor,
        graph_size: int,
        mask: Mask = None,
    ) -> torch.Tensor:
        """As `decode`, but each sequence adds a run of `counts` tokens, as when its drafts are checked.

        `ids` are packed, [tokens], and each gets a row of logits. A graph pads them to `graph_size`.
        """
        padding = graph_size - len(ids) if self.replays else 0
        inputs = {"input_ids": (torch.nn.functional.pad(ids, (0, padding)) if padding else ids)[None]}
        if self._own_positions:
            runs = zip(requests, sequences, counts, strict=True)
            positions = [_position(x, each.length + i) for x, each, count in runs for i in range(count)]
            inputs["position_ids"] = upload([positions + [0] * padding], self.device)
        with self._step(sequences, counts, len(ids) + padding, mask):
            forward = self._runner.step if self._graphed else self._runner
            return forward(**inputs, return_dict=True).logits[0]

    def capture_ahead(self, rows: int) -> None:
        """After a decode pass: capture the graphs of all batches of up to `rows`, on steps of padding alone.

        A batch passes through these sizes as its requests join and end. So a model's first call compiles and
        captures all that a longer one with as many requests needs.
        """
        if rows <= self._captured_rows or not self.replays:
            return
        self._captured_rows, no_ids = bucket(rows), torch.empty(0, dtype=torch.int64, device=self.device)
        sizes = self._runner.lacks_graphs(sorted(set(map(bucket, range(1, rows + 1))), reverse=True))
        with contextlib.suppress(torch.OutOfMemoryError):  # a step that needs a graph will try again
            for size in sizes * 2:  # the first pass warms up
                self.decode_runs([], [], [], no_ids, size)
        if sizes:
            _collect_once()

    def read_logits(self, batch: Batch, wanted: list[int], read: Callable[[torch.Tensor], T]) -> list[T]:
        """A packed pass. `read` takes the logits of the `wanted` tokens, a chunk at a time: [rows, vocab]."""
        places, model = upload(wanted or [0], self.device), self._runner.model
        chunks = places.split(head.logit_rows_per_chunk(model))
        with self._packed(batch, self._input_ids(batch, None)) as forward:
            if self._splits_head:
                return [read(logits[0]) for logits in head.in_chunks(forward, chunks)]
            logits = forward().logits[0]
            return [read(logits[chunk]) for chunk in chunks]

    def _has_prompt_with_media(self, batch: Batch) -> bool:
        """Such a prompt needs its images and its own positions, even in a chunk of one token."""
        return bool(self._family) and any(x.media and x.num_computed < x.prompt_len for x in batch.requests)

    def _prefill(self, batch: Batch, ids: torch.Tensor, wanted: list[int]) -> torch.Tensor:
        """A pass on packed `ids`, [tokens]. Returns the logits at the indices `wanted`, padding rows last."""
        tokens = max(min(power_of_two(len(ids)), round_up(len(ids), TOKENS_STEP)), MIN_TOKENS)
        # With no more rows than the decode graphs have, the head's kernels are compiled already.
        most = min(power_of_two(max(self._scheduler.most_queued, len(wanted), MIN_TOKENS)), tokens)
        rows = next((min(rows, most) for rows in LOGITS_ROWS if rows >= len(wanted)), None)
        pairs = sum(
            n * (start + n // 2) for start, n in zip(batch.starts, batch.counts, strict=True) if n > 1
        )
        is_small = tokens <= self._graphed_tokens and pairs <= self._graphed_pairs
        if rows and is_small and not (self._family and any(batch.images())):
            padded = wanted + [0] * (rows - len(wanted))
            with self._packed(batch, ids, tokens) as forward:
                return forward(logits_to_keep=upload(padded, self.device)).logits[0]
        with self._packed(batch, ids) as forward:
            if self._selects_logits:
                return forward(logits_to_keep=upload(wanted, self.device)).logits[0]
            return forward().logits[0, upload(wanted, self.device)]

    @functools.cached_property
    def _splits_head(self) -> bool:
        """Whether the model's head can run on a chunk of tokens at a time, apart from its decoder."""
        return bool(head.decoder_calls(self._runner.model))

    @contextlib.contextmanager
    def _packed(
        self, batch: Batch, ids: torch.Tensor, graphed_tokens: int | None = None
    ) -> Iterator[Callable[..., Any]]:
        """Enter the batch's cache step, and yield the model's forward bound to the batch's inputs.

        With `graphed_tokens` the inputs are padded to that many tokens, and the pass replays as a graph.
        """
        inputs, blocks = {"input_ids": ids[None]}, None
        if self._own_positions:
            parts = map(self._positions, batch.requests, batch.starts, batch.counts)
            inputs["position_ids"] = upload(np.concatenate(list(parts), -1), self.device)
        if self._family is not None and any(images := batch.images()):  # the model encodes them itself
            inputs |= collate([image for each in images for image in each.values()], self.device)
            blocks = (
                Blocks(list(map(list, images)), self._family.windows_only) if self._family.blocks else None
            )
        if graphed_tokens:
            inputs = {
                name: torch.nn.functional.pad(x, (0, graphed_tokens - len(ids))) for name, x in inputs.items()
            }
        with self._step(batch.sequences, batch.counts, graphed_tokens, blocks):
            yield functools.partial(
                self._runner.step if graphed_tokens else self._runner, **inputs, return_dict=True
            )
        if not self._runner.replaying or not graphed_tokens:
            self._runner.follow_changes()

    def _positions(self, request: Request, start: int, count: int) -> np.ndarray[Any, Any]:
        """A chunk's position ids: [1, count], or for M-RoPE [4, 1, count] (text, time, height, width)."""
        index: Any = np.arange(start, start + count)[None]
        if not self._mrope:
            return _position(request, index)
        positions = np.stack([index, *[_position(request, index)] * 3])
        if request.images is not None and request.images.positions is not None:
            in_prompt = request.images.positions[:, start : start + count]
            positions[1:, 0, : in_prompt.shape[1]] = in_prompt
        return positions

    @contextlib.contextmanager
    def _step(
        self, sequences: list[PagedSequence], counts: list[int], pad_to: int | None, mask: Mask
    ) -> Iterator[None]:
        """Enter a cache step. Raises `NoPages` if it is the step's pages that do not fit."""
        entered = False
        try:
            with self.cache.step(sequences, counts, pad_to=pad_to, mask=mask):
                entered = True
                yield
        except torch.OutOfMemoryError as error:
            if entered:
                raise
            raise NoPages(*error.args) from None
        except RuntimeError as error:
            if not driver_memory.ran_out(error, self.device):
                raise
            raise torch.OutOfMemoryError(f"{self.device} is too full to load a kernel: {error}") from error

    def _input_ids(self, batch: Batch, in_flight: InFlight | None) -> torch.Tensor:
        """The batch's packed ids, [tokens].

        The host does not know the tokens in flight, so it uploads a negative index into `in_flight.tokens`
        for each, which the device resolves.
        """
        if in_flight is not None and in_flight.requests == batch.requests:
            return in_flight.tokens
        drawn = in_flight.requests if in_flight else []
        places, ids = dict(zip(drawn, range(-len(drawn), 0), strict=True)), array("q")
        for request, start, count in zip(batch.requests, batch.starts, batch.counts, strict=True):
            if request in places:
                ids.append(places[request])
            else:
                ids += request.tokens[start : start + count]
        known = upload(ids, self.device)
        if in_flight is None:
            return known
        return torch.where(known < 0, in_flight.tokens[known.clamp(max=0)], known)
