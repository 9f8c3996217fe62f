"""The checks of `stress.py` on steps replayed from CUDA graphs, against plain lists of tokens."""

import itertools
import random
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

import kvops
from kvops.formats.pages import PAGE_SIZE
from lib.harness import DEVICE, GPU
from lib.stress_kernels import assert_equal, position_kv


def replays(steps: int, seed: int, window: int | None) -> str:
    """Replays a KVCache's decode step among growth, truncation and reorders, beside a list for each row."""
    rng, cache, rows = random.Random(seed), kvops.KVCache(capacity=1, window=window), [[] for _ in range(4)]  # type: ignore[var-annotated]

    eager: list[None] = []  # an entry for each step that ran in Python, and so was not replayed

    def decode_step(x: torch.Tensor) -> torch.Tensor:
        eager.append(None)
        k, v = position_kv(x, 8, 128)
        cache.append(k, v)
        return cache.attend(k)[:, 7, 0, 127]

    step, max_length, results, expected = kvops.graphed(decode_step, cache), 0, [], []
    for x in torch.randint(100, (steps, 4, 1), generator=torch.Generator().manual_seed(seed)):
        results.append(step(x.to(DEVICE)))
        for row, value in zip(rows, x[:, 0].tolist(), strict=True):
            row.append(value)
        expected.append([sum(visible := row[-(window or 0) :]) / len(visible) for row in rows])
        max_length, action = max(max_length, len(rows[0])), rng.random()
        if action < 0.01:
            length = rng.randint(max(max_length - 64, 0), len(rows[0]))
            cache.truncate(length)
            rows = [row[:length] for row in rows]
        elif action < 0.02:
            order = rng.choices(range(4), k=4)
            cache.reorder(order)
            rows = [rows[i].copy() for i in order]
    torch.testing.assert_close(torch.stack(results).cpu(), torch.tensor(expected), rtol=1e-6, atol=0)
    assert_equal(cache.values[:, 0, :, 0].cpu(), torch.tensor(rows)[:, -(window or 0) :].float())  # type: ignore[index]
    return f"{steps - len(eager)} replays in {steps} steps"


class PagedRun:
    """Drives a PagedCache at random, and checks each step against plain lists of the sequences' tokens.

    A token's id is its value and sets its key, so attention's result depends on every visible token.
    """

    WINDOWS, MOST_SEQUENCES, VOCAB = (None, 100), 24, 100

    def __init__(self, seed: int, pages: int) -> None:
        self.random, self.events = random.Random(seed), Counter[str]()
        page_bytes = len(self.WINDOWS) * PAGE_SIZE * 2 * 8 * 128 * torch.float32.itemsize
        self.cache = kvops.PagedCache(2, window=list(self.WINDOWS), max_bytes=pages * page_bytes)
        self.graphed = kvops.graphed(self.forward, self.cache)
        self.tokens: dict[Any, list[int]] = {}  # what each live sequence should hold
        self.remembered: list[list[int]] = [[]]  # prompts that were offered to the prefix cache

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """Stands in for a model: from packed token ids [tokens], each layer's attention, [tokens, layers]."""
        self.events["passes in Python"] += 1
        v = position_kv(tokens[None], 8, 128)[1]
        results = []
        for layer in range(len(self.WINDOWS)):
            self.cache.append(layer, v / self.VOCAB, v)
            results.append(self.cache.attend(layer, torch.ones_like(v), scale=1 / 32)[0, 7, :, 127])
        return torch.stack(results, 1)

    def expected(self, tokens: list[int]) -> list[float]:
        """What `forward` should give for the last of a sequence's tokens, in each layer."""
        visible = [torch.tensor(tokens[-(window or 0) :], dtype=torch.float64) for window in self.WINDOWS]
        return [float((x / self.VOCAB * 128 / 32).softmax(0) @ x) for x in visible]

    def step(self, forward: Callable[..., torch.Tensor], new: dict[Any, list[int]]) -> None:
        """Appends `new` tokens to each sequence, and checks the result. A full pool frees the longest."""
        counts, packed = [len(each) for each in new.values()], list(itertools.chain(*new.values()))
        passes = self.events["passes in Python"]
        try:
            with self.cache.step(list(new), counts, pad_to=8):
                result = forward(torch.tensor(packed + [0] * (-len(packed) % 8), device=DEVICE)).cpu()
        except torch.OutOfMemoryError:
            self.events["full pools"] += 1
            return self.free(max(self.tokens, key=lambda sequence: sequence.length))
        self.events["replays"] += self.events["passes in Python"] == passes
        for sequence, tokens in new.items():
            self.tokens[sequence] += tokens
        expected = torch.tensor([self.expected(self.tokens[sequence]) for sequence in new])
        torch.testing.assert_close(result[torch.tensor(counts).cumsum(0) - 1], expected, rtol=1e-5, atol=1e-5)

    def add_sequence(self) -> None:
        """Prefills a new sequence that extends an earlier prompt, whose pages may have been evicted."""
        prefix = self.random.choice(self.remembered[-8:])
        prompt = prefix[:1000] + self.random.choices(range(self.VOCAB), k=self.random.randint(1, 200))
        sequence = self.cache.sequence(prompt)
        if len(prefix) >= PAGE_SIZE:
            self.events["prefix hits" if sequence.length else "prefixes gone"] += 1
        self.tokens[sequence] = prompt[: sequence.length]
        self.step(self.forward, {sequence: prompt[sequence.length :]})
        if sequence.length == len(prompt):
            sequence.remember(prompt)
            self.remembered.append(prompt)

    def free(self, sequence: Any) -> None:
        sequence.free()
        del self.tokens[sequence]

    def random_event(self) -> None:
        """Frees a sequence, forks one, adds one, or releases the cache's spare memory."""
        sequence, action = self.random.choice(list(self.tokens)), self.random.random()
        if action < 0.3 or len(self.tokens) >= self.MOST_SEQUENCES:
            self.free(sequence)
        elif action < 0.7:
            self.tokens[sequence.fork()] = self.tokens[sequence].copy()
            self.events["forks"] += 1
        elif action < 0.98:
            self.add_sequence()
        else:  # the page pool shrinks, and has to grow again
            self.cache.release()
            self.events["releases"] += 1

    def decode(self) -> None:
        """One graphed decode step of all sequences, sometimes followed by a random event."""
        while not self.tokens:
            self.add_sequence()
        self.step(self.graphed, {sequence: [self.random.randrange(self.VOCAB)] for sequence in self.tokens})
        if self.tokens and self.random.random() < 0.1:
            self.random_event()


def paged_replays() -> str:
    """Replays a PagedCache's decode step among forks, frees, prefix hits, eviction and growth."""
    run = PagedRun(0, pages=120 if GPU else 30)
    while run.events["replays" if GPU else "passes in Python"] < (20_000 if GPU else 600):
        run.decode()
    return ", ".join(f"{count} {what}" for what, count in sorted(run.events.items()))


def two_threads() -> None:
    """Runs `replays` in two threads at once, each with its own cache and CUDA stream."""

    def work(seed: int) -> None:
        with torch.cuda.stream(torch.cuda.Stream() if GPU else None):
            for round_ in range(4):
                replays(500 if GPU else 3, seed + round_, None)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, (100, 200)))
