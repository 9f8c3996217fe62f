"""How long a step would take, estimated from counts alone: tokens, rows, and bytes to read.

No clock is read, so a seeded call repeats and ranks agree. Only the ratios between estimates decide anything.
They are an H100's on every GPU.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch

from kvops.formats.pages import PAGE_SIZE, PageFormat
from kvops.hf.engine.drafts.ngrams import Array
from kvops.hf.engine.pages import Paged
from kvops.hf.model import facts, ranks

# The numbers of tokens to which a round is padded. Each is a bucket of the decode graphs, which rounds share.
GRAPH_SIZES = np.array([4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024])
MAX_TOKENS = int(GRAPH_SIZES[-1])


class Machine(NamedTuple):
    """Rates by the second, and costs in seconds."""

    bytes: float
    flops: float
    layer: float  # a layer's launches, whatever its tokens
    row_in_layer: float
    token_in_layer: float  # norms, RoPE and appends
    host_step: float  # the host's part of a plain step, which overlaps the device's
    host_row: float


GPU = Machine(3e12, 6e14, 21e-6, 0, 0.15e-6, 580e-6, 7e-6)  # measured on an H100
EAGER_GPU = GPU._replace(layer=500e-6)  # without graphs, Python launches every kernel
CPU = Machine(2e10, 1e11, 1e-3, 3e-4, 2e-5, 0, 0)
FP32_SLOWDOWN, ATTENTION_SLOWDOWN = 12, 2  # of arithmetic, beside 16-bit matrix products
OVERLAP = 0.65  # how much of the shorter of reading weights and multiplying hides behind the longer
# The host's other work, as multiples of its part of a plain step: watching the model for changes, a look for
# drafts, and getting from a step's draws to the next launch. A sparse pass adds a multiple of `host_step`.
WATCH, LOOK, ROUND, SPARSE_PASS = 0.8, 0.9, 1.7, 2.2


def graph_size(tokens: int | Array) -> Array:
    return GRAPH_SIZES[GRAPH_SIZES.searchsorted(tokens)]


class ModelCosts:
    """The estimates that depend on the model alone."""

    def __init__(self, paged: Paged, *, graphed: bool, watched: bool) -> None:
        model, config = paged.runner.model, facts.text_config(paged.runner.model)
        machine = CPU if model.device.type == "cpu" else GPU if graphed else EAGER_GPU
        formats = [x for x in paged.shapes.formats if isinstance(x, PageFormat)]
        # The keys show the type that the model computes in, even if its own forward turns autocast on.
        if machine is not CPU and formats[0].codecs[0].read_dtype == torch.float32:
            machine = machine._replace(flops=machine.flops / FP32_SLOWDOWN)
        self.machine, self.cache, self.watched = machine, paged.cache, watched
        layers = len(paged.shapes.formats)
        states = sum(x.page_bytes for x in paged.shapes.formats if not isinstance(x, PageFormat))
        self.row = layers * machine.row_in_layer + states / machine.bytes  # however many tokens a row has

        # One pass on 0 to MAX_TOKENS tokens, but for attention. A token reads only its own experts.
        tokens, dense, experts = np.arange(MAX_TOKENS + 1), *_weights(paged)
        routed = facts.routed_share(model)
        reading = (dense[0] + experts[0] * (1 - (1 - routed) ** tokens)) / machine.bytes
        computing = 2 * tokens * (dense[1] + experts[1] * routed) / machine.flops
        small_kernels = layers * (machine.layer + tokens * machine.token_in_layer)
        self.forward = reading + computing - OVERLAP * np.minimum(reading, computing) + small_kernels

        # By window: what a key in all such layers costs to read, and to score for one query.
        self.reading, self.scoring = defaultdict[float, float](float), defaultdict[float, float](float)
        heads: int = getattr(config, "num_attention_heads", 1)
        stored = [x for x in paged.cache.formats() if isinstance(x, PageFormat)]
        for window, format in zip(paged.shapes.windows, stored, strict=True):
            flops = 2 * heads * sum(codec.dim for codec in format.codecs)
            self.reading[window or math.inf] += format.page_bytes / PAGE_SIZE / machine.bytes
            self.scoring[window or math.inf] += flops * ATTENTION_SLOWDOWN / machine.flops


class StepCosts:
    """The estimates for one batch of decoding requests, whose texts have these `lengths`, [requests]."""

    def __init__(self, model: ModelCosts, lengths: Array) -> None:
        self._model, self.lengths, self._rows = model, lengths, len(lengths)
        machine, keys = model.machine, {x: float(np.minimum(lengths, x).sum()) for x in model.reading}
        self._windows = sum(model.reading[x] * keys[x] for x in keys if x < math.inf)
        unshared = sum(model.reading[x] * keys[x] for x in keys)
        self.reading = min(unshared, model.cache.used_bytes / machine.bytes)  # a shared page is read once
        self._query = sum(model.scoring[x] * keys[x] for x in keys) / self._rows
        self._per_row = model.row * self._rows

        self._host = machine.host_step + machine.host_row * self._rows
        host = self._host * (1 + WATCH * model.watched)
        device = model.forward[self._rows] + self._per_row + self.reading + self._query * self._rows
        self.plain = max(device, host)  # a step with no drafts
        self.idle = self.plain - host  # how long the host waits in such a step
        self.shared = model.forward[1] / device  # the part of it that stays the same as requests leave
        self.look = LOOK * self._host  # for the host to find whether drafts would pay
        self.waiting = ROUND * self._host  # how long the device waits before a pass that cannot run ahead

    @functools.cached_property
    def rounds(self) -> Array:
        """A round with 1, 2, ... drafts in all, as far as MAX_TOKENS allows: the wait, and the check."""
        tokens = np.arange(self._rows + 1, MAX_TOKENS + 1)
        check = self._model.forward[graph_size(tokens)] + self._query * tokens + self._per_row + self.reading
        return self.waiting + np.maximum(check, self.plain)  # the host has a step's work beside the check

    def sparse_pass(self, keys: Array) -> float:
        """A decode pass in which the layers with no window read only so many `keys`, [requests]."""
        reading = self._windows + self._model.reading.get(math.inf, 0) * keys.sum()
        host = self._host + SPARSE_PASS * self._model.machine.host_step
        return max(self._model.forward[self._rows] + self._per_row + reading, host)


def _weights(paged: Paged) -> list[list[int]]:
    """The bytes and the number of the weights that every token uses, and the same for all experts."""
    model, sizes = paged.runner.model, [[0, 0], [0, 0]]
    vocab, has_head = facts.vocabulary_size(model), False
    for x in paged.runner.snapshot.tensors:
        # Of the tables with a row for each token id, a pass reads only the head's whole.
        if (shape := x.shape)[:1] == (vocab,) and len(shape) == 2:
            if has_head:
                continue
            has_head = True
        kind, count = sizes[len(shape) == 3], math.prod(shape)  # only experts are stacked matrices
        kind[0] += count * (dtype := x.dtype).itemsize
        kind[1] += count * (2 if dtype is torch.uint8 else 1)  # 4-bit weights are packed in pairs
    return [[ranks.min_over_ranks(model, x) for x in kind] for kind in sizes]
